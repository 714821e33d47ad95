"""DFlash2, DSpark and the rarer forms of EAGLE3 and DFlash heads, against their authors' code."""

import dataclasses
import json
import math

import pytest
import torch
from test_head_loading import drafts, edit
from test_heads import SAMPLED, SCALES, SLIDING, steered, target, traced
from torch.testing import assert_close

import oracles
from forerun import ConfigError, ModelError, SamplingParams
from forerun.plugins.dflash import DFlash, DSpark
from forerun.plugins.eagle import Eagle3
from support import PROMPT, greedy, ids, plugin, run, tiny

SECOND = {"conv_kernel_size": 2, "conv_group_size": 8, "selector_rank": 6, "selector_top_k": 5}
SURE = {"enable_confidence_head": True, "confidence_head_with_markov": True}
zlab, specforge, speculators = oracles.zlab_dflash, oracles.specforge_dspark, oracles.speculators_dspark
HEADS = {  # the proposer, its draft's length, and the builder with its options
    "z-lab dflash2": (DFlash, 5, zlab, {"dflash_config": SECOND, "is_causal": False} | SLIDING),
    "z-lab dflash2, wide": (
        DFlash,
        5,
        zlab,
        {"dflash_config": SECOND | SCALES | {"conv_kernel_size": 3, "selector_top_k": 20}},
    ),
    "speculators dflash2": (DFlash, 4, oracles.speculators_dflash2, {"layers": SLIDING}),
    "speculators dflash2, from the anchor": (
        DFlash,
        4,
        oracles.speculators_dflash2,
        {"block_size": 4, "sample_from_anchor": True},
    ),
    "speculators dspark": (DSpark, 4, speculators, {"block_size": 4}),
    "speculators dspark, rnn after the anchor": (
        DSpark,
        4,
        speculators,
        {"markov_head_type": "rnn", "sample_from_anchor": False, "confidence_head_with_markov": False},
    ),
    "specforge dspark": (DSpark, 4, specforge, SURE),
    "specforge dspark, gated": (DSpark, 4, specforge, {"markov_head_type": "gated", "confidence_head_alpha": 1.0}),
    "specforge dspark, no markov head": (DSpark, 4, specforge, {"markov_rank": 0}),
}
TAPS = (2, 6)


def make(name, folder):
    *_, build, options = HEADS[name]
    return build(folder, target(), TAPS, **options)


def spied(base, folder, model, params, depth, **config):
    """Each sampled draft's text and line of the trace, the logits that it was drawn from, and the draft itself."""
    seen = []

    class Spy(base):
        def draft(self, frontier, state):
            rows = []

            def sample(logits, depth):
                rows.append(logits[0].clone())
                return frontier.sample(logits, depth)

            draft = super().draft(dataclasses.replace(frontier, _sample=sample), state)
            seen.append((torch.stack(rows), draft))
            return draft

    config |= {"method": "spy", "num_speculative_tokens": depth} | SAMPLED
    lines = traced(folder, model, config, [ids()], params, plugins=[plugin(spy=Spy)])
    return [(tokens, line, *rest) for (_, tokens, line), rest in zip(lines, seen, strict=True)]


def assert_drafts_as(predict, base, folder, model, depth, **config):
    params = steered(predict, PROMPT, depth, depth + 6)
    steps = spied(base, folder, model, params, depth, **config)
    assert {0, 1, depth} <= {line["accepted"] for _, line, *_ in steps}
    for tokens, line, logits, draft in steps:
        expected = predict(tokens, line["draft"])
        assert line["draft"] == expected.argmax(1).tolist()
        assert_close(logits.log_softmax(1), expected.log_softmax(1), atol=1e-4, rtol=0)
        if getattr(predict, "confidence", None) is not None:
            assert_close(draft.confidence[0], predict.confidence, atol=1e-4, rtol=0)
    unsampled = traced(
        folder, model, config | {"num_speculative_tokens": depth}, [ids(), ids([3])], [params, greedy(4)]
    )
    assert [line["draft"] for request, _, line in unsampled if not request] == [step[1]["draft"] for step in steps]


@pytest.mark.parametrize("name", HEADS)
def test_with_only_its_folder_given_a_head_drafts_what_its_authors_code_does(name, tmp_path):
    base, depth, *_ = HEADS[name]
    assert_drafts_as(make(name, tmp_path), base, tmp_path, target(), depth)
    with pytest.raises(ConfigError, match=f"at most {depth}"):
        drafts(tmp_path, num_speculative_tokens=depth + 1)


def test_dspark_draft_topk_keeps_each_slots_likeliest_before_the_bias(tmp_path):
    whole = make("specforge dspark", tmp_path)

    def predict(tokens, draft):
        logits = whole(tokens, draft)
        return logits.masked_fill(whole.unbiased < whole.unbiased.topk(3).values[:, -1:], -math.inf)

    assert_drafts_as(predict, DSpark, tmp_path, target(), 4, dspark_draft_topk=3)
    with pytest.raises(ModelError, match="less than dspark_draft_topk"):
        drafts(tmp_path, dspark_draft_topk=65)


@pytest.mark.parametrize("name", ["z-lab dflash2", "speculators dspark"])
def test_a_sampled_draft_follows_its_own_draws_and_reports_their_distributions(name, tmp_path):
    predict, (base, depth, *_) = make(name, tmp_path), HEADS[name]
    params, unlikely = SamplingParams(seed=1, temperature=2, max_tokens=8), 0
    for tokens, line, _, draft in spied(base, tmp_path, target(), params, depth, acceptance="rejection"):
        expected = predict(tokens, line["draft"])
        assert_close(draft.probs[0], (expected / 2).softmax(1), atol=1e-4, rtol=0)
        unlikely += line["draft"][:-1] != expected[:-1].argmax(1).tolist()
    assert unlikely


def renamed(folder, rename):
    state = edit(folder)
    return dict.fromkeys(state) | {rename(name): tensor for name, tensor in state.items()}


def test_other_spellings_of_the_same_heads_give_the_same_drafts(tmp_path):
    make("z-lab dflash2", tmp_path)
    expected = drafts(tmp_path)
    edit(tmp_path, tensors=renamed(tmp_path, lambda name: name.replace("codebook.weight", "codebook")))
    assert drafts(tmp_path, method="dflash", attention_backend="FLASH_ATTN") == expected

    make("specforge dspark", tmp_path)
    expected = drafts(tmp_path)
    own = json.loads((tmp_path / "config.json").read_text())["dflash_config"] | {"projector_type": None}
    tables = {
        "embed_tokens.weight": target().model.embed_tokens.weight.data,
        "lm_head.weight": target().lm_head.weight.data,
    }
    edit(tmp_path, own | {"dflash_config": None, "architectures": ["Qwen3DSparkModel"]}, tables)  # as DeepSeek's are
    assert drafts(tmp_path, method="dspark") == expected
    spelt = {"dspark_noise_token_id": 63, "dspark_target_layer_ids": own["target_layer_ids"]}
    nested = renamed(tmp_path, lambda name: "logit_head." * name.startswith(("markov", "confidence")) + name)
    edit(tmp_path, spelt | {"mask_token_id": None, "target_layer_ids": None}, nested)
    assert drafts(tmp_path) == expected
    with pytest.raises(ModelError, match="set 'method' to 'dspark'"):
        drafts(tmp_path, method="dflash")


def test_under_adaptive_verification_the_length_is_a_ceiling_and_dsparks_confidence_cuts_the_draft(tmp_path):
    make("specforge dspark", tmp_path)
    config = {"method": "dspark", "model": tmp_path, "num_speculative_tokens": 3}
    first = {}
    for odds in (-20.0, 20.0):
        edit(tmp_path, tensors={"confidence_head.proj.bias": torch.tensor([odds])})
        result = run(target(), greedy(6), speculative_config=config | {"enable_adaptive_verification": True})
        assert result.outputs[0].token_ids == run(target(), greedy(6)).outputs[0].token_ids
        first[odds] = result.speculation.drafted
    assert first[-20] < first[20] <= run(target(), greedy(6), speculative_config=config).speculation.drafted


@pytest.mark.parametrize(
    ("build", "options", "config"),
    [(oracles.speculators_dflash2, {}, SAMPLED), (speculators, {"markov_head_type": "rnn"}, {})],
)
def test_a_head_is_captured_in_a_graph_and_drafts_the_same(build, options, config, tmp_path, request, caplog):
    model = tiny("qwen3", num_hidden_layers=1, num_key_value_heads=1)
    build(tmp_path, model, (0, 1), {"num_key_value_heads": 1, "num_hidden_layers": 1}, **options)
    config = config | {"num_speculative_tokens": 2}
    arguments = (tmp_path, model, config, [ids([4, 2])], SamplingParams(seed=0, max_tokens=6))
    expected = traced(*arguments, device="cpu")
    request.getfixturevalue("gpu")
    assert traced(*arguments, device="cuda", max_num_seqs=2, kv_cache_tokens=128) == expected and not caplog.text


def test_on_gemma_a_flat_dflash_head_takes_the_embeddings_scale_and_one_from_speculators_does_not(tmp_path):
    gemma = target("gemma2")
    assert_drafts_as(zlab(tmp_path, gemma, TAPS, scaled=True), DFlash, tmp_path, gemma, 5)
    for build, depth, config in ((zlab, 5, {"input_embedding_scale": 1}), (oracles.speculators_dflash, 4, {})):
        predict = build(tmp_path, gemma, TAPS)
        for _, tokens, line in traced(tmp_path, gemma, config | {"num_speculative_tokens": depth}, [ids()], greedy(7)):
            assert line["draft"] == predict(tokens, line["draft"]).argmax(1).tolist()


def test_a_dspark_head_for_gemma_4_has_that_models_layers(tmp_path):
    gemma = tiny("gemma3_text", num_hidden_layers=3)
    assert_drafts_as(oracles.gemma4_dspark(tmp_path, gemma, (1, 2)), DSpark, tmp_path, gemma, 4)


@pytest.mark.parametrize("activation", ["gelu", "gelu_pytorch_tanh"])
def test_an_eagle_head_may_use_gelu(activation, tmp_path):
    predict = oracles.specforge_eagle3(tmp_path, target(), (2, 4, 5), hidden_act=activation)
    assert_drafts_as(predict, Eagle3, tmp_path, target(), 3)


def test_nemos_layout_has_a_prefix_and_the_targets_config(tmp_path):
    oracles.specforge_eagle3(tmp_path, target(), (), fc_norm=True)
    expected = drafts(tmp_path)

    def rename(name):
        return name if name in ("lm_head.weight", "d2t", "t2d") else "model." + name.replace("midlayer", "layers.0")

    copied = {"model_type": "gpt_oss", "num_hidden_layers": 8, "quantization_config": {"quant_method": "mxfp4"}}
    copied |= {"sliding_window": 2, "layer_types": ["sliding_attention", "full_attention"] * 4}
    edit(tmp_path, copied | {"architectures": ["LlamaEagle3DraftModel"]}, renamed(tmp_path, rename))
    assert drafts(tmp_path) == expected


@pytest.mark.parametrize(("size", "stated"), [(24, 24), (64, 64), (64, 72)])
def test_the_padding_of_a_heads_tables_is_never_drafted(size, stated, tmp_path):
    oracles.specforge_eagle3(tmp_path, target(), (), draft_vocab_size=size)
    expected, state = drafts(tmp_path), edit(tmp_path)
    loud = torch.eye(8, 40) * 1000
    padded = {name: torch.cat([state[name], loud]) for name in ("lm_head.weight", "embed_tokens.weight")}
    edit(tmp_path, {"draft_vocab_size": stated}, padded | ({"d2t": None, "t2d": None} if size == 64 else {}))
    assert drafts(tmp_path) == expected


@pytest.mark.parametrize("name", ["z-lab dflash2", "speculators dspark"])
def test_a_head_drafts_in_eight_bits_or_from_its_config_alone(name, tmp_path):
    make(name, tmp_path)
    config = {"model": tmp_path, "num_speculative_tokens": 2}
    rounded = run(target(), greedy(5), speculative_config=config | {"quantization": "int8"})
    (tmp_path / "model.safetensors").unlink()
    for result in (rounded, run(target().config, greedy(5), load_format="dummy", speculative_config=config)):
        assert result.speculation.drafted > 0 == result.speculation.proposer_faults
