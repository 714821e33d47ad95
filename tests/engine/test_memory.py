"""Random weights, and the share of memory that an engine takes."""

import json
import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from forerun import LLM, Engine, ModelError, SamplingParams
from forerun.core.worker.memory import Demand
from support import PROMPT, drain, greedy, ids, run, tiny


@pytest.mark.parametrize("family", ["qwen3", "gemma2"])
def test_random_weights_need_only_a_config_and_measure_a_drafter_that_is_not_there(family, tmp_path, caplog):
    tiny(family).config.save_pretrained(tmp_path)
    (tmp_path / "model.safetensors").write_text("never to be fetched or opened")
    rates = {"acceptance": "synthetic", "synthetic_acceptance_length": 3, "num_speculative_tokens": 4}
    for model, proposer in ((tmp_path, {"method": "filler"}), (tiny(family).config, {"model": tmp_path})):
        result = run(model, greedy(31, logprobs=2), load_format="dummy", speculative_config=proposer | rates)
        assert result.speculation.tokens_per_pass == 3 and result.outputs[0].text == ""
        assert all(len({entry.logprob for entry in row.values()}) > 1 for row in result.outputs[0].logprobs)
    assert "are random" in caplog.text


def test_random_weights_take_the_configs_dtype_and_refuse_to_replace_a_models_own(tmp_path):
    config = tiny().config.to_dict() | {"dtype": "bfloat16"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    stored, named = (run(tmp_path, greedy(logprobs=1), load_format="dummy", dtype=x) for x in ("auto", "bfloat16"))
    assert stored == named != run(tiny().config, greedy(logprobs=1), load_format="dummy")
    with pytest.raises(ModelError, match="pass the model's config"):
        LLM(tiny(), load_format="dummy")
    with pytest.raises(ModelError, match="a config has no weights"):
        LLM(tiny().config)


def cache_bytes(share, **settings):
    config = tiny(vocab_size=50_000, max_position_embeddings=2**20).config
    with Engine(config, load_format="dummy", gpu_memory_utilization=share, **settings) as engine:
        return engine.stats.kv_tokens_total * engine.stats.kv_bytes_per_token


def test_the_cache_gets_what_the_share_leaves_after_the_verifiers_buffers(gpu):
    step = 2**28 / torch.cuda.mem_get_info()[1]
    settings = {"device": "cuda", "max_num_seqs": 32, "speculative_config": {"num_speculative_tokens": 1}}
    small, large = (cache_bytes(steps * step, **settings) for steps in (6, 7))
    assert large - small == pytest.approx(2**28, rel=0.02)
    # Each more node is a row of logits for every request, both raw and processed.
    settings["speculative_config"] = {"num_speculative_tokens": 4}
    assert small - cache_bytes(6 * step, **settings) > 32 * 3 * 2 * 50_000 * 4
    with pytest.raises(
        ModelError, match=r"gpu_memory_utilization=.* a step [\d.]+ GB; raise it, or lower max_num_seqs"
    ):
        cache_bytes(step, **settings)
    with pytest.raises(ModelError, match="lower kv_cache_tokens, or raise gpu_memory_utilization"):
        cache_bytes(6 * step, kv_cache_tokens=2**21, **settings)


def test_on_a_cpu_the_share_is_of_its_memory():
    psutil = pytest.importorskip("psutil")
    assert 2**28 < cache_bytes(2**30 / psutil.virtual_memory().total, max_num_seqs=4) < 2**30


class Peak(TorchDispatchMode):
    """The most bytes that were alive at once in the tensors that operations made."""

    def __init__(self):
        super().__init__()
        self.alive, self.peak = weakref.WeakSet(), 0

    def __torch_dispatch__(self, op, _, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        given, made = (
            {x.untyped_storage() for x in tree_leaves(v) if torch.is_tensor(x)} for v in ((args, kwargs), result)
        )
        self.alive |= made - given
        self.peak = max(self.peak, sum(storage.nbytes() for storage in self.alive))
        return result


@pytest.mark.parametrize("method", ["greedy", "probabilistic"])
def test_the_largest_step_with_logprobs_stays_within_what_was_set_aside(method):
    requests, nodes, size = 16, 7, 20_000
    model, rows = tiny(vocab_size=size), requests * (nodes + 1)
    config = {"model": model, "num_speculative_tokens": nodes, "draft_sample_method": method}
    engine = Engine(
        model,
        max_num_seqs=requests,
        max_num_batched_tokens=rows,
        speculative_config=config | {"rejection_sample_method": "block"},
    )
    for request in range(requests):
        engine.add_request(
            str(request), ids(PROMPT), SamplingParams(top_p=0.9, max_tokens=30, logprobs=20, prompt_logprobs=20)
        )
    with Peak() as watch:
        drain(engine)
    lasting = (2 * rows + requests * nodes * (method != "greedy")) * size * 4
    demand = Demand(rows, rows, requests, nodes, method != "greedy", 40, size, 4)
    assert rows * size * 4 <= watch.peak <= demand.working_bytes(torch.device("cpu")) - lasting
