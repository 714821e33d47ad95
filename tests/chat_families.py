"""A tiny model of each family that calls tools, with its markers and a chat template that writes calls in its way."""

import functools
from dataclasses import dataclass

from tokenizers import AddedToken

from forerun import LLM
from support import PLAIN, build, byte_tokenizer

_TOOLS = "{% if tools %}<|turn|>tools\n{{ tools | tojson }}<end>{% endif %}"
_THINK = "{% if m.reasoning_content %}<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}"
_ONE_CALL = "{% if m.tool_calls and m.tool_calls[1:] %}{{ raise_exception('one call') }}{% endif %}"
_NINE = "{% if c.id | length != 9 %}{{ raise_exception('nine') }}{% endif %}"
_GEMMA_VALUE = (
    '{% macro value(v) %}{% if v is string %}<|"|>{{ v }}<|"|>{% elif v is mapping %}{{ "{" }}'
    "{% for k, x in v | dictsort %}{{ k }}:{{ value(x) }}{{ '' if loop.last else ',' }}{% endfor %}}"
    "{% elif v is iterable %}[{% for x in v %}{{ value(x) }}{{ '' if loop.last else ',' }}{% endfor %}]"
    "{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
)


def _calls(each, before="", between="", after=""):
    loop = "{% for c in m.tool_calls %}{% set f = c.function %}" + each
    loop += "{% if not loop.last %}{{ " + repr(between) + " }}{% endif %}{% endfor %}"
    return "{% if m.tool_calls %}" + before + loop + after + "{% endif %}"


@dataclass(frozen=True)
class Family:
    assistant: str  # the template of an assistant's message
    special: tuple = ()
    added: tuple = ()
    start: str = ""  # of the template
    reply: str = ""  # what it writes after the header of a reply
    reasons: bool = False
    parallel: bool = True
    talks: bool = True  # before a call

    @property
    def template(self):
        return (
            self.start
            + _TOOLS
            + "{% for m in messages %}<|turn|>{{ m.role }}:{% if m.role == 'assistant' %}"
            + self.assistant
            + "{% else %}{{ m.content }}{% endif %}<end>{% endfor %}"
            + "{% if add_generation_prompt %}<|turn|>assistant:"
            + self.reply
            + "{% endif %}"
        )


_NEXT_LINE = "{{ m.content }}{{ '\n' if m.content and m.tool_calls else '' }}"
_JSON_CALL = '{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}}'
_HERMES = _THINK + _NEXT_LINE + _calls("<tool_call>\n" + _JSON_CALL + "\n</tool_call>", between="\n")
_QWEN_TOKENS = ("<think>", "</think>", "<tool_call>", "</tool_call>")
_PARAMETERS = (
    "{% for k, v in f.arguments.items() %}<parameter={{ k }}>\n"
    "{{ v | tojson if v is iterable and v is not string else v }}\n</parameter>\n{% endfor %}"
)
_ROLE = "<|start|>assistant"
FAMILIES = {
    "qwen3": Family(_HERMES, added=_QWEN_TOKENS, reasons=True),
    "hermes, in plain text": Family(_HERMES, reasons=True),
    "qwen3.5": Family(
        _THINK
        + _NEXT_LINE
        + _calls("<tool_call>\n<function={{ f.name }}>\n" + _PARAMETERS + "</function>\n</tool_call>", between="\n"),
        added=_QWEN_TOKENS,
        reply="{{ '<think>\n\n</think>\n\n' if enable_thinking is false else '<think>\n' }}",
        reasons=True,
    ),
    "llama3": Family(
        _ONE_CALL + "{{ m.content }}" + _calls("{{ '' }}" + _JSON_CALL.replace('"arguments"', '"parameters"')),
        special=("<|python_tag|>",),
        parallel=False,
        talks=False,
    ),
    "mistral": Family(
        "{% if m.reasoning %}[THINK]{{ m.reasoning }}[/THINK]{% endif %}{{ m.content }}"
        + _calls("[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}"),
        special=("[TOOL_CALLS]", "[ARGS]", "[THINK]", "[/THINK]"),
        reasons=True,
    ),
    "mistral, as a list": Family(
        "{{ m.content }}" + _calls(_NINE + _JSON_CALL, "[TOOL_CALLS][", ", ", "]"), special=("[TOOL_CALLS]",)
    ),
    "gemma4": Family(
        "{% if m.reasoning %}<|channel>thought\n{{ m.reasoning }}\n<channel|>{% endif %}{{ m.content }}"
        + _calls("<|tool_call>call:{{ f.name }}{{ value(f.arguments) }}<tool_call|>"),
        special=("<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>'),
        start=_GEMMA_VALUE,
        reasons=True,
    ),
    "gpt-oss": Family(
        _ONE_CALL
        + "{% if m.thinking %}<|channel|>analysis<|message|>{{ m.thinking }}<|end|>"
        + _ROLE
        + "{% endif %}{% if not m.tool_calls %}<|channel|>final<|message|>{{ m.content }}{% endif %}"
        + _calls(
            "<|channel|>commentary to=functions.{{ f.name }} <|constrain|>json<|message|>{{ f.arguments | tojson }}"
        ),
        special=("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"),
        reasons=True,
        parallel=False,
        talks=False,
    ),
    "lfm2": Family(
        "{{ m.content }}"
        + _calls(
            "{{ f.name }}({% for k, v in f.arguments.items() %}{{ k }}={{ v | tojson }}"
            "{{ '' if loop.last else ', ' }}{% endfor %})",
            "<|tool_call_start|>[",
            ", ",
            "]<|tool_call_end|>",
        ),
        special=("<|tool_call_start|>", "<|tool_call_end|>"),
    ),
}
NO_TOOLS = "no tools"  # a template that knows none, as SmolLM2's
ALL = [*FAMILIES, NO_TOOLS]


def tokenizer_of(name):
    tokenizer = byte_tokenizer()
    family = FAMILIES.get(name, Family("{{ m.content }}"))
    tokenizer.add_tokens(["<|turn|>", *family.special], special_tokens=True)
    tokenizer.add_tokens([AddedToken(one, normalized=False) for one in family.added])
    tokenizer.chat_template = family.template.replace(_TOOLS, "") if name == NO_TOOLS else family.template
    return tokenizer


def model_for(tokenizer):
    return build(vocab_size=len(tokenizer), eos_token_id=256, max_position_embeddings=8192, num_hidden_layers=1)


def new_llm(name, **settings):
    tokenizer = tokenizer_of(name)
    settings = {"speculative_config": PLAIN, "kv_cache_tokens": 16384, "tokenizer": tokenizer} | settings
    return LLM(model_for(tokenizer), **settings)


llm_of = functools.cache(new_llm)


def reply_text(name, message):
    """What a model of the family writes to give this message, by its template."""
    if name == NO_TOOLS:
        source = "{{ m.content }}" + _calls(_JSON_CALL, "<tool_call>[", ", ", "]</tool_call>")
    else:
        source = FAMILIES[name].start + FAMILIES[name].assistant
    message = message | dict.fromkeys(("reasoning_content", "thinking"), message.get("reasoning"))
    text = tokenizer_of_any().apply_chat_template([message], chat_template=source, tokenize=False, m=message)
    return text.removeprefix("<think>\n") if name == "qwen3.5" else text


tokenizer_of_any = functools.cache(byte_tokenizer)


def saying(tokens):
    """A logits processor that makes a model write these tokens and end, if nothing forbids them."""

    def lead(output, logits):
        if output == tokens[: len(output)]:
            logits[[*tokens, 256][len(output)]] += 1000
        return logits

    return lead


def function(name, strict=False, **properties):
    """A tool whose parameters are all required, but for those whose names end in an underscore."""
    required = [key for key in properties if not key.endswith("_")]
    parameters = {"type": "object", "properties": properties, "required": required}
    return {
        "type": "function",
        "function": {"name": name, "parameters": parameters} | ({"strict": True} if strict else {}),
    }


def called(name, **arguments):
    return {"id": "a1b2c3d4e", "type": "function", "function": {"name": name, "arguments": arguments}}
