"""Notices, in an ordinary run, the calls that would break the capture of a CUDA graph."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_READS = {"item", "tolist", "numpy", "cpu", "equal", "allclose", "__bool__", "__int__", "__float__", "__index__"}
_SHAPED_BY_VALUES = {"nonzero", "argwhere", "unique", "unique_consecutive", "masked_select", "bincount"}
_FROM_HOST_DATA = {"tensor", "new_tensor"}


def _needs_host(index: Any) -> bool:
    return isinstance(index, list) or (isinstance(index, Tensor) and index.dtype == torch.bool)


class HostUse(TorchFunctionMode):
    """Notes the first call that needs the host. It runs before a capture, as PyTorch recovers badly if one fails."""

    found: str | None = None

    def __torch_function__(self, function: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", "")
        result = function(*args, **kwargs or {})
        indexing = name in ("__getitem__", "__setitem__")
        indices = (args[1] if isinstance(args[1], tuple) else args[1:2]) if indexing else ()
        crosses = name in ("to", "cuda", "copy_") and len({x.device for x in (result, *args) if torch.is_tensor(x)}) > 1
        if name in _READS | _SHAPED_BY_VALUES | _FROM_HOST_DATA or crosses or any(map(_needs_host, indices)):
            self.found = self.found or name
        return result
