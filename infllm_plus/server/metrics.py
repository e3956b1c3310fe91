"""What `/metrics` reports, in a registry of the server's own."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from infllm_plus.generation.worker import Worker
from infllm_plus.memory.allocator import Allocator

_SECONDS = (0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300, 1000)


class Metrics:
    def __init__(self, worker: Worker, allocator: Allocator) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        own: dict = {"namespace": "infllm_plus", "registry": self.registry}
        self.responses = Counter("responses", "Responses to POST requests, by status.", ["status"], **own)
        self.failures = Counter("failures", "Requests that failed in the server, also within a stream.", **own)
        self.prompt_tokens = Counter("prompt_tokens", "Tokens in the prompts that joined the queue.", **own)
        self.cached_tokens = Counter("cached_tokens", "Prompt tokens that did not have to be read.", **own)
        self.generated_tokens = Counter("generated_tokens", "Tokens in all replies.", **own)
        self.first_token = Histogram("first_token_seconds", "From a request to its token.", buckets=_SECONDS, **own)
        self.requests = Gauge("requests", "Requests that hold one of the places of --max-requests.", **own)
        gauges = {
            "running": ("Prompts that are being read or answered.", lambda: len(worker.loop.runs)),
            "waiting": ("Prompts in the queue.", lambda: len(worker.loop.queue.waiting)),
            "idle_caches": ("Caches kept for later requests.", lambda: len(worker.loop.prefixes.idle)),
            "sequences": ("Sequences in memory, running or idle.", lambda: len(allocator.sequences())),
            "stored_bytes": ("Blocks and their index, on all tiers.", lambda: sum([*allocator.used.values()])),
        }
        for name, (meaning, read) in gauges.items():
            Gauge(name, meaning, **own).set_function(read)
