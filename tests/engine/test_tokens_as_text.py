"""Each part that reads text sees a token in the same way, and its work for a token does not grow with the text."""

import random
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from forerun import LLM, Engine, SamplingParams
from forerun.core.attention.tree import Tree
from forerun.core.loader.tokenizer import Tokenizer
from forerun.core.logits.phrases import PhraseState
from forerun.core.scheduler.text import OutputText
from forerun.frontends.server.vocabulary import TextOffsets, Vocabulary
from support import PLAIN, build, forcing, greedy, ids
from vocabularies import byte_level, sentencepiece

BROKEN = "\N{REPLACEMENT CHARACTER}"
KINDS = {"byte-level": byte_level(), "sentencepiece": sentencepiece(), "metaspace": sentencepiece(metaspace=True)}
each_kind = pytest.mark.parametrize("tokenizer", KINDS.values(), ids=KINDS)
MODEL = build(vocab_size=300, max_position_embeddings=256)


def spell(tokenizer, text):
    return tokenizer.encode(text, add_special_tokens=False)


def text_of(tokenizer, prompt, tokens, **params):
    output = OutputText(Tokenizer(tokenizer), prompt, SamplingParams(**params))
    stop = next(filter(None, (output.push(token, may_stop=True) for token in tokens)), None)
    output.close()
    return "".join(output.pieces), stop


@each_kind
@pytest.mark.parametrize("skip", [False, True])
def test_text_and_offsets_are_those_of_the_tokenizers_own_decoding(tokenizer, skip):
    rng, words = random.Random(0), ["a", " ", "  ", " b", "潮", "🌊", "\n", "<think>", "<|turn|>", "true", "é", BROKEN]

    def decoded(tokens):
        return tokenizer.decode(tokens, skip_special_tokens=skip)

    for _ in range(60):
        tokens = tokenizer.encode("".join(rng.choices(words, k=8)))
        cuts = [end for end in range(len(tokens)) if decoded(tokens).startswith(decoded(tokens[:end]))]
        cuts = [end for end in cuts if not decoded(tokens[:end]).endswith(BROKEN)]  # between characters
        prompt, output = tokens[: (cut := rng.choice(cuts))], tokens[cut:]
        before = len(decoded(prompt))
        assert text_of(tokenizer, prompt, output, skip_special_tokens=skip)[0] == decoded(tokens)[before:]
        offsets = TextOffsets(Vocabulary(tokenizer), prompt, SamplingParams(skip_special_tokens=skip)).advance(output)
        assert all(offsets[end - cut] == len(decoded(tokens[:end])) - before for end in cuts if end >= cut)


@each_kind
def test_stray_bytes_are_given_out_as_they_come(tokenizer):
    stray, lead = spell(tokenizer, "é")[-1], spell(tokenizer, "潮")[-3]  # 0xA9 and 0xE6
    engine = Engine(MODEL, tokenizer=tokenizer, speculative_config=PLAIN)
    for name, token in (("stray", stray), ("lead", lead)):
        engine.add_request(name, "a", greedy(120, logit_bias={token: 100}))
    while engine.has_unfinished_requests():
        for [output] in (result.outputs for result in engine.step()):
            assert len(output.token_ids) - len(output.text) <= 1
    assert output.text == tokenizer.decode(output.token_ids) == BROKEN * 120


@each_kind
@pytest.mark.parametrize("prompt", ["  a b", " a", "a<|turn|> b<think>  a", "<|turn|>a"])
def test_an_echoed_prompts_tokens_begin_where_their_text_does(tokenizer, prompt):
    tokens, vocabulary = tokenizer.encode(prompt), Vocabulary(tokenizer)
    offsets = TextOffsets(vocabulary, tokens, SamplingParams()).advance([], echo=prompt)
    for token, start, end in zip(tokens, offsets, [*offsets[1:], len(prompt)], strict=True):
        piece = vocabulary.text_of(token)
        assert prompt[start:end] in (
            (piece, piece.removeprefix(" "), piece.removeprefix("<s>")) if start == 0 else [piece]
        )


def test_an_added_token_that_is_not_ascii_keeps_its_characters():
    tokenizer = byte_level()
    tokenizer.add_tokens(["café", "\n\n", "潮汐"])
    assert text_of(tokenizer, [], spell(tokenizer, "café\n\n潮汐"))[0] == "café\n\n潮汐"


@each_kind
def test_a_stop_string_is_found_in_an_added_token_and_names_a_special_one(tokenizer):
    prompt, tokens = spell(tokenizer, "a"), spell(tokenizer, "<think>b<|turn|>c</think>d")
    assert text_of(tokenizer, prompt, tokens, stop="</th") == ("<think>bc", "</th")
    assert text_of(tokenizer, prompt, tokens, stop="turn") == ("<think>bc</think>d", None)
    assert text_of(tokenizer, prompt, tokens, stop="turn", skip_special_tokens=False) == ("<think>b<|", "turn")
    assert text_of(tokenizer, prompt, tokens, stop=["<|turn|>", "bx"]) == ("<think>b", "<|turn|>")


@each_kind
def test_an_added_or_special_token_can_be_a_bad_word(tokenizer):
    wanted = tokenizer.convert_tokens_to_ids(["<think>", "<|turn|>", "</think>"])
    params = greedy(3, bad_words=["<think>", "<|turn|>"], logits_processors=[forcing(wanted)], logprobs=0)
    [output] = LLM(MODEL, tokenizer=tokenizer, speculative_config=PLAIN).generate("a", params)[0].outputs
    assert [token in wanted for token in output.token_ids] == [False, False, True]
    assert output.logprobs[2][wanted[2]].decoded_token == "</think>"


def test_phrases_are_found_as_a_search_of_the_whole_text_finds_them():
    rng = random.Random(0)
    for _ in range(100):
        phrases = ["".join(rng.choices("abc", k=rng.randint(1, 5))) for _ in range(rng.randint(1, 6))]
        state, text = PhraseState(phrases), ""
        for character in rng.choices("abc", k=40):
            state, text = state.after(character), text + character
            assert state.found == max((one for one in phrases if text.endswith(one)), key=len, default=None)
            assert set(state.completing) == {one[-1] for one in phrases if text.endswith(one[:-1])}
            assert state.depth == max(n for one in phrases for n in range(len(one) + 1) if text.endswith(one[:n]))


def lines_run(work):
    count = 0

    def trace(*_):
        nonlocal count
        count += 1
        return trace

    sys.settrace(trace)
    try:
        work()
    finally:
        sys.settrace(None)
    return count


@pytest.fixture(scope="module")
def llm():
    return LLM(MODEL, tokenizer=KINDS["byte-level"], speculative_config=PLAIN, device="cpu")


def test_a_tokens_work_does_not_grow_with_the_text_or_the_rules(llm):
    def work(length, count):
        phrases = ["a" * 100 + str(index) for index in range(count)]
        rules = {"bad_words": phrases, "stop": phrases, "logit_bias": dict.fromkeys(range(count), 1.0)}
        params = SamplingParams(
            repetition_penalty=2, frequency_penalty=1, structured_outputs={"regex": "(?s).*"}, **rules
        )
        history = spell(KINDS["byte-level"], "".join(chr(33 + index % 90) for index in range(length)) + "aaa")
        request = llm.engine._core.input_processor.make_request("r", ids(history[:200]), params)
        processors, text = request.completions[0].processors, request.completions[0].text

        def step(token):
            assert not processors.apply(torch.zeros(3, 300), Tree((token, token), (-1, 0)))
            processors.commit(token)
            text.push(token, may_stop=True)

        for token in history[:-3]:
            processors.commit(token)
            text.push(token, may_stop=True)
        for token in [*history[-3:], history[0], *history[-3:-1]]:
            step(token)
        return lines_run(lambda: step(history[-1]))

    assert work(2000, 256) <= 1.1 * work(20, 2)


def test_prompts_that_share_their_rules_set_them_up_once_from_any_thread(llm, monkeypatch):
    calls, backend = [], type(KINDS["byte-level"])
    encode = backend._encode_plus
    monkeypatch.setattr(backend, "_encode_plus", lambda *args, **keys: calls.append(1) or encode(*args, **keys))
    params = greedy(1, bad_words=[f"{index} " * 50 for index in range(256)], structured_outputs={"regex": "[a-f]+"})
    with ThreadPoolExecutor(4) as pool:
        requests = list(
            pool.map(lambda n: llm.engine._core.input_processor.make_request(str(n), ids(), params), range(128))
        )
    assert len(calls) == 1
    assert len({id(request.completions[0].processors._form._grammar) for request in requests}) == 1
