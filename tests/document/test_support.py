"""What an answer says that it rests on."""

import json
from functools import partialmethod

import pytest
import torch

from infllm_plus import Chat, Document
from infllm_plus.cli import main
from infllm_plus.document.passages import Extent, cut_passages
from infllm_plus.document.support import Evidence
from infllm_plus.files import Source
from tests.support.chats import forced
from tests.support.commands import checkpoint, in_a_folder_with_a_book, model_options  # noqa: F401
from tests.support.documents import TOKENIZER
from tests.support.scripted import roomy_model, unread

# ruff: noqa: F811

FIRST = "The bell was cast in Lyon.\n\nRain fell all week. Nobody went out. The roads were mud.\n"
SECOND = "It grew cold.\nThe bridge was built by Ada Quill. It cost nine crowns.\n"
MODEL = roomy_model()
DOCUMENT = Document.read(
    MODEL, TOKENIZER, FIRST + SECOND, sources=[Source(0, "a.pdf", 3), Source(len(FIRST), "b.txt")], progress=False
)
QUESTION = "Who built the bridge?"


def test_each_sentence_cites_its_file_page_and_line():
    reply = "Ada Quill built it. The bell was cast in Lyon. She later flew to Peru."
    answer = DOCUMENT.ask(QUESTION, 99, **forced(reply))
    assert answer.is_supported and answer.coverage == 1
    assert " ".join(citation.sentence for citation in answer.citations) == reply
    first, second, third = (citation.passage for citation in answer.citations)
    assert (first.text, first.source, first.line) == ("The bridge was built by Ada Quill.", "b.txt", 2)
    assert (second.text, second.source, second.page) == ("The bell was cast in Lyon.", "a.pdf", 3)
    assert third is None


@pytest.mark.parametrize(
    ("question", "reply", "is_supported"),
    [
        (QUESTION, "According to the text:\nMs. Ada Quill.", True),
        (f"{QUESTION} Reply briefly, in plain English words.", '{"builder": "Ada Quill"}', True),
        (QUESTION, "According to the text, Ada Quill, whom it does not mention again.", True),
        ("What did she build?", "A bridge.", True),
        (QUESTION, "The bridge was built by Brunel.", False),
        ("Which town has a famous tower?", "Lyon.", False),
        (QUESTION, "The text does not say if Ada Quill did.", False),
        (QUESTION, "Whether Ada Quill did is not mentioned in the document.", False),
    ],
)
def test_an_answer_is_supported_only_by_its_own_words_near_the_questions(question, reply, is_supported):
    answer = DOCUMENT.ask(question, 99, **forced(reply))
    assert answer.is_supported is is_supported
    assert any(citation.passage for citation in answer.citations) is is_supported
    assert ("may be a guess" in answer._repr_html_()) is not is_supported


@pytest.mark.parametrize("is_gathered", [False, True])
def test_a_loose_match_is_enough_only_if_the_searchs_attention_gathered_at_one_place(monkeypatch, is_gathered):
    def attention(retriever, reader, text, question, weights):
        return 1 + 1e4 * is_gathered * (torch.arange(len(text)) == len(text) // 2)

    monkeypatch.setattr("infllm_plus.search.rerank.attention_of", attention)
    model = roomy_model(type="reread")
    document, verdicts = Document.read(model, TOKENIZER, (FIRST * 15 + SECOND) * 2, progress=False), []
    for question, reply in [("Who designed the bridge?", "Ada Lovelace."), (QUESTION, "Ada Quill.")]:
        answer = document.ask(question, 99, on_support=verdicts.append, stream=len, **forced(reply))
        assert answer.is_supported is verdicts[-1]
    assert verdicts == [is_gathered, True]


def test_the_opening_bears_nothing_out_when_the_search_found_nothing():
    content = unread(MODEL, FIRST + SECOND)._content
    for is_selected in (False, True):
        evidence = Evidence(
            content, cut_passages(content.text, [Extent(0, 26, 0, is_selected)], widens=False), "Where?"
        )
        assert evidence.verdict("In Lyon.") is is_selected
        assert evidence.coverage == pytest.approx(26 / len(content.text))


def test_the_verdict_comes_before_the_stream_and_a_chats_own_turns_bear_nothing_out():
    events, chat = [], Chat(MODEL, TOKENIZER, DOCUMENT)
    for reply in ("Ada Quill. It was dear.", "Brunel.", "Brunel."):
        events.clear()
        answer = chat.send(QUESTION, on_support=events.append, stream=events.append, **forced(reply))
        assert events[0] is answer.is_supported is ("Ada" in reply) and "".join(events[1:]) == reply
        assert len(events) > 5 or not answer.is_supported, "After the first claim, the rest is streamed as it comes."
    assert Chat(MODEL, TOKENIZER).send("Hello", 2).is_supported is None


def test_the_command_warns_before_a_guess_and_its_json_has_the_citations(model_options, tmp_path, monkeypatch, capsys):
    (tmp_path / "a.txt").write_text("Ada built it.")
    printed, command = [], ["ask", "a.txt", *model_options, "-q", "Who built it?"]
    with monkeypatch.context() as patch:
        patch.setattr(Document, "ask", partialmethod(Document.ask, **forced("Brunel.")))
        patch.setattr("builtins.print", lambda text="", **options: printed.append(text))
        assert main([*command, "--answer-prefix", "By "]) == 0
    assert "may be a guess.]By Brunel." in "".join(printed)
    monkeypatch.setattr(Document, "ask_many", partialmethod(Document.ask_many, **forced("Ada.")))
    assert main([*command, "-q", 'Count "Ada".', "--json"]) == 0
    local, whole = map(json.loads, capsys.readouterr().out.splitlines())
    assert (local["scope"], local["is_supported"], whole["scope"], whole["coverage"]) == ("passages", True, "whole", 1)
    assert [(own["sentence"], own["passage"]["line"]) for own in local["citations"]] == [("Ada.", 1)]
