"""The page size and the columns of a segment, marked constant, as a Triton kernel can read no other globals."""

import triton.language as tl

from forerun.kernels import interface

BLOCK, COLUMNS = tl.constexpr(interface.BLOCK), tl.constexpr(interface.COLUMNS)
ROW, SIZE, SLOT = tl.constexpr(interface.ROW), tl.constexpr(interface.SIZE), tl.constexpr(interface.SLOT)
ENTRY, COUNT, FIRST = tl.constexpr(interface.ENTRY), tl.constexpr(interface.COUNT), tl.constexpr(interface.FIRST)
