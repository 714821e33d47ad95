"""What trainable heads in the speculators layout have in common."""

import math
from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from forerun.core.api.trainer import Attempt, TrainingBatch, TrainingSetup
from forerun.core.errors import ConfigError, logger
from forerun.core.models.head_config import HeadConfig
from forerun.core.models.positions import context_limit
from forerun.training.train.layer import TrainableLayer, linear
from forerun.training.train.loss import cross_entropy

_USUAL_VOCABULARY = 32_000
_OUTGROWN = 0.03  # a resumed run warns if a new draft vocabulary would cover this much more of the tokens


class _Fusion(nn.Module):
    """A linear layer that is trained on inputs of one scale, and saved for the inputs as they are.

    A model's states differ greatly in size between layers and channels, which no single learning rate suits.
    """

    scale: Tensor

    def __init__(self, sample: Tensor, outputs: int) -> None:
        super().__init__()
        self.weight = linear(sample.shape[1], outputs).weight
        size = sample.cpu().square().mean(0).sqrt().clamp(min=1e-4)
        self.register_buffer("scale", size.log2().round().neg().exp2(), persistent=False)  # so saving rounds nothing

    def forward(self, x: Tensor) -> Tensor:
        return functional.linear(x, self.weight * self.scale).float()  # the residual stream stays wide under autocast

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        destination[f"{prefix}weight"] = self.weight.detach() * self.scale

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        name = f"{prefix}weight"
        scaled = {name: state_dict[name].to(self.scale) / self.scale} if name in state_dict else {}
        super()._load_from_state_dict(scaled, prefix, *rest)


def _decoder(setup: TrainingSetup, model_type: str, layers: int) -> dict[str, Any]:
    vocab_size, width = setup.embedding.shape
    depth = setup.num_speculative_tokens
    heads = math.gcd(width, getattr(setup.target_config, "num_attention_heads", 1))
    # With a window no longer than the training text, a longer request shows the head no distance that is new.
    window = setup.options.sliding_window or max(math.ceil(setup.typical_length / 32) * 32, depth + 1)
    if window <= depth:
        raise ConfigError(f"sliding_window must exceed num_speculative_tokens, {depth}; raise it")
    return {
        "model_type": model_type,
        "vocab_size": vocab_size,
        "hidden_size": width,
        "intermediate_size": setup.options.intermediate_size or math.ceil(width / 6) * 16,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": heads,  # all that the head knows of the newest token comes through the values
        "head_dim": -(-width // heads // 2) * 2,
        "hidden_act": "silu",
        "attention_bias": True,
        "rms_norm_eps": 1e-6,
        "max_position_embeddings": context_limit(setup.target_config)[0],
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
        "use_sliding_window": True,
        "sliding_window": window,
        "layer_types": ["sliding_attention"] * layers,
        "bos_token_id": None,
        "eos_token_id": None,
    }


def _commonest(setup: TrainingSetup) -> Tensor:
    """The draft vocabulary's ids, ascending. By default the output layer then costs about what a decoder layer does."""
    vocab_size, width = setup.output.shape
    size = setup.options.draft_vocab_size or min(1 << (16 * width).bit_length() - 1, _USUAL_VOCABULARY, vocab_size)
    if size > vocab_size:
        raise ConfigError(f"draft_vocab_size exceeds the model's vocabulary of {vocab_size}; lower it")
    # The sort is stable, as among tokens that were seen equally often, the lower id is usually the commoner.
    return setup.token_counts.sort(descending=True, stable=True).indices[:size].sort().values.cpu()


class TrainableHead(nn.Module):
    """A draft head, shaped by `TrainerOptions`: `fc`, `layers`, `norm`, and a frozen output layer of common tokens."""

    d2t: Tensor
    t2d: Tensor

    def __init__(self, setup: TrainingSetup, model_type: str, layer_inputs: Sequence[int]) -> None:
        """`model_type` is "llama", or "qwen3" to norm queries and keys. `layer_inputs` are the layers' input widths."""
        super().__init__()
        self._setup = setup
        self._decoder = _decoder(setup, model_type, len(layer_inputs))
        config = HeadConfig.model_validate(self._decoder)
        ids = _commonest(setup)
        self.window: int = self._decoder["sliding_window"]
        self.fc = _Fusion(setup.sample.hidden[setup.sample.supervised], config.hidden_size)
        layers = nn.ModuleList(TrainableLayer(config, inputs) for inputs in layer_inputs)
        self.layers = cast(Sequence[TrainableLayer], layers)
        self.norm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        pruned = len(ids) < config.vocab_size
        # With a whole vocabulary, speculators has no maps, and may put the target's output layer in place of ours.
        rows = setup.output[ids].float().cpu()
        self.lm_head = nn.Module()
        self.lm_head.register_buffer("weight", _evened(rows) if pruned else rows)
        self.register_buffer("d2t", ids - torch.arange(len(ids)), pruned)
        self.register_buffer("t2d", torch.zeros(config.vocab_size, dtype=torch.bool).index_fill(0, ids, True), pruned)
        with torch.no_grad():
            self.norm.weight.div_(self.lm_head.get_buffer("weight").std(0).norm())  # so the first logits are about 1

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        if (kept := state_dict.get(f"{prefix}t2d")) is not None:
            counts = self._setup.token_counts.cpu()
            old, new = (float(counts[one.cpu()].sum() / counts.sum()) for one in (kept, self.t2d))
            if old < new - _OUTGROWN:
                logger.warning(
                    f"the head keeps the vocabulary of its first run, which covers {old:.0%} of the store's tokens "
                    f"where a new one would cover {new:.0%}; to get that, train into a new folder with --init"
                )
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def embed(self, ids: Tensor) -> Tensor:
        return self._setup.embedding[ids].float()

    def judge(self, states: Tensor, batch: TrainingBatch, *, decay: float) -> Attempt:
        """Score the normed [A, depth, H] states of the batch's drafts by cross-entropy with the target's distributions.

        Each depth weighs `decay` times the one before.
        """
        ids = self.d2t + torch.arange(len(self.d2t), device=states.device)
        rows, valid = batch.ahead(batch.anchors, states.shape[1])
        needed, labels = rows.flatten().unique(return_inverse=True)
        rows_of_target = self._setup.output[ids].float()
        # Without their mean the rows give the same distributions, from smaller logits, which bfloat16 rounds less.
        wanted = (batch.final[needed] @ (rows_of_target - rows_of_target.mean(0)).T).softmax(1, dtype=torch.float32)
        weight = self.lm_head.get_buffer("weight")
        losses, best = cross_entropy(states.flatten(0, 1), weight, wanted, labels, self.training)
        # Where the text left the draft vocabulary, what remains of the distribution is mostly noise.
        known = self.t2d[batch.tokens.roll(-1)]
        shares = ((valid & known[rows]) * decay ** torch.arange(states.shape[1], device=states.device)).flatten()
        return Attempt((losses * shares).sum() / shares.sum().clamp(min=1e-6), batch.anchors, ids[best].view_as(rows))

    def config(self, algorithm: str, architecture: str, **keys: Any) -> dict[str, Any]:
        """Return a config.json in the speculators layout, with the method's own `keys`."""
        setup = self._setup
        usage = {
            "algorithm": algorithm,
            "default_proposal_method": "greedy",
            "proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": setup.num_speculative_tokens}],
            "verifier": {"name_or_path": setup.target_name, "architectures": setup.target_config.architectures or []},
        }
        return {
            "architectures": [architecture],
            "speculators_model_type": algorithm,
            "speculators_config": usage,
            "transformer_layer_config": self._decoder,
            "draft_vocab_size": len(self.d2t),
            **keys,
        }


def _evened(rows: Tensor) -> Tensor:
    """Partly whiten an output layer: it can give the same distributions, but its directions differ less in strength."""
    rows = rows - rows.mean(0)
    strengths, directions = torch.linalg.eigh(rows.T.double() @ rows.double())
    gains = (strengths / strengths.mean()).clamp(min=1e-3) ** -0.25
    return rows @ (directions * gains @ directions.T).float()
