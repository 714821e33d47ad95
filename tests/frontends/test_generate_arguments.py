"""Each argument of transformers' `generate` gives with `custom_generate` what it gives without, or is refused."""

import functools

import pytest
import torch
import transformers

import forerun
from support import WHOLE, byte_tokenizer, tiny

TOKENIZER = byte_tokenizer()
TOKENIZER.pad_token = TOKENIZER.bos_token = TOKENIZER.eos_token
MODEL = tiny(vocab_size=257, eos_token_id=256, pad_token_id=256)
BATCH = dict(TOKENIZER(["hello there", "ab"], return_tensors="pt", padding=True, padding_side="left"))
WIDTH = len("hello there")
# The model drafts for itself, so every stop falls within a run of accepted tokens.
SETTINGS = {"speculative_config": {"model": MODEL, **WHOLE}}
# Only the letters a to h are written, so that any stop string is text that the tokenizer can show.
USUAL = {"max_new_tokens": 30, "sequence_bias": [[[token], 50.0] for token in TOKENIZER.encode("abcdefgh")]}


def ours(**options):
    return MODEL.generate(**options, custom_generate=forerun.custom_generate, forerun_settings=SETTINGS)


@functools.cache
def plain():
    return MODEL.generate(**BATCH, **USUAL)


@pytest.mark.parametrize("rows", [1, 2])
def test_stop_strings_end_each_row_where_they_do_in_transformers(rows):
    first, second = TOKENIZER.batch_decode(plain()[:, WIDTH:])
    given = {name: tensor[:rows] for name, tensor in BATCH.items()} | USUAL | {"tokenizer": TOKENIZER}
    for stops in (first[5:8], [first[9:12], second[3:6], "zz"], ["there" + first[:2], "ab" + second[:3]]):
        expected = MODEL.generate(**given, stop_strings=stops)
        assert torch.equal(ours(**given, stop_strings=stops), expected) and not torch.equal(expected, plain()[:rows])
    # They may be in a config, the function may be wrapped, and the limit may lie past the context.
    config = transformers.GenerationConfig(stop_strings=stops, max_new_tokens=500)
    wrapped = functools.partial(forerun.custom_generate, forerun_settings=SETTINGS)
    del given["max_new_tokens"]
    assert torch.equal(MODEL.generate(**given, generation_config=config, custom_generate=wrapped), expected)


def spell_the_row(row, tokens):
    """Like a trie, it knows no way on from a wrong token."""
    word, written = [70 + row, 70 + row, 75, 256], tokens[WIDTH:].tolist()
    return [word[min(len(written), 3)]] if written[:4] == word[: len(written)] else []


@pytest.mark.parametrize(
    "options",
    [
        {"prefix_allowed_tokens_fn": spell_the_row},
        {"token_healing": True, "tokenizer": TOKENIZER},
        {"max_time": 0.0},
        {"max_new_tokens": None, "max_length": 17},
        {"exponential_decay_length_penalty": (3, 3.0)},
        {"suppress_tokens": [64, 65], "begin_suppress_tokens": [66, 67, 68], "renormalize_logits": True},
        {"do_sample": True, "typical_p": 1e-5},
        {"watermarking_config": transformers.WatermarkingConfig(bias=5.0)},
    ],
    ids=lambda options: ",".join(options),
)
def test_what_changes_the_tokens_changes_them_alike(options):
    given = BATCH | USUAL | {"max_new_tokens": 12} | options
    assert torch.equal(ours(**given), MODEL.generate(**given))


@pytest.mark.parametrize(
    "options",
    [
        {"prompt_lookup_num_tokens": 3, "max_matching_ngram_size": 2},
        {"assistant_early_exit": 1, "num_assistant_tokens": 3},
        {"output_attentions": True, "output_hidden_states": True, "output_scores": True},
        {"labels": BATCH["input_ids"], "tokenizer": TOKENIZER, "synced_gpus": False},
        {"use_cache": False, "disable_compile": True, "length_penalty": 2.0},
        {"cache_implementation": "static", "prefill_chunk_size": 4},
    ],
    ids=lambda options: ",".join(options),
)
def test_what_changes_no_token_is_accepted(options):
    assert torch.equal(ours(**BATCH, **USUAL, **options), plain())


@pytest.mark.parametrize(
    "options",
    [
        {"num_beams": 2},
        {"penalty_alpha": 0.5, "top_k": 4},
        {"dola_layers": "low"},
        {"force_words_ids": [[3]]},
        {"guidance_scale": 2.0},
        {"encoder_no_repeat_ngram_size": 2},
        {"assistant_ensemble_weight": 0.5, "assistant_early_exit": 1},
        {"assistant_model": MODEL},
        {"max_new_tokens": 119},
    ],
    ids=lambda options: ",".join(options),
)
def test_the_rest_is_refused_by_its_name(options):
    with pytest.raises(forerun.ForerunError, match=next(iter(options))):
        ours(**BATCH | USUAL | options)


def test_another_custom_function_is_given_what_it_was_before():
    forerun.custom_generate  # noqa: B018
    given = MODEL.generate(**BATCH, **USUAL, tokenizer=TOKENIZER, custom_generate=lambda *_, **given: given)
    assert "tokenizer" not in given
