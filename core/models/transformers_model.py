"""Runs any attention-only transformers model on the paged cache, by standing in for its attention function."""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import eager_mask

from forerun.core.attention.buffers import InputBuffers, Inputs, Segment, overlay
from forerun.core.attention.draft_batch import as_nodes, fit
from forerun.core.attention.kv_cache import BlockTable, PagedKV
from forerun.core.attention.tree import NO_DRAFT, Tree
from forerun.core.errors import ForerunError, ModelError, describe, setting_error
from forerun.core.loader.checkpoint import Checkpoint
from forerun.core.models.adoption import adopt, unsupported
from forerun.core.models.causal_lm import CausalLM
from forerun.core.models.positions import short_context
from forerun.kernels.interface import BLOCK, Kernels, KVShape, Scoring

_PAGED, _SURVEY = "forerun", "forerun_survey"
_PROBE_TOKENS = 8

# Not every model hands its keyword arguments down to attention, so the pass's attention is found here instead.
_attention: ContextVar[Callable[..., Tensor]] = ContextVar("forerun_attention")


def _dispatch(module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *args: Any, **options: Any) -> Any:
    mask = args[0] if args else options.get("attention_mask")
    return _attention.get()(query, key, value, mask, options), None


def _labelled_mask(*args: Any, **options: Any) -> Tensor | None:
    """Some models tell their window only to the mask, so the survey reads every layer's window from there."""
    if (mask := eager_mask(*args, **options)) is not None:
        mask.forerun_window = options.get("local_size")
    return mask


AttentionInterface.register(_PAGED, _dispatch)  # it has no mask function, so transformers builds no mask
AttentionInterface.register(_SURVEY, _dispatch)
AttentionMaskInterface.register(_SURVEY, _labelled_mask)


@dataclass
class _Pass:
    """The attention of one forward pass. Layers are told apart by the order of their calls."""

    kernels: Kernels
    inputs: Inputs
    kv: PagedKV
    windows: list[int | None]
    calls: int = 0
    tapped: dict[int, Tensor] = field(default_factory=dict)

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, mask: None, options: dict[str, Any]) -> Tensor:
        kernels = self.kernels
        layer = self.kv.layers[self.calls]
        queries, keys, values = (x[0].transpose(0, 1).to(kernels.dtype).contiguous() for x in (query, key, value))
        scale, sinks = options.get("scaling"), options.get("s_aux")
        scale = queries.shape[-1] ** -0.5 if scale is None else scale
        sinks = None if sinks is None else sinks.to(kernels.dtype).contiguous()
        scoring = Scoring(scale, self.windows[self.calls], options.get("softcap"), sinks)
        self.calls += 1
        out = queries.new_empty(*queries.shape[:2], values.shape[-1])
        kernels.rotate_and_store(queries, keys, values, None, layer, self.inputs.rows)
        kernels.paged_attention(queries, layer, self.inputs.rows, scoring, out)
        return out[None]


class TransformersModel(CausalLM):
    """Runs a model's own transformers code, with our paged attention and matrix products."""

    def __init__(self, checkpoint: Checkpoint, dtype: str, kernels: Kernels, max_context: int) -> None:
        self._model = adopt(checkpoint, dtype, kernels)
        self._kernels = kernels
        self._windows: list[int | None] = []
        try:
            with torch.no_grad():
                self._fix_long_rope(checkpoint, max_context)
                self._probe(checkpoint, min(_PROBE_TOKENS, max_context))
        except ForerunError:
            raise
        except Exception as error:
            raise unsupported(checkpoint, f"a trial pass failed ({describe(error)})") from error

    def _fix_long_rope(self, checkpoint: Checkpoint, max_context: int) -> None:
        """transformers chooses LongRoPE's factors by the longest request in a pass, so make both choices the long."""
        if max_context <= (short := short_context(checkpoint.text_config) or max_context):
            return
        x, fixed = torch.zeros(1, device=self._kernels.device), []
        for module in self._model.modules():
            if getattr(module, "rope_type", None) == "longrope":
                far = module(x, torch.tensor([[1, short]], device=x.device))
                module.original_inv_freq = module.inv_freq.clone()
                fixed.append(torch.equal(module(x, torch.tensor([[1, 1]], device=x.device))[1][:, 0], far[1][:, 0]))
        if not (fixed and all(fixed)):
            problem = f"beyond {short}, the LongRoPE of {checkpoint.name!r} follows the longest request in the batch"
            raise setting_error("max_model_len", f"{problem}; lower it")

    def _use_attention(self, name: str) -> None:
        for module in self._model.modules():
            if hasattr(getattr(module, "config", None), "_attn_implementation"):
                module.config._attn_implementation = name

    def _call(self, attention: Callable[..., Tensor], **arguments: Any) -> Tensor:
        token = _attention.set(attention)
        try:
            return self._model(**arguments, use_cache=False, return_dict=True).logits[0]
        finally:
            _attention.reset(token)

    def _survey(self, checkpoint: Checkpoint, ids: Tensor) -> None:
        """Learn each attention layer's shape and window from one pass."""

        def note(query: Tensor, key: Tensor, value: Tensor, mask: Any, _: Any) -> Tensor:
            if not hasattr(mask, "forerun_window"):
                raise unsupported(checkpoint, "its attention does not use transformers' causal mask")
            self.kv_layers += (KVShape(key.shape[1], key.shape[3], value.shape[3]),)
            self._windows.append(mask.forerun_window)
            return query.new_zeros(1, query.shape[2], query.shape[1], value.shape[3])

        self.kv_layers = ()
        self._use_attention(_SURVEY)
        self._call(note, input_ids=ids[None], logits_to_keep=ids.new_zeros(1))  # a tensor, as in every real pass
        self._use_attention(_PAGED)
        if not self.kv_layers:
            raise unsupported(checkpoint, "its layers do not use transformers' AttentionInterface")

    def _probe(self, checkpoint: Checkpoint, length: int) -> None:
        """Refuse the model unless our way of running it gives its own logits. What it declares is not trusted."""
        device = self._kernels.device
        embedding = self._model.get_input_embeddings()
        tokens = [(7 * index + 3) % len(embedding.weight) for index in range(length)]
        ids = torch.tensor(tokens, device=device)
        self._use_attention("eager")
        expected = self._model(input_ids=ids[None], use_cache=False, return_dict=True).logits[0].float()
        self.vocab_size = min(expected.shape[1], len(embedding.weight))
        self.hidden_size = embedding.weight.shape[1]
        self.num_layers = checkpoint.text_config.num_hidden_layers
        if self.vocab_size < expected.shape[1]:
            raise unsupported(checkpoint, "it can emit tokens that it cannot read")
        self._survey(checkpoint, ids)

        blocks = BlockTable(2, 2, BLOCK, device)
        blocks.reserve(0, BLOCK)
        blocks.reserve(1, BLOCK)
        kv = PagedKV(self.kv_layers, blocks, self._kernels)
        buffers = InputBuffers(32, 2, blocks, self._kernels)
        # Quantised matrices may round their inputs, which magnifies the last bit of an attention's sum.
        precise = self._kernels.dtype == torch.float32 and not (checkpoint.quantised or checkpoint.rounding)
        tolerance = (2e-4 if precise else 0.1) * float(expected.abs().max())

        def agrees(segment: Segment, position: int, draft: Tree = NO_DRAFT) -> bool:
            """Run the segment behind another request, and compare its last row."""
            nodes = fit(as_nodes([NO_DRAFT, draft]), 2, 2)
            inputs = buffers.fill([Segment(1, 0, tokens[::-1]), segment], nodes)
            logits = torch.empty_like(expected[:1])
            self.forward(inputs, kv, torch.tensor([len(inputs.ids) - 1], device=device), logits)
            return bool((logits[0] - expected[position]).abs().max() <= tolerance)

        last = length - 1
        fork = Tree((tokens[0], tokens[last]), (-1, -1))
        prefill = Segment(0, 0, tokens[:last])
        if not (agrees(prefill, last - 1) and agrees(Segment(0, last - 1, tokens[-2:-1], nodes=2), last, fork)):
            reason = "a trial pass in pieces gave other logits: it has state outside attention, or own positions"
            raise unsupported(checkpoint, reason)
        self.takes_embeddings = agrees(Segment(0, 0, [0] * length, embeds=self.embed(ids)), last)

    def _decoder_layers(self) -> nn.ModuleList:
        for module in self._model.get_decoder().modules():
            if isinstance(module, nn.ModuleList) and len(module) == self.num_layers:
                return module
        raise ModelError("cannot find this model's list of layers, so its hidden states cannot be tapped")

    def _tap(self, tap: int, tapped: dict[int, Tensor]) -> Any:
        def keep(states: Any) -> None:
            tapped[tap] = (states[0] if isinstance(states, tuple) else states).flatten(0, -2).clone()

        layers = self._decoder_layers()
        if tap == self.num_layers:
            return layers[-1].register_forward_hook(lambda _, __, output: keep(output))
        return layers[tap].register_forward_pre_hook(
            lambda _, args, keywords: keep(args or keywords["hidden_states"]), with_kwargs=True
        )

    def forward(
        self, inputs: Inputs, kv: PagedKV, logit_rows: Tensor | None, logits: Tensor, taps: tuple[int, ...] = ()
    ) -> dict[int, Tensor]:
        attention = _Pass(self._kernels, inputs, kv, self._windows)
        hooks = [self._tap(tap, attention.tapped) for tap in taps]
        if inputs.embedded:
            # The rows are replaced in the table's output, so that the rest of the model treats all rows alike.
            table = self._model.get_input_embeddings()
            hooks.append(table.register_forward_hook(lambda _, __, output: overlay(output[0], inputs.embedded)))
        try:
            ids, positions = inputs.ids[None], inputs.rows.positions[None].clone()
            rows = torch.arange(ids.shape[1], device=ids.device) if logit_rows is None else logit_rows
            found = self._call(attention, input_ids=ids, position_ids=positions, logits_to_keep=rows)
        finally:
            for hook in hooks:
                hook.remove()
        if len(found) != len(logits):
            raise ValueError("it ignores logits_to_keep")
        logits.copy_(found)
        return attention.tapped

    def embed(self, ids: Tensor, raw: bool = False) -> Tensor:
        table = self._model.get_input_embeddings()
        return table.weight[ids] if raw else table(ids)

    def final_norm(self, hidden: Tensor) -> Tensor:
        for name in ("norm", "ln_f", "final_layer_norm", "final_layernorm"):
            if (norm := getattr(self._model.get_decoder(), name, None)) is not None:
                return norm(hidden)
        raise ModelError("cannot find this model's final norm; tap a layer before its last")

    def head(self, hidden: Tensor) -> Tensor:
        return self._model.get_output_embeddings()(hidden)
