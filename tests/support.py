"""Tiny models, a plain transformers loop to compare with, and proposers whose drafts a test controls."""

import functools
import json
import random
from pathlib import Path
from typing import Any

import pytest
import torch
import transformers
from pydantic import BaseModel
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import forerun
from forerun import LLM, SamplingParams

TESTS = Path(__file__).parent
ROOT = TESTS.parent
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PLAIN = {"method": "none"}
WHOLE = {"num_speculative_tokens": 4}  # drafts that do not depend on the clock
PROMPT = [5, 9, 14, 3, 27, 9, 14, 40, 8]


def build(family="llama", seed=0, **overrides):
    """A random model. Norms and biases are drawn too, so that leaving one out shows."""
    sizes = {
        "vocab_size": 64,
        "hidden_size": 40,
        "intermediate_size": 56,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 10,
        "max_position_embeddings": 128,
        "bos_token_id": None,
        "eos_token_id": None,
        "pad_token_id": None,
    }
    settings = {key: value for key, value in (sizes | overrides).items() if value != "omit"}
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(family, **settings)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += torch.randn_like(parameter) * 0.2
    return model


_shared = set()


@functools.cache
def tiny(*args, **overrides):
    """A model that tests share, and so must not change."""
    _shared.add(model := build(*args, **overrides))
    return model


def byte_tokenizer(shift=0):
    """One token for each byte, then the end token, 256."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({char: (index + shift) % 256 for index, char in enumerate(alphabet)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<end>")
    tokenizer.chat_template = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}[reply]"
    return tokenizer


def save(folder, model, tokenizer=None, **options):
    model.save_pretrained(folder, **options)
    if tokenizer:
        tokenizer.save_pretrained(folder)
    return str(folder)


def ids(tokens=PROMPT):
    return {"prompt_token_ids": list(tokens)}


def greedy(max_tokens=20, **params):
    return SamplingParams(temperature=0, max_tokens=max_tokens, **params)


@torch.no_grad()
def _logits(model, tokens):
    return model(torch.tensor([tokens]), use_cache=False).logits[0].float()


_remembered_logits = functools.lru_cache(2048)(_logits)


def logits_of(model, tokens):
    return _remembered_logits(model, tuple(tokens)).clone() if model in _shared else _logits(model, tokens)


def baseline(model, prompt, count, process=lambda tokens, logits: logits):
    """Greedy tokens from transformers, one pass each, with each token's raw and processed logits."""
    tokens, raw, processed = list(prompt), [], []
    for _ in range(count):
        raw.append(logits_of(model, tokens)[-1])
        processed.append(process(tokens, raw[-1].clone()))
        tokens.append(int(processed[-1].argmax()))
    return tokens[len(prompt) :], torch.stack(raw), torch.stack(processed)


def assert_matches(result, model, prompt, count):
    """Each token is transformers' best after those before it, which one pass can show."""
    tokens = result.outputs[0].token_ids
    logits = logits_of(model, [*prompt, *tokens[:-1]])[len(prompt) - 1 :]
    assert len(tokens) == count and tokens == logits.argmax(1).tolist()
    for row, expected in zip(result.outputs[0].logprobs, logits.log_softmax(1), strict=True):
        assert {token: entry.logprob for token, entry in row.items()} == pytest.approx(
            {token: float(expected[token]) for token in row}, abs=2e-3
        )


def plugin(**classes):
    """A plugin that registers each class under its keyword."""

    def register_all(register, base):
        for name, cls in classes.items():
            if issubclass(cls, base):
                register(name, cls)

    class Hooks:
        @forerun.hookimpl
        def register_proposers(self, register):
            register_all(register, forerun.Proposer)

        @forerun.hookimpl
        def register_acceptors(self, register):
            register_all(register, forerun.Acceptor)

        @forerun.hookimpl
        def register_observers(self, register):
            register_all(register, forerun.Observer)

        @forerun.hookimpl
        def register_trainers(self, register):
            register_all(register, forerun.Trainer)

    return Hooks()


class Oracle(forerun.Proposer):
    """Knows each output in advance. It is right for `right` tokens of a draft, or a random number, then wrong."""

    class Options(BaseModel):
        answers: Any  # one list of tokens, or one for each (request id, choice)
        right: int | None = 1000
        trees: bool = False

    def __init__(self, setup):
        super().__init__(setup)
        self.needs = forerun.Needs(trees=self.options.trees)
        self.vocab_size, self.admissions, self.random = setup.target.vocab_size, {}, random.Random(0)

    def add(self, admission):
        self.admissions[admission.slot] = admission

    def draft(self, slot, position, limit):
        admission, answers = self.admissions[slot], self.options.answers
        answer = answers[admission.request_id, admission.choice] if isinstance(answers, dict) else answers
        truth = [*answer[position + 1 - admission.prompt_length :], *[0] * limit]
        right = self.random.randint(0, limit) if self.options.right is None else self.options.right
        tokens, parents, spine, depth = [], [], -1, 0
        for node in range(limit):
            if self.options.trees and self.random.random() < 0.45:
                parents.append(self.random.randint(-1, node - 1))
                tokens.append(self.random.randrange(self.vocab_size))
            else:
                parents.append(spine)
                tokens.append((truth[depth] + (depth >= right)) % self.vocab_size)
                spine, depth = node, depth + 1
        return tokens, parents

    def propose(self, proposal):
        drafts = [self.draft(*row) for row in zip(proposal.slots, proposal.positions, proposal.limits, strict=True)]
        return forerun.Draft.from_lists(*zip(*drafts, strict=True))


class Branching(forerun.TensorProposer):
    """A draft model's two best tokens, each continued greedily, a depth at a time."""

    class Options(BaseModel):
        model: Any

    def __init__(self, setup):
        self.model = setup.load_model(setup.options.model)
        self.needs = forerun.Needs(kv_layers=self.model.kv_layers, trees=True)

    def read(self, reading):
        return self.model.run(reading.places, reading.tokens, reading.last)

    def draft(self, frontier, state):
        order = torch.arange(frontier.width + 1, device=state.device).expand(len(state), -1)
        tokens, parents = state.topk(2).indices, (order - 2).clamp(min=-1)
        for start in range(0, frontier.width - 2, 2):
            logits = self.model.run(frontier.place(start, 2, parents[:, : start + 2]), tokens[:, start:])
            tokens = torch.cat([tokens, logits.argmax(1).view(-1, 2)], 1)
        return forerun.Draft(tokens, frontier.limits, parents[:, : tokens.shape[1]])


def oracle(answers, k=4, **options):
    """The keywords of an engine that drafts with `Oracle`."""
    config = {"method": "oracle", "answers": answers, "num_speculative_tokens": k, **options}
    return {"speculative_config": config, "plugins": [plugin(oracle=Oracle)]}


def run(model, params, prompt=None, **settings):
    """The result of one request on a fresh engine, which decodes plainly unless told otherwise."""
    with LLM(model, **{"speculative_config": PLAIN, **settings}) as llm:
        return llm.generate([ids() if prompt is None else prompt], params)[0]


def drain(engine):
    """The final result of every request, by id."""
    results = {}
    for _ in range(100_000):
        if not engine.has_unfinished_requests():
            return results
        results |= {result.request_id: result for result in engine.step() if result.finished}
    raise AssertionError("the engine makes no progress")


def read_trace(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def forcing(tokens):
    """A logits processor that makes any model say `tokens`."""

    def force(output, logits):
        logits[tokens[min(len(output), len(tokens) - 1)]] += 1000
        return logits

    return force
