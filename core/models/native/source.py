"""A checkpoint's tensors, as the native back end reads them."""

from functools import cached_property, partial

import torch
from torch import Tensor

from forerun.core.device.hardware import require_memory
from forerun.core.loader.checkpoint import Checkpoint, weight_dtype
from forerun.core.loader.weights import RandomWeights, WeightReader, warn_of_unused
from forerun.core.loader.wrappers import is_tied, text_tensors
from forerun.core.models.positions import rotary_table
from forerun.kernels.interface import Kernels
from forerun.kernels.quantised import Quantised, Weight

_WAY_OUT = "it must be a whole {} language model that matches its config"
EMBEDDING, OUTPUT = "embed_tokens.weight", "lm_head.weight"


def _same(one: Weight, other: Weight) -> bool:
    if isinstance(one, Quantised) and isinstance(other, Quantised):
        pairs = zip(one.tensors().values(), other.tensors().values(), strict=True)
        return one.coding == other.coding and one.order is other.order and all(torch.equal(*pair) for pair in pairs)
    return isinstance(one, Tensor) and isinstance(other, Tensor) and torch.equal(one, other)


class Source:
    """A checkpoint's tensors, as rank 0 reads them. No other rank opens the checkpoint."""

    def __init__(
        self, checkpoint: Checkpoint, dtype: str, kernels: Kernels, max_context: int, held: int, itemsize: float
    ) -> None:
        """If the `held` numbers of `itemsize` bytes that this device is to take do not fit, none is read."""
        self._checkpoint, self._max_context = checkpoint, max_context
        self.name, self.itemsize = checkpoint.name, itemsize
        subject, way_out = f"model {self.name!r}", _WAY_OUT.format(checkpoint.config.model_type)
        require_memory(int(held * itemsize), kernels.device, subject, "choose a smaller model, or fewer bits a weight")
        stored = {} if checkpoint.dummy else checkpoint.tensors(widen_to=weight_dtype(dtype, torch.float16))
        self.reader = WeightReader(
            subject=subject,
            if_missing=way_out,
            if_misshapen=way_out,
            stored=text_tensors(stored),
            random=RandomWeights(checkpoint.stored_dtype, kernels.device) if checkpoint.dummy else None,
            kernels=kernels,
            dtype=dtype,
            rounding=checkpoint.rounding,
            cast_vectors=True,
        )
        self.skipped = ["mtp."]  # how the names begin of tensors that may be left unread; a drafter reads these

    @cached_property
    def tables(self) -> list[str]:
        """Name the embedding, then any other output layer. Tied ones may be stored under either name, or differ."""
        config = self._checkpoint.text_config
        if not is_tied(self._checkpoint.config):
            return [EMBEDDING, OUTPUT]
        names = [name for name in (EMBEDDING, OUTPUT) if name in self.reader.stored] or [EMBEDDING]
        read = partial(self.reader.matrix, shape=(config.vocab_size, config.hidden_size), vocabulary=True)
        return names[:1] if names[1:] and _same(*map(read, names)) else names

    def rotary_table(self, dim: int, layer_type: str | None) -> Tensor:
        return rotary_table(self._checkpoint.text_config, dim, self._max_context, layer_type)

    def account_for_spares(self) -> None:
        """Leave out tensors that the config has no use for, as transformers does."""
        spare = [name for name in self.reader.unread() if not name.startswith(tuple(self.skipped))]
        if self._checkpoint.module is None:
            warn_of_unused(self.name, spare, self.reader.stored)
        else:  # a module uses what it has, whatever its config says
            inside = [name for name in spare if name.startswith(("embed_tokens.", "layers.", "norm.", "lm_head."))]
            self.reader.refuse(inside, self.reader.if_missing)
