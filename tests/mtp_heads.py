"""Random MTP heads and Gemma 4 assistants, and transformers' own logits for a draft.

Each builder saves a target and returns it with `predict(tokens, draft)`, as those of `oracles` do.
"""

import torch
import transformers
from transformers.modeling_layers import MtpLayer

from oracles import randomise
from quantised_files import rewrite
from support import build

_HYBRID = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 16,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
_EXPERTS |= {"shared_expert_intermediate_size": 16}
TARGETS = {
    "qwen3": {"mtp_num_hidden_layers": 1},
    "qwen3_5_text": _HYBRID | {"tie_word_embeddings": True},
    "qwen3_5_moe_text": _HYBRID | _EXPERTS | {"intermediate_size": "omit"},
    "qwen3_next": _HYBRID | _EXPERTS,
}
_NAMES = {
    "enorm": "pre_fc_norm_embedding",
    "hnorm": "pre_fc_norm_hidden",
    "eh_proj": "fc",
    "mtp_block": "layers.0",
    "post_norm": "norm",
}


def _as_published(head):
    """Under Qwen's names, and with each expert by itself."""
    tensors = {}
    for name, tensor in head.state_dict().items():
        part, _, rest = name.partition(".")
        module, _, last = f"mtp.{_NAMES[part]}.{rest}".rpartition(".")
        if not module.endswith(".experts"):
            tensors[f"{module}.{last}"] = tensor
            continue
        modules = ["gate_proj", "up_proj"] if last == "gate_up_proj" else [last]
        for index, expert in enumerate(tensor):
            for one, weight in zip(modules, expert.chunk(len(modules)), strict=True):
                tensors[f"{module}.{index}.{one}.weight"] = weight.clone()
    return tensors


def with_inner_head(folder, family, **overrides):
    target = build(family, **TARGETS[family] | overrides)
    decoder = target.model
    head = MtpLayer(target.config, type(decoder.layers[1]), type(decoder.norm), layer_idx=1).eval()
    randomise(head)
    target.save_pretrained(folder)
    rewrite(folder, lambda tensors: tensors | _as_published(head))

    @torch.no_grad()
    def predict(tokens, draft):
        """Each step runs every row again, with the head's last output as one more state."""
        states, logits = decoder(torch.tensor([tokens[:-1]]), use_cache=False).last_hidden_state, []
        for step in range(len(draft)):
            embeddings = decoder.embed_tokens(torch.tensor([tokens[1:] + draft[:step]]))
            positions = torch.arange(count := states.shape[1])[None]
            angles = decoder.rotary_emb(states, positions.expand(3, 1, -1) if "3_5" in family else positions)
            mask = torch.full((count, count), -torch.inf).triu(1)[None, None]
            last = head(embeddings, states, angles, mask, positions, None)[:, -1:]
            states = torch.cat([states, last], 1)
            logits.append(target.lm_head(last)[0, 0])
        return torch.stack(logits)

    return target, predict


_GEMMA = {
    "vocab_size": 64,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "global_head_dim": 16,
    "sliding_window": 5,
    "max_position_embeddings": 128,
    "hidden_size_per_layer_input": 0,
    "vocab_size_per_layer_input": 0,
}
_SLIDING, _FULL = "sliding_attention", "full_attention"


def with_assistant(folder, family="gemma4", both=None, target_only=None, **keys):
    """The target is saved in `folder`/target, and the assistant in `folder`."""
    shared = _GEMMA | (both or {})
    if family == "gemma4_unified":
        shared = {key: value for key, value in shared.items() if "per_layer" not in key}
    sizes = {"num_hidden_layers": 6, "layer_types": [_SLIDING, _FULL] * 3}
    target = build(f"{family}_text", **shared | sizes | (target_only or {}))
    text = {"hidden_size": 24, "intermediate_size": 32, "num_hidden_layers": 3, "model_type": f"{family}_text"}
    text |= shared | {"layer_types": [_SLIDING, _SLIDING, _FULL]}
    config = transformers.AutoConfig.for_model(f"{family}_assistant", text_config=text, backbone_hidden_size=40, **keys)
    head = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    randomise(head)
    for layer in head.model.layers:
        layer.layer_scalar.uniform_(0.5, 1.5)
    if head.masked_embedding:
        head.masked_embedding.token_ordering.copy_(torch.randperm(64))
    head.save_pretrained(folder)
    target.save_pretrained(folder / "target")

    @torch.no_grad()
    def predict(tokens, draft):
        """As its `generate` calls it after a plain step, when a sliding layer's cache holds one window."""
        seen = target.model(torch.tensor([tokens[:-1]]), use_cache=False, return_shared_kv_states=True)
        kv, state, logits = dict(seen.shared_kv_states), seen.last_hidden_state[:, -1:], []
        kv[_SLIDING] = tuple(one[:, :, -shared["sliding_window"] :] for one in kv[_SLIDING])
        for token in [tokens[-1], *draft[:-1]]:
            rows = torch.cat([target.get_input_embeddings()(torch.tensor([[token]])), state], 2)
            output = head(inputs_embeds=rows, position_ids=torch.tensor([[len(tokens) - 1]]), shared_kv_states=kv)
            state, row = output.last_hidden_state, output.logits[0, 0]
            logits.append(row.masked_fill(row == row.min(), -torch.inf) if head.masked_embedding else row)
        return torch.stack(logits)

    return target, predict
