"""What a GGUF file says of itself: its metadata, and where each tensor lies."""

import math
import struct
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGUFValueType

from forerun.core.errors import ModelError, describe
from forerun.core.loader.tensor_files import refuse_lfs_pointer, stamp_of

# ik_llama.cpp's quantiser puts these types of its own into the usual mixes, such as IQ4_XS.
_TYPES = {133: ("Q6_0", (32, 26)), 139: ("IQ4_K", (256, 144)), 140: ("IQ5_K", (256, 176))}
_TYPES |= {int(kind): (kind.name, sizes) for kind, sizes in gguf.GGML_QUANT_SIZES.items()}
BLOCK_SIZES = dict(_TYPES.values())  # weights, bytes
_LENGTH = struct.Struct("<Q")  # before each string
_ARRAY = struct.Struct("<IQ")  # the type and the number of its items


@dataclass(frozen=True)
class Strings:
    """An array of strings, such as a vocabulary, which stays as it is stored until it is needed."""

    data: bytes
    count: int

    def __len__(self) -> int:
        return self.count

    def __iter__(self) -> Iterator[str]:
        data, length, end = self.data, _LENGTH.unpack_from, 0
        for _ in range(self.count):
            start = end + _LENGTH.size
            end = start + length(data, end)[0]
            yield data[start:end].decode(errors="replace")


@dataclass(frozen=True)
class StoredTensor:
    """One tensor's place in a file."""

    path: Path
    stamp: tuple[int, int]  # of the file, when its header was read
    offset: int
    kind: str
    shape: tuple[int, ...]  # in torch's order, which is the reverse of the file's

    @property
    def nbytes(self) -> int:
        weights, size = BLOCK_SIZES[self.kind]
        return math.prod(self.shape) // weights * size

    def rows(self, start: int, stop: int) -> "StoredTensor":
        """A part of it, along the first axis."""
        offset = self.offset + self.nbytes // self.shape[0] * start
        return replace(self, offset=offset, shape=(stop - start, *self.shape[1:]))

    def unstacked(self) -> list["StoredTensor"]:
        return [replace(self.rows(index, index + 1), shape=self.shape[1:]) for index in range(self.shape[0])]


class _Reader(gguf.GGUFReader):
    """The package's reader, made to take an array in one piece, and to name what is wrong with a file.

    By itself it makes several NumPy arrays for each token, which takes seconds.
    """

    def __init__(self, path: Path) -> None:
        self.path, self.stamp = path, stamp_of(path)
        self.stored: dict[str, StoredTensor] = {}
        super().__init__(path)

    def _require(self, size: int, needed_by: str = "its header") -> None:
        if size > len(self.data):
            problem = f"it has {len(self.data):,} bytes, and {needed_by} needs at least {size:,}"
            raise ModelError(f"{self.path} is truncated: {problem}; download it again")

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
        if self.byte_order != "I":
            raise ModelError(f"{self.path} is big-endian; convert it with `gguf-convert-endian`")
        self._require(int(offset) + int(count) * np.dtype(dtype).itemsize)
        return np.frombuffer(self.data, dtype, int(count), int(offset))

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        if raw_type != GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        kind, count = _ARRAY.unpack(self._get(orig_offs, np.uint8, _ARRAY.size))
        start = end = orig_offs + _ARRAY.size
        if kind == GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        if kind == GGUFValueType.STRING:
            data, length = self.data.data, _LENGTH.unpack_from
            try:
                for _ in range(count):
                    end += _LENGTH.size + length(data, end)[0]
            except struct.error:
                end += _LENGTH.size
            items = self._get(start, np.uint8, end - start)
        else:
            items = self._get(start, self.gguf_scalar_to_np[GGUFValueType(kind)], count)
        return _ARRAY.size + items.nbytes, [np.array(count), items], [1], [GGUFValueType.ARRAY, GGUFValueType(kind)]

    def _build_tensors(self, start_offs: int, fields: list[gguf.ReaderField]) -> None:
        for field in fields:
            shape, (kind,), (offset,) = (part.tolist() for part in field.parts[3:])
            if kind not in _TYPES:
                raise ModelError(
                    f"{self.path} stores {field.name!r} in the unknown type {kind}, which may be a fork's own; "
                    "upgrade the gguf package, or choose a file in a type such as Q4_K_M or Q8_0"
                )
            place = int(start_offs) + offset
            tensor = StoredTensor(self.path, self.stamp, place, _TYPES[kind][0], tuple(shape[::-1]))
            if field.name in self.stored or not (shape and all(shape)) or shape[0] % BLOCK_SIZES[tensor.kind][0]:
                raise ValueError(f"{field.name!r} is stored twice, or {tensor.kind} cannot have its shape")
            self._require(place + tensor.nbytes, f"the tensor {field.name!r}")
            self.stored[field.name] = tensor


def _value(field: gguf.ReaderField) -> Any:
    """Copy a value out of the file."""
    if field.types == [GGUFValueType.ARRAY, GGUFValueType.STRING]:
        return Strings(field.parts[-1].tobytes(), int(field.parts[-2]))
    if field.types == [GGUFValueType.STRING]:
        return field.parts[-1].tobytes().decode(errors="replace")
    if field.types == [GGUFValueType.FLOAT32]:
        return float(str(field.parts[-1][0]))  # the shortest decimal, as the model's authors wrote it
    return field.parts[-1].copy() if field.types[0] == GGUFValueType.ARRAY else field.contents()


def read_header(path: Path) -> tuple[dict[str, Any], dict[str, StoredTensor]]:
    """Return a file's metadata and tensors, by their names in it. The file does not stay mapped."""
    try:
        refuse_lfs_pointer(path)
        with path.open("rb") as file:
            if len(magic := file.read(4)) < 4:
                raise ModelError(f"{path} is truncated: it has {len(magic)} bytes; download it again")
        if magic != b"GGUF":
            raise ModelError(f"{path} is not a GGUF file, as it begins with {magic!r}; download it again")
        reader = _Reader(path)
        return {key: _value(field) for key, field in reader.fields.items()}, reader.stored
    except ModelError:
        raise
    except OSError as error:
        raise ModelError(f"cannot read {path} ({error.strerror or error}); check the file's permissions") from error
    except Exception as error:
        raise ModelError(f"{path} is damaged ({describe(error):.200}); download it again") from error
