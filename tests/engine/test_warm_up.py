"""The model's own text: written bit by bit, kept on disk, and shown to proposers."""

import asyncio
import contextlib
import itertools
import shutil
import types
import zlib

import numpy as np
import pytest
import safetensors.numpy
import torch
from hybrids import HYBRIDS, hybrid

import forerun
from forerun import LLM, AsyncEngine, Engine
from forerun.core.engine import async_engine, warm_up_writer
from forerun.core.worker.model_runner import ModelRunner
from support import WHOLE, build, byte_tokenizer, drain, greedy, ids, logits_of, plugin, save, tiny


def warmed(model, cache, **settings):
    """The samples that a proposer is shown, if it must have them all before any request."""
    shown = []

    class Learner(forerun.Proposer):
        needs = forerun.Needs(warm_up=True)

        def warm_up(self, samples):
            shown.extend(samples)

    config, plugins = {"method": "learner"}, [plugin(learner=Learner)]
    with LLM(model, speculative_config=config, plugins=plugins, cache_dir=cache, **settings) as llm:
        assert llm.engine.stats.speculation.target_passes == llm.engine.stats.kv_tokens_used == 0
    return shown


def stamps(cache):
    return {path.name: path.stat().st_mtime_ns for path in cache.iterdir()}


def test_samples_hold_the_models_own_predictions_and_leave_no_trace(text_model, tmp_path):
    samples = warmed(text_model, tmp_path / "cache", trace=tmp_path / "trace", max_num_seqs=1, max_num_batched_tokens=9)
    assert sum(len(sample.likeliest) for sample in samples) >= 257 and not (tmp_path / "trace").read_text()
    for sample in samples[:3]:
        expected = logits_of(build(vocab_size=257), list(sample.tokens[:-1]))[sample.prompt_length - 1 :].softmax(1)
        for row, likeliest in zip(expected, sample.likeliest, strict=True):
            assert likeliest[0][0] == row.argmax()
            assert [chance for _, chance in likeliest] == pytest.approx(
                [float(row[token]) for token, _ in likeliest], abs=1e-4
            )


def test_it_is_written_once_for_each_model(text_model, tmp_path):
    first, before = warmed(text_model, cache := tmp_path / "cache"), stamps(cache)
    assert warmed(text_model, cache) == first and stamps(cache) == before
    assert warmed(shutil.copytree(text_model, tmp_path / "renamed"), cache) == first and stamps(cache) == before
    tuned, folder = build(vocab_size=257, eos_token_id=256), tmp_path / "model"
    for written in (2, 3):  # the same name and config, with other weights
        tuned.model.layers[1].mlp.down_proj.weight.data += 0.1
        assert warmed(save(folder, tuned, byte_tokenizer()), cache) != first and len(stamps(cache)) == written
    for written in (4, 5):
        tuned.model.norm.weight.data += 0.1
        assert warmed(tuned, cache, tokenizer=byte_tokenizer()) and len(stamps(cache)) == written


@pytest.mark.parametrize(
    "damage", [lambda data: b"", lambda data: data[:-9], lambda data: data[:-50] + bytes([data[-50] ^ 1]) + data[-49:]]
)
def test_a_damaged_file_is_written_again(text_model, tmp_path, damage, caplog):
    first = warmed(text_model, tmp_path)
    [path] = tmp_path.iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert warmed(text_model, tmp_path) == first == warmed(text_model, tmp_path)
    assert caplog.text.count("is damaged") == 1


def test_it_can_be_skipped_and_is_when_it_could_not_be_kept_or_has_no_tokenizer(text_model, tmp_path, caplog):
    assert not warmed(text_model, tmp_path, warm_up=False) and not warmed(tiny(), tmp_path) and not stamps(tmp_path)
    assert not caplog.text
    (tmp_path / "file").touch()
    assert not warmed(text_model, tmp_path / "file" / "cache") and "set cache_dir" in caplog.text


def slowly(monkeypatch, seconds):
    """Make each step of the writing seem to take so long."""
    clock = itertools.count(0, seconds)
    monkeypatch.setattr(warm_up_writer, "time", types.SimpleNamespace(monotonic=lambda: next(clock)))
    return clock


def test_a_slow_model_keeps_a_start_waiting_for_a_minute_and_only_once(text_model, tmp_path, monkeypatch):
    clock = slowly(monkeypatch, 3)
    first = warmed(text_model, tmp_path)
    assert first and warmed(text_model, tmp_path) == first and 55 <= next(clock) / 2 <= 60


def in_parts(parts, config=None):
    """Settings with a proposer that puts each part that it is shown in `parts`, and also any request."""

    class Learner(forerun.TokenProposer):
        needs = forerun.Needs(warm_up=True, warm_up_in_parts=True)

        def warm_up(self, samples):
            parts.append(samples)

        def prepare_request(self, arrival):
            assert arrival.params.greedy
            return True

        def guess(self, tokens, limit):
            return tokens[-1:]

    return {"speculative_config": {"method": "learner", **(config or {})}, "plugins": [plugin(learner=Learner)]}


def joined(parts):
    return [sample for part in parts for sample in part]


def test_a_first_start_runs_the_model_only_for_its_request(text_model, tmp_path, monkeypatch, cli):
    passes, forward = [], ModelRunner.forward
    monkeypatch.setattr(ModelRunner, "forward", lambda *arguments: passes.append(1) or forward(*arguments))
    LLM(text_model, cache_dir=tmp_path).generate("a", greedy(1))
    assert cli("generate", "--model", text_model, "--cache-dir", tmp_path, "--max-tokens", 1, "a")[0] == 0
    assert len(passes) == 2 and not stamps(tmp_path)


def test_later_starts_carry_on_until_there_is_enough_and_then_write_no_more(text_model, tmp_path, monkeypatch):
    slowly(monkeypatch, 1)
    earlier, finished, starts = [], False, 0
    while not finished:
        with LLM(text_model, cache_dir=tmp_path, **in_parts(parts := [])) as llm:
            assert joined(parts) == earlier
            finished, starts = llm.warm_up(seconds=25), starts + 1
        assert len(joined(parts)) > len(earlier)
        earlier = joined(parts)
    assert starts > 1 and len({one.tokens[: one.prompt_length] for one in earlier}) == len(earlier)
    before = stamps(tmp_path)
    with Engine(text_model, cache_dir=tmp_path, **in_parts(parts := [])) as engine:
        assert not engine.warm_up_step() and engine.warm_up()
    assert parts == [tuple(earlier)] and stamps(tmp_path) == before


def test_a_slow_model_stops_for_good_after_five_minutes(text_model, tmp_path, monkeypatch):
    clock = slowly(monkeypatch, 30)
    for seconds, finished in ((200, False), (None, True), (None, True)):
        with LLM(text_model, cache_dir=tmp_path) as llm:
            assert llm.warm_up(seconds) == finished
    assert next(clock) / 2 == 300


def test_a_file_of_the_first_release_opens_and_is_added_to(text_model, tmp_path):
    warmed(text_model, tmp_path)
    [path] = tmp_path.iterdir()
    tables = {
        "sizes": np.array([[2, 1]], np.int32),
        "tokens": np.array([5, 6, 7], np.int32),
        "likeliest": np.arange(7, 23, dtype=np.int32)[None],
        "probs": np.array([[0.5, 0.25] + [0] * 14], np.float32),
    }
    checksum = zlib.crc32(b"".join(f"{one.shape} {one.dtype}".encode() + one.tobytes() for one in tables.values()))
    safetensors.numpy.save_file(tables | {"checksum": np.array([checksum])}, path)
    stored = forerun.Sample((5, 6, 7), 2, (((7, 0.5), (8, 0.25)),))
    assert warmed(text_model, tmp_path) == [stored]
    assert LLM(text_model, cache_dir=tmp_path).warm_up()
    first, *others = warmed(text_model, tmp_path)
    assert first == stored and others


@pytest.mark.parametrize("name", ["llama", "mistral", "qwen3_5_text"])
def test_writing_between_requests_changes_no_answer_count_trace_or_cached_prefix(name, tmp_path):
    options = {"mistral": {"sliding_window": 21}}.get(name, {})
    model = (hybrid if name in HYBRIDS else build)(name, vocab_size=257, eos_token_id=256, **options)
    settings = {"tokenizer": byte_tokenizer(), "max_model_len": 128, "max_num_seqs": 3, "kv_cache_tokens": 384}

    def run(steps):
        seen, trace = [], tmp_path / f"trace {steps}"
        with Engine(model, trace=trace, **settings, **in_parts(parts := [], WHOLE)) as engine:
            for turn in range(3):
                before = engine.stats
                assert all(engine.warm_up_step() for _ in range(steps)) and engine.stats == before
                engine.add_request(str(turn), ids([*range(70), turn]), greedy(6, logprobs=1))
                assert not engine.warm_up_step() and not engine.warm_up()
                result = drain(engine)[str(turn)]
                seen.append((result.outputs, result.num_cached_tokens, vars(engine.stats) | {"phase_seconds": 0}))
        assert bool(parts) == bool(steps) and seen[-1][1] and not result.speculation.proposer_faults
        return seen, len(trace.read_text().splitlines())

    assert run(0) == run(20)


def test_an_idle_async_engine_writes_and_a_busy_one_does_not(text_model, tmp_path, monkeypatch):
    async def use(engine):
        reply = [result async for result in engine.generate("a", greedy(8))][-1]
        assert not engine._engine._writer.seconds
        monkeypatch.setattr(async_engine, "_QUIET_SECONDS", 0.01)
        pause = 0.02
        while not engine._engine._warm_up_state.finished:  # with requests and readings of the counts in between
            assert [result async for result in engine.generate("a", greedy(8))][-1].outputs == reply.outputs
            await asyncio.sleep(pause := pause * 2)
            assert (await engine.stats()).kv_tokens_used == 0

    monkeypatch.setattr(async_engine, "_QUIET_SECONDS", 1000)
    with contextlib.closing(AsyncEngine(text_model, cache_dir=tmp_path, **in_parts(parts := [], WHOLE))) as engine:
        asyncio.run(asyncio.wait_for(use(engine), 100))
    assert joined(parts) == warmed(text_model, tmp_path)


def test_a_fault_in_the_writing_or_in_a_learner_costs_no_request(text_model, tmp_path, caplog):
    with LLM(text_model, chat_template="{{ raise_exception('no') }}") as llm:
        assert not llm.warm_up() and not llm.warm_up() and llm.generate("a", greedy(2))[0].outputs[0].token_ids
    with LLM(text_model, **in_parts(None)) as llm:
        assert llm.warm_up() and llm.generate("a", greedy(2))[0].outputs[0].token_ids
        with pytest.raises(forerun.ConfigError, match="0 or more"):
            llm.warm_up(-1)
    assert caplog.text.count("the warm-up stops") == caplog.text.count("failed in warm_up()") == 1
    with pytest.raises(ValueError, match="set warm_up too"):
        forerun.Needs(warm_up_in_parts=True)


def test_the_command_writes_for_later_starts_and_shows_no_bar_without_a_terminal(
    text_model, tmp_path, cli, monkeypatch
):
    monkeypatch.setattr(warm_up_writer, "_QUIET_SECONDS", 0)
    command = ["warm-up", "--model", text_model, "--cache-dir"]
    code, out, err = cli(*command, tmp_path)
    before = stamps(tmp_path)
    tokens = sum(len(sample.likeliest) for sample in warmed(text_model, tmp_path))
    assert (code, out, err) == (0, f"Warm-up: {tokens} tokens, finished\n", "") and stamps(tmp_path) == before
    assert "a proposer that learns" in cli(*command, tmp_path, "--spec-method", "ngram")[2]
    assert cli(*command, next(tmp_path.iterdir()) / "below")[0] == 1


def test_recycle_drafts_better_for_it_and_the_text_is_the_same(tmp_path):
    model = build(vocab_size=257)
    with torch.no_grad():  # a token then mostly decides the next, so a little text teaches a lot
        model.model.embed_tokens.weight *= 30
        model.lm_head.weight[40:] = 0
        model.lm_head.weight *= 3
    folder, config = save(tmp_path, model, byte_tokenizer()), {"method": "recycle", **WHOLE}
    llms = [LLM(folder, speculative_config=config, warm_up=on) for on in (False, True)]
    cold, warm = (llm.warm_up() and llm.generate("a", greedy(12))[0] for llm in llms)
    assert warm.outputs == cold.outputs and warm.speculation.accepted > cold.speculation.accepted
