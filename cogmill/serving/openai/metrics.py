"""Prometheus metrics of one engine."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily
from prometheus_client.registry import Collector

from cogmill.llm import LLM

_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)


class _Drafts(Collector):
    """The engine keeps these totals itself."""

    def __init__(self, llm: LLM) -> None:
        self._llm = llm

    def collect(self) -> Iterator[CounterMetricFamily]:
        stats = self._llm.stats
        yield CounterMetricFamily("cogmill_drafted_tokens", "Tokens drafted.", stats.drafted_tokens)
        yield CounterMetricFamily("cogmill_accepted_tokens", "Drafted tokens that were right.", stats.accepted_tokens)


class Metrics:
    def __init__(self, llm: LLM) -> None:
        self._registry = registry = CollectorRegistry()
        gauges = {
            "requests_waiting": ("Sequences in the queue.", lambda: llm.stats.waiting),
            "requests_running": ("Sequences that hold a slot.", lambda: llm.stats.running),
            "cache_pages": ("Pages in the KV cache, of 64 tokens each.", lambda: llm.stats.pages),
            "cache_pages_in_use": ("Pages that running sequences hold.", lambda: llm.stats.pages_in_use),
        }
        for name, (text, read) in gauges.items():
            Gauge(f"cogmill_{name}", text, registry=registry).set_function(read)
        self.prompt_tokens = Counter("cogmill_prompt_tokens", "Tokens in prompts.", registry=registry)
        self.generated_tokens = Counter("cogmill_generated_tokens", "Tokens generated.", registry=registry)
        registry.register(_Drafts(llm))
        self.first_token = Histogram(
            "cogmill_time_to_first_token_seconds",
            "From arrival to the first token.",
            buckets=_SECONDS,
            registry=registry,
        )

    def text(self) -> bytes:
        return generate_latest(self._registry)
