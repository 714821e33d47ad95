"""Shares the device's memory between a step's working space and the KV cache."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from forerun.core.attention.kv_cache import pages_for
from forerun.core.config.settings import Settings
from forerun.core.device import hardware
from forerun.core.device.hardware import Holding
from forerun.core.errors import ModelError, logger, setting_error
from forerun.kernels.interface import BLOCK

_GPU_SHARE = 0.9  # of all its memory
_CPU_SHARE = 0.5  # of the memory that is free once the models are loaded
_CUDA_RESERVE = 768 << 20  # the graphs themselves, compiled kernels, cuBLAS's workspaces and split attention
_WIDTHS_PER_ROW = 32  # a layer's activations and the taps, in hidden sizes


@dataclass(frozen=True)
class Demand:
    """The sizes of the largest step that the scheduler can make."""

    rows: int
    logit_rows: int
    requests: int
    nodes: int
    sampled: bool
    hidden_size: int
    vocab_size: int
    itemsize: int  # of an activation

    @property
    def _padded_rows(self) -> int:
        return self.requests * (self.nodes + 1) if self.nodes else 0

    @property
    def passing_bytes(self) -> int:
        """The most that a step takes only while it runs."""
        # In vocabulary-sized rows of float32: the output layer's result or the rows gathered for logprobs, and what an
        # acceptor is shown. A sampled draft's distributions are also built, checked and compared.
        logits = 2 * self.logit_rows + self._padded_rows * (5 if self.sampled else 1)
        activations = max(self.rows, self._padded_rows) * self.hidden_size * self.itemsize * _WIDTHS_PER_ROW
        return logits * self.vocab_size * 4 + activations

    def working_bytes(self, device: torch.device) -> int:
        # The raw and processed logits last, and so do the drafts' distributions.
        lasting = (2 * self.logit_rows + self._padded_rows * self.sampled) * self.vocab_size * 4
        if device.type != "cuda":
            return lasting + self.passing_bytes
        # Graphs keep passing memory of their own, beside that of the passes that are not captured.
        return lasting + 2 * self.passing_bytes + _CUDA_RESERVE


def size_cache(
    settings: Settings, device: torch.device, holdings: Sequence[Holding], demand: Demand, context: int, slack: int
) -> tuple[int, int]:
    """Return the cache's size in tokens, and the context that fits it: what the tightest device affords."""
    sizes = []
    for holding in sorted(holdings, key=lambda one: one.free / one.per_token):  # so that one warning is enough
        tokens, context = _size_on(settings, device, holding, demand, context, slack)
        sizes.append(tokens)
    return min(sizes), context


def _size_on(
    settings: Settings, device: torch.device, holding: Holding, demand: Demand, context: int, slack: int
) -> tuple[int, int]:
    share = settings.gpu_memory_utilization or (_GPU_SHARE if device.type == "cuda" else None)
    room, used, token_bytes = holding.free, holding.used, holding.per_token
    way_out = "" if share is None else ", or raise gpu_memory_utilization"
    if share is not None:
        allowed = min(int(share * holding.total), used + room)
        working = demand.working_bytes(device)
        room = allowed - used - working
        if room < token_bytes * BLOCK:
            raise ModelError(
                f"the KV cache does not fit: of the {allowed / 1e9:.1f} GB that gpu_memory_utilization={share} leaves, "
                f"the weights take {used / 1e9:.1f} GB and a step {working / 1e9:.1f} GB; "
                "raise it, or lower max_num_seqs, max_num_batched_tokens or num_speculative_tokens"
            )

    def require(tokens: int, what: str, setting: str) -> None:
        hardware.require_memory(tokens * token_bytes, device, what, f"lower {setting}{way_out}", room)

    if given := settings.kv_cache_tokens:
        require(given, f"a KV cache of {given} tokens", "kv_cache_tokens")
        return given, context
    if size := settings.kv_cache_memory_bytes:
        if not (given := size // token_bytes // BLOCK * BLOCK):
            raise setting_error("kv_cache_memory_bytes", f"one page takes {token_bytes * BLOCK} bytes; raise it")
        require(given, f"a KV cache of {given} tokens", "kv_cache_memory_bytes")
        return given, settings.max_model_len or min(context, given)
    affordable = int(room * (_CPU_SHARE if share is None else 1)) // token_bytes // BLOCK * BLOCK
    if settings.max_model_len or affordable < BLOCK:
        require(context, f"the KV cache for a context of {context} tokens", "max_model_len")
        affordable = max(affordable, context)
    elif affordable < context:
        message = "memory limits the context to %d of the model's %d tokens; set max_model_len"
        logger.warning(message, affordable, context)
    tokens = min(affordable, settings.max_num_seqs * pages_for(context + slack) * BLOCK)
    return tokens, min(context, tokens)
