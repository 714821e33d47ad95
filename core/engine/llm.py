"""Offline batch inference."""

import itertools
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from tqdm import tqdm

from forerun.core.api.outputs import RequestOutput
from forerun.core.api.params import RequestOutputKind, SamplingParams
from forerun.core.chat.formats import effort_options
from forerun.core.chat.tools import read_tools
from forerun.core.chat.turn import Turn
from forerun.core.engine.engine import Engine
from forerun.core.errors import RequestError
from forerun.core.scheduler.input_processor import Prompt
from forerun.core.scheduler.request import Request

_Params = SamplingParams | Sequence[SamplingParams] | None
_Conversation = Sequence[Mapping[str, Any]]


def _one_for_each(given: _Params, count: int) -> Sequence[SamplingParams | None]:
    params = given if isinstance(given, Sequence) else [given] * count
    if len(params) != count:
        raise RequestError(f"got {count} prompts and {len(params)} SamplingParams; pass one, or one for each")
    return params


def _with_messages(result: RequestOutput, turn: Turn) -> RequestOutput:
    outputs = []
    for output in result.outputs:
        (reader := turn.reader(result.prompt_token_ids or [])).add(output)
        outputs.append(
            replace(output, message=reader.message.as_openai(), reasoning_tokens=reader.message.reasoning_tokens)
        )
    return replace(result, outputs=outputs)


class LLM:
    """Runs whole batches of prompts. It takes the same arguments as `Engine`, which it keeps as `.engine`."""

    def __init__(
        self, model: Any = None, *, config: str | Path | None = None, plugins: Iterable[object] = (), **settings: Any
    ) -> None:
        self.engine = Engine(model, config=config, plugins=plugins, **settings)
        self._ids = map(str, itertools.count())
        self._lock = threading.Lock()  # two loops over one engine would take each other's results

    def generate(
        self, prompts: Prompt | Iterable[Prompt], sampling_params: _Params = None, *, use_tqdm: bool = False
    ) -> list[RequestOutput]:
        """One result for each prompt, in order. If any prompt is refused, none is run.

        A request that fails while running comes back with its `error` set, beside the others' results.
        """
        batch = [prompts] if isinstance(prompts, str | Mapping) or not isinstance(prompts, Iterable) else list(prompts)
        return self._run(batch, _one_for_each(sampling_params, len(batch)), use_tqdm)

    def _run(
        self,
        batch: Sequence[Prompt],
        params: Sequence[SamplingParams | None],
        use_tqdm: bool,
        turns: Sequence[Turn] = (),
    ) -> list[RequestOutput]:
        with self._lock, tqdm(total=len(batch), unit="request", disable=not use_tqdm) as progress:
            if self.engine.has_unfinished_requests():
                raise RequestError("the engine holds other requests, whose results would be lost; finish or abort them")
            ids = list(itertools.islice(self._ids, len(batch)))
            results: dict[str, RequestOutput] = {}
            try:
                for request in self._prepare(ids, batch, params, turns):
                    self.engine._enqueue(request)
                while self.engine.has_unfinished_requests():
                    results |= {result.request_id: result for result in self.engine.step() if result.finished}
                    progress.update(len(results) - progress.n)
            finally:
                for request_id in ids:
                    self.engine.abort(request_id)
            return [results[request_id] for request_id in ids]

    def _prepare(
        self,
        ids: Sequence[str],
        prompts: Sequence[Prompt],
        params: Sequence[SamplingParams | None],
        turns: Sequence[Turn],
    ) -> list[Request]:
        requests: list[Request] = []
        for index, one in enumerate(zip(ids, prompts, params, strict=True)):
            try:
                request = self.engine._prepare(*one, self.engine._next_seed(), turn=turns[index] if turns else None)
            except RequestError as error:
                raise type(error)(f"prompt {len(requests)}: {error}" if len(ids) > 1 else str(error)) from None
            request.params.output_kind = RequestOutputKind.FINAL_ONLY
            requests.append(request)
        return requests

    def chat(
        self,
        messages: _Conversation | Sequence[_Conversation],
        sampling_params: _Params = None,
        *,
        use_tqdm: bool = False,
        chat_template: str | None = None,
        add_generation_prompt: bool | None = None,
        continue_final_message: bool = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        tools: Sequence[Mapping[str, Any] | Callable[..., Any]] | None = None,
        tool_choice: str | Mapping[str, Any] | None = None,
        parallel_tool_calls: bool = True,
        reasoning_effort: str | None = None,
        thinking_token_budget: int | None = None,
    ) -> list[RequestOutput]:
        """`generate` for one conversation or a list of them, through the model's chat template.

        Each completion's `message` has its reasoning and tool calls, and can be added to the conversation as it is.
        """
        several = isinstance(messages, list | tuple) and messages and isinstance(messages[0], list | tuple)
        conversations: Any = messages if several else [messages]
        opening = not continue_final_message if add_generation_prompt is None else add_generation_prompt
        options = {"add_generation_prompt": opening, "continue_final_message": continue_final_message}
        template = {} if chat_template is None else {"chat_template": chat_template}
        given = {**options, **template, **effort_options(reasoning_effort), **(chat_template_kwargs or {})}
        offered = read_tools(tools, tool_choice, parallel_tool_calls)
        turns = [self.engine._turn(one, offered, given, thinking_token_budget) for one in conversations]
        prompts = [turn.prompt(context=self.engine.max_model_len) for turn in turns]
        results = self._run(prompts, _one_for_each(sampling_params, len(turns)), use_tqdm, turns)
        return list(map(_with_messages, results, turns))

    def replace_head(self, model: Any, *, revision: str | None = None, method: str | None = None) -> None:
        """As `Engine.replace_head`. Another thread may call it during `generate`."""
        self.engine.replace_head(model, revision=revision, method=method)

    def warm_up(self, seconds: float | None = None) -> bool:
        """As `Engine.warm_up`."""
        return self.engine.warm_up(seconds)

    def get_default_sampling_params(self) -> SamplingParams:
        return self.engine.get_default_sampling_params()

    def get_tokenizer(self) -> Any:
        return self.engine.tokenizer

    def close(self) -> None:
        self.engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
