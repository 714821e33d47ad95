"""The files of a checkpoint, on the Hub or in a folder. No code in a checkpoint is ever run."""

import glob
import json
import os
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from itertools import takewhile
from pathlib import Path
from typing import Any, TypeVar

from huggingface_hub import get_cached_repo_tree, hf_hub_download, snapshot_download, try_to_load_from_cache
from huggingface_hub.errors import (
    CachedRepoTreeNotFoundError,
    LocalEntryNotFoundError,
    RemoteEntryNotFoundError,
    StrictDataclassError,
)
from rich.console import Console
from rich.progress import track

from forerun.core.errors import ForerunError, ModelError, describe, logger
from forerun.core.loader.hub import RETRY, DownloadError, HubAccess, way_out
from forerun.core.loader.tensor_files import TensorReaders, open_tensors

ADAPTER = "adapter_config.json"
_Item = TypeVar("_Item")
_VARIANT = re.compile(r"(?:pytorch_)?model\.(?:(\w+)\.(?:safetensors|bin)|(?:safetensors|bin)\.index\.(\w+)\.json)")


class OtherFormatError(ModelError):
    """A repository is on the Hub, but is not in the format that was looked for."""


@contextmanager
def failing_as(message: str) -> Iterator[None]:
    """Turn any other library's exception into a one-line error that begins with `message`."""
    try:
        yield
    except ForerunError:
        raise
    except Exception as error:
        cause = error.__cause__ if isinstance(error, StrictDataclassError) else None  # only that gives the reason
        raise ModelError(f"{message} ({describe(cause or error):.300})") from error


def with_progress(items: Iterable[_Item], label: str) -> Iterable[_Item]:
    return track(list(items), label, console=Console(stderr=True), transient=True) if sys.stderr.isatty() else items


class Files:
    """A folder, or a Hub repository whose files are downloaded as they are asked for."""

    def __init__(self, source: Any, revision: str | None, *markers: str, key: str = "revision") -> None:
        """The repository must have one of the files `markers`. `key` is the setting that gave `revision`."""
        if not isinstance(source, str | os.PathLike):
            raise ModelError(f"expected a Hub name, a folder, a GGUF file or a transformers object, not {source!r:.60}")
        self.name = os.fspath(source)
        self.folder = Path(source).expanduser()  # for a repository, its snapshot, which is named after the commit
        self._hub = HubAccess.current()
        self.on_hub = not (self.name and self.folder.is_dir())
        self._only_cached = False  # neither the Hub nor the cache can say which other files there are
        if self.on_hub and self.folder.is_file():
            kinds = "a folder" if self.folder.suffix.lower() == ".gguf" else "a folder or a GGUF file"
            raise ModelError(f"{self.name!r} is not {kinds}; give the folder that has the {markers[0]}")
        if self.on_hub:
            self._marker, self.folder = self._find_commit(revision, markers)
        elif revision is not None:
            raise ModelError(f"{self.name!r} is a folder, which has no revisions; drop {key!r}")

    def _find_commit(self, revision: str | None, markers: tuple[str, ...]) -> tuple[str, Path]:
        """Fetch the first marker that the repository has. Every other file then comes from the same commit."""
        problem = f"{self.name!r} is not a folder, and cannot be fetched from the Hub"
        cached = partial(try_to_load_from_cache, self.name, revision=revision, cache_dir=self._hub.cache_dir)
        for marker in markers:
            try:
                path = Path(hf_hub_download(self.name, marker, revision=revision, **vars(self._hub)))
                return marker, path.parents[marker.count("/")]
            except RemoteEntryNotFoundError:
                pass
            except Exception as error:
                if not (isinstance(error, LocalEntryNotFoundError) and cached(marker)):  # or it is known to be absent
                    advice = way_out(error, self.name, RETRY.replace("check", "check the name,"))
                    raise ModelError(f"{problem}: {advice}") from error
        problem = f"{self.name!r} has no {markers[0]} on the Hub"
        raise OtherFormatError(f"{problem}; choose a repository in transformers' format, or with GGUF files")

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
        unknown = [name for name in filenames if self.on_hub and cached(name) is None]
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

    def names(self) -> set[str]:
        """The checkpoint's files, as far as they are known."""
        return (self.on_hub and self._listing) or {path.name for path in self.folder.iterdir()}

    def config_json(self) -> dict[str, Any]:
        if (config := self.read_json("config.json")) is not None:
            return config
        if adapter := self.read_json(ADAPTER):
            raise ModelError(
                f"{self.name!r} is only a PEFT adapter for {adapter.get('base_model_name_or_path')!r:.100}; "
                "merge it into that model, save the result, and give that folder"
            )
        raise ModelError(
            f"{self.name!r} has no config.json; give the folder that save_pretrained wrote, or a GGUF file"
        )

    def transformers_config(self) -> Any:
        from transformers import CONFIG_MAPPING, AutoConfig

        table = self.config_json()
        if (kind := table.get("model_type")) is None:
            raise ModelError(f"the config.json of {self.name!r} has no model_type; add one, such as 'llama'")
        if kind not in CONFIG_MAPPING:
            raise ModelError(
                f"{self.name!r} has the unsupported architecture {kind!r}, which this version of transformers "
                "does not know, and no code in a checkpoint is run; upgrade transformers or choose another model"
            )
        unset: dict[str, Any] = {key: None for key in ("dtype", "torch_dtype") if table.get(key) == "auto"}
        with failing_as(f"the config.json of {self.name!r} is not valid"):
            return AutoConfig.from_pretrained(self.folder, trust_remote_code=False, **unset)

    def _shards(self, index: str) -> list[Path]:
        table = self.read_json(index) or {}
        with failing_as(f"{self.folder / index} is damaged"):
            shards = sorted(set(map(os.fspath, table.get("weight_map", {}).values())))
        paths = self.fetch(*shards)
        if absent := [shard for shard in shards if self.folder / shard not in paths]:
            raise self.missing(f"lacks the weight file {absent[0]}; download it again")
        return paths

    def _first_of(self, *filenames: str) -> list[Path]:
        """Return the weights that the first of these files holds, or lists if it is an index."""
        found = (self._shards(name) if name.endswith(".json") else self.fetch(name) for name in filenames)
        return next(filter(None, found), [])

    def _only_variant(self) -> list[Path]:
        """Return weights that were saved as a variant, such as model.fp16.safetensors, if there is no choice."""
        variants = {name: found[1] or found[2] for name in self.names() if (found := _VARIANT.fullmatch(name))}
        if len(kinds := sorted(set(variants.values()))) > 1:
            raise ModelError(f"{self.name!r} has weights in the variants {', '.join(kinds):.100}; keep only one")
        return self._first_of(*sorted(variants))

    def weight_files(self, required: bool = True) -> list[Path]:
        """Fetch the weights. Where there are several sets, the choice is that of transformers."""
        if isinstance(named := self.config_json().get("transformers_weights"), str):
            if not (paths := self._first_of(named)) and required:
                raise self.missing(f"lacks the weight file {named}, which its config names; download it again")
            return paths
        try:
            paths = self._first_of("model.safetensors", "model.safetensors.index.json")
        except DownloadError:
            if not any(self.folder.glob("pytorch_model*.bin")):  # the cache may hold the weights in the other format
                raise
            paths = []
        paths = paths or self._first_of("pytorch_model.bin", "pytorch_model.bin.index.json") or self._only_variant()
        if not paths and (required or self._only_cached):
            raise self.missing("has no weights; it needs model.safetensors or pytorch_model.bin")
        return paths

    def tensors(self, mapped: bool = False, required: bool = True, at_once: bool = False) -> TensorReaders:
        """Return a reader for each stored tensor, as `open_tensors` does."""
        return open_tensors(self.weight_files(required), mapped, at_once)
