"""One turn of a conversation: its prompt, what its reply is held to, and how that reply is read."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from forerun.core.api.params import SamplingParams
from forerun.core.api.structured import StructuredOutputsParams
from forerun.core.chat.dialect import Dialect
from forerun.core.chat.formats import LISTED
from forerun.core.chat.reply.parser import ReplyParser
from forerun.core.chat.reply.reader import ReplyReader
from forerun.core.chat.tools import Tools
from forerun.core.errors import RequestError
from forerun.core.logits.reasoning import ReplyForm, ThinkingBudget

# A stream cannot take a call back. So one that no grammar holds is kept until it is whole, or has this many characters.
_HELD = 256


class Turn:
    """A rendered conversation. `constrained` must be called before `reader`."""

    def __init__(
        self,
        dialect: Dialect,
        messages: Any,
        tools: Tools,
        options: Mapping[str, Any],
        thinking_token_budget: int | None = None,
    ) -> None:
        """`options` go to the chat template."""
        if thinking_token_budget is not None and (type(thinking_token_budget) is not int or thinking_token_budget < -1):
            raise RequestError("thinking_token_budget must be a whole number of tokens, or -1 for no limit")
        if dialect.strict_level == "parameter":
            tools = replace(tools, callable={name: replace(one, strict=True) for name, one in tools.callable.items()})
        self._dialect, self._tools, self._budget = dialect, tools, thinking_token_budget
        self._rendered = dialect.render(messages, tools, options)
        self._calls = dialect.calls if tools.shown else None
        if self._calls and self._calls.arguments == "unknown" and tools.required:
            self._calls = LISTED  # no grammar can be made from a response template
        self._is_held = False  # whether a grammar holds the calls
        self.text = self._rendered.text

    def token_ids(self, special_tokens: bool = False, context: int | None = None) -> list[int]:
        return self._dialect.tokenizer.encode_pieces(self._rendered.pieces, special_tokens, context)

    def prompt(self, special_tokens: bool = False, context: int | None = None) -> dict[str, Any]:
        if len(self._rendered.pieces) == 1:
            return {"prompt": self.text, "add_special_tokens": special_tokens}
        return {"prompt": self.text, "prompt_token_ids": self.token_ids(special_tokens, context)}

    def _with_calls(self, given: StructuredOutputsParams | None, header: str) -> ReplyForm | None:
        """Return the form of a reply that may hold calls, or None if the tools ask for none beyond `given`."""
        from forerun.core.chat.grammar import TOO_LARGE, answer_grammar, enforced  # it imports llguidance

        tools, schema = self._tools, given and given._schema_table()
        is_strict = any(one.strict for one in tools.callable.values())
        if self._calls is None or (given and not tools.callable):
            return None
        if given and schema is None:  # it describes the whole text, and any calls in it
            if is_strict:
                raise RequestError(
                    "a regex, choice or grammar cannot hold beside a required or strict tool; "
                    "drop one, or give the answer's form as a JSON Schema"
                )
            return None
        if self._calls.arguments == "unknown":
            if is_strict or given:
                raise RequestError(
                    "this model's calls can be read but not held to a schema; "
                    "drop 'strict' and the output's form, require a call, or set tool_call_parser"
                )
            return None
        if not (given or is_strict or not tools.callable or not tools.parallel or self._dialect.strict_level != "auto"):
            return None
        if given and given.whitespace_pattern and isinstance(schema, dict):
            schema = schema | {
                "x-guidance": {"whitespace_flexible": True, "whitespace_pattern": given.whitespace_pattern}
            }
        markers = self._dialect.syntax(self._calls, True).markers
        closed = bool(given and given.disable_additional_properties)
        grammar = answer_grammar(self._calls, markers, tools, schema, header)
        try:
            form = ReplyForm(grammar=grammar, disable_additional_properties=closed)
        except RequestError:
            raise RequestError(TOO_LARGE) from None
        form._markers, self._is_held = frozenset(markers.signs), True
        form._is_familiar = self._calls is not LISTED
        form._schemas = tuple((name, enforced(one)) for name, one in tools.callable.items() if one.strict)
        return form

    def _form(self, given: StructuredOutputsParams | None) -> StructuredOutputsParams | None:
        dialect, start = self._dialect, self._rendered.start
        texts = dialect.syntax(None, True).reasoning
        header = texts.answer if texts and not self._rendered.continues else ""
        form = self._with_calls(given, header)
        if texts is None or start.stage == "answer":
            return form or given
        following = texts.after + ("" if form else texts.answer)
        if form is None:
            if given is None or texts.closing in repr((given.regex, given.choice, given.grammar)):
                return given  # one that has the marker describes the reasoning too
            form = ReplyForm(**vars(given))
        form._reasoning, form._start, form._following = dialect.reasoning, start, dialect.spelt(following)
        return form

    def constrained(self, params: SamplingParams) -> SamplingParams:
        """Return a copy of `params` that holds the reply to the tools, and leaves its reasoning free."""
        given = SamplingParams(structured_outputs=params.structured_outputs).structured_outputs
        self._params = params = params.clone()
        params.structured_outputs = self._form(given)
        budget, reasoning = self._budget, self._dialect.reasoning
        if budget is not None and reasoning and 0 <= budget < (params.max_tokens or budget + 1):
            rule = ThinkingBudget(reasoning, self._rendered.start, budget)
            params.logits_processors = (*(params.logits_processors or ()), rule)
        return params

    def reader(self, prompt: Sequence[int], streams: bool = False, finds_reasoning: bool = True) -> ReplyReader:
        """Make the reader of one completion."""
        syntax = self._dialect.syntax(self._calls if self._tools.callable else None, finds_reasoning)
        hold = (0 if self._is_held else _HELD) if streams else None
        is_reasoning = bool(syntax.reasoning) and self._rendered.start.stage == "reasoning"
        parser = ReplyParser(syntax, self._tools, is_reasoning, hold)
        return ReplyReader(parser, syntax.markers, self._dialect.tokenizer, prompt, self._params)
