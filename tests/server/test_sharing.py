"""A text is read once, and what is cached never changes a reply."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from infllm_plus import Document
from tests.support.chats import turns
from tests.support.documents import SIZES, TEXT, TOKENIZER, patched_model, read
from tests.support.runs import calibrated
from tests.support.serving import (
    CHAT,
    SETUPS,
    Gate,
    as_messages,
    chat_ids,
    generated,
    generated_for_one_message,
    model_of,
    served,
)

STEP = SIZES["exc_block_size"]
LONG = "".join(random.Random(1).choices("abcdefgh.  ", k=300))


@pytest.mark.parametrize("name", SETUPS)
def test_a_message_with_another_end_shares_the_rest_and_gets_the_reply_of_a_fresh_read(name):
    texts = [LONG + "Who?", LONG + "And why is that so, then?", LONG[:-40] + "X" * 50]
    texts += [LONG[:150] + "Y" * 40, LONG[:150] + "Z" * 45, LONG + "Who?"]
    model = model_of(*SETUPS[name])
    expected = [generated_for_one_message(model, text) for text in texts]
    with served(model) as server:
        replies, cached = zip(*map(server.reply, texts), strict=True)
    for reply, own in zip(replies, expected, strict=True):
        reply.assert_equals(own)
    # A cache that cannot go back has forks from shortly before its end, and from where two prompts have parted.
    assert cached[:2] == (0, 304) and cached[2] >= 240 and cached[4:] == (144, 304)


def test_cached_tokens_do_not_go_through_the_model():
    gate = Gate(model := calibrated(patched_model()))
    with served(model) as server:
        server.reply(LONG + "Who?")
        gate.passes.clear()
        _, cached = server.reply(LONG + "Why?", max_tokens=1)
        assert server.metrics()["cached_tokens_total"] == cached
    assert 0 < sum(gate.passes) <= len(chat_ids(LONG + "Why?")) - cached + STEP < 3 * STEP  # The question runs twice.


def test_each_turn_of_a_conversation_starts_from_the_one_before():
    with served(patched_model()) as server:
        texts, cached = [LONG], []
        for _ in range(3):
            cached.append(server.reply(turns(*texts))[1])
            texts += ["It is so, I think.", "Really?"]
        assert cached == [0, 288, 336] and server.metrics()["idle_caches"] == 1


def test_clients_that_send_one_text_at_once_read_it_once():
    gate, texts = Gate(model := calibrated(patched_model())), [LONG + end for end in ("Who?", "Why?", "How?")]
    with served(model) as server, ThreadPoolExecutor(3) as pool:
        with gate.shut():
            first = pool.submit(server.reply, texts[0])
            assert gate.is_waiting.wait(60)
            others = [server.send(CHAT, {"messages": as_messages(text), "max_tokens": 1}) for text in texts[1:]]
            server.wait_for_messages(2)
        assert first.result()[1] == 0 and [own.getresponse().status for own in others] == [200, 200]
        assert server.metrics()["cached_tokens_total"] == 2 * 304


def test_scaled_rope_shares_nothing_that_it_would_rotate_differently():
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 10000.0}
    model = model_of("llama", {"type": "origin"}, max_position_embeddings=128, rope_parameters=rope)
    with served(model) as server:
        texts = [LONG[:80], LONG[:200], LONG, LONG[:90]]
        replies, cached = zip(*map(server.reply, texts), strict=True)
    assert cached == (0, 0, 0, 80)
    for reply, text in zip(replies, texts, strict=True):
        reply.assert_equals(generated(model, chat_ids(text)))


def test_the_least_recently_used_cache_goes_first():
    with served(patched_model(), caches=2) as server:
        assert [bool(server.reply(own + LONG[:80])[1]) for own in "abacab"] == [False, False, True, False, True, False]
    with served(patched_model(), caches=0) as server:
        assert [server.reply(LONG[:80])[1] for _ in range(2)] == [0, 0]


def test_a_long_text_outlasts_short_chats_but_not_for_ever():
    with served(patched_model(), caches=2) as server:

        def is_cached_after(others):
            for own in others:
                server.reply(own + LONG[:40], max_tokens=1)
            return server.reply(LONG, max_tokens=1)[1] > 0

        assert [is_cached_after(others) for others in ("", "abcd", "efghijklmnop")] == [False, True, False]


def test_idle_caches_give_way_within_the_budget_but_not_to_a_prompt_that_can_never_fit():
    budget = 400_000
    with served(patched_model(host_memory=budget, device_memory="1GB")) as server:
        for own in "abcde":
            server.reply(own + LONG)
            server.wait_for(running=0)
            assert server.worker.loop.prefixes.idle[0].sequence.setup.allocator.used["host"] <= budget
        assert 0 < (kept := server.metrics()["idle_caches"]) < 4
        for stream in (False, True):
            status, body = server.raw(CHAT, {"messages": as_messages(LONG * 9), "max_tokens": 1, "stream": stream})
            assert status == 400 and "does not fit" in body
        assert (
            server.metrics()["idle_caches"] == kept and server.reply("e" + LONG)[1] and not server.reply("a" + LONG)[1]
        )


@pytest.mark.parametrize("name", ["inf-llm-plus", "inf-llm", "reread", "hybrid"])
def test_every_chat_is_about_a_preloaded_document(name, tmp_path):
    read(model := model_of(*SETUPS[name])).save(tmp_path)
    document = Document.load(tmp_path, model, TOKENIZER)
    answer = document.ask("Who?", 6)
    system = {"role": "system", "content": "Be brief."}
    ids = chat_ids([system, *turns(f"{TEXT}\n\nWho?")])
    start = Document.read(model, TOKENIZER, TEXT, system="Be brief.", progress=False).tokens
    briefly = generated(model, ids, start // STEP * STEP, question_tokens=len(ids) - start)
    with served(model, document=document, caches=1) as server:
        for message in ("Who?", f"{TEXT}\n\nWho?"):
            response = server.chat(message, temperature=None, extra_body={"passages": 9})
            assert response.choices[0].message.content == answer.text
            assert response.choices[0].passages[0]["start"] == answer.passages[0].start
            assert response.usage.prompt_tokens_details.cached_tokens == document.tokens - 4
        (first, cold), (second, warm) = (server.reply([system, *turns("Who?")]) for _ in range(2))
        assert cold == (document.tokens - 4 if name == "reread" else 0) and warm > document.tokens - STEP
        first.assert_equals(second if name == "reread" else briefly)  # test_chat.py checks what reread shows.
        second.assert_equals(first if name == "reread" else briefly)
        assert server.reply("Who?")[1] == document.tokens - 4
