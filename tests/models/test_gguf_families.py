"""GGUF files of hybrids, mixtures of experts and Gemmas are the models that they were converted from."""

from pathlib import Path

import pytest
import torch

from forerun import LLM, CheckpointInfo, ModelError
from forerun.core.loader.checkpoint import Checkpoint
from forerun.kernels.quantised import Quantised
from gguf_families import MODELS, model_of, write_family
from support import PLAIN, PROMPT, greedy, ids, logits_of, oracle, read_trace, run, save

LONG = PROMPT + PROMPT[::-1]


def logprobs(path, **settings):
    result = run(path, greedy(1, prompt_logprobs=0), ids(LONG), max_model_len=32, **settings)
    return torch.tensor([row[token].logprob for row, token in zip(result.prompt_logprobs[1:], LONG[1:], strict=True)])


def distance(path, model):
    expected = logits_of(model, LONG).log_softmax(1)[range(len(LONG) - 1), LONG[1:]]
    return float((logprobs(path) - expected).abs().max())


@pytest.mark.parametrize("name", MODELS)
def test_each_family_gives_the_logprobs_of_transformers_whether_its_tensors_are_joined_or_not(name, tmp_path, caplog):
    apart, joined = (write_family(tmp_path / f"{one}.gguf", name, joined=one) for one in (False, True))
    assert distance(apart, model_of(name)) < 1e-3 and not [one for one in caplog.records if one.name == "forerun"]
    one, other = ({key: read() for key, read in Checkpoint(path, None).tensors().items()} for path in (apart, joined))
    torch.testing.assert_close(one, other, atol=0, rtol=0)


@pytest.mark.parametrize(("name", "kind"), [("qwen35moe", "Q8_0"), ("qwen3next", "Q4_0"), ("gpt-oss", "MXFP4")])
def test_experts_and_reordered_heads_stay_quantised_and_drafts_change_no_bit(name, kind, tmp_path):
    path = write_family(tmp_path / "a.gguf", name, kind, joined=True)
    matrices = [read() for key, read in Checkpoint(path, None).tensors().items() if "proj" in key and "weight" in key]
    assert len(matrices) > 40 and all(isinstance(one, Quantised) for one in matrices)
    expected = logprobs(write_family(tmp_path / "b.gguf", name, kind, widened=True))
    torch.testing.assert_close(logprobs(path, kernels="reference"), expected, atol=1e-3, rtol=0)
    assert (logprobs(path) - expected).abs().median() < 0.25  # a CPU rounds the activations
    plain = run(path, greedy(12, logprobs=2), max_model_len=32).outputs
    drafted = run(path, greedy(12, logprobs=2), max_model_len=32, **oracle(plain[0].token_ids, 6, trees=True))
    assert drafted.outputs == plain and drafted.speculation.accepted


def test_the_last_block_is_the_mtp_head(tmp_path):
    state, generator = model_of("qwen35").state_dict(), torch.Generator().manual_seed(0)
    head = {key.replace("model.layers.1.", "mtp.layers.0."): state[key].clone() for key in state if ".layers.1." in key}
    shapes = {"fc": (64, 128), "norm": (64,), "pre_fc_norm_embedding": (64,), "pre_fc_norm_hidden": (64,)}
    head |= {f"mtp.{key}.weight": torch.randn(shape, generator=generator) / 5 for key, shape in shapes.items()}
    path = write_family(tmp_path / "a.gguf", "qwen35", head=head)
    found = {key: read() for key, read in Checkpoint(path, None).tensors().items()}
    torch.testing.assert_close(found, dict(state) | head)
    assert CheckpointInfo(path).config["num_hidden_layers"] == 3 and distance(path, model_of("qwen35")) < 1e-3
    folder = save(tmp_path / "original", model_of("qwen35"), state_dict=dict(state) | head)
    config = {"method": "mtp", "num_speculative_tokens": 2}
    for one in (path, folder):
        run(one, greedy(8), speculative_config=config, trace=f"{one}.trace")
    ours, theirs = ([line["draft"] for line in read_trace(Path(f"{one}.trace"))] for one in (path, folder))
    assert ours == theirs and any(ours)
    rounded = write_family(tmp_path / "b.gguf", "qwen35", "Q8_0", head=head)
    counts = run(rounded, greedy(8), speculative_config=config).speculation
    assert counts.drafted > 0 == counts.proposer_faults


def test_a_list_of_recurrent_layers_goes_before_their_interval(tmp_path):
    keys = {"qwen35.full_attention_interval": 4, "qwen35.attention.recurrent_layers": [True, False, True]}
    path = write_family(tmp_path / "a.gguf", "qwen35", keys=keys)
    assert CheckpointInfo(path).config["layer_types"] == model_of("qwen35").config.layer_types


@pytest.mark.parametrize(
    ("name", "keys", "message"),
    [
        ("qwen35", {"prism.hadamard.version": 1}, "Hadamard"),
        ("qwen35", {"qwen35.ssm.inner_size": 48}, "in a shape that its metadata rule out"),
        ("qwen35", {"qwen35.attention.recurrent_layers": [True]}, "no valid qwen35.attention.recurrent_layers"),
        ("qwen35", {"qwen35.nextn_predict_layers": 3}, "no valid qwen35.block_count"),
        ("qwen3moe", {"qwen3moe.expert_gating_func": 2}, "another kind of router"),
        ("qwen3moe", {"qwen3moe.expert_weights_scale": 2.5}, "scaled experts"),
        ("lfm2", {"lfm2.attention.sliding_window": 8}, "sliding attention"),
        ("gemma4, small", {"gemma4.rope.dimension_count_swa": 8}, "RoPE on a part of each head"),
    ],
)
def test_a_variant_that_would_run_wrongly_is_refused(name, keys, message, tmp_path):
    with pytest.raises(ModelError, match=message):
        LLM(write_family(tmp_path / "a.gguf", name, keys=keys), speculative_config=PLAIN)
