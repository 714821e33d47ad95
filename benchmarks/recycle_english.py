"""Prints plugins/recycle/english.jsonl: the commonest entries that a model's warm-up leaves in a recycling table."""

import argparse
import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import forerun
from forerun.plugins.recycle.table import NEW, ORDERS, Table

FEWEST = (0, 2, 3, 3)  # prompts whose replies have a context, by its length; with fewer it belongs to one subject
MOST_COUNTED = 12  # so that another model's own text soon outweighs them
FOLLOWING, LEAST_CHANCE = 4, 0.02


def lines(samples: Sequence[forerun.Sample], tokenizer: Any) -> Iterator[str]:
    table, contexts, special = Table(10**7), defaultdict(set, {NEW: set()}), set(tokenizer.all_special_ids)
    for sample in samples:
        for end, likeliest in enumerate(sample.likeliest, sample.prompt_length):
            table.learn(context := sample.tokens[end - ORDERS[-1] : end], likeliest[:FOLLOWING])
            for order in ORDERS:
                contexts[context[-order:]].add(sample.tokens[: sample.prompt_length])

    def spelt(token: int) -> str | None:
        text = tokenizer.decode([token], clean_up_tokenization_spaces=False)
        return text if token not in special and text.isascii() else None

    for context, prompts in contexts.items():
        count, mean = table.get(context)
        pieces = [spelt(token) for token in context]
        following = {spelt(token): round(100 * chance) for token, chance in mean[:FOLLOWING] if chance >= LEAST_CHANCE}
        following.pop(None, None)
        if len(prompts) >= FEWEST[len(context)] and following and all(pieces):
            yield json.dumps([pieces, min(count, MOST_COUNTED) if context else count, following], separators=",:")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--seconds", type=float, help="The most to spend on writing more of the warm-up.")
    args, samples = parser.parse_args(), []

    class Reader(forerun.Proposer):
        needs = forerun.Needs(warm_up=True, warm_up_in_parts=True)

        def warm_up(self, part: Sequence[forerun.Sample]) -> None:
            samples.extend(part)

    class Plugin:
        @forerun.hookimpl
        def register_proposers(self, register: forerun.Register) -> None:
            register("reader", Reader)

    with forerun.LLM(args.model, plugins=[Plugin()], speculative_config={"method": "reader"}) as llm:
        llm.warm_up(args.seconds)
        print(*sorted(lines(samples, llm.get_tokenizer())), sep="\n")


if __name__ == "__main__":
    main()
