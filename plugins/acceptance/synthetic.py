"""The `synthetic` acceptor."""

from itertools import pairwise
from typing import Annotated, Any, Self

import torch
from pydantic import BaseModel, Field, model_validator

import forerun


class Synthetic(forerun.Acceptor):
    """Accepts at set rates whatever the target prefers, for capacity planning. The text is not the model's."""

    class Options(BaseModel):
        """The options of the `synthetic` acceptor, of which exactly one must be set."""

        synthetic_acceptance_rates: list[Annotated[float, Field(ge=0, le=1)]] | None = Field(
            default=None, description="For each i, the chance that the first i drafted tokens are all accepted."
        )
        synthetic_acceptance_length: float | None = Field(
            default=None, ge=1, description="Or the mean tokens per pass, the target's own included."
        )

        @model_validator(mode="after")
        def _one_form(self) -> Self:
            rates = self.synthetic_acceptance_rates
            if (rates is None) == (self.synthetic_acceptance_length is None):
                raise ValueError("set exactly one of synthetic_acceptance_rates and synthetic_acceptance_length")
            if any(later > earlier for earlier, later in pairwise(rates or ())):
                raise ValueError("synthetic_acceptance_rates must not increase: each is the chance of a longer prefix")
            return self

    capturable = True

    @classmethod
    def options_to_check(cls, setup: forerun.CheckSetup) -> list[dict[str, Any]]:
        return [{"synthetic_acceptance_length": 2.5}]

    def __init__(self, setup: forerun.Setup) -> None:
        super().__init__(setup)
        if (count := setup.num_speculative_tokens) is None:
            raise forerun.ConfigError("synthetic acceptance needs a fixed draft length; set num_speculative_tokens")
        if (rates := self.options.synthetic_acceptance_rates) is None:
            if (mean := self.options.synthetic_acceptance_length) > count + 1:
                raise forerun.ConfigError(
                    f"synthetic_acceptance_length is {mean}, but {count} drafted tokens allow at most {count + 1}; "
                    "lower it, or raise num_speculative_tokens"
                )
            rates = [min(1, max(0, mean - 1 - position)) for position in range(count)]
        elif len(rates) != count:
            raise forerun.ConfigError(
                f"synthetic_acceptance_rates has {len(rates)} values; "
                f"give one for each of the {count} num_speculative_tokens"
            )
        self._rates = torch.tensor(rates, dtype=torch.float32, device=setup.device)

    def accept(self, verification: forerun.Verification) -> forerun.Verdict:
        lengths = verification.draw_lengths(self._rates)
        return forerun.Verdict(lengths, verification.picks.gather(1, lengths[:, None])[:, 0])
