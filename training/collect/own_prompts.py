"""Has a model write its own prompts: it is shown the first words of a user's turn, and finishes the turn."""

import random
import re
from collections import deque
from collections.abc import Iterator

from forerun.core.api.params import SamplingParams
from forerun.core.engine.engine import Engine
from forerun.core.scheduler.input_processor import Prompt

# Each {} becomes a word from the model's own vocabulary, which spreads the prompts over all that it knows.
_OPENINGS = (
    "What is the {}",
    "Who was {}",
    "When did the {}",
    "Where is the {}",
    "Why do {}",
    "How does {}",
    "How can I {}",
    "What are the main {}",
    "What is the difference between {} and",
    "Can you explain how {}",
    "Tell me about {}",
    "Describe the {}",
    "Give me a list of {}",
    "What is the history of {}",
    "I need some advice about my {}",
    "I have been thinking about {}",
    "Is it true that {}",
    "Write a short story about {}",
    "Write a news report about {}",
    "Write an email to {}",
    "Write an essay on {}",
    "Write a review of {}",
    "Imagine that you are {}",
    "Write a Python function that takes a {}",
    "Write a program to {}",
    "I am getting an error in my {}",
    "A shop sells {} for $",
    "{} has 12",
    "There are 30 {}",
    "Calculate the {}",
    "Solve this problem step by step: {}",
    'Translate this sentence into French: "The {}',
    'Rewrite this sentence: "{}',
)
# Much real work is about a given text, and its replies quote that text. Earlier replies serve as the texts.
_ON_A_TEXT = (
    "Summarize the following text.\n\n{}",
    "{}\n\nWhat are the key points above?",
    "Correct any mistakes in this:\n\n{}",
    "{}\n\nRewrite that more formally.",
    "Read this, and answer the question.\n\n{}\n\nQuestion: What",
    "{}\n\nAccording to the text, how",
)
_TEXT_SHARE, _TEXT_CHARACTERS = 0.2, 700
_AT_ONCE = 32
_TURN_TOKENS = 48
_RANDOM_IDS = 8
_HOLE = "\N{OBJECT REPLACEMENT CHARACTER}"


class OwnPrompts:
    """An endless stream of prompts that the model writes, on an engine that is otherwise idle and stores nothing."""

    def __init__(self, engine: Engine, vocab_size: int, seed: str) -> None:
        self._engine, self._vocab_size = engine, vocab_size
        self._random = random.Random(seed)
        self.texts: deque[str] = deque(maxlen=_AT_ONCE)  # for the caller to add replies to

    def __iter__(self) -> Iterator[Prompt]:
        tokenizer = self._engine.tokenizer
        longest = max(self._engine.max_model_len // 2, 1)
        while tokenizer is None:
            yield {"prompt_token_ids": self._random.choices(range(self._vocab_size), k=min(_RANDOM_IDS, longest))}
        pieces = (re.fullmatch(r"[Ġ▁ ]([A-Za-z][a-z]{3,})", piece) for piece in tokenizer.get_vocab())
        words = sorted(match[1] for match in pieces if match) or ["thing"]
        before, after = "", "\n"
        if tokenizer.chat_template:
            chat = self._engine.chat_prompt([{"role": "user", "content": _HOLE}])
            before, _, after = ("" if isinstance(chat, str) else chat["prompt"]).partition(_HOLE)

        def encode(text: str) -> Prompt:
            ids = tokenizer.encode(before + text, add_special_tokens=not tokenizer.chat_template, verbose=False)
            return {"prompt_token_ids": ids[-longest:]}

        most = min(_TURN_TOKENS, longest)
        params = SamplingParams(temperature=0.8, max_tokens=most, stop=("?", "\n"), include_stop_str_in_output=True)
        while True:
            turns = [self._opening(words) for _ in range(_AT_ONCE)]
            for number, (text, unfinished) in enumerate(turns):
                if unfinished:
                    seeded = params.model_copy(update={"seed": self._random.getrandbits(32)})
                    self._engine.add_request(str(number), encode(text), seeded)
            endings = dict.fromkeys(range(len(turns)), "")
            while self._engine.has_unfinished_requests():
                endings |= {int(one.request_id): one.outputs[0].text for one in self._engine.step() if one.finished}
            yield from (encode((text + endings[number]).strip() + after) for number, (text, _) in enumerate(turns))

    def _opening(self, words: list[str]) -> tuple[str, bool]:
        """Draw the beginning of a user's turn, and say whether the model has to finish it."""
        if not (self.texts and self._random.random() < _TEXT_SHARE):
            return self._random.choice(_OPENINGS).format(self._random.choice(words)), True
        text = self.texts.pop()[:_TEXT_CHARACTERS]
        task = self._random.choice(_ON_A_TEXT)
        return task.format(text[: text.rfind(".") + 1] or text), task[-1].isalpha()
