"""The files of a checkpoint, on the Hub or in a folder. No code in a checkpoint is ever run."""

import json
import sys
import zipfile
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
from forerun.core.loader.tokenizer import Tokenizer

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


class Files:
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

    def weight_files(self, required: bool = True) -> list[Path]:
        for filename in ("model.safetensors", "pytorch_model.bin"):
            if whole := self.get(filename):
                return [whole]
            if index := self.read_json(f"{filename}.index.json"):
                shards = sorted(set(index.get("weight_map", {}).values()))
                if missing := [shard for shard in shards if not self.get(shard)]:
                    raise ModelError(f"{self.name!r} lacks the weight file {missing[0]}; download it again")
                return [self.folder / shard for shard in shards]
        if required:
            raise ModelError(f"{self.name!r} has no weights; it needs model.safetensors or pytorch_model.bin")
        return []

    def tensors(self, mapped: bool = False) -> dict[str, Callable[[], Tensor]]:
        """A reader for each stored tensor, so that only one is in memory at a time.

        A `mapped` one spares a copy, but must not be kept, as it changes with its file.
        """
        readers: dict[str, Callable[[], Tensor]] = {}
        for path in self.weight_files():
            with failing_as(f"{path} is damaged; download it again"):
                if path.suffix == ".safetensors":
                    read = partial(_read_tensor, path, _stamp(path), mapped)
                    with safe_open(path, "pt", backend="pread") as file:
                        readers |= {name: partial(read, name) for name in file.keys()}  # noqa: SIM118
                else:
                    stored = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
                    readers |= {name: tensor.detach for name, tensor in stored.items()}
        return readers


def _stamp(path: Path) -> tuple[int, int]:
    return (status := path.stat()).st_mtime_ns, status.st_size


def _read_tensor(path: Path, stamp: tuple[int, int], mapped: bool, name: str) -> Tensor:
    # Opened anew for each tensor: one lasting map would count as a second copy of the model in memory.
    backend: Any = "mmap" if mapped else "pread"
    with failing_as(f"{path} is damaged; download it again"), safe_open(path, "pt", backend=backend) as file:
        if _stamp(path) != stamp:  # a training run may publish at any time
            raise ModelError(f"{path} was replaced while it was being loaded; load it again")
        return file.get_tensor(name)
