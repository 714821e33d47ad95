"""What a training run keeps on disk: the head, and beside it a checkpoint to resume from."""

import json
import secrets
import shutil
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from filelock import FileLock, Timeout
from pydantic import TypeAdapter
from torch import Tensor

from forerun.core.errors import ConfigError, describe
from forerun.core.loader.identity import ModelIdentity
from forerun.training.store.files import PARTIAL, replacing, sync_folder, write_whole
from forerun.training.train.corpus import Cursor
from forerun.training.train.measuring import Evaluation

_FORMAT = 1
_CONFIG, _WEIGHTS = "config.json", "model.safetensors"
_RUN = "forerun_run"
_START_AFRESH = "train into a new folder, with --init to start from a head"


@dataclass
class Progress:
    """How far the training of a head has come, over all its runs. A checkpoint stores these fields by name."""

    target: ModelIdentity
    typical_length: int
    init: str | None
    config: str = ""  # the head's config.json
    step: int = 0
    tokens: int = 0
    seconds: float = 0.0
    run_steps: int = 0  # how many of the steps belong to a run that has not yet ended
    run_seconds: float = 0.0
    cursor: Cursor = field(default_factory=Cursor)
    history: list[Evaluation] = field(default_factory=list)
    best: Evaluation | None = None  # of the head that is published
    run: str = field(default_factory=lambda: secrets.token_hex(8))  # marks the head's weights as this run's


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, RuntimeError) as error:  # torch.save raises the second for a full disk
        cause = next((one.strerror for one in (error, error.__context__) if isinstance(one, OSError)), describe(error))
        way_out = "earlier work is kept, so mend that and run this again"
        raise ConfigError(f"cannot write {path} ({cause}); {way_out}") from None


class Checkpointer:
    """Publishes the head in the folder `out`, and keeps the checkpoint and the history in the folder `work`."""

    def __init__(self, out: Path, work: Path | None) -> None:
        self.out = out = out.expanduser().resolve()
        self.work = work.expanduser().resolve() if work else out.parent / f"{out.name}.training"
        self._checkpoint = self.work / "checkpoint.pt"
        if out.is_file() or self.work.is_relative_to(out):
            raise ConfigError(f"{out} must be a folder for the head alone; choose another, or move the checkpoints")
        if out.is_dir() and any(out.iterdir()) and not self._checkpoint.exists():
            raise ConfigError(
                f"{out} is not empty, and has no checkpoint in {self.work} to resume from; choose a new folder, "
                "with --init to start from a head"
            )

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other runs out of the folders."""
        with _writing(self.work):
            for folder in (self.work, self.out.parent):
                folder.mkdir(parents=True, exist_ok=True)
            with suppress(Timeout):
                (lock := FileLock(self.work / "lock")).acquire(timeout=0)
        if not lock.is_locked:
            raise ConfigError(f"another run is training {self.out}; wait for it, or choose another folder")
        try:
            yield
        finally:
            lock.release()
            if not self._checkpoint.exists():  # a run that was refused leaves nothing behind
                Path(lock.lock_file).unlink(missing_ok=True)
                if not any(self.work.iterdir()):
                    self.work.rmdir()

    def refuse(self, problem: str, way_out: str = _START_AFRESH) -> ConfigError:
        return ConfigError(f"the checkpoint in {self.work} {problem}; {way_out}")

    def restore(self) -> tuple[Progress | None, dict[str, Any]]:
        """Read the checkpoint, if there is one: its progress, and the states of the module and the optimiser."""
        if not self._checkpoint.exists():
            return None, {}
        try:
            with zipfile.ZipFile(self._checkpoint) as archive:
                if archive.testzip():
                    raise ValueError("its checksum is wrong")
            saved = torch.load(self._checkpoint, "cpu", weights_only=True)
            if saved["format"] <= _FORMAT:
                return TypeAdapter(Progress).validate_json(saved["progress"]), saved
        except Exception as error:  # damage shows in many ways
            raise self.refuse(f"is damaged ({describe(error)})") from None
        raise self.refuse(f"has a newer format, {saved['format']}", "upgrade forerun")

    def save(self, progress: Progress, **states: Any) -> None:
        saved = {"format": _FORMAT, "progress": TypeAdapter(Progress).dump_json(progress).decode(), **states}
        with _writing(self._checkpoint):
            with replacing(self._checkpoint) as file:
                torch.save(saved, file)
            lines = (json.dumps(asdict(one)) + "\n" for one in progress.history)
            write_whole(self.work / "history.jsonl", "".join(lines).encode())

    def forget(self) -> None:
        for path in (self._checkpoint, self.work / "history.jsonl"):
            path.unlink(missing_ok=True)

    def _require_own(self, progress: Progress) -> None:
        run = progress.run
        with suppress(OSError, safetensors.SafetensorError), safetensors.safe_open(self.out / _WEIGHTS, "pt") as file:
            run = (file.metadata() or {}).get(_RUN, "")
        config = self.out / _CONFIG
        if run != progress.run or (config.exists() and config.read_bytes() != progress.config.encode()):
            way_out = "move it, or choose a new folder"
            raise ConfigError(f"{self.out} holds another head than that of {self.work}; {way_out}")

    def published(self, progress: Progress) -> dict[str, Tensor] | None:
        """Read the head's tensors, unless they are absent or damaged. Refuses a folder that holds some other head."""
        self._require_own(progress)
        with suppress(OSError, safetensors.SafetensorError):
            return safetensors.torch.load((self.out / _WEIGHTS).read_bytes()) if (self.out / _CONFIG).exists() else None
        return None

    def publish(self, progress: Progress, tensors: Mapping[str, Tensor]) -> None:
        """Write the head. A run's config never changes, so after the first time one rename replaces the head."""
        self._require_own(progress)
        dtype = getattr(torch, json.loads(progress.config)["dtype"])
        stored = {
            name: one.to("cpu", dtype if one.is_floating_point() else one.dtype, copy=True).contiguous()
            for name, one in tensors.items()
        }
        folder = self.out if self.out.exists() else self.out.with_name(f".{self.out.name}{PARTIAL}")
        with _writing(self.out):
            try:
                folder.mkdir(exist_ok=True)
                write_whole(folder / _WEIGHTS, safetensors.torch.save(stored, {"format": "pt", _RUN: progress.run}))
                if not (self.out / _CONFIG).exists():  # last, as it is what makes the folder a head
                    write_whole(folder / _CONFIG, progress.config.encode())
                if folder != self.out:
                    sync_folder(folder.replace(self.out).parent)
            finally:
                if folder != self.out:
                    shutil.rmtree(folder, ignore_errors=True)
