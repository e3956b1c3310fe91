"""Bad requests get a status and the protocol's error, which names the option."""

import json
import random
from contextlib import closing

import openai
import pytest

from infllm_plus import patch_model
from infllm_plus.server import bodies
from infllm_plus.server.bodies import ChatBody, CompletionBody
from infllm_plus.server.responses import ResponsesBody
from infllm_plus.text.tokens import Encoder
from tests.support.documents import patched_model
from tests.support.runs import calibrated
from tests.support.serving import CHAT, COMPLETIONS, RESPONSES, Gate, Server, as_messages, served
from tests.support.thinking import TOOLS, thinking_tokenizer
from tests.support.tiny import tiny_model

KEY = "a-key-for-this-test"
HI = {"messages": as_messages("Hi"), "max_tokens": 1}
CALLED = {"role": "assistant", "tool_calls": [{"type": "function", "function": {"name": "f", "arguments": "{}"}}]}
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
BAD_CHATS = [
    ("messages", []),
    ("messages", None),
    ("messages", [{"role": "wizard", "content": "x"}]),
    ("messages", [{"role": "user", "content": [IMAGE]}]),
    ("messages", as_messages("\ud800")),
    ("messages", as_messages("a" * 500)),
    ("messages", as_messages("a") * 10_001),
    ("max_tokens", 0),
    ("max_tokens", 101),
    ("max_tokens", "1"),
    ("n", 5),
    ("temperature", float("nan")),
    ("top_p", 1.5),
    ("top_logprobs", 2),
    ("stop", ["x"] * 17),
    ("logit_bias", {"259": 1}),
    ("logit_bias", {"-1": 1}),
    ("response_format", {"type": "json_schema"}),
    ("response_format", {"type": "json_schema", "json_schema": {"schema": {"uniqueItems": True}}}),
    ("response_format", {"type": "json_schema", "json_schema": {"schema": {"$ref": "schemas/a.json"}}}),
    ("tool_choice", "required"),
    ("tool_choice", {"type": "function", "function": {"name": "absent"}}),
    ("tools", [{"type": "custom"}]),
    ("continue_final_message", True),
    ("add_generation_prompt", False),
    ("reasoning_effort", "low"),
    ("chat_template", "{{ messages }}"),
    ("chat_template_kwargs", {"chat_template": "{{ messages }}"}),
    ("chat_template_kwargs", {"enable_thinking": False}),
    ("store", True),
    ("audio", {}),
    ("\ud800", 1),
]
BAD_COMPLETIONS = [("prompt", own) for own in (None, "", [], [259], [True], [["a"]], {}, [5] * 501, ["a", 1], "\0")]
BAD_COMPLETIONS += [("max_tokens", 0), ("prompt", ["a"] * 2049), ("suffix", "x"), ("best_of", 2), ("logprobs", 21)]
BAD_RESPONSES = [("previous_response_id", "resp_1"), ("conversation", "c"), ("store", True), ("background", True)]
BAD_RESPONSES += [("input", [own]) for own in ({"type": "item_reference"}, {"role": "user", "content": [IMAGE]}, {}, 1)]
BAD_RESPONSES += [("tools", [{"type": "web_search"}]), ("text", {"format": {}}), ("max_output_tokens", 101)]


@pytest.fixture(scope="module")
def server():
    limits = {"body_bytes": 1 << 20, "prompt_tokens": 500, "new_tokens": 100, "running": 4}
    with served(patched_model(), key=KEY, **limits) as server:
        yield server


def refusal(response):
    status, body = response
    error = json.loads(body)["error"]
    assert error.keys() == {"message", "type", "param", "code"} and error["message"]
    return status, (error["param"] or "").split(".")[0]


def test_an_option_that_cannot_be_honoured_is_named(server):
    for name, value in BAD_CHATS:
        assert refusal(server.raw(CHAT, HI | {name: value})) == (400, name), value
    for name, value in BAD_COMPLETIONS:
        assert refusal(server.raw(COMPLETIONS, {"prompt": "Hi", name: value})) == (400, name), value
    for name, value in BAD_RESPONSES:
        assert refusal(server.raw(RESPONSES, {"input": "Hi", name: value})) == (400, name), value
    assert refusal(server.raw(COMPLETIONS, {"prompt": [5], "passages": 1})) == (400, "passages")
    assert refusal(server.raw(CHAT, HI | {"max_completion_tokens": 2})) == (400, "max_tokens")


def test_options_that_ask_for_nothing_are_accepted(server):
    idle = {"user": "x", "store": False, "response_format": {"type": "text"}, "audio": None, "tools": [], "stop": ""}
    assert server.raw(CHAT, HI | idle | {"top_k": -1, "temperature": 1e-30, "seed": -(10**30)})[0] == 200


def test_bodies_routes_and_models_that_do_not_exist(server):
    for body in (b"", b"{", b"[]", b"\xff\xfe\x00", b"[" * 100_000, b'{"n": ' + b"9" * 9000 + b"}"):
        assert refusal(server.raw(CHAT, body))[0] == 400
    assert refusal(server.raw(CHAT, HI, {"Content-Type": "text/plain"}))[0] == 400
    assert refusal(server.raw(CHAT, HI | {"model": "other"})) == refusal(server.raw("/v1/models/x")) == (404, "model")
    assert [refusal(server.raw(path))[0] for path in ("/docs", "/v1/embeddings", CHAT)] == [404, 404, 405]


def test_a_body_past_the_limit_is_refused_before_it_has_arrived(server):
    assert refusal(server.raw(CHAT, b"", {"Content-Length": str(1 << 40)}))[0] == 413
    assert refusal(server.raw(CHAT, iter([b" " * (1 << 19)] * 3)))[0] == 413


def test_a_body_of_very_many_small_values_is_refused_unparsed_and_a_text_full_of_brackets_is_not(server, monkeypatch):
    text = json.dumps(HI | {"metadata": ['\\"[{,' * 90_000, "[" * 300_000 + "\\"]})
    monkeypatch.setattr(bodies, "_BYTES_AT_ONCE", 99_999)
    assert server.raw(CHAT, text)[0] == 200
    monkeypatch.setattr(bodies, "json", None)
    for value in ("[]", "{}", '""', "0"):
        wide = '{"user": "\\\\", "metadata": [' + f"{value}," * 250_000 + "0]}"
        assert refusal(server.raw(CHAT, wide))[0] == 413


def test_a_prompt_far_past_the_limit_is_not_tokenized_to_its_end(server, monkeypatch):
    window, tokenized = Encoder._window, []
    monkeypatch.setattr(Encoder, "_window", lambda own, *rest: tokenized.append(rest[2]) or window(own, *rest))
    with pytest.raises(openai.BadRequestError, match="limit of 500 tokens") as caught:
        server.chat("Call me Ishmael. " * 50_000)
    assert 0 < max(tokenized) < 100_000 and caught.value.code == "context_length_exceeded"


def test_only_health_needs_no_key(server):
    for key in (None, KEY[:-1], KEY + "x", "é"):
        stranger = Server(server.url)
        headers = {"Authorization": f"Bearer {key}" if key else ""}
        for path, body in [(CHAT, HI), (COMPLETIONS, HI), ("/v1/models", None), ("/metrics", None)]:
            assert refusal(stranger.raw(path, body, headers))[0] == 401
        assert stranger.raw("/health", None, headers)[0] == 200


def test_a_foreign_host_or_origin_is_refused_on_every_route():
    """The names are only headers: every connection goes to loopback."""
    routes = [(CHAT, HI), (COMPLETIONS, {"prompt": "x"}), *((path, None) for path in ("/health", "/metrics", "/x"))]
    page = "http://localhost:3000"
    with served(patched_model(), hosts=["*.proxy.example"], origins=[page]) as server:
        foreign = [("Host", own) for own in ("page.example:80", "localhost.page.example", "127.0.0.1.page.example", "")]
        foreign += [("Origin", own) for own in ("http://page.example", "null", "http://localhost:3001")]
        for header, value in foreign:
            for path, body in routes:
                status, said = server.raw(path, body, {header: value})
                assert status == 403 and f"--allow-{header.lower()}" in said
        assert not server.metrics()["prompt_tokens_total"]
        for host in ("localhost:1", "[::1]:8000", "192.0.2.7", "llm.proxy.example"):
            assert server.raw(CHAT, HI, {"Host": host})[0] == 200
        with closing(server.connect()) as connection:
            connection.request("OPTIONS", CHAT, None, {"Origin": page, "Access-Control-Request-Method": "POST"})
            assert connection.getresponse().getheader("Access-Control-Allow-Origin") == page
        with closing(server.send(CHAT, HI, {"Origin": page})) as connection:
            assert connection.getresponse().getheader("Access-Control-Allow-Origin") == page


def test_a_full_queue_is_a_429_until_there_is_room():
    gate = Gate(model := calibrated(patched_model()))
    with served(model, requests=2) as server:
        with gate.shut():
            held = [server.send(CHAT, HI)]
            assert gate.is_waiting.wait(60)
            held.append(server.send(CHAT, HI))
            server.wait_for_messages(1)
            with pytest.raises(openai.RateLimitError):
                server.chat("Hi")
            assert server.raw("/health")[0] == 200
        assert [own.getresponse().status for own in held] == [200, 200] and server.raw(CHAT, HI)[0] == 200


def test_a_body_that_never_arrives_gives_up_its_place():
    with served(patched_model(), requests=1, body_seconds=0.05) as server:
        assert refusal(server.raw(CHAT, b"{", {"Content-Length": "9"}))[0] == 408
        with closing(server.send(CHAT, b"{", {"Content-Length": "9"})):
            pass
        server.wait_for(**{"responses_total 499": 1, "failures_total": 0})


def test_no_misshapen_request_is_a_500():
    rng, tokenizer = random.Random(0), thinking_tokenizer()
    junk = [None, True, -1, 2, 0.5, 1e308, "", " ", "x", "\0", "\ud800", "<think>", [], [None], [[]], {}, {"x": {}}]
    messages = [
        {"role": "system", "content": "S"},
        {"role": "user", "name": "n", "content": [{"type": "text", "text": "U"}]},
    ]
    messages += [CALLED | {"reasoning_content": "R"}, {"role": "tool", "tool_call_id": "1", "content": "T"}]
    chat = {"messages": messages, "tools": TOOLS, "chat_template_kwargs": {"effort": 1}, "passages": 1}

    def spoilt(value):
        if not isinstance(value, dict | list) or rng.random() < 0.1:
            return rng.choice(junk)
        twin, key = value.copy(), rng.choice([*value] if isinstance(value, dict) else range(len(value)))
        twin[key] = spoilt(value[key])
        return twin

    requests = [(CHAT, chat | {name: spoilt(chat[name])}) for name in [*chat, "messages", "tools"] for _ in range(15)]
    forced = chat | {"tool_choice": {"type": "function", "function": {"name": "find"}}}
    requests += [(CHAT, forced | {name: spoilt(forced[name])}) for name in ("tools", "tool_choice") for _ in range(15)]
    items = [messages[1], {"type": "reasoning", "content": [{"text": "R"}]}]
    items += [
        {"type": "function_call", "name": "f", "arguments": "{}"},
        {"type": "function_call_output", "output": "T"},
    ]
    requests += [(RESPONSES, {"input": spoilt(items)}) for _ in range(30)]
    kinds = [(COMPLETIONS, CompletionBody, {"prompt": "x", "passages": 1}), (RESPONSES, ResponsesBody, {"input": "x"})]
    for path, kind, body in [(CHAT, ChatBody, HI), *kinds]:
        requests += [(path, body | {name: value}) for name in kind.model_fields for value in rng.sample(junk, 3)]
    with served(patch_model(tiny_model(vocab_size=len(tokenizer)), type="origin"), tokenizer, new_tokens=1) as server:
        statuses = [server.raw(path, body)[0] for path, body in requests]
        assert set(statuses) - {404} == {200, 400}, requests[statuses.index(max(statuses))]
        assert not server.metrics()["failures_total"]
