"""The second hop. A question seldom names its later evidence, but the passage that it finds first often does.

So the word heads read the best passage, and blocks that share its rare words are raised.
"""

import torch
from torch import Tensor

from infllm_plus.index.index import Index
from infllm_plus.index.reader import Reader
from infllm_plus.search.question import LONGEST_UNMARKED_QUESTION, Question, read_queries
from infllm_plus.search.scoring import Scan

# A hop scans the index with several times a question's tokens. Past this many, a CPU would take seconds for it.
_LONGEST_TEXT = 1 << 21
# The passage matches itself best of all, so a hop cannot land on it, or on this many blocks on each side of it.
_BLOCKS_BESIDE = 2
# The best block of a hop gets this share of the best score, so the question's own finds stay ahead of it.
_SHARE = 0.6


def hop(index: Index, reader: Reader, question: Question, scores: Tensor) -> Tensor:
    """The question's `scores`, [blocks], with those raised that the best passage leads to."""
    retriever, sizes, before = index.retriever, index.retriever.sizes, question.within.stop
    if before > _LONGEST_TEXT or len(scores) <= sizes.topk or not retriever.word_layers:
        return scores
    length = min(LONGEST_UNMARKED_QUESTION, sizes.exc_block_size)
    centred = sizes.block_start(int(scores.argmax())) + (sizes.block_size - length) // 2
    if not (tokens := range(max(sizes.n_init, centred), min(centred + length, before))):
        return scores
    passage = index.ids.read(tokens.start, tokens.stop)
    first, stop = sizes.whole_blocks(tokens.start), sizes.begun_blocks(tokens.stop)
    beside = range(max(0, first - _BLOCKS_BESIDE), stop + _BLOCKS_BESIDE)

    scan = Scan(retriever, *read_queries(index, reader, passage, len(passage), retriever.word_layers, before), before)
    is_new = (~torch.isin(passage, question.ids)).to(scan.device, torch.float32)
    centres = {head: states.float().mean(0) for head, states in scan.states.items()}
    # Squaring favours one name that occurs in few places over many common words.
    linked = scan.word_evidence(is_new, centres, left_out=beside, power=2).cpu()
    raised = linked * (_SHARE * scores.max() / linked.max().clamp_min(1e-6))
    return scores.where(linked <= 0, scores.maximum(raised))
