"""The word index: for each term, the sentences that hold it, with their BM25 weights from bm25s.

bm25s builds an index once and cannot add to it. So the text is indexed in shards of `SHARD_TOKENS` tokens, each of
which depends only on its own ids. Forks share the shards, a longer text adds some, and a crop drops some.

A term is a 63-bit number: the hash of a stem from index/terms.py. With no tokenizer there are no words to stem, and
the terms are the token ids and their pairs.
"""

from collections.abc import Iterable, Mapping, Sequence
from copy import copy
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import bm25s
import numpy as np
import torch
from torch import Tensor
from xxhash import xxh3_64_intdigest

from infllm_plus.index.sentences import Spelling, cut_sentences
from infllm_plus.index.terms import heading_of, terms_of
from infllm_plus.memory.token_ids import TokenIds

SHARD_TOKENS = 1 << 14
LONGEST_PARAGRAPH = 320  # In tokens. A longer one is not about one thing, so each of its sentences stands alone.
_K1, _B = 1.2, 0.5
_HEADING = 1 << 62  # A term in a heading is indexed a second time, with this bit flipped.
# A saved index is used only if this text still gives the same terms, which a new stemmer may change.
_PROBE = "The Naïve parseHeaders_2 generously studied 1,024.5 4711,2020 v1.2.2024 T 三国 organizations' ﬁles"
_PREFIX = "words."


class Shard(NamedTuple):
    """A sparse matrix by columns: `terms[t]` is in `sentences[offsets[t]:offsets[t + 1]]`, with those `weights`."""

    terms: np.ndarray  # [terms], sorted.
    offsets: np.ndarray  # [terms + 1]
    sentences: np.ndarray  # [entries], counted from the shard's first.
    weights: np.ndarray  # [entries]: BM25's factor for the term's count and the sentence's length, from 0 to 1.
    starts: np.ndarray  # [sentences]: each one's first token, counted from the shard's first.
    opens_paragraph: np.ndarray  # [sentences]
    heading_terms: np.ndarray  # [sentences]: how many terms the heading has that the sentence starts with, or 0.


class Postings(NamedTuple):
    """The sentences that hold one term, each with its weight."""

    sentences: np.ndarray
    weights: np.ndarray


class Words:
    """The word index of the tokens `within`, as one search reads it.

    Sentence `i` has the tokens from `edges[i]` to `edges[i + 1]`, and lies in the paragraph `paragraphs[i]`. The
    sentences before `within` are there too, with a length of 0.
    """

    def __init__(self, shards: Sequence[Shard], within: range) -> None:
        self._shards = shards
        self._firsts = np.cumsum([0, *(len(shard.starts) for shard in shards)])
        starts = [shard.starts.astype(int) + number * SHARD_TOKENS for number, shard in enumerate(shards)]
        edges = np.concatenate([*starts, [within.stop]])
        self.edges, self.middles = edges.clip(within.start), (edges[:-1] + edges[1:]) / 2
        self.lengths = np.diff(self.edges)
        self.heading_terms = np.concatenate([shard.heading_terms for shard in shards])

    def __len__(self) -> int:
        return len(self.lengths)

    @cached_property
    def paragraphs(self) -> np.ndarray:
        opens = np.concatenate([shard.opens_paragraph for shard in self._shards])
        numbers = opens.cumsum()
        return (opens | (np.bincount(numbers, self.lengths)[numbers] > LONGEST_PARAGRAPH)).cumsum()

    def rarities(self, terms: Iterable[int]) -> dict[int, float]:
        """BM25's inverse document frequency, for those of `terms` that the text has."""
        wanted = np.fromiter(dict.fromkeys(terms), np.int64)
        counts = np.zeros(len(wanted), int)
        for shard in self._shards:
            first, last = (shard.offsets[shard.terms.searchsorted(wanted, side)] for side in ("left", "right"))
            counts += last - first
        return dict(zip(wanted[counts > 0].tolist(), _rarity(counts[counts > 0], len(self)).tolist(), strict=True))

    def in_headings(self, terms: Iterable[int]) -> list[int]:
        """Those of `terms` that some heading has."""
        return [term ^ _HEADING for term in self.rarities(term ^ _HEADING for term in terms)]

    def postings(self, term: int, in_headings: bool = False) -> Postings:
        term, sentences, weights = term ^ _HEADING if in_headings else term, [np.empty(0, int)], [np.empty(0)]
        for first, shard in zip(self._firsts, self._shards, strict=False):
            if (place := shard.terms.searchsorted(term)) < len(shard.terms) and shard.terms[place] == term:
                entries = slice(*shard.offsets[place : place + 2])
                sentences.append(shard.sentences[entries].astype(int) + first)
                weights.append(shard.weights[entries])
        return Postings(np.concatenate(sentences), np.concatenate(weights))


class WordIndex:
    """One sequence's shards. They follow its `ids` only when asked to, so decoding a token costs them nothing."""

    def __init__(self) -> None:
        self._shards: tuple[Shard, ...] = ()  # The whole ones.
        self._rules: int | None = None  # By which they were made: see `_rules_of`.

    def catch_up(self, ids: TokenIds, stop: int, spelling: Spelling | None) -> None:
        """Index the whole shards before the token `stop`."""
        if self._rules != (rules := _rules_of(spelling)):
            self._shards, self._rules = (), rules
        for start in range(len(self._shards) * SHARD_TOKENS, stop - SHARD_TOKENS + 1, SHARD_TOKENS):
            self._shards += (_index(ids.read(start, start + SHARD_TOKENS).numpy(), spelling),)

    def of(self, ids: TokenIds, within: range, spelling: Spelling | None) -> Words:
        """What follows the last whole shard is indexed afresh, which takes some hundredths of a second."""
        self.catch_up(ids, stop := within.stop, spelling)
        whole = self._shards[: stop // SHARD_TOKENS]
        first, *others = (*whole, _index(ids.read(len(whole) * SHARD_TOKENS, stop).numpy(), spelling))
        if spelling is not None and 0 < within.start < min(stop, SHARD_TOKENS):
            first = _without_opening(first, ids, within, spelling)
        return Words((first, *others), within)

    def truncate(self, tokens: int) -> None:
        self._shards = self._shards[: tokens // SHARD_TOKENS]

    def fork(self) -> "WordIndex":
        return copy(self)

    def export(self) -> dict[str, Tensor]:
        """Each field of all shards end to end, and their lengths as `sizes`, [shards, fields]."""
        if not self._shards:
            return {}
        fields = dict(zip(Shard._fields, map(np.concatenate, zip(*self._shards, strict=True)), strict=True))
        fields |= {
            "sizes": np.array([list(map(len, shard)) for shard in self._shards]),
            "rules": np.array([self._rules]),
        }
        return {_PREFIX + name: torch.from_numpy(values) for name, values in fields.items()}

    def load(self, tensors: Mapping[str, Tensor]) -> None:
        """A save with no shards gains them from its ids, at the next `catch_up`."""
        if (sizes := tensors.get(_PREFIX + "sizes")) is not None:
            fields = [
                tensors[_PREFIX + name].split(own) for name, own in zip(Shard._fields, sizes.T.tolist(), strict=True)
            ]
            self._shards = tuple(Shard(*(part.numpy() for part in shard)) for shard in zip(*fields, strict=True))
            self._rules = int(tensors[_PREFIX + "rules"])


def terms_in(ids: list[int], spelling: Spelling | None) -> list[int]:
    """The terms of a run of tokens, as the index holds them."""
    if spelling is None:
        return [*ids, *((first + 1) << 31 | second for first, second in pairwise(ids))]
    return hashed_terms(spelling.texts([ids])[0])


def hashed_terms(text: str) -> list[int]:
    return [xxh3_64_intdigest(term.encode()) >> 1 for term in terms_of(text)]


def _index(ids: np.ndarray, spelling: Spelling | None) -> Shard:
    starts, opens = cut_sentences(ids, spelling)
    runs = [ids[start:stop].tolist() for start, stop in pairwise([*starts, len(ids)])]
    heading_terms = np.zeros(len(runs), np.uint8)
    if spelling is None:
        documents = [terms_in(run, None) for run in runs]
    else:
        documents = list(map(hashed_terms, texts := spelling.texts(runs)))
        for number in np.flatnonzero(opens):
            if heading := set(hashed_terms(line := heading_of(texts[number]))):
                documents[number] += [term ^ _HEADING for term in heading]
                heading_terms[number] = len(heading)
                opens[number + 1 : number + 2] &= texts[number].strip() != line  # It belongs to what follows.
    return Shard(*_bm25(documents), starts.astype(np.int16), opens, heading_terms)


def _without_opening(shard: Shard, ids: TokenIds, within: range, spelling: Spelling) -> Shard:
    """The first shard, without the terms before `within`. A system prompt's would draw the text's first sentences."""
    cut = int(shard.starts.searchsorted(within.start, "right")) - 1  # The sentence in which `within` starts.
    end = int(shard.starts[cut + 1]) if cut + 1 < len(shard.starts) else min(within.stop, SHARD_TOKENS)
    before, after = (
        terms_in(ids.read(*own).tolist(), spelling)
        for own in ((int(shard.starts[cut]), within.start), (within.start, end))
    )
    gone = [form for term in {*before} - {*after} for form in (term, term ^ _HEADING)]
    is_gone = np.isin(shard.terms, gone).repeat(np.diff(shard.offsets))
    is_kept = (shard.sentences > cut) | ((shard.sentences == cut) & ~is_gone)
    offsets = np.concatenate([[0], is_kept.cumsum()])[shard.offsets]
    return shard._replace(offsets=offsets, sentences=shard.sentences[is_kept], weights=shard.weights[is_kept])


def _bm25(documents: list[list[int]]) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """The first four fields of a `Shard`."""
    terms = sorted({term for document in documents for term in document})
    if not terms:
        return np.empty(0, np.int64), np.zeros(1, np.int32), np.empty(0, np.int16), np.empty(0, np.float32)
    column_of = {term: column for column, term in enumerate(terms)}
    matrix = bm25s.BM25(k1=_K1, b=_B, method="lucene").build_index_from_ids(
        list(column_of.values()), [[column_of[term] for term in own] for own in documents], show_progress=False
    )
    # bm25s multiplies in how rare a term is within this shard. A search needs how rare it is in the whole text.
    counts = np.diff(matrix["indptr"])
    weights = matrix["data"] / _rarity(counts, len(documents)).repeat(counts)
    offsets, sentences = matrix["indptr"].astype(np.int32), matrix["indices"].astype(np.int16)
    return np.array(terms, np.int64), offsets, sentences, weights.astype(np.float32)


def _rarity(holders: np.ndarray | int, sentences: int) -> np.ndarray:
    return np.log1p((sentences - holders + 0.5) / (holders + 0.5))


def _rules_of(spelling: Spelling | None) -> int:
    return 0 if spelling is None else xxh3_64_intdigest(" ".join(terms_of(_PROBE)).encode()) >> 1
