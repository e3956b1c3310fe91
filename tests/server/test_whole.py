"""Questions about the whole of a served document."""

import json
import threading
from collections import defaultdict
from contextlib import closing

import openai
import pytest

from tests.support.documents import read
from tests.support.scripted import roomy_model
from tests.support.serving import CHAT, NAME, PATIENCE, as_messages, served

TEXT = "".join(f"Ahab saw {number} whales. " for number in range(150))
COUNT = "How many times is Ahab mentioned?"


@pytest.fixture(scope="module")
def server():
    model = roomy_model(type="stream-llm")
    with served(model, document=read(model, TEXT), running=4) as own:
        yield own


def test_a_reply_says_what_it_rests_on(server):
    (choice,) = server.chat(COUNT, logprobs=False).choices
    assert choice.message.content == '"Ahab" occurs 150 times in the text.'
    assert (choice.scope, choice.coverage, choice.is_supported) == ("whole", 1, True)
    assert choice.citations[0]["passage"]["text"] == "Ahab"
    *_, last = server.chat(COUNT, logprobs=False, stream=True, stop=" times")
    assert last.choices[0].delta.content == '"Ahab" occurs 150' and last.choices[0].scope == "whole"
    assert server.client.responses.create(model=NAME, input=COUNT).is_supported
    (guess,) = server.chat(COUNT, logprobs=False, extra_body={"scope": "passages"}).choices
    assert (guess.scope, guess.is_supported) == ("passages", False) and 0 < guess.coverage < 0.5


def test_a_schema_shapes_what_a_plan_found(server):
    form = {"type": "json_schema", "json_schema": {"name": "n", "schema": {"enum": [149, 150]}}}
    (choice,) = server.chat(COUNT, logprobs=False, response_format=form).choices
    assert json.loads(choice.message.content) in (149, 150) and choice.scope == "whole"


@pytest.mark.parametrize("options", [{"scope": "all"}, {"scope": "whole", "n": 2}])
def test_a_scope_that_cannot_be_had_is_refused(server, options):
    with pytest.raises(openai.BadRequestError, match="scope"):
        server.chat(COUNT, logprobs=False, extra_body=options)


def test_a_long_plan_leaves_places_for_others_and_stops_when_its_client_leaves(server, monkeypatch):
    monkeypatch.setattr("infllm_plus.whole.listing._PIECE_TOKENS", 8)  # Hundreds of pieces.
    monkeypatch.setattr("infllm_plus.server.exchange.KEEP_ALIVE_SECONDS", 0.05)
    by_thread, submit = defaultdict(list), server.worker.submit

    def noting(request):
        by_thread[threading.current_thread()].append(request)
        submit(request)

    monkeypatch.setattr(server.worker, "submit", noting)
    body = {"messages": as_messages("List every whale."), "stream": True}
    # If a failure left the connection open, the server would wait `shutdown_seconds` for it.
    with closing(server.send(CHAT, body)) as connection, connection.getresponse() as response:
        assert b" left" in next(line for line in response if b"Reading the whole text" in line)
        [submitted] = by_thread.values()  # The plan's own. The other client's reply may be sent before it is done.
        assert server.chat("Who?", max_tokens=1).choices[0].finish_reason
        assert sum(not request.done.is_set() for request in list(submitted)) <= 2
    for thread in [own for own in threading.enumerate() if own.name == "infllm-plus plan"]:
        thread.join(PATIENCE)
    assert all(request.done.wait(PATIENCE) for request in submitted) and len(submitted) < 100
