"""What is written to a schema is valid for the library that made the schema. What cannot be so is refused quickly."""

import collections
import datetime
import decimal
import enum
import ipaddress
import json
import re
import uuid
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

import jsonschema_rs
import numpy as np
import pydantic
import pytest
import transformers
from pydantic import BaseModel, Field, TypeAdapter

from forerun import LLM, RequestError, SamplingParams, StructuredOutputsParams
from forerun.core.attention.tree import NO_DRAFT
from forerun.core.loader.tokenizer import Tokenizer
from forerun.core.logits.grammar import Grammars, GrammarState
from support import PLAIN, SMOL, byte_tokenizer, oracle, run

END = 256


@pytest.fixture(scope="module")
def grammars():
    """Single bytes, and tokens that reach over the ends of items."""
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(['", "', '",', '"]', '["', ' "', '":', "1,", "],", "},", '""', "red", "10", "true", "0]"])
    return Grammars(Tokenizer(tokenizer), len(tokenizer), [END])


def texts(grammars, count=12, **form):
    """Write random texts of a form, with a taste for the few characters that end or repeat something."""
    grammar, rng = grammars.compile(StructuredOutputsParams(**form)), np.random.default_rng(0)
    taste = np.array(
        [40 if re.search(rb'["\]},01]|^$', one) else 1 if one.isascii() else 0.05 for one in grammars.texts]
    )
    for _ in range(count):
        state, text = GrammarState(grammar, [END], grammars.speller), b""
        while True:
            [mask] = state.masks(NO_DRAFT)
            assert not isinstance(mask, str), (mask, text)
            sums = (mask * taste).cumsum()
            if (token := int(sums.searchsorted(rng.random() * sums[-1], "right"))) == END:
                break
            state.advance(token)
            text += grammars.texts[token]
        yield text.decode()


class Colour(enum.Enum):
    RED = "red"
    REDDER = "redder"
    GREEN = "绿"


class Cat(BaseModel, extra="forbid", frozen=True):
    kind: Literal["cat"] = "cat"
    lives: Annotated[int, Field(ge=0, le=2)] = 1


class Dog(BaseModel, extra="forbid"):
    kind: Literal["dog", "puppy"] = "dog"


class Box(BaseModel, extra="forbid"):
    kind: Literal["box"] = "box"
    inside: Annotated["Cat | Dog | Box", Field(discriminator="kind")] | None = None


class Point(NamedTuple):
    x: bool
    y: Colour = Colour.RED


class Pet(BaseModel, extra="forbid"):
    pet: Annotated[Cat | Dog, Field(discriminator="kind")]
    colours: Annotated[set[Colour], Field(min_length=2)]
    home: Path


def digit(most):
    return Annotated[int, Field(ge=0, le=most)]


TYPES = [
    *(Pet, Box, Point, Colour, Path, bytes, pydantic.SecretStr, re.Pattern, tuple[int, str], tuple[()]),
    *(set[bool], set[int], set[str], set[float], frozenset[Cat], set[frozenset[digit(1)]], list[set[Colour]]),
    *(pydantic.conset(digit(11), min_length=12), pydantic.conset(tuple[bool, bool], min_length=4)),
    *(dict[Colour, set[bool]], dict[uuid.UUID, bool], dict[datetime.date, bool], collections.Counter[str]),
    *(dict[pydantic.constr(pattern="^a"), bool], dict[pydantic.constr(max_length=2), bool]),
    Annotated[dict[pydantic.constr(pattern="^[01]$"), bool], Field(min_length=2)],
    *(datetime.date, datetime.time, datetime.datetime, datetime.timedelta, uuid.UUID, pydantic.UUID4, pydantic.UUID7),
    *(pydantic.HttpUrl, pydantic.AnyUrl, pydantic.Base64Bytes, pydantic.Base64UrlBytes),
    *(pydantic.IPvAnyAddress, pydantic.IPvAnyInterface, ipaddress.IPv4Network, ipaddress.IPv6Network),
    Annotated[decimal.Decimal, pydantic.WithJsonSchema({"type": "number"})],
    Annotated[dict[int, bool], Field(json_schema_extra={"propertyNames": {"pattern": "^[0-9]+$"}})],
    *(pydantic.confloat(gt=-0.5, lt=0.25), pydantic.conint(multiple_of=7, gt=0), pydantic.conint(ge=-(2**63))),
]


@pytest.mark.parametrize("kind", TYPES, ids=lambda kind: str(kind)[-40:])
def test_pydantic_accepts_what_is_written_to_its_schema(grammars, kind):
    adapter = TypeAdapter(kind)
    validator = jsonschema_rs.validator_for(adapter.json_schema())  # which also refuses a repeat in a set
    for text in texts(grammars, json=adapter.json_schema()):
        adapter.validate_json(text)
        assert validator.is_valid(json.loads(text)), text


def string(**keywords):
    return {"type": "string", **keywords}


ZOD_EMAIL = r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"
DECIMAL = r"^(?!^[-+.]*$)[+-]?0*(?:\d{0,3}|(?=[\d.]{1,6}0*$)\d{0,3}\.\d{0,2}0*$)"  # from pydantic 2.12


@pytest.mark.parametrize(
    "schema",
    [
        string(format="email", pattern=ZOD_EMAIL),
        {"type": "object", "properties": {"a": {"type": "null"}}, "unevaluatedProperties": False},
        {"$ref": "#a", "$defs": {"a": {"$anchor": "a", "type": "null"}, "unused": {"if": {}}}},
        string(format="cuid", pattern=r"^[cC][^\s-]{8,}$"),
        *(string(format=name) for name in ("uri", "hostname", "ipv6", "duration", "json-pointer", "uri-reference")),
        string(format="date", enum=["2024-02-29"]),
        string(pattern=DECIMAL),
        {"type": "integer", "format": "int32", "minimum": -9007199254740991, "maximum": 9007199254740991},
        {"anyOf": [{"not": {}}, {"type": "boolean", "deprecated": True}]},
        {"oneOf": [{"const": 1, "title": "one"}, {"const": 2}, {"enum": [True, "1"]}]},
        {
            "$defs": Pet.model_json_schema()["$defs"],
            "oneOf": [{"$ref": "#/$defs/Cat"}, {"$ref": "#/$defs/Dog"}, {"type": "null"}],
        },
        {"type": "object", "propertyNames": string(), "additionalProperties": {"type": "null"}},
        {
            "type": "object",
            "propertyNames": string(enum=["a", "b"]),
            "required": ["a"],
            "additionalProperties": {"const": 1},
        },
        {"type": "object", "properties": {"format": {"const": {"not": 1}}, "if": True}, "additionalProperties": False},
        {"type": "array", "items": {"enum": [1, "1", [1]]}, "uniqueItems": True, "minItems": 3},
    ],
    ids=lambda schema: str(schema)[:50],
)
def test_zods_schemas_and_others_are_met_as_a_validator_reads_them(grammars, schema):
    validator = jsonschema_rs.validator_for(schema, validate_formats=True)
    for text in texts(grammars, json=schema):
        assert validator.is_valid(json.loads(text)), text


def can_write(grammars, text, **form):
    matcher = grammars.compile(StructuredOutputsParams(**form)).start
    return (
        matcher.consume_tokens([grammars.texts.index(bytes([one])) for one in text.encode()]) and matcher.is_accepting()
    )


HOSTS = ["mail.my-firm.co.uk", "bucket.s3.us-east-1.amazonaws.com", "ec2-1-2-3-4.example.com", "xn--bcher-kva.de"]
URLS = [*(f"https://{host}/a?b#c" for host in HOSTS), "http://u:p@my_app:65000", "http://[::1]:80/"]


@pytest.mark.parametrize(
    ("schema", "values"),
    [
        (string(format="hostname"), HOSTS),
        (string(format="email"), [*(f"a@{host}" for host in HOSTS), "o'brien@x.ie", "jo.featherstonehaugh@x.com"]),
        (TypeAdapter(pydantic.HttpUrl).json_schema(), URLS),
        (TypeAdapter(pydantic.AnyUrl).json_schema(), [*URLS, "s3://a/b", "file:///a", "arn:aws:s3:::a", "wss://a"]),
        ({"oneOf": [{"type": "object", "properties": {"a": {"const": 1}}}, {"type": "array"}]}, [{}]),
        ({"type": "object", "properties": dict.fromkeys(map(str, range(600)), True)}, [{"1": 1, "599": 2}]),
        (TypeAdapter(pydantic.Json[int]).json_schema(), ["1"]),
        ({"type": "integer", "minimum": 0, "maximum": 2**64 - 1}, [1_800_000_000_000_000_001]),
        ({"type": "integer", "not": {"const": 1}, "x-guidance": {"lenient": True}}, [2]),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_schema_leaves_its_usual_values_open(grammars, schema, values):
    assert [value for value in values if not can_write(grammars, json.dumps(value), json=schema)] == []


def test_nested_repeats_can_be_followed_with_a_real_vocabulary_and_many_bad_words():
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    ends = [tokenizer.eos_token_id]
    real = Grammars(Tokenizer(tokenizer), len(tokenizer), ends)
    words = sorted(one.decode().strip() for one in real.texts if re.fullmatch(b" [a-z]{6}", one))[:160]
    for regex, bad_words in ((r"(.{1,80}\n?){1,10}", []), (r"(\w+ ){5,50}\w+\.", words)):
        state = GrammarState(real.compile(StructuredOutputsParams(regex=regex), bad_words), ends)
        for token in tokenizer.encode("the quick brown fox jumps over the lazy dog and " * 4):
            [mask] = state.masks(NO_DRAFT)
            assert not isinstance(mask, str) and mask[token]
            state.advance(token)


def test_a_list_of_no_choices_is_refused_in_plain_words():
    with pytest.raises(RequestError, match=r"choice has 0 texts; give at least 1 and at most 1024$"):
        SamplingParams(structured_outputs={"choice": []})


def test_a_set_can_still_take_each_of_its_values_in_any_order(grammars):
    written = set(texts(grammars, 150, json=TypeAdapter(pydantic.conset(bool, min_length=1)).json_schema()))
    assert written == {"[true]", "[false]", "[true, false]", "[false, true]"}


def test_a_pydantic_model_is_written_the_same_with_drafts(text_model):
    form, quote = {"json": Pet.model_json_schema()}, byte_tokenizer().encode('"')[0]
    params = SamplingParams(seed=0, n=3, max_tokens=125, logit_bias={quote: 5}, structured_outputs=form)
    plain = run(text_model, params, "a").outputs
    assert all(len(Pet.model_validate_json(output.text).colours) >= 2 for output in plain)
    result = run(
        text_model, params, "a", **oracle({("0", one.index): one.token_ids for one in plain}, 7, right=None, trees=True)
    )
    assert result.outputs == plain and result.speculation.accepted > 0


def test_the_options_for_json_set_its_spaces_and_its_keys(grammars):
    schema = {"type": "object", "properties": {"a": {"const": [1, 2]}}, "required": ["a"]}
    assert set(texts(grammars, json=schema, disable_additional_properties=True)) == {'{"a": [1, 2]}'}
    assert set(texts(grammars, json=schema, disable_additional_properties=True, whitespace_pattern="")) == {
        '{"a":[1,2]}'
    }
    spaced = set(texts(grammars, json=schema, disable_additional_properties=True, whitespace_pattern="\t?"))
    assert {text.replace("\t", "") for text in spaced} == {'{"a":[1,2]}'}


SUMS = r"""
# In GBNF, the space after a term may leave the line break to the rule above.
root ::= sum "=" term "\n"
sum  ::= term ([-+] term)?
term ::= [0-1]{1,2} ws | "(" sum ")"
ws   ::= | [ \n]
"""


@pytest.mark.parametrize(
    ("grammar", "regex"),
    [
        ('root ::= word "0"\nword ::= [01]+', "[01]+0"),
        ('root ::= ("\\u00e9" | "\\x31" | [\\]\\-^/] | ) "\\"" .', '(?s)[é1\\]^/-]?".'),
        ('root ::= fooBar\n  | foo-bar\nfooBar ::= "0"\nfoo-bar ::= "1" # a comment', "[01]"),
        (SUMS, r"[-+()01 \n]+=[-+()01 \n]+\n"),
        ('start: "(" start ")" | DIGIT  // Lark\nDIGIT: /[01]/', r"\(*[01]\)*"),
        ('root ::= "a" [^]', "(?s)a."),
        ('start: "0" "1"\nSPACE: " "\n%ignore SPACE', " *0 *1 *"),
        ('start: "x" %json {"type": "string", "format": "uuid4"}', 'x".{14}4.{21}"'),
    ],
)
def test_a_grammar_in_gbnf_or_lark_is_followed_to_its_end(grammars, grammar, regex):
    assert all(re.fullmatch(regex, text) for text in texts(grammars, grammar=grammar))


def keys(count):
    return {f"k{index}": {} for index in range(count)}


def chain(name, link, count, first='"a"'):
    rules = "".join(f"{name}{index + 1}: {link.replace('#', f'{name}{index}')}\n" for index in range(count))
    return {"grammar": f"start: {name}{count}\n{name}0: {first}\n{rules}"}


@pytest.fixture(scope="module")
def llm(text_model):
    return LLM(text_model, speculative_config=PLAIN, device="cpu", warm_up=False)


@pytest.mark.parametrize(
    ("form", "message"),
    [
        *(({"regex": part * 30_000}, "2000 repeats") for part in ("a?", "a*", "(a|)")),
        *(({"regex": ("a?" * 15 + bar) * 2000}, "2000 repeats") for bar in ("(|)", "[|]?", "[]|]?", "[[a]|]?", r"\|?")),
        ({"regex": "(?x)" + ("a?" * 15 + "#|\n") * 2000}, "2000 repeats"),
        ({"regex": "|".join(["a?" * 1900] * 30)}, "2000 repeats"),
        ({"json": string(pattern="a?" * 30_000)}, "2000 repeats"),
        ({"json": {"patternProperties": {"a?" * 30_000: {}}}}, "2000 repeats"),
        ({"json": {"propertyNames": {"pattern": "a?" * 30_000}}}, "2000 repeats"),
        ({"json": {"x-guidance": {"key_separator": "a?" * 30_000}}}, "2000 repeats"),
        ({"json": {"anyOf": [string(pattern="a?" * 1900 + str(n)) for n in range(30)]}}, "2000 repeats"),
        ({"json_object": True, "whitespace_pattern": " ?" * 30_000}, "2000 repeats"),
        ({"grammar": "root ::= " + '"a"? ' * 20_000}, "2000 repeats"),
        ({"grammar": "start: %json " + json.dumps(string(pattern="a?" * 30_000))}, "2000 repeats"),
        (chain("A", "# #", 15, '"a"?'), "2000 repeats"),
        *((chain(name, "#", 8000), "1500 rules") for name in "aA"),
        ({"regex": r"\w" * 30_000}, "4096 Unicode classes"),
        ({"json": {"properties": keys(5000)}}, "2000 optional keys"),
        ({"json": {"patternProperties": keys(2000)}}, "32 entries"),
        (
            {"json": {"allOf": [{"properties": keys(900), "additionalProperties": False}, {"minProperties": 1}]}},
            "128 optional",
        ),
        ({"json": {"type": "integer", "multipleOf": 999_999_937}}, "too much work"),
        ({"regex": "(?i)" + r"[\x00-\x{10FFFF}]" * 1000}, "4096 Unicode classes"),
        ({"json": {"anyOf": [{"multipleOf": 100_001 + n} for n in range(1000)]}}, "16 values of multipleOf"),
        ({"json": {"pattern": "|".join(keys(5000)), "enum": list(keys(5000))}}, "5000 alternatives"),
        (
            {
                "json": json.dumps(
                    {"allOf": [{"allOf": [{}] * 9000}] + [{"propertyNames": {"$ref": "#/allOf/0"}}] * 999}
                )
            },
            "parts to search",
        ),
        ({"json": {"oneOf": [{"const": 1}, {"const": 1.0}]}}, "may overlap"),
        ({"json": {"$ref": "#a", "$defs": {"a": string(pattern="a?" * 30_000) | {"$anchor": "a"}}}}, "2000 repeats"),
        ({"regex": "(?!a)b"}, "cannot look around"),
        ({"regex": "("}, "not valid: unclosed group"),
        ({"json": {"oneOf": [{"type": "integer"}, {"type": "number"}]}}, "may overlap"),
        ({"json": {"type": "object", "if": {}, "then": {}}}, '"if", "then" cannot be enforced'),
        ({"json": string(minLength=2, maxLength=1)}, "no text can match"),
        ({"json": {"$ref": "#/$defs/missing"}}, "not in the schema"),
        ({"json": {"properties": 3}}, "wrong type"),
        ({"grammar": "root ::= other"}, "'other' is not defined"),
        ({"grammar": 'root ::= "a'}, "line 1"),
        ({"grammar": "start: other"}, "other. is not defined"),
        ({"grammar": "start: a\na[max_tokens=3]: /.*/"}, "'max_tokens'"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_form_that_cannot_be_enforced_or_would_take_too_long_is_refused_in_our_words(llm, form, message):
    with pytest.raises(RequestError, match=message) as caught:
        llm.generate("a", SamplingParams(structured_outputs=form))
    assert len(str(caught.value)) < 250 and not re.search(
        r"(?i)guidance|fuel|lexer|coerce|verbose|\n", str(caught.value)
    )


@pytest.mark.parametrize(
    "form",
    [
        {"regex": "a{1000000000}"},
        {"regex": "|".join(f"w{index}" for index in range(10_000))},
        {"json": {"type": "array", "minItems": 10**8, "maxItems": 10**9}},
        {"json": string(minLength=10**9)},
        {"json": {"enum": list(keys(10_000))}},
        {"regex": "|".join(f"(word{index}s?)" for index in range(2500))},
        {"regex": "(?i)" + "|".join(rf"[a-z]\d{index}" for index in range(5000))},
        {"json": {"type": "object", "properties": keys(2500), "required": list(keys(2500))}},
        chain("a", "#", 1490),
        chain("A", "#", 1490),
        chain("a", "(" * 20 + "#" + ' "b")' * 20, 70),
    ],
    ids=lambda form: str(form)[:40],
)
def test_a_large_form_that_is_cheap_is_taken(llm, form):
    assert llm.generate("a", SamplingParams(max_tokens=2, structured_outputs=form))[0].outputs[0].text


def test_slow_masks_fail_once_they_have_overrun_and_quick_ones_go_on(grammars):
    grammar = grammars.compile(StructuredOutputsParams(regex="a slow one"))
    for seconds in [0.4, *[0.001] * 10, 0.4]:
        grammar.charge(seconds)
    with pytest.raises(ValueError, match="too much work"):
        grammar.charge(0.4)
    assert not isinstance(GrammarState(grammar, [END]).masks(NO_DRAFT)[0], str)
