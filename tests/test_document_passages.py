import random
from html.parser import HTMLParser
from itertools import pairwise

import pytest

from infllm_plus.config import Config, derive_sizes
from infllm_plus.document import Answer, Passage
from infllm_plus.document.passages import Extent, attended_tokens, cut_passages
from infllm_plus.files import Source
from infllm_plus.hf.cache import Selection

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


def test_votes_renewals_and_what_is_always_in_view_all_count():
    trace = [record([(12, 20), (20, 28)], [0.5, 0.1]), record([(20, 28), (44, 52)], [0.3, 0.2], position=140)]
    selected = {Extent(12, 20, 0.5, True), Extent(20, 28, 0.3, True), Extent(44, 52, 0.2, True)}
    assert set(attended_tokens(trace, SIZES, 100)) == selected | {Extent(0, 4), Extent(84, 100)}


def test_blocks_that_layers_chose_for_themselves_are_ranked_by_agreement():
    choices = [[(4, 12), (12, 20)], [(4, 12), (12, 20)], [(4, 12), (28, 36)], [(4, 12), (36, 44)]]
    trace = [record(ranges, [-1.0, 9.0], layer=layer) for layer, ranges in enumerate(choices)]
    assert attended_tokens(trace, SIZES, 100)[:-2] == [Extent(4, 12, 1.0, True), Extent(12, 20, 0.5, True)]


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
