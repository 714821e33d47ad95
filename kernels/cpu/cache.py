"""Guards numba's disk cache, which on its own would run damaged machine code and never repair a damaged index."""

import logging
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba

logger = logging.getLogger("forerun")


def _checksum(path: Path) -> bytes:
    return str(zlib.crc32(path.read_bytes())).encode()


def _compile_guarded(function: Callable[..., Any], compile_: Callable[..., Any]) -> Any:
    folder = Path(numba.njit(cache=True)(function).stats.cache_path)
    stem = Path(function.__code__.co_filename).stem
    for code in folder.glob(f"{stem}.*.nbc"):
        if not (noted := code.with_suffix(".crc")).exists():
            code.unlink(missing_ok=True)
        elif noted.read_bytes() != _checksum(code):
            logger.warning("%s is damaged, so the CPU kernels are compiled again", code)
            code.unlink(missing_ok=True)
    try:
        compiled = compile_(cache=True)(function)
    except Exception as error:
        logger.warning("the kernel cache in %s is damaged (%s), so the kernels are compiled again", folder, error)
        for path in folder.glob(f"{stem}.*.nb[ic]"):
            path.unlink(missing_ok=True)
        compiled = compile_(cache=True)(function)
    for code in () if compiled.cache_hits else folder.glob(f"{stem}.*.nbc"):
        code.with_suffix(".crc").write_bytes(_checksum(code))
    return compiled


def compile_cached(function: Callable[..., Any], compile_: Callable[..., Any]) -> Any:
    """Compile `function` with the numba decorator `compile_(cache=...)`, through the disk cache if that is usable."""
    try:
        return _compile_guarded(function, compile_)
    except Exception as error:  # an unwritable cache fails in many ways, and none of them matters
        way_out = "set NUMBA_CACHE_DIR to a writable folder"
        logger.warning("cannot use the kernel cache (%s), so each start compiles the CPU kernels; %s", error, way_out)
        return compile_(cache=False)(function)
