"""`forerun collect` and `forerun train`."""

import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer

import forerun
from forerun.core.config.settings import Settings
from forerun.core.config.user_files import parse_json
from forerun.frontends.cli.flags import SAMPLING_DEFAULTS, ConfigFile, engine_flags, flags_from, given, with_shortcuts
from forerun.frontends.prompt_files import read_questions
from forerun.training.options import TRAINING_SETTINGS, CollectOptions, TrainOptions

PROMPTS_HELP = "Text with a prompt on each line, CSV, JSON Lines or JSON. Default: the model writes its own."
_ENDINGS = {
    "prompts": "every prompt has its reply",
    "minutes": "the time is up; run it again to add more",
    "max_size": "the store is full; raise --max-size to add more",
}


@contextmanager
def resumable() -> Iterator[None]:
    """Let SIGTERM, which job schedulers send, end the work as tidily as Ctrl-C does."""
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    except KeyboardInterrupt:
        print("interrupted; the work so far is kept, and the same command resumes it", file=sys.stderr)
        raise typer.Exit(130) from None
    finally:
        signal.signal(signal.SIGTERM, before)


@engine_flags(SAMPLING_DEFAULTS, defaults={"speculative_config": "no speculation"})
@flags_from(CollectOptions, "Collecting")
def collect(
    prompts: Annotated[Path | None, typer.Option(help=PROMPTS_HELP, rich_help_panel="Collecting")] = None,
    config: ConfigFile = None,
    **flags: Any,
) -> None:
    keywords = with_shortcuts(flags) | given(flags, CollectOptions)
    conversations = None if prompts is None else [question.messages for question in read_questions(prompts)]
    with resumable():
        result = forerun.collect(prompts=conversations, config=config, use_tqdm=True, **keywords)
    print(
        f"Stored {result.replies} replies of {result.tokens} tokens in {flags['out']}, "
        f"which now holds {result.total_tokens}: {_ENDINGS[result.stopped_by]}."
    )


@flags_from(Settings, "Settings", skip=Settings.model_fields.keys() - TRAINING_SETTINGS)
@flags_from(TrainOptions, "Training")
def train(config: ConfigFile = None, **flags: Any) -> None:
    keywords = given(flags, Settings) | given(flags, TrainOptions)
    if "options" in keywords:
        keywords["options"] = parse_json(keywords["options"], "--options")
    with resumable():
        result = forerun.train(config=config, use_tqdm=True, **keywords)
    print(
        f"Wrote {flags['out']}: {result.best.tokens_per_pass:.2f} tokens per pass on held-out text. "
        f"Use it with --spec-model {flags['out']}"
    )
