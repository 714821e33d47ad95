"""The files of a checkpoint, on the Hub or in a folder. No code in a checkpoint is ever run."""

import glob
import json
import os
import sys
import zipfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from itertools import takewhile
from pathlib import Path
from typing import Any, TypeVar

import torch
from huggingface_hub import get_cached_repo_tree, hf_hub_download, snapshot_download, try_to_load_from_cache
from huggingface_hub.errors import CachedRepoTreeNotFoundError, LocalEntryNotFoundError, RemoteEntryNotFoundError
from rich.console import Console
from rich.progress import track
from safetensors import safe_open
from torch import Tensor

from forerun.core.errors import ForerunError, ModelError, describe, logger
from forerun.core.loader.hub import RETRY, DownloadError, HubAccess, way_out

TensorReaders = dict[str, Callable[[], Tensor]]  # by name; each reads its tensor when called
_Item = TypeVar("_Item")
_OTHER_VOCABULARY_FILES = ("tokenizer.model", "spiece.model", "vocab.json", "merges.txt", "vocab.txt")


@contextmanager
def failing_as(message: str) -> Iterator[None]:
    """Turn any other library's exception into a one-line error that begins with `message`."""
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

    def __init__(self, source: Any, revision: str | None, *markers: str, key: str = "revision") -> None:
        """The repository must have one of the files `markers`. `key` is the setting that gave `revision`."""
        if not isinstance(source, str | os.PathLike):
            raise ModelError(f"expected a Hub name, a folder or a transformers object, not {source!r:.60}")
        self.name = os.fspath(source)
        self.folder = Path(source).expanduser()  # for a repository, its snapshot, which is named after the commit
        self._hub = HubAccess.current()
        self._on_hub = not (self.name and self.folder.is_dir())
        self._only_cached = False  # neither the Hub nor the cache can say which other files there are
        if self._on_hub and self.folder.is_file():
            raise ModelError(f"{self.name!r} is not a folder but a file; give the folder that has the {markers[0]}")
        if self._on_hub:
            self._marker, self.folder = self._find_commit(revision, markers)
        elif revision is not None:
            raise ModelError(f"{self.name!r} is a folder, which has no revisions; drop {key!r}")

    def _find_commit(self, revision: str | None, markers: tuple[str, ...]) -> tuple[str, Path]:
        """Fetch the first marker that the repository has. Every other file then comes from the same commit."""
        problem = f"{self.name!r} is not a folder, and cannot be fetched from the Hub"
        cached = partial(try_to_load_from_cache, self.name, revision=revision, cache_dir=self._hub.cache_dir)
        for marker in markers:
            try:
                return marker, Path(hf_hub_download(self.name, marker, revision=revision, **vars(self._hub))).parent
            except RemoteEntryNotFoundError:
                pass
            except Exception as error:
                if not (isinstance(error, LocalEntryNotFoundError) and cached(marker)):  # or it is known to be absent
                    raise ModelError(f"{problem}: {way_out(error, self.name)}") from error
        raise ModelError(f"{self.name!r} has no {markers[0]} on the Hub; choose a repository in transformers' format")

    @contextmanager
    def _downloading(self, filenames: list[str]) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            problem = f"cannot download {', '.join(filenames):.200} of {self.name!r}"
            raise DownloadError(f"{problem}; {way_out(error, self.name)}") from error

    def _download(self, filenames: list[str]) -> None:
        with self._downloading(filenames):
            patterns = list(map(glob.escape, filenames))
            snapshot_download(self.name, revision=self.folder.name, allow_patterns=patterns, **vars(self._hub))

    @cached_property
    def _listing(self) -> set[str] | None:
        """The names of the repository's files, if known. The Hub is asked once, and the cache keeps the list."""
        read = partial(get_cached_repo_tree, self.name, revision=self.folder.name, cache_dir=self._hub.cache_dir)
        with suppress(CachedRepoTreeNotFoundError):
            return {file.path for file in read()}
        with suppress(CachedRepoTreeNotFoundError, DownloadError):
            self._download([self._marker])  # any download saves the list, if the Hub gives one
            return {file.path for file in read()}
        return None

    def _download_if_present(self, filename: str) -> None:
        """Ask for one file by name, which also works with a mirror that lists none."""
        try:
            hf_hub_download(self.name, filename, revision=self.folder.name, **vars(self._hub))
        except RemoteEntryNotFoundError:
            pass
        except LocalEntryNotFoundError:  # the Hub cannot be reached; the cached copy may well be whole
            self._only_cached = True
            logger.warning(
                "cannot ask the Hub which files %r has, so only its cached ones are used; "
                "if its stop tokens or chat template are missing, load it once with a connection",
                self.name,
            )

    def fetch(self, *filenames: str) -> list[Path]:
        """Return the paths of those files that the checkpoint has. A failed download raises a `DownloadError`."""
        # The cache records absence too.
        cached = partial(try_to_load_from_cache, self.name, revision=self.folder.name, cache_dir=self._hub.cache_dir)
        unknown = [name for name in filenames if self._on_hub and cached(name) is None]
        if unknown and self._listing is None:
            for name in takewhile(lambda _: not self._only_cached, unknown):
                with self._downloading([name]):
                    self._download_if_present(name)
        elif wanted := [name for name in unknown if name in (self._listing or ())]:
            self._download(wanted)
        return [self.folder / name for name in filenames if (self.folder / name).is_file()]

    def missing(self, problem: str) -> ModelError:
        """The error for needed files that `fetch` did not find. It is `problem` only if they are surely absent."""
        if self._only_cached:
            return DownloadError(f"{self.name!r} is not wholly in the cache, and cannot be downloaded; {RETRY}")
        return ModelError(f"{self.name!r} {problem}")

    def read_json(self, filename: str) -> dict[str, Any] | None:
        if not self.fetch(filename):
            return None
        with failing_as(f"{self.folder / filename} is damaged"):
            return dict(json.loads((self.folder / filename).read_bytes()))

    def config_json(self) -> dict[str, Any]:
        if (config := self.read_json("config.json")) is None:
            raise ModelError(f"{self.name!r} has no config.json; give the folder that save_pretrained wrote")
        return config

    def tokenizer(self) -> Any:
        """Return transformers' tokenizer, or None if there is none."""
        from transformers import AutoTokenizer

        # Given no vocabulary, transformers would make up an empty tokenizer from the config.
        if not (self.fetch("tokenizer.json") or self.fetch(*_OTHER_VOCABULARY_FILES)):
            return None
        self.fetch("chat_template.jinja")
        if "added_tokens_decoder" not in (self.read_json("tokenizer_config.json") or {}):
            self.fetch("special_tokens_map.json", "added_tokens.json")  # transformers reads these only then
        with failing_as(f"cannot load the tokenizer of {self.name!r}"):
            return AutoTokenizer.from_pretrained(self.folder, trust_remote_code=False)

    def _whole_or_shards(self, filename: str) -> list[Path]:
        if whole := self.fetch(filename):
            return whole
        index = self.read_json(f"{filename}.index.json") or {}
        shards = sorted(set(index.get("weight_map", {}).values()))
        paths = self.fetch(*shards)
        if absent := [shard for shard in shards if self.folder / shard not in paths]:
            raise self.missing(f"lacks the weight file {absent[0]}; download it again")
        return paths

    def weight_files(self, required: bool = True) -> list[Path]:
        try:
            paths = self._whole_or_shards("model.safetensors")
        except DownloadError:
            if not any(self.folder.glob("pytorch_model*.bin")):  # the cache may hold the weights in the other format
                raise
            paths = []
        paths = paths or self._whole_or_shards("pytorch_model.bin")
        if not paths and (required or self._only_cached):
            raise self.missing("has no weights; it needs model.safetensors or pytorch_model.bin")
        return paths

    def tensors(self, mapped: bool = False, required: bool = True) -> TensorReaders:
        """Return a reader for each stored tensor, so that only one is in memory at a time.

        A `mapped` tensor spares a copy, but must not be kept, as it changes with its file.
        """
        readers: TensorReaders = {}
        for path in self.weight_files(required):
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
