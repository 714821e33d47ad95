"""Small tokenizers of the kinds that models use, each with added tokens that are text and some that are special."""

import transformers
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors

from support import byte_tokenizer

WORDS = ["<think>", "</think>", "true", "left"]


def _with_added(tokenizer):
    tokenizer.add_tokens([AddedToken(word, normalized=False) for word in WORDS])
    tokenizer.add_tokens(["<|turn|>", "<|pad|>"], special_tokens=True)
    return tokenizer


def byte_level():
    return _with_added(byte_tokenizer())


def sentencepiece(metaspace=False):
    """Llama 2's kind, with byte fallback and a space before the text, and Gemma's added token of two spaces."""
    letters = "▁abcdefghijklmnopqrstuvwxyz"
    pieces = ["<s>", "<end>", *(f"<0x{byte:02X}>" for byte in range(256)), *letters, "▁a", "▁▁", "▁b"]
    core = Tokenizer(
        models.BPE(
            {piece: index for index, piece in enumerate(pieces)},
            [("▁", "▁"), ("▁", "a"), ("▁", "b")],
            byte_fallback=True,
        )
    )
    core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    core.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", 0)])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    core.decoder = decoders.Sequence([decoders.Metaspace(), *steps[1:3]] if metaspace else steps)
    core.add_tokens([AddedToken("▁▁", normalized=False)])
    return _with_added(transformers.PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="<end>"))
