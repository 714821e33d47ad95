"""Loads a head that is made of a native family's own layers, in any format that a target may have."""

import copy
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from forerun.core.device.hardware import require_memory
from forerun.core.errors import ModelError
from forerun.core.loader.checkpoint import Checkpoint, CheckpointInfo
from forerun.core.loader.files import failing_as
from forerun.core.loader.weights import bytes_per_weight
from forerun.core.models.causal_lm import multiply, normalise
from forerun.core.models.head_decoder import HeadDecoder
from forerun.core.models.head_output import HeadOutput
from forerun.core.models.loaded import LoadedModel
from forerun.core.models.native.architecture import Architecture, Residual, from_json, to_json
from forerun.core.models.native.families import FAMILIES
from forerun.core.models.native.forward import Buffers
from forerun.core.models.native.layers.attention import Attention
from forerun.core.models.native.loader import Loader
from forerun.core.models.native.model import NativeModel
from forerun.core.models.native.source import Source
from forerun.core.models.native.stack import Stack
from forerun.core.models.shard import WHOLE
from forerun.kernels.interface import Kernels, KVShape

_FEW_ROWS = 64  # that the buffers of a decoder which reads no prompt begin with


def _renamed(value: Any, old: str, new: str) -> Any:
    """Give another prefix to the names of tensors in a description's JSON."""
    if isinstance(value, dict):
        return {key: _renamed(one, old, new) for key, one in value.items()}
    if isinstance(value, list):
        return [_renamed(one, old, new) for one in value]
    return new + value[len(old) :] if isinstance(value, str) and f"{value}.".startswith(f"{old}.") else value


class DecoderLoader(CheckpointInfo):
    """Builds a head from the layers that its checkpoint's config describes. `Setup.open_decoder` makes one.

    Tensors are named without `model.` or a wrapper's prefix. Keep the parts, not the loader.
    """

    def __init__(self, checkpoint: Checkpoint, *, _target: LoadedModel, _kernels: Kernels, _dtype: str) -> None:
        super().__init__(checkpoint)
        self.text_config: dict[str, Any] = checkpoint.text_config.to_dict()  # with every default filled in
        self.kv_layers: tuple[KVShape, ...] = ()  # of the decoders made so far, for `Needs`
        self._checkpoint, self._target, self._kernels, self._dtype = checkpoint, _target, _kernels, _dtype
        self._native = _target.causal_lm if isinstance(_target.causal_lm, NativeModel) else None

    def error(self, problem: str) -> ModelError:
        """Make an error to raise. Its message is the checkpoint's name, then `problem`, with the way out."""
        return ModelError(f"checkpoint {self.name!r} {problem}")

    def require_match(self, what: str, found: Any, expected: Any) -> None:
        if found != expected:
            raise self.error(
                f"is for a model with a {what} of {found}, but {self._target.name!r} has {expected}; "
                "choose one that was made for this model"
            )

    @functools.cached_property
    def _described(self) -> Architecture:
        config = copy.copy(self._checkpoint.text_config)
        if getattr(config, "num_kv_shared_layers", 0) == config.num_hidden_layers:
            config.num_kv_shared_layers = 0  # which layers they read is for `decoder` to say
        with failing_as(f"cannot load a head from {self.name!r}"):
            described = FAMILIES[config.model_type](config) if config.model_type in FAMILIES else None
        if not described:
            raise self.error(f"has {config.model_type} layers that forerun cannot build itself; choose another method")
        return described

    @functools.cached_property
    def _files(self) -> Source:
        source = Source(self._checkpoint, self._dtype, self._kernels, self._target.max_context, 0, 0)
        source.reader.subject, source.reader.thorough = f"checkpoint {self.name!r}", True
        source.reader.if_missing = source.reader.if_misshapen = "check the download, and the method"
        return source

    @functools.cached_property
    def _loader(self) -> Loader:
        described, context = self._described, self._target.max_context
        loader = Loader(
            self._kernels, WHOLE, self._files, described.hidden_size, described.eps, context, described.norms
        )
        if self._native and self._checkpoint.text_config is self._target.text_config:
            loader.rotary_tables = self._native.lent.rotary_tables
        return loader

    @functools.cached_property
    def tensor_names(self) -> frozenset[str]:
        """Empty if the weights are to be random."""
        return frozenset(self._files.reader.stored)

    def tensor(self, name: str, *shape: int, floating: bool = True) -> Tensor:
        """Read a tensor, widened if it is quantised. Copy it, as it may be a mapped file."""
        return self._files.reader.tensor(name, shape, floating)

    def linear(self, module: str, inputs: int, outputs: int) -> Callable[[Tensor], Tensor]:
        matrix = self._kernels.pack(self._files.reader.matrix(f"{module}.weight", (outputs, inputs)))
        return functools.partial(multiply, self._kernels, matrix=matrix)

    def norm(self, module: str, width: int) -> Callable[[Tensor], Tensor]:
        """An RMS norm of the family's kind, which may multiply by one more than its weight."""
        kernels, norm = self._kernels, self._loader.norm(module, width)
        return lambda x: normalise(kernels, x, norm)[1]

    def decoder(self, layers: Mapping[str, int], norm: str, *, target_kv: Sequence[int] = ()) -> HeadDecoder:
        """Decoder layers, then a norm. `layers` maps each one's module to the config's layer that it is built like.

        With `target_kv`, they have no keys or values, and each attends to those of the target's layer listed there.
        """
        described, loader = self._described, self._loader
        blocks = [self._block(module, like) for module, like in layers.items()]
        if target_kv:
            blocks = [
                [self._sharing(block[0], read), *block[1:]] for block, read in zip(blocks, target_kv, strict=True)
            ]
        parts = [one.layer for block in blocks for one in block]
        size = sum(layer.weights(described.hidden_size, 0, 1) for layer in parts)
        size = int(size * bytes_per_weight(self._checkpoint, self._dtype, described.weights()))
        require_memory(size, self._kernels.device, f"the head in {self.name!r}", "choose another method")
        with failing_as(f"cannot load a head from {self.name!r}"):
            stack = Stack(blocks, norm, loader)
        self.kv_layers += tuple(shape for layer in parts for shape in layer.kv_layers(0, 1))
        buffers = self._native.lent.buffers if self._native and not target_kv else Buffers(self._kernels, _FEW_ROWS)
        return HeadDecoder(self._kernels, buffers, stack, self.kv_layers, bool(target_kv), loader.max_context)

    def _block(self, module: str, like: int) -> Sequence[Residual]:
        block = self._described.blocks[like]
        if self._described.per_layer or not isinstance(block[0].layer, Attention):
            raise self.error(f"has a layer {like} that needs more than attention, so no head can be built like it")
        return from_json(_renamed(to_json(block), f"layers.{like}", module))

    def _sharing(self, own: Residual, read: int) -> Residual:
        """Make attention read the cache of the target's layer `read`, or of the layer that that one reads."""
        target, attention = self._target.name, own.layer
        firsts = [block[0].layer for block in self._native.architecture.blocks] if self._native else []
        if not (self._native and isinstance(donor := firsts[read], Attention) and isinstance(attention, Attention)):
            raise self.error(f"reads the target's KV cache, which {target!r} does not lend; choose another method")
        self.require_match("shape of keys", (attention.kv_heads, attention.head_dim), (donor.kv_heads, donor.head_dim))
        if donor.kv_heads > 1 and self._native.lent.ranks > 1:
            raise self.error(f"reads the KV cache of {target!r}, which tensor_parallel_size divides; set that to 1")
        index = sum(isinstance(one, Attention) and one.shared_kv is None for one in firsts[:read])
        window = min(filter(None, (attention.window, donor.window)), default=None)  # the target keeps no more
        shared = index if donor.shared_kv is None else donor.shared_kv
        return replace(own, layer=replace(attention, shared_kv=shared, window=window))

    def output(self, module: str | None = None, *, first: int | None = None) -> HeadOutput:
        """An output layer that the checkpoint stores, or else the target's: for all tokens, or only the `first` ids."""
        kernels, size = self._kernels, self._target.vocab_size
        if module is None:
            project, matrix = self._target.head, self._native and self._native.lent.output
        else:
            shape = (size, self._described.hidden_size)
            matrix = kernels.pack(self._files.reader.matrix(f"{module}.weight", shape, vocabulary=True))
            project = functools.partial(multiply, kernels, matrix=matrix, dtype=torch.float32)
        if first is None or first >= size:
            return HeadOutput(project, None, size, kernels)
        ids = torch.arange(first, device=kernels.device)
        if not matrix or matrix.outputs < first:  # transformers' code holds it, or other ranks hold some of them
            return HeadOutput(lambda x: project(x)[..., :first], ids, size, kernels)
        leading = kernels.first_outputs(matrix, first)
        return HeadOutput(functools.partial(multiply, kernels, matrix=leading, dtype=torch.float32), ids, size, kernels)

    def finish(self, prefix: str = "") -> None:
        """Refuse the head if a tensor whose name begins with `prefix` was not asked for."""
        reader = self._files.reader
        reader.refuse([name for name in reader.unread() if name.startswith(prefix)], "check the method")
