"""Loads models and heads on behalf of plugins."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, get_args

from forerun.core.attention.states import recurrent
from forerun.core.config.settings import Quantization
from forerun.core.device.hardware import free_bytes
from forerun.core.errors import ModelError, key_error, logger, unknown
from forerun.core.loader.checkpoint import Checkpoint, weight_dtype
from forerun.core.loader.hub import HubAccess
from forerun.core.loader.identity import Identifier
from forerun.core.loader.tokenizer import Tokenizer
from forerun.core.models.decoder_loader import DecoderLoader
from forerun.core.models.head_loader import HeadLoader
from forerun.core.models.head_target import require_target
from forerun.core.models.loaded import LoadedModel
from forerun.core.models.native.model import NativeModel
from forerun.core.models.native.rounded import RoundedModel
from forerun.core.models.positions import context_limit
from forerun.core.models.shortlist import Shortlist
from forerun.core.registry.registry import Registry
from forerun.kernels.interface import Kernels

_ROUNDED_BYTES, _SPARE = 4.5 / 8, 3  # for each weight; and the copy takes at most one part in so many of what is free
# Some text of several kinds, on which a model shows which inputs of its matrices are large.
_SAMPLE = """Why does ice float? Water expands by about 9% when it freezes, so it is less dense.

```python
def mean(xs):
    return sum(xs) / len(xs)
```
Sure! 12 * 7 = 84. "Danke schön," she said, and went home to Berlin in 1998. 今天天气很好。"""
_SAMPLE_TOKENS = 96
_BITS: dict[str | None, Literal[4, 8]] = {"int4": 4, "int8": 8}
_BY_KERNELS = ("auto", "int4", "int8", "none")  # the other quantisations are the loader's work, and are not for heads


def _require_known(quantization: str | None, *known: str) -> None:
    if quantization not in (None, *known):
        raise key_error(unknown("quantization", str(quantization), known), "quantization")


def _kernels_for(kernels: Kernels, quantization: str | None, auto: Literal[4, 8] | None) -> Kernels:
    """`auto` is the bits that a drafter gets by default, if the kernels are quicker so."""
    if quantization == "auto" and auto:
        return kernels.rounding_to(auto) or kernels
    if quantization not in _BITS:
        return kernels
    if (rounding := kernels.rounding_to(_BITS[quantization])) is None:
        problem = f"speculative_config: quantization {quantization!r} needs the cpu kernels; drop it, or choose those"
        raise key_error(problem, "quantization")
    return rounding


def _require_unquantised(drafter: Checkpoint, quantization: str | None) -> None:
    if drafter.quantised and quantization in _BITS:
        problem = f"{drafter.name!r} is already quantised, so it cannot run as {quantization}; drop that"
        raise key_error(f"speculative_config: {problem}", "quantization")


def _tokenizer_of(drafter: Checkpoint) -> Tokenizer | None:
    """A drafter's tokenizer is only compared with the target's, so one that cannot be loaded is no obstacle."""
    try:
        pretrained = drafter.tokenizer()
    except ModelError as error:
        logger.warning("drafter %r runs without its tokenizer, which cannot be loaded", drafter.name)
        logger.info("%s", error)
        return None
    return None if pretrained is None else Tokenizer(pretrained)


@dataclass(frozen=True)
class SetupBackend:
    """Implements a `Setup`'s methods. It may last as long as its engine."""

    target: LoadedModel
    checkpoint: Callable[[], Checkpoint | None]  # the target's; one in memory is not kept beyond the start
    kernels: Kernels
    dtype: str
    dummy: bool
    identify: Identifier
    shortlist: Shortlist
    registry: Registry
    hub: HubAccess
    skip_tokenizers: bool
    quantised: bool  # the target

    def _open(self, model: Any, revision: str | None, quantization: str | None) -> Checkpoint:
        _require_known(quantization, *_BY_KERNELS, *get_args(Quantization))
        with self.hub.in_force():
            other = Checkpoint(model, revision, self.dummy, None, None if quantization in _BY_KERNELS else quantization)
        _require_unquantised(other, quantization)
        return other

    def _kernels_of(self, drafter: Checkpoint, quantization: str | None) -> Kernels:
        in_16_bits = not drafter.quantised and weight_dtype(self.dtype, drafter.stored_dtype).itemsize == 2
        return _kernels_for(self.kernels, quantization, 8 if in_16_bits else None)

    def _shortlist_for(self, quantization: str | None) -> Shortlist | None:
        """Whoever asks for the stored weights gets the whole output layer too."""
        return self.shortlist if self.kernels.rounds_to_4_bits and quantization not in (None, "none") else None

    def load_model(self, model: Any, revision: str | None, quantization: str | None) -> LoadedModel:
        other = self._open(model, revision, quantization)
        with self.hub.in_force():
            tokenizer = None if self.skip_tokenizers else _tokenizer_of(other)
        own = self._kernels_of(other, quantization)
        limit = min(self.target.max_context, context_limit(other.text_config)[0])
        loaded = LoadedModel(other, tokenizer, self.dtype, own, limit, self.target.max_rows)
        if (shortlist := self._shortlist_for(quantization)) and isinstance(native := loaded.causal_lm, NativeModel):
            native.cut_output = shortlist.cut(own, native.lent.output)
        return loaded

    def open_head(self, model: Any, revision: str | None, quantization: str | None, any_weights: bool) -> HeadLoader:
        _require_known(quantization, *_BY_KERNELS)
        own = _kernels_for(self.kernels, quantization, 4)
        with self.hub.in_force():
            head = HeadLoader(
                model,
                revision,
                _target=self.target,
                _kernels=own,
                _fine_kernels=own if own is self.kernels else _kernels_for(self.kernels, "int8", None),
                _shortlist=self._shortlist_for(quantization),
                _dtype=self.dtype,
                _dummy=self.dummy,
            )
        if not self.dummy:
            require_target(head, self.identify, any_weights)
        return head

    def open_decoder(self, model: Any, revision: str | None, quantization: str | None) -> DecoderLoader:
        if model is not None:
            checkpoint = self._open(model, revision, quantization)
        elif revision is not None:
            raise key_error("speculative_config: 'revision' is that of a 'model'; give one, or drop it", "revision")
        elif (own := self.checkpoint()) is None:
            raise ModelError("a target in memory can be opened only while its engine starts; start a new engine")
        else:
            checkpoint = own
            _require_known(quantization, *_BY_KERNELS, *filter(None, [checkpoint.stored_as, checkpoint.rounding]))
            _require_unquantised(checkpoint, quantization)
        kernels = self._kernels_of(checkpoint, quantization)
        return DecoderLoader(checkpoint, _target=self.target, _kernels=kernels, _dtype=self.dtype)

    def why_not_rounded(self) -> str | None:
        model = self.target.causal_lm
        if not self.kernels.rounds_to_4_bits or type(model) is not NativeModel:
            return "that needs a native family, on the cpu kernels and one rank"
        if self.quantised:
            return "it is quantised already"
        if recurrent(model.kv_layers) or model.architecture.has_experts:
            return "it has recurrent layers or experts"
        if (size := int(model.architecture.weights() * _ROUNDED_BYTES)) * _SPARE > free_bytes(self.kernels.device):
            return f"the copy's {size / 1e9:.1f} GB would leave too little memory free"
        return None

    def round_target(self) -> LoadedModel:
        if reason := self.why_not_rounded():
            raise ModelError(f"{self.target.name!r} cannot be copied in 4 bits, as {reason}; choose another method")
        model, rounded = self.target, copy.copy(self.target)
        ids = model.encode(_SAMPLE) or range(0, model.vocab_size, max(model.vocab_size // _SAMPLE_TOKENS, 1))
        ids = [token % model.vocab_size for token in ids][: max(min(_SAMPLE_TOKENS, model.max_context), 2)]
        assert isinstance(model.causal_lm, NativeModel)
        rounded.causal_lm = RoundedModel(model.causal_lm, ids)
        return rounded

    def taps_for(self, method: str) -> tuple[int, ...]:
        return tuple(self.registry.find("trainer", method, "method to train").plugin.taps(self.target.num_layers))
