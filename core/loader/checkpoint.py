"""A model's config, tokenizer and weights, from files or from memory."""

import hashlib
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from forerun.core.errors import ModelError
from forerun.core.loader.files import Files, failing_as
from forerun.core.loader.tokenizer import Tokenizer


def weight_dtype(setting: str, stored: Any) -> torch.dtype:
    """The dtype to keep a weight in. Any that the kernels lack, such as float64, becomes float32."""
    if setting != "auto":
        return getattr(torch, setting)
    return stored if stored in (torch.bfloat16, torch.float16) else torch.float32


def _as_ids(value: Any) -> list[int]:
    ids = [] if value is None else list(value) if isinstance(value, list | tuple) else [value]
    if not all(isinstance(token, int) for token in ids):
        raise ModelError(f"the model's eos_token_id is {value!r:.60}; correct its config to one or more token ids")
    return ids


def _in_memory(model: Any) -> bool:
    return isinstance(model, torch.nn.Module) and hasattr(model, "config")


def _config_in_memory(model: Any) -> Any:
    return model.config if _in_memory(model) else model if hasattr(model, "get_text_config") else None


def _state_of(model: Any) -> dict[str, Callable[[], Tensor]]:
    return {name: tensor.detach for name, tensor in model.state_dict().items()}


class CheckpointInfo:
    """What can be told of a drafter's checkpoint, whatever its kind, without loading it."""

    def __init__(self, model: Any, revision: str | None = None) -> None:
        self._model, config = model, _config_in_memory(model)
        self._files = None if config else Files(model, revision, "config.json")
        self.name: str = self._files.name if self._files else config.name_or_path or type(model).__name__
        self.config: dict[str, Any] = self._files.config_json() if self._files else config.to_dict()

    def has_file(self, name: str) -> bool:
        return bool(self._files and self._files.get(name))

    @cached_property
    def tensor_names(self) -> frozenset[str]:
        """Empty if it has no weights. Asking downloads them, so look at `config` first."""
        stored = self._files.weight_files(required=False) if self._files else _in_memory(self._model)
        return frozenset(self._tensors() if stored else ())

    def _tensors(self) -> dict[str, Callable[[], Tensor]]:
        if self._files is None and not _in_memory(self._model):
            raise ModelError("a config has no weights; pass the model, or set load_format='dummy' for random ones")
        return self._files.tensors() if self._files else _state_of(self._model)


def load_tokenizer(source: Any) -> Tokenizer:
    if hasattr(source, "all_special_ids"):
        return Tokenizer(source)
    if (tokenizer := Files(source, None, "tokenizer_config.json").tokenizer()) is None:
        raise ModelError(f"{str(source)!r} holds no tokenizer; give a folder with a tokenizer.json")
    return tokenizer


def _load_config(files: Files) -> Any:
    from transformers import CONFIG_MAPPING, AutoConfig

    if (kind := files.config_json().get("model_type")) not in CONFIG_MAPPING:
        raise ModelError(
            f"{files.name!r} has the unsupported architecture {kind!r}, which this version of transformers "
            "does not know, and no code in a checkpoint is run; upgrade transformers or choose another model"
        )
    with failing_as(f"the config.json of {files.name!r} is not valid"):
        return AutoConfig.from_pretrained(files.folder, trust_remote_code=False)


class Checkpoint:
    def __init__(self, model: Any, revision: str | None, dummy: bool = False) -> None:
        """With `dummy` the weights are to be random, and `model` may also be a transformers config."""
        self.module: Any = model if _in_memory(model) else None
        self.dummy, self._files = dummy, None if _config_in_memory(model) else Files(model, revision, "config.json")
        if self._files is not None:
            self.name, self.config = self._files.name, _load_config(self._files)
        elif revision is not None:
            raise ModelError("a model in memory has no revisions; drop 'revision'")
        elif dummy and self.module is not None:
            raise ModelError("load_format='dummy' makes weights of its own; pass the model's config, or drop it")
        elif not dummy and self.module is None:
            raise ModelError("a config has no weights; pass the model, or set load_format='dummy' for random ones")
        else:
            self.config = _config_in_memory(model)
            self.name = self.config.name_or_path or type(model).__name__
        self.text_config = self.config.get_text_config()
        self.stored_dtype = self.config.dtype if self.module is None else next(model.parameters()).dtype
        if getattr(self.config, "quantization_config", None):
            raise ModelError(f"{self.name!r} is quantised, which is not supported; use a 16- or 32-bit checkpoint")

    def tokenizer(self) -> Tokenizer | None:
        if self._files is not None:
            return self._files.tokenizer()
        try:
            return (
                Files(self.config.name_or_path, None, "config.json").tokenizer() if self.config.name_or_path else None
            )
        except ModelError:  # it no longer lies where it was loaded from; requests that need text will say so
            return None

    def eos_token_ids(self) -> list[int]:
        if self._files is not None:
            listed = (self._files.read_json("generation_config.json") or {}).get("eos_token_id")
        else:
            listed = getattr(getattr(self.module, "generation_config", None), "eos_token_id", None)
        return _as_ids(getattr(self.text_config, "eos_token_id", None) if listed is None else listed)

    def fingerprint(self) -> str:
        """Of its config and of samples from all over its weights, so that even a fine-tune has another."""
        if self._files is None:
            digest = hashlib.sha256(self.config.to_json_string().encode())
            for tensor in self.module.parameters():
                digest.update(repr(tensor.detach().flatten()[:: tensor.numel() // 16 + 1].tolist()).encode())
            return digest.hexdigest()
        digest = hashlib.sha256(repr(self._files.config_json()).encode())
        for path in self._files.weight_files():
            with path.open("rb") as file:
                for offset in range(0, size := path.stat().st_size, size // 1024 + 1):
                    file.seek(offset)
                    digest.update(file.read(256))
        return digest.hexdigest()

    def download(self) -> Path:
        """The folder, with the weights in it."""
        assert self._files is not None
        self._files.weight_files()
        return self._files.folder

    def tensors(self) -> dict[str, Callable[[], Tensor]]:
        """To be copied, not kept."""
        return self._files.tensors(mapped=True) if self._files else _state_of(self.module)
