"""Builds the tokenizer that a GGUF file was converted from."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from forerun.core.errors import ModelError, describe

_WAY_OUT = "set `tokenizer` to the original model, or skip_tokenizer_init to work on ids"
_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
_TEMPLATE = "tokenizer.chat_template"
_NAMED = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
# A file has room for one stop token of each kind, so llama.cpp knows the others by name.
_ENDS = ("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>", "<|end|>")
_ENDS_OF_GEMMA = ("<eos>", "<end_of_turn>")
_ENDS_OF_GEMMA_4 = ("<turn|>", "<|tool_response>")
_ENDS_OF_HARMONY = ("<|return|>", "<|call|>")  # there <|end|> closes only one message of a reply

_GPT_2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_ENDING = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_WORDS = _ENDING + r"|[^\r\n\p{L}\p{N}]?\p{L}+"
_SIGNS, _SPACES = r" ?[^\s\p{L}\p{N}]+", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_LEAD, _UPPER, _LOWER = r"[^\r\n\p{L}\p{N}]?", r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_LLAMA_3 = rf"{_WORDS}|\p{{N}}{{1,3}}|{_SIGNS}[\r\n]*|{_SPACES}"
_QWEN_2 = rf"{_WORDS}|\p{{N}}|{_SIGNS}[\r\n]*|{_SPACES}"
_QWEN_3_5 = rf"{_ENDING}|{_LEAD}[\p{{L}}\p{{M}}]+|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_SPACES}"
_CASED = (f"{_LEAD}{_UPPER}*{_LOWER}+", f"{_LEAD}{_UPPER}+{_LOWER}*")
_GPT_4O = rf"{_CASED[0]}{_ENDING}?|{_CASED[1]}{_ENDING}?|\p{{N}}{{1,3}}|{_SIGNS}[\r\n/]*|{_SPACES}"
_TEKKEN = rf"{_CASED[0]}|{_CASED[1]}|\p{{N}}|{_SIGNS}[\r\n/]*|{_SPACES}"


@dataclass(frozen=True)
class _Rules:
    """What a byte-level tokenizer does besides merging. A file holds only a name for it, in `tokenizer.ggml.pre`."""

    splits: tuple[str, ...]  # each pattern cuts the pieces of the one before
    nfc: bool = False
    whole_words: bool = False  # a piece that is a token is taken as it is, whatever the merges would make of it
    bos: bool = False  # unless the file says


_RULES = {
    name: rules
    for names, rules in {
        "gpt-2 phi-2": _Rules((_GPT_2,)),
        "mpt olmo": _Rules((_GPT_2,), nfc=True),
        "smollm starcoder refact": _Rules((r"\p{N}", _GPT_2)),
        "llama-bpe llama3 llama-v3 lfm2": _Rules((_LLAMA_3,), whole_words=True, bos=True),
        "smaug-bpe dbrx": _Rules((_LLAMA_3,)),
        "qwen2 deepseek-r1-qwen": _Rules((_QWEN_2,), nfc=True),
        "qwen35": _Rules((_QWEN_3_5,), nfc=True),
        "gpt-4o": _Rules((_GPT_4O,), whole_words=True),
        "tekken": _Rules((_TEKKEN,), whole_words=True, bos=True),
        "deepseek-coder": _Rules((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[一-龥ࠀ-一가-퟿]+", r"\p{N}"), bos=True),
    }.items()
    for name in names.split()
}


class _Vocabulary:
    """The metadata under `tokenizer.ggml`."""

    def __init__(self, metadata: Mapping[str, Any]) -> None:
        self.keys = {key.removeprefix("tokenizer.ggml."): value for key, value in metadata.items()}
        self.tokens: list[str] = list(self.keys.get("tokens", ()))
        self._kinds = np.asarray(self.keys.get("token_type", [TokenType.NORMAL] * len(self.tokens)))

    def of_kind(self, *kinds: TokenType) -> list[int]:
        return np.flatnonzero(np.isin(self._kinds[: len(self.tokens)], kinds)).tolist()

    def ids(self) -> dict[str, int]:
        """Leave out the tokens that the converter made up, to fill the embedding's last rows."""
        count, unused = len(self.tokens), set(self.of_kind(TokenType.UNUSED, TokenType.USER_DEFINED))
        while count - 1 in unused and self.tokens[count - 1] == f"[PAD{count - 1}]":
            count -= 1
        return dict(zip(reversed(self.tokens[:count]), reversed(range(count)), strict=True))  # the first of two alike

    def merges(self) -> list[Any]:
        return [tuple(merge.split(" ")) for merge in self.keys.get("merges", ())]

    def named(self, role: str) -> str | None:
        index = self.keys.get(f"{role}_token_id", -1)
        return self.tokens[index] if index in range(len(self.tokens)) else None


def _byte_level(vocabulary: _Vocabulary, ids: dict[str, int], rules: _Rules) -> Tokenizer:
    core = Tokenizer(models.BPE(ids, vocabulary.merges(), ignore_merges=rules.whole_words))
    if rules.nfc:
        core.normalizer = normalizers.NFC()
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in rules.splits]
    spelling = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    core.pre_tokenizer = pre_tokenizers.Sequence([*splits, spelling])
    core.decoder = decoders.ByteLevel()
    return core


def _implied_merges(pieces: Mapping[str, float]) -> Sequence[tuple[str, str]]:
    """SentencePiece joins the neighbours that make the piece with the best score."""
    halves = ((piece[:cut], piece[cut:]) for piece in pieces for cut in range(1, len(piece)))
    merges = [(left, right) for left, right in halves if left in pieces and right in pieces]
    return sorted(merges, key=lambda pair: (-pieces[pair[0] + pair[1]], -len(pair[0]), -len(pair[1])))


def _sentencepiece(vocabulary: _Vocabulary, ids: dict[str, int]) -> Tokenizer:
    if vocabulary.keys["model"] == "gemma4":
        merges = vocabulary.merges()
    else:
        scores = vocabulary.keys["scores"].tolist()
        pieces = {vocabulary.tokens[index]: scores[index] for index in vocabulary.of_kind(TokenType.NORMAL)}
        merges = list(_implied_merges(pieces))
    unknown = next((vocabulary.tokens[index] for index in vocabulary.of_kind(TokenType.UNKNOWN)), None)
    core = Tokenizer(models.BPE(ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))
    lead = bool(vocabulary.keys.get("add_space_prefix", True))
    core.normalizer = normalizers.Sequence([*[normalizers.Prepend(_SPACE)] * lead, normalizers.Replace(" ", _SPACE)])
    steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    core.decoder = decoders.Sequence([*steps, *[decoders.Strip(" ", 1, 0)] * lead])
    return core


def _chat_template(metadata: Mapping[str, Any]) -> str | dict[str, str] | None:
    named = {key.removeprefix(f"{_TEMPLATE}."): metadata[key] for key in metadata if key.startswith(f"{_TEMPLATE}.")}
    default = metadata.get(_TEMPLATE)
    return named | ({"default": default} if default else {}) if named else default


def _wrapped(name: str, metadata: Mapping[str, Any], rules: _Rules | None) -> Any:
    from transformers import PreTrainedTokenizerFast

    vocabulary = _Vocabulary(metadata)
    ids = vocabulary.ids()
    core = _byte_level(vocabulary, ids, rules) if rules else _sentencepiece(vocabulary, ids)
    special = set(vocabulary.of_kind(TokenType.CONTROL, TokenType.UNKNOWN))
    added = {
        vocabulary.tokens[index]: index in special for index in {*special, *vocabulary.of_kind(TokenType.USER_DEFINED)}
    }
    core.add_tokens([AddedToken(text, normalized=False, special=added[text]) for text in added if text in ids])
    named = {key: token for key, role in _NAMED.items() if (token := vocabulary.named(role)) in ids}
    return PreTrainedTokenizerFast(
        tokenizer_object=core,
        add_bos_token="bos_token" in named and vocabulary.keys.get("add_bos_token", rules.bos if rules else True),
        add_eos_token="eos_token" in named and vocabulary.keys.get("add_eos_token", False),
        chat_template=_chat_template(metadata),
        **named,
    )


def build_tokenizer(name: str, metadata: Mapping[str, Any]) -> Any:
    """Return transformers' tokenizer, or None if the file has none."""
    kind, pre = metadata.get("tokenizer.ggml.model", "none"), metadata.get("tokenizer.ggml.pre")
    problem = f"cannot load the tokenizer of {name!r}"
    if kind in ("none", "no_vocab"):
        return None
    if kind not in ("gpt2", "llama", "gemma4"):
        raise ModelError(f"{problem}: it is of the unknown kind {kind!r:.60}; {_WAY_OUT}")
    if kind == "gpt2" and pre not in _RULES:
        what = "names no pre-tokenizer" if pre is None else f"has the unknown pre-tokenizer {pre!r:.60}"
        raise ModelError(f"{problem}: it {what}, and a guess could split text wrongly; {_WAY_OUT}")
    try:
        return _wrapped(name, metadata, _RULES[str(pre)] if kind == "gpt2" else None)
    except Exception as error:
        raise ModelError(f"{problem}: its vocabulary is damaged ({describe(error):.200}); {_WAY_OUT}") from error


def stop_tokens(metadata: Mapping[str, Any]) -> list[int]:
    vocabulary = _Vocabulary(metadata)
    given = (vocabulary.keys.get(f"{role}_token_id") for role in ("eos", "eot", "eom"))
    special = {vocabulary.tokens[index]: index for index in vocabulary.of_kind(TokenType.CONTROL)}
    names = {*_ENDS, *_ENDS_OF_GEMMA}
    if special.keys() >= {*_ENDS_OF_HARMONY}:
        names = names - {"<|end|>"} | {*_ENDS_OF_HARMONY}
    if vocabulary.keys.get("model") == "gemma4":
        special |= {vocabulary.tokens[index]: index for index in vocabulary.of_kind(TokenType.USER_DEFINED)}
        names |= {*_ENDS_OF_GEMMA_4}
    by_name = (special[name] for name in names & special.keys())
    return sorted({*given, *by_name} - {None})  # type: ignore[arg-type]
