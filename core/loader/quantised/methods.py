"""Finds the format that a model's config names."""

from collections.abc import Iterable, Mapping
from typing import Any

from pydantic import ValidationError

from forerun.core.config.settings import quantization_named
from forerun.core.errors import ModelError
from forerun.core.loader.quantised.compressed import CompressedTensors
from forerun.core.loader.quantised.floats import FP8, MXFP4
from forerun.core.loader.quantised.format import Format
from forerun.core.loader.quantised.gptq import AWQ, GPTQ

CONFIG_KEYS = ("quantization_config", "compression_config")  # early releases of compressed-tensors wrote the second
_FORMATS: dict[str, type[Format]] = {
    "awq": AWQ,
    "compressed-tensors": CompressedTensors,
    "fp8": FP8,
    "gptq": GPTQ,
    "mxfp4": MXFP4,
}
_WAY_OUT = f"{', '.join(_FORMATS)}, GGUF or 16 bits"


def refuse_packed(model: str, names: Iterable[str]) -> None:
    """For a model whose config names no format. Early GPTQ and AWQ checkpoints keep that in a file of its own."""
    if packed := next((name for name in names if name.endswith((".qweight", ".weight_packed"))), None):
        raise ModelError(
            f"{model!r} is quantised, as it stores {packed!r}, but its config.json has no quantization_config; "
            "copy its quantize_config.json or quant_config.json under that key, with a quant_method of gptq or awq"
        )


def stored_format(model: str, config: Any, in_memory: bool) -> tuple[str | None, Format | None]:
    """Return the name and the format of a model whose transformers config says that it is quantised."""
    tables = (getattr(part, key, None) for part in (config, config.get_text_config()) for key in CONFIG_KEYS)
    if (table := next(filter(None, tables), None)) is None:
        return None, None
    if in_memory:
        raise ModelError(f"{model!r} is a quantised model in memory, which cannot be read; give its folder or Hub name")
    table = table.to_dict() if hasattr(table, "to_dict") else table
    if isinstance(table, Mapping) and not table.get("quant_method"):
        raise ModelError(
            f"{model!r} has the quantization_config {table!r:.100}, which names no quant_method, as in MLX's "
            f"format, and is not supported; choose a checkpoint in {_WAY_OUT}"
        )
    method = quantization_named(str(table.get("quant_method") if isinstance(table, Mapping) else table))
    if method not in _FORMATS:
        raise ModelError(
            f"{model!r} is quantised with the quant_method {method!r:.60}, which is not supported; "
            f"choose a checkpoint in {_WAY_OUT}"
        )
    try:
        return method, _FORMATS[method].model_validate(table)
    except ValidationError as error:
        fault = error.errors()[0]
        key, found = ".".join(map(str, fault["loc"])), "missing" if fault["type"] == "missing" else repr(fault["input"])
        raise ModelError(
            f"{model!r} is quantised with a kind of {method} that is not supported: in its quantization_config, "
            f"{key} is {found:.100} ({fault['msg'].removeprefix('Value error, ')}); choose another checkpoint"
        ) from None
