"""An accepted run is taken a token at a time, and the text does not depend on how tokens were grouped."""

import random

import pytest
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from forerun import LLM, Engine, RequestError
from support import PROMPT, baseline, byte_tokenizer, forcing, greedy, ids, oracle, read_trace, run, tiny

END = 256


def stream(model, wanted, k, prompt="hi", settings=(), **params):
    """Every result of a request whose model, and drafter, say `wanted`."""
    engine = Engine(model, **oracle(wanted, k), **dict(settings))
    engine.add_request("r", prompt, greedy(len(wanted), logits_processors=[forcing(wanted)], logprobs=0, **params))
    results = []
    while engine.has_unfinished_requests():
        results += engine.step()
    final = results[-1].outputs[0]
    assert all(final.text.startswith(result.outputs[0].text) for result in results)
    assert len(final.logprobs) == len(final.token_ids) == 1 + results[-1].speculation.emitted
    return results


@pytest.mark.parametrize("offset", range(8))
def test_the_end_token_inside_an_accepted_run_ends_ids_logprobs_and_counts(text_model, offset):
    wanted = byte_tokenizer().encode("abcdefgh"[:offset] + "<end>" + "ijklmnop")
    result = stream(text_model, wanted, 5)[-1]
    [output] = result.outputs
    assert (output.token_ids, output.text) == (wanted[: offset + 1], "abcdefgh"[:offset])
    assert (output.finish_reason, output.stop_reason) == ("stop", None)
    assert result.speculation.accepted == offset - (offset >= 6)


def test_a_step_cut_short_records_only_what_it_emitted(text_model, tmp_path):
    wanted = [70, 71, 72, END, 73, 74, 75, 76]
    counts = stream(text_model, wanted, 5, settings={"trace": tmp_path / "t"})[-1].speculation
    assert (counts.target_passes, counts.emitted, counts.drafted, counts.accepted) == (1, 3, 5, 3)
    assert (counts.drafted_per_position, counts.accepted_per_position) == ([1] * 5, [1, 1, 1, 0, 0])
    line = {"request": "r", "position": 2, "draft": wanted[1:6], "parents": [-1, 0, 1, 2, 3], "accepted": 3}
    assert read_trace(tmp_path / "t") == [line]


def test_ignore_eos_goes_on_and_stop_token_ids_still_stop(text_model):
    wanted = byte_tokenizer().encode("a<end>bcde")
    [output] = stream(text_model, wanted, 4, ignore_eos=True, stop_token_ids=[wanted[3]])[-1].outputs
    assert (output.token_ids, output.text, output.stop_reason) == (wanted[:4], "ab", wanted[3])
    [output] = stream(text_model, wanted, 4, ignore_eos=True, skip_special_tokens=False)[-1].outputs
    assert (output.text, output.finish_reason) == ("a<end>bcde", "length")


@pytest.mark.parametrize("k", [1, 2, 3, 16])
@pytest.mark.parametrize("keep", [False, True])
@pytest.mark.parametrize("lead", ["a", "0123456789S0123", "0123456789S01234"])
def test_a_stop_string_in_or_across_runs_cuts_text_ids_and_logprobs(text_model, k, keep, lead):
    wanted = byte_tokenizer().encode(lead + "ST潮 and then a good deal more")
    results = stream(text_model, wanted, k, stop=["more", "ST潮"], include_stop_str_in_output=keep)
    [output] = results[-1].outputs
    assert output.text == lead + "ST潮" * keep and output.token_ids == wanted[: len(lead) + 5]
    assert (output.finish_reason, output.stop_reason) == ("stop", "ST潮")


def test_a_stop_string_waits_for_min_tokens_and_a_false_start_is_released(text_model):
    wanted = byte_tokenizer().encode("a.b.c.d")
    assert stream(text_model, wanted, 4, stop=".", min_tokens=3)[-1].outputs[0].text == "a.b"
    assert stream(text_model, wanted, 4, stop=".d!")[-1].outputs[0].text == "a.b.c.d"


@pytest.mark.parametrize("k", range(1, 6))
def test_characters_split_over_tokens_stream_whole(text_model, k):
    text = "潮汐 🌊 é\N{REPLACEMENT CHARACTER} ok 👩‍👩‍👧"
    results = stream(text_model, byte_tokenizer().encode(text), k)
    assert results[-1].outputs[0].text == text


def test_any_bytes_end_as_the_tokenizer_decodes_them(text_model):
    rng, tokenizer = random.Random(0), byte_tokenizer()
    for _ in range(20):
        wanted = [rng.randrange(257) for _ in range(rng.randint(1, 30))]
        text = stream(text_model, wanted, 3, ignore_eos=True)[-1].outputs[0].text
        assert text == tokenizer.decode(wanted, skip_special_tokens=True)


def sentencepiece():
    pieces = ["<s>", "▁the", "▁sea", "s", "<0xE6>", "<0xBD>", "<0xAE>", "<0x0A>", "▁", "▁s", "a"]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    core = Tokenizer(models.BPE(vocabulary, [("▁", "s")], byte_fallback=True))
    core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    core.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>")


@pytest.mark.parametrize(
    ("prompt", "output", "text"),
    [
        ([0, 1], [2, 3, 0, 1, 4, 5, 6, 4, 5, 6, 2], " seas the潮潮 sea"),
        *(([4, 5, 6] * 3 + [7] * breaks, [7, 4, 5, 6, 2], "\n潮 sea") for breaks in range(3)),
        ([1, 4, 5], [6, 2], "潮 sea"),
        ([1, 4], [2, 3], " seas"),
    ],
)
def test_sentencepiece_spaces_and_byte_fallback_continue_the_prompt(prompt, output, text):
    assert stream(tiny(), output, 2, ids(prompt), {"tokenizer": sentencepiece()})[-1].outputs[0].text == text


def test_sentencepiece_tokens_keep_their_space_and_a_bad_word_is_banned_in_each_spelling():
    params = greedy(1, logprobs=0, bad_words=["s"], logit_bias={3: 100, 9: 90, 2: 80})
    [row] = run(tiny(), params, ids([7]), tokenizer=sentencepiece()).outputs[0].logprobs
    assert {token: entry.decoded_token for token, entry in row.items()} == {2: " sea"}


def test_a_replacement_character_in_the_prompt_stays_out_of_the_output(text_model):
    output = byte_tokenizer().encode("ab")
    assert run(text_model, greedy(2, logits_processors=[forcing(output)]), "x\ufffd").outputs[0].text == "ab"


@pytest.mark.parametrize("room", range(1, 7))
def test_max_tokens_none_runs_to_the_contexts_end_with_drafts_cut_to_fit(room):
    limit = len(PROMPT) + room
    expected = run(tiny(), greedy(room, logprobs=2)).outputs
    drafting = oracle(baseline(tiny(), PROMPT, 20)[0])
    assert run(tiny(), greedy(None, logprobs=2), max_model_len=limit, **drafting).outputs == expected
    assert run(tiny(), greedy(None, logprobs=2), kv_cache_tokens=limit, **drafting).outputs == expected
    assert expected[0].finish_reason == "length"


def test_chat_applies_the_template_to_one_conversation_or_several(text_model):
    llm, chat = LLM(text_model), [{"role": "user", "content": "hi"}]
    [expected] = llm.generate("[user]hi[reply]", greedy(5))
    results = llm.chat(chat, greedy(5)) + llm.chat([chat, chat], greedy(5))
    assert [(one.prompt, one.outputs) for one in results] == [(expected.prompt, expected.outputs)] * 3
    for bad in ([], "hi", [{"content": "hi"}]):
        with pytest.raises(RequestError, match="list of messages"):
            llm.chat(bad)
    assert llm.chat([{"role": "user", "content": [{"type": "text", "text": "hi"}]}])[0].prompt == expected.prompt
    with pytest.raises(RequestError, match="only text"):
        llm.chat([{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}])
