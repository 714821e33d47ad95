"""Every way to launch the Triton matmul and attention for a model, found by asking the code that chooses."""

import itertools

from forerun.kernels.triton import attention, linear, quantised

PROCESSORS = 132  # an H100's
ROWS = range(1, 8193)


def tiles(outputs, itemsize):
    return sorted({linear.choose_tile(rows, outputs, itemsize, PROCESSORS) for rows in ROWS})


def quantised_tiles(bits, hopper):
    sizes = itertools.product(ROWS[:300], (512, 151936))
    return sorted({quantised.choose_tile(*size, bits, 2, PROCESSORS, hopper) for size in sizes})


def attention_launches(heads, kv_heads, dim, itemsize):
    """Each launch, and whether it has trees. Three splits stand for any number above one, as they share a kernel."""
    found, block = set(), attention.block_length(dim, dim, itemsize)
    for requests, each in itertools.product(range(1, 257), (1, 2, 3, 5, 9, 17, 33, 65, 512, 8192)):
        launch = attention.choose_launch(requests * each, requests, kv_heads, heads // kv_heads, block, PROCESSORS)
        found |= {(launch._replace(splits=3 if launch.splits > 1 else 1), trees) for trees in (False, each > 2)}
    return sorted(found)
