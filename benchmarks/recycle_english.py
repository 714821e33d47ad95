"""Prints plugins/recycle/english.jsonl: what a model most expects after the commonest runs of tokens in its replies.

The replies are a store from `forerun collect`, on prompts that the model wrote itself.
"""

import argparse
import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
import transformers

import forerun
from forerun.plugins.recycle.table import NEW, ORDERS, Context

FEWEST = (0, 3, 4, 4)  # replies that have a context, by its length; with fewer it belongs to one subject
MOST_COUNTED, COUNT_OF_NEW = 12, 200  # so that another model's own text soon outweighs them
FOLLOWING, LEAST_CHANCE = 4, 0.02
Row = tuple[int, Context, list[tuple[int, float]]]  # a reply's number, some tokens, and the likeliest after them


@torch.no_grad()
def rows(store: Path, output: torch.Tensor) -> Iterator[Row]:
    replies = 0
    for batch in forerun.read_features(store):
        sequences = batch.manifest.token_map.sequences
        states = batch.load().features.split([sum(one.loss_mask) for one in sequences])
        for sequence, own in zip(sequences, states, strict=True):
            chances, tokens = (own.to(output.dtype) @ output.T).float().softmax(1).topk(FOLLOWING)
            ends = (place + 1 for place, marked in enumerate(sequence.loss_mask) if marked)
            replies += 1
            for end, *likeliest in zip(ends, tokens.tolist(), chances.tolist(), strict=True):
                yield replies, tuple(sequence.token_ids[end - ORDERS[-1] : end]), list(zip(*likeliest, strict=True))


def lines(found: Iterable[Row], tokenizer: Any) -> Iterator[str]:
    sums: dict[Context, dict[int, float]] = defaultdict(lambda: defaultdict(float))
    counts, replies, special = Counter[Context](), defaultdict(set), set(tokenizer.all_special_ids)
    for reply, context, likeliest in found:
        for key in [context[-order:] for order in ORDERS] + [NEW] * (context[-1:] not in counts):
            counts[key] += 1
            replies[key].add(reply)
            for token, chance in likeliest:
                sums[key][token] += chance

    def spelt(token: int) -> str | None:
        text = tokenizer.decode([token], clean_up_tokenization_spaces=False)
        return text if token not in special and text.isascii() else None

    for context, count in counts.items():
        if len(replies[context]) >= FEWEST[len(context)] and all(pieces := [spelt(token) for token in context]):
            best = sorted(sums[context].items(), key=lambda pair: -pair[1])[:FOLLOWING]
            following = {
                spelt(token): round(100 * sum_ / count) for token, sum_ in best if sum_ >= LEAST_CHANCE * count
            }
            following.pop(None, None)
            if following:
                weight = min(count, MOST_COUNTED if context else COUNT_OF_NEW)
                yield json.dumps([pieces, weight, following], separators=(",", ":"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("store", type=Path)
    args = parser.parse_args()
    output = transformers.AutoModelForCausalLM.from_pretrained(args.model).get_output_embeddings().weight
    print(*sorted(lines(rows(args.store, output), transformers.AutoTokenizer.from_pretrained(args.model))), sep="\n")


if __name__ == "__main__":
    main()
