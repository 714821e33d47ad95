"""Finds the GGUF files that a model's name stands for: a path, a folder or a Hub repository, perhaps with `:TYPE`."""

import os
import re
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from huggingface_hub import HfApi, snapshot_download

from forerun.core.errors import ModelError
from forerun.core.loader.files import Files, OtherFormatError
from forerun.core.loader.hub import DownloadError, HubAccess, way_out

_Files = TypeVar("_Files", bound=Files)
_SPLIT = re.compile(r"-\d{5}(-of-(\d{5}))(?=\.gguf$)", re.IGNORECASE)
# These are no models, though Name-Q4_K_M-imatrix.gguf is one. On some drives macOS puts a ._ file beside each file.
_COMPANION = re.compile(
    r"mmproj|^(\._|imatrix|(mtp|dflash|eagle3|dspark)-)|(\.|^(?!.*(?<![a-z0-9])I?Q\d).*)imatrix\.gguf$", re.IGNORECASE
)
_OTHER_WEIGHTS = re.compile(r"\.safetensors$|model.*\.bin$")
_TAGGED = re.compile(r"(.+):([\w.+/-]+|[^:\\]+\.gguf)", re.IGNORECASE)
_USUAL = ("Q4_K_M", "Q8_0")  # from a repository, unless another is asked for


@dataclass(frozen=True)
class Found:
    """One model's GGUF files, in order."""

    name: str
    paths: list[Path]


def _is_gguf(name: str) -> bool:
    return name.lower().endswith(".gguf")


def _begins_as_gguf(path: Path) -> bool:
    with suppress(OSError), path.open("rb") as file:
        return file.read(4) == b"GGUF"
    return False


def _parts(name: str) -> list[str]:
    """The names of all the files of a split model, given any one."""
    if not (split := _SPLIT.search(name)):
        return [name]
    return [_SPLIT.sub(f"-{number + 1:05}{split[1]}", name) for number in range(max(int(split[2]), 1))]


def _models(names: Iterable[str]) -> list[str]:
    """The first file of each model. One that is there both whole and split counts once."""
    firsts = {_parts(name)[0] for name in names if _is_gguf(name) and not _COMPANION.search(Path(name).name)}
    return sorted(name for name in firsts if not (_SPLIT.search(name) and _SPLIT.sub("", name) in firsts))


def _matching(models: Iterable[str], tag: str) -> list[str]:
    """A type is a whole word, so Q4_K is not Q4_K_M, and F16 is not BF16. A plain type goes before its UD- variant."""
    word = re.compile(rf"(?<![a-z0-9])(UD-)?{re.escape(tag)}(?!\w)", re.IGNORECASE)
    found = {name: match for name in models if (match := word.search(name))}
    return [name for name in found if not found[name][1]] or list(found)


def _choose(place: str, names: Collection[str], tag: str | None, usual: Iterable[str] = ()) -> str:
    if tag in names:
        return _parts(str(tag))[0]
    if not (models := _models(names)):
        raise ModelError(f"{place!r} has no GGUF model; drop ':{tag}', or choose a place that has")
    fitting = _matching(models, tag) if tag else next(filter(None, (_matching(models, one) for one in usual)), models)
    if len(fitting) == 1:
        return fitting[0]
    problem = (
        "several GGUF models" + f" that fit {tag!r}" * bool(tag) if fitting else f"no GGUF model that fits {tag!r}"
    )
    raise ModelError(
        f"{place!r} has {problem}; put one's type or file name after a colon: {', '.join(fitting or models):.1500}"
    )


def _beside(name: str, path: Path) -> Found:
    paths = [path.with_name(part) for part in _parts(path.name)]
    if absent := [one for one in paths if not one.is_file()]:
        raise ModelError(f"{name!r} is split into {len(paths)} files, and {absent[0]} is missing; download it too")
    return Found(name, paths)


def _on_hub(repository: str, revision: str | None, tag: str | None = None) -> list[str]:
    """List a repository's files, or those in the cache if the Hub cannot be asked and one of those will do."""
    hub = HubAccess.current()
    try:
        return HfApi().list_repo_files(repository, revision=revision, token=hub.token)
    except Exception as error:
        with suppress(Exception):
            options: dict[str, Any] = {"local_files_only": True, "allow_patterns": [], **vars(hub)}
            folder = Path(str(snapshot_download(repository, revision=revision, **options)))
            cached = [path.relative_to(folder).as_posix() for path in folder.rglob("*") if _is_gguf(path.name)]
            _choose(repository, cached, tag, _USUAL)
            return cached
        if tag and _is_gguf(tag):  # a mirror that lists no files still gives one by name
            return [tag]
        problem = f"{repository!r} is not a folder, and its files cannot be listed on the Hub"
        raise DownloadError(f"{problem}: {way_out(error, repository)}") from error


def _download(name: str, repository: str, revision: str | None, first: str) -> Found:
    try:
        files, parts = Files(repository, revision, first), _parts(first)
    except OtherFormatError:
        raise ModelError(f"{repository!r} has no file {first}; choose another of its models") from None
    except ModelError as error:
        raise DownloadError(f"cannot download {first} of {repository!r}; {way_out(error, repository)}") from error
    paths = files.fetch(*parts)
    if absent := [part for part in parts if files.folder / part not in paths]:
        raise files.missing(f"lacks {absent[0]}, one of the {len(parts)} files that this model is split into")
    return Found(name, paths)


def _named(model: Any, revision: str | None, key: str) -> Found | None:
    """Return the files if `model` is a GGUF file's path, or ends in a type. `key` is the setting of `revision`."""
    if not isinstance(model, str | os.PathLike) or os.path.isdir(path := Path(os.path.expanduser(model))):
        return None
    name = os.fspath(model)
    if not os.path.isfile(path) and (tagged := _TAGGED.fullmatch(name)):
        place, tag = tagged.groups()
        if not os.path.isdir(folder := Path(os.path.expanduser(place))):
            return _download(name, place, revision, _choose(place, _on_hub(place, revision, tag), tag))
        names = [one.relative_to(folder).as_posix() for one in (*folder.glob("*"), *folder.glob("*/*"))]
        path = folder / _choose(place, list(filter(_is_gguf, names)), tag)
    elif not os.path.isfile(path) and _is_gguf(name):
        raise ModelError(f"there is no file {name!r}; check the path, or for one on the Hub write owner/repo:FILE.gguf")
    elif not (_is_gguf(name) or (os.path.isfile(path) and _begins_as_gguf(path))):
        return None
    if revision is not None:
        raise ModelError(f"{name!r} is a file, which has no revisions; drop {key!r}")
    return _beside(name, path)


def among(files: Files, revision: str | None) -> Found | None:
    """Return the GGUF model in a folder or a repository that has no weights of another kind."""
    names = files.names()
    if not _models(names) or any(map(_OTHER_WEIGHTS.search, names)):
        return None
    if files.on_hub:
        return _download(files.name, files.name, revision, _choose(files.name, names, None, _USUAL))
    return _beside(files.name, files.folder / _choose(files.name, names, None))


def open_files(
    kind: type[_Files], model: Any, revision: str | None, *markers: str, key: str = "revision"
) -> _Files | Found:
    """Open `Files` of some kind, unless the name stands for GGUF files, or for a repository that has only those."""
    if found := _named(model, revision, key):
        return found
    try:
        return kind(model, revision, *markers, key=key)
    except OtherFormatError:
        names, repository = [], os.fspath(model)
        with suppress(DownloadError):
            names = _on_hub(repository, revision)
        if not _models(names):
            raise
    return _download(repository, repository, revision, _choose(repository, names, None, _USUAL))
