"""Loads a draft head strictly: every tensor asked for must be there, and every one there must be asked for."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch
from pydantic import BaseModel, ValidationError
from torch import Tensor

from forerun.core.errors import ModelError, describe, explain, logger
from forerun.core.loader.checkpoint import CheckpointInfo
from forerun.core.loader.files import failing_as
from forerun.core.loader.weights import RandomWeights, WeightReader
from forerun.core.models.causal_lm import look_up, multiply, normalise
from forerun.core.models.head_config import HeadConfig
from forerun.core.models.head_layer import HeadLayer
from forerun.core.models.head_output import HeadOutput
from forerun.core.models.loaded import LoadedModel, in_range
from forerun.core.models.native.model import NativeModel
from forerun.core.models.positions import rotary_table
from forerun.core.models.shortlist import Shortlist
from forerun.kernels.interface import Kernels, KVShape, Norm, Rotary

Module = Callable[[Tensor], Tensor]
_Parsed = TypeVar("_Parsed", bound=BaseModel)
_COMPARED_ROWS = 4096  # how many rows of two embedding tables are compared at a time
_FEW_TOKENS = 0.01  # of a vocabulary
_MOST_PADDING = 1024  # rows


def _rotary_table(config: HeadConfig, device: torch.device, positions: int) -> Tensor:
    from transformers import Qwen3Config

    sizes = {"head_dim": config.head_dim, "max_position_embeddings": config.max_position_embeddings}
    as_transformers = Qwen3Config(rope_parameters=dict(config.rope_parameters), **sizes)
    return rotary_table(as_transformers, config.head_dim, positions).to(device)


class HeadLoader(CheckpointInfo):
    """Builds a draft head's parts from its checkpoint. `Setup.open_head` makes one.

    Ask for each part by its tensors' name, then call `finish`. Keep the parts, not the loader.
    """

    def __init__(
        self,
        model: Any,
        revision: str | None = None,
        *,
        _target: LoadedModel,
        _kernels: Kernels,
        _fine_kernels: Kernels,  # for what 4 bits would spoil: tables, and layers that read the target's raw states
        _shortlist: Shortlist | None,
        _dtype: str,
        _dummy: bool,
    ) -> None:
        super().__init__(model, revision)
        self.kv_layers: tuple[KVShape, ...] = ()  # of the layers made so far, for `Needs`
        self._target = _target
        self._kernels, self._fine_kernels, self._shortlist = _kernels, _fine_kernels, _shortlist
        self._dtype = _dtype
        self._dummy = _dummy

    def error(self, problem: str) -> ModelError:
        """Make an error to raise. Its message is the head's name, then `problem`, which should end with the way out."""
        return ModelError(f"head {self.name!r} {problem}")

    def parse(self, schema: type[_Parsed], keys: Mapping[str, Any]) -> _Parsed:
        """Check keys from the head's config against a pydantic model."""
        try:
            return schema.model_validate(keys)
        except (ValueError, TypeError, AttributeError, LookupError) as error:
            reason = explain(error, schema, "key") if isinstance(error, ValidationError) else describe(error)
            raise self.error(f"has a config.json that cannot be used ({reason}); check it, and the method") from None

    @functools.cached_property
    def decoder(self) -> HeadConfig:
        """The shape of the head's layers. A head for another width or vocabulary than the target's is refused here."""
        return self._describe(self.config)

    def configure(self, config: Mapping[str, Any]) -> HeadConfig:
        """Take `decoder` from these keys, where the head's config does not describe its layers as it stands."""
        self.decoder = self._describe(config)
        return self.decoder

    def _describe(self, keys: Mapping[str, Any]) -> HeadConfig:
        if keys.get("quantization_config"):
            raise self.error("is quantised, which is not supported; use a 16- or 32-bit checkpoint")
        config = self.parse(HeadConfig, keys)
        with failing_as(f"head {self.name!r} has rotary settings that cannot be used"):
            _rotary_table(config, torch.device("cpu"), 1)
        self.require_match("hidden size", config.target_hidden_size, self._target.hidden_size)
        self._require_vocabulary(config.vocab_size)
        if config.sliding_window is None and "sliding_attention" in config.layer_types[: config.num_hidden_layers]:
            logger.warning("head %r has sliding layers, but its config has no sliding_window in force", self.name)
        return config

    def _require_vocabulary(self, size: int) -> None:
        """Let the sizes differ by padding or by a few added tokens, which cost the head next to nothing."""
        own = self._target.vocab_size
        if abs(size - own) <= own * _FEW_TOKENS:
            return
        used = max(self._target.vocabulary() or [own]) + 1
        if min(size, own) < used or abs(size - own) > _MOST_PADDING:
            self.require_match("vocabulary", size, own)

    def require_match(self, what: str, found: Any, expected: Any) -> None:
        if found != expected:
            raise self.error(
                f"was made for a target with a {what} of {found}, but {self._target.name!r} has {expected}; "
                "choose a head that was trained for this model"
            )

    def taps(self, indices: Sequence[int]) -> tuple[int, ...]:
        """Return `indices` for `Needs.taps`, or refuse the head if the target lacks one of those hidden states."""
        if not indices or not all(0 <= index <= self._target.num_layers for index in indices):
            raise self.error(
                f"was made for a target of another depth: it reads the hidden states {list(indices)}, but "
                f"{self._target.name!r} has {self._target.num_layers} layers; choose a head that was trained for it, "
                "or correct the option 'layer_ids'"
            )
        return tuple(indices)

    @functools.cached_property
    def _weights(self) -> WeightReader:
        return WeightReader(
            subject=f"head {self.name!r}",
            if_missing="check the download, and that config",
            if_misshapen="check the head's config, its target and the option 'layer_ids'",
            stored={} if self._dummy else self._source.tensors(),
            random=RandomWeights(self._target.weight_dtype, self._kernels.device) if self._dummy else None,
            kernels=self._kernels,
            dtype=self._dtype,
            thorough=True,
        )

    @functools.cached_property
    def _fine_weights(self) -> WeightReader:
        return dataclasses.replace(self._weights, kernels=self._fine_kernels)  # they share the record of what is read

    @functools.cached_property
    def tensor_names(self) -> frozenset[str]:
        return frozenset(self._weights.stored)

    def has(self, name: str) -> bool:
        """Whether an optional tensor is stored. With random weights, none is."""
        return name in self._weights.stored

    def tensor(self, name: str, *shape: int, floating: bool = True) -> Tensor:
        """Read a tensor in its stored dtype, on the host."""
        return self._weights.tensor(name, shape, floating)

    def linear(self, module: str, inputs: int, outputs: int, bias: bool = False) -> Module:
        matrix = self._fine_weights.linear(inputs, {module: outputs}, bias)
        return functools.partial(multiply, self._kernels, matrix=matrix)

    def norm(self, module: str, width: int, eps: float | None = None) -> Module:
        """An RMS norm, by default with the config's `eps`."""
        kernels = self._kernels
        norm = self._weights.norm(module, width, eps or self.decoder.rms_norm_eps)
        return lambda x: normalise(kernels, x, norm)[1]

    @functools.cached_property
    def _angles(self) -> Callable[[int], Tensor]:
        # How far positions reach is known only once the cache has been sized.
        return functools.cache(functools.partial(_rotary_table, self.decoder, self._kernels.device))

    def layer(
        self,
        module: str,
        *,
        inputs: int | None = None,
        head_norms: bool = False,
        window: int | None = None,
        causal: bool = True,
        anchored: bool = False,
        gemma4: bool = False,
    ) -> HeadLayer:
        """A Llama layer, or with `head_norms` a Qwen3 one, whose attention takes rows of width `inputs`.

        A row sees keys fewer than `window` positions away; if `anchored`, every passing row sees the last `window` of
        the committed ones instead. Unless `causal`, a request's rows in one pass all see one another.
        With `gemma4`, it has that model's further norms and its `layer_scalar`, and does not scale its scores.
        """
        config = self.decoder
        angles = self._angles  # so that the layer does not hold the loader
        linear = self._weights.linear
        norm = functools.partial(self._weights.norm, eps=config.rms_norm_eps)
        attention, mlp = f"{module}.self_attn", f"{module}.mlp"
        hidden, inner, dim = config.hidden_size, config.intermediate_size, config.head_dim
        queries, keys = config.num_attention_heads * dim, config.num_key_value_heads * dim
        inputs = inputs or hidden
        bias = config.attention_bias
        norms = {f"{one}_norm": norm(f"{attention}.{one[0]}_norm", dim) for one in ("query", "key") if head_norms}
        stored = {f"{attention}.{one}_proj": keys for one in ("k" if gemma4 and config.attention_k_eq_v else "kv")}
        mlp_norm, own = "post_attention_layernorm", dict[str, Any]()
        if gemma4:
            mlp_norm, scalar = "pre_feedforward_layernorm", float(self.tensor(f"{module}.layer_scalar", 1))
            post_norms = tuple(norm(f"{module}.post_{one}_layernorm", hidden) for one in ("attention", "feedforward"))
            own = {"_scale": 1.0, "_post_norms": post_norms, "_scalar": scalar}
            norms["value_norm"] = Norm(torch.ones(dim, device=self._kernels.device), config.rms_norm_eps)
        self.kv_layers += (KVShape(config.num_key_value_heads, dim, dim),)
        return HeadLayer(
            _kernels=self._kernels,
            _index=len(self.kv_layers) - 1,
            _shape=self.kv_layers[-1],
            _input_norm=norm(f"{module}.input_layernorm", hidden),
            _queries=linear(inputs, {f"{attention}.q_proj": queries}, bias),
            _keys_and_values=linear(inputs, stored, bias),
            _rotary=lambda positions: Rotary(angles(positions), **norms),
            _output=linear(queries, {f"{attention}.o_proj": hidden}, bias),
            _mlp_norm=norm(f"{module}.{mlp_norm}", hidden),
            _gate_and_up=linear(hidden, {f"{mlp}.gate_proj": inner, f"{mlp}.up_proj": inner}, config.mlp_bias),
            _down=linear(inner, {f"{mlp}.down_proj": hidden}, config.mlp_bias),
            _window=window,
            _causal=causal,
            _anchored=anchored,
            _activation=config.hidden_act,
            **own,
        )

    def _unpadded(self, name: str, rows: int, *shape: int, floating: bool = True) -> Tensor:
        """Read a tensor that has a row for each token, and perhaps some more to make its size a round number."""
        stored = self._weights.stored[name]().shape if self.has(name) else ()
        padded = stored[0] if stored and rows < stored[0] <= rows + _MOST_PADDING else rows
        return self.tensor(name, padded, *shape, floating=floating)[:rows]

    def _looking_up(self, table: Tensor) -> Module:
        kernels, matrix = self._kernels, self._fine_weights.pack(table)
        return lambda ids: look_up(kernels, matrix, in_range(kernels, ids, matrix.outputs)).unflatten(0, ids.shape)

    def table(self, name: str, width: int, *, by_logit: bool = False) -> Module:
        """Looks up rows of the tensor `name`: by the target's ids, or `by_logit` by indices into `output`'s logits."""
        table = self._for_logits(name, width) if by_logit else self._unpadded(name, self.decoder.vocab_size, width)
        return self._looking_up(table)

    def embedding(self, module: str = "embed_tokens") -> Module:
        """Embeds the target's ids [T], with the head's own table if it has one, or else with the target's raw rows."""
        kernels = self._kernels
        shared = functools.partial(self._target.embed, raw=True)
        alike = self.decoder.hidden_size == self._target.hidden_size
        if alike and not self.has(f"{module}.weight"):
            return shared
        table = self._unpadded(f"{module}.weight", self.decoder.vocab_size, self.decoder.hidden_size)
        parts = torch.arange(len(table), device=table.device).split(_COMPARED_ROWS)
        if alike and all(torch.equal(shared(ids), table[ids].to(kernels.device, kernels.dtype)) for ids in parts):
            return shared  # most heads store a copy of it
        return self._looking_up(table)

    @functools.cached_property
    def _draft_ids(self) -> Tensor:
        """Map the draft vocabulary to the target's ids. `d2t` holds offsets, `t2d` marks the ids."""
        size, whole = self.decoder.draft_vocab_size, self.decoder.vocab_size
        size = whole if whole < size <= whole + _MOST_PADDING else size
        ids = torch.arange(size, device="cpu")
        if self.has("d2t") or (size != whole and not self._dummy):
            ids = ids + self._unpadded("d2t", size, floating=False).cpu()
        if ids.min() < 0 or ids.max() >= whole or len(ids.unique()) < size:
            raise self.error(f"has a 'd2t' that does not give {size} distinct ids below {whole}; it must hold offsets")
        marked = self._unpadded("t2d", whole, floating=False).cpu() if self.has("t2d") else None
        if marked is not None and marked.any() and not marked[ids].all():
            raise self.error("has a 'd2t' and a 't2d' that disagree; save it again with its vocabulary mapping loaded")
        return ids

    def _for_logits(self, name: str, width: int) -> Tensor:
        """Read a tensor's rows for the draft vocabulary's tokens, but for those that the target lacks."""
        kept = self._draft_ids < self._target.vocab_size
        weight = self._unpadded(name, len(kept), width)
        return weight if kept.all() else weight[kept]

    def output(self, module: str = "lm_head", *, inputs: int | None = None) -> HeadOutput:
        """The head's own output layer if it has one, or else the target's rows for its vocabulary.

        With `inputs`, it is a layer from that width to the same vocabulary, which the head must store.
        """
        config = self.decoder
        head: Module = self._target.head
        vocab_size = self._target.vocab_size
        every_id = self._draft_ids
        kept = every_id < vocab_size  # the head's padding may go beyond the target's
        whole = torch.equal(every_id[kept], torch.arange(vocab_size, device="cpu"))
        ids = None if whole else every_id[kept].to(self._kernels.device)
        shortlist = self._shortlist if whole else None
        required = inputs or config.hidden_size != self._target.hidden_size
        if self.has(f"{module}.weight") or required or (self._dummy and ids is not None):
            matrix = self._weights.pack(self._for_logits(f"{module}.weight", inputs or config.hidden_size))
            own = functools.partial(multiply, self._kernels, matrix=matrix, dtype=torch.float32)
            cut = shortlist.cut(self._kernels, matrix) if shortlist else None
            return HeadOutput(cut or own, ids, vocab_size, self._kernels)
        if shortlist and type(native := self._target.causal_lm) is NativeModel:
            head = shortlist.cut(self._kernels, native.lent.output, in_4_bits=True) or head
        return HeadOutput(head if ids is None else lambda x: head(x)[..., ids], ids, vocab_size, self._kernels)

    def finish(self) -> None:
        """Refuse the head if it stores a tensor that nothing asked for."""
        # The speculators package also stores the target's parts that it trained against.
        spare = [
            name for name in self._weights.unread() if not name.startswith(("verifier_norm.", "verifier_lm_head."))
        ]
        self._weights.refuse(spare, "check the config's flags and the method")
