"""A model's warm-up text on disk: one safetensors file, named for the format, the model and its contents."""

import hashlib
import math
import os
import re
import tempfile
import zlib
from collections.abc import Sequence
from contextlib import suppress
from itertools import islice, pairwise
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from forerun.core.api.proposer import Sample
from forerun.core.config.user_files import cache_folder
from forerun.core.errors import describe, logger
from forerun.core.registry.plugin_set import Target
from forerun.core.warm_up import WarmUpState

MOST_SECONDS = 300.0  # of writing, after which a slow model makes do with what it has
WAITING_SECONDS = 55.0  # the same, for whoever has to wait for the text
_MOST_TOKENS = 32_768  # more would slow every later start
SAMPLE_TOKENS = 256  # prompt included
_VERSION = 1
_TABLES = ("sizes", "tokens", "likeliest", "probs")
_LEAST = 0.002  # alternatives that are less likely are left out, as reading them would slow every start

_Tables: TypeAlias = dict[str, NDArray[Any]]


def _checksum(tables: _Tables) -> int:
    parts = (f"{tables[name].shape} {tables[name].dtype}".encode() + tables[name].tobytes() for name in _TABLES)
    return zlib.crc32(b"".join(parts))


def _as_tables(samples: Sequence[Sample]) -> _Tables:
    pairs = np.array([row for sample in samples for row in sample.likeliest], np.float64)
    return {
        "sizes": np.array([(one.prompt_length, len(one.likeliest)) for one in samples], np.int32),
        "tokens": np.array([token for sample in samples for token in sample.tokens], np.int32),
        "likeliest": pairs[..., 0].astype(np.int32),
        "probs": pairs[..., 1].astype(np.float32),
    }


def _as_samples(tables: _Tables) -> list[Sample]:
    kept = tables["probs"] >= _LEAST
    pairs = list(zip(tables["likeliest"][kept].tolist(), tables["probs"][kept].tolist(), strict=True))
    ends = [0, *kept.sum(1).cumsum().tolist()]
    likeliest = (tuple(pairs[start:end]) for start, end in pairwise(ends))
    tokens = iter(tables["tokens"].tolist())
    return [
        Sample(tuple(islice(tokens, prompt + reply)), prompt, tuple(islice(likeliest, reply)))
        for prompt, reply in tables["sizes"].tolist()
    ]


class SampleStore:
    """One model's warm-up samples, with how far their writing has come, and the file that keeps them."""

    def __init__(self, target: Target, folder: Path | None) -> None:
        model = target.model
        self.folder = cache_folder(folder)
        self.length = min(model.max_context, SAMPLE_TOKENS)
        self.wanted = min(model.vocab_size, _MOST_TOKENS)  # a small vocabulary has little to learn
        self.tokens = self.prompts = 0  # in replies, and asked
        self.seconds = 0.0  # of writing, over all starts
        self._tables: _Tables = {}
        template = model.require_tokenizer("the warm-up").wrapped.chat_template
        key = f"{target.checkpoint.fingerprint()} {self.length} {template} {model.vocab_size}"
        digest = hashlib.sha256(key.encode()).hexdigest()[:20]
        stem = re.sub(r"[^\w.-]+", "_", Path(model.name).name, flags=re.ASCII)[:60]
        # The model's name is there only for people: the same model may come under another.
        found = self.folder.glob(f"warm-up-v{_VERSION}-*-{digest}.safetensors") if os.path.isdir(self.folder) else ()
        self.path = min(found, default=self.folder / f"warm-up-v{_VERSION}-{stem}-{digest}.safetensors")
        self._read()

    @property
    def state(self) -> WarmUpState:
        return WarmUpState(self.tokens, self.tokens >= self.wanted or self.seconds >= MOST_SECONDS)

    def _read(self) -> None:
        if not os.path.exists(self.path):
            return
        try:
            tables = safetensors.numpy.load(self.path.read_bytes())
            if tables["checksum"].tolist() != [_checksum(tables)]:
                raise ValueError("its checksum is wrong")
            # A file without this table was written in one go.
            milliseconds, self.prompts = map(
                int, tables.get("progress", (1000 * WAITING_SECONDS, len(tables["sizes"])))
            )
        except Exception as error:  # damage shows in many ways
            logger.warning("%s is damaged (%s), so the warm-up begins again", self.path, describe(error))
            with suppress(OSError):
                self.path.unlink()
            return
        self.tokens, self.seconds = len(tables["probs"]), milliseconds / 1000
        self._tables = {name: tables[name] for name in _TABLES if self.tokens}

    def samples(self) -> list[Sample]:
        return _as_samples(self._tables) if self._tables else []

    def add(self, samples: Sequence[Sample]) -> list[Sample]:
        """Keep more samples, and return them just as a later start will have them."""
        if not samples:
            return []
        old, new = self._tables, _as_tables(samples)
        self._tables = {name: np.concatenate([old[name], new[name]]) for name in _TABLES} if old else new
        self.tokens = len(self._tables["probs"])
        return _as_samples(new)

    def require_writable(self) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=self.folder).close()

    def save(self) -> None:
        if not self._tables:
            return
        notes = {"checksum": [_checksum(self._tables)], "progress": [math.ceil(1000 * self.seconds), self.prompts]}
        data = safetensors.numpy.save(self._tables | {name: np.array(row, np.int64) for name, row in notes.items()})
        with suppress(FileNotFoundError):
            if self.path.stat().st_size > len(data) and not self.state.finished:
                return  # another engine has come further
        self.folder.mkdir(parents=True, exist_ok=True)
        # Renamed into place, so that an engine that starts meanwhile reads all of it or nothing.
        with tempfile.TemporaryDirectory(dir=self.folder) as work:
            part = Path(work) / self.path.name
            part.write_bytes(data)
            part.replace(self.path)
