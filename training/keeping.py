"""What a training run keeps on disk: the head, and beside it a checkpoint to resume from."""

import dataclasses
import json
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from filelock import FileLock, Timeout
from pydantic import TypeAdapter
from torch import Tensor

from forerun.core.errors import ConfigError, describe
from forerun.core.models.identity import ModelIdentity
from forerun.training.corpus import Cursor
from forerun.training.files import PARTIAL, replacing, sync_folder, write_whole
from forerun.training.measuring import Evaluation

_FORMAT = 1
_CONFIG, _WEIGHTS = "config.json", "model.safetensors"


@dataclass
class Progress:
    target: ModelIdentity
    typical_length: int
    init: str | None
    config: str = ""  # the head's config.json
    step: int = 0
    tokens: int = 0
    seconds: float = 0.0
    run_steps: int = 0  # of these, in a run that has not yet ended
    run_seconds: float = 0.0
    cursor: Cursor = field(default_factory=Cursor)
    history: list[Evaluation] = field(default_factory=list)
    best: Evaluation | None = None  # of the head that is published
    held_out: str = ""  # names the text that it was measured on


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, RuntimeError) as error:  # torch.save raises the second for a full disk
        cause = next((one.strerror for one in (error, error.__context__) if isinstance(one, OSError)), describe(error))
        raise ConfigError(
            f"cannot write {path} ({cause}); earlier work is kept, so mend that and run this again"
        ) from None


class Keeper:
    def __init__(self, out: Path, work: Path | None) -> None:
        self.out = out.expanduser().resolve()
        self._work = work.expanduser().resolve() if work else self.out.parent / f"{self.out.name}.training"
        self._checkpoint = self._work / "checkpoint.pt"
        if self.out.is_file() or self._work.is_relative_to(self.out):
            raise ConfigError(
                f"{self.out} must be a folder for the head alone; choose another, or move the checkpoints"
            )
        if self.out.is_dir() and any(self.out.iterdir()) and not self._checkpoint.exists():
            raise ConfigError(
                f"{self.out} is not empty, and has no checkpoint in {self._work} to resume from; choose a new folder, "
                "with --init to start from a head"
            )

    @contextmanager
    def alone(self) -> Iterator[None]:
        with _writing(self._work):
            for folder in (self._work, self.out.parent):
                folder.mkdir(parents=True, exist_ok=True)
            try:
                (lock := FileLock(self._work / "lock")).acquire(timeout=0)
            except Timeout:
                raise ConfigError(
                    f"another run is training {self.out}; wait for it, or choose another folder"
                ) from None
        try:
            yield
        finally:
            lock.release()
            if not self._checkpoint.exists():  # it was refused, and leaves nothing behind
                Path(lock.lock_file).unlink(missing_ok=True)
                if not any(self._work.iterdir()):
                    self._work.rmdir()

    def refuse(self, problem: str) -> ConfigError:
        return ConfigError(
            f"the checkpoint in {self._work} {problem}; train into a new folder, with --init to start from a head"
        )

    def restore(self) -> tuple[Progress | None, dict[str, Any]]:
        """With the module's and the optimiser's state, if there is a checkpoint."""
        if not self._checkpoint.exists():
            return None, {}
        try:
            saved = torch.load(self._checkpoint, "cpu", weights_only=True)
            if saved["format"] <= _FORMAT:
                return TypeAdapter(Progress).validate_json(saved["progress"]), saved
        except Exception as error:  # damage shows in many ways
            raise self.refuse(f"is damaged ({describe(error)})") from None
        raise ConfigError(f"the checkpoint in {self._work} has a newer format, {saved['format']}; upgrade forerun")

    def save(self, progress: Progress, **states: Any) -> None:
        with _writing(self._checkpoint):
            with replacing(self._checkpoint) as file:
                torch.save(
                    {"format": _FORMAT, "progress": TypeAdapter(Progress).dump_json(progress).decode(), **states}, file
                )
            lines = (json.dumps(dataclasses.asdict(one)) + "\n" for one in progress.history)
            write_whole(self._work / "history.jsonl", "".join(lines).encode())

    def has_published(self, config: str) -> bool:
        """Refuses a folder that has come to hold some other head."""
        if not (path := self.out / _CONFIG).exists():
            return False
        if path.read_bytes() != config.encode():
            raise ConfigError(f"{path} is not that of this run's head; move it away, or train into a new folder")
        return (self.out / _WEIGHTS).exists()

    def publish(self, config: str, tensors: Mapping[str, Tensor]) -> None:
        """A run's config never changes, so after the first time one rename replaces the head."""
        dtype = getattr(torch, json.loads(config)["dtype"])
        stored = {
            name: one.to("cpu", dtype if one.is_floating_point() else one.dtype, copy=True).contiguous()
            for name, one in tensors.items()
        }
        folder = self.out if self.out.exists() else self.out.with_name(f".{self.out.name}{PARTIAL}")
        with _writing(self.out):
            try:
                folder.mkdir(exist_ok=True)
                write_whole(folder / _WEIGHTS, safetensors.torch.save(stored, {"format": "pt"}))
                if not self.has_published(config):
                    write_whole(folder / _CONFIG, config.encode())  # last, as it is what makes the folder a head
                if folder != self.out:
                    sync_folder(folder.replace(self.out).parent)
            finally:
                if folder != self.out:
                    shutil.rmtree(folder, ignore_errors=True)
