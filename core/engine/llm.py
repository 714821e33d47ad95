"""Offline batch inference."""

import itertools
import threading
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from tqdm import tqdm

from forerun.core.api.outputs import RequestOutput
from forerun.core.api.params import RequestOutputKind, SamplingParams
from forerun.core.engine.engine import Engine
from forerun.core.errors import RequestError
from forerun.core.scheduler.input_processor import Prompt
from forerun.core.scheduler.request import Request

_Params = SamplingParams | Sequence[SamplingParams] | None
_Conversation = Sequence[Mapping[str, Any]]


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
        params = sampling_params if isinstance(sampling_params, Sequence) else [sampling_params] * len(batch)
        if len(params) != len(batch):
            raise RequestError(f"got {len(batch)} prompts and {len(params)} SamplingParams; pass one, or one for each")
        with self._lock, tqdm(total=len(batch), unit="request", disable=not use_tqdm) as progress:
            if self.engine.has_unfinished_requests():
                raise RequestError("the engine holds other requests, whose results would be lost; finish or abort them")
            ids = list(itertools.islice(self._ids, len(batch)))
            results: dict[str, RequestOutput] = {}
            try:
                for request in self._prepare(ids, batch, params):
                    self.engine._enqueue(request)
                while self.engine.has_unfinished_requests():
                    results |= {result.request_id: result for result in self.engine.step() if result.finished}
                    progress.update(len(results) - progress.n)
            finally:
                for request_id in ids:
                    self.engine.abort(request_id)
            return [results[request_id] for request_id in ids]

    def _prepare(
        self, ids: Sequence[str], prompts: Sequence[Prompt], params: Sequence[SamplingParams | None]
    ) -> list[Request]:
        requests: list[Request] = []
        for one in zip(ids, prompts, params, strict=True):
            try:
                request = self.engine._prepare(*one, self.engine._next_seed())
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
    ) -> list[RequestOutput]:
        """`generate` for one conversation or a list of them, through the model's chat template."""
        several = isinstance(messages, list | tuple) and messages and isinstance(messages[0], list | tuple)
        conversations: Any = messages if several else [messages]
        opening = not continue_final_message if add_generation_prompt is None else add_generation_prompt
        options = {"add_generation_prompt": opening, "continue_final_message": continue_final_message}
        template = {} if chat_template is None else {"chat_template": chat_template}
        given = {**options, **template, **(chat_template_kwargs or {})}
        prompts = [self.engine.chat_prompt(one, **given) for one in conversations]
        return self.generate(prompts, sampling_params, use_tqdm=use_tqdm)

    def replace_head(self, model: Any, *, revision: str | None = None, method: str | None = None) -> None:
        """As `Engine.replace_head`. Another thread may call it during `generate`."""
        self.engine.replace_head(model, revision=revision, method=method)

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
