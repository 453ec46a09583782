"""What `/metrics` reports."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from launcher.engine.sequence import Sequence

_SECONDS = (0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120)


class Metrics:
    """One server's Prometheus metrics."""

    def __init__(self) -> None:
        registry = CollectorRegistry()
        self.registry = registry
        ProcessCollector(registry=registry)
        self.requests = Counter(
            "launch_requests", "Requests that got a response.", ["route", "status"], registry=registry
        )
        self.running = Gauge("launch_completions_running", "Completions in the batch.", registry=registry)
        self.waiting = Gauge("launch_completions_waiting", "Completions in the queue.", registry=registry)
        self.first_token_seconds = Histogram(
            "launch_first_token_seconds", "From the queue to the first token.", buckets=_SECONDS, registry=registry
        )
        self._tokens = Counter("launch_tokens", "Tokens of work that has ended.", ["kind"], registry=registry)

    def count_embedded(self, tokens: int) -> None:
        self._tokens.labels("embedded").inc(tokens)

    def count_tokens(self, sequence: Sequence) -> None:
        self._tokens.labels("prompt").inc(len(sequence.prompt))
        self._tokens.labels("reused").inc(sequence.num_reused)
        self._tokens.labels("generated").inc(sequence.new_tokens)
