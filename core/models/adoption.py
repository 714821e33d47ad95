"""Loads or copies a transformers model for `TransformersModel`, and puts its linear layers on our kernels."""

import copy
import itertools
import logging
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoModelForCausalLM
from transformers.pytorch_utils import Conv1D

from forerun.core.device.hardware import require_memory
from forerun.core.errors import ModelError, logger
from forerun.core.loader.checkpoint import Checkpoint, weight_dtype
from forerun.core.loader.files import failing_as, with_progress
from forerun.core.loader.quantised.methods import CONFIG_KEYS
from forerun.core.loader.quantised.rounding import rounded
from forerun.core.loader.quantised.stand_ins import StandIns
from forerun.core.loader.weights import bytes_per_weight, warn_of_unused
from forerun.core.loader.wrappers import is_tied, language_config, text_tensors
from forerun.core.models.causal_lm import is_customised
from forerun.core.models.packed_modules import STACKS, PackedExperts, PackedLinear, are_plain_experts
from forerun.kernels.interface import Kernels, Matrix
from forerun.kernels.quantised import Quantised, Scheme, Weight

_ATTENTION_LAYERS = {"full_attention", "sliding_attention", "attention"}
_ROUTERS = ("gate", "router")  # they are small, and a rounded one would choose other experts


def unsupported(checkpoint: Checkpoint, reason: str) -> ModelError:
    return ModelError(
        f"model {checkpoint.name!r} has the unsupported architecture {checkpoint.config.model_type!r}: {reason}; "
        "choose a decoder of a supported kind, such as Llama, Qwen or Gemma"
    )


def _causal_config(checkpoint: Checkpoint) -> Any:
    """The config to build from: a wrapper's language model alone, where that is known to give the same text."""
    config = language_config(checkpoint.config)
    return config if type(config) in MODEL_FOR_CAUSAL_LM_MAPPING else checkpoint.config


def _refuse_by_config(checkpoint: Checkpoint) -> None:
    config = checkpoint.text_config
    if checkpoint.config.is_encoder_decoder:
        raise unsupported(checkpoint, "it has an encoder")
    if checkpoint.module is None and type(_causal_config(checkpoint)) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        raise unsupported(checkpoint, "it is not a causal language model")
    given = checkpoint.module
    model = MODEL_FOR_CAUSAL_LM_MAPPING[type(_causal_config(checkpoint))] if given is None else given
    kinds = set(getattr(config, "layer_types", None) or getattr(config, "layers_block_type", None) or ())
    if getattr(model, "_is_stateful", False) or kinds & {"linear_attention", "conv"}:
        native = "only in a native model that also has attention layers, and no hooks or custom parts"
        raise unsupported(checkpoint, f"it keeps a recurrent state, which a rejected draft leaves exact {native}")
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


def _from_state(checkpoint: Checkpoint, empty: Any, state: dict[str, Tensor], dtype: torch.dtype) -> tuple[Any, Any]:
    """Load a transformers model from the same tensors that our own models would read. Return it with the spares."""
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
    return model, report["unexpected_keys"]


def _pretrained(checkpoint: Checkpoint, empty: Any, dtype: torch.dtype) -> tuple[Any, StandIns | None]:
    # One lasting map of a quantised file would count as a second copy of the model in memory.
    stored = checkpoint.tensors(at_once=not checkpoint.quantised)
    if empty.config.model_type != checkpoint.config.model_type:
        stored = {name: read for name, read in text_tensors(stored).items() if not name.startswith("mtp.")}
    stand_ins = StandIns(f"model {checkpoint.name!r}", stored, dtype)
    if checkpoint.quantised and any(isinstance(module, Conv1D) for module in empty.modules()):
        raise unsupported(checkpoint, "its Conv1D layers cannot be read from a quantised checkpoint")
    experts = filter(are_plain_experts, empty.modules() if checkpoint.quantised else ())
    transposed = next((module.is_transposed for module in experts), None)
    model, spare = _from_state(checkpoint, empty, stand_ins.state(transposed), dtype)
    widened: set[str] = set()
    while lost := stand_ins.lost(list(model.parameters())):
        del model
        widened |= lost
        model, spare = _from_state(checkpoint, empty, stand_ins.state(transposed, widened), dtype)
    warn_of_unused(checkpoint.name, spare, stored)
    _warn_of_floats(checkpoint, widened - set(spare))
    return model, stand_ins if checkpoint.quantised else None


def _warn_of_floats(checkpoint: Checkpoint, names: Collection[str]) -> None:
    if names:
        message = "model %r keeps %r (%d such in all) as floats, since it is not a plain linear layer's weight"
        logger.warning(message, checkpoint.name, min(names), len(names))


def _load(checkpoint: Checkpoint, kernels: Kernels) -> tuple[Any, StandIns | None]:
    config = copy.deepcopy(_causal_config(checkpoint))
    if is_tied(checkpoint.config):
        config.tie_word_embeddings = True
    for part, key in itertools.product((config, config.get_text_config()), CONFIG_KEYS):
        vars(part).pop(key, None)  # or transformers would bring in quantised layers of its own
    # In the activations' dtype, not the weights': a model rounds constants such as its embedding scale to that dtype.
    with failing_as(f"cannot load model {checkpoint.name!r}"), torch.device("meta"):
        empty = AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    what, count = f"model {checkpoint.name!r}", empty.num_parameters()
    if checkpoint.quantised or (checkpoint.rounding and kernels.device.type != "cpu" and not checkpoint.dummy):
        size = int(count * bytes_per_weight(checkpoint, "float32", count))
    else:
        size, what = count * kernels.dtype.itemsize, f"{what}, which is loaded in {kernels.dtype},"
    require_memory(size, kernels.device, what, "choose a smaller model")
    if not checkpoint.dummy:
        return _pretrained(checkpoint, empty, kernels.dtype)
    with failing_as(f"cannot load model {checkpoint.name!r}"), kernels.device:
        return AutoModelForCausalLM.from_config(empty.config, dtype=kernels.dtype), None


@dataclass(frozen=True)
class _Packer:
    """Moves a transformers model's weights to the kernels, a module at a time."""

    checkpoint: Checkpoint
    dtype: str
    kernels: Kernels
    stand_ins: StandIns | None

    def _stands_in(self, parameter: Tensor) -> bool:
        return self.stand_ins is not None and parameter in self.stand_ins

    def _stored(self, tensor: Tensor) -> Tensor:
        narrow = tensor.detach().to(weight_dtype(self.dtype, self.checkpoint.stored_dtype))
        # A config may state a narrower dtype than some weights have.
        exact = self.dtype != "auto" or torch.equal(narrow.to(tensor.dtype), tensor)
        return narrow if exact else tensor.detach().float()

    def _matrices(
        self, parameter: Tensor, transposed: bool, rounding: Scheme | None, vocabulary: bool = False
    ) -> Iterator[list[Weight]]:
        """Yield the parts of a parameter's matrix, or those of each of its experts, as [outputs, inputs]."""
        found: Iterable[list[Weight]]
        if self.stand_ins and self._stands_in(parameter):
            found = self.stand_ins.read(parameter)
        else:
            stack = parameter.detach() if parameter.dim() == 3 else parameter.detach()[None]
            matrices = stack.mT if transposed else stack
            found = ([rounded(rounding, one, vocabulary) if rounding else one] for one in matrices)
        for parts in found:
            yield [self._stored(part) if isinstance(part, Tensor) else part for part in parts]

    def linear(self, module: Any, name: str, vocabulary: bool) -> PackedLinear:
        transposed, rounding = type(module) is Conv1D, None if name in _ROUTERS else self.checkpoint.rounding
        [[weight]] = self._matrices(module.weight, transposed, rounding, vocabulary)
        return PackedLinear(
            weight, None if module.bias is None else self._stored(module.bias), transposed, self.kernels
        )

    def experts(self, module: Any) -> PackedExperts:
        def packed(name: str) -> list[Matrix]:
            stack = self._matrices(getattr(module, name), module.is_transposed, self.checkpoint.rounding)
            biases = self._stored(getattr(module, f"{name}_bias")) if module.has_bias else itertools.repeat(None)
            return list(map(self.kernels.pack_fused, stack, biases))

        gate_up, down = map(packed, STACKS)
        return PackedExperts(module, gate_up, down, self.kernels)

    def move(self, module: Any) -> list[str]:
        """Put a module that keeps its own code on the device. Name any matrices that should have been quantised."""
        kernels, floats = self.kernels, []
        for name, parameter in list(module.named_parameters(recurse=False)):
            large = parameter.dim() > 1 and (isinstance(module, nn.Linear) or name in STACKS)
            floats += [name] * (self._stands_in(parameter) or bool(self.checkpoint.rounding and large))
            if self._stands_in(parameter):
                [[weight]] = self._matrices(parameter, False, None)
                value = (weight.widen() if isinstance(weight, Quantised) else weight).to(kernels.dtype)
            else:
                value = self._stored(parameter).to(kernels.dtype) if parameter.is_floating_point() else parameter
            setattr(module, name, nn.Parameter(value.to(kernels.device), requires_grad=False))
        for name, buffer in list(module.named_buffers(recurse=False)):
            widen = buffer.is_floating_point() and kernels.dtype == torch.float32
            setattr(module, name, buffer.to(kernels.device, torch.float32 if widen else buffer.dtype))
        return [] if isinstance(module, nn.Embedding) else floats


def adopt(checkpoint: Checkpoint, dtype: str, kernels: Kernels) -> Any:
    """Return a transformers model that runs on `kernels`. One that was passed in memory is left as it was."""
    _refuse_by_config(checkpoint)
    if (given := checkpoint.module) is None:
        model, stand_ins = _load(checkpoint, kernels)
    else:
        with failing_as(f"cannot copy the structure of model {checkpoint.name!r}"):
            model, stand_ins = copy.deepcopy(given, {id(tensor): tensor for tensor in given.parameters()}), None
    packer, floats = _Packer(checkpoint, dtype, kernels, stand_ins), []
    for path in with_progress(dict(model.named_modules()), f"Preparing {checkpoint.name}"):
        module = model.get_submodule(path)
        # A model's parts read one another's outputs by name.
        if hasattr(getattr(module, "config", None), "return_dict"):
            module.config.return_dict = True
        if type(module) in (nn.Linear, Conv1D) and not is_customised(module):
            is_output = module is model.get_output_embeddings()
            model.set_submodule(path, packer.linear(module, path.rpartition(".")[2], is_output))
        elif (checkpoint.quantised or checkpoint.rounding) and are_plain_experts(module):
            model.set_submodule(path, packer.experts(module))
        else:
            floats += [f"{path}.{name}" for name in packer.move(module)]
    _warn_of_floats(checkpoint, floats)
    if isinstance(output_layer := model.get_output_embeddings(), PackedLinear):
        output_layer.result_dtype = torch.float32
    return model.eval()
