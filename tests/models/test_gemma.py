"""Gemma 3 and 4 on the native back end, against transformers and against plain decoding."""

import random

import pytest
import torch
from gemmas import GEMMAS, gemma
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from forerun import LLM, Engine, RequestError, SamplingParams
from forerun.core.attention.buffers import InputBuffers, Segment
from forerun.core.attention.kv_cache import BlockTable, PagedKV
from forerun.core.config.settings import load_settings
from forerun.core.loader.checkpoint import Checkpoint
from forerun.core.models.native.families import describe
from forerun.core.models.native.model import NativeModel
from forerun.core.registry.plugin_set import load_target
from support import PLAIN, PROMPT, Oracle, assert_matches, baseline, drain, greedy, ids, oracle, plugin, run, save

LONG = PROMPT * 2 + [1, 2]


@pytest.mark.parametrize("name", GEMMAS)
def test_logprobs_are_transformers_past_the_window_and_the_chunk(name, tmp_path, caplog):
    model = gemma(name)
    answer = baseline(model, LONG, 16)[0]
    assert len(set(answer)) > 3 and describe(Checkpoint(model, None))
    for source, kernels in ((save(tmp_path, model), "cpu"), (model, "reference")):
        drafting = oracle(answer, 6, trees=True)
        result = run(source, greedy(16, logprobs=3), ids(LONG), kernels=kernels, max_num_batched_tokens=13, **drafting)
        assert result.speculation.accepted > 3
        assert_matches(result, model, LONG, 16)
    assert not [record for record in caplog.records if record.name == "forerun"]


@pytest.mark.parametrize("name", GEMMAS)
def test_trees_chunks_batches_preemption_and_cache_hits_change_no_bit(name):
    rng, model = random.Random(name), gemma(name)
    stem = [rng.randrange(64) for _ in range(35)]
    prompts = {str(n): ids([*stem[:n], n]) for n in (35, 34, 20, 6, 1)}
    params = SamplingParams(seed=3, max_tokens=24, logprobs=3)
    with LLM(model, speculative_config=PLAIN, max_num_seqs=1, enable_prefix_caching=False) as solo:
        expected = {key: solo.generate(prompt, params)[0].outputs for key, prompt in prompts.items()}
    drafting = oracle({(key, 0): one[0].token_ids for key, one in expected.items()}, 6, right=None, trees=True)
    with Engine(model, max_num_batched_tokens=16, kv_cache_tokens=96, **drafting) as engine:
        hits = 0
        for batch in (["35"], ["34"], prompts):
            for key in batch:
                engine.add_request(key, prompts[key], params)
            for key, result in drain(engine).items():
                assert result.outputs == expected[key]
                hits += result.num_cached_tokens
        assert hits and engine.stats.preemptions and engine.stats.speculation.accepted


class Scripted(Oracle):
    """In turn: three right tokens behind a wrong sibling, no draft, and only wrong tokens."""

    turn = -1

    def draft(self, slot, position, limit):
        self.turn += 1
        truth = [*self.options.answers[position + 1 - self.admissions[slot].prompt_length :], 0, 0, 0][:3]
        wrong = [(token + 1) % 64 for token in truth]
        tokens, parents = [([wrong[0], *truth], [-1, -1, 1, 2]), ([], []), (wrong, [-1, 0, 1])][self.turn % 3]
        return tokens[:limit], parents[:limit]


@pytest.mark.parametrize("name", ["3", "4 with everything"])
def test_accepting_three_then_no_draft_then_rejecting_all_changes_no_bit(name):
    prompt, params = ids(PROMPT[:5]), SamplingParams(seed=1, max_tokens=40, logprobs=2)  # one longer than the draft
    expected = run(gemma(name), params, prompt).outputs
    drafting = oracle(expected[0].token_ids, 4, trees=True) | {"plugins": [plugin(oracle=Scripted)]}
    result = run(gemma(name), params, prompt, **drafting)
    assert result.outputs == expected and result.speculation.accepted >= 15


@pytest.mark.parametrize("name", ["3", "4 with everything"])
@torch.no_grad()
def test_plugins_get_the_embeddings_taps_norm_and_uncapped_head_of_transformers(name):
    model, tokens = gemma(name), torch.tensor(PROMPT)
    target = load_target(load_settings(None, {"model": model, "device": "cpu"}))
    ours, blocks = target.model, BlockTable(2, 1, 16, torch.device("cpu"))
    assert type(ours.causal_lm) is NativeModel
    blocks.reserve(0, 16)
    inputs = InputBuffers(16, 0, blocks, target.kernels).fill([Segment(0, 0, PROMPT)])
    kv, logits = PagedKV(ours.kv_layers, blocks, target.kernels), torch.empty(len(PROMPT), 64)
    taps = ours.causal_lm.forward(inputs, kv, None, logits, (0, 1, 3, 4))
    states = [one[0] for one in model(tokens[None], output_hidden_states=True).hidden_states]
    found = [ours.embed(tokens), taps[0], taps[1], taps[3], ours.final_norm(taps[4]), ours.head(states[4])]
    assert_close(found, [states[0], *states[:2], *states[3:], model.lm_head(states[4])], atol=2e-4, rtol=1e-4)
    assert torch.equal(ours.embed(tokens, raw=True), model.model.embed_tokens.weight[tokens])


def test_prompt_embeds_are_the_scaled_ones_and_cannot_stand_for_per_layer_embeddings():
    model, params = gemma("4 unified"), greedy(8, logprobs=2)
    embeds = {"prompt_embeds": model.model.embed_tokens(torch.tensor(PROMPT)).detach()}
    assert run(model, params, embeds).outputs == run(model, params).outputs
    with pytest.raises(RequestError, match="pass prompt_token_ids"):
        run(gemma("4 small"), params, embeds)


def test_the_unused_keys_that_a_sharing_layer_stores_draw_no_warning(tmp_path, caplog):
    save(tmp_path, gemma("4 small"))
    path = tmp_path / "model.safetensors"
    tensors = {name: one.clone() for name, one in load_file(path).items()}
    save_file(tensors | {"model.layers.3.self_attn.k_proj.weight": torch.ones(32, 40)}, path)
    run(tmp_path, greedy(1))
    assert not [record for record in caplog.records if record.name == "forerun"]


def test_two_ranks_give_the_bits_of_one():
    model, params = gemma("4 with everything"), SamplingParams(seed=1, max_tokens=20, logprobs=3)
    expected = run(model, params, ids(LONG)).outputs
    drafting = oracle(expected[0].token_ids, trees=True, right=None)
    settings = {"tensor_parallel_size": 2, "max_num_batched_tokens": 13, "device": "cpu"}
    assert run(model, params, ids(LONG), **settings, **drafting).outputs == expected
