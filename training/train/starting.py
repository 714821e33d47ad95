"""`forerun.train`: checks the arguments, and starts or resumes a run."""

import json
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from forerun.core.api.trainer import Trainer, TrainingSetup
from forerun.core.config.settings import Settings, load_settings
from forerun.core.device import hardware
from forerun.core.errors import ConfigError, ForerunError, ModelError, describe
from forerun.core.loader.files import Files
from forerun.core.loader.hub import HubAccess
from forerun.core.loader.identity import HEAD_KEY, SAMPLE_KEY
from forerun.core.registry.plugin_set import close_plugin
from forerun.core.registry.registry import Choice, Registry
from forerun.training.options import TRAINING_SETTINGS, TrainOptions, split
from forerun.training.progress import progress_bar
from forerun.training.train.checkpointer import Checkpointer, Progress
from forerun.training.train.examples import grouped
from forerun.training.train.loop import Loop
from forerun.training.train.measuring import Evaluation
from forerun.training.train.optimiser import Optimiser
from forerun.training.train.teacher import Teacher
from forerun.training.train.training_data import TrainingData

_SAMPLE_TOKENS = 2048


@dataclass(frozen=True)
class TrainResult:
    """The evaluations that `train` returns."""

    best: Evaluation  # of the head that is published
    history: list[Evaluation]  # including those of earlier runs


def _setup(options: TrainOptions, teacher: Teacher, data: TrainingData, progress: Progress) -> TrainingSetup:
    return TrainingSetup(
        options=None,
        num_speculative_tokens=options.num_speculative_tokens,
        taps=data.taps,
        device=data.device,
        target_name=progress.target.name,
        target_config=teacher.config,
        embedding=teacher.embedding,
        output=teacher.output,
        token_counts=data.corpus.token_counts.to(data.device),
        typical_length=progress.typical_length,
        sample=data.pack(next(grouped(data.corpus.in_order(), _SAMPLE_TOKENS))),
    )


def _start_from(head: str, module: torch.nn.Module, config: dict[str, Any]) -> None:
    """Load another head's trained weights. Frozen tensors are not loaded, as they follow the new target and store."""
    files = Files(head, None, "config.json")
    for key, layers in files.config_json().items():
        if key.endswith("layer_ids") and config.get(key, layers) != layers:
            raise ModelError(f"head {head!r} reads the layers {layers}, not {config[key]}; use those, or drop --init")
    stored = files.tensors()
    trained = {name: parameter for name, parameter in module.named_parameters() if parameter.requires_grad}
    tensors = {name: stored[name]() for name in trained if name in stored}
    for name, parameter in trained.items():
        if name not in tensors or tensors[name].shape != parameter.shape:
            raise ModelError(
                f"cannot start from head {head!r}, which has no {name!r} of the shape {list(parameter.shape)}; "
                "give the method and options that it was trained with, or drop --init"
            )
    module.load_state_dict(tensors, strict=False)


def _config(choice: Choice, trainer: Trainer, teacher: Teacher, progress: Progress) -> str:
    keys = {"dtype": str(teacher.output.dtype).removeprefix("torch."), HEAD_KEY: progress.target.model_dump()}
    if not progress.config or SAMPLE_KEY in progress.config:  # a run keeps the config that it began with
        keys[SAMPLE_KEY] = teacher.sample
    if not isinstance(getattr(trainer, "module", None), torch.nn.Module):
        raise ConfigError(f"{choice.registration} must set `module` to a torch.nn.Module")
    try:
        return json.dumps(trainer.config() | keys, indent=2) + "\n"
    except ForerunError:
        raise
    except Exception as error:
        raise ConfigError(f"{choice.registration} failed in config(): {describe(error)}") from error


def _prepare(
    options: TrainOptions, choice: Choice, teacher: Teacher, verbose: bool, stack: ExitStack, checkpointer: Checkpointer
) -> Loop:
    progress, states = checkpointer.restore()
    init = str(options.init) if options.init else None
    if progress and (difference := teacher.identity.difference(progress.target)):
        raise checkpointer.refuse(f"is for {progress.target.name!r}, with {difference} than the model has")
    bar = stack.enter_context(progress_bar("Training", verbose))
    needs_taps = bool(choice.registration.plugin.taps(teacher.num_layers))
    data = TrainingData(options, teacher, needs_taps, bar)
    progress = progress or Progress(teacher.identity, data.corpus.typical_length, init)
    data.seed(str(options.seed))
    trainer: Trainer = choice.build(_setup(options, teacher, data, progress))
    stack.callback(close_plugin, trainer)
    config = _config(choice, trainer, teacher, progress)
    optimiser = Optimiser(trainer.module.to(data.device))
    if states and (config != progress.config or init not in (None, progress.init)):
        raise checkpointer.refuse("is for another method, options, layers, --init or --num-speculative-tokens")
    if states:
        trainer.module.load_state_dict(states["module"])
        optimiser.restore(states["optimiser"])
    elif init:
        _start_from(init, trainer.module, json.loads(config))
    progress.config = config
    return Loop(options, data, trainer, optimiser, progress, checkpointer, bar)


def train(
    model: Any = None,
    *,
    config: str | Path | None = None,
    plugins: Iterable[object] = (),
    use_tqdm: bool = False,
    **keywords: Any,
) -> TrainResult:
    """`forerun train`, whose flags are the `keywords`."""
    options, given = split(TrainOptions, keywords)
    for name in given.keys() - TRAINING_SETTINGS:
        raise ConfigError(f"the setting {name!r} has no part in training; drop it")
    if options.minutes and options.steps:
        raise ConfigError("both minutes and steps are set; drop one")
    return train_with(load_settings(config, {"model": model, **given}), options, plugins, use_tqdm)


def train_with(settings: Settings, options: TrainOptions, plugins: Iterable[object], use_tqdm: bool) -> TrainResult:
    choice = Registry(plugins).find("trainer", options.method, "method to train").choose(options.options)
    checkpointer = Checkpointer(options.out, options.checkpoint_dir)
    device = hardware.choose_device(settings.device, "auto")
    hardware.fit_threads()
    # The caller's autograd state and random numbers neither matter nor change.
    with checkpointer.locked(), torch.inference_mode(False), torch.enable_grad(), ExitStack() as stack:
        stack.enter_context(hardware.current(device))
        stack.enter_context(torch.random.fork_rng([device] if device.type == "cuda" else []))
        stack.enter_context(HubAccess.of(settings).in_force())  # for the head to start from
        loop = _prepare(options, choice, Teacher.load(settings), use_tqdm, stack, checkpointer)
        return TrainResult(loop.run(), loop.progress.history)
