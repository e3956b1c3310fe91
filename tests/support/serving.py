"""A real server on loopback, the official client for it, and the replies that `generate()` gives."""

import json
import socket
import threading
import time
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from typing import NamedTuple

import openai
import pytest
import torch
from prometheus_client.parser import text_string_to_metric_families

from infllm_plus import MemoryCache, patch_model, settings_of
from infllm_plus.engine.patch import patch_of
from infllm_plus.hf.cache import require_state
from infllm_plus.index.sentences import spelling_of
from infllm_plus.methods.step import Marks
from infllm_plus.models.attention_hook import CACHE_ARGUMENT
from infllm_plus.server.app import make_app
from infllm_plus.server.limits import Limits
from infllm_plus.server.listening import serving_in_a_thread
from tests.support.documents import SIZES, TOKENIZER
from tests.support.runs import feed
from tests.support.tiny import TYPES, tiny_model

NAME = "some/tiny"
CHAT, COMPLETIONS, RESPONSES = "/v1/chat/completions", "/v1/completions", "/v1/responses"
PATIENCE = 120  # Seconds, after which a test has hung.
GREEDY = {"temperature": 0, "max_tokens": 6, "logprobs": True}
WORDY = {"n": 4, "logprobs": True, "top_logprobs": 20, "ignore_eos": True}  # 6 kB for each step.
SETUPS = {kind: ("llama", {"type": kind}) for kind in TYPES}
SETUPS |= {"int8": ("llama", {"kv_dtype": "int8"}), "sliding layers": ("gemma3_text", {})}
SETUPS |= {"hybrid": ("lfm2", {}), "hybrid in a wrapper, reread": ("qwen3_5", {"type": "reread"})}


class Reply(NamedTuple):
    text: str
    logprobs: list[float]  # A random model's text alone hides small differences.

    def assert_equals(self, expected):
        assert self.text == expected.text
        assert self.logprobs == pytest.approx(expected.logprobs, abs=2e-4)


class Server:
    def __init__(self, url, key=None):
        self.url, self._headers = url, {"Content-Type": "application/json", "Authorization": f"Bearer {key}"}
        self.client = openai.OpenAI(
            base_url=f"{url}/v1",
            api_key=key or "none",
            max_retries=0,
            timeout=PATIENCE,
            http_client=openai.DefaultHttpxClient(trust_env=False),
            _strict_response_validation=True,
        )

    def chat(self, messages, **options):
        return self.client.chat.completions.create(model=NAME, messages=as_messages(messages), **GREEDY | options)

    def reply(self, messages, stream=False, **options):
        """The reply, and its cached tokens."""
        if stream:
            *chunks, last = self.chat(messages, stream=True, stream_options={"include_usage": True}, **options)
            choices = [chunk.choices[0] for chunk in chunks]
            text = "".join(choice.delta.content or "" for choice in choices)
        else:
            choices = (last := self.chat(messages, **options)).choices
            text = choices[0].message.content
        logprobs = [entry.logprob for choice in choices for entry in choice.logprobs.content]
        return Reply(text, logprobs), last.usage.prompt_tokens_details.cached_tokens

    def connect(self):
        return HTTPConnection(self.url.removeprefix("http://"), timeout=PATIENCE)

    def send(self, path, body=None, headers=None):
        """The connection, with its response yet to be read."""
        connection, data = self.connect(), json.dumps(body) if isinstance(body, dict) else body
        connection.request("GET" if body is None else "POST", path, data, self._headers | (headers or {}))
        return connection

    def stall(self, body):
        """A socket on which `body` has been sent. Its window is small, and nobody reads from it."""
        stalled, data = socket.socket(), json.dumps(body).encode()
        stalled.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        stalled.connect(("127.0.0.1", int(self.url.rpartition(":")[2])))
        head = (
            f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\nContent-Length: {len(data)}"
        )
        stalled.sendall(head.encode() + b"\r\n\r\n" + data)
        return stalled

    def raw(self, path, body=None, headers=None):
        with closing(self.send(path, body, headers)) as connection:
            response = connection.getresponse()
            return response.status, response.read().decode()

    def metrics(self):
        samples = [own for family in text_string_to_metric_families(self.raw("/metrics")[1]) for own in family.samples]
        return {" ".join([own.name.removeprefix("infllm_plus_"), *own.labels.values()]): own.value for own in samples}

    def wait_for(self, **wanted):
        deadline = time.monotonic() + PATIENCE
        while not wanted.items() <= (metrics := self.metrics()).items():
            assert time.monotonic() < deadline, {name: metrics[name] for name in wanted}
            time.sleep(0.01)

    def wait_for_messages(self, count):
        """Until this many jobs have been submitted to a worker that a `Gate` holds up."""
        deadline = time.monotonic() + PATIENCE
        while self.worker._inbox.qsize() < count:
            assert time.monotonic() < deadline
            time.sleep(0.01)


def model_of(family, settings, **shape):
    model = tiny_model(family, vocab_size=len(TOKENIZER), **{"max_position_embeddings": 512} | shape)
    return patch_model(model, **SIZES | settings)


@contextmanager
def served(model, tokenizer=TOKENIZER, key=None, document=None, system=None, hosts=(), origins=(), **limits):
    app = make_app(model, tokenizer, NAME, Limits(**limits), key, document, system, hosts, origins)
    with serving_in_a_thread(app) as url, (server := Server(url, key)).client:
        server.worker = app.state.worker
        yield server


def listening_url(output):
    """Read a server's output until it listens. Also returns what was read."""
    log = ""
    for line in output:
        log += line
        if line.startswith("Listening on "):
            return line.split()[-1], log
    raise AssertionError(log)


class Gate:
    """Notes the tokens in each of a model's passes. Inside `shut()`, the next pass waits."""

    def __init__(self, model):
        self.passes, self._is_open, self.is_waiting = [], threading.Event(), threading.Event()
        self._is_open.set()
        model.get_input_embeddings().register_forward_pre_hook(self._enter)

    def _enter(self, _, inputs):
        self.passes.append(inputs[0].shape[1])
        if not self._is_open.is_set():
            self.is_waiting.set()
            self._is_open.wait(PATIENCE)

    @contextmanager
    def shut(self):
        self.is_waiting.clear()
        self._is_open.clear()
        try:
            yield
        finally:
            self._is_open.set()


def as_messages(messages):
    return [{"role": "user", "content": messages}] if isinstance(messages, str) else messages


def chat_ids(messages, tokenizer=TOKENIZER):
    return tokenizer.encode(
        tokenizer.apply_chat_template(as_messages(messages), add_generation_prompt=True, tokenize=False)
    )


def generated(model, ids, read=0, marks=Marks(), **options):  # noqa: B008
    """The reply of `generate()`, from a cache that has `read` that many tokens."""
    cached, prompt = {}, torch.tensor([ids])
    if patch_of(model):
        cached = {CACHE_ARGUMENT: MemoryCache(model)}
        require_state(cached[CACHE_ARGUMENT]).spelling = spelling_of(TOKENIZER)  # As `load_model` arranges.
        require_state(cached[CACHE_ARGUMENT]).marks = marks
    if read:
        feed(model, cached[CACHE_ARGUMENT], prompt[:, :read], read_only=True, logits_to_keep=1)
    options = {"max_new_tokens": 6, "do_sample": False, "eos_token_id": TOKENIZER.eos_token_id} | options
    output = model.generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        output_logits=True,
        return_dict_in_generate=True,
        **cached | options,
    )
    new = [token for token in output.sequences[0, len(ids) :].tolist() if token != TOKENIZER.eos_token_id]
    logprobs = [logits[0].log_softmax(-1)[token].item() for token, logits in zip(new, output.logits, strict=False)]
    return Reply(TOKENIZER.decode(new, skip_special_tokens=True), logprobs)


def generated_for_one_message(model, text, **options):
    """For a short message or one past the window.

    `inf-llm-plus` cuts one call into steps from its end, so there the whole steps before the last are read first.
    """
    ids, settings = chat_ids(text), settings_of(model)
    step = settings.exc_block_size
    read = max(0, len(ids) - step) // step * step if settings.type == "inf-llm-plus" else 0
    first = len(TOKENIZER.encode("<|im_start|>user\n"))
    # The server knows where the message ends, and so searches without the template's words.
    marks = Marks(range(max(first, len(ids) - step), first + len(TOKENIZER.encode(text.rstrip()))), opening_end=first)
    return generated(model, ids, read, marks, **options)
