"""The `collect` observer."""

import logging
from pathlib import Path
from typing import Any, Self

import torch
from pydantic import BaseModel, ByteSize, Field, NonNegativeInt, model_validator
from torch import Tensor

import forerun

logger = logging.getLogger("forerun")


class Collect(forerun.Observer):
    """Stores each finished request's tokens and hidden states on disk, to train a head on."""

    class Options(BaseModel):
        """The options of the `collect` observer."""

        out: Any = Field(description="The store's folder; or a FeatureWriter, which is left open.")
        method: str | None = Field(default=None, description="Store the layers that this method trains on.")
        layer_ids: list[NonNegativeInt] | None = Field(default=None, description="Store these layers instead.")
        max_size: ByteSize = Field(default=ByteSize(20 * 10**9), gt=0, description="The store's limit, such as 5GB.")
        feature_dtype: forerun.FeatureDtype = Field(default="bfloat16", description="The stored states' precision.")

        @model_validator(mode="after")
        def _one_way(self) -> Self:
            if isinstance(self.out, forerun.FeatureWriter):
                for name in self.model_fields_set - {"out"}:
                    raise ValueError(f"a FeatureWriter has its own settings; drop {name!r}")
            elif not (self.out and isinstance(self.out, str | Path)):
                raise ValueError(f"'out' must be a folder, not {self.out!r:.60}")
            elif (self.method is None) == (self.layer_ids is None):
                raise ValueError("set either 'method' or 'layer_ids', to say which layers to store")
            return self

    def __init__(self, setup: forerun.Setup) -> None:
        super().__init__(setup)
        options, target = self.options, setup.target
        self._target, self._device = target, setup.device
        self._owns_writer = not isinstance(options.out, forerun.FeatureWriter)
        if self._owns_writer:
            layers = setup.taps_for(options.method) if options.method else options.layer_ids
            if max(layers, default=0) > target.num_layers:
                raise forerun.ConfigError(f"layer_ids must be at most {target.num_layers} for {target.name!r}")
            self._writer = forerun.FeatureWriter(
                options.out, setup.identify(), layers, dtype=options.feature_dtype, max_size=options.max_size
            )
        elif difference := setup.identify().difference(options.out.identity):
            raise forerun.ConfigError(f"the FeatureWriter was made for {difference}; make one for {target.name!r}")
        else:
            self._writer = options.out
        self.taps = (*self._writer.layer_ids, target.num_layers)
        self._states: dict[tuple[str, int], list[Tensor]] = {}

    def observe(self, observation: forerun.Observation) -> None:
        if self._writer.full:
            return
        # The whole step's states come from the device in one copy.
        states = torch.cat([span.hidden for span in observation.spans if span.hidden is not None]).cpu()
        sizes = [len(span.tokens) for span in observation.spans]
        for span, rows in zip(observation.spans, states.split(sizes), strict=True):
            self._states.setdefault((span.request_id, span.choice), []).append(rows.clone())

    def finish(self, result: forerun.RequestOutput) -> None:
        prompt = result.prompt_token_ids
        width = self._target.hidden_size
        for output in result.outputs:
            rows = self._states.pop((result.request_id, output.index), None)
            # Embeddings have no ids to store, and a lossy acceptor's text is not the model's own.
            whole = result.speculation.lossless and output.finish_reason in ("stop", "length")
            if not (prompt and rows and whole) or self._writer.full:
                continue
            states = torch.cat(rows)
            features = self._target.final_norm(states[len(prompt) - 1 :, -width:].to(self._device))
            taken = self._writer.add([*prompt, *output.token_ids], len(prompt), states[:, :-width], features)
            if not taken and self._owns_writer:
                logger.warning("%s has reached its max_size, so no more features are stored", self._writer.folder)

    def close(self) -> None:
        if self._owns_writer:
            self._writer.close()


@forerun.hookimpl
def register_observers(register: forerun.Register) -> None:
    register("collect", Collect)
