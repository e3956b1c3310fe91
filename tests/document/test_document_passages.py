import random
from html.parser import HTMLParser
from itertools import pairwise

import pytest

from infllm_plus.config import Config, derive_sizes
from infllm_plus.document import Answer, Passage
from infllm_plus.document.passages import Extent, attended_tokens, cut_passages
from infllm_plus.files import Source, read_files
from infllm_plus.hf.state import Selection

SIZES = derive_sizes(Config(n_init=4, n_local=16, block_size=8, topk=2, exc_block_size=8), 128)


def record(ranges, scores, position=100, layer=None):
    return Selection(row=0, layer=layer, position=position, ranges=ranges, scores=scores)


@pytest.mark.parametrize(
    ("before", "unit", "after"),
    [
        ("It was late. " * 30, "The key lies\nunder the mat. ", "It was late. " * 30),
        ("天色已晚。" * 60, "他说：“钥匙在门口的垫子下面。”", "天色已晚。" * 60),
        ("x = f(x)\n" * 60, "    key = mat.lift()\n", "x = f(x)\n" * 60),
    ],
)
def test_a_block_grows_to_its_sentence_or_line(before, unit, after):
    for start, end in [(6, 9), (0, len(unit))]:
        (passage,) = cut_passages(before + unit + after, [Extent(len(before) + start, len(before) + end, 0.5, True)])
        assert passage.text.strip() == unit.strip()


def test_passages_are_disjoint_ordered_and_cover_what_was_attended():
    for seed in range(100):
        rng = random.Random(seed)
        pieces = rng.sample(["word", "字", " ", "\n", ". ", "。", "\n\n", "x" * 300], 4) + ["w"]
        text = "".join(rng.choices(pieces, k=600))
        starts = rng.sample(range(len(text)), 6)
        extents = [Extent(start, min(len(text), start + rng.randint(1, 80)), rng.random(), True) for start in starts]
        extents += [Extent(0, 20), Extent(len(text) - 200, len(text))]
        sources = [Source(start, "a.pdf", page) for page, start in enumerate(range(0, len(text), 500))]
        passages = cut_passages(text, extents, sources)

        assert all(text[p.start : p.end] == p.text and p.page == p.start // 500 == (p.end - 1) // 500 for p in passages)
        assert all(a.score >= b.score for a, b in pairwise(passages))
        assert all(a.end <= b.start for a, b in pairwise(sorted(passages, key=lambda p: p.start)))
        assert all(p.peak is None or (p.selected and p.start <= p.peak < p.end) for p in passages)
        score_at = {position: p.score for p in passages for position in range(p.start, p.end)}
        for extent in extents:
            assert all(score_at[at] >= extent.score for at in range(extent.start, extent.end) if not text[at].isspace())


@pytest.fixture
def two_files(tmp_path):
    for name in "ab":
        (tmp_path / f"{name}.py").write_text("".join(f"{name}{line} = 0\n" for line in range(1, 100)))
    return read_files(tmp_path)


def block(text, first, after, score):
    return Extent(text.index(f"\n{first}") + 1, text.index(f"\n{after}") + 1, score, True)


def cited(passages):
    return [(passage.source[-4:], passage.score) for passage in passages]


@pytest.mark.parametrize(("low", "high"), [(0.1, 0.9), (-3.0, -1.0), (-1.0, 0.0)])
def test_each_side_of_a_files_edge_gets_the_score_of_its_own_blocks(two_files, low, high):
    text, sources = two_files
    run = [block(text, "a90 ", "a95 ", low), block(text, "a95 ", "b2 ", low - 1), block(text, "b2 ", "b7 ", high)]
    assert cited(cut_passages(text, run, sources)) == [("b.py", high), ("a.py", low)]
    assert cited(cut_passages(text, run[:1], sources)) == [("a.py", low)]


@pytest.mark.parametrize(
    ("first", "after", "files"), [("a97 ", "b2 ", "ab"), ("a99 ", "b4 ", "ba"), ("a99 ", "b1 ", "a")]
)
def test_a_block_across_an_edge_cites_first_the_file_with_more_of_its_text(two_files, first, after, files):
    text, sources = two_files
    passages = cut_passages(text, [block(text, first, after, -2.0)], sources)
    assert cited(passages) == [(f"{name}.py", -2.0) for name in files]


def test_lines_are_counted_within_each_file(two_files):
    text, sources = two_files
    passages = cut_passages(text, [block(text, "a60 ", "a61 ", 2.0), block(text, "b50 ", "b51 ", 1.0)], sources)
    assert [(passage.text, passage.line) for passage in passages] == [("a60 = 0\n", 60), ("b50 = 0\n", 50)]
    assert passages[1].place.endswith("from line 50")
    assert [passage.line for passage in cut_passages(text, [Extent(0, len(text))], sources)] == [1, 1]
    for source in (Source(0, "a.pdf", 1), Source(0, "a.html", has_lines=False)):
        assert cut_passages(text, [Extent(0, 9)], [source])[0].line is None


def test_selections_renewals_and_what_is_always_in_view_all_count():
    trace = [record([(12, 20), (20, 28)], [0.5, 0.1]), record([(20, 28), (44, 52)], [0.3, 0.2], position=140)]
    selected = {Extent(12, 20, 0.5, True), Extent(20, 28, 0.3, True), Extent(44, 52, 0.2, True)}
    assert set(attended_tokens(trace, SIZES, 100, 84)) == selected | {Extent(0, 4), Extent(84, 100)}


def test_blocks_that_layers_chose_for_themselves_are_ranked_by_agreement():
    choices = [[(4, 12), (12, 20)], [(4, 12), (12, 20)], [(4, 12), (28, 36)], [(4, 12), (36, 44)]]
    trace = [record(ranges, [-1.0, 9.0], layer=layer) for layer, ranges in enumerate(choices)]
    assert attended_tokens(trace, SIZES, 100, 84)[:-2] == [Extent(4, 12, 1.0, True), Extent(12, 20, 0.5, True)]


def test_a_notebook_shows_all_text_as_text():
    markup = '"><script>alert(1)</script>&amp;'
    passage = Passage(50, 50 + len(markup), markup, 0.5, source=markup)
    html = Answer(markup, markup, [passage], 200, answer_prefix=markup)._repr_html_()
    tags, texts, parser = [], [], HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append(tag)
    parser.handle_data = texts.append
    parser.feed(html)
    assert "script" not in tags
    assert "".join(texts).count(markup) == 5
    assert "left:25.000%" in html
