"""The setting `quantization`: it rounds a model as that is loaded, or names the format that a model is stored in."""

from typing import cast, get_args

from torch import Tensor

from forerun.core.errors import setting_error
from forerun.kernels.quantised import Scheme, Weight, round_to

BITS_PER_WEIGHT: dict[Scheme, float] = {"q8_0": 8.5, "q4_0": 4.5}  # scales included


def rounding_for(setting: str | None, model: str, stored_as: str | None, quantised: bool) -> Scheme | None:
    """Check the setting against the format that a model is `stored_as`, and return the scheme to round it to."""
    if setting is None or setting == stored_as:
        return None
    if quantised:
        problem = f"{model!r} is already quantised, as {stored_as}, so it cannot run as {setting}; drop the setting"
        raise setting_error("quantization", problem)
    if setting not in get_args(Scheme):
        problem = f"{model!r} is not stored as {setting}; choose a checkpoint that is, or round it with q8_0 or q4_0"
        raise setting_error("quantization", problem)
    return cast(Scheme, setting)


def rounded(scheme: Scheme, weight: Tensor, vocabulary: bool) -> Weight:
    """Round a matrix. One with a row for each token of the `vocabulary` keeps 8 bits, as it suffers most from fewer."""
    return round_to("q8_0" if vocabulary else scheme, weight)
