"""Loads a draft head strictly: every tensor asked for must be there, and every one there must be asked for."""

import functools
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch
from pydantic import BaseModel, ValidationError
from torch import Tensor

from forerun.core.device.hardware import require_memory
from forerun.core.errors import ModelError, describe, explain
from forerun.core.loader.checkpoint import CheckpointInfo, weight_dtype
from forerun.core.loader.files import failing_as
from forerun.core.loader.identity import HEAD_KEY, ModelIdentity
from forerun.core.loader.weights import RandomWeights
from forerun.core.models.causal_lm import look_up, multiply, normalise
from forerun.core.models.head_config import HeadConfig
from forerun.core.models.head_layer import HeadLayer
from forerun.core.models.head_output import HeadOutput
from forerun.core.models.loaded import LoadedModel, in_range
from forerun.core.models.positions import rotary_table
from forerun.kernels.interface import Kernels, KVShape, Matrix, Norm, Rotary

logger = logging.getLogger("forerun")

Module = Callable[[Tensor], Tensor]
_Parsed = TypeVar("_Parsed", bound=BaseModel)
_COMPARED_ROWS = 4096  # of an embedding table at a time


def _rotary_table(config: HeadConfig, device: torch.device, positions: int) -> Tensor:
    from transformers import Qwen3Config

    sizes = {"head_dim": config.head_dim, "max_position_embeddings": config.max_position_embeddings}
    as_transformers = Qwen3Config(rope_parameters=dict(config.rope_parameters), **sizes)
    return rotary_table(as_transformers, config.head_dim, positions).to(device)


class HeadLoader(CheckpointInfo):
    """Made by `Setup.open_head`. Ask for each part by its tensors' name, then call `finish`. Keep only the parts."""

    def __init__(
        self,
        model: Any,
        revision: str | None = None,
        *,
        _target: LoadedModel,
        _kernels: Kernels,
        _dtype: str,
        _dummy: bool,
    ) -> None:
        super().__init__(model, revision)
        self.kv_layers: tuple[KVShape, ...] = ()  # of the layers made so far, for `Needs`
        self._target, self._kernels, self._dtype, self._used = _target, _kernels, _dtype, set[str]()
        self._random = RandomWeights(_target.weight_dtype, _kernels.device) if _dummy else None

    def error(self, problem: str) -> ModelError:
        """To raise: `problem` goes on from the head's name, and ends with the way out."""
        return ModelError(f"head {self.name!r} {problem}")

    def parse(self, schema: type[_Parsed], keys: Mapping[str, Any]) -> _Parsed:
        """Check keys from its config against a pydantic model."""
        try:
            return schema.model_validate(keys)
        except (ValueError, TypeError, AttributeError, LookupError) as error:
            reason = explain(error, schema, "key") if isinstance(error, ValidationError) else describe(error)
            raise self.error(f"has a config.json that cannot be used ({reason}); check it, and the method") from None

    @functools.cached_property
    def decoder(self) -> HeadConfig:
        """Its layers' shape. A head for another width or vocabulary than the target's is refused here."""
        if self.config.get("quantization_config"):
            raise self.error("is quantised, which is not supported; use a 16- or 32-bit checkpoint")
        config = self.parse(HeadConfig, self.config)
        with failing_as(f"head {self.name!r} has rotary settings that cannot be used"):
            _rotary_table(config, torch.device("cpu"), 1)
        self.require_match("hidden size", config.target_hidden_size, self._target.hidden_size)
        self.require_match("vocabulary", config.vocab_size, self._target.vocab_size)
        if config.sliding_window is None and "sliding_attention" in config.layer_types[: config.num_hidden_layers]:
            logger.warning("head %r has sliding layers, but its config has no sliding_window in force", self.name)
        return config

    def _require_target(self, identify: Callable[[], ModelIdentity], allow_other_weights: bool) -> None:
        if HEAD_KEY not in self.config:
            return
        trained, target = self.parse(ModelIdentity, self.config[HEAD_KEY]), identify()
        relaxed = trained.model_copy(update={"weight_version": target.weight_version})
        difference = target.difference(relaxed if allow_other_weights else trained)
        if difference:
            way_out = "" if target.difference(relaxed) else ", or set the option allow_other_weights to use it as it is"
            raise self.error(
                f"was trained on {trained.name!r}, with {difference} than {target.name!r} has; "
                f"train a head for this model{way_out}"
            )

    def require_match(self, what: str, found: Any, expected: Any) -> None:
        if found != expected:
            raise self.error(
                f"was made for a target with a {what} of {found}, but {self._target.name!r} has {expected}; "
                "choose a head that was trained for this model"
            )

    def taps(self, indices: Sequence[int]) -> tuple[int, ...]:
        """`indices` for `Needs.taps`, unless the target lacks one."""
        if not indices or not all(0 <= index <= self._target.num_layers for index in indices):
            raise self.error(
                f"was made for a target of another depth: it reads the hidden states {list(indices)}, but "
                f"{self._target.name!r} has {self._target.num_layers} layers; choose a head that was trained for it, "
                "or correct the option 'layer_ids'"
            )
        return tuple(indices)

    @functools.cached_property
    def _readers(self) -> dict[str, Callable[[], Tensor]]:
        return {} if self._random else self._tensors()

    @functools.cached_property
    def tensor_names(self) -> frozenset[str]:
        return frozenset(self._readers)

    def has(self, name: str) -> bool:
        """Whether an optional tensor is stored. With random weights, none is."""
        return name in self._readers

    def tensor(self, name: str, *shape: int, floating: bool = True) -> Tensor:
        """A stored tensor, as it is stored, on the host."""
        if self._random:
            return self._random.read(name, shape)
        if not self.has(name):
            raise self.error(
                f"lacks the tensor {name!r}, which its config calls for; check the download, and that config"
            )
        self._used.add(name)
        tensor = self._readers[name]()
        if tensor.shape != shape or tensor.is_floating_point() != floating:
            raise self.error(
                f"stores {name!r} as {tensor.dtype} {list(tensor.shape)}, but its config and the target call for "
                f"{'floats' if floating else 'whole numbers'} {list(shape)}; check the head, and the option 'layer_ids'"
            )
        if floating and tensor.itemsize == 1:
            raise self.error(f"is quantised ({name!r} is {tensor.dtype}); use a 16- or 32-bit checkpoint")
        if floating and not tensor.isfinite().all():
            raise self.error(f"has NaN or infinity in {name!r}; train or download it again")
        return tensor

    def _pack(self, weight: Tensor, bias: Tensor | None = None) -> Matrix:
        weight = weight.to(weight_dtype(self._dtype, weight.dtype))
        require_memory(weight.nbytes, self._kernels.device, f"head {self.name!r}", "choose a smaller model")
        return self._kernels.pack(weight, bias)

    def _matrix(self, inputs: int, biased: bool, **outputs: int) -> Matrix:
        """The modules' outputs side by side, as one product."""
        weights = [self.tensor(f"{module}.weight", count, inputs) for module, count in outputs.items()]
        biases = [self.tensor(f"{module}.bias", count) for module, count in outputs.items() if biased]
        return self._pack(torch.cat(weights), torch.cat(biases) if biased else None)

    def _norm(self, module: str, width: int, eps: float | None = None) -> Norm:
        weight = self.tensor(f"{module}.weight", width).to(self._kernels.device, self._kernels.dtype, copy=True)
        return Norm(weight.contiguous(), eps or self.decoder.rms_norm_eps)

    def linear(self, module: str, inputs: int, outputs: int, bias: bool = False) -> Module:
        return functools.partial(multiply, self._kernels, matrix=self._matrix(inputs, bias, **{module: outputs}))

    def norm(self, module: str, width: int, eps: float | None = None) -> Module:
        """An RMS norm, by default with the config's `eps`."""
        kernels, norm = self._kernels, self._norm(module, width, eps)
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
    ) -> HeadLayer:
        """A Llama layer, or with `head_norms` a Qwen3 one, whose attention takes rows of width `inputs`.

        A row sees keys fewer than `window` positions away; if `anchored`, every passing row sees the last `window` of
        the committed ones instead. Unless `causal`, a request's rows in one pass all see one another.
        """
        config, attention, mlp, angles = self.decoder, f"{module}.self_attn", f"{module}.mlp", self._angles
        hidden, inner, dim, biased = (
            config.hidden_size,
            config.intermediate_size,
            config.head_dim,
            config.attention_bias,
        )
        queries, keys, inputs = config.num_attention_heads * dim, config.num_key_value_heads * dim, inputs or hidden
        norms = [self._norm(f"{attention}.{name}", dim) for name in ("q_norm", "k_norm") if head_norms]
        self.kv_layers += (KVShape(config.num_key_value_heads, dim, dim),)
        return HeadLayer(
            _kernels=self._kernels,
            _index=len(self.kv_layers) - 1,
            _shape=self.kv_layers[-1],
            _input_norm=self._norm(f"{module}.input_layernorm", hidden),
            _queries=self._matrix(inputs, biased, **{f"{attention}.q_proj": queries}),
            _keys_and_values=self._matrix(inputs, biased, **{f"{attention}.k_proj": keys, f"{attention}.v_proj": keys}),
            _rotary=lambda positions: Rotary(angles(positions), *norms),
            _output=self._matrix(queries, biased, **{f"{attention}.o_proj": hidden}),
            _mlp_norm=self._norm(f"{module}.post_attention_layernorm", hidden),
            _gate_and_up=self._matrix(hidden, config.mlp_bias, **{f"{mlp}.gate_proj": inner, f"{mlp}.up_proj": inner}),
            _down=self._matrix(inner, config.mlp_bias, **{f"{mlp}.down_proj": hidden}),
            _window=window,
            _causal=causal,
            _anchored=anchored,
        )

    def embedding(self, module: str = "embed_tokens") -> Module:
        """From the target's ids [T]: the head's own table if it has one, or else the raw rows of the target's."""
        config, target, kernels = self.decoder, self._target, self._kernels
        shared, alike = functools.partial(target.embed, raw=True), config.hidden_size == target.hidden_size
        if alike and not self.has(f"{module}.weight"):
            return shared
        table = self.tensor(f"{module}.weight", config.vocab_size, config.hidden_size)
        parts = torch.arange(len(table), device=table.device).split(_COMPARED_ROWS)
        if alike and all(torch.equal(shared(ids), table[ids].to(kernels.device, kernels.dtype)) for ids in parts):
            return shared  # most heads store a copy of it
        matrix = self._pack(table)
        return lambda ids: look_up(kernels, matrix, in_range(kernels, ids, matrix.outputs))

    def _draft_ids(self) -> Tensor | None:
        """`d2t` holds offsets, and `t2d` marks the ids that they lead to."""
        size, whole = self.decoder.draft_vocab_size, self.decoder.vocab_size
        ids = torch.arange(size, device="cpu")
        if self.has("d2t") or (size != whole and not self._random):
            ids = ids + self.tensor("d2t", size, floating=False).cpu()
        if ids.min() < 0 or ids.max() >= whole or len(ids.unique()) < size:
            raise self.error(f"has a 'd2t' that does not give {size} distinct ids below {whole}; it must hold offsets")
        marked = self.tensor("t2d", whole, floating=False).cpu() if self.has("t2d") else None
        if marked is not None and marked.any() and not marked[ids].all():
            raise self.error("has a 'd2t' and a 't2d' that disagree; save it again with its vocabulary mapping loaded")
        return None if torch.equal(ids, torch.arange(whole, device="cpu")) else ids.to(self._kernels.device)

    def output(self, module: str = "lm_head") -> HeadOutput:
        """The head's own output layer if it has one, or else the target's rows for its vocabulary."""
        config, target, ids = self.decoder, self._target, self._draft_ids()
        if (
            self.has(f"{module}.weight")
            or config.hidden_size != target.hidden_size
            or (self._random and ids is not None)
        ):
            return HeadOutput(self.linear(module, config.hidden_size, config.draft_vocab_size), ids, config.vocab_size)
        return HeadOutput(target.head if ids is None else lambda x: target.head(x)[..., ids], ids, config.vocab_size)

    def finish(self) -> None:
        """Refuse the head if it stores a tensor that nothing asked for."""
        # Old checkpoints store the rotary frequencies, and speculators the target's parts that it trained against.
        spare = sorted(
            name
            for name in self._readers.keys() - self._used
            if not (name.startswith(("verifier_norm.", "verifier_lm_head.")) or name.endswith(".inv_freq"))
        )
        if spare:
            raise self.error(
                f"has the unknown tensor {spare[0]!r} ({len(spare)} such in all), so it is not what its config says; "
                "check the config's flags and the method"
            )
