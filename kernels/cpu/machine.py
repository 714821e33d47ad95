"""What the processor that numba compiles for can do, and the register tile that suits it."""

import platform
from typing import Any

import numpy as np
from llvmlite import binding
from numba.core import codegen, config

_ARM = platform.machine().lower() in ("aarch64", "arm64")


def _host_features() -> str:
    """LLVM does not report Arm's dot products, but NumPy does."""
    listed: Any = np.show_config("dicts")["SIMD Extensions"] if _ARM else {}
    dot_products = "ASIMDDP" in (*listed.get("baseline", ()), *listed.get("found", ()))
    return ",".join(filter(None, [codegen.get_host_cpu_features(), "+dotprod" * dot_products]))


NAME = config.CPU_NAME if config.CPU_NAME is not None else binding.get_host_cpu_name()
FEATURES = config.CPU_FEATURES if config.CPU_FEATURES is not None else _host_features()
_FEATURES = {feature[1:] for feature in FEATURES.split(",") if feature.startswith("+")}

IS_X86 = platform.machine().lower() in ("x86_64", "amd64")
HAS_FMA = _ARM or "fma" in _FEATURES
HAS_HALF = _ARM or "f16c" in _FEATURES
HAS_AVX512 = "avx512f" in _FEATURES

LANES = 16  # of a `Vector`, which LLVM splits into the machine's registers; also the outputs in a panel of weights

# The most rows whose sums stay in registers, against one panel and against two.
if HAS_AVX512:
    # There are registers for 12, but rows that lie a power of two apart share one set of an 8-way cache.
    TILE_ROWS, WIDE_TILE_ROWS = 8, 8
elif _ARM or "avx" in _FEATURES:
    TILE_ROWS, WIDE_TILE_ROWS = 6, 2
else:
    TILE_ROWS, WIDE_TILE_ROWS = 2, 1
