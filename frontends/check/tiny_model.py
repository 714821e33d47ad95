"""The tiny random models that plugins are checked on."""

import functools
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from forerun.core.config.settings import Settings
from forerun.core.registry.plugin_set import Target, load_target

NODES = 4  # in a draft
LAYERS, WIDTH, CONTEXT = 8, 32, 128
VOCABULARY, FEW_TOKENS = 256, 8  # the two models' vocabulary sizes; a bias shows sooner among few tokens
ON_TINY_MODEL = (
    f"on a model of {LAYERS} layers, width {WIDTH} and {VOCABULARY} tokens; take such sizes from setup.target, or "
    "choose options for it in options_to_check()"
)


def settings_for(folder: Path, **values: Any) -> Settings:
    """Settings for the model in `folder`, which the user's config file and environment do not affect."""
    sizes: dict[str, Any] = {"max_num_batched_tokens": 512, "kv_cache_tokens": 8192}
    switches: dict[str, Any] = {"share_history": False, "enable_prefix_caching": False, "warm_up": False}
    return Settings(model=str(folder), device="cpu", **sizes | switches | values)


@dataclass(frozen=True)
class TinyModel:
    """A random Llama, saved in a temporary folder and loaded by both transformers and forerun."""

    folder: Path
    module: Any  # transformers' own, which gives the true distributions
    target: Target
    _directory: tempfile.TemporaryDirectory[str]  # held so that `folder` is not deleted

    @torch.no_grad()
    def logits(self, texts: list[list[int]]) -> torch.Tensor:
        return self.module(torch.tensor(texts), use_cache=False).logits


def _save_tokenizer(folder: Path) -> None:
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    bytewise = Tokenizer(models.BPE({character: index for index, character in enumerate(alphabet)}, []))
    bytewise.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    bytewise.decoder = decoders.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=bytewise).save_pretrained(folder)


@functools.cache
def tiny_model(vocab_size: int, eos: int | None = None) -> TinyModel:
    sizes = {"hidden_size": WIDTH, "intermediate_size": 2 * WIDTH, "num_attention_heads": 2, "num_key_value_heads": 1}
    layers = LAYERS if vocab_size == VOCABULARY else 1
    ends = {"max_position_embeddings": CONTEXT, "bos_token_id": None, "eos_token_id": eos}
    config = LlamaConfig(vocab_size=vocab_size, num_hidden_layers=layers, initializer_range=0.1, **sizes, **ends)
    with torch.random.fork_rng([]), torch.no_grad():
        torch.default_generator.manual_seed(0)
        module = LlamaForCausalLM(config).eval()
        module.lm_head.weight *= 2
        module.model.embed_tokens.weight *= 8  # so the last token says much of the next, and drafts can be good
    directory = tempfile.TemporaryDirectory(prefix="forerun-check-")
    folder = Path(directory.name)
    config.save_pretrained(folder)
    save_file(module.state_dict(), folder / "model.safetensors")
    if vocab_size == VOCABULARY:
        _save_tokenizer(folder)
    return TinyModel(folder, module, load_target(settings_for(folder)), directory)
