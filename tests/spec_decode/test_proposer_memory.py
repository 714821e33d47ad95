"""A proposer takes memory for the text that a request has, not for all that it is allowed."""

import random
import tracemalloc

from forerun import LLM
from forerun.plugins.suffix.index import Index
from support import forcing, greedy, ids, tiny


def test_a_short_reply_under_a_long_limit_takes_little_memory_to_index():
    config = {"method": "suffix", "num_speculative_tokens": 2}
    model = tiny(max_position_embeddings=2**15)
    llm = LLM(model, speculative_config=config, max_num_seqs=1, kv_cache_tokens=2**15)
    params = greedy(30_000, stop_token_ids=[3], logits_processors=[forcing([1, 2, 1, 2, 3])])
    llm.generate([ids()], params)
    tracemalloc.start()
    try:
        assert llm.generate([ids()], params)[0].speculation.drafted
        assert tracemalloc.get_traced_memory()[1] < 2**20
    finally:
        tracemalloc.stop()


def test_an_index_that_has_grown_and_then_wrapped_finds_what_one_of_full_size_does():
    text, grown, whole = random.Random(0).choices(range(50), k=6000), Index(4095, growing=True), Index(4095)
    for end in range(100, len(text), 100):
        for index in (grown, whole):
            index.extend(text[end - 100 : end])
        assert grown.matches(text[end - 16 : end - 10])[end - 9] == 6
        if end > 2100:
            for phrase in (text[start : start + 6] for start in range(0, end, 500)):
                assert grown.matches(phrase) == whole.matches(phrase)
