"""`forerun generate`."""

import atexit
import dataclasses
import gc
import json
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import typer

import forerun
from forerun.core.api.params import SamplingParams
from forerun.core.config.user_files import parse_json
from forerun.frontends.cli.colours import Painter
from forerun.frontends.cli.flags import ConfigFile, engine_flags, flags_from, given, with_shortcuts

_SAMPLING = "Sampling (the model's own defaults come before these; see --generation-config)"
_ONLY_FOR_PROGRAMS = ("logits_processors", "output_kind", "stream_interval", "spaces_between_special_tokens")


def _read_params(flags: dict[str, Any], as_json: bool) -> dict[str, Any]:
    """Return the sampling parameters that were given, checked before the model loads."""
    values = given(flags, SamplingParams)
    for name in values.keys() & {"logit_bias", "structured_outputs", "extra_args"}:
        values[name] = parse_json(flags[name], f"--{name.replace('_', '-')}")
    if not as_json and values.keys() & {"logprobs", "prompt_logprobs"}:
        raise forerun.RequestError("logprobs are printed only as data; add --json")
    SamplingParams(**{"max_tokens": None} | values)
    return values


def _add_request(engine: "forerun.Engine", prompt: Any, values: dict[str, Any]) -> SamplingParams:
    """Queue the prompt, with the model's defaults for the parameters that were not given."""
    defaults = engine.get_default_sampling_params().model_dump(exclude_unset=True)
    if (most := defaults.pop("max_tokens", None)) and "max_tokens" not in values:
        params = SamplingParams(**defaults | values, max_tokens=max(most, values.get("min_tokens", 0)))
        with suppress(forerun.ContextLengthError):  # the model's limit yields to the context
            engine.add_request("0", prompt, params)
            return params
    engine.add_request("0", prompt, params := SamplingParams(**{"max_tokens": None} | defaults | values))
    return params


def _read_prompt(argument: str) -> str:
    try:
        text = sys.stdin.read() if argument == "-" else argument
    except UnicodeDecodeError as error:
        problem = f"standard input is not {error.encoding} at byte {error.start}"
        raise forerun.RequestError(f"{problem}; convert it") from None
    if not text:
        raise forerun.RequestError("the prompt is empty; give some text")
    return text


def _id_prompt(text: str) -> dict[str, list[int]]:
    words = text.strip().strip("[]").replace(",", " ").split()
    if not all(word.isdecimal() for word in words):
        raise forerun.RequestError(f"with --ids the prompt is whole numbers, such as '5 9 14', not {text!r:.60}")
    return {"prompt_token_ids": [int(word) for word in words]}


def _text_prompt(engine: "forerun.Engine", text: str, raw: bool) -> Any:
    if engine.tokenizer is None:
        raise forerun.RequestError("this model has no tokenizer; name one with --tokenizer, or give ids with --ids")
    if not (raw or engine.tokenizer.chat_template):
        print("note: this model has no chat template, so the prompt is continued as it is", file=sys.stderr)
        raw = True
    return text if raw else engine.chat_prompt([{"role": "user", "content": text}])


@dataclasses.dataclass
class _Printer:
    """Prints each completion's text as it grows."""

    as_ids: bool
    painter: Painter | None
    printed: dict[int, int] = dataclasses.field(default_factory=dict)  # characters, by completion

    def print_new(self, result: forerun.RequestOutput, index: int = 0) -> None:
        output = result.outputs[index]
        start = self.printed.get(index, 0)
        text = " ".join(map(str, output.token_ids)) if self.as_ids else output.text
        print(self.painter.paint(result, index, text, start) if self.painter else text[start:], end="", flush=True)
        self.printed[index] = len(text)


def _run(engine: "forerun.Engine", printer: _Printer | None) -> tuple["forerun.RequestOutput", dict[str, float | None]]:
    start = time.perf_counter()
    first, first_count = None, 0  # when the first tokens came, and how many
    while True:
        for result in engine.step():
            now = time.perf_counter()
            count = sum(len(output.token_ids) for output in result.outputs)
            if first is None:
                first, first_count = now, count
            if printer:
                printer.print_new(result)
            if result.finished:
                rate = (count - first_count) / (now - first) if now > first else None
                return result, {"first_token_seconds": first - start, "seconds": now - start, "tokens_per_second": rate}


def _start(config: Path | None, settings: dict[str, Any]) -> "forerun.Engine":
    gc.disable()  # imports make a million lasting objects, and looking through them for garbage takes over a second
    try:
        return forerun.Engine(config=config, **settings)
    finally:
        gc.freeze()
        gc.enable()
        atexit.register(gc.unfreeze)  # or Triton reports its objects as leaked


def _as_json(result: "forerun.RequestOutput", timing: dict[str, float | None]) -> str:
    data = dataclasses.asdict(result)
    counts = result.speculation
    data["speculation"] |= {"tokens_per_pass": counts.tokens_per_pass, "acceptance_rate": counts.acceptance_rate}
    # JSON has no infinity, so an excluded token's logprob is written as -9999, as in OpenAI's API.
    finite = json.loads(json.dumps(data), parse_constant=lambda _: -9999.0)
    return json.dumps(finite | {"timing": timing})


def _summary(result: "forerun.RequestOutput", timing: dict[str, float | None]) -> str:
    counts = result.speculation
    tokens = sum(len(output.token_ids) for output in result.outputs)
    rate = timing["tokens_per_second"] or tokens / (timing["seconds"] or 1)
    return (
        f"{tokens} tokens, {rate:.1f} tokens per second, {counts.tokens_per_pass:.2f} tokens per pass "
        f"({counts.accepted} of {counts.drafted} drafted tokens accepted; "
        f"first token after {timing['first_token_seconds']:.2f} s)"
    )


@engine_flags()
@flags_from(SamplingParams, _SAMPLING, skip=["max_tokens", *_ONLY_FOR_PROGRAMS])
def generate(
    prompt: Annotated[str, typer.Argument(help="The prompt, or - to read it from standard input.")],
    raw: Annotated[
        bool, typer.Option("--raw", help="Continue the prompt as it is, without the chat template.")
    ] = False,
    as_ids: Annotated[
        bool, typer.Option("--ids", help="Read the prompt as token ids, and print ids. It needs no tokenizer.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print the result and the timings as JSON.")] = False,
    show_drafts: Annotated[
        bool, typer.Option("--show-drafts", help="Colour each token by the proposer that supplied it.")
    ] = False,
    config: ConfigFile = None,
    max_tokens: Annotated[
        int | None,
        typer.Option(help="Most tokens to generate. Default: to the context's end.", rich_help_panel=_SAMPLING),
    ] = None,
    **flags: Any,
) -> None:
    values = _read_params(flags | {"max_tokens": max_tokens}, as_json)
    settings = with_shortcuts(flags)
    text = _read_prompt(prompt)
    by_ids = _id_prompt(text) if as_ids else None
    if show_drafts and as_json:
        raise forerun.ConfigError("--show-drafts colours text; drop it, as the JSON has each token's 'drafted_by'")

    with _start(config, settings) as engine:
        params = _add_request(engine, by_ids or _text_prompt(engine, text, raw), values)
        as_ids = as_ids or not params.detokenize
        printer = _Printer(as_ids, Painter(None if as_ids else engine.tokenizer, params) if show_drafts else None)
        result, timing = _run(engine, None if as_json else printer)

    if as_json:
        print(_as_json(result, timing))
    else:
        for index in range(1, len(result.outputs)):
            print(f"\n\n--- completion {index + 1} ---")
            printer.print_new(result, index)
        print(flush=True)
        if printer.painter:
            print(printer.painter.legend(result), file=sys.stderr)
        print(_summary(result, timing), file=sys.stderr)
    if not result.speculation.lossless:
        print("note: this acceptor is lossy, so the text is not the model's own", file=sys.stderr)
    if result.error:  # the engine has logged it
        raise typer.Exit(1)
