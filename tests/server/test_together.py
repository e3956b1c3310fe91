"""Requests that run at once, leave, or fail."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import openai
import pytest
import torch

from infllm_plus.generation.sampling import Sampler
from infllm_plus.server import exchange
from tests.support.documents import SIZES, TEXT, TOKENIZER, patched_model
from tests.support.mixed_load import CACHES, MixedLoad
from tests.support.runs import calibrated
from tests.support.serving import CHAT, COMPLETIONS, WORDY, Gate, as_messages, generated_for_one_message, served

ENDLESS = {"max_tokens": 30_000, "logit_bias": {str(TOKENIZER.eos_token_id): -100}}


def at_once(server, gate, calls):
    """Futures of calls that have all arrived before the first pass ends."""
    with ThreadPoolExecutor(len(calls)) as pool, gate.shut():
        futures = [pool.submit(calls[0])]
        assert gate.is_waiting.wait(60)
        futures += map(pool.submit, calls[1:])
        server.wait_for_messages(len(calls) - 1)
    return futures


def test_replies_that_share_passes_equal_their_solo_runs():
    model, texts = patched_model(), ["Hi", "Ho", TEXT, TEXT[40:], TEXT[:70]]
    expected, gate = [generated_for_one_message(model, text, max_new_tokens=40) for text in texts], Gate(model)
    with served(model) as server:
        calls = [lambda n=n, text=text: server.reply(text, n % 2, max_tokens=40) for n, text in enumerate(texts)]
        for future, own in zip(at_once(server, gate, calls), expected, strict=True):
            future.result()[0].assert_equals(own)
    assert len(gate.passes) < sum(len(own.logprobs) for own in expected) and 3 in gate.passes


def test_a_reply_gets_a_token_at_each_step_of_anothers_long_reading():
    gate, step = Gate(model := calibrated(patched_model())), SIZES["exc_block_size"]
    with served(model) as server, server.chat("Hi", stream=True, **ENDLESS) as stream:
        next(stream)
        gate.passes.clear()
        server.reply("a" * 40 * step, max_tokens=1)
        assert max(gate.passes) == step + 1 and gate.passes.count(step + 1) >= 39


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("phase", ["reading", "decoding", "waiting"])
def test_a_client_that_leaves_frees_its_memory(phase, stream):
    body = {"messages": as_messages("a" * 200_000 if phase == "reading" else TEXT), "stream": stream, "n": 2} | ENDLESS
    with served(patched_model(), caches=0, running=2) as server:
        with closing(server.send(CHAT, body)):
            server.wait_for(running=1, sequences=1 if phase == "reading" else 2)
            if phase == "waiting":
                with closing(server.send(CHAT, body)):
                    server.wait_for(waiting=1)
                server.wait_for(waiting=0, running=1)
        server.wait_for(running=0, sequences=0, stored_bytes=0)
        assert server.metrics()["generated_tokens_total"] < 30_000


def test_a_client_that_stops_reading_loses_its_place():
    body = {"messages": as_messages("Hi"), "stream": True, "max_tokens": 30_000} | WORDY
    with served(patched_model(type="stream-llm"), requests=1, stall_seconds=0.2) as server, server.stall(body):
        server.wait_for(running=1)
        server.wait_for(running=0)
        assert server.metrics()["generated_tokens_total"] < 30_000
        # The job ends on the worker's thread, a moment before the event loop gives the request's place back.
        server.client = server.client.with_options(max_retries=3)
        assert server.chat("Hi").choices


def test_a_large_waiting_request_lets_small_ones_pass_until_it_waits_only_for_them():
    hi = {"messages": as_messages("Hi"), "max_tokens": 1}
    with served(patched_model(type="stream-llm"), running=4) as server:
        first = server.send(CHAT, hi | ENDLESS)
        server.wait_for(running=1)
        large = server.send(CHAT, hi | {"n": 4})
        server.wait_for(waiting=1)
        assert server.raw(CHAT, hi)[0] == 200
        with closing(server.send(CHAT, hi | ENDLESS)):
            server.wait_for(running=2)
            first.close()
            server.wait_for(running=1)
            late = server.send(CHAT, hi)
            server.wait_for(running=1, waiting=2)
        assert [own.getresponse().status for own in (large, late)] == [200, 200]


def test_many_prompts_in_one_request_do_not_fill_the_queue():
    with served(patched_model(type="stream-llm"), running=2) as server:
        with closing(server.send(COMPLETIONS, {"prompt": ["a"] * 500, "max_tokens": 9, "ignore_eos": True})):
            server.wait_for(running=2)
            assert server.chat("Hi").choices and server.metrics()["generated_tokens_total"] < 500 * 9
        server.wait_for(running=0, waiting=0)


def test_a_request_waits_for_the_memory_that_another_holds():
    with served(patched_model(host_memory="2MB", device_memory="1GB")) as server, ThreadPoolExecutor(1) as pool:
        expected = server.reply("Ho", logit_bias={"2": 100}, max_tokens=2500)
        with server.chat("Hi", stream=True, **ENDLESS | {"max_tokens": 2500}):
            second = pool.submit(server.reply, "Ho", logit_bias={"2": 100}, max_tokens=2500)
            server.wait_for(running=1, waiting=1)
        assert second.result() == expected


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("fault", ["nan", "pass", "sampler"])
def test_one_requests_failure_touches_no_other_and_logs_no_prompt(fault, stream, monkeypatch, caplog):
    model, secret = calibrated(patched_model()), "~" * 3
    expected, choose, [poison] = generated_for_one_message(model, TEXT), Sampler.choose, TOKENIZER.encode("~")

    def fail(is_due):
        if is_due:
            raise KeyError(secret)

    if fault == "nan":
        model.get_input_embeddings().weight[poison] = torch.nan
    elif fault == "pass":
        model.get_input_embeddings().register_forward_hook(lambda _, inputs, __: fail(poison in inputs[0]))
    else:
        monkeypatch.setattr(Sampler, "choose", lambda own, logits: fail(own._sampling.seed == 1) or choose(own, logits))
    gate = Gate(model)
    with served(model, caches=0) as server:
        calls = [lambda: server.reply(TEXT), lambda: server.reply(secret, stream, seed=1)]
        good, bad = at_once(server, gate, calls)
        with pytest.raises(openai.APIError, match="NaN" if fault == "nan" else "KeyError"):
            bad.result()
        good.result()[0].assert_equals(expected)
        server.wait_for(sequences=0, failures_total=1)
    assert "A request failed" in caplog.text and secret not in caplog.text


def test_a_silent_stream_is_kept_alive(monkeypatch):
    monkeypatch.setattr(exchange, "KEEP_ALIVE_SECONDS", 0.01)
    gate = Gate(model := calibrated(patched_model()))
    with served(model) as server:
        with gate.shut():
            response = server.send(CHAT, {"messages": as_messages("Hi"), "stream": True, "max_tokens": 1}).getresponse()
            assert response.readline().startswith(b":")
        *_, last, done = filter(None, response.read().decode().splitlines())
    assert json.loads(last.removeprefix("data: "))["choices"][0]["finish_reason"] and done == "data: [DONE]"


@pytest.mark.parametrize("setup", ["inf-llm-plus", "reread", "hybrid"])
def test_a_mixed_load_gets_no_wrong_reply_and_leaves_nothing_behind(setup):
    load = MixedLoad(3, setup)
    with served(load.model, caches=CACHES // 2) as server:
        load.run(server, lambda: range(8), clients=4)
    assert len(load.counts) == 5
