"""Reads `prompt_embeds`: base64 of one tensor as `torch.save` writes it. No size that it declares is believed."""

import base64
import io
import pickletools
import re
import zipfile

import torch
from torch import Tensor

from forerun.core.errors import RequestError, describe

_PICKLE_BYTES = 4096
_MOST_FILES = 64
# `weights_only` runs no code, but allows calls such as bytearray(n) that take any amount of memory.
_NAMES = re.compile(
    r"collections OrderedDict|torch (Float|Half|BFloat16|Double|Long)Storage|torch Size"
    r"|torch\.serialization _get_layout|torch\._utils _rebuild_(tensor_v2|parameter|sparse_tensor)"
)


def _check_archive(data: bytes) -> None:
    if data.count(b"PK\x01\x02") > _MOST_FILES:  # each file's entry begins so, and listing a million takes seconds
        raise ValueError("it holds more than a tensor")
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        files = archive.infolist()
        if not data.startswith(b"PK\x03\x04") or sum(file.file_size for file in files) > len(data):
            raise ValueError("it holds more than its own size")
        pickles = [file for file in files if file.filename.lower().endswith(".pkl")]
        if len(pickles) != 1 or pickles[0].file_size > _PICKLE_BYTES:
            raise ValueError("it holds more than a tensor")
        for operation, argument, _ in pickletools.genops(archive.read(pickles[0])):
            if operation.name == "GLOBAL" and not _NAMES.fullmatch(str(argument)):
                raise ValueError(f"it names {argument!r:.60}")


def read_embeds(text: str) -> Tensor:
    """Decode the tensor. The engine checks its shape before copying it or making it dense."""
    try:
        _check_archive(data := base64.b64decode(text, validate=True))
        with torch.sparse.check_sparse_tensor_invariants():
            tensor = torch.load(io.BytesIO(data), "cpu", weights_only=True)
        if not isinstance(tensor, Tensor):
            raise ValueError(f"it holds a {type(tensor).__name__}")
    except Exception as error:  # bad bytes fail in many ways
        hint = "send base64 of torch.save of one tensor of floats"
        raise RequestError(f"prompt_embeds cannot be read ({describe(error)}); {hint}") from None
    return tensor
