"""Pluggable speculative decoding. The names in `__init__.pyi` are the public API; everything else is private."""

import ast
import importlib
import os
import pkgutil
import sys
from typing import Any

# In a checkout without symlinks, as on Windows, each link is a small file, and the top folders are found at the root.
if os.path.isfile(os.path.join(__path__[0], "core")):
    __path__.append(os.path.dirname(os.path.dirname(__path__[0])))

# Each name is imported on first use, so that `forerun --help` does not wait for torch.
_STUB = ast.parse(pkgutil.get_data(__name__, "__init__.pyi") or b"")
_MODULES = {node.names[0].name: node.module for node in _STUB.body if isinstance(node, ast.ImportFrom)}
__all__ = list(_MODULES)

# A pickle names the module that held its class when it was saved. These names lead here, so that old ones still load.
_FORMER_MODULES = {
    "core": ("outputs", "params", "bare", "protocol", "protocol.proposer", "protocol.observer", "models.identity"),
    "training": ("manifest", "token_map", "collecting", "starting", "measuring"),
    "frontends": ("kit", "kit.findings"),
}
for _top, _names in _FORMER_MODULES.items():
    sys.modules.update({f"{__name__}.{_top}.{name}": sys.modules[__name__] for name in _names})


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'forerun' has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(f".{_MODULES[name]}", __name__), name)
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
