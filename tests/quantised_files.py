"""Writes tiny models in each format of quantised safetensors, beside float32 copies of what those files mean.

A format is its `quantization_config` and a function `encode(module, weight)`, which returns a module's tensors and the
weights that they stand for. compressed-tensors and transformers say what their own formats mean. GPTQ and AWQ have no
light package, so their numbers are packed here by the published rules.
"""

import json
import re
import warnings
import zlib
from functools import partial

import torch
import transformers
from safetensors.torch import load_file, save_file

from oracles import authors
from support import build

SIZES = {"hidden_size": 96, "intermediate_size": 160, "head_dim": 16}  # a group of 64 leaves a shorter one
_LINEAR = re.compile(r".*(_proj|\.w[123]|dense\w*|query_key_value)\.weight")


def _words(codes, bits, order=None):
    """Pack the last axis into 32-bit words, in which place i holds code `order[i]`."""
    places = codes.long().unflatten(-1, (-1, 32 // bits))[..., order or slice(None)]
    return (places << torch.arange(0, 32, bits)).sum(-1).to(torch.int32)


def _rounded(weight, bits, group, symmetric, shuffled=False):
    """Codes, zero points and scales, each input's group, and the weights that they make."""
    outputs, inputs = weight.shape
    groups = torch.arange(inputs) // (group if group > 0 else inputs)
    groups = groups[torch.randperm(inputs)] if shuffled else groups
    shape, middle = (outputs, int(groups.max()) + 1), 1 << (bits - 1)
    scales = (weight.abs().max() / middle * (0.5 + torch.rand(shape) / 2)).half()
    zeros = torch.full(shape, middle) + (0 if symmetric else torch.randint(-2, 3, shape))
    if not symmetric:
        zeros[0, 0], zeros[1, 0] = 0, 2 * middle - 1
    codes = (weight / scales[:, groups] + zeros[:, groups]).round().clamp(0, 2 * middle - 1)
    return codes, zeros, scales, groups, (codes - zeros[:, groups]) * scales[:, groups].float()


def gptq(bits=4, group_size=64, sym=True, desc_act=False, checkpoint_format="gptq", **more):
    config = {"quant_method": "gptq", "bits": bits, "group_size": group_size, "sym": sym, "desc_act": desc_act}

    def encode(module, weight):
        codes, zeros, scales, groups, meant = _rounded(weight, bits, group_size, sym, desc_act)
        zeros = _words(zeros.T, bits)
        if checkpoint_format == "gptq":
            zeros -= _words(torch.ones(32 // bits), bits)
        return {"qweight": _words(codes, bits).T, "qzeros": zeros, "scales": scales.T, "g_idx": groups.int()}, meant

    return config | {"checkpoint_format": checkpoint_format} | more, encode


def awq(group_size=32):
    def encode(module, weight):
        codes, zeros, scales, _, meant = _rounded(weight, 4, group_size, False)
        packed = partial(_words, bits=4, order=[0, 2, 4, 6, 1, 3, 5, 7])
        return {"qweight": packed(codes.T), "qzeros": packed(zeros.T), "scales": scales.T}, meant

    return {"quant_method": "awq", "bits": 4, "group_size": group_size, "version": "GEMM", "zero_point": True}, encode


def fp8(block=None, per_channel=False):
    def encode(module, weight):
        outputs, inputs = weight.shape
        rows, columns = block or (1 if per_channel else outputs, inputs)
        places = (torch.arange(outputs)[:, None] // rows, torch.arange(inputs) // columns)
        scales = weight.abs().max() / 448 * (1 + torch.rand(-(-outputs // rows), -(-inputs // columns)))
        codes = (weight / scales[places]).to(torch.float8_e4m3fn)
        named = {"weight_scale_inv": scales} if block else {"weight_scale": scales if per_channel else scales[0, 0]}
        return {"weight": codes, "input_scale": torch.tensor(0.1), **named}, codes.float() * scales[places]

    return {"quant_method": "fbgemm_fp8" if per_channel else "fp8", "weight_block_size": block}, encode


def compressed(packing, shuffled=False, **arguments):
    """With `shuffled`, groups are not runs of inputs, which the package wrote once and now refuses."""

    def encode(module, weight):
        package = authors("compressed_tensors")
        given = package.quantization.QuantizationArgs(**arguments)
        scheme = package.quantization.QuantizationScheme(targets=["Linear"], weights=given)
        compressor = package.compressors.BaseCompressor.get_value_from_registry(packing)
        (outputs, inputs), mx = weight.shape, packing.startswith("mx")
        rows, columns = given.block_structure or (1, given.group_size or inputs)
        grid = (1,) if given.strategy == "tensor" else (-(-outputs // rows), -(-inputs // columns))
        most = 6 if mx else 448 if given.type == "float" else 1 << (given.num_bits - 1)
        scales = weight.abs().max() / most * (1 + torch.rand(grid))
        state = {"weight": weight, "weight_scale": scales.log2().round().exp2() if mx else scales.bfloat16()}
        if not given.symmetric:
            state["weight_zero_point"] = torch.randint(-2, 3, grid, dtype=torch.int8)
        with warnings.catch_warnings(action="ignore"):
            stored = compressor.compress(state, scheme)
            exact = {} if mx else {"weight_scale": stored["weight_scale"].float()}
            meant = compressor.decompress(stored | exact, scheme)["weight"].float()
        if shuffled:
            order, codes = torch.randperm(inputs), (stored["weight_packed"][..., None] >> torch.arange(0, 32, 4)) & 15
            stored |= {"weight_packed": _words(codes.flatten(1)[:, order], 4), "weight_g_idx": order.int() // columns}
            meant = meant[:, order]
        return stored, meant

    weights = arguments | {"actorder": "group" if shuffled else None}
    groups = {"group_0": {"targets": ["Linear"], "weights": weights, "input_activations": None}}
    config = {"quant_method": "compressed-tensors", "format": packing, "config_groups": groups, "ignore": ["lm_head"]}
    return config, encode


_W4 = {"num_bits": 4, "strategy": "group", "group_size": 32}
FORMATS = {
    "fp8 per tensor": fp8(),
    "fp8 per channel": fp8(per_channel=True),
    "fp8 per block": fp8([64, 64]),
    "gptq": gptq(),
    "gptq with zero points": gptq(sym=False),
    "gptq v2": gptq(sym=False, checkpoint_format="gptq_v2"),
    "gptq act-order": gptq(desc_act=True),
    "gptq 8-bit": gptq(8, -1, sym=False),
    "awq": awq(),
    "W4A16": compressed("pack-quantized", **_W4),
    "W4A16 with zero points": compressed("pack-quantized", **_W4, symmetric=False),
    "W4A16 act-order": compressed("pack-quantized", shuffled=True, **_W4),
    "W4A16 in groups of 16": compressed("pack-quantized", **_W4 | {"group_size": 16}),
    "W8A16": compressed("pack-quantized", num_bits=8, strategy="channel"),
    "W8A8": compressed("int-quantized", num_bits=8, strategy="channel"),
    "W8A8 per tensor with a zero point": compressed("int-quantized", num_bits=8, strategy="tensor", symmetric=False),
    "compressed fp8": compressed("float-quantized", type="float", strategy="channel"),
    "compressed fp8 per block": compressed("float-quantized", type="float", strategy="block", block_structure=[32, 32]),
    "compressed mxfp4": compressed("mxfp4-pack-quantized", type="float", **_W4),
}


def mixed(**formats):
    """compressed-tensors with another of its formats for the modules whose names hold each keyword."""
    groups = {
        word: FORMATS[name][0]["config_groups"]["group_0"] | {"targets": [f"re:.*{word}"]}
        for word, name in formats.items()
    }

    def encode(module, weight):
        return next(FORMATS[name][1](module, weight) for word, name in formats.items() if word in module)

    return {"quant_method": "compressed-tensors", "format": "mixed-precision", "config_groups": groups}, encode


def stacked_mxfp4(stack):
    """Random experts in gpt-oss's format, of the shape of a stack [experts, inputs, outputs]."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    experts, inputs, outputs = stack.shape
    blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
    scales = torch.randint(121, 124, blocks.shape[:-1], dtype=torch.uint8)
    return {"blocks": blocks, "scales": scales}, convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)


def rewrite(folder, change=lambda tensors: tensors, **config):
    """Change a saved model's tensors, and its `quantization_config`."""
    tensors = change(load_file(folder / "model.safetensors"))
    save_file({name: one.contiguous().clone() for name, one in tensors.items()}, folder / "model.safetensors")
    table = json.loads((folder / "config.json").read_text())
    if config:
        table["quantization_config"] = table.get("quantization_config", {}) | config
    (folder / "config.json").write_text(json.dumps(table))
    return folder


def write(folder, format, family="llama", chosen=_LINEAR.fullmatch, **sizes):
    """Save a quantised model. Return its folder, and the transformers model with the weights that it means."""
    config, encode = FORMATS[format] if isinstance(format, str) else format
    model, stored, meant = build(family, **SIZES | sizes), {}, {}
    with torch.no_grad():
        for parameter in (one for one in model.parameters() if one.dim() > 1):
            parameter *= 0.4  # or attention is so sharp that rounded activations change its choice
    for name in ("quantised", "meant"):
        model.save_pretrained(folder / name)
    for name, weight in load_file(folder / "meant/model.safetensors").items():
        module = name.removesuffix(".weight")
        torch.manual_seed(zlib.crc32(re.sub(r"[qkv]_proj|gate_proj|up_proj", "", name).encode()))
        if config["quant_method"] == "mxfp4" and name.endswith(("gate_up_proj", "down_proj")):
            parts, meant[name] = stacked_mxfp4(weight)
            stored |= {f"{name}_{part}": one for part, one in parts.items()}
        elif encode and chosen(name):
            parts, meant[name] = encode(module, weight)
            stored |= {f"{module}.{part}": one for part, one in parts.items()}
        else:
            stored[name] = meant[name] = weight
    rewrite(folder / "meant", lambda _: meant)
    reference = transformers.AutoModelForCausalLM.from_pretrained(folder / "meant", attn_implementation="eager")
    return rewrite(folder / "quantised", lambda _: stored, **config), reference
