"""Reads feature batches, and refuses any that is incomplete, damaged or for another model."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, Self

import safetensors.torch
import torch
from pydantic import ValidationError
from torch import Tensor

from forerun.core.errors import FeatureError, describe, explain
from forerun.core.loader.identity import ModelIdentity
from forerun.core.loader.tensor_files import stamp_of
from forerun.training.store.manifest import FEATURES, TAPS, FeatureManifest, NewerSchema

_REMOVE = "remove that batch, or copy it again"


@dataclass(frozen=True)
class FeatureTensors:
    """The hidden states in a feature batch."""

    features: Tensor  # [selected tokens, hidden_size]: what the output layer was given
    taps: Tensor | None  # [packed positions, layers * hidden_size]; zeros at each sequence's last, which was never run


@dataclass(frozen=True)
class FeatureBatch:
    """A batch whose manifest is valid and ready, and whose payload is there."""

    path: Path  # of the manifest
    manifest: FeatureManifest

    @classmethod
    def open(cls, path: str | Path) -> Self:
        try:
            manifest = FeatureManifest.model_validate_json(Path(path).read_bytes())
        except OSError as error:
            raise FeatureError(f"cannot read feature batch {path}: {error.strerror}") from None
        except ValidationError as error:
            reason = explain(error, FeatureManifest, "field", most=1)
            is_newer = isinstance(error.errors()[0].get("ctx", {}).get("error"), NewerSchema)
            way_out = "" if is_newer else f"; {_REMOVE}"  # a newer batch is sound, and its reason gives the way out
            raise FeatureError(f"feature batch {path} is refused: {reason}{way_out}") from None
        if not manifest.ready:
            raise FeatureError(f"feature batch {path} is not ready; wait for its writer to finish, or remove it")
        (batch := cls(Path(path), manifest))._require_payload()
        return batch

    def _error(self, problem: str, way_out: str = _REMOVE) -> FeatureError:
        return FeatureError(f"feature batch {self.path} {problem}; {way_out}")

    def require_model(self, identity: ModelIdentity) -> None:
        """Refuse the batch unless it came from this model."""
        if (manifest := self.manifest).schema_version == 1:
            problem = "has schema 1, whose versions and digests are its writer's own"
            raise self._error(problem, "keep it in another folder")
        own = ModelIdentity(
            name=manifest.model_name or manifest.run_id,
            weight_version=manifest.policy_source_version,
            config_digest=manifest.model_config_digest,
            tokenizer_digest=manifest.tokenizer_digest,
        )
        if difference := identity.difference(own):
            problem = f"comes from {own.name!r}, with {difference} than {identity.name!r} has now"
            raise self._error(problem, "use that model, or collect into a new folder")

    @contextmanager
    def _file(self, name: str) -> Iterator[BinaryIO]:
        folder = self.path.parent.resolve()
        try:
            if (path := (folder / name).resolve()).parent != folder:
                raise self._error(f"names the file {name!r}, which leaves its folder", "put the file itself beside it")
            if not path.is_file():
                raise self._error(f"lacks its file {name!r}")
            with path.open("rb") as file:
                yield file
        except FeatureError:
            raise
        except (OSError, ValueError, RuntimeError) as error:
            raise self._error(f"has a file {name!r} that cannot be read ({describe(error)})") from None

    def _require_payload(self) -> None:
        """Refuse a payload that is missing or too short, reading only the length of its header."""
        manifest = self.manifest
        with self._file(manifest.payload_ref) as file:
            least = 8 + int.from_bytes(file.read(8), "little") + (manifest.byte_count if manifest.hidden_size else 0)
            if file.seek(0, os.SEEK_END) < least:
                raise self._error(f"has a truncated or damaged file {manifest.payload_ref!r}")

    def _read(self, name: str) -> tuple[dict[str, Tensor], bytes]:
        with self._file(name) as file:
            data = file.read()
        try:
            return safetensors.torch.load(data), data
        except Exception as error:  # damage shows in many ways
            raise self._error(f"has a truncated or damaged file {name!r} ({describe(error)})") from None

    def load(self) -> FeatureTensors:
        """Read the payload, and check it against the manifest."""
        manifest, name = self.manifest, self.manifest.payload_ref
        tensors, data = self._read(name)
        if manifest.checksum and hashlib.sha256(data).hexdigest() != manifest.checksum:
            raise self._error(f"fails its checksum: {name!r} has changed since it was written")
        found = {key: (tuple(tensor.shape), str(tensor.dtype)) for key, tensor in tensors.items()}
        widths = (tensor.shape[1] for tensor in tensors.values() if tensor.ndim == 2)  # for schema 1's first form
        shapes = manifest._shapes(manifest.hidden_size or next(widths, 0))
        if found != (expected := {key: (shape, f"torch.{manifest.dtype}") for key, shape in shapes.items()}):
            raise self._error(f"holds {found}, but its manifest calls for {expected}")
        # The extremes show any NaN or infinity, for far less than looking at each value would cost.
        if not all(one.numel() and torch.stack(one.aminmax()).isfinite().all() for one in tensors.values()):
            raise self._error("holds values that are NaN, infinite or missing")
        return FeatureTensors(tensors[FEATURES], tensors.get(TAPS))

    def load_output_layer(self) -> Tensor | None:
        """The output layer's weight [vocabulary, hidden_size], if the batch has a snapshot of it."""
        if not (name := self.manifest.head_snapshot_ref):
            return None
        weight = self._read(name)[0].get("weight")
        if weight is None or weight.ndim != 2 or self.manifest.hidden_size not in (None, weight.shape[1]):
            raise self._error(f"has a head snapshot {name!r} without a 'weight' of its width")
        return weight


class Payload:
    """The file of a batch that has been checked, from which rows are read as they are needed."""

    def __init__(self, batch: FeatureBatch) -> None:
        self._path = batch.path.parent / batch.manifest.payload_ref
        self._version = self._version_now()

    def _version_now(self) -> tuple[int, int] | None:
        try:
            return stamp_of(self._path)
        except OSError:
            return None

    def rows(self, **spans: slice) -> dict[str, Tensor]:
        """Copy some rows of each tensor that is named."""
        if self._version is None or self._version_now() != self._version:
            raise FeatureError(f"{self._path} has changed or gone since it was checked; run the command again")
        with safetensors.safe_open(self._path, "pt") as file:
            return {name: file.get_slice(name)[span].clone() for name, span in spans.items()}


def _manifests_under(folder: Path) -> Iterator[Path]:
    """Find the manifests at any depth. Links to folders are followed, but each folder is read only once."""

    def refuse(error: OSError) -> None:
        if not isinstance(error, FileNotFoundError):  # a writer removes its folder if that stays empty
            raise FeatureError(f"cannot read {error.filename}: {error.strerror}")

    seen = set[str]()
    for place, folders, files in os.walk(folder, onerror=refuse, followlinks=True):
        if (real := os.path.realpath(place)) in seen:
            folders.clear()
        else:
            seen.add(real)
            yield from (Path(place, name) for name in files if Path(name).match("batch-*.json"))


def read_features(folder: str | Path) -> Iterator[FeatureBatch]:
    """Open each batch at any depth under a folder, in the order of their paths."""
    if not (folder := Path(folder).expanduser()).is_dir():
        raise FeatureError(f"{folder} is not a folder of features; make one with `forerun collect`")
    return map(FeatureBatch.open, sorted(_manifests_under(folder)))
