"""What a search takes from the model before it reranks: where the question starts, and the retrieval heads' scores.

The heads score blocks (scoring.py) and words score sentences, so scores are carried over between the two here.
"""

import numpy as np
import torch
from torch import Tensor

from infllm_plus.config import Sizes
from infllm_plus.index.heads import Queries
from infllm_plus.index.index import Index
from infllm_plus.index.reader import Reader
from infllm_plus.index.words import Words
from infllm_plus.search.question import Question
from infllm_plus.search.question_start import question_weights
from infllm_plus.search.scoring import score_blocks

_WORDS_WEIGHT = 1.0  # Beside the heads' scores under `inf-llm-plus`. Both are in standard deviations above the mean.
_SHORTEST_QUESTION = 8  # Of a message's own tokens, in case the attention takes only the template for the question.


def find_question(index: Index, reader: Reader, question: Question) -> Question:
    """If nothing has marked the question, the model's attention says where among the prompt's last tokens it starts."""
    if question.is_marked:
        return question
    retriever = index.retriever
    layers = {head.layer: retriever.rerank_ropes[head.layer] for head in retriever.rerank_heads or ()}
    weights = question_weights(retriever, _queries(index, reader, question.tokens, list(layers)), layers)
    return starting_at(question, weights)


def starting_at(question: Question, weights: Tensor) -> Question:
    """`weights` say how likely each of the question's last tokens is to belong to it.

    A message that is longer than the window is mostly a pasted text, so its `own` words are cut there too.
    """
    tokens = question.tokens[-max(1, int((weights > 0.5).sum())) :]
    own = question.own[-max(_SHORTEST_QUESTION, question.own.stop - tokens.start) :]
    return question._replace(tokens=tokens, own=own, is_marked=True)


def score_by_heads(index: Index, reader: Reader, words: Words, question: Question) -> np.ndarray | None:
    """For each sentence, above 0. None if the text was not read ahead."""
    if not index.keys.blocks:
        return None
    queries, before = _queries(index, reader, question.tokens, index.retriever.layers), question.within.stop
    keys = index.keys.searchable(before, {layer: own.states for layer, own in queries.items()})
    return at_sentences(words, score_blocks(index.retriever, queries, keys, before).blocks, index.retriever.sizes)


def add_words(blocks: Tensor, words: Words, by_words: np.ndarray, sizes: Sizes) -> Tensor:
    """The heads' scores, [blocks], with those of the words, [sentences], added at each block's middle."""
    own = np.interp(_middles(len(blocks), sizes), words.middles, by_words)
    return blocks + torch.from_numpy(_WORDS_WEIGHT * (own - own.mean()) / max(own.std(), 1e-6)).to(blocks.dtype)


def at_sentences(words: Words, blocks: Tensor, sizes: Sizes) -> np.ndarray:
    """Each sentence's score from those of the blocks around its middle, raised so that all are above 0."""
    return np.interp(words.middles, _middles(len(blocks), sizes), (blocks - blocks.min()).numpy()) + 1e-6


def _middles(blocks: int, sizes: Sizes) -> np.ndarray:
    return sizes.n_init + (np.arange(blocks) + 0.5) * sizes.block_size


def _queries(index: Index, reader: Reader, tokens: range, layers: list[int]) -> dict[int, Queries]:
    """The `tokens` are read after the text's first few, as the text's own pieces were."""
    row = torch.cat([index.ids.read(0, index.keys.piece.lead), index.ids.read(tokens.start, tokens.stop)])
    return {layer: own.last(len(tokens)) for layer, own in reader.read([row], layers)[0].items()}
