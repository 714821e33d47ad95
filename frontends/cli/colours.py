"""`--show-drafts`: marks each token of a reply with the proposer that supplied it."""

import os
from itertools import groupby

import typer

import forerun
from forerun.core.loader.detokenizer import Detokenizer
from forerun.core.loader.tokenizer import Tokenizer
from forerun.core.scheduler.text import detokenizer_for

_COLOURS = ("green", "blue", "magenta", "yellow", "cyan", "red")


class Painter:
    """Colours the reply's own text, so stop strings and unfinished characters are held back as usual."""

    def __init__(self, tokenizer: object | None, params: forerun.SamplingParams) -> None:
        """Without a tokenizer, the text is the ids with spaces between."""
        self._tokenizer = None if tokenizer is None else Tokenizer(tokenizer)
        self._params = params
        self._colours: dict[str, str] = {}
        # By completion: its detokenizer, the proposer of each character, and how many tokens have been read.
        self._states: dict[int, tuple[Detokenizer | None, list[str | None], int]] = {}

    def _mark(self, proposer: str | None, text: str) -> str:
        if proposer is None:
            return text
        if os.environ.get("NO_COLOR"):
            return f"[{proposer}|{text}]"
        colour = self._colours.setdefault(proposer, _COLOURS[len(self._colours) % len(_COLOURS)])
        return typer.style(text, fg=colour, underline=True)

    def paint(self, result: forerun.RequestOutput, index: int, text: str, start: int) -> str:
        """Return `text[start:]` of completion `index`, coloured."""
        if index not in self._states:
            prompt = result.prompt_token_ids or []
            detokenizer = detokenizer_for(self._tokenizer, prompt, self._params) if self._tokenizer else None
            self._states[index] = detokenizer, [], 0
        detokenizer, owners, seen = self._states[index]
        output = result.outputs[index]
        for token, proposer in zip(output.token_ids[seen:], output.drafted_by[seen:], strict=True):
            owners += [proposer] * len(detokenizer.push(token) if detokenizer else str(token))
            if not detokenizer:
                owners.append(None)  # the space after an id
        self._states[index] = detokenizer, owners, len(output.token_ids)
        runs = groupby(range(start, len(text)), lambda place: owners[place] if place < len(owners) else None)
        return "".join(self._mark(proposer, "".join(text[place] for place in places)) for proposer, places in runs)

    def legend(self, result: forerun.RequestOutput) -> str:
        counts = result.speculation.accepted_by
        own = sum(len(output.token_ids) for output in result.outputs) - sum(counts.values())
        drafted = [self._mark(name, f"{count} from {name}") for name, count in counts.items()]
        return ", ".join([*drafted, f"{own} not drafted"])
