"""EAGLE3 and DFlash against their authors' code. A wrong head still gives the right text, so these compare drafts."""

import dataclasses
import functools
import math

import pytest
import torch
from torch.testing import assert_close

from forerun import LLM, Engine, SamplingParams
from forerun.plugins.dflash import DFlash
from forerun.plugins.eagle import Eagle3
from oracles import VOCABULARY, specforge_eagle3, speculators_dflash, speculators_eagle3, zlab_dflash
from support import PROMPT, greedy, ids, plugin, read_trace, run, tiny

IDS, USUAL = "eagle_aux_hidden_state_layer_ids", (2, 4, 5)
SLIDING = {"use_sliding_window": True, "sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
YARN = {"rope_type": "yarn", "rope_theta": 90.0, "factor": 4.0, "original_max_position_embeddings": 32}
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
SCALES = {"input_embedding_scale": 3.0, "output_multiplier": 2.0, "final_logit_softcapping": 1.5}
HEADS = {
    "specforge": (specforge_eagle3, USUAL, {}),
    "specforge, shared embedding": (specforge_eagle3, USUAL, {"own_embedding": False, "draft_vocab_size": VOCABULARY}),
    "specforge, nested ids": (specforge_eagle3, (2, 3, 7), {"eagle_config": {IDS: [1, 2, 6]}, "fc_norm": True}),
    "specforge, nested states": (specforge_eagle3, (3, 6, 8), {"eagle_config": {IDS: [3, 6, 8]}}),
    "specforge, narrow": (
        specforge_eagle3,
        USUAL,
        {"hidden_size": 24, "target_hidden_size": 40, "rope_parameters": LLAMA3},
    ),
    "speculators eagle": (speculators_eagle3, USUAL, {}),
    "speculators eagle, as trained today": (
        speculators_eagle3,
        (0, 8),
        {IDS: [0, 8], "norm_before_residual": True, "norm_before_fc": True, "norm_output": True, "layer_type": "qwen3"},
    ),
    "speculators eagle, two layers": (
        speculators_eagle3,
        (1, 3, 4, 6),
        {
            IDS: [1, 3, 4, 6],
            "fc_norm": True,
            "layers": {"num_hidden_layers": 2, "attention_bias": True, "mlp_bias": True},
        },
    ),
    "speculators eagle, whole vocabulary": (
        speculators_eagle3,
        USUAL,
        {"draft_vocab_size": 64, "norm_before_residual": True},
    ),
    "z-lab": (zlab_dflash, (2, 6), {}),
    "z-lab, one layer": (zlab_dflash, (5,), {"num_hidden_layers": 1, "rope_parameters": YARN, "attention_bias": True}),
    "z-lab, last layer": (zlab_dflash, (4, 1, 8), {"dflash_config": {"target_layer_ids": [3, 0, 7], **SCALES}}),
    "z-lab, sliding": (zlab_dflash, (2, 6), SLIDING),
    "z-lab, sliding both ways": (zlab_dflash, (2, 6), SLIDING | {"is_causal": False}),
    "z-lab, causal": (zlab_dflash, (2, 6), {"is_causal": True}),
    "speculators dflash": (speculators_dflash, (1, 4, 8), {}),
    "speculators dflash, sliding": (speculators_dflash, (2, 6), {"layers": SLIDING, "draft_vocab_size": VOCABULARY}),
    "speculators dflash, sliding both ways": (
        speculators_dflash,
        (2, 6),
        {"layers": SLIDING, "sliding_window_non_causal": True},
    ),
}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
SAMPLED = {"draft_sample_method": "probabilistic"}
BOTH = ["specforge, shared embedding", "z-lab, sliding"]


def target(family="qwen3"):
    return tiny(family, num_hidden_layers=8, **EXPERTS if "moe" in family else {})


def make(name, folder, family="qwen3", **more):
    build, taps, options = HEADS[name]
    return build(folder, target(family), taps, **options | more)


def steered(predict, prompt, depth, count=24):
    """Parameters that force a text on the target, along which none, some and all of the head's drafts are right."""
    tokens = [*prompt, 11]
    for turn in range(count):
        if len(tokens) >= len(prompt) + count:
            break
        right, draft = (0, depth, 1, 2)[turn % 4], []
        while len(draft) <= min(right, depth - 1):
            draft.append(int(predict(tokens, [*draft, 0])[-1].argmax()))
        tokens += [*draft[:right], (draft[-1] + 1) % VOCABULARY]

    def force(output, logits):
        return logits.index_fill(0, torch.tensor(tokens[len(prompt) + len(output)]), 1000)

    return greedy(count, logits_processors=[force])


def traced(tmp_path, model, config, prompts, params, **settings):
    """For each draft: the request's number, its tokens so far, and the trace's line."""
    config = {"model": tmp_path, "num_speculative_tokens": 3, **config}
    with LLM(model, speculative_config=config, trace=tmp_path / "trace", **settings) as llm:
        results = llm.generate(prompts, params)
        assert llm.engine.stats.speculation.proposer_faults == 0
        assert llm.engine.stats.preemptions > 0 or settings.get("kv_cache_tokens", 999) > 100
    texts = [(one.prompt_token_ids or PROMPT) + one.outputs[0].token_ids for one in results]
    lines = [line for line in read_trace(tmp_path / "trace") if line["draft"]]
    return [(int(line["request"]), texts[int(line["request"])][: line["position"] + 1], line) for line in lines]


def spying(base, seen):
    """The plugin, noting the logits of its first request as it hands them over to be sampled."""

    class Spy(base):
        def draft(self, frontier, state):
            seen.append([])

            def sample(logits, depth):
                seen[-1].append(logits[0].clone())
                return frontier.sample(logits, depth)

            return super().draft(dataclasses.replace(frontier, _sample=sample), state)

    return [plugin(spy=Spy)]


def assert_drafts_as_its_authors(name, tmp_path, family="qwen3"):
    predict, seen = make(name, tmp_path, family), []
    depth = {specforge_eagle3: 3, zlab_dflash: 5}.get(HEADS[name][0], 4)  # our default, or the checkpoint's
    params, model = steered(predict, PROMPT, depth), target(family)
    spy = spying(DFlash if "z-lab" in name or "dflash" in name else Eagle3, seen)
    run(model, greedy(12), speculative_config={"method": "spy", "model": tmp_path} | SAMPLED, plugins=spy)
    assert max(map(len, seen)) == depth  # where the budget sets itself
    seen.clear()
    whole = {"num_speculative_tokens": depth}
    sampled = traced(tmp_path, model, whole | {"method": "spy"} | SAMPLED, [ids()], params, plugins=spy)
    assert sampled == traced(tmp_path, model, whole, [ids()], params)
    assert {0, 1, depth} <= {line["accepted"] for *_, line in sampled}
    for (_, tokens, line), logits in zip(sampled, seen, strict=True):
        expected = predict(tokens, line["draft"])
        assert line["draft"] == expected.argmax(1).tolist()
        assert_close(torch.stack(logits), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", HEADS)
def test_with_only_its_folder_given_a_head_drafts_what_its_authors_code_does(name, tmp_path):
    assert_drafts_as_its_authors(name, tmp_path)


@pytest.mark.parametrize("family", ["qwen3_moe", "gemma2"])
@pytest.mark.parametrize("name", ["specforge, shared embedding", "z-lab, last layer"])
def test_it_does_so_for_a_bridged_target_too(name, family, tmp_path):
    assert_drafts_as_its_authors(name, tmp_path, family)


def test_dflash_accepts_what_its_authors_own_loop_does_and_a_smaller_block_is_their_smaller_block(tmp_path):
    predict = make("z-lab", tmp_path, size=2)
    for _, tokens, line in traced(tmp_path, target(), {"num_speculative_tokens": 2}, [ids()], greedy()):
        assert line["draft"] == predict(tokens, line["draft"]).argmax(1).tolist()
    blocks = []
    hook = target().model.register_forward_pre_hook(
        lambda _, __, given: blocks.append(given["input_ids"][0]), with_kwargs=True
    )
    predict.head.spec_generate(target(), torch.tensor([PROMPT]), 30, None)
    hook.remove()
    lines = traced(tmp_path, target(), {"num_speculative_tokens": 5}, [ids()], greedy(30))
    ours = [[tokens[-1], *line["draft"]] for _, tokens, line in lines]
    assert ours[:15] == [block.tolist() for block in blocks[1:16]]


def test_a_sliding_eagle_layer_sees_its_window(tmp_path):
    # Only the first step is compared: further on, their training keeps the window still, and serving moves it.
    layers = SLIDING | {"layer_types": ["sliding_attention"]}
    predict = speculators_eagle3(tmp_path, target(), USUAL, "qwen3", layers)
    for _, tokens, line in traced(tmp_path, target(), {}, [ids()], greedy()):
        assert line["draft"][0] == predict(tokens, [0])[0].argmax()


def grown(predict, tokens, top_k, depth):
    """Every path that is considered, the likeliest first."""
    level, paths = {(): 0.0}, {}
    for _ in range(depth):
        children = {}
        for path, score in level.items():
            best = predict(tokens, [*path, 0])[-1].log_softmax(0).topk(top_k)
            children |= {(*path, int(token)): score + float(own) for own, token in zip(*best, strict=True)}
        paths |= children
        level = dict(sorted(children.items(), key=lambda item: -item[1])[:top_k])
    return sorted(paths, key=lambda path: -paths[path])


@pytest.mark.parametrize("name", ["specforge", "speculators eagle, two layers"])
def test_an_eagle_tree_holds_the_likeliest_paths_by_its_authors_logits(name, tmp_path):
    predict, config = make(name, tmp_path), {"tree_top_k": 3, "tree_depth": 4, "num_speculative_tokens": 25}
    lines = traced(tmp_path, target(), config, [ids(), ids([3, 1])], [steered(predict, PROMPT, 2, 8), greedy(40)])[:8]
    assert any(line["accepted"] for *_, line in lines)
    depths = set()
    for _, tokens, line in lines:
        paths = []
        for token, parent in zip(line["draft"], line["parents"], strict=True):
            paths.append((*(paths[parent] if parent >= 0 else ()), token))
        assert paths == grown(predict, tokens, 3, 4)[: len(paths)]
        depths |= set(map(len, paths))
    assert depths == {1, 2, 3, 4}


@pytest.mark.parametrize(("name", "config"), [*((name, {}) for name in BOTH), (BOTH[0], {"tree_top_k": 2})])
def test_drafts_are_the_same_in_chunks_in_a_batch_after_preemption_and_from_embeddings(name, config, tmp_path):
    predict, model = make(name, tmp_path), target()
    params, config = steered(predict, PROMPT, 3), config | {"num_speculative_tokens": 5}

    @functools.cache
    def whole(*tokens):
        """The draft of a fresh engine that is given all but the last token as one prompt."""
        last = greedy(30, logits_processors=[lambda _, logits: logits.index_fill(0, torch.tensor(tokens[-1]), 1000)])
        engine = Engine(model, speculative_config={"model": tmp_path, **config}, trace=tmp_path / "whole")
        engine.add_request("0", ids(tokens[:-1]), last)
        engine.step(), engine.step(), engine.close()
        return read_trace(tmp_path / "whole")[0]

    prompts = [ids(), {"prompt_embeds": model.model.embed_tokens.weight[PROMPT]}, ids(PROMPT[::-1] * 2)]
    for settings in ({"max_num_batched_tokens": 2}, {"max_num_batched_tokens": 3}, {"kv_cache_tokens": 64}, {}):
        lines = traced(tmp_path, model, config, prompts, [params, params, greedy(12)], **settings)
        assert {request for request, *_ in lines} == {0, 1, 2}
        for _, tokens, line in lines:
            assert all(line[key] == whole(*tokens)[key][: len(line["draft"])] for key in ("draft", "parents")), settings


@pytest.mark.parametrize("name", BOTH)
def test_a_prompt_that_comes_a_token_at_a_time_gives_the_same_drafts(name, tmp_path):
    # One request decodes with a whole draft, which leaves the other's prompt one row in each step.
    config, params = {"num_speculative_tokens": 3}, [greedy(14), greedy(12)]
    predict = make(name, tmp_path, **{"size": 3} if "z-lab" in name else {})
    lines = traced(tmp_path, target(), config, [ids([1]), ids()], params, max_num_batched_tokens=5)
    assert {request for request, *_ in lines} == {0, 1}
    assert all(line["draft"] == predict(tokens, line["draft"]).argmax(1).tolist() for _, tokens, line in lines)


@pytest.mark.parametrize("name", ["specforge", "speculators dflash"])
def test_every_acceptor_works_and_logprobs_keep_their_bits(name, tmp_path):
    make(name, tmp_path)
    params = SamplingParams(n=8, seed=0, temperature=4, max_tokens=40, logprobs=2, prompt_logprobs=1)
    plain, head = run(target(), params), {"model": tmp_path, "num_speculative_tokens": 4}
    for config in (head, sampled := head | SAMPLED, head | {"acceptance": "rejection"}):
        result = run(target(), params, speculative_config=config, max_num_batched_tokens=11)
        assert (result.outputs, result.prompt_logprobs) == (plain.outputs, plain.prompt_logprobs)
        assert result.speculation.accepted > 0 == result.speculation.proposer_faults
    synthetic = {"synthetic_acceptance_length": 3, "num_speculative_tokens": 3}
    for way, options in (("standard", {}), ("block", {}), ("synthetic", synthetic)):
        result = run(target(), params, speculative_config=sampled | {"rejection_sample_method": way, **options})
        assert result.speculation.accepted > 10 and result.speculation.proposer_faults == 0
        assert all(math.isfinite(output.cumulative_logprob) for output in result.outputs)


@pytest.mark.parametrize("name", BOTH)
def test_past_its_context_a_head_stops_drafting_and_up_to_the_targets_it_may_go_on(name, tmp_path, caplog):
    make(name, tmp_path, max_position_embeddings=20)
    for config, end in (({}, 20), ({"max_model_len": 48}, 48)):
        lines = traced(tmp_path, target(), config, [ids(), ids(PROMPT * 3)], greedy(None), max_model_len=48)
        assert end - 3 <= max(line["position"] + len(line["draft"]) for *_, line in lines) < end
        assert caplog.text.count("drafts only up to 20 tokens") == 1


@pytest.mark.parametrize("name", BOTH)
def test_a_head_that_is_hardly_ever_accepted_gets_one_warning_and_a_good_one_none(name, tmp_path, caplog):
    predict = make(name, tmp_path)
    llm = LLM(target(), speculative_config={"model": tmp_path})
    llm.generate([ids()] * 8, steered(predict, PROMPT, 3))
    assert not caplog.text
    LLM(target(), speculative_config={"model": tmp_path}).generate([ids()] * 3, greedy(60, logit_bias={0: 100}))
    assert caplog.text.count("Likely causes") == 1 and "layer_ids" in caplog.text


@pytest.mark.parametrize(
    ("build", "options", "config"),
    [
        (speculators_eagle3, {IDS: [0, 1]}, {"draft_sample_method": "probabilistic", "acceptance": "rejection"}),
        (speculators_eagle3, {IDS: [0, 1]}, {"tree_top_k": 2, "tree_depth": 2}),
        (speculators_dflash, {}, {}),
    ],
)
def test_a_head_is_captured_in_a_graph_and_drafts_the_same(build, options, config, tmp_path, request, caplog):
    model, layers = tiny("qwen3", num_hidden_layers=1, num_key_value_heads=1), {"num_key_value_heads": 1}
    layers |= (
        SLIDING | {"layer_types": ["sliding_attention"], "num_hidden_layers": 1} if build is speculators_dflash else {}
    )
    build(tmp_path, model, (0, 1), layers=layers, **options)
    prompts = [ids([4, 2]), {"prompt_embeds": model.model.embed_tokens.weight[PROMPT]}, ids([9])]
    arguments = (tmp_path, model, config | {"num_speculative_tokens": 2}, prompts, SamplingParams(seed=0, max_tokens=7))
    expected = traced(*arguments, device="cpu")
    request.getfixturevalue("gpu")
    assert traced(*arguments, device="cuda", max_num_seqs=4, kv_cache_tokens=128) == expected and not caplog.text
