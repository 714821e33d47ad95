"""A model's config, tokenizer and weights, from the Hub, a folder or memory. No code in a checkpoint is ever run."""

import json
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch
from huggingface_hub import hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import EntryNotFoundError
from rich.console import Console
from rich.progress import track
from safetensors import safe_open
from torch import Tensor

from forerun.core.errors import ForerunError, ModelError, describe
from forerun.core.tokenizer import Tokenizer

_Item = TypeVar("_Item")
_VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "spiece.model", "vocab.json", "merges.txt", "vocab.txt")
_TOKENIZER_FILES = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "chat_template.jinja")


@contextmanager
def failing_as(message: str) -> Iterator[None]:
    """Turn whatever a loader raises into one line."""
    try:
        yield
    except ForerunError:
        raise
    except Exception as error:
        raise ModelError(f"{message} ({describe(error)})") from error


def with_progress(items: Iterable[_Item], label: str) -> Iterable[_Item]:
    return track(list(items), label, console=Console(stderr=True), transient=True) if sys.stderr.isatty() else items


class _Files:
    """A folder, or a Hub repository whose files are downloaded as they are asked for."""

    def __init__(self, source: Any, revision: str | None, marker: str) -> None:
        if not isinstance(source, str | Path):
            raise ModelError(f"expected a Hub name, a folder or a transformers object, not {source!r:.60}")
        self.name, self.folder = str(source), Path(source).expanduser()
        self._on_hub = not (self.name and self.folder.is_dir())
        if self._on_hub:
            with failing_as(f"{self.name!r} is not a folder, and cannot be fetched from the Hub; check the name"):
                self.folder = Path(hf_hub_download(self.name, marker, revision=revision)).parent
        elif revision is not None:
            raise ModelError(f"{self.name!r} is a folder, which has no revisions; drop 'revision'")

    def get(self, filename: str) -> Path | None:
        commit = self.folder.name  # every file comes from the commit that the first did
        if self._on_hub and try_to_load_from_cache(self.name, filename, revision=commit) is None:
            with failing_as(f"cannot download {filename} of {self.name!r}"):
                try:
                    hf_hub_download(self.name, filename, revision=commit)
                except EntryNotFoundError:
                    return None
        return self.folder / filename if (self.folder / filename).is_file() else None

    def read_json(self, filename: str) -> dict[str, Any] | None:
        if (path := self.get(filename)) is None:
            return None
        with failing_as(f"{path} is damaged"):
            return dict(json.loads(path.read_bytes()))

    def config_json(self) -> dict[str, Any]:
        if (config := self.read_json("config.json")) is None:
            raise ModelError(f"{self.name!r} has no config.json; give the folder that save_pretrained wrote")
        return config

    def tokenizer(self) -> Tokenizer | None:
        from transformers import AutoTokenizer

        # Given no vocabulary, transformers would make up an empty tokenizer from the config.
        if not (self.get(_VOCABULARY_FILES[0]) or [name for name in _VOCABULARY_FILES if self.get(name)]):
            return None
        for filename in _TOKENIZER_FILES:
            self.get(filename)
        with failing_as(f"cannot load the tokenizer of {self.name!r}"):
            return Tokenizer(AutoTokenizer.from_pretrained(self.folder, trust_remote_code=False))

    def weight_files(self) -> list[Path]:
        for filename in ("model.safetensors", "pytorch_model.bin"):
            if whole := self.get(filename):
                return [whole]
            if index := self.read_json(f"{filename}.index.json"):
                shards = sorted(set(index.get("weight_map", {}).values()))
                if missing := [shard for shard in shards if not self.get(shard)]:
                    raise ModelError(f"{self.name!r} lacks the weight file {missing[0]}; download it again")
                return [self.folder / shard for shard in shards]
        raise ModelError(f"{self.name!r} has no weights; it needs model.safetensors or pytorch_model.bin")


def _read_tensor(path: Path, name: str) -> Tensor:
    # Read, not mapped: a mapped file would count as a second copy of the model in memory.
    with failing_as(f"{path} is damaged; download it again"), safe_open(path, "pt", backend="pread") as file:
        return file.get_tensor(name)


def _as_ids(value: Any) -> list[int]:
    ids = [] if value is None else list(value) if isinstance(value, list | tuple) else [value]
    if not all(isinstance(token, int) for token in ids):
        raise ModelError(f"the model's eos_token_id is {value!r:.60}; correct its config to one or more token ids")
    return ids


def _in_memory(model: Any) -> bool:
    return isinstance(model, torch.nn.Module) and hasattr(model, "config")


def _config_in_memory(model: Any) -> Any:
    return model.config if _in_memory(model) else model if hasattr(model, "get_text_config") else None


def read_config_json(model: Any, revision: str | None) -> dict[str, Any]:
    config = _config_in_memory(model)
    return config.to_dict() if config else _Files(model, revision, "config.json").config_json()


def load_tokenizer(source: Any) -> Tokenizer:
    if hasattr(source, "all_special_ids"):
        return Tokenizer(source)
    if (tokenizer := _Files(source, None, "tokenizer_config.json").tokenizer()) is None:
        raise ModelError(f"{str(source)!r} holds no tokenizer; give a folder with a tokenizer.json")
    return tokenizer


def _load_config(files: _Files) -> Any:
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
        self.dummy, self._files = dummy, None if _config_in_memory(model) else _Files(model, revision, "config.json")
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
                _Files(self.config.name_or_path, None, "config.json").tokenizer() if self.config.name_or_path else None
            )
        except ModelError:  # it no longer lies where it was loaded from; requests that need text will say so
            return None

    def eos_token_ids(self) -> list[int]:
        if self._files is not None:
            listed = (self._files.read_json("generation_config.json") or {}).get("eos_token_id")
        else:
            listed = getattr(getattr(self.module, "generation_config", None), "eos_token_id", None)
        return _as_ids(getattr(self.text_config, "eos_token_id", None) if listed is None else listed)

    def download(self) -> Path:
        """The folder, with the weights in it."""
        assert self._files is not None
        self._files.weight_files()
        return self._files.folder

    def tensors(self) -> dict[str, Callable[[], Tensor]]:
        """A reader for each stored tensor, so that only one is in memory at a time."""
        if self._files is None:
            return {name: tensor.detach for name, tensor in self.module.state_dict().items()}
        readers: dict[str, Callable[[], Tensor]] = {}
        for path in self._files.weight_files():
            with failing_as(f"{path} is damaged; download it again"):
                if path.suffix == ".safetensors":
                    with safe_open(path, "pt", backend="pread") as file:
                        readers |= {name: partial(_read_tensor, path, name) for name in file.keys()}  # noqa: SIM118
                else:
                    stored = torch.load(path, "cpu", weights_only=True, mmap=True)
                    readers |= {name: tensor.detach for name, tensor in stored.items()}
        return readers
