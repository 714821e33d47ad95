"""Loads or copies a transformers model for `TransformersModel`, and puts its linear layers on our kernels."""

import copy
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoModelForCausalLM
from transformers.pytorch_utils import Conv1D

from forerun.core.device.hardware import require_memory
from forerun.core.errors import ModelError
from forerun.core.loader.checkpoint import Checkpoint, weight_dtype
from forerun.core.loader.files import failing_as, with_progress
from forerun.core.loader.weights import warn_of_unused
from forerun.core.models.causal_lm import is_customised, look_up, multiply
from forerun.kernels.interface import Kernels

_ATTENTION_LAYERS = {"full_attention", "sliding_attention", "attention"}


def unsupported(checkpoint: Checkpoint, reason: str) -> ModelError:
    return ModelError(
        f"model {checkpoint.name!r} has the unsupported architecture {checkpoint.config.model_type!r}: {reason}; "
        "choose a decoder of a supported kind, such as Llama, Qwen or Gemma"
    )


class _PackedLinear(nn.Module):
    """Replaces an `nn.Linear` or a `Conv1D` with the same product on our kernels."""

    def __init__(self, weight: Tensor, bias: Tensor | None, transposed: bool, kernels: Kernels) -> None:
        super().__init__()
        self.result_dtype = kernels.dtype
        self._kernels, self._transposed = kernels, transposed
        self._matrix = kernels.pack(weight.T if transposed else weight, bias)
        self.in_features, self.out_features = self._matrix.inputs, self._matrix.outputs
        self.bias = None if bias is None else bias.to(kernels.device, kernels.dtype)

    def forward(self, x: Tensor) -> Tensor:
        return multiply(self._kernels, x, self._matrix, self.result_dtype)

    @cached_property
    def weight(self) -> Tensor:
        """The unpacked weight, for the few models that read it themselves."""
        rows = look_up(self._kernels, self._matrix, torch.arange(self.out_features, device=self._kernels.device))
        return rows.T if self._transposed else rows


def _refuse_by_config(checkpoint: Checkpoint) -> None:
    config = checkpoint.text_config
    if checkpoint.config.is_encoder_decoder:
        raise unsupported(checkpoint, "it has an encoder")
    if checkpoint.module is None and type(checkpoint.config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        raise unsupported(checkpoint, "it is not a causal language model")
    given = checkpoint.module
    if getattr(MODEL_FOR_CAUSAL_LM_MAPPING[type(checkpoint.config)] if given is None else given, "_is_stateful", False):
        raise unsupported(checkpoint, "it keeps a recurrent state, which cannot be rolled back after a rejected draft")
    kinds = set(getattr(config, "layer_types", None) or getattr(config, "layers_block_type", None) or ())
    if others := kinds - _ATTENTION_LAYERS:
        raise unsupported(checkpoint, f"its {min(others)!r} layers are neither full nor sliding-window attention")


@contextmanager
def _quietly() -> Iterator[None]:
    """Hold back transformers' table of unmatched tensors, which advises on its own options."""

    def errors_only(record: logging.LogRecord) -> bool:
        return record.levelno >= logging.ERROR

    (source := logging.getLogger("transformers.modeling_utils")).addFilter(errors_only)
    try:
        yield
    finally:
        source.removeFilter(errors_only)


def _pretrained(checkpoint: Checkpoint, empty: Any, dtype: torch.dtype) -> Any:
    """Load a checkpoint on disk as a transformers model, from the same tensors that our own models would read."""
    state = {name: read() for name, read in checkpoint.tensors(at_once=True).items()}
    options = {
        "dtype": dtype,
        "attn_implementation": "eager",
        "output_loading_info": True,
        "ignore_mismatched_sizes": True,
    }
    with failing_as(f"cannot load model {checkpoint.name!r}"), _quietly():
        model, report = type(empty).from_pretrained(None, config=empty.config, state_dict=state, **options)
    subject = f"model {checkpoint.name!r}"
    for name, stored, needed in sorted(report["mismatched_keys"]):
        raise ModelError(f"{subject} stores {name!r} as {list(stored)}, but needs {list(needed)}; correct its config")
    if missing := max(report["missing_keys"], default=None):
        raise ModelError(f"{subject} lacks the tensor {missing!r}; it must be a whole language model")
    warn_of_unused(checkpoint.name, report["unexpected_keys"])
    return model


def _load(checkpoint: Checkpoint, kernels: Kernels) -> Any:
    # In the activations' dtype, not the weights': a model rounds constants such as its embedding scale to that dtype.
    with failing_as(f"cannot load model {checkpoint.name!r}"), torch.device("meta"):
        empty = AutoModelForCausalLM.from_config(copy.deepcopy(checkpoint.config), attn_implementation="eager")
    what = f"model {checkpoint.name!r}, which is loaded in {kernels.dtype},"
    require_memory(empty.num_parameters() * kernels.dtype.itemsize, kernels.device, what, "choose a smaller model")
    if not checkpoint.dummy:
        return _pretrained(checkpoint, empty, kernels.dtype)
    with failing_as(f"cannot load model {checkpoint.name!r}"), kernels.device:
        return AutoModelForCausalLM.from_config(empty.config, dtype=kernels.dtype)


def adopt(checkpoint: Checkpoint, dtype: str, kernels: Kernels) -> Any:
    """Return a transformers model that runs on `kernels`. One that was passed in memory is left as it was."""
    _refuse_by_config(checkpoint)
    if checkpoint.quantised or checkpoint.rounding:
        raise unsupported(checkpoint, "it cannot run with quantised weights")
    if (given := checkpoint.module) is None:
        model = _load(checkpoint, kernels)
    else:
        with failing_as(f"cannot copy the structure of model {checkpoint.name!r}"):
            model = copy.deepcopy(given, {id(tensor): tensor for tensor in given.parameters()})

    def stored(tensor: Tensor) -> Tensor:
        narrow = tensor.detach().to(weight_dtype(dtype, checkpoint.stored_dtype))
        # A config may state a narrower dtype than some weights have.
        return narrow if dtype != "auto" or torch.equal(narrow.to(tensor.dtype), tensor) else tensor.detach().float()

    for path in with_progress(dict(model.named_modules()), f"Preparing {checkpoint.name}"):
        module = model.get_submodule(path)
        # A model's parts read one another's outputs by name.
        if hasattr(getattr(module, "config", None), "return_dict"):
            module.config.return_dict = True
        if type(module) in (nn.Linear, Conv1D) and not is_customised(module):
            bias = None if module.bias is None else stored(module.bias)
            model.set_submodule(path, _PackedLinear(stored(module.weight), bias, type(module) is Conv1D, kernels))
            continue
        for name, parameter in list(module.named_parameters(recurse=False)):
            value = stored(parameter).to(kernels.dtype) if parameter.is_floating_point() else parameter
            setattr(module, name, nn.Parameter(value.to(kernels.device), requires_grad=False))
        for name, buffer in list(module.named_buffers(recurse=False)):
            widen = buffer.is_floating_point() and kernels.dtype == torch.float32
            setattr(module, name, buffer.to(kernels.device, torch.float32 if widen else buffer.dtype))
    if isinstance(output_layer := model.get_output_embeddings(), _PackedLinear):
        output_layer.result_dtype = torch.float32
    return model.eval()
