"""forerun inside other programs: asyncio, bare tensors and transformers."""

import asyncio
import gc
import runpy
import sys
import weakref
from collections import Counter
from types import SimpleNamespace

import pytest
import torch
import transformers
from scipy import stats

import forerun
from forerun import AsyncEngine, ConfigError, Draft, RequestError, SamplingParams
from support import PROMPT, ROOT, WHOLE, build, greedy, ids, logits_of, read_trace, run, tiny

EXAMPLES = ROOT / "examples"
STARTS = ("Once upon a time", "Tides are")


async def last(stream):
    return [result async for result in stream][-1]


def test_async_requests_equal_solo_runs_and_one_that_is_dropped_is_freed():
    async def main():
        async with AsyncEngine(tiny(max_position_embeddings=100_000)) as engine:
            results = await asyncio.gather(*(last(engine.generate(ids([n]), greedy())) for n in range(5)))
            assert [one.outputs for one in results] == [run(tiny(), greedy(), ids([n])).outputs for n in range(5)]
            closed, aborted = (engine.generate(ids(), greedy(None, ignore_eos=True), name) for name in "ab")
            await anext(closed), await anext(aborted)
            with pytest.raises(RequestError, match="no unfinished request has"):
                await last(engine.generate(ids(), greedy(), "b"))
            assert (await engine.stats()).running == 2 and (await engine.stats()).kv_tokens_used > 0
            await closed.aclose(), await engine.abort("b")
            assert (await last(aborted)).outputs[0].finish_reason == "abort"
            assert (await engine.stats()).kv_tokens_used == 0
        with pytest.raises(forerun.EngineDeadError, match="closed"):
            await last(engine.generate(ids()))

    asyncio.run(main())
    with pytest.raises(ConfigError, match="unknown method"):
        AsyncEngine(tiny(), speculative_config={"method": "x"})


def test_bare_tensors_give_the_engines_seeded_tokens_and_logprobs():
    params = {"seed": 2, "temperature": 0.7, "top_k": 9, "logprobs": 2}
    expected = run(tiny(), SamplingParams(max_tokens=3, **params)).outputs[0]
    first, second, _ = expected.token_ids
    paths = [[], [first ^ 1], [first], [first, second], [first ^ 1, second]]
    logits = torch.stack([logits_of(tiny(), PROMPT + path)[-1] for path in paths]).expand(2, -1, -1)
    draft = Draft.from_lists([[first ^ 1, first, second, second], []], [[-1, -1, 1, 0], []])
    for acceptance in (None, "rejection", {"rejection_sample_method": "standard"}):
        tree, empty = forerun.verify(logits, draft, SamplingParams(**params), acceptance=acceptance, positions=[8, 8])
        assert (tree.token_ids, tree.path, empty.token_ids) == (expected.token_ids, [1, 2], [first])
        for ours, theirs in zip(tree.logprobs, expected.logprobs, strict=True):
            assert {t: v.logprob for t, v in ours.items()} == pytest.approx(
                {t: v.logprob for t, v in theirs.items()}, abs=1e-4
            )


@pytest.mark.parametrize("way", ["standard", "block"])
def test_bare_rejection_gives_the_targets_law_and_accepts_at_the_closed_form_rate(way):
    p, q, count = torch.tensor([0.6, 0.3, 0.1]), torch.tensor([0.2, 0.2, 0.6]), 3000
    tokens = torch.multinomial(q.expand(count, 3), 1, generator=torch.Generator().manual_seed(0))
    draft = Draft(tokens, torch.ones(count, dtype=torch.int64), probs=q.expand(count, 1, 3))
    options = {"acceptance": {"rejection_sample_method": way}, "positions": range(count)}
    kept = forerun.verify(p.log().expand(count, 2, 3), draft, SamplingParams(seed=0), **options)
    counts = Counter(one.token_ids[0] for one in kept)
    assert stats.chisquare([counts[token] for token in range(3)], [1800, 900, 300]).pvalue > 1e-3
    assert sum(len(one.path) for one in kept) / count == pytest.approx(0.5, abs=0.03)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"logits": torch.zeros(1, 2, 5)}, "does not fit"),
        ({"logits": torch.zeros(3, 5)}, "must be floats of shape"),
        ({"logits": torch.full((1, 3, 5), torch.nan)}, "NaN"),
        ({"sampling_params": SamplingParams(presence_penalty=1)}, "cannot honour 'presence_penalty'"),
        ({"sampling_params": SamplingParams(seed=1)}, "pass `positions`"),
        ({"acceptance": {"rejection_sample_method": "block"}}, "branches"),
        ({"acceptance": {"method": "ngram"}}, "unknown option 'method'"),
    ],
)
def test_bare_tensors_that_do_not_fit_are_refused(change, message):
    with pytest.raises(forerun.ForerunError, match=message):
        forerun.verify(**{"logits": torch.zeros(1, 3, 5), "draft": Draft.from_lists([[1, 2]], [[-1, -1]])} | change)


BATCH = {
    "input_ids": torch.tensor([PROMPT, [0] * 5 + PROMPT[:4]]),
    "attention_mask": torch.tensor([[1] * 9, [0] * 5 + [1] * 4]),
}


class StopsAt(transformers.StoppingCriteria):
    def __call__(self, input_ids, scores, **kwargs):
        return torch.tensor([input_ids.shape[1] >= 12, input_ids.shape[1] >= 17])


@pytest.mark.parametrize("family", ["llama", "gemma2"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"eos_token_id": list(range(3, 64, 4)), "pad_token_id": 0},
        {"eos_token_id": list(range(3, 64, 4)), "pad_token_id": 0, "min_new_tokens": 9, "repetition_penalty": 1.4},
        {"no_repeat_ngram_size": 2, "bad_words_ids": [[8], [60, 60]], "forced_eos_token_id": 3},
        {"stopping_criteria": [StopsAt()]},
        {"stopping_criteria": [StopsAt()], "eos_token_id": 63, "pad_token_id": 1},
        {"do_sample": True, "top_k": 1, "num_return_sequences": 2},
        {"input_ids": None, "inputs_embeds": torch.randn(2, 9, 40, generator=torch.Generator().manual_seed(0))},
    ],
    ids=lambda options: ",".join(options),
)
def test_custom_generate_returns_what_generate_does(family, options, tmp_path):
    model, given = tiny(family), {key: value for key, value in (BATCH | options).items() if value is not None}
    expected = model.generate(**given, max_new_tokens=25)
    settings = {"speculative_config": {"model": model, **WHOLE}, "trace": tmp_path / "trace"}
    ours = model.generate(
        **given, max_new_tokens=25, custom_generate=forerun.custom_generate, forerun_settings=settings
    )
    assert torch.equal(ours, expected)
    assert not options or not torch.equal(ours, model.generate(**BATCH, max_new_tokens=25)), "the options did nothing"
    assert any(line["draft"] for line in read_trace(tmp_path / "trace")), "no draft was verified"


def test_custom_generate_samples_by_the_config_and_by_torchs_seed():
    def sample(count, seed=0):
        torch.manual_seed(seed)
        options = {
            "do_sample": True,
            "temperature": 2.0,
            "top_k": 3,
            "num_return_sequences": count,
            "max_new_tokens": 1,
        }
        return (
            tiny().generate(torch.tensor([PROMPT]), custom_generate=forerun.custom_generate, **options)[:, -1].tolist()
        )

    best, counts = logits_of(tiny(), PROMPT)[-1].topk(3), Counter(sample(600))
    expected = (best.values.double() / 2).softmax(0) * 600
    assert stats.chisquare([counts[int(token)] for token in best.indices], expected).pvalue > 1e-3
    assert sample(20) == sample(20) != sample(20, seed=1)


def test_custom_generate_leaves_the_model_alone_follows_its_changes_streams_and_lets_it_go(tmp_path):
    model, pieces = build(), []
    streamer = SimpleNamespace(put=lambda tokens: pieces.append(tokens.view(2, -1)), end=lambda: pieces.append(None))
    settings = {"speculative_config": WHOLE, "trace": tmp_path / "trace"}
    ours = {"custom_generate": forerun.custom_generate, "forerun_settings": settings, "return_dict_in_generate": True}
    for _ in range(2):
        before = (
            {name: tensor.clone() for name, tensor in model.state_dict().items()},
            model.config.to_dict(),
            str(model),
        )
        pieces.clear()
        sequences = model.generate(**BATCH, max_new_tokens=40, streamer=streamer, **ours).sequences
        torch.testing.assert_close(model.state_dict(), before[0], atol=0, rtol=0)
        assert (model.config.to_dict(), str(model)) == before[1:] and pieces[-1] is None
        assert torch.equal(sequences, model.generate(**BATCH, max_new_tokens=40))
        assert torch.equal(torch.cat(pieces[:-1], 1), sequences) and any(
            line["draft"] for line in read_trace(tmp_path / "trace")
        )
        model.lm_head.weight.data *= -1
    gone = weakref.ref(model)
    del model
    gc.collect()
    assert gone() is None


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_beams": 2}, "beam search"),
        ({"assistant_model": tiny(seed=1)}, "assisted"),
        ({"return_dict_in_generate": True, "output_scores": True}, "output_scores"),
        ({"guidance_scale": 2.0}, "Guidance"),
        ({"encoder_repetition_penalty": 2.0}, "in a batch"),
        ({"past_key_values": transformers.DynamicCache()}, "past_key_values"),
        ({"position_ids": torch.arange(5, 14).expand(2, -1)}, "position_ids"),
        ({"attention_mask": BATCH["attention_mask"].flip(1)}, "padded on the right"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_custom_generate_refuses_what_it_cannot_honour(options, message):
    with pytest.raises(forerun.ForerunError, match=message):
        tiny().generate(**BATCH | options, max_new_tokens=3, custom_generate=forerun.custom_generate)


def example(name, folder, monkeypatch, capsys):
    """The lines that an example prints, and the model and tokenizer to check them with."""
    monkeypatch.setattr(sys, "argv", [name, folder])
    runpy.run_path(str(EXAMPLES / f"{name}.py"))
    loaders = (transformers.AutoModelForCausalLM, transformers.AutoTokenizer)
    return capsys.readouterr().out.splitlines(), *(loader.from_pretrained(folder) for loader in loaders)


def test_the_example_with_its_own_loop_prints_each_greedy_reply_twice(text_model, monkeypatch, capsys):
    printed, model, tokenizer = example("own_loop", text_model, monkeypatch, capsys)
    expected = []
    for question in ("Count to five.", "Name three rivers."):
        chat = [{"role": "user", "content": question}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")["input_ids"]
        reply = model.generate(prompt, max_new_tokens=24)[0, prompt.shape[1] :]
        expected.append(f"{question} {tokenizer.decode(reply, skip_special_tokens=True)!r}")
    assert sorted(printed[:2]) == sorted(printed[2:]) == expected


def test_the_example_on_bare_tensors_prints_the_models_own_token(text_model, monkeypatch, capsys):
    [printed], model, tokenizer = example("bare_tensors", text_model, monkeypatch, capsys)
    token = int(logits_of(model, tokenizer.encode("One, two, three,"))[-1].argmax())
    assert printed.startswith(f"0 of 17 accepted: {tokenizer.decode(token)!r} [{{{token}: ")


def test_the_example_in_transformers_prints_what_generate_gives(text_model, monkeypatch, capsys):
    printed, model, tokenizer = example("in_transformers", text_model, monkeypatch, capsys)
    outputs = (model.generate(torch.tensor([tokenizer.encode(text)]), max_new_tokens=24)[0] for text in STARTS)
    assert printed == [str([tokenizer.decode(output, skip_special_tokens=True) for output in outputs])]
