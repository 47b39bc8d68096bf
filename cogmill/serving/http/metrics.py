"""Prometheus metrics of one engine."""

from collections.abc import Iterator, Mapping
from typing import TypeAlias, get_args

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector
from prometheus_client.samples import Sample

from cogmill.llm import LLM
from cogmill.request_log import Outcome, RequestRecord
from cogmill.stream import Stream

Values: TypeAlias = dict[tuple[str, ...], float]  # by a sample's name and its labels' values

_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)
_TOKEN_SECONDS = (0.001, 0.002, 0.003, 0.005, 0.0075, 0.01, 0.015, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 5)
_SHARED = "cogmill_loras"  # every replica has the same adapters, so a sum would count each several times


class _Engine(Collector):
    """The figures that the engine keeps itself."""

    def __init__(self, llm: LLM) -> None:
        self._llm = llm

    def collect(self) -> Iterator[Metric]:
        stats = self._llm.stats
        for name, text, value in (
            ("replicas", "Engines that these metrics cover.", 1),
            ("requests_waiting", "Sequences in the queue.", stats.waiting),
            ("requests_running", "Sequences that hold a slot.", stats.running),
            ("cache_pages", "Pages in the KV cache, of 64 tokens each.", stats.pages),
            ("cache_pages_in_use", "Pages that running sequences hold.", stats.pages_in_use),
            ("loras", "Adapters that requests can name.", stats.loras),
            ("loras_on_device", "Adapters in the device's memory.", stats.loras_on_device),
        ):
            yield GaugeMetricFamily(f"cogmill_{name}", text, value)
        for name, text, value in (
            ("drafted_tokens", "Tokens drafted.", stats.drafted_tokens),
            ("accepted_tokens", "Drafted tokens that were right.", stats.accepted_tokens),
            ("preemptions", "Times that a sequence was set aside for lack of pages.", stats.preemptions),
            ("lora_uploads", "Times that an adapter was copied to the device.", stats.lora_uploads),
        ):
            yield CounterMetricFamily(f"cogmill_{name}", text, value)


class _Fixed(Collector):
    def __init__(self, families: list[Metric]) -> None:
        self._families = families

    def collect(self) -> list[Metric]:
        return self._families


class Metrics:
    def __init__(self, llm: LLM) -> None:
        self._registry = registry = CollectorRegistry()
        registry.register(_Engine(llm))

        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(f"cogmill_{name}", text, labels, registry=registry)

        def histogram(name: str, text: str, buckets: tuple[float, ...] = _SECONDS) -> Histogram:
            return Histogram(f"cogmill_{name}_seconds", text, buckets=buckets, registry=registry)

        self.prompt_tokens = counter("prompt_tokens", "Tokens in prompts.")
        self.cached_tokens = counter("cached_tokens", "Tokens in prompts that came from the prefix cache.")
        self.generated_tokens = counter("generated_tokens", "Tokens generated.")
        self.queued = histogram("queue_time", "From a sequence's submission to its first step.")
        self.first_token = histogram("time_to_first_token", "From arrival to the first token.")
        self.between_tokens = histogram("time_between_tokens", "From one token to the next.", _TOKEN_SECONDS)
        requests = counter("requests", "Requests that have ended.", "outcome")
        self._outcomes = {outcome: requests.labels(outcome) for outcome in get_args(Outcome)}

    def ended(self, record: RequestRecord) -> None:
        """Count the request's outcome, and log its line."""
        self._outcomes[record.outcome].inc()
        record.log()

    def values(self) -> tuple[Values, Values]:
        """The figures that add up across engines: the counts, which only grow, and the gauges."""
        counts: Values = {}
        gauges: Values = {}
        for family in self._registry.collect():
            for sample in family.samples:
                if sample.name != _SHARED and not sample.name.endswith("_created"):
                    (gauges if family.type == "gauge" else counts)[_key(sample)] = sample.value
        return counts, gauges

    def text(self, totals: Mapping[tuple[str, ...], float] | None = None) -> bytes:
        """Prometheus' text format. `totals` of several engines' `values` stand in place of this one's."""
        families = list(self._registry.collect())
        if totals is not None:
            for family in families:
                samples = [sample for sample in family.samples if not sample.name.endswith("_created")]
                family.samples = [sample._replace(value=totals.get(_key(sample), sample.value)) for sample in samples]
        return generate_latest(_Fixed(families))


class StreamMeter:
    """A meter counts and times one stream's tokens as they are read."""

    def __init__(self, metrics: Metrics, stream: Stream, arrived: float, *, counts_prompt: bool) -> None:
        self._metrics, self._stream, self._arrived, self._counts_prompt = metrics, stream, arrived, counts_prompt
        self._tokens, self._last = 0, 0.0

    def update(self) -> None:
        metrics, stream, times = self._metrics, self._stream, self._stream.times
        if not (new := stream.completion_tokens - self._tokens):
            return
        assert times.started and times.first_token and times.last_token
        metrics.generated_tokens.inc(new)
        if not self._tokens:
            metrics.queued.observe(times.started - times.submitted)
            metrics.first_token.observe(times.first_token - self._arrived)
            if self._counts_prompt:
                metrics.cached_tokens.inc(stream.cached_tokens)
            self._last, new = times.first_token, new - 1
        self._tokens, now = stream.completion_tokens, times.last_token
        for _ in range(new):  # tokens that are read together share the time
            metrics.between_tokens.observe((now - self._last) / new)
        if new:
            self._last = now


def _key(sample: Sample) -> tuple[str, ...]:
    return sample.name, *sample.labels.values()
