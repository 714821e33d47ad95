"""The tokenizer in a GGUF file gives the ids of the one that it was converted from."""

import functools
import random
from itertools import pairwise

import pytest
import transformers
from gguf import TokenType
from huggingface_hub import hf_hub_download
from tokenizers import AddedToken, Regex, Tokenizer, models, pre_tokenizers, trainers
from transformers.convert_slow_tokenizer import TikTokenConverter

from forerun import LLM, ModelError
from forerun.core.loader.checkpoint import Checkpoint
from gguf_files import small, vocabulary_keys, write_gguf
from support import PLAIN, SMOL, byte_tokenizer, greedy, run, save

PIECES = ["the", "The", "HTTPServer", "camelCase", "'s", "'LL", "1234567", "0", "½", "é", "e\u0301", "中文", "🦙", "ǅ"]
PIECES += [" ", " ", "  ", "\n", "\r\n", "\t", "\u00a0", ".", "!?", "/", "_", "<think>", "<|turn|>"]
# Mistral's own pattern, as transformers restores it.
TEKKEN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|"
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|"
    r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# The pattern of tiktoken's o200k_base.
O200K = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?|"
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?|"
    r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def texts(seed, pieces=PIECES):
    rng = random.Random(seed)
    return ["".join(rng.choices(pieces, k=rng.randint(0, 12))) for _ in range(400)]


@functools.cache
def learnt():
    """Merges that were learnt from text that is not cut into words, so that any wrong cut changes the ids."""
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=900, initial_alphabet=alphabet, show_progress=False)
    core.train_from_iterator(texts(0, PIECES[:-2]), trainer)
    keys = vocabulary_keys(transformers.PreTrainedTokenizerFast(tokenizer_object=core))
    tokens = dict.fromkeys([*keys["tokenizer.ggml.tokens"], "Ġthe", "Case", "<s>"])  # no merge need lead to these
    merges = [tuple(merge.split(" ")) for merge in keys["tokenizer.ggml.merges"]]
    return {token: index for index, token in enumerate(tokens)}, merges


def tiktoken_kind(pattern, bos=True):
    core = Tokenizer(models.BPE(*learnt(), ignore_merges=True))
    spelling = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    core.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(pattern), "isolated"), spelling])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", add_bos_token=bos)


ORIGINALS = {
    "gpt-2": lambda: transformers.GPT2Tokenizer(*learnt()),
    "qwen2": lambda: transformers.Qwen2Tokenizer(*learnt()),
    "qwen35": lambda: transformers.Qwen3_5Tokenizer(*learnt()),
    "gpt-4o": lambda: tiktoken_kind(O200K, bos=False),
    "llama-bpe": lambda: tiktoken_kind(TikTokenConverter().pattern),
    "tekken": lambda: tiktoken_kind(TEKKEN),
    "smollm": lambda: transformers.PreTrainedTokenizerFast(tokenizer_file=hf_hub_download(SMOL, "tokenizer.json")),
}


def tokenizer_in(folder, keys):
    write_gguf(folder / "a.gguf", small(), keys=keys)
    return Checkpoint(folder / "a.gguf", None).tokenizer()


@pytest.mark.parametrize("pre", ORIGINALS)
def test_byte_level_tokenizers_give_the_ids_of_the_original(tmp_path, pre):
    original = ORIGINALS[pre]()
    original.add_tokens([AddedToken("<think>", normalized=False)])
    original.add_tokens(["<|turn|>"], special_tokens=True)
    ours = tokenizer_in(tmp_path, vocabulary_keys(original, pre, len(original) + 9))
    assert ours.get_vocab() == original.get_vocab()
    for text in texts(1):
        assert ours.encode(text) == original.encode(text), text
    assert ours.decode(ours.encode("<think> 🦙é .<|turn|>"), skip_special_tokens=True) == "<think> 🦙é ."


def by_sentencepiece(text, scores, ids):
    """Join the leftmost neighbours that make the best piece, until none do. What is then no piece becomes bytes."""
    symbols = list(text.replace(" ", "▁"))
    while joins := [(-scores[a + b], place) for place, (a, b) in enumerate(pairwise(symbols)) if a + b in scores]:
        place = min(joins)[1]
        symbols[place : place + 2] = ["".join(symbols[place : place + 2])]
    spelt = ([one] if one in scores else [f"<0x{byte:02X}>" for byte in one.encode()] for one in symbols)
    return [ids[piece] for pieces in spelt for piece in pieces]


@pytest.mark.parametrize("lead", [None, False])
def test_sentencepiece_follows_the_scores_and_falls_back_on_bytes(tmp_path, lead):
    pieces = [*"▁thea", "th", "he", "▁t", "the", "▁the", "▁a", "at", "▁▁", "▁at", "eat", "ea", "heat", "▁▁▁▁"]
    scores = dict(zip(pieces, map(float, random.Random(0).sample(range(-99, 0), len(pieces))), strict=True))
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *pieces]
    kinds = [TokenType.UNKNOWN, *[TokenType.CONTROL] * 2, *[TokenType.BYTE] * 256, *[TokenType.NORMAL] * len(pieces)]
    keys = {"model": "llama", "tokens": tokens, "token_type": list(map(int, kinds)), "bos_token_id": 1}
    keys |= {"scores": [scores.get(token, 0.0) for token in tokens], "add_space_prefix": lead}
    ours = tokenizer_in(tmp_path, {f"tokenizer.ggml.{key}": value for key, value in keys.items()})
    ids, space = {token: index for index, token in enumerate(tokens)}, " " * (lead is None)
    for text in filter(None, texts(2, [*"   thea", "the", "heat", "\n", "🦙"])):
        assert ours.encode(text) == [1, *by_sentencepiece(space + text, scores, ids)], text
        assert ours.decode(ours.encode(text)[1:]) == text
    assert ours.encode("</s>the") == [1, 2, *by_sentencepiece(space + "the", scores, ids)]


def test_gemma_4s_tokenizer_follows_its_merges_and_ends_a_turn_at_a_tool_call(tmp_path):
    merges = [("▁", "▁"), ("h", "e"), ("▁", "t"), ("▁t", "he"), ("\n", "\n"), ("a", "▁")]
    special = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", "<turn|>"]
    pieces = [*(f"<0x{byte:02X}>" for byte in range(256)), *"▁thea\n", *map("".join, merges), "<|tool_response>"]
    original = transformers.GemmaTokenizer({token: at for at, token in enumerate(special + pieces)}, merges)
    kinds = [TokenType.CONTROL] * 6 + [TokenType.BYTE] * 256 + [TokenType.NORMAL] * 12 + [TokenType.USER_DEFINED]
    keys = {"model": "gemma4", "tokens": special + pieces, "token_type": list(map(int, kinds)), "bos_token_id": 2}
    keys |= {"merges": [*map(" ".join, merges)], "add_space_prefix": False}
    ours = tokenizer_in(tmp_path, {f"tokenizer.ggml.{key}": value for key, value in keys.items()})
    for text in texts(2, [*"   thea", "the", "\n", "🦙"]):
        assert ours.encode(text) == [2, *original.encode(text, add_special_tokens=False)], text
        assert ours.decode(ours.encode(text)[1:]) == text
    assert Checkpoint(tmp_path / "a.gguf", None).generation_config()["eos_token_id"] == [1, 5, 274]


def test_a_reply_of_gpt_oss_goes_on_past_the_end_of_a_message(tmp_path):
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(["<|end|>", "<|return|>", "<|call|>"], special_tokens=True)
    tokenizer_in(tmp_path, vocabulary_keys(tokenizer))
    assert Checkpoint(tmp_path / "a.gguf", None).generation_config()["eos_token_id"] == [256, 258, 259]


def test_named_chat_templates_are_kept_beside_the_default(tmp_path):
    ours = tokenizer_in(tmp_path, vocabulary_keys(byte_tokenizer()) | {"tokenizer.chat_template.rag": "{{ 1 + 1 }}"})
    render = functools.partial(ours.apply_chat_template, [{"role": "user", "content": "hi"}], tokenize=False)
    assert (render(), render(chat_template="rag")) == ("[user]hi[reply]", "2")


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("pre", "next-year", "unknown pre-tokenizer 'next-year'"),
        ("pre", None, "names no pre-tokenizer"),
        ("model", "rwkv", "unknown kind 'rwkv'"),
        ("merges", ["no such"], "vocabulary is damaged"),
    ],
)
def test_a_tokenizer_is_never_guessed_and_another_can_stand_in(tmp_path, key, value, message):
    keys = vocabulary_keys(byte_tokenizer()) | {f"tokenizer.ggml.{key}": value}
    write_gguf(path := tmp_path / "a.gguf", small(), keys=keys)
    with pytest.raises(ModelError, match=f"{message}.* set `tokenizer`"):
        LLM(path, speculative_config=PLAIN)
    other = save(tmp_path / "other", byte_tokenizer())
    assert run(path, greedy(1), "hi", tokenizer=other).prompt_token_ids == byte_tokenizer().encode("hi")
