"""forerun inside other programs: asyncio, bare tensors, transformers and vLLM."""

import asyncio
import gc
import random
import runpy
import sys
import weakref
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from scipy import stats

import forerun
from forerun import AsyncEngine, ConfigError, Draft, RequestError, SamplingParams
from support import PROMPT, ROOT, WHOLE, build, greedy, ids, logits_of, plugin, read_trace, run, tiny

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


def in_vllm(**given):
    return forerun.VllmProposer(
        SimpleNamespace(
            model_config=SimpleNamespace(model="m", max_model_len=60, get_vocab_size=lambda: 64),
            speculative_config=SimpleNamespace(num_speculative_tokens=3),
            scheduler_config=SimpleNamespace(max_num_seqs=4),
            additional_config={"forerun": given},
        )
    )


def test_in_vllm_each_row_is_drafted_from_its_own_text_as_rows_move_come_and_go(caplog):
    def expected(tokens):
        first = tokens.index(tokens[-1]) + 1
        return tokens[first:][: min(3, max(59 - len(tokens), 0))]

    rng, texts = random.Random(0), []
    proposer = in_vllm(speculative_config={"method": "ngram", "prompt_lookup_max": 1})
    proposer.load_model(None)
    for _ in range(300):
        texts = [text for text in texts if len(text) < 56 and rng.random() > 0.03]
        texts += [[1] * rng.randint(8, 9) for _ in range(rng.randint(0, 4 - len(texts)))]
        rng.shuffle(texts)
        sampled, table = (
            [rng.choices(range(4), k=rng.choice([0, 1, 1, 1, 4])) for _ in texts],
            np.full((4, 60), 9, np.int32),
        )
        for row, (text, new) in enumerate(zip(texts, sampled, strict=True)):
            text += new
            table[row, : len(text)] = text
        drafts = proposer.propose(sampled, np.array([*map(len, texts), 0]), table, slot_mappings=None)
        assert drafts == [expected(text) if new else [] for text, new in zip(texts, sampled, strict=True)]
    assert not caplog.text


def test_in_vllm_a_tree_becomes_a_chain_and_what_needs_more_than_tokens_is_refused():
    assert in_vllm().propose([[2]], [11], np.array([[1, 2, 3, 4, 5, 0, 2, 7, 0, 1, 2]])) == [[3, 4, 5]]
    for config, message in (
        ({"method": "recycle"}, "needs likeliest"),
        ({"method": "draft_model", "model": tiny()}, "cannot load a model"),
        ({"acceptance": "rejection"}, "judges it"),
    ):
        with pytest.raises(ConfigError, match=message):
            in_vllm(speculative_config=config)


@pytest.mark.parametrize("method", ["add", "observe", "propose", "remove"])
def test_in_vllm_a_proposers_failure_on_one_request_leaves_the_others_their_drafts(
    method, tmp_path, monkeypatch, caplog
):
    (tmp_path / "fussy-1.dist-info").mkdir()
    (tmp_path / "fussy-1.dist-info/METADATA").write_text("Name: fussy\nVersion: 1\n")
    (tmp_path / "fussy-1.dist-info/entry_points.txt").write_text("[forerun]\nfussy = fussy\n")
    monkeypatch.syspath_prepend(tmp_path)

    class Fussy(forerun.Proposer):
        """Repeats the last token, but fails on the request whose prompt has two tokens."""

        bad = None

        def check(self, called, slots):
            assert called != method or self.bad not in slots

        def add(self, admission):
            self.bad = admission.slot if admission.prompt_length == 2 else self.bad
            self.check("add", [admission.slot])

        def observe(self, observation):
            self.check("observe", [span.slot for span in observation.spans])

        def propose(self, proposal):
            self.check("propose", proposal.slots)
            return Draft.from_lists([token] for token in proposal.last_tokens)

        def remove(self, slot):
            self.check("remove", [slot])

    monkeypatch.setitem(sys.modules, "fussy", plugin(fussy=Fussy))
    proposer = in_vllm(speculative_config={"method": "fussy"})
    table = np.array([[1, 5, 8, 0, 0], [2, 2, 6, 0, 0], [3, 3, 3, 7, 9]])
    assert proposer.propose([[5], [6], [7]], [2, 3, 4], table) == [[5], [6] * (method == "remove"), [7]]
    assert proposer.propose([[8], [9]], [3, 5], table[[0, 2]]) == [[8], [9]]
    assert f"failed in {method}()" in caplog.text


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
