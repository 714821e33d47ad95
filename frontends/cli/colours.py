"""`--show-drafts`: marks each token of a reply with the proposer that supplied it."""

import os
from itertools import groupby

import typer

import forerun
from forerun.core.loader.tokenizer import Detokenizer, Tokenizer

_COLOURS = ("green", "blue", "magenta", "yellow", "cyan", "red")


class Painter:
    """It paints the reply's own text, so stop strings and unfinished characters are held back as usual."""

    def __init__(self, tokenizer: object | None, params: forerun.SamplingParams) -> None:
        """Without a tokenizer, the text is the ids with spaces between."""
        self._tokenizer, self._skip_special = (
            Tokenizer(tokenizer) if tokenizer is not None else None,
            params.skip_special_tokens,
        )
        self._colours: dict[str, str] = {}
        self._owners: dict[int, tuple[Detokenizer | None, list[str | None], int]] = {}  # of characters, by completion

    def _mark(self, proposer: str | None, text: str) -> str:
        if proposer is None:
            return text
        if os.environ.get("NO_COLOR"):
            return f"[{proposer}|{text}]"
        colour = self._colours.setdefault(proposer, _COLOURS[len(self._colours) % len(_COLOURS)])
        return typer.style(text, fg=colour, underline=True)

    def paint(self, result: forerun.RequestOutput, index: int, text: str, start: int) -> str:
        """`text[start:]` of one completion."""
        if index not in self._owners:
            prompt, tokenizer = result.prompt_token_ids or [], self._tokenizer
            self._owners[index] = Detokenizer(tokenizer, prompt, self._skip_special) if tokenizer else None, [], 0
        (detokenizer, owners, seen), output = self._owners[index], result.outputs[index]
        for token, proposer in zip(output.token_ids[seen:], output.drafted_by[seen:], strict=True):
            owners += (
                [proposer] * len(detokenizer.push(token)) if detokenizer else [proposer] * len(str(token)) + [None]
            )
        self._owners[index] = detokenizer, owners, len(output.token_ids)
        runs = groupby(range(start, len(text)), lambda place: owners[place] if place < len(owners) else None)
        return "".join(self._mark(proposer, "".join(text[place] for place in places)) for proposer, places in runs)

    def legend(self, result: forerun.RequestOutput) -> str:
        counts = result.speculation.accepted_by
        own = sum(len(output.token_ids) for output in result.outputs) - sum(counts.values())
        return ", ".join(
            [*(self._mark(name, f"{count} from {name}") for name, count in counts.items()), f"{own} not drafted"]
        )
