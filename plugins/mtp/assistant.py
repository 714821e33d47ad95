"""Gemma 4's assistant: a small decoder with no keys or values of its own, which attends to the target's."""

import torch
from torch import Tensor

import forerun

_MODEL_TYPES = ("gemma4_assistant", "gemma4_unified_assistant")
_DEFAULTS = {"backbone_hidden_size": 1536, "num_centroids": 2048, "centroid_intermediate_top_k": 32}  # transformers'


def is_assistant(checkpoint: forerun.CheckpointInfo) -> bool:
    return checkpoint.config.get("model_type") in _MODEL_TYPES


def _last_of_each_kind(setup: forerun.Setup, head: forerun.DecoderLoader) -> list[int]:
    """For each of the assistant's layers, the target's layer whose keys and values it reads."""
    target_kinds = setup.open_decoder().text_config.get("layer_types") or ["full_attention"] * setup.target.num_layers
    last = {kind: index for index, kind in enumerate(target_kinds)}
    for kind in set(head.text_config["layer_types"]) - last.keys():
        raise head.error(f"reads a layer of {kind}, and {setup.target.name!r} has none; choose that model's assistant")
    return [last[kind] for kind in head.text_config["layer_types"]]


class _Clusters:
    """An output layer that scores only the tokens of the few clusters whose centroids score best."""

    def __init__(self, head: forerun.DecoderLoader, table: str, device: torch.device) -> None:
        config, size, width = _DEFAULTS | head.config, head.text_config["vocab_size"], head.text_config["hidden_size"]
        count, self._chosen = config["num_centroids"], config["centroid_intermediate_top_k"]
        if not 0 < self._chosen <= count or size % count:
            raise head.error(
                f"cannot choose {self._chosen} of {count} equal clusters of {size} tokens; check its config"
            )
        ids = head.tensor("masked_embedding.token_ordering", size, floating=False).long()
        if ids.min() < 0 or ids.max() >= size:
            raise head.error("has a 'token_ordering' with ids outside its vocabulary; download it again")
        self._centroids = head.linear("masked_embedding.centroids", width, count)
        self._ids = ids.view(count, -1).to(device, copy=True)
        # A GPU runs the whole layer in less time than it takes to copy out a large batch's clusters.
        self._rows = head.tensor(f"{table}.weight", size, width)[self._ids] if device.type == "cpu" else None
        self.output = head.output(table if self._rows is None else None)

    def __call__(self, states: Tensor) -> tuple[Tensor, Tensor]:
        """Return [B, n] logits, and their tokens."""
        clusters = self._centroids(states).topk(self._chosen).indices
        ids = self._ids[clusters].flatten(1)
        if self._rows is None:
            return self.output.logits(states).gather(1, ids), ids
        tables = (self._rows.index_select(0, own).flatten(0, 1).float() for own in clusters)
        return torch.stack([table @ state for table, state in zip(tables, states.float(), strict=True)]), ids


class Assistant:
    """Each step pairs a token with the state before it, and gives the next of both. All are at one position."""

    def __init__(self, setup: forerun.Setup, head: forerun.DecoderLoader) -> None:
        config, target = _DEFAULTS | head.config, setup.target
        if setup.options.draft_vocab_size:
            raise forerun.ConfigError("draft_vocab_size does not apply to an assistant; drop it")
        head.require_match("hidden size", config["backbone_hidden_size"], target.hidden_size)
        head.require_match("vocabulary", head.text_config["vocab_size"], target.vocab_size)
        width, read = head.text_config["hidden_size"], _last_of_each_kind(setup, head)
        self._target = target
        self._before = head.linear("pre_projection", 2 * target.hidden_size, width)
        self._decoder = head.decoder({f"layers.{index}": index for index in range(len(read))}, "norm", target_kv=read)
        self._after = head.linear("post_projection", width, target.hidden_size)
        table = "lm_head" if any(name.startswith("lm_head.") for name in head.tensor_names) else "embed_tokens"
        self._clusters = _Clusters(head, table, setup.device) if config.get("use_ordered_embeddings") else None
        self.output = self._clusters.output if self._clusters else head.output(table)
        head.finish("layers.")

    def read(self, reading: forerun.Reading) -> Tensor:
        assert reading.hidden is not None
        states = reading.hidden[reading.last]
        return self._target.final_norm(states) if len(states) else states

    def step(
        self, frontier: forerun.Frontier, depth: int, tokens: Tensor, state: Tensor
    ) -> tuple[Tensor, Tensor | None, Tensor]:
        """Return the logits after `tokens`; their ids, unless they are of all; and the next state."""
        rows = self._before(torch.cat([self._target.embed(tokens), state], 1))
        normed = self._decoder(rows, frontier.place(0))
        logits, ids = self._clusters(normed) if self._clusters else (self.output.logits(normed), None)
        return logits, ids, self._after(normed)
