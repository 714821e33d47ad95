"""Gives a GGUF file's tensors as transformers stores them: it undoes the converter's names, joins and changes."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, pairwise
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from forerun.core.errors import ModelError
from forerun.core.loader.gguf.families import FAMILIES, Family
from forerun.core.loader.gguf.header import StoredTensor
from forerun.core.loader.gguf.keys import WAY_OUT
from forerun.core.loader.gguf.rope import ROPE_DIVISORS
from forerun.core.loader.gguf.tensors import FLOATS, read_tensor
from forerun.kernels.quantised import Quantised, Weight

_AT_THE_TOP = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "token_embd_norm": "model.embedding_norm",  # LFM2's final norm, despite both names
    "per_layer_token_embd": "model.embed_tokens_per_layer",
    "per_layer_model_proj": "model.per_layer_model_projection",
    "per_layer_proj_norm": "model.per_layer_projection_norm",
}
# A name stands for its weight and its bias, unless it ends in one. A star is for each expert's number.
_IN_A_BLOCK = {
    "attn_norm": "input_layernorm",
    **{f"attn_{part}": f"self_attn.{part}_proj" for part in "qkv"},
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate_inp": "mlp.gate",
    **{f"ffn_{part}": f"mlp.{part}_proj" for part in ("gate", "up", "down")},
    **{f"ffn_{part}_exps": f"mlp.experts.*.{part}_proj" for part in ("gate", "up", "down")},
}
_BESIDE_MTP_BLOCKS = {
    "nextn.eh_proj": "mtp.fc",
    "nextn.enorm": "mtp.pre_fc_norm_embedding",
    "nextn.hnorm": "mtp.pre_fc_norm_hidden",
    "nextn.shared_head_norm": "mtp.norm",
    "nextn.embed_tokens": "mtp.embed_tokens",
    "nextn.shared_head_head": "mtp.lm_head",
}
_OF_DELTA_NET = ("attn_qkv_gate", "ssm_beta_alpha", "ssm_in", "ssm_ba")  # joined tensors
_Step = Callable[[Any], Weight]


@dataclass(frozen=True)
class Entry:
    """One of transformers' tensors: where it is stored, and the steps that make it of what is read there."""

    tensor: StoredTensor
    steps: tuple[_Step, ...] = ()
    paired: int | None = None  # as for `read_tensor`

    def then(self, step: _Step) -> "Entry":
        return replace(self, steps=(*self.steps, step))

    def read(self, widen_to: torch.dtype) -> Weight:
        weight = read_tensor(self.tensor, self.paired, widen_to)
        for step in self.steps:
            weight = step(weight)
        return weight


def _renamed(name: str, modules: Mapping[str, str]) -> str | None:
    module, _, kind = name.rpartition(".")
    if kind in ("weight", "bias"):
        return modules.get(name) or (f"{modules[module]}.{kind}" if module in modules else None)
    return modules.get(name)


def _in_order(weight: Weight, columns: Tensor) -> Weight:
    """Make the matrix's `columns` its first, second, and so on."""
    return replace(weight, order=columns.argsort()) if isinstance(weight, Quantised) else weight[:, columns]


class _Translator:
    """Translates the tensors of one file."""

    def __init__(self, name: str, family: Family, table: Mapping[str, Any], stored: Mapping[str, StoredTensor]) -> None:
        self._name, self._family, self._table, self._stored = name, family, table, stored
        self._modules = {**_IN_A_BLOCK, **family.modules}

    def _require(self, fits: bool, name: str) -> None:
        if not fits:
            raise ModelError(f"{self._name!r} stores {name!r} in a shape that its metadata rule out; convert it again")

    def _split(self, name: str, tensor: StoredTensor, sizes: Mapping[str, int]) -> Iterator[tuple[str, Entry]]:
        """Cut a tensor into parts of so many rows."""
        whole_rows = len(tensor.shape) > 1 or tensor.kind in FLOATS
        self._require(whole_rows and sum(sizes.values()) == tensor.shape[0] and min(sizes.values()) > 0, name)
        for part, ends in zip(sizes, pairwise(accumulate(sizes.values(), initial=0)), strict=True):
            yield f"{part}.{name.rpartition('.')[2]}", Entry(tensor.rows(*ends))

    def _delta_sizes(self) -> tuple[int, int, int, int]:
        """The key heads, the value heads, and the widths of all keys and of all values."""
        keys, values = (self._table[f"linear_num_{one}_heads"] for one in ("key", "value"))
        return keys, values, keys * self._table["linear_key_head_dim"], values * self._table["linear_value_head_dim"]

    def _parts_of_delta_net(self, name: str, module: str, tensor: StoredTensor) -> Iterator[tuple[str, Entry]]:
        key_heads, heads, keys, values = self._delta_sizes()
        gates = module in ("ssm_beta_alpha", "ssm_ba")
        sizes = (
            {"ssm_beta": heads, "ssm_alpha": heads} if gates else {"attn_qkv": 2 * keys + values, "attn_gate": values}
        )
        if module in ("attn_qkv_gate", "ssm_beta_alpha"):
            yield from self._split(name, tensor, sizes)
            return
        # Qwen3-Next's hold all that belongs to one key head, and then the next one's.
        self._require(tensor.shape[0] == sum(sizes.values()) and not heads % key_heads, name)
        widths = [size // key_heads for size in ((heads, heads) if gates else (keys, keys, values, values))]
        rows = torch.cat(
            [part.flatten() for part in torch.arange(tensor.shape[0]).view(key_heads, -1).split(widths, 1)]
        )
        for part, own in zip(sizes, rows.split([*sizes.values()]), strict=True):
            yield f"{part}.weight", Entry(tensor).then(itemgetter(own))

    def _parts(self, block: str, own: str) -> Iterator[tuple[str, Entry]]:
        """Yield a block's tensor, or the ones that were joined in it, under the names that they have when apart."""
        name, module = block + own, own.rpartition(".")[0]
        tensor, output = self._stored[name], self._stored.get(f"{block}attn_output.weight")
        if module == "attn_qkv" and output:
            queries = output.shape[-1] * (2 if self._family.partial_rope else 1)  # the hybrids' hold gates too
            keys = (tensor.shape[0] - queries) // 2
            yield from self._split(name, tensor, {"attn_q": queries, "attn_k": keys, "attn_v": keys})
        elif module in _OF_DELTA_NET and "ssm_a" in self._modules:
            yield from self._parts_of_delta_net(name, module, tensor)
        else:
            yield own, Entry(tensor)

    def _experts(self, name: str, own: str) -> Iterator[tuple[str, Entry]]:
        """Yield each expert's part of a stack by itself, so that it can stay quantised."""
        self._require(len(self._stored[name].shape) == (3 if name.endswith("weight") else 2), name)
        for index, tensor in enumerate(self._stored[name].unstacked()):
            halves = dict.fromkeys(("ffn_gate_exps", "ffn_up_exps"), tensor.shape[0] // 2)
            for part, entry in self._split(name, tensor, halves) if "gate_up" in own else [(own, Entry(tensor))]:
                yield self._known(name, part, self._modules).replace("*", str(index)), entry

    def _known(self, name: str, own: str, modules: Mapping[str, str]) -> str:
        if (found := _renamed(own, modules)) is None:
            problem = f"{self._name!r} has the unknown tensor {name!r:.80}, so it is no plain"
            raise ModelError(f"{problem} {self._table['model_type']}; {WAY_OUT}")
        return found

    def _untiled(self, name: str, own: str, entry: Entry) -> Entry:
        """Group a DeltaNet tensor's value heads by their key heads."""
        key_heads, heads, keys, values = self._delta_sizes()
        module = own.split(".")[1]
        if module == "norm" or key_heads == heads:
            return entry
        size = heads if module in ("in_proj_a", "in_proj_b", "A_log", "dt_bias") else values
        before, by_column = 2 * keys * (module in ("in_proj_qkv", "conv1d")), module == "out_proj"
        self._require(not heads % key_heads and entry.tensor.shape[-by_column] == before + size, name)
        places = torch.arange(size).view(heads // key_heads, key_heads, -1).transpose(0, 1).flatten()
        if by_column:
            return entry.then(partial(_in_order, columns=places))
        return entry.then(itemgetter(torch.cat([torch.arange(before), before + places])))

    def _restored(self, name: str, own: str, entry: Entry) -> Entry:
        """Undo what the converter did to the values of the tensor that transformers calls `own`."""
        family, tensor = self._family, entry.tensor
        if family.paired and own.startswith(("self_attn.q_proj", "self_attn.k_proj")):
            head = self._table["head_dim"]
            if head % 2 or tensor.shape[0] % head:
                raise ModelError(f"{self._name!r} stores {name!r} in no whole heads; convert it again")
            return replace(entry, paired=head)
        if family.tiled and own.startswith("linear_attn."):
            entry = self._untiled(name, own, entry)
        step: Callable[[Tensor], Tensor]
        if family.norms_hold_one and "norm" in own and not own.startswith("linear_attn."):
            step = lambda weight: weight.float() - 1  # noqa: E731
        elif own.endswith("A_log"):
            step = lambda rates: rates.float().neg().log()  # noqa: E731
        elif own.endswith(("conv1d.weight", "conv.conv.weight")):
            step = partial(torch.unsqueeze, dim=1)
        elif own.endswith("shared_expert_gate.weight"):
            step = torch.atleast_2d
        else:
            return entry
        return entry.then(lambda weight: step(weight.widen() if isinstance(weight, Quantised) else weight))

    def entries(self, name: str) -> Iterator[tuple[str, Entry]]:
        if not (found := re.fullmatch(r"(blk\.(\d+)\.)(.+)", name)):
            own = self._known(name, name, _AT_THE_TOP)
            yield own, self._restored(name, own, Entry(self._stored[name]))
            return
        block, index, rest = found[1], int(found[2]), found[3]
        layers, modules = self._table["num_hidden_layers"], self._modules
        in_head = 0 <= index - layers < self._table.get("mtp_num_hidden_layers", 0)
        prefix = f"mtp.layers.{index - layers}." if in_head else f"model.layers.{index}."
        if in_head and rest.startswith("nextn."):
            prefix, modules = "", _BESIDE_MTP_BLOCKS
        if rest.endswith(("_exps.weight", "_exps.bias")):
            yield from ((prefix + own, entry) for own, entry in self._experts(name, rest))
            return
        for part, entry in self._parts(block, rest):
            own = self._known(name, part, modules)
            yield prefix + own, self._restored(name, own, entry)


def translate(
    name: str, architecture: str, table: Mapping[str, Any], stored: Mapping[str, StoredTensor]
) -> dict[str, Entry]:
    """Map transformers' name for each tensor to its entry. `table` is the model's config."""
    translator = _Translator(name, FAMILIES[architecture], table, stored)
    return {own: entry for one in stored if one != ROPE_DIVISORS for own, entry in translator.entries(one)}
