"""A model's warm-up text on disk: one safetensors file, named for the format, the model and its contents."""

import hashlib
import os
import re
import tempfile
import zlib
from collections.abc import Sequence
from itertools import islice, pairwise
from pathlib import Path

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from forerun.core.api.proposer import Sample
from forerun.core.config.user_files import cache_folder
from forerun.core.errors import describe, logger

_VERSION = 1
_TABLES = ("sizes", "tokens", "likeliest", "probs")
_LEAST = 0.002  # alternatives that are less likely are left out, as reading them would slow every start


def _checksum(tables: dict[str, NDArray[np.generic]]) -> int:
    parts = (f"{tables[name].shape} {tables[name].dtype}".encode() + tables[name].tobytes() for name in _TABLES)
    return zlib.crc32(b"".join(parts))


class SampleStore:
    """Reads and writes the file of one model's warm-up samples."""

    def __init__(self, folder: Path | None, name: str, key: str, vocab_size: int) -> None:
        self.folder = cache_folder(folder)
        stem = re.sub(r"[^\w.-]+", "_", Path(name).name, flags=re.ASCII)[:60]
        digest = hashlib.sha256(f"{key} {vocab_size}".encode()).hexdigest()[:20]
        # The model's name is there only for people: the same model may come under another.
        found = self.folder.glob(f"warm-up-v{_VERSION}-*-{digest}.safetensors") if os.path.isdir(self.folder) else ()
        self.path = min(found, default=self.folder / f"warm-up-v{_VERSION}-{stem}-{digest}.safetensors")

    def read(self) -> list[Sample] | None:
        """Return the samples, or None if the file is missing or damaged."""
        if not os.path.exists(self.path):
            return None
        try:
            tables = safetensors.numpy.load(self.path.read_bytes())
            if tables["checksum"].tolist() != [_checksum(tables)]:
                raise ValueError("its checksum is wrong")
        except Exception as error:  # damage shows in many ways
            logger.warning("%s is damaged (%s), so the warm-up runs again", self.path, describe(error))
            return None
        kept = tables["probs"] >= _LEAST
        pairs = list(zip(tables["likeliest"][kept].tolist(), tables["probs"][kept].tolist(), strict=True))
        ends = [0, *kept.sum(1).cumsum().tolist()]
        likeliest = (tuple(pairs[start:end]) for start, end in pairwise(ends))
        tokens = iter(tables["tokens"].tolist())
        return [
            Sample(tuple(islice(tokens, prompt + reply)), prompt, tuple(islice(likeliest, reply)))
            for prompt, reply in tables["sizes"].tolist()
        ]

    def require_writable(self) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=self.folder).close()

    def write(self, samples: Sequence[Sample]) -> None:
        rows = [row for sample in samples for row in sample.likeliest]
        pairs = np.array(rows, np.float64) if rows else np.zeros((0, 0, 2))
        tables: dict[str, NDArray[np.generic]] = {
            "sizes": np.array([(one.prompt_length, len(one.likeliest)) for one in samples], np.int32),
            "tokens": np.array([token for sample in samples for token in sample.tokens], np.int32),
            "likeliest": pairs[..., 0].astype(np.int32),
            "probs": pairs[..., 1].astype(np.float32),
        }
        # Renamed into place, so that an engine that starts meanwhile reads all of it or nothing.
        with tempfile.TemporaryDirectory(dir=self.folder) as work:
            part = Path(work) / self.path.name
            part.write_bytes(safetensors.numpy.save(tables | {"checksum": np.array([_checksum(tables)], np.int64)}))
            part.replace(self.path)
