"""The EAGLE3 head (Li et al., arXiv 2503.01840). A row pairs a state with the token after it, and predicts the next."""

import torch
from torch import Tensor

import forerun
from forerun.plugins.eagle.layouts import Layout


class Network:
    """An EAGLE3 head's weights and forward pass."""

    def __init__(self, head: forerun.HeadLoader, layout: Layout) -> None:
        config = head.decoder
        taps = len(layout.taps)
        width, tapped = config.hidden_size, config.target_hidden_size
        head_norms = config.model_type == "qwen3"
        if "transformer_layer_config" not in head.config:  # a flat config may name the target's type, not the layer's
            head_norms = any(name.endswith(("q_norm.weight", "k_norm.weight")) for name in head.tensor_names)
        prefix = layout.prefix
        first = prefix + ("midlayer" if any("midlayer." in name for name in head.tensor_names) else "layers.0")
        self._layout = layout
        self._joint_norm = head.norm(f"{prefix}input_norm", taps * tapped) if layout.norm_before_fc else None
        self._tap_norms = [head.norm(f"{prefix}fc_norm.{tap}", tapped) for tap in range(taps * layout.fc_norm)]
        self._fc = head.linear(f"{prefix}fc", taps * tapped, width)
        self._hidden_norm, self._norm = head.norm(f"{first}.hidden_norm", width), head.norm(f"{prefix}norm", width)
        self._first = head.layer(first, inputs=2 * width, head_norms=head_norms, window=config.window(0))
        self._others = [
            head.layer(f"{prefix}layers.{index}", head_norms=head_norms, window=config.window(index))
            for index in range(1, config.num_hidden_layers)
        ]
        self.embed, self.output = head.embedding(f"{prefix}embed_tokens"), head.output()
        head.finish()

    def fuse(self, features: Tensor) -> Tensor:
        """Project the target's tapped states, which lie side by side, to one state of the head's own."""
        if self._joint_norm:
            features = self._joint_norm(features)
        if self._tap_norms:
            parts = features.chunk(len(self._tap_norms), 1)
            features = torch.cat([norm(part) for norm, part in zip(self._tap_norms, parts, strict=True)], 1)
        return self._fc(features)

    def run(self, embeddings: Tensor, states: Tensor, places: forerun.Places, rows: Tensor | None = None) -> Tensor:
        """Write every row's KV, and return the output of `rows`, or of all. Only those get the last layer's MLP."""
        normed = self._hidden_norm(states)
        residual = normed if self._layout.norm_before_residual else states
        layer, x = self._first, torch.cat([self._first.input_norm(embeddings), normed], 1)
        for following in self._others:
            residual = layer.feed_forward(residual, layer.attend(x, places))
            layer, x = following, following.input_norm(residual)
        if rows is None:
            return layer.feed_forward(residual, layer.attend(x, places))
        if len(rows):
            return layer.feed_forward(residual[rows], layer.attend(x, places)[rows])
        layer.store(x, places)
        return residual[:0]

    def predict(self, output: Tensor) -> tuple[Tensor, Tensor]:
        """Return the logits, and the state to pair with the token that is chosen."""
        normed = self._norm(output)
        logits = self.output.logits(normed)
        scale = self._layout.logit_scale
        return logits if scale == 1 else logits * scale, normed if self._layout.norm_output else output
