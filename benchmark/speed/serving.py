"""What clients of `infllm-plus serve` wait for: a first and a second question about one text, and replies at once.

The server and its clients share this process, so CPU time covers both.
"""

import argparse
import json
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import asdict, dataclass
from http.client import HTTPConnection
from statistics import median
from typing import Any

import torch

from benchmark.markdown import markdown_table
from benchmark.provenance import describe_environment
from benchmark.setups import build_setups, read_haystack
from benchmark.speed.figures import NOT_MEASURED
from benchmark.speed.report import show_number
from infllm_plus import load_model, settings_of
from infllm_plus.config.sources import DEFAULT_CONFIG
from infllm_plus.errors import InfLLMError, InputError
from infllm_plus.files.escaping import printable_name
from infllm_plus.files.json_files import write_json
from infllm_plus.server.app import make_app
from infllm_plus.server.limits import Limits
from infllm_plus.server.listening import serving_in_a_thread
from infllm_plus.text.templates import stop_ids
from infllm_plus.text.tokens import encode_text

FORMAT_VERSION = 1
CLIENTS = 8
CLOCKS = ("wall", "CPU")
_TOPICS = ("names", "errors", "numbers", "loops", "classes", "strings", "imports", "functions", "lists", "time")
_HEADER = ["tokens", "clock", "first question s", "second s", "second / first"]
_HEADER += [
    f"{what}{part}" for part in (", decoding", ", whole") for what in ("1: tokens/s", f"{CLIENTS}: tokens/s", "gain")
]


@dataclass(frozen=True)
class Streamed:
    """Moments, each by both clocks: when the request was sent, and when each token came."""

    sent: tuple[float, float]
    tokens: list[tuple[float, float]]
    usage: dict[str, Any]


@dataclass(frozen=True)
class Result:
    length: int
    first: Streamed
    second: Streamed
    alone: list[list[Streamed]]  # The replies of each round.
    together: list[list[Streamed]]


def measure_serving(options: argparse.Namespace) -> None:
    setups = build_setups(options, ["config"], (), DEFAULT_CONFIG)
    if options.shape or options.contenders or len(setups) > 1:
        raise InputError("--serving times one checkpoint under one config. Leave out --shape and other contenders.")
    if options.threads:
        torch.set_num_threads(options.threads)
    model, tokenizer = load_model(setups[0].config)
    if not (ids := encode_text(tokenizer, read_haystack(options.haystack))):
        raise InputError("The haystack is empty. Give a text file with --haystack, or leave the option out.")
    folder, results = options.output_dir_path, []
    folder.mkdir(parents=True, exist_ok=True)
    for length in options.lengths:
        text = tokenizer.decode((ids * -(-length // len(ids)))[:length])
        results.append(Result(length, *_measure(model, tokenizer, text, options.new_tokens, options.repeats)))
        stored = {"format_version": FORMAT_VERSION, "config": asdict(settings_of(model))}
        stored["results"] = list(map(asdict, results))
        write_json(folder / "serving.json", stored | describe_environment(model))
        table = markdown_table(_HEADER, [_row(result, clock) for result in results for clock in range(len(CLOCKS))])
        (folder / "serving.md").write_text(table + "\n", encoding="utf-8")
    print(f"{table}\n\nThe results are in {printable_name(folder)}")


def tokens_a_second(replies: Sequence[Streamed], clock: int) -> tuple[float, float]:
    """While all of `replies` are being decoded, and from the first request to the last token."""
    moments = [[token[clock] for token in reply.tokens] for reply in replies]
    start, end = max(own[0] for own in moments), min(own[-1] for own in moments)
    decoded = sum(start < moment <= end for own in moments for moment in own)
    seconds = max(own[-1] for own in moments) - min(reply.sent[clock] for reply in replies)
    return decoded / (end - start) if end > start else NOT_MEASURED, sum(map(len, moments)) / seconds


def _measure(model: Any, tokenizer: Any, text: str, new_tokens: int, repeats: int) -> tuple:
    """Each question ends the one message that holds the text. Rounds of one client stand around those of several."""
    no_end = {str(token): -100 for token in stop_ids(model, tokenizer, settings_of(model).conv_type)}
    with serving_in_a_thread(make_app(model, tokenizer, "timed", Limits())) as url:

        def ask(topic: str, tokens: int = new_tokens, about: str = text) -> Streamed:
            messages = [{"role": "user", "content": f"{about}\n\nWhat does this text say about {topic}?"}]
            return _stream(url, {"messages": messages, "max_tokens": tokens, "logit_bias": no_end})

        ask("warming up", 2, "")
        first, second = (ask(topic, 1) for topic in _TOPICS[:2])
        alone, together = [[ask(_TOPICS[2])]], []
        for _ in range(repeats):
            with ThreadPoolExecutor(CLIENTS) as pool:
                together.append(list(pool.map(ask, _TOPICS[-CLIENTS:])))
            alone.append([ask(_TOPICS[2])])
    return first, second, alone, together


def _stream(url: str, body: dict[str, Any]) -> Streamed:
    """With logprobs, every token has a chunk, also one that is only part of a character."""
    body = body | {"temperature": 0, "logprobs": True, "stream": True, "stream_options": {"include_usage": True}}
    reply = Streamed(_now(), [], {})
    with closing(HTTPConnection(url.removeprefix("http://"))) as connection:
        connection.request("POST", "/v1/chat/completions", json.dumps(body), {"Content-Type": "application/json"})
        lines = (line.removeprefix(b"data: ") for line in connection.getresponse())
        for chunk in (json.loads(line) for line in lines if line.startswith(b"{")):
            if "error" in chunk:
                raise InfLLMError(chunk["error"]["message"])
            reply.tokens.extend(_now() for _ in chunk["choices"])
            reply.usage.update(chunk.get("usage", {}))
    return reply


def _now() -> tuple[float, float]:
    return time.perf_counter(), time.process_time()


def _row(result: Result, clock: int) -> list[str]:
    first, second = (reply.tokens[0][clock] - reply.sent[clock] for reply in (result.first, result.second))
    figures = [first, second, second / first]
    for part in range(2):
        one = median(tokens_a_second(replies, clock)[part] for replies in result.alone)
        several = median(tokens_a_second(replies, clock)[part] for replies in result.together)
        figures += [one, several, several / one]
    return [str(result.length), CLOCKS[clock], *map(show_number, figures)]
