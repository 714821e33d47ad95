"""Adds batches to a feature store."""

import atexit
import hashlib
import itertools
import secrets
import threading
import time
from collections.abc import Sequence
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import get_args

import safetensors.torch
import torch
from filelock import FileLock
from torch import Tensor
from torch.nn import functional

from forerun.core.errors import FeatureError, describe, unknown
from forerun.core.loader.identity import ModelIdentity
from forerun.training.store.files import PARTIAL, write_whole
from forerun.training.store.manifest import FEATURES, SCHEMA_VERSION, TAPS, FeatureDtype, FeatureManifest
from forerun.training.store.reader import read_features
from forerun.training.store.size import ROUND, StoreSize, batch_name
from forerun.training.store.token_map import FeatureSequence, TokenMap

_BATCH_BYTES = 64 << 20
_BATCH_SECONDS = 30  # a kill loses what has not been written
_LOCK = "writing.lock"
_BATCH_OVERHEAD, _TOKEN_OVERHEAD = 2048, 160  # the most bytes that a batch and a token take beyond their tensors

_Entry = tuple[FeatureSequence, Tensor, Tensor]  # a sequence, its taps and its features


def _clear_remains(folder: Path) -> None:
    """Delete the half-written files of writers that were killed."""
    for path in folder.glob(f"*/{_LOCK}"):
        with suppress(OSError), FileLock(path, timeout=0):  # a writer that is alive holds its lock
            for file in path.parent.glob(f"{ROUND}/batch-*"):
                if file.suffix == PARTIAL or (file.suffix == ".safetensors" and not file.with_suffix(".json").exists()):
                    file.unlink()


class FeatureWriter(AbstractContextManager["FeatureWriter"]):
    """Adds sequences to a feature store, on its own thread and in its own subfolder, so writers may share a store."""

    def __init__(
        self,
        folder: str | Path,
        identity: ModelIdentity,
        layer_ids: Sequence[int],
        *,
        dtype: FeatureDtype = "bfloat16",
        max_size: int | None = None,
    ) -> None:
        """`max_size` is in bytes, and limits the whole store, with what it holds already."""
        if dtype not in get_args(FeatureDtype):
            raise FeatureError(unknown("dtype for features", str(dtype), get_args(FeatureDtype)))
        self.folder = Path(folder).expanduser()
        self.identity, self.layer_ids = identity, tuple(layer_ids)
        if list(layer_ids) != sorted(set(layer_ids)):
            raise FeatureError(f"layer_ids must ascend, which {list(layer_ids)} does not; give each once, in order")
        self.tokens = 0  # in the replies that were added
        self.full = False  # a sequence was refused for lack of room
        self._dtype, self._max_size = dtype, max_size
        self._width = 0  # the hidden size, once a sequence was added
        self._run = f"{time.strftime('%Y%m%dT%H%M%S', time.gmtime())}-{secrets.token_hex(3)}"
        self._place = self.folder / self._run / ROUND
        self._lock = FileLock(self.folder / self._run / _LOCK, thread_local=False)
        self._change = threading.Condition()  # guards the attributes below
        self._entries: list[_Entry] = []
        self._waiting_bytes = self._writing_bytes = 0
        self._urgent = self._closed = False
        self._failure: FeatureError | None = None
        try:
            self._open()
        except OSError as error:
            raise self._cannot_write(error, "choose another folder") from None
        self._thread = threading.Thread(target=self._serve, name="forerun-features", daemon=True)
        self._thread.start()
        atexit.register(self.close)

    def _cannot_write(self, error: Exception, way_out: str) -> FeatureError:
        cause = error.strerror if isinstance(error, OSError) else describe(error)
        return FeatureError(f"cannot write features to {self.folder} ({cause}); {way_out}")

    def _open(self) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        for batch in read_features(self.folder):
            batch.require_model(self.identity)
            if batch.manifest.layer_ids != self.layer_ids:
                raise FeatureError(
                    f"{self.folder} holds the layers {list(batch.manifest.layer_ids)}, not {list(self.layer_ids)}; "
                    "collect the same ones, or use a new folder"
                )
        _clear_remains(self.folder)
        self._stored = StoreSize(self.folder)
        self._place.mkdir(parents=True)
        self._lock.acquire()

    @property
    def byte_count(self) -> int:
        """An upper bound on the store's size once everything that was added is written."""
        return self._stored.total + self._waiting_bytes + self._writing_bytes

    def add(self, token_ids: Sequence[int], prompt_length: int, taps: Tensor, features: Tensor) -> bool:
        """Add a prompt with its reply, and return False if the store is full. Raises if an earlier write has failed.

        `taps` has a row for each token but the last. `features` has one for each token of the reply: the output layer's
        input that predicted it.
        """
        rows, replied = len(token_ids) - 1, len(token_ids) - prompt_length
        width = self._width or features.shape[-1]
        shapes = [(rows, len(self.layer_ids) * width), (replied, width)]
        if not 0 < replied <= rows or [taps.shape, features.shape] != shapes:
            raise FeatureError(
                f"a prompt of {prompt_length} tokens and a reply of {replied}, of which neither may be 0, need taps "
                f"and features of the shapes {shapes}, not {[tuple(taps.shape), tuple(features.shape)]}"
            )
        taps, features = (one.detach().to("cpu", getattr(torch, self._dtype), copy=True) for one in (taps, features))
        if not (taps.isfinite().all() and features.isfinite().all()):
            raise FeatureError(f"the hidden states are not all finite in {self._dtype}; store them in bfloat16")
        taps = functional.pad(taps, (0, 0, 0, 1))
        size = taps.nbytes + features.nbytes + len(token_ids) * _TOKEN_OVERHEAD + _BATCH_OVERHEAD
        with self._change:
            self._change.wait_for(lambda: self._failure or self._waiting_bytes < _BATCH_BYTES)  # for a slow disk
            if self._max_size is not None and not self.full and self.byte_count + size > self._max_size:
                self._change.wait_for(lambda: not self._writing_bytes)  # or that batch might count twice
                self._stored.recount()
                self.full = self.byte_count + size > self._max_size
            if self._failure or self._closed:
                raise self._failure or FeatureError("this FeatureWriter is closed; make a new one")
            if not self.full:
                sequence = FeatureSequence(
                    sample_id=len(self._entries),
                    token_ids=tuple(token_ids),
                    loss_mask=(*[0] * (prompt_length - 1), *[1] * replied, 0),
                    weight_versions=(self.identity.weight_version,),
                )
                self._entries.append((sequence, taps, features))
                self.tokens += replied
                self._waiting_bytes += size
                self._width = width
            self._urgent |= self.full or self._waiting_bytes >= _BATCH_BYTES
            self._change.notify_all()
            return not self.full

    def flush(self) -> None:
        """Wait until everything that was added is on disk. Raises if any write has failed."""
        with self._change:
            self._urgent = True
            self._change.notify_all()
            self._change.wait_for(lambda: self._failure or not (self._entries or self._writing_bytes))
            if self._failure:
                raise self._failure

    def _serve(self) -> None:
        names = map(batch_name, itertools.count())
        while not self._failure:
            with self._change:
                self._change.wait_for(lambda: self._urgent or self._closed, _BATCH_SECONDS)
                if self._closed and not self._entries:
                    return
                self._urgent = False
                entries, self._entries = self._entries, []
                self._writing_bytes, self._waiting_bytes = self._waiting_bytes, 0
                self._change.notify_all()
            failure = None
            try:
                if entries:
                    self._write(next(names), entries)
                    with self._change:
                        self._writing_bytes = 0
                        self._stored.update()  # other writers count too
            except Exception as error:
                failure = self._cannot_write(error, "the earlier batches are whole, so mend that and collect again")
            with self._change:
                self._failure = failure
                self._writing_bytes = 0
                self._change.notify_all()

    def _write(self, name: str, entries: Sequence[_Entry]) -> None:
        sequences, taps, features = zip(*entries, strict=True)
        tensors = {FEATURES: torch.cat(features), **({TAPS: torch.cat(taps)} if self.layer_ids else {})}
        payload = safetensors.torch.save(tensors)
        path = self._place / f"{name}.safetensors"
        manifest = FeatureManifest(
            schema_version=SCHEMA_VERSION,
            feature_batch_id=f"{self._run}/{ROUND}/{name}",
            run_id=self._run,
            round_id=0,
            model_name=self.identity.name,
            model_tag="actor",
            policy_source_version=self.identity.weight_version,
            head_source_version=self.identity.weight_version,
            model_config_digest=self.identity.config_digest,
            tokenizer_digest=self.identity.tokenizer_digest,
            capture_point="layers_and_lm_head_input" if self.layer_ids else "lm_head_input",
            layer_ids=self.layer_ids,
            dtype=self._dtype,
            hidden_size=features[0].shape[1],
            payload_ref=path.name,
            byte_count=sum(tensor.nbytes for tensor in tensors.values()),
            checksum=hashlib.sha256(payload).hexdigest(),
            ready=True,
            token_map=TokenMap.of(sequences),
        )
        try:
            write_whole(path, payload)
            write_whole(path.with_suffix(".json"), manifest.model_dump_json().encode())  # last, as it says "ready"
        except OSError:
            path.unlink(missing_ok=True)
            raise

    def close(self) -> None:
        """Write what is left. This is also called when the program exits. Raises if any write has failed."""
        atexit.unregister(self.close)
        with self._change:
            self._closed = True
            self._change.notify_all()
        self._thread.join()
        self._lock.release()
        with suppress(OSError):
            Path(self._lock.lock_file).unlink(missing_ok=True)
            self._place.rmdir()  # if it is empty
            self._place.parent.rmdir()
        if self._failure:
            raise self._failure

    def __exit__(self, *_: object) -> None:
        self.close()
