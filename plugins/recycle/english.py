"""What commonly follows what in English, spelt as text so that it serves any model until that has taught its own.

`benchmarks/recycle_english.py` wrote the file, from SmolLM2-360M-Instruct's replies to its own prompts.
It holds no user's text.
"""

import json
from collections.abc import Callable, Iterator
from functools import cache
from importlib import resources

from forerun.plugins.recycle.table import Context, Entry


def entries(encode: Callable[[str], list[int] | None]) -> Iterator[tuple[Context, Entry]]:
    """Yield those entries whose context the tokenizer splits as the file does."""
    if len(encode(" the") or ()) != 1:  # its tokens are not words
        return
    ids = cache(lambda piece: encode(piece) or [])
    for line in (resources.files(__package__) / "english.jsonl").read_text("utf-8").splitlines():
        context, count, following = json.loads(line)
        if all(len(ids(piece)) == 1 for piece in context):
            chances: dict[int, float] = {}
            for piece, percent in following.items():
                for token in ids(piece)[:1]:
                    chances[token] = chances.get(token, 0) + percent / 100
            yield tuple(ids(piece)[0] for piece in context), (count, tuple(chances.items()))
