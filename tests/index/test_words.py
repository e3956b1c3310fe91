"""Terms, sentences and the word index."""

import random
from itertools import pairwise

import numpy as np
import pytest
import torch

from infllm_plus import Document
from infllm_plus.index import words as word_index
from infllm_plus.index.sentences import LONGEST_SENTENCE, cut_sentences, spelling_of
from infllm_plus.index.terms import heading_of, terms_of
from infllm_plus.search.query import make_query
from infllm_plus.search.question import Part
from infllm_plus.search.shortlist import score_words
from tests.support.naive_words import word_scores
from tests.support.runs import patched
from tests.support.tiny import random_ids, tiny_tokenizer
from tests.support.worded import index_of, model_for, tokenizer_for


@pytest.fixture
def small_shards(monkeypatch):
    monkeypatch.setattr(word_index, "SHARD_TOKENS", 64)


@pytest.mark.parametrize(
    ("asked", "written"),
    [
        ("studies", "He studied."),
        ("Who won?", "Ada won."),
        ("parseHeader", "def parse_header(x):"),
        ("header", "XMLHeaderParser"),
        ("cafe", "CAFÉ"),
        ("file", "ﬁles"),
        ("1024", "about 1,024 bytes"),
        ("3.14", "is 3.14."),
        ("4711", "bolt,4711,2020,5"),
        ("1.2.3", "since v1.2.3,"),
        ("2024", "on 15.03.2024"),
        ("D", "vitamin D"),
        ("rfc 822", "RFC-822"),
        ("3f2a9c", "commit 3f2a9c,"),
        ("WHO", "the WHO's report"),
        ("曹操", "却说曹操大败"),
        ("東京", "私は東京に住んでいます"),
        ("서울", "서울에서"),
        ("Москва", "МОСКВА"),
        ("किताब", "यह किताब है"),
        ('"header" OR (parser*)', "header parser"),
    ],
)
def test_a_question_shares_its_terms_with_the_ways_in_which_a_text_writes_them(asked, written):
    assert set() < set(terms_of(asked)) - {"or"} <= set(terms_of(written))


@pytest.mark.parametrize(
    ("one", "other"), [("3.14", "314"), ("won", "I won't"), ("who is it", "who is it"), ("किताब", "कितने")]
)
def test_other_numbers_other_words_and_stop_words_do_not_match(one, other):
    assert not set(terms_of(one)) & set(terms_of(other))


def test_a_heading_is_a_short_line_that_is_no_sentence():
    starts = ["Fritz Lang\nHe was", "## Rent\n\n", "He left.\nShe", "It was a dark and\nstormy night", "x" * 70 + "\nA"]
    assert list(map(heading_of, starts)) == ["Fritz Lang", "## Rent", "", "", ""]


def sentences_of(text, tokenizer):
    ids = np.array(tokenizer.encode(text, add_special_tokens=False))
    starts, opens = cut_sentences(ids, spelling_of(tokenizer))
    return [tokenizer.decode(ids[start:stop]) for start, stop in pairwise([*starts, len(ids)])], opens.tolist()


@pytest.mark.parametrize("by_words", [False, True])
def test_sentences_end_at_stops_and_blank_lines(by_words):
    expected = ["It costs 3.5 coins\nor so now.", ' He said "Go away now."', " Then they all left.\n\n"]
    expected += ["天下，大势，分久必合。", "Is this the very end?"]
    sentences, opens = sentences_of(text := "".join(expected), tokenizer_for(text if by_words else "。"))
    assert [own.strip() for own in sentences] == [own.strip() for own in expected]
    assert opens == [True, False, False, True, False]


@pytest.mark.parametrize("by_words", [False, True])
def test_windows_line_endings_give_the_same_sentences_and_paragraphs(by_words):
    text = "The first line ends.\nThe second one does not\nend here\n\nA Heading\n\nIt is all over now.\n"
    tokenizer = tokenizer_for(text if by_words else "。")
    sentences, opens = sentences_of(text, tokenizer)
    expected = [own.replace("\n", "\r\n") for own in sentences]
    assert sentences_of("".join(expected), tokenizer) == (expected, opens) and opens.count(True) == 3


def test_tokens_that_are_added_later_are_spelt_and_unknown_ids_are_passed_over():
    sentences_of(text := "Ada has a dog", tokenizer := tokenizer_for(text))
    tokenizer.add_tokens(["<one>", "<end>.\n\n"])
    assert sentences_of(f"{text}<one>{text}<end>.\n\n{text}", tokenizer)[1] == [True, True]
    assert cut_sentences(np.arange(5) + len(tokenizer), spelling_of(tokenizer))[0].tolist() == [0]


def test_a_text_of_whole_shards_is_searched_to_its_end(small_shards):
    tokenizer = tokenizer_for(text := " wind" * 127 + " dog")
    index = index_of(model_for(tokenizer), torch.tensor(tokenizer.encode(text)), tokenizer)
    scores = score_words(index.words(range(128)), make_query([Part(tokenizer.encode(" dog"), 1.0)], index.spelling))
    assert len(index.ids) == 128 and scores.argmax() == len(scores) - 1


@pytest.mark.parametrize("piece", ["word ", "x", "line\n", "曹操", ". ", "\n"])
def test_a_text_with_no_sentences_is_cut_into_short_runs_of_whole_characters(piece):
    sentences, _ = sentences_of(piece * 300, tiny_tokenizer())
    assert "".join(sentences) == piece * 300
    assert max(len(own.encode()) for own in sentences) <= LONGEST_SENTENCE


@pytest.mark.parametrize("seed", range(4))
def test_token_ids_get_the_scores_of_the_naive_formula(seed):
    ids, start = random_ids(1500 + 37 * seed, seed)[0], 50 * seed
    asked, suggested = ids[700:706].tolist() + [1], {int(ids[700]): {5: 0.9, 7: 0.4}, 1: {9: 0.8}}
    words = index_of(patched("reread"), ids).words(range(start, len(ids)))
    scores = score_words(words, make_query([Part(asked, 1.0)], None)._replace(suggested=suggested))
    expected = word_scores(ids.tolist(), [asked], suggested)
    np.testing.assert_allclose(scores, expected * (np.arange(len(expected)) >= start // 16), atol=1e-4)


def test_rarity_is_that_in_the_whole_text_whatever_the_shards(small_shards):
    ids = random_ids(1024)[0]  # Every run has 16 tokens, so each shard has the same mean length.
    words, asked = index_of(patched("reread"), ids).words(range(1024)), ids[500:508].tolist()
    scores = score_words(words, make_query([Part(asked, 1.0)], None))
    np.testing.assert_allclose(scores, word_scores(ids.tolist(), [asked]), atol=1e-4)


@pytest.mark.parametrize("seed", range(3))
def test_extending_forking_cropping_and_saving_give_the_index_of_a_fresh_read(small_shards, seed):
    draw, model, ids = random.Random(seed), patched("reread"), random_ids(700, seed)[0]
    index = index_of(model, ids[:0])
    for start, stop in pairwise([0, *sorted(draw.sample(range(1, 700), 4)), 700]):
        index.extend(ids[start:stop])
        for own in (index.fork(), index):
            own.extend(random_ids(150, seed + start)[0])
            own.index_words(None)
        index.truncate(stop)
    index.index_words(None)
    (loaded := index_of(model, ids[:0])).load(index.export(), 700)
    expected = index_of(model, ids).export()
    assert "words.terms" in expected
    torch.testing.assert_close(loaded.export(), expected, atol=0, rtol=0)


@pytest.mark.parametrize("kind", ["inf-llm-plus", "reread"])
def test_a_document_indexes_its_words_once_and_again_only_under_other_rules(small_shards, monkeypatch, tmp_path, kind):
    text = " ".join(f"Entry {n} is about topic{n} alone." for n in range(60))
    model = model_for(tokenizer := tokenizer_for(text), type=kind)
    (document := Document.read(model, tokenizer, text, progress=False)).save(tmp_path)
    expected, index, shards = document.search("What of topic17?", 20), word_index._index, []
    monkeypatch.setattr(word_index, "_index", lambda ids, spelling: shards.append(ids) or index(ids, spelling))
    for probe, made in [(word_index._PROBE, 0), ("another stemmer", (document.tokens - 4) // 64)]:
        monkeypatch.setattr(word_index, "_PROBE", probe)
        shards.clear()
        loaded = Document.load(tmp_path, model, tokenizer)
        assert len(shards) == made and loaded.search("What of topic17?", 20) == expected
