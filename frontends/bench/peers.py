"""Backends for other engines: transformers, llama-cpp-python and OpenAI-compatible servers."""

import copy
import json
import re
import sys
import urllib.error
import urllib.request
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, FilePath, PositiveInt, ValidationError

from forerun.core.config.user_files import parse_json
from forerun.core.errors import ConfigError, ForerunError, ModelError, RequestError, describe, explain
from forerun.frontends.bench.backends import Backend, Clock, Load, Reply, Task

_TIMEOUT = 900  # seconds of silence from a server
_NEUTRAL = {"top_k": -1, "top_p": 1, "min_p": 0, "repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0}


class TransformersBackend(Backend):
    """transformers' own `generate`, one request at a time."""

    name = "transformers"
    batches = False

    def __init__(self, target: Any, dtype: str) -> None:
        from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoModelForCausalLM, GenerationConfig

        if target.checkpoint.dummy:
            raise ConfigError("--transformers needs real weights; drop it, or --load-format")
        self._tokenizer = target.model.tokenizer.wrapped
        self._stops = sorted(target.model.eos_ids)
        checkpoint = target.checkpoint
        config = copy.deepcopy(checkpoint.transformers_config())  # with any hf_overrides
        if checkpoint.stored_as == "gguf":  # transformers widens such a file too, but leaves out its RoPE scaling
            weights = ((name, read()) for name, read in checkpoint.tensors().items())
            state = {name: one.widen() if hasattr(one, "widen") else one for name, one in weights}
            kind = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
            model = kind.from_pretrained(None, config=config, state_dict=state, dtype=dtype)
        else:
            try:
                model = AutoModelForCausalLM.from_pretrained(checkpoint.folder, config=config, dtype=dtype)
            except Exception as error:  # it needs other packages, or a GPU, for most quantised formats
                problem = f"transformers cannot load {checkpoint.name!r} ({describe(error):.300})"
                raise ModelError(f"{problem}; mend that, or drop --transformers") from error
        model.generation_config = GenerationConfig()  # the checkpoint's may ask for cuts, penalties or stop strings
        self._model = model.to(target.kernels.device)

    def run(self, tasks: Sequence[Task], load: Load, clock: Clock, replies: list[Reply]) -> Iterator[None]:
        import torch

        class Streamer:
            """Notes when each token arrives."""

            calls = 0

            def put(self, _: Any) -> None:
                if self.calls:  # the first is the prompt
                    replies[-1].note(clock.now(), self.calls)
                self.calls += 1

            def end(self) -> None:
                pass

        options: dict[str, Any] = {"do_sample": load.temperature > 0}
        options |= {"temperature": load.temperature, "top_k": 0, "top_p": 1.0} if load.temperature else {}
        options |= {"eos_token_id": self._stops or None, "pad_token_id": 0, "max_new_tokens": load.max_tokens}
        for task in tasks:
            replies.append(Reply(clock.now()))
            ids = torch.tensor([task.ids], device=self._model.device)
            torch.manual_seed(task.seed)
            output = self._model.generate(ids, attention_mask=torch.ones_like(ids), streamer=Streamer(), **options)
            replies[-1].text = self._tokenizer.decode(output[0, len(task.ids) :], skip_special_tokens=True)
            yield


class LlamaCppOptions(BaseModel):
    """The value of one `--llama-cpp` flag."""

    model_config = ConfigDict(extra="forbid")

    model: FilePath
    draft_model: FilePath | None = None
    prompt_lookup: bool = False
    num_speculative_tokens: PositiveInt = 3

    @classmethod
    def parse(cls, text: str) -> "LlamaCppOptions":
        try:
            given = parse_json(text, "--llama-cpp") if text.lstrip().startswith("{") else {"model": Path(text)}
            options = cls.model_validate(given)
        except ValidationError as error:
            raise ConfigError(f"--llama-cpp: {explain(error, cls, 'key')}") from None
        drafters = bool(options.draft_model) + options.prompt_lookup
        if drafters > 1 or (not drafters and "num_speculative_tokens" in given):
            raise ConfigError("--llama-cpp: to speculate, give exactly one of draft_model and prompt_lookup")
        return options


class LlamaCppBackend(Backend):
    """llama-cpp-python on a GGUF file, one request at a time, with or without its own speculation."""

    batches = False

    def __init__(self, options: LlamaCppOptions, target: Any) -> None:
        try:
            import llama_cpp  # noqa: F401
        except ImportError:
            raise ConfigError("--llama-cpp needs llama-cpp-python; install it with pip, or drop the flag") from None
        mode = f" + {options.draft_model.stem}" if options.draft_model else " + lookup" * options.prompt_lookup
        mode += f" k={options.num_speculative_tokens}" if "num_speculative_tokens" in options.model_fields_set else ""
        self.name = f"llama.cpp {options.model.stem}{mode}"
        self._options, self._target = options, target
        self._model: Any = None

    def _load(self, path: Path, context: int, **options: Any) -> Any:
        import torch
        from llama_cpp import Llama

        threads = torch.get_num_threads()
        layers = -1 if self._target.kernels.device.type == "cuda" else 0
        options |= {"n_threads": threads, "n_threads_batch": threads, "n_gpu_layers": layers, "flash_attn": True}
        try:
            model = Llama(str(path), n_ctx=context, verbose=False, **options)
        except Exception as error:
            raise ModelError(f"llama.cpp cannot load {path} ({describe(error)}); give a GGUF file") from error
        if model.n_vocab() != self._target.model.vocab_size:
            raise ModelError(f"{path} has another vocabulary than {self._target.model.name!r}; convert that model")
        return model

    def restart(self, load: Load, longest: int) -> None:
        import numpy as np
        from llama_cpp.llama_speculative import LlamaPromptLookupDecoding

        self._model = None  # freed before the next is loaded
        context = max(longest + load.max_tokens + 128, 2048)
        count = self._options.num_speculative_tokens
        drafter: Any = LlamaPromptLookupDecoding(3, count) if self._options.prompt_lookup else None
        if self._options.draft_model:
            small = self._load(self._options.draft_model, context)

            def drafter(tokens: Any) -> Any:
                return np.fromiter(islice(small.generate(tokens.tolist(), temp=0), count), np.intc)

        self._model = self._load(self._options.model, context, draft_model=drafter, logits_all=drafter is not None)

    def run(self, tasks: Sequence[Task], load: Load, clock: Clock, replies: list[Reply]) -> Iterator[None]:
        sampling = {"temp": load.temperature, "top_k": 0, "top_p": 1.0, "min_p": 0.0}
        for task in tasks:
            replies.append(reply := Reply(clock.now()))
            self._model.set_seed(task.seed)
            tokens = []
            for token in islice(self._model.generate(task.ids, **sampling), load.max_tokens):
                tokens.append(token)
                reply.note(clock.now(), len(tokens))
                if token in self._target.model.eos_ids:
                    break
                yield
            reply.text = self._target.model.tokenizer.wrapped.decode(tokens, skip_special_tokens=True)


class ServerBackend(Backend):
    """An OpenAI-compatible server, timed through streamed requests."""

    restarts = False

    def __init__(self, url: str, api_key: str | None, model: str) -> None:
        if not re.fullmatch(r"https?://[^\s/@]+(/\S*)?", url):
            raise ConfigError("--url takes an address such as http://127.0.0.1:8000; give any key with --api-key")
        self.name = url
        self._key = api_key
        self._base = re.sub(r"(/v1(/chat/completions|/completions|/models)?)?/*$", "", url, count=1) + "/v1"
        self.target: Any = None  # our own copy of its model, to be set before it runs
        with self._open("models") as response:
            served = [entry["id"] for entry in json.load(response)["data"]]
            self._model = model if model in served else served[0]
        if len(served) > 1 and model not in served:
            raise ConfigError(f"{url} serves {', '.join(served)}; give one of those as --model")
        if self._model != model:
            print(f"note: {url} calls its model {self._model!r}; make sure that it is {model!r}", file=sys.stderr)

    def describe(self) -> dict[str, Any]:
        return {"served_model": self._model}

    @contextmanager
    def _open(self, route: str, body: dict[str, Any] | None = None) -> Iterator[Any]:
        data = None if body is None else json.dumps(body).encode()
        url = f"{self._base}/{route}"
        try:
            request = urllib.request.Request(url, data, {"Content-Type": "application/json"})
            if self._key:
                request.add_unredirected_header("Authorization", f"Bearer {self._key}")
            with urllib.request.urlopen(request, timeout=_TIMEOUT) as response:
                yield response
        except ForerunError:
            raise
        except urllib.error.HTTPError as error:
            said = error.read(300).decode(errors="replace")
            raise RequestError(f"{url} answered {error.code} {error.reason}: {said}") from None
        except Exception as error:
            problem = f"{url} did not answer as an OpenAI server does ({describe(error)})"
            raise RequestError(f"{problem}; check --url, and that the server is up") from error

    def _ask(self, task: Task, load: Load, clock: Clock) -> tuple[Reply, str]:
        """Stream one reply. Also return its first piece of text."""
        body = {"model": self._model, "temperature": load.temperature, "max_tokens": load.max_tokens, "seed": task.seed}
        # A server fills in the model's own defaults, which the other engines do not use.
        body |= {name: value for name, value in _NEUTRAL.items() if name in self.target.sampling_defaults}
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        body |= {"messages": task.question.messages} if task.raw is None else {"prompt": task.raw}
        reply = Reply(clock.now())
        counted = None
        opening = ""
        with self._open("chat/completions" if task.raw is None else "completions", body) as response:
            for line in response:
                if not line.startswith(b"data:") or (data := line[5:].strip()) == b"[DONE]":
                    continue
                if (event := json.loads(data)).get("error"):
                    raise RequestError(f"{self.name} failed on a prompt: {event['error']}")
                for choice in event.get("choices") or ():
                    delta = choice.get("delta") or {}
                    thought = delta.get("reasoning_content") or delta.get("reasoning") or ""
                    if piece := thought + (delta.get("content") or choice.get("text") or ""):
                        reply.text += piece
                        opening = opening or piece
                        reply.note(clock.now(), 0)
                counted = (event.get("usage") or {}).get("completion_tokens", counted)
        if counted is None:
            raise RequestError(f"{self.name} does not count its tokens; it must honour stream_options.include_usage")
        reply.note(clock.now(), counted)
        return reply, opening

    def run(self, tasks: Sequence[Task], load: Load, clock: Clock, replies: list[Reply]) -> Iterator[None]:
        # A server cannot be paused, so it yields only where no request is open.
        for group in ([task] for task in tasks) if load.concurrency == 1 else [list(tasks)]:
            with ThreadPoolExecutor(load.concurrency) as pool:  # on an error, `map` cancels the rest
                for reply, opening in pool.map(lambda task: self._ask(task, load, clock), group):
                    # A server may send several tokens at once.
                    reply.first_tokens = min(max(len(self.target.tokenizer.encode(opening, False)), 1), reply.tokens)
                    replies.append(reply)
            yield
