"""A model's config, tokenizer and weights, from files or from memory."""

import hashlib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from forerun.core.errors import ModelError, logger
from forerun.core.loader.files import ADAPTER, Files
from forerun.core.loader.gguf import choice
from forerun.core.loader.hub import DownloadError
from forerun.core.loader.overrides import overridden
from forerun.core.loader.quantised.methods import refuse_packed, stored_format
from forerun.core.loader.quantised.rounding import rounding_for
from forerun.core.loader.tensor_files import TensorReaders, WeightReaders, sampled_digest, stamp_of, unwrapped
from forerun.core.loader.tokenizer_files import load_tokenizer

if TYPE_CHECKING:
    from forerun.core.loader.gguf.source import GGUFSource

_NO_WEIGHTS = "a config has no weights; pass the model, or set load_format='dummy' for random ones"


def weight_dtype(setting: str, stored: Any) -> torch.dtype:
    """The dtype to keep a weight in. Any that the kernels lack, such as float64, becomes float32."""
    if setting != "auto":
        return getattr(torch, setting)
    return stored if stored in (torch.bfloat16, torch.float16) else torch.float32


class _OnDisk(Files):
    """A checkpoint's source that is a folder or a Hub repository. `_InMemory` has the same interface."""

    module = None
    is_gguf = quantised = False

    @cached_property
    def config(self) -> Any:
        config = self.transformers_config()
        if ADAPTER in self.names():
            logger.warning("%r also holds a PEFT adapter, which is not applied; merge it in to use it", self.name)
        return config

    def tokenizer(self) -> Any:
        return load_tokenizer(self)

    def generation_config(self) -> dict[str, Any]:
        try:
            return self.read_json("generation_config.json") or {}
        except DownloadError:
            raise
        except ModelError as error:
            logger.warning("%s, so its stop tokens and sampling defaults are left out", error)
            return {}

    def fingerprint(self) -> str:
        return sampled_digest(repr(self.config_json()), self.weight_files())


@dataclass
class _InMemory:
    """A checkpoint's source that is a transformers model, or only its config."""

    name: str
    config: Any
    module: Any
    is_gguf = quantised = False

    def fetch(self, *filenames: str) -> list[Path]:
        return []

    def config_json(self) -> dict[str, Any]:
        return self.config.to_dict()

    def tokenizer(self) -> Any:
        """Look where the model was loaded from. It runs on ids without one, and requests that need text say so."""
        try:
            if self.config.name_or_path:
                return load_tokenizer(Files(self.config.name_or_path, None, "config.json"))
        except DownloadError as error:
            logger.warning("the model runs without its tokenizer: %s", error)
        except ModelError:  # its files are no longer there
            pass
        return None

    def tensors(self, mapped: bool = False, required: bool = True, at_once: bool = False) -> TensorReaders:
        if self.module is None and required:
            raise ModelError(_NO_WEIGHTS)
        state = {} if self.module is None else self.module.state_dict()
        return unwrapped({name: value.detach for name, value in state.items() if isinstance(value, torch.Tensor)})

    def generation_config(self) -> dict[str, Any]:
        return dict(getattr(getattr(self.module, "generation_config", None), "__dict__", {}))

    def fingerprint(self) -> str:
        digest = hashlib.sha256(self.config.to_json_string().encode())
        for tensor in self.module.parameters():
            digest.update(repr(tensor.detach().flatten()[:: tensor.numel() // 16 + 1].tolist()).encode())
        return digest.hexdigest()


def open_gguf(found: choice.Found) -> "GGUFSource":
    from forerun.core.loader.gguf.source import GGUFSource  # other models need not wait for the gguf package

    return GGUFSource(found)


def _open_files(model: Any, revision: str | None, dummy: bool) -> "_OnDisk | GGUFSource":
    if isinstance(files := choice.open_files(_OnDisk, model, revision, "config.json", ADAPTER), choice.Found):
        return open_gguf(files)
    found = None if dummy and files.fetch("config.json") else choice.among(files, revision)
    return open_gguf(found) if found else files


def _open_source(model: Any, revision: str | None, dummy: bool = False) -> "_OnDisk | GGUFSource | _InMemory":
    module: Any = model if isinstance(model, torch.nn.Module) and hasattr(model, "config") else None
    if module is None and not hasattr(model, "get_text_config"):
        return _open_files(model, revision, dummy)
    if revision is not None:
        raise ModelError("a model in memory has no revisions; drop 'revision'")
    config = model if module is None else module.config
    return _InMemory(config.name_or_path or type(model).__name__, config, module)


class CheckpointInfo:
    """The config and the file and tensor names of a drafter's checkpoint of any kind, read without loading it."""

    def __init__(self, model: Any, revision: str | None = None) -> None:
        self._source: Any = model._source if isinstance(model, Checkpoint) else _open_source(model, revision)
        self.name: str = self._source.name
        self.config: dict[str, Any] = self._source.config_json()

    def has_file(self, name: str) -> bool:
        return bool(self._source.fetch(name))

    @cached_property
    def tensor_names(self) -> frozenset[str]:
        """Empty if the checkpoint has no weights. Reading this downloads them, so look at `config` first."""
        return frozenset(self._source.tensors(required=False))


class Checkpoint:
    """A language model that is not yet loaded: its transformers config, and the way to its tokenizer and weights."""

    def __init__(
        self,
        model: Any,
        revision: str | None,
        dummy: bool = False,
        overrides: Mapping[str, Any] | None = None,
        quantization: str | None = None,
    ) -> None:
        """With `dummy` the weights are to be random, and `model` may also be a transformers config."""
        self._source = _open_source(model, revision, dummy)
        self.name = self._source.name
        self.module: Any = self._source.module  # the model, if it was passed in memory
        self.dummy = dummy
        if isinstance(self._source, _InMemory):
            if overrides and self.module is not None:
                raise ModelError("a model in memory is already built, so hf_overrides cannot change it; drop that")
            if dummy and self.module is not None:
                raise ModelError("load_format='dummy' makes weights of its own; pass the model's config, or drop it")
            if not dummy and self.module is None:
                raise ModelError(_NO_WEIGHTS)
        self._overrides = overrides
        self.config = self._source.config
        if overrides:
            self.config = overridden(self.transformers_config(), self._source.config_json(), overrides)
        self.text_config = self.config.get_text_config()
        stated = self.config.dtype or self.text_config.dtype
        stored = stated if self.module is None else next(model.parameters()).dtype
        # `save_pretrained` leaves the dtype's name in the config of the model that it saves.
        self.stored_dtype = getattr(torch, stored, None) if isinstance(stored, str) else stored
        method, self._format = stored_format(self.name, self.config, self.module is not None)
        self.stored_as = "gguf" if self._source.is_gguf else method  # under the name that `quantization` has for it
        self.quantised = self._source.quantised or bool(method)  # a reader of `tensors` may give a `Quantised`
        self.rounding = rounding_for(quantization, self.name, self.stored_as, self.quantised)  # left to the loader
        if dummy and self.quantised:
            raise ModelError(
                f"load_format='dummy' cannot make weights in the format of {self.name!r}, which is quantised; "
                "give the 16-bit model, and set quantization to q8_0 or q4_0"
            )

    def transformers_config(self) -> Any:
        """`config`, surely of the class that transformers' own models take."""
        source = self._source
        if isinstance(source, _OnDisk | _InMemory) or self.config is not source.config:
            return self.config
        return source.transformers_config()

    def tokenizer(self) -> Any:
        """Return transformers' tokenizer, or None if there is none."""
        return self._source.tokenizer()

    def generation_config(self) -> dict[str, Any]:
        return self._source.generation_config()

    def eos_token_ids(self, *generation_configs: Mapping[str, Any]) -> list[int]:
        """Return the stop tokens of the first generation config that has any, or else the model config's."""
        stated = [table.get("eos_token_id") for table in generation_configs]
        stated += [getattr(config, "eos_token_id", None) for config in (self.config, self.text_config)]
        value = next((one for one in stated if one is not None), None)
        ids = [] if value is None else list(value) if isinstance(value, list | tuple) else [value]
        if not all(isinstance(token, int) for token in ids):
            raise ModelError(f"the model's eos_token_id is {value!r:.60}; correct its config to one or more token ids")
        return ids

    def fingerprint(self) -> str:
        """Hash the config and samples from all over the weights, so that even a fine-tune gives another hash."""
        return self._source.fingerprint() + (repr(self._overrides) if self._overrides else "") + (self.rounding or "")

    @property
    def folder(self) -> Path:
        """Where the files of a checkpoint on disk are."""
        assert isinstance(self._source, _OnDisk)
        return self._source.folder

    def stamps(self) -> list[tuple[str, int, int]]:
        """Return each weight file's path, time of change and size. There are none if the files cannot be found."""
        if not isinstance(self._source, _InMemory):
            with suppress(ModelError, OSError):
                return [(str(path.resolve()), *stamp_of(path)) for path in self._source.weight_files()]
        return []

    def quantised_size(self, dtype: str) -> int:
        """About the bytes that a quantised model takes in memory, under that setting of `dtype`."""
        if isinstance(self._source, _OnDisk | _InMemory):
            return sum(size for *_, size in self.stamps())
        return self._source.size_in_memory(None if dtype == "auto" else getattr(torch, dtype))

    def tensors(self, at_once: bool = False, widen_to: torch.dtype = torch.float32) -> WeightReaders:
        """Return a reader for each tensor. Copy what it gives, which may be a mapped file or the user's own weights.

        `widen_to` is for the GGUF types that no `Quantised` stands for.
        """
        if isinstance(self._source, _OnDisk | _InMemory):
            stored = self._source.tensors(mapped=True, at_once=at_once)
            if self._format:
                return self._format.readers(self.name, stored)
            refuse_packed(self.name, stored)
            return dict(stored)
        return self._source.tensors(widen_to=widen_to)
