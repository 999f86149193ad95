"""What /metrics shows to Prometheus."""

import time
from collections.abc import Iterator
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily

from spec_plugins.serve.choice import Choice
from spec_plugins.stats import Speculation

_PREFIX = "spec_plugins"
_SECONDS = [round(0.0025 * 2**power, 4) for power in range(19)]  # to 11 minutes


class Metrics:
    def __init__(self) -> None:
        self.stats = Speculation()  # the running engine's
        self._registry = registry = CollectorRegistry()
        shared: dict[str, Any] = {"namespace": _PREFIX, "registry": registry}
        self.running = Gauge("running", "Choices that have a slot.", **shared)
        self.waiting = Gauge("waiting", "Choices that wait for a slot.", **shared)
        self.kv_cache = Gauge("kv_cache_bytes", "The KV cache's memory.", ["state"], **shared)
        self.num_preemptions = 0  # of the running engine
        self._finished = Counter("finished", "Choices that have ended.", ["reason"], **shared)
        self._tokens = Counter("tokens", "Tokens of the choices that have ended.", ["kind"], **shared)
        self._first_token = Histogram("time_to_first_token_seconds", "From arrival.", buckets=_SECONDS, **shared)
        self._later_token = Histogram("time_per_output_token_seconds", "A choice's mean.", buckets=_SECONDS, **shared)
        self._latency = Histogram("latency_seconds", "From a choice's arrival to its end.", buckets=_SECONDS, **shared)
        registry.register(self)
        ProcessCollector(registry=registry)

    def note_end(self, choice: Choice) -> None:
        request = choice.request
        now = time.monotonic()
        self._finished.labels(request.finish_reason).inc()
        if count := len(request.output_ids):
            for kind, tokens in (
                ("prompt", request.prompt.length),
                ("cached", request.usage.num_cached),
                ("output", count),
            ):
                self._tokens.labels(kind).inc(tokens)
        if choice.first_token_at:
            self._first_token.observe(choice.first_token_at - choice.arrived_at)
        if request.finish_reason in ("stop", "length"):
            self._latency.observe(now - choice.arrived_at)
            if count > 1:
                self._later_token.observe((now - choice.first_token_at) / (count - 1))

    def collect(self) -> Iterator[Any]:
        stats = self.stats
        yield CounterMetricFamily(
            f"{_PREFIX}_target_passes", "Rounds, and prompts that were read.", stats.target_passes
        )
        yield CounterMetricFamily(f"{_PREFIX}_preemptions", "Choices that lost their KV cache.", self.num_preemptions)
        for label, tallies in (("position", dict(enumerate(stats.by_position))), ("drafter", dict(stats.by_drafter))):
            for count in ("drafted", "accepted"):
                family = CounterMetricFamily(f"{_PREFIX}_{count}_by_{label}", f"Tokens {count}.", labels=[label])
                for key, tally in tallies.items():
                    family.add_metric([str(key)], getattr(tally, count))
                yield family

    def render(self) -> bytes:
        return generate_latest(self._registry)
