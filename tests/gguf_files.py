"""Writes tiny models as GGUF files, with the gguf package's writer and names, as llama.cpp's converter does."""

import copy
import json

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from gguf import TokenType

from support import tiny

SIZES = {"vocab_size": 320, "hidden_size": 64, "intermediate_size": 256, "head_dim": 16}
_SCALE_OFFSETS = {"Q6_K": (208,), "Q2_K": (80, 82), "Q3_K": (108,), "MXFP4": ()}  # of a block's float16 numbers
_SCALE_OFFSETS |= dict.fromkeys(("Q4_1", "Q5_1", "Q4_K", "Q5_K"), (0, 2))


def small(family="llama", **overrides):
    return tiny(family, **SIZES | overrides)


def random_blocks(kind, outputs, inputs, seed=0):
    """Any bytes at all, but for scales of a usual size."""
    weights, size = gguf.GGML_QUANT_SIZES[Type[kind]]
    random = np.random.default_rng(seed)
    blocks = random.integers(0, 256, (outputs * inputs // weights, size), np.uint8)
    for offset in _SCALE_OFFSETS.get(kind, (0,)):
        blocks[:, offset : offset + 2] = random.normal(0, 1e-4, (len(blocks), 1)).astype(np.float16).view(np.uint8)
    if kind == "MXFP4":
        blocks[:, 0] = random.integers(1, 140, len(blocks))
    return blocks.reshape(outputs, -1)


def vocabulary_keys(tokenizer, pre="gpt-2", size=0):
    """The metadata for a byte-level tokenizer, padded to `size`."""
    ids, added = tokenizer.get_vocab(), tokenizer.added_tokens_decoder
    kinds = {index: TokenType.CONTROL if token.special else TokenType.USER_DEFINED for index, token in added.items()}
    padding = range(len(ids), size)
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    keys = {
        "model": "gpt2",
        "pre": pre,
        "tokens": [*sorted(ids, key=ids.get), *(f"[PAD{index}]" for index in padding)],
        "token_type": [int(kinds.get(index, 1)) for index in range(len(ids))] + [5] * len(padding),
        "merges": [" ".join(pair) for pair in merges] or None,
        "bos_token_id": tokenizer.bos_token_id,
        "eos_token_id": tokenizer.eos_token_id,
    }
    return {f"tokenizer.ggml.{key}": keys[key] for key in keys} | {"tokenizer.chat_template": tokenizer.chat_template}


def _pair_rows(weight, heads):
    return weight.reshape(heads, 2, -1, *weight.shape[1:]).swapaxes(1, 2).reshape(weight.shape)


def _unpair_rows(weight, heads):
    return weight.reshape(heads, -1, 2, *weight.shape[1:]).swapaxes(1, 2).reshape(weight.shape)


def write_file(path, architecture, keys, tensors, **options):
    """`tensors` has each one's data and type. A key or a tensor that is None is left out."""
    writer = gguf.GGUFWriter(path, architecture, **options)
    for key, value in keys.items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, value in tensors.items():
        if value is not None:
            writer.add_tensor(name, value[0], raw_dtype=value[1])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_gguf(path, model, kind="F32", keys=None, tensors=None, **options):
    """Write `model`, and return a copy with the weights that the file stands for.

    `kind` is a type's name, or a function from a matrix's name to one. A type that the package cannot round to gets
    random blocks. `keys` and `tensors` are laid over the model's own, and None drops one.
    """
    config, rounded = model.config, copy.deepcopy(model)
    family = "llama" if config.model_type == "mistral" else config.model_type
    sizes = {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.key_length": config.head_dim,
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        "rope.freq_base": float(config.rope_parameters["rope_theta"]),
    }
    keys = {f"{family}.{key}": value for key, value in sizes.items()} | (keys or {})
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[family.upper()], config.num_hidden_layers)
    paired = {"q_proj": config.num_attention_heads, "k_proj": config.num_key_value_heads} if family == "llama" else {}
    stored = {}
    for seed, (name, parameter) in enumerate(rounded.named_parameters()):
        heads, values = paired.get(name.split(".")[-2]), parameter.detach().numpy().copy()
        values = _pair_rows(values, heads) if heads else values
        own = Type["F32" if values.ndim == 1 else kind if isinstance(kind, str) else kind(name)]
        try:
            data = gguf.quantize(values, own)
        except NotImplementedError:
            data = random_blocks(own.name, *values.shape, seed)
        stored[names.get_name(name, (".weight", ".bias"))] = data, own
        values = gguf.dequantize(data, own)
        parameter.data = torch.tensor(_unpair_rows(values, heads) if heads else values)
    write_file(path, keys.pop("general.architecture", family), keys, stored | (tensors or {}), **options)
    return rounded
