"""Pluggable speculative decoding. The names in `__init__.pyi` are the public API; everything else is private."""

import lazy_loader

# Names are imported on first use, so that `forerun --help` does not wait for torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
