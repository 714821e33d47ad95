"""What `/metrics` shows: vLLM's names and meanings, under our prefix."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from forerun.core.api.outputs import EngineStats, RequestOutput
from forerun.frontends.server.wire import status_of

_PREFIX, _LABEL = "forerun:", "model_name"
_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 50, 100, 250, 500)
_STEP_SECONDS = (0.001, 0.0025, 0.005, *_SECONDS[:10])
_TOKENS = tuple(digit * 10**power for power in range(6) for digit in (1, 2, 5))
_HISTOGRAMS = {
    "time_to_first_token_seconds": ("From a request's arrival to a prompt's first token.", _SECONDS),
    "e2e_request_latency_seconds": ("From a request's arrival to a prompt's last token.", _SECONDS),
    "request_queue_time_seconds": ("From joining the queue to the first step.", _SECONDS),
    "request_prefill_time_seconds": ("From the first step to the first token.", _SECONDS),
    "request_decode_time_seconds": ("From the first token to the last.", _SECONDS),
    "request_inference_time_seconds": ("From the first step to the last token.", _SECONDS),
    "inter_token_latency_seconds": ("Between two steps that gave a prompt tokens.", _STEP_SECONDS),
    "request_time_per_output_token_seconds": ("A prompt's decode time for each token after the first.", _STEP_SECONDS),
    "request_prompt_tokens": ("The length of a prompt.", _TOKENS),
    "request_generation_tokens": ("The tokens generated for a prompt.", _TOKENS),
}
_REASONS = ("stop", "length", "abort", "error")
_STATUSES = (400, 429, 500)  # these are shown from the start, so that the first failure is an increase


class Metrics:
    """The Prometheus metrics of one server: its own counts of requests, and the engine's statistics."""

    def __init__(self, model: str) -> None:
        self._model = model
        self._registry = CollectorRegistry(auto_describe=False)  # so that only `render` leads to `collect`
        self._registry.register(self)
        ProcessCollector(registry=self._registry)

        def counter(name: str, meaning: str, label: str, values: tuple[object, ...]) -> Counter:
            made = Counter(_PREFIX + name, meaning, [_LABEL, label], registry=self._registry)
            for value in values:
                made.labels(model, value)
            return made

        self._finished = counter("request_success", "Completions that have ended.", "finished_reason", _REASONS)
        self._failed = counter("request_failure", "Requests that were answered with an error.", "status", _STATUSES)
        self._histograms = {
            name: Histogram(_PREFIX + name, meaning, [_LABEL], registry=self._registry, buckets=buckets).labels(model)
            for name, (meaning, buckets) in _HISTOGRAMS.items()
        }

    def observe(self, **values: float) -> None:
        for name, value in values.items():
            self._histograms[name].observe(value)

    def count_ended(self, reason: str, completions: int = 1) -> None:
        self._finished.labels(self._model, reason).inc(completions)

    @contextmanager
    def counting_failures(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._failed.labels(self._model, status_of(error)).inc()
            raise

    @contextmanager
    def following(self, prompts: int, n: int, arrived: float) -> Iterator[list["PromptMeter"]]:
        """Yield a meter for each prompt. Completions that have not ended on leaving were aborted, or failed."""
        meters = [PromptMeter(self, n, arrived) for _ in range(prompts)]
        reason = "abort"
        try:
            yield meters
        except Exception:
            reason = "error"
            raise
        finally:
            self.count_ended(reason, sum(len(meter.open) for meter in meters))

    def collect(self) -> Iterator[Metric]:
        """Yield the engine's statistics. The registry calls this during `render`."""
        stats = self._stats
        counts = stats.speculation
        counter, gauge = CounterMetricFamily, GaugeMetricFamily
        usage = max(
            stats.kv_tokens_used / stats.kv_tokens_total, stats.window_tokens_used / (stats.window_tokens_total or 1)
        )
        for kind, name, meaning, value in (
            (counter, "prompt_tokens", "Prompt tokens that were read, or found in the cache.", stats.prompt_tokens),
            (counter, "generation_tokens", "Tokens that were generated.", stats.generation_tokens),
            (counter, "prefix_cache_queries", "Prompt tokens that were looked up.", stats.prefix_cache_queries),
            (counter, "prefix_cache_hits", "Prompt tokens that were found in the cache.", stats.prefix_cache_hits),
            (counter, "spec_decode_num_drafts", "Decode passes of one completion that had a draft.", counts.drafts),
            (counter, "spec_decode_num_draft_tokens", "Drafted tokens that were verified.", counts.drafted),
            (counter, "spec_decode_num_accepted_tokens", "Drafted tokens that were emitted.", counts.accepted),
            (counter, "spec_decode_num_passes", "Decode passes of one completion.", counts.target_passes),
            (counter, "spec_decode_num_proposer_faults", "Drafts lost to a proposer's fault.", counts.proposer_faults),
            (counter, "num_preemptions", "Completions that were put back in the queue.", stats.preemptions),
            (gauge, "num_requests_running", "Completions that are running.", stats.running),
            (gauge, "num_requests_waiting", "Completions that are waiting.", stats.waiting),
            (gauge, "kv_cache_usage_perc", "The share in use, up to 1.", usage),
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


class PromptMeter:
    """Records the times and endings of one prompt's completions, as each comes to be known."""

    def __init__(self, metrics: Metrics, n: int, arrived: float) -> None:
        self._metrics, self._n, self._arrived = metrics, n, arrived
        self.open = set(range(n))
        self._last_token_ts = 0.0
        self._passes = 0

    def record(self, result: RequestOutput) -> None:
        times, observe = result.metrics, self._metrics.observe
        if times.first_token_ts and not self._last_token_ts:
            self._last_token_ts = times.first_token_ts
            observe(
                time_to_first_token_seconds=times.first_token_ts - self._arrived,
                request_queue_time_seconds=times.scheduled_ts - times.queued_ts,
                request_prefill_time_seconds=times.first_token_ts - times.scheduled_ts,
                request_prompt_tokens=times.num_prompt_tokens,
            )
        if gap := times.last_token_ts - self._last_token_ts:
            # A reader that falls behind gets several steps as one result, and its delay is not the engine's.
            steps = max((result.speculation.target_passes - self._passes) // len(self.open), 1)
            for _ in range(steps):
                observe(inter_token_latency_seconds=gap / steps)
        self._last_token_ts, self._passes = times.last_token_ts, result.speculation.target_passes
        for output in result.outputs:
            if output.finish_reason and output.index in self.open:
                self.open.remove(output.index)
                self._metrics.count_ended(output.finish_reason)
        if result.finished and not result.error:
            decoding = times.last_token_ts - times.first_token_ts
            observe(
                e2e_request_latency_seconds=time.monotonic() - self._arrived,
                request_decode_time_seconds=decoding,
                request_inference_time_seconds=times.last_token_ts - times.scheduled_ts,
                request_generation_tokens=times.num_generation_tokens,
            )
            if (later := times.num_generation_tokens / self._n - 1) > 0:
                observe(request_time_per_output_token_seconds=decoding / later)
