"""From blocks' scores to sentences, against the same choice made on the text's characters."""

import random
import re
from itertools import accumulate, pairwise
from statistics import fmean
from types import SimpleNamespace

import pytest
import torch

from infllm_plus import Config
from infllm_plus.config import derive_sizes
from infllm_plus.index.boundaries import Boundary, SentenceBoundaries
from infllm_plus.search.pack import pack
from tests.support.documents import TOKENIZER

INITIAL, BLOCK, TOPK = 4, 16, 3
SIZES = derive_sizes(Config(type="reread", n_init=INITIAL, n_local=32, block_size=BLOCK, topk=TOPK), 512)


class Ids:
    """One token for each character."""

    def __init__(self, text):
        self._ids = torch.tensor(TOKENIZER.encode(text))
        assert len(self._ids) == len(text)

    def read(self, start, stop):
        return self._ids[start:stop]


def chosen(text, scores, budget):
    index = SimpleNamespace(ids=Ids(text), retriever=SimpleNamespace(sizes=SIZES))
    return pack(index, scores, range(INITIAL, SIZES.block_start(len(scores))), budget, SentenceBoundaries(TOKENIZER))


@pytest.mark.parametrize("seed", range(20))
def test_a_sentence_takes_half_of_its_score_from_its_paragraph_unless_that_is_long(seed):
    draw, blocks = random.Random(seed), 150
    paragraphs = (
        " ".join("a" * draw.randint(3, 25) + "." for _ in range(draw.choice([1, 4, 12, 40]))) for _ in range(99)
    )
    text = "\n\n".join(paragraphs)[: INITIAL + blocks * BLOCK]
    scores = torch.randn(blocks, generator=torch.Generator().manual_seed(seed))
    best = scores.topk(20).indices.tolist()  # Twice the blocks that the budget holds.

    def parts(pattern):
        cuts = {INITIAL, len(text), *(match.end() for match in re.finditer(pattern, text) if match.end() > INITIAL)}
        return list(pairwise(sorted(cuts)))

    def blocks_of(start, stop):
        return [(token - INITIAL) // BLOCK for token in range(start, stop)]

    expected = {}
    for sentence in parts(r"\.(?=\s)|\n(?=\n)"):
        [paragraph] = [(start, stop) for start, stop in parts(r"\n(?=\n)") if start <= sentence[0] < stop]
        whole = paragraph if paragraph[1] - paragraph[0] <= 320 else sentence
        if set(blocks_of(*whole)) & set(best):
            expected[sentence] = fmean(float(scores[blocks_of(*part)].mean()) for part in (sentence, whole))
    segments = chosen(text, scores, 10 * BLOCK)
    ranked = sorted(expected, key=lambda sentence: (-round(expected[sentence], 5), sentence))
    fitting = ranked[: sum(total <= 10 * BLOCK for total in accumulate(stop - start for start, stop in ranked))]
    assert {own[:2]: own.score for own in segments} == pytest.approx({own: expected[own] for own in fitting}, abs=1e-5)
    assert all(first.score >= second.score for first, second in pairwise(segments))


@pytest.mark.parametrize("seed", range(20))
def test_any_text_gives_disjoint_segments_within_the_budget(seed):
    draw, blocks = random.Random(seed), 60
    text = "".join(draw.choices("a .\n", [100, 10, draw.choice([0, 1, 9]), draw.choice([0, 1, 30])], k=1000))
    scores = torch.randn(blocks, generator=torch.Generator().manual_seed(seed))
    tokens = [token for start, stop, _ in chosen(text, scores, TOPK * BLOCK) for token in range(start, stop)]
    assert 0 < len(tokens) == len(set(tokens)) <= TOPK * BLOCK
    assert set(tokens) <= set(range(INITIAL, INITIAL + blocks * BLOCK))


@pytest.mark.parametrize(
    ("pair", "kind"),
    [(". ", "SENTENCE"), (".5", "NONE"), ("a ", "NONE"), ("\na", "LINE"), ("\n\n", "PARAGRAPH"), ("\n\r", "PARAGRAPH")],
)
def test_boundaries(pair, kind):
    assert SentenceBoundaries(TOKENIZER)(*TOKENIZER.encode(pair)) == Boundary[kind]
