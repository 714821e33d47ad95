"""A draft model with another tokenizer. It knows one text by heart, so only the translation can spoil a draft."""

import itertools
import random

import pytest
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import forerun
from forerun import LLM, ConfigError, SamplingParams
from forerun.plugins.draft_model.spelling import Spelling
from forerun.plugins.draft_model.transcript import Rewriter, Transcript
from support import build, byte_tokenizer, forcing, greedy, plugin, run, save
from vocabularies import byte_level, sentencepiece

WORDS = [" é", " was", " 198", "の", "\n  ", " the", " 語", " key", "!?"]
CHATML = "{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}<end>\n{% endfor %}<|turn|>assistant\n"
HEADED = "<s>{% for m in messages %}# {{ m.role }}:\n{{ m.content }}<|pad|>{% endfor %}# assistant:\n"


def worded(words=WORDS):
    """GPT-2's kind of tokenizer, with a token for each of `words`."""
    splitter = pre_tokenizers.ByteLevel(add_prefix_space=False)
    whole = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    names = [*(whole.pre_tokenize_str(word)[0][0] for word in words), *sorted(splitter.alphabet())]
    core = Tokenizer(models.BPE({name: index for index, name in enumerate(names)}, [], ignore_merges=True))
    core.pre_tokenizer, core.decoder = splitter, decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<|endoftext|>")


def saved(folder, tokenizer, **sizes):
    return save(folder, build(vocab_size=len(tokenizer), num_hidden_layers=1, **sizes), tokenizer)


def reciter(folder, tokenizer, cycle, context=128):
    """Save a model that follows each token of `cycle` with the next, and has no opinion after any other."""
    model = build(vocab_size=len(tokenizer), num_hidden_layers=1, max_position_embeddings=context)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.fill_(parameter.ndim == 1)
        for place, (token, following) in enumerate(itertools.pairwise([*cycle, cycle[0]])):
            model.model.embed_tokens.weight[token, place], model.lm_head.weight[following, place] = 1, 4
    return save(folder, model, tokenizer)


def recite(tmp_path, tokenizer, drafter, text, nodes):
    """Make a target say `text` after a prompt of the same. Return the counts of its drafts."""
    prompt = tokenizer.encode(text)
    reply = tokenizer.encode(text * 2)[len(prompt) :]
    target = saved(tmp_path / "target", tokenizer, max_position_embeddings=512)
    config = {"model": drafter, "num_speculative_tokens": nodes, "use_heterogeneous_vocab": True}
    params = greedy(len(reply), logits_processors=[forcing(reply)])
    result = run(target, params, text, speculative_config=config)
    assert result.outputs[0].token_ids == reply and not result.speculation.proposer_faults
    return result.speculation


@pytest.mark.parametrize(
    ("make", "context"),
    [(byte_level, 128), (byte_level, 24), (sentencepiece, 128), (lambda: worded([" was", " the", "の"]), 128)],
)
def test_drafts_go_on_from_inside_the_drafters_words_numbers_spaces_and_characters(tmp_path, make, context):
    drafter = reciter(tmp_path / "drafter", worded(), range(len(WORDS)), context)
    counts = recite(tmp_path, make(), drafter, "".join(WORDS) * 4, nodes=2)
    assert counts.accepted == counts.drafted >= (counts.emitted - 2) * 2 / 3


def test_a_drafter_of_bytes_takes_several_passes_for_each_of_the_targets_words(tmp_path):
    words, tokenizer = ["ab", "12", "!?"], byte_tokenizer()
    drafter = reciter(tmp_path / "drafter", tokenizer, tokenizer.encode("".join(words)))
    counts = recite(tmp_path, worded(words), drafter, "ab12!?" * 8, nodes=3)
    assert counts.accepted == counts.drafted > 15


def test_the_answer_is_the_same_when_sampled_but_drafts_cannot_be_sampled(tmp_path):
    target, drafter = saved(tmp_path / "target", worded()), saved(tmp_path / "drafter", sentencepiece())
    params = SamplingParams(seed=0, n=2, max_tokens=30, ignore_eos=True)
    result = run(target, params, "の key", speculative_config={"model": drafter, "num_speculative_tokens": 3})
    assert result.outputs == run(target, params, "の key").outputs
    assert result.speculation.drafted > 0 == result.speculation.proposer_faults
    with pytest.raises(ConfigError, match=r"another tokenizer.*drop draft_sample_method"):
        LLM(target, speculative_config={"model": drafter, "draft_sample_method": "probabilistic"})


@pytest.fixture(scope="module")
def spellings(tmp_path_factory):
    """By name, a tokenizer and its model's `Spelling`."""
    tokenizers = {"chatml": byte_level(), "headed": sentencepiece(), "plain": worded()}
    tokenizers["chatml"].chat_template, tokenizers["headed"].chat_template = CHATML, HEADED
    folders = {name: saved(tmp_path_factory.mktemp(name), one) for name, one in tokenizers.items()}
    found = {}

    class Loading(forerun.Proposer):
        def __init__(self, setup):
            found.update({name: (one, Spelling(setup.load_model(folders[name]))) for name, one in tokenizers.items()})

    LLM(folders["plain"], speculative_config={"method": "loading"}, plugins=[plugin(loading=Loading)]).close()
    return found


def transcript(spellings, target, drafter, prompt_length, window=10_000):
    own = spellings[drafter][1]
    return Transcript(own, Rewriter(spellings[target][1], own), prompt_length, window)


@pytest.mark.parametrize(("target", "drafter"), [("chatml", "headed"), ("headed", "chatml"), ("chatml", "plain")])
@pytest.mark.parametrize("roles", ["user", "system user", "system user assistant user"])
def test_a_chat_is_shown_in_the_drafters_own_format(spellings, target, drafter, roles):
    messages = [{"role": role, "content": f"a text {number}"} for number, role in enumerate(roles.split())]
    options = {"add_generation_prompt": True, "return_dict": False}
    prompt = spellings[target][0].apply_chat_template(messages, **options)
    (text := transcript(spellings, target, drafter, len(prompt))).extend(prompt)
    tokenizer = spellings[drafter][0]
    if tokenizer.chat_template:
        assert text.tokens() == tokenizer.apply_chat_template(messages, **options)
    else:
        shown = tokenizer.decode(text.tokens())
        assert "<" not in shown and all(one["content"] in shown for one in messages) and shown.endswith("\nA:\n")


@pytest.mark.parametrize(("target", "drafter"), [("chatml", "headed"), ("headed", "plain"), ("plain", "chatml")])
def test_a_text_gets_the_drafters_own_tokens_however_it_arrives_and_is_not_tokenized_again(spellings, target, drafter):
    rng = random.Random(0)
    start, rest = "be", "".join(rng.choices([*WORDS, " a", " b"], k=300)) + " a"
    tokens, tokenizer = spellings[target][0].encode(start + rest), spellings[drafter][0]
    text, lengths = transcript(spellings, target, drafter, 3), []
    while tokens:
        count = rng.randint(1, 40)
        text.extend(tokens[:count])
        tokens, lengths = tokens[count:], [*lengths, len(text.tail)]
    assert text.tokens() == tokenizer.encode(start + rest) and max(lengths) < 128
