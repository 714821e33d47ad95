"""Random quantised matrices, in each way that a file format is read into and a few that none is yet."""

import torch

from forerun.kernels.quantised import SUPER_GROUP, Quantised

IQ4 = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
E2M1 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)
CODINGS = {
    "Q8_0": {"bits": 8, "zero": 128},
    "Q4_0": {"bits": 4, "zero": 8},
    "Q5_0": {"bits": 5, "zero": 16},
    "Q4_1": {"bits": 4, "mins": torch.float16},
    "Q4_K": {"bits": 4, "scales": torch.int8, "mins": torch.int8},
    "Q5_K": {"bits": 5, "scales": torch.int8, "mins": torch.int8},
    "Q6_K": {"bits": 6, "zero": 32, "group": 16, "scales": torch.int8},
    "IQ4_NL": {"bits": 4, "levels": IQ4},
    "IQ4_XS": {"bits": 4, "levels": IQ4, "scales": torch.int8},
    "IQ5_K": {"bits": 8, "zero": 128, "group": 16, "scales": torch.int8},
    "MXFP4": {"bits": 4, "levels": E2M1, "scales": torch.float8_e8m0fnu},
    "W8A8": {"bits": 8, "zero": 128, "group": None, "scales": torch.bfloat16},
    "W4A16": {"bits": 4, "zero": 8, "group": 64, "scales": torch.bfloat16},
    "GPTQ": {"bits": 4, "group": 128, "mins": torch.float32, "ordered": True},
    "FP8": {"bits": 8, "fp8": True, "group": 128, "scales": torch.float32},
    "by_96": {"bits": 8, "group": 96, "mins": torch.float32},
    "by_256": {"bits": 6, "zero": 32, "group": 256},
}


def _numbers(dtype, outputs, count, size):
    """Scales or minimums of about this size, and the super-scales that int8 ones need."""
    if dtype == torch.int8:
        return torch.randint(-128, 128, (outputs, count), dtype=dtype), size / 64
    return ((torch.rand(outputs, count) + 0.5) * size).to(dtype), None


def _make(
    outputs, inputs, bits, zero=0, group=32, scales=torch.float16, mins=None, levels=None, fp8=False, ordered=False
):
    group, peak = group or inputs, 448 if fp8 else max(levels) if levels else 1 << bits
    codes = torch.randint(1 << bits, (outputs, inputs), dtype=torch.uint8)
    if fp8:
        codes = torch.where(codes & 127 == 127, 0, codes).view(torch.float8_e4m3fn)  # no NaN
    fields = {"order": torch.randperm(inputs) if ordered else None}
    for name, dtype, size in (("scales", scales, 0.125 / peak), ("mins", mins, -0.0625)):
        if dtype is not None:
            fields[name], coarse = _numbers(dtype, outputs, -(-inputs // group), size)
            if coarse:
                fields[f"super_{name}"], _ = _numbers(torch.float16, outputs, inputs // SUPER_GROUP, coarse)
    return Quantised(codes, bits, group, zero=zero, levels=levels, **fields)


def random_matrix(name, outputs, inputs):
    """Its weights are about 0.1 or less. `inputs` is rounded up if the coding has super-scales."""
    coding = CODINGS[name]
    return _make(outputs, inputs + -inputs % SUPER_GROUP * (coding.get("scales") == torch.int8), **coding)
