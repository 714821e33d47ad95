"""The head that Qwen3.5 and Qwen3-Next keep under `mtp.`: one decoder layer, which runs on its own output."""

import torch
from torch import Tensor

import forerun

_FAMILIES = ("qwen3_5", "qwen3_next")  # how the `model_type` begins of those whose configs need not mention the head
_LAYER_COUNTS = ("mtp_num_hidden_layers", "num_nextn_predict_layers")
_SHORTEST_LIST = 32768
_SPACES = dict.fromkeys(map(ord, "ĠĊĉč▁"))  # as vocabularies spell white space


def is_announced(checkpoint: forerun.CheckpointInfo) -> bool:
    """Whether the config makes it worth looking for a head."""
    config = checkpoint.config.get("text_config") or checkpoint.config
    return str(config.get("model_type")).startswith(_FAMILIES) or any(map(config.get, _LAYER_COUNTS))


def is_stored(checkpoint: forerun.CheckpointInfo) -> bool:
    return any(name.endswith("mtp.pre_fc_norm_hidden.weight") for name in checkpoint.tensor_names)


def _shortlist(setup: forerun.Setup) -> int:
    """How many leading ids to score after an ASCII token. BPE numbers tokens roughly from the commonest down."""
    given, target = setup.options.draft_vocab_size, setup.target
    if setup.device.type == "cpu":  # by default, that part of the output layer is about a twelfth of the layers' size
        return min(given or max(_SHORTEST_LIST, target.num_layers * target.hidden_size), target.vocab_size)
    if given and given < target.vocab_size:
        raise forerun.ConfigError("draft_vocab_size saves time only on a CPU; drop it")
    return target.vocab_size


def _ascii_tokens(target: forerun.Model, shortlist: int) -> Tensor:
    """Mark the tokens after which the shortlist will do. Without a tokenizer, those are its own."""
    if (vocabulary := target.vocabulary()) is None:
        return torch.arange(target.vocab_size) < shortlist
    return torch.tensor([vocabulary.get(index, "").translate(_SPACES).isascii() for index in range(target.vocab_size)])


class InnerHead:
    """A row pairs the target's final state, or the head's own, with the token after it, and predicts the next."""

    def __init__(self, setup: forerun.Setup, head: forerun.DecoderLoader) -> None:
        config, target = head.text_config, setup.target
        if head.tensor_names and not is_stored(head):
            raise head.error(
                "has no MTP head (no 'mtp.*' tensors, which fine-tuning and quantising often drop); "
                "set 'model' to a checkpoint of this model that has one, or for Gemma 4 to its assistant"
            )
        if any((config.get(key) or 1) > 1 for key in _LAYER_COUNTS):
            raise head.error("has an MTP head of several layers, which is not supported; choose another method")
        head.require_match("hidden size", config["hidden_size"], width := target.hidden_size)
        head.require_match("vocabulary", config["vocab_size"], target.vocab_size)
        kinds = config.get("layer_types") or ["full_attention"]
        full = max((index for index, kind in enumerate(kinds) if kind == "full_attention"), default=0)
        self._target, self._shortlist = target, _shortlist(setup)
        self._ascii = _ascii_tokens(target, self._shortlist) if self._shortlist < target.vocab_size else None
        self._token_norm = head.norm("mtp.pre_fc_norm_embedding", width)
        self._state_norm = head.norm("mtp.pre_fc_norm_hidden", width)
        self._fc = head.linear("mtp.fc", 2 * width, width)
        self._decoder = head.decoder({"mtp.layers.0": full}, "mtp.norm")
        self.output, self._short_output = head.output(), head.output(first=self._shortlist)
        head.finish("mtp.layers.")  # a GGUF file may also have copies of the target's tables

    def _join(self, embeddings: Tensor, states: Tensor) -> Tensor:
        return self._fc(torch.cat([self._token_norm(embeddings), self._state_norm(states)], 1))

    def read(self, reading: forerun.Reading) -> Tensor:
        assert reading.hidden is not None
        rows = self._join(reading.overlay(self._target.embed(reading.tokens)), self._target.final_norm(reading.hidden))
        if len(reading.last):
            return self._decoder(rows, reading.places)[reading.last]
        self._decoder.store(rows, reading.places)
        return rows[:0]

    def step(
        self, frontier: forerun.Frontier, depth: int, tokens: Tensor, state: Tensor
    ) -> tuple[Tensor, Tensor | None, Tensor]:
        """Return the logits after `tokens`; their ids, unless they are of all; and the state that they come from."""
        if depth:  # `read` has run the last committed token
            state = self._decoder(self._join(self._target.embed(tokens), state), frontier.place(depth - 1))
        if self._ascii is None:
            return self.output.logits(state), None, state
        if (short := self._ascii[tokens]).all():  # other scripts have their tokens among the high ids
            return self._short_output.logits(state), torch.arange(self._shortlist).expand(len(state), -1), state
        logits = self.output.logits(state)
        logits[short, self._shortlist :] = -torch.inf
        return logits, None, state
