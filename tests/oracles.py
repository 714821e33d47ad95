"""Random heads that their authors' packages build and save, and those packages' own logits for a draft.

Each builder returns `predict(tokens, draft)`: the logits [len(draft), V] at each step of a chain that follows `tokens`.
"""

import functools
import importlib
import importlib.machinery
import sys
import warnings
from unittest import mock

import pytest
import torch
import transformers
from safetensors.torch import save_file

VOCABULARY, DRAFT_VOCABULARY, WIDTH = 64, 24, 40
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": WIDTH,
    "intermediate_size": 48,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 12,
    "max_position_embeddings": 128,
    "rms_norm_eps": 1e-3,
    "rope_parameters": {"rope_type": "default", "rope_theta": 300.0},
    "bos_token_id": None,
    "eos_token_id": None,
}
# What speculators imports only to fetch training data.
_UNNEEDED = [
    "datasets",
    "hs_connectors",
    "openai",
    "openai.types",
    "openai.types.chat",
    "openai.types.completion",
]


def authors(module):
    if importlib.util.find_spec(module.split(".")[0]) is None:
        pytest.skip(f"{module} is not installed; ./run installs tests/oracles.txt")
    if module not in sys.modules:
        absent = [
            name for name in _UNNEEDED if module == "speculators" and not importlib.util.find_spec(name.split(".")[0])
        ]
        sys.modules.update(
            {name: mock.MagicMock(__spec__=importlib.machinery.ModuleSpec(name, None)) for name in absent}
        )
        with warnings.catch_warnings(action="ignore"):
            importlib.import_module(module)
        for name in absent:
            del sys.modules[name]
    return sys.modules[module]


def without_compiling(function):
    def call(*args):
        with torch.no_grad(), torch.compiler.set_stance("force_eager"):
            return function(*args)

    return call


@torch.no_grad()
def randomise(head):
    """Norm weights too, or swapped norms would pass. Returns the target's id for each of the head's."""
    torch.manual_seed(1)
    for name, weight in head.named_parameters():
        weight.copy_(torch.randn_like(weight) * (0.4 if "norm" in name else 0.2) + ("norm" in name))
    if getattr(head, "d2t", None) is None:
        return torch.arange(VOCABULARY)
    ids = torch.randperm(VOCABULARY)[: len(head.d2t)].sort().values
    head.d2t.copy_(ids - torch.arange(len(ids)))
    head.t2d.zero_()[ids] = True
    return ids


def spread(logits, ids, size=VOCABULARY):
    return logits.new_full((len(logits), size), -torch.inf).index_copy(1, ids, logits)


@functools.lru_cache(512)  # the heads are compared on a few targets and texts, again and again
@torch.no_grad()
def _hidden_states(target, tokens):
    last = []
    hook = target.model.norm.register_forward_pre_hook(lambda _, args: last.append(args[0]))
    states = target(torch.tensor([tokens]), output_hidden_states=True).hidden_states
    hook.remove()
    return states, last[0]


def features(target, tokens, taps, normed=False):
    """[1, T, taps * width], by transformers' `hidden_states`, whose last is after the final norm."""
    states, last = _hidden_states(target, tuple(tokens))
    return torch.cat([(states if normed else (*states[:-1], last))[tap] for tap in taps], 2)


def specforge_eagle3(folder, target, taps, own_embedding=True, **overrides):
    config = transformers.LlamaConfig(**SIZES | {"draft_vocab_size": DRAFT_VOCABULARY} | overrides)
    head = authors("specforge.modeling.draft.llama3_eagle").LlamaForCausalLMEagle3(config).eval()
    ids, state = randomise(head), head.state_dict()
    if not own_embedding:
        head.embed_tokens.weight.data = target.get_input_embeddings().weight.data
        del state["embed_tokens.weight"]
    head.save_pretrained(folder, state_dict=state)

    def predict(tokens, draft):
        """As in its training: each step runs every row, shifted by one more token."""
        count, text, cache, logits = len(tokens) - 1, torch.tensor([tokens + draft]), [[], []], []
        states = head.project_hidden_states(features(target, tokens[:-1], taps))
        mask = torch.full((count, count), -torch.inf).triu(1)[None, None]
        for step in range(len(draft)):
            embeddings = head.embed_input_ids(text[:, 1 + step : 1 + step + count])
            states = head.backbone(embeddings, states, cache, mask, torch.arange(count)[None])
            logits.append(head.compute_logits(states)[0, -1])
        return spread(torch.stack(logits), ids)

    return without_compiling(predict)


def _speculators_head(kind, layer_type, layers, suggested, **flags):
    package = authors("speculators")
    layer_config = transformers.AutoConfig.for_model(layer_type, **SIZES | layers)
    layer_config._attn_implementation = "eager"
    usage = package.SpeculatorsConfig(
        algorithm=kind.lower(),
        proposal_methods=[package.proposals.GreedyTokenProposalConfig(speculative_tokens=suggested)],
        default_proposal_method="greedy",
        verifier=package.VerifierConfig(name_or_path=None, architectures=[]),
    )
    config = getattr(package.models, f"{kind}SpeculatorConfig")(
        transformer_layer_config=layer_config,
        speculators_config=usage,
        **{"draft_vocab_size": DRAFT_VOCABULARY} | flags,
    )
    head = getattr(package.models, f"{kind}DraftModel")(config).eval()
    return head, randomise(head)


def speculators_eagle3(folder, target, taps, layer_type="llama", layers=None, **flags):
    head, ids = _speculators_head("Eagle3", layer_type, layers or {}, 4, **flags)
    head.save_pretrained(folder)
    return _eagle3_predictor(head, target, taps, ids)


def _eagle3_predictor(head, target, taps, ids):
    def predict(tokens, draft):
        """Its training pass, with a row for each drafted token so that it is fed them."""
        logits, text = [], torch.tensor([tokens[1:] + draft])
        states = torch.nn.functional.pad(features(target, tokens[:-1], taps), (0, 0, 0, len(draft)))
        hook = head.lm_head.register_forward_hook(lambda _, __, out: logits.append(out[0, len(tokens) - 2]))
        head(states, text, torch.zeros_like(text), ttt_steps=len(draft))
        hook.remove()
        return spread(torch.stack(logits), ids, target.config.vocab_size)

    return without_compiling(predict)


def _flat_config(target, own, overrides):
    sizes = SIZES | {"num_hidden_layers": 2, "num_target_layers": target.config.num_hidden_layers, "dflash_config": own}
    return transformers.Qwen3Config(**sizes | overrides)


def zlab_dflash(folder, target, taps, size=None, dflash_config=None, scaled=False, **overrides):
    """With `scaled`, the block is embedded by the target's module, as in their MLX code."""
    package, own = authors("dflash.model"), {"mask_token_id": 63, "block_size": 6} | (dflash_config or {})
    second = "selector_rank" in own
    head = (package.DFlash2DraftModel if second else package.DFlashDraftModel)(_flat_config(target, own, overrides))
    head.eval()
    ids = randomise(head)
    head.save_pretrained(folder)
    assert [index + 1 for index in head.target_layer_ids] == list(taps)

    def predict(tokens, draft):
        block = torch.tensor([[tokens[-1], *[head.mask_token_id] * (size or head.block_size - 1)]])
        raw = package._raw_input_embeddings(target, block, own.get("input_embedding_scale", 1.0))
        states = head(
            position_ids=torch.arange(len(tokens) - 1 + block.shape[1])[None],
            noise_embedding=target.get_input_embeddings()(block) if scaled else raw,
            target_hidden=features(target, tokens[:-1], taps, normed=True),
        )[0, 1 : 1 + len(draft)]
        if not second:
            return spread(head.compute_logits(states, target.lm_head), ids)
        # Each slot goes as a request of its own, so that it is given the token before it.
        _, among, probs = head.propose(states[:, None], _before(tokens, draft), target.lm_head, 1.0)
        return _shortlisted(probs[:, 0].log(), among[:, 0])

    predict = without_compiling(predict)
    predict.head = head
    return predict


def speculators_dflash(folder, target, taps, layers=None, kind="DFlash", **flags):
    flags = {"aux_hidden_state_layer_ids": list(taps), "mask_token_id": 62, "block_size": 5} | flags
    head, ids = _speculators_head(kind, "qwen3", {"num_hidden_layers": 2} | (layers or {}), 4, **flags)
    head.embed_tokens.weight.data = target.get_input_embeddings().weight.data  # as it does on loading
    if len(ids) == VOCABULARY:
        head.lm_head.weight.data = target.lm_head.weight.data
    head.save_pretrained(folder)
    return _dflash_predictor(head, target, taps, ids)


def speculators_dflash2(folder, target, taps, layers=None, **flags):
    flags = {"conv_group_size": 8, "selector_rank": 6, "selector_top_k": 5, "draft_vocab_size": VOCABULARY} | flags
    return speculators_dflash(folder, target, taps, layers, "DFlash2", **flags)


def speculators_dspark(folder, target, taps, layers=None, **flags):
    return speculators_dflash(folder, target, taps, layers, "DSpark", **{"markov_rank": 6} | flags)


def specforge_dspark(folder, target, taps, **own):
    """As in its training, where the anchor's slot gives the first token. Each call sets `predict.confidence`."""
    own = {"mask_token_id": 63, "target_layer_ids": [tap - 1 for tap in taps], "markov_rank": 6} | own
    config = _flat_config(target, own, {"block_size": 4, "attn_implementation": "eager"})
    head = authors("specforge.modeling.draft.dspark").DSparkDraftModel(config).eval()
    randomise(head)
    head.save_pretrained(folder)

    def run(tokens, draft):
        states = head(
            position_ids=torch.arange(len(tokens) + 3)[None],
            noise_embedding=target.get_input_embeddings()(torch.tensor([[tokens[-1], 63, 63, 63]])),
            target_hidden=features(target, tokens[:-1], taps, normed=True),
        )[:, : len(draft)]
        before = _before(tokens, draft)[None]
        odds = head.predict_confidence(states, prev_token_ids=before)
        predict.confidence, predict.unbiased = None if odds is None else odds[0].sigmoid(), target.lm_head(states)[0]
        return head.apply_logits_head(predict.unbiased[None], prev_token_ids=before, hidden_states=states)[0]

    predict = without_compiling(run)
    return predict


def gemma4_dspark(folder, target, taps):
    """DeepSeek's head for Gemma 4, without a Markov head. Its code is no package, so this is made of transformers'."""
    config = transformers.Gemma4TextConfig(
        **{key: SIZES[key] for key in SIZES if key != "rope_parameters"} | {"num_hidden_layers": 2},
        layer_types=["full_attention"] * 2,
        global_head_dim=16,
        num_global_key_value_heads=1,
        attention_k_eq_v=True,
        hidden_size_per_layer_input=0,
        final_logit_softcapping=2.0,
        block_size=4,
        mask_token_id=63,
        target_layer_ids=[tap - 1 for tap in taps],
        attn_implementation="eager",
    )
    head = transformers.Gemma4TextModel(config).eval()
    head.fc, head.hidden_norm = torch.nn.Linear(2 * WIDTH, WIDTH, False), type(head.norm)(WIDTH, config.rms_norm_eps)
    randomise(head)
    head.embed_tokens.weight.data = target.get_input_embeddings().weight.data
    for layer in head.layers:
        layer.layer_scalar.fill_(0.7)
    config.architectures = ["Gemma4DSparkModel"]
    config.save_pretrained(folder)
    save_file(head.state_dict(), folder / "model.safetensors")

    def predict(tokens, draft):
        """The text's rows run too, but each layer's attention is given the context in their place."""
        context = head.hidden_norm(head.fc(features(target, tokens[:-1], taps)))
        count = context.shape[1]
        hooks = [
            layer.input_layernorm.register_forward_hook(lambda _, __, x: torch.cat([context, x[:, count:]], 1))
            for layer in head.layers
        ]
        everything = {"full_attention": torch.zeros(1, 1, count + 4, count + 4)}
        states = head(torch.tensor([[*tokens, 63, 63, 63]]), attention_mask=everything, use_cache=False)[0]
        for hook in hooks:
            hook.remove()
        return (target.lm_head(states[0, count : count + len(draft)]) / 2).tanh() * 2

    return without_compiling(predict)


def _before(tokens, draft):
    return torch.tensor([tokens[-1], *draft[:-1]])


def _shortlisted(scores, among):
    return scores.new_full((len(scores), VOCABULARY), -torch.inf).scatter(1, among, scores)


def _dflash_predictor(head, target, taps, ids):
    def run(tokens, draft):
        """Its training pass, with the last token as the only anchor."""
        text = torch.tensor([(tokens + draft + [0] * head.block_size)[: len(tokens) + head.block_size]])
        anchors = torch.zeros(text.shape)
        anchors[0, len(tokens) - 1] = 1
        states = torch.nn.functional.pad(features(target, tokens[:-1], taps), (0, 0, 0, 1 + head.block_size))
        arguments = (states, text, anchors, states[..., : head.hidden_size], text * 0)
        slots = slice(first := int(not head.config.sample_from_anchor), first + len(draft))
        if head.config.speculators_model_type == "dspark":  # its logits and confidences go only to its loss
            with mock.patch("speculators.models.dspark.core.compute_metrics", return_value=(0, {})) as loss:
                head(*arguments, max_anchors=1)
            logits, _, odds = loss.call_args.args[:3]
            predict.confidence = None if odds is None else odds[0, slots].sigmoid()
        else:
            hidden, logits = head._backbone_forward(*arguments, max_anchors=1)[:2]
        if selector := getattr(head, "candidate_selector", None):
            among, scores = selector.select(logits[0, slots], hidden[0, slots], _before(tokens, draft))
            return _shortlisted(scores, among)
        return spread(logits[0, slots], ids, target.config.vocab_size)

    predict = without_compiling(run)
    return predict


def load_with_speculators(folder, target):
    """`predict` for a head in its layout, as that package loads it."""
    package = authors("speculators")
    config = package.SpeculatorModelConfig.from_pretrained(folder)
    config.transformer_layer_config._attn_implementation = "eager"
    head = package.SpeculatorModel.from_pretrained(folder, config=config).float().eval()
    ids = torch.arange(config.draft_vocab_size) + (0 if head.d2t is None else head.d2t)
    predictor = _eagle3_predictor if config.speculators_model_type == "eagle3" else _dflash_predictor
    return predictor(head, target, head.target_layer_ids, ids)
