"""Work and memory as a feature store grows. They are counted, not timed."""

import gc
import itertools
import os
import random
import shutil
from types import SimpleNamespace

import pytest
import torch
from tqdm import tqdm

import forerun
from forerun.training.train.corpus import Corpus, Cursor

MODEL = forerun.ModelIdentity(name="m", weight_version="w", config_digest="c", tokenizer_digest="t")
TEACHER = SimpleNamespace(identity=MODEL, output=torch.empty(1000, 64))


def add(writer, tokens, prompt_length=2):
    """Each state is filled with the token at its position, so that a row from elsewhere shows."""
    states = torch.tensor(tokens[:-1]).float()[:, None].expand(-1, 64)
    return writer.add(tokens, prompt_length, states, states[prompt_length - 1 :])


def size(folder):
    return sum(path.stat().st_size for path in folder.rglob("batch-*"))


def test_a_batch_costs_the_same_however_many_the_store_holds(tmp_path, monkeypatch):
    looks, stat = [], os.stat
    monkeypatch.setattr(os, "stat", lambda *given, **named: looks.append(None) or stat(*given, **named))
    with forerun.FeatureWriter(tmp_path, MODEL, [0], max_size=10**9) as writer:
        costs = []
        for _ in range(30):
            looks.clear()
            add(writer, [1, 2, 3]), writer.flush()
            costs.append(len(looks))
        assert costs[-1] == costs[2] > 0 and writer.byte_count == size(tmp_path)


def test_a_writer_counts_what_others_add_and_what_is_deleted(tmp_path):
    def writer():
        return forerun.FeatureWriter(tmp_path, MODEL, [0], max_size=20_000)

    with writer() as first:
        with writer() as second:
            while add(second, [1, 2, 3]):
                second.flush()
        [others] = {batch.path.parents[1] for batch in forerun.read_features(tmp_path)}
        assert add(first, [1, 2, 3])
        first.flush()
        assert first.byte_count == size(tmp_path) > 15_000
        shutil.rmtree(others)
        assert add(first, list(range(20)))


def corpus_of(folder, sequences, max_length=2048):
    with forerun.FeatureWriter(folder, MODEL, [0], dtype="float32") as writer:
        for number, tokens in enumerate(sequences):
            add(writer, tokens)
            if number % 50 == 49:
                writer.flush()
    return Corpus(folder, TEACHER, needs_taps=True, max_length=max_length, hold_out=True, bar=tqdm(disable=True))


def bytes_of_states():
    tensors = (one for one in gc.get_objects() if type(one) is torch.Tensor and one.shape[-1:] == (64,))
    return sum(one.nbytes for one in tensors if not one.is_meta)


def test_training_holds_no_more_of_a_store_than_it_is_using_and_notices_a_change(tmp_path):
    rng = random.Random(0)
    before = bytes_of_states()
    corpus = corpus_of(tmp_path, [rng.choices(range(1000), k=rng.randint(4, 60)) for _ in range(150)], max_length=24)
    stream = corpus.stream(0, Cursor())
    for example in itertools.chain(itertools.islice(stream, 100), corpus.held_out):
        assert torch.equal(example.hidden[:-1, 0, 0], example.tokens[:-1].float())
        assert torch.equal(example.final[:, 0], example.tokens[example.supervised].float())
    assert bytes_of_states() - before < size(tmp_path) / 20
    for payload in tmp_path.rglob("*.safetensors"):
        payload.write_bytes(b"other")
    with pytest.raises(forerun.FeatureError, match="has changed"):
        next(stream)


def test_little_is_held_out_even_if_few_prompts_have_all_the_replies(tmp_path):
    corpus = corpus_of(tmp_path, [[number % 2, 1, *range(500)] for number in range(60)])
    held, trained = list(corpus.held_out), list(corpus.in_order())
    assert 8192 - 500 < sum(len(one.final) for one in held) <= 8192 + 500 and len(trained) == 30
    assert {int(one.tokens[0]) for one in held}.isdisjoint(int(one.tokens[0]) for one in trained)
