"""What `/metrics` shows: vLLM's names and meanings, under our prefix."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from forerun.core.api.outputs import EngineStats, RequestOutput

_PREFIX, _LABEL = "forerun:", "model_name"
_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 50, 100, 250, 500)


class Metrics:
    """The Prometheus metrics of one server: its own counts of requests, and the engine's statistics."""

    def __init__(self, model: str) -> None:
        self._model = model
        self._registry = CollectorRegistry(auto_describe=False)  # so that only `render` leads to `collect`
        self._registry.register(self)
        ProcessCollector(registry=self._registry)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(_PREFIX + name, meaning, [_LABEL, *labels], registry=self._registry)

        def histogram(name: str, meaning: str) -> Histogram:
            return Histogram(_PREFIX + name, meaning, [_LABEL], registry=self._registry, buckets=_SECONDS).labels(model)

        self._prompt_tokens = counter("prompt_tokens", "Token ids in the prompts of finished requests.").labels(model)
        self._cached_tokens = counter("prefix_cache_hits", "Prompt tokens that were found in the cache.").labels(model)
        self._output_tokens = counter("generation_tokens", "Tokens in finished requests.").labels(model)
        self._finished = counter("request_success", "Finished completions.", "finished_reason")
        self._first = histogram("time_to_first_token_seconds", "From a request to its first token.")
        self._latency = histogram("e2e_request_latency_seconds", "From a request to its last token.")

    @contextmanager
    def request(self) -> Iterator[Callable[[RequestOutput], None]]:
        """Time one request. Yields a function to call with each of its results."""
        start = time.perf_counter()
        begun = False

        def record(result: RequestOutput) -> None:
            nonlocal begun
            if not begun:
                self._first.observe(time.perf_counter() - start)
                begun = True
            if result.finished:
                self._prompt_tokens.inc(len(result.prompt_token_ids or ()))
                self._cached_tokens.inc(result.num_cached_tokens)
                for output in result.outputs:
                    self._output_tokens.inc(len(output.token_ids))
                    self._finished.labels(self._model, output.finish_reason).inc()

        yield record
        self._latency.observe(time.perf_counter() - start)

    def collect(self) -> Iterator[Metric]:
        """Yield the engine's statistics. The registry calls this during `render`."""
        stats = self._stats
        counts = stats.speculation
        counter, gauge = CounterMetricFamily, GaugeMetricFamily
        for kind, name, meaning, value in (
            (counter, "spec_decode_num_drafts", "Decode passes of one completion that had a draft.", counts.drafts),
            (counter, "spec_decode_num_draft_tokens", "Drafted tokens that were verified.", counts.drafted),
            (counter, "spec_decode_num_accepted_tokens", "Drafted tokens that were emitted.", counts.accepted),
            (counter, "spec_decode_num_passes", "Decode passes of one completion.", counts.target_passes),
            (counter, "spec_decode_num_proposer_faults", "Drafts lost to a proposer's fault.", counts.proposer_faults),
            (counter, "num_preemptions", "Completions that were put back in the queue.", stats.preemptions),
            (gauge, "num_requests_running", "Completions that are running.", stats.running),
            (gauge, "num_requests_waiting", "Completions that are waiting.", stats.waiting),
            (gauge, "kv_cache_usage_perc", "The share in use, up to 1.", stats.kv_tokens_used / stats.kv_tokens_total),
        ):
            family = kind(_PREFIX + name, meaning, labels=[_LABEL])
            family.add_metric([self._model], value)
            yield family
        name, meaning = "spec_decode_num_accepted_tokens_per_pos", "Accepted tokens by depth, from 0."
        family = counter(_PREFIX + name, meaning, labels=[_LABEL, "position"])
        for position, accepted in enumerate(counts.accepted_per_position):
            family.add_metric([self._model, str(position)], accepted)
        yield family

    def render(self, stats: EngineStats) -> bytes:
        self._stats = stats
        return generate_latest(self._registry)
