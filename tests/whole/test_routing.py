"""Which questions need the whole text."""

import pytest

from infllm_plus import Chat, InputError
from infllm_plus.whole.routing import plan_by_wording
from infllm_plus.whole.wording import request_in
from tests.support.documents import TOKENIZER, patched_model, read
from tests.support.scripted import Script, roomy_model, unread

MODEL = roomy_model()
TEXT = "Der Kapitän Ahab verlor sein Bein vor Japan. 曹操在官渡击败了袁绍。"


@pytest.mark.parametrize(
    ("plan", "requests"),
    [
        ("summary", ["Summarise this", "tl;dr", "What is this book about?", "Could you give me a brief overview?"]),
        ("summary", ["What are the main themes of the novel?", "请总结全文", "Fasse den Text kurz zusammen"]),
        ("list", ["List every ship.", "Which countries are mentioned?", "Extract all dates", "列出所有人物"]),
        ("count", ["How many times is Ahab mentioned?", "How many reviews are negative?", "曹操出现了多少次？"]),
        ("count", ["Who is mentioned more often, Ahab or Stubb?", "How many words are in this document?"]),
        (
            None,
            ["Who is the captain?", "How many men died?", "List three causes.", "What does the summary say of oil?"],
        ),
        (None, ["Describe Queequeg.", "Tell me about the Pequod.", "Is Ahab mentioned?", "Answer in one word."]),
        (None, ["How many times did the Broncos appear in the Super Bowl?", "What was the main cause of the war?"]),
    ],
)
def test_usual_wordings_name_their_plan(plan, requests):
    assert {request: plan_by_wording(request) for request in requests} == dict.fromkeys(requests, plan)


def test_the_model_is_asked_only_where_wording_and_text_leave_it_open(monkeypatch):
    script, document = Script(monkeypatch, label=lambda case: {"summary": 0.9}), unread(MODEL, TEXT)
    settled = [
        "Who is the captain?",
        "Wo verlor Ahab sein Bein?",
        "谁在官渡击败了袁绍？",
        "Summarise your last answer.",
    ]
    assert {document.scope_of(question) for question in settled} == {"passages"}
    assert document.scope_of("List every ship.") == "whole" and not script.prompts
    assert document.scope_of("Mistä tämä kertoo?") == "whole" and len(script.prompts) == 1
    script.label = lambda case: {"fact": 0.9, "summary": 0.1}
    assert document.scope_of("Mistä tämä kertoo?") == "passages"


@pytest.mark.parametrize("model", [MODEL, patched_model()])
def test_a_model_that_follows_no_examples_never_starts_a_long_reading(model):
    assert unread(model, TEXT).scope_of("Mistä tämä kertoo?") == "passages"


def test_scope_overrules_the_question_in_ask_many_and_chat():
    document, question = read(MODEL, TEXT), 'How often does "Ahab" occur?'
    assert [own.scope for own in document.ask_many(["Who?", question, "Why?"], 2)] == ["passages", "whole", "passages"]
    assert document.ask(question, 2, scope="passages").scope == "passages"
    chat = Chat(MODEL, TOKENIZER, document)
    assert chat.send(question).text == chat.messages[-1]["content"] == '"Ahab" occurs 1 time in the text.'
    assert chat.send("Who?", 2).scope == "passages" and chat.send("Who?", 2, scope="whole").scope == "whole"


def test_an_unknown_scope_is_refused_by_name():
    for ask in (unread(MODEL, TEXT).ask, Chat(MODEL, TOKENIZER).send):
        with pytest.raises(InputError, match="'everything'.*\"whole\""):
            ask("Who?", scope="everything")
    with pytest.raises(InputError, match="needs a document"):
        Chat(MODEL, TOKENIZER).send("Summarise this.", scope="whole")


def test_only_the_ends_of_a_long_message_are_the_request():
    assert plan_by_wording(request_in("how many " * 100_000 + ". Summarise this.")) == "summary"
    assert plan_by_wording(request_in(f"{'a ' * 500}. Summarise this. {'a ' * 500}Who?")) is None
