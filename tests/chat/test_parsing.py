"""Replies are written by each family's chat template, and must be read back however their tokens arrive."""

import itertools
import json
import random

import pytest
from transformers.cli.serving.utils import _RESPONSE_TEMPLATE_FALLBACKS
from transformers.utils.chat_parsing import parse_response

from chat_families import ALL, FAMILIES, NO_TOOLS, Family, called, function, reply_text, tokenizer_of
from forerun import CompletionOutput, SamplingParams
from forerun.core.chat.dialect import Dialect
from forerun.core.chat.tools import read_tools
from forerun.core.chat.turn import Turn
from forerun.core.loader.tokenizer import Tokenizer
from forerun.core.scheduler.text import OutputText

TEXT, ANY_OBJECT = {"type": "string"}, {"type": "object"}
TOOLS = [
    function("write", text=TEXT, count_={"type": "integer"}, note_={"type": ["string", "null"]}),
    function("fs.set-up", flag={"type": "boolean"}, items={"type": "array"}, table=ANY_OBJECT),
    function("now"),
]
WORDS = [
    "a",
    "the file",
    "潮汐",
    "🌊",
    '"',
    "\\",
    "\n",
    "  ",
    "{",
    "}",
    "[",
    ",",
    "<",
    "true",
    "12",
    "</parameter>",
    "\t",
]
HI = [{"role": "user", "content": "hi"}]


class Reading:
    """One family's reader, fed as the engine feeds it."""

    def __init__(self, name, tokenizer=None, parallel=True, **params):
        self.tokenizer = Tokenizer(tokenizer or tokenizer_of(name))
        self.params = SamplingParams(**params)
        self.turn = Turn(Dialect(self.tokenizer), HI, read_tools(TOOLS, parallel=parallel), {})
        self.turn.constrained(self.params)

    def tokens(self, text):
        return self.tokenizer.encode(text, False)

    def spelt(self, text):
        """The tokens of the single bytes, with which a model repeats a user's text."""
        return [token for character in text for token in self.tokens(character)]

    def read(self, tokens, cuts=(), streams=False):
        """Return the message, and one that is put together from its events."""
        reader, text, events = self.turn.reader([5], streams), OutputText(self.tokenizer, [5], self.params), []
        for start, end in itertools.pairwise([0, *cuts, len(tokens)]):
            before, step, last = len(text.pieces), [], end == len(tokens)
            for token in tokens[start:end]:
                step.append(token)
                if text.push(token, True):
                    last = True
                    break
            if last:
                text.close()
            new = "".join(text.pieces[before:])
            reader.add(CompletionOutput(0, new, step, None, None, "stop" if last else None, None, []))
            events += reader.message.take_events()
            if last:
                break
        parts = []
        for step, part, piece in events:
            parts += [[part.kind, part.name, ""]] * (step == "open")
            parts[-1][2] += piece
        assert parts == [[part.kind, part.name, part.text] for part in reader.message.parts]
        assert [step for step, *_ in events if step != "text"] == ["open", "close"] * len(parts)
        return reader.message

    def summary(self, tokens, cuts=(), streams=False):
        message = self.read(self.tokens(tokens) if isinstance(tokens, str) else tokens, cuts, streams)
        calls = [(call.name, json.loads(call.text)) for call in message.calls]
        return message.text_of("reasoning"), message.text_of("content"), calls


def random_text(rng):
    return "".join(rng.choices(WORDS, k=rng.choice([0, 1, 3, 8, 8, 90])))


def random_message(rng, family):
    def prose():
        return f"x{random_text(rng)}."

    def call():
        table = {"key": rng.choice([random_text(rng), None, -1.5e-7, {"in": [[], {}]}])}
        written = called(
            "write", count_=rng.randrange(-9, 99), note_=rng.choice([None, prose()]), text=random_text(rng)
        )
        return rng.choice(
            [written, called("fs.set-up", flag=True, items=[1, random_text(rng)], table=table), called("now")]
        )

    calls = [call() for _ in range(rng.randrange(4 if family.parallel else 2))]
    content = prose() if not calls or (family.talks and rng.random() < 0.5) else ""
    reasoning = prose() if family.reasons and (family.reply or rng.random() < 0.6) else ""
    return {"role": "assistant", "content": content, "reasoning": reasoning, "tool_calls": calls}


def splits(rng, count):
    return [[], list(range(1, count)), *(sorted(rng.sample(range(1, count), min(k, count - 1))) for k in (1, 5, 30))]


@pytest.mark.parametrize("name", ALL)
def test_any_way_of_splitting_the_tokens_into_steps_gives_the_message_that_was_written(name):
    rng, reading = random.Random(name), Reading(name)
    for _ in range(12):
        message = random_message(rng, FAMILIES.get(name, Family("")))
        tokens = reading.tokens(reply_text(name, message))
        calls = [(one["function"]["name"], one["function"]["arguments"]) for one in message["tool_calls"]]
        for index, cuts in enumerate(splits(rng, len(tokens))):
            assert reading.summary(tokens, cuts, index % 2) == (message["reasoning"], message["content"], calls)


@pytest.mark.parametrize("name", ALL)
def test_a_damaged_reply_is_read_alike_in_any_steps_and_loses_no_letter(name):
    rng, reading = random.Random(name), Reading(name)
    for _ in range(25):
        message = random_message(rng, FAMILIES.get(name, Family("")))
        message["tool_calls"] = [called("write", text="QQQ" + "z" * rng.choice([1, 300]) + "QQQ")]
        tokens = reading.tokens(reply_text(name, message))
        at = rng.choice([rng.randrange(len(tokens)), max(len(tokens) - rng.randrange(1, 20), 0)])
        tokens[at : rng.choice([at, at + 1, len(tokens)])] = rng.sample(tokens, rng.randrange(2))
        whole = reading.summary(tokens := tokens or [5])
        assert str(whole).count("Q") == reading.tokenizer.decode(tokens).count("Q")
        streams = [reading.read(tokens, cuts, True) for cuts in splits(rng, len(tokens))[:3]]
        assert len({str([(one.kind, one.text, one.broken) for one in each.parts]) for each in streams}) == 1
        assert reading.summary(tokens, streams=True) == whole


@pytest.mark.parametrize("name, kind", [("qwen3", "qwen3"), ("qwen3.5", "qwen3_5"), ("gemma4", "gemma4")])
def test_a_plain_reply_is_read_as_transformers_reads_it(name, kind):
    [template] = [one for kinds, one in _RESPONSE_TEMPLATE_FALLBACKS.items() if kind in kinds]
    calls = [called("write", count_=3, text="a b"), called("now")]
    text = reply_text(name, {"role": "assistant", "reasoning": "So.", "content": "Well.", "tool_calls": calls})
    theirs = parse_response(text, template, prefix="<think>\n" * (name == "qwen3.5"), tools=TOOLS)
    calls = [(one["function"]["name"], one["function"]["arguments"]) for one in theirs["tool_calls"]]
    assert Reading(name).summary(text) == (theirs["reasoning_content"], theirs["content"], calls) and len(calls) == 2


WRITTEN = [("write", {"text": "a"})]
_CALL = '{"name": "write", "arguments": {"text": "a"}}'
_ANALYSIS = "<|channel|>analysis<|message|>So.<|end|><|start|>assistant"


@pytest.mark.parametrize(
    "name, text, content, calls",
    [
        ("qwen3", f"One.\n<tool_call>{_CALL}</tool_call>\nTwo.\n", "One.\nTwo.\n", WRITTEN),
        ("qwen3", '<tool_call>{"arguments": "{\\"text\\": \\"a\\"}",\n "name": "write"}', "", WRITTEN),
        ("qwen3", '<tool_call>{"name": "now"}</tool_call>\n\n', "", [("now", {})]),
        ("qwen3", "It writes <think> and </think>. ", None, []),
        (NO_TOOLS, f"<tool_call>{_CALL}</tool_call>", "", WRITTEN),
        (NO_TOOLS, f"<tool_call>[\n{_CALL},\n{{no}}]</tool_call>", "{no}]</tool_call>", WRITTEN),
        ("llama3", f'<|python_tag|>{{"type": "function", {_CALL[1:]}; {_CALL}', "", WRITTEN * 2),
        ("llama3", f"For example, {_CALL}", None, []),
        ("llama3", '{"name": "Ada", "born": 1815}', None, []),
        ("mistral", '[TOOL_CALLS]write[CALL_ID]a1b2c3d4e[ARGS]{"text":"a"}', "", WRITTEN),
        ("mistral, as a list", f'[TOOL_CALLS] [{_CALL[:-1]}, "id": "a1b2c3d4e"}}]', "", WRITTEN),
        ("gpt-oss", _ANALYSIS + ' to=functions.write<|channel|>commentary json<|message|>{"text": "a"}', "", WRITTEN),
        (
            "gpt-oss",
            "<|channel|>commentary<|message|>On it.<|end|><|start|>assistant"
            '<|channel|>commentary to=functions.write<|message|>{"text": "a"}',
            "On it.",
            WRITTEN,
        ),
        ("lfm2", "<|tool_call_start|>[write(text='a')]<|tool_call_end|>", "", WRITTEN),
        ("lfm2", "<|tool_call_start|>[write('a')]<|tool_call_end|>", None, []),
        ("gemma4", "<|tool_call>call:write{text:a}<tool_call|>", None, []),
        ("qwen3", "Here: <tool_call>\n" + _CALL[:-1] + "\n</tool_call> and more", None, []),
        ("qwen3", "<tool_call>" + _CALL.replace("write", "rm") + "</tool_call>", None, []),
        ("qwen3", '<tool_call>{"name": "write", "arguments": {"text": NaN}}</tool_call>', None, []),
        ("qwen3", '<tool_call>{"name": "write", "arguments": {"text": ' + "[" * 5000, None, []),
        ("qwen3", '<tool_call>{"name": "write", "arguments": {"text": "cut o', None, []),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_what_models_really_write_is_a_call_or_comes_back_as_text(name, text, content, calls):
    reading = Reading(name)
    tokens = reading.tokens(text)
    for cuts in ([], range(1, len(tokens))):
        assert reading.summary(tokens, cuts, True)[1:] == (text if content is None else content, calls)


@pytest.mark.parametrize("name", ["qwen3", "hermes, in plain text", "qwen3.5", "gemma4", "mistral"])
def test_a_value_keeps_its_indentation_and_any_marker_in_it(name):
    value = "    if a:\n\t</tool_call> <tool_call|> [TOOL_CALLS] </think>\n\n"
    text = reply_text(name, {"role": "assistant", "reasoning": "So.", "tool_calls": [called("write", text=value)]})
    assert Reading(name).summary(text) == ("So.", "", [("write", {"text": value})])


@pytest.mark.parametrize("name", ["qwen3", "mistral", "gemma4", "gpt-oss", "lfm2"])
def test_markers_that_the_model_spells_out_stay_text(name):
    reading = Reading(name)
    text = reply_text(name, {"role": "assistant", "reasoning": "So.", "content": "", "tool_calls": [called("now")]})
    assert reading.summary(reading.spelt(text)) == ("", text, [])


@pytest.mark.parametrize("ending", ["", '"}', '"}} oops'])
def test_a_long_call_streams_and_is_also_given_as_text_if_it_then_breaks(ending):
    reading, text = Reading("qwen3"), '<tool_call>{"name": "write", "arguments": {"text": "' + "a" * 400 + ending
    message = reading.read(reading.tokens(text), streams=True)
    assert [(part.kind, part.broken) for part in message.parts] == [("call", True), ("content", False)]
    assert message.as_openai() == {"role": "assistant", "content": text}
    with pytest.raises(json.JSONDecodeError):  # so no client can make the call
        json.loads(message.parts[0].text)


def test_a_stop_string_cuts_the_message_where_it_cuts_the_text():
    reading = Reading("qwen3", stop=["</tool_call>", "STOP"])
    for text, expected in (
        (f"<tool_call>{_CALL}</tool_call>more", ("", "", WRITTEN)),
        ("<think>ST</think>so STO STOP more", ("ST", "so STO ", [])),
    ):
        tokens = reading.tokens(text)
        assert reading.summary(tokens) == reading.summary(tokens, range(1, len(tokens))) == expected


@pytest.mark.parametrize("name", [name for name, family in FAMILIES.items() if family.reasons])
def test_reasoning_is_counted_with_its_markers(name):
    reading = Reading(name)
    text = reply_text(name, {"role": "assistant", "reasoning": "Let me see.", "content": "Yes."})
    end = next(one for one in ("</think>", "[/THINK]", "<channel|>", "<|end|>") if one in text)
    count = len(reading.tokens(text[: text.index(end)] + end))
    assert reading.read(reading.tokens(text)).reasoning_tokens == count
    assert reading.read(reading.tokens(text)[: count - 9]).reasoning_tokens == count - 9


def test_a_tokenizers_own_response_template_serves_for_a_format_that_is_not_known():
    tokenizer = tokenizer_of("qwen3")
    tokenizer.chat_template = tokenizer.chat_template.replace('{"name": "{{ f.name }}", "arguments": ', "{{ f.name }} ")
    calls = {"open_pattern": r"<tool_call>(?P<name>\w+) ", "close": "</tool_call>", "content": "json", "repeats": True}
    calls["transform"] = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
    tokenizer.response_template = {"start_anchor": "assistant:", "fields": {"tool_calls": calls, "content": {}}}
    reading, bad = Reading("qwen3", tokenizer), "<tool_call>write {</tool_call>"
    assert reading.summary('Hm. <tool_call>write {"text": "a"}</tool_call>' + bad) == ("", "Hm." + bad, WRITTEN)
