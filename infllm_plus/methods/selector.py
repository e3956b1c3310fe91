"""One sequence's selection: made for a prompt, and renewed as the answer grows."""

from collections.abc import Iterator, Mapping
from copy import copy

import torch
from torch import Tensor

from infllm_plus.errors import CacheError
from infllm_plus.index.heads import Queries
from infllm_plus.index.index import Index
from infllm_plus.index.retriever import Retriever, Searchable
from infllm_plus.memory.allocation import Held
from infllm_plus.memory.allocator import Allocator
from infllm_plus.methods.history import History, SelectionState
from infllm_plus.methods.initial_queries import InitialQueries
from infllm_plus.methods.step import Report
from infllm_plus.search.blocks import Choice, TopBlock, choose_blocks, find_top_block, put_best_last
from infllm_plus.search.heads import starting_at
from infllm_plus.search.question import Question
from infllm_plus.search.question_start import question_weights
from infllm_plus.search.scorer import ask_scorer
from infllm_plus.search.scoring import Centres, Scores, add_answer_scores, score_blocks
from infllm_plus.search.search import with_words

Layers = Mapping[int, Searchable]
_FIRST_EARLY_RENEWAL = 2  # Tokens of the answer. One alone says too little.


class Selector:
    def __init__(self, retriever: Retriever, allocator: Allocator) -> None:
        self._retriever, self._allocator = retriever, allocator
        self._config, self._sizes = retriever.config, retriever.sizes
        self.history = History(allocator)
        self.initial_queries = InitialQueries(allocator)

    @property
    def state(self) -> SelectionState:
        return self.history.current

    def must_choose(self, position: int) -> bool:
        """Whether more blocks are evicted by then than the span holds."""
        return 0 < self._sizes.topk < self._sizes.evicted_blocks(position)

    @property
    def first_renewing_token(self) -> int | None:
        """The first position whose query takes part in the next renewal; None if there is no renewal."""
        state = self.state
        return state.renew_at and max(state.renew_at - self._config.renew_queries, state.start, state.prompt_end)

    def slide(self, start: int, prompt_end: int | None = None) -> None:
        """Select nothing from `start` on. If a prompt ends, a later renewal may."""
        renew_at = None if prompt_end is None else self._renewal_after(prompt_end, prompt_end)
        self.history.begin(SelectionState(start, None, renew_at, prompt_end or 0))

    def select(
        self, index: Index, queries: Mapping[int, Queries], layers: Layers, question: Question, report: Report | None
    ) -> None:
        """Select by the `queries` of the question's tokens, and by its words."""
        (start, stop), retriever = (question.tokens.start, question.tokens.stop), self._retriever
        evicted, is_known, may_come_first = (
            self._sizes.evicted_blocks(start),
            question.is_marked,
            bool(question.opening),
        )
        is_ours = self._config.block_scorer is None
        weights = question_weights(retriever, queries, retriever.ropes) if is_ours and not is_known else None
        scores, centres = self._score(queries, layers, start, evicted, weights)
        if may_come_first:
            first = {layer: own._replace(states=self.initial_queries.of_layer(layer)) for layer, own in queries.items()}
            scores = torch.maximum(scores, self._score(first, layers, start, evicted).blocks)
        if is_ours:
            scores = with_words(index, question if weights is None else starting_at(question, weights), scores)
        choice, top = self._choose(scores[:evicted]), None
        # Initial queries are mostly not the question's, so with them the top score is too unsure to reposition by.
        if self._config.best_last and is_ours and not may_come_first:
            # An instruction that is given both before and after the text would find its own first copy.
            rivals = [block for block in choice.blocks if is_known or block >= self._sizes.initial_blocks]
            top = find_top_block(scores, rivals, evicted, start)
        choice, renew_at = self._adopt(start, choice, top, report), self._renewal_after(stop, stop)
        kept = self._allocator.keep(scores[: None if is_ours else evicted])
        self.history.begin(SelectionState(start, choice, renew_at, stop, kept, centres, top))

    def renew(self, layers: Layers, position: int, report: Report | None) -> None:
        """Select again, by the question and the answer's latest tokens."""
        state, choice, evicted = self.state, None, self._sizes.evicted_blocks(position)
        if self.must_choose(position):
            before = max(self.first_renewing_token or 0, self._sizes.block_start(evicted))
            answer = self.history.waiting()
            scores = self._score(answer, layers, before, evicted, centres=state.centres).blocks[:evicted]
            if state.prompt_scores is not None:
                asked = state.prompt_scores.tensor[:evicted]
                if self._config.block_scorer is None:
                    add_answer_scores(scores, asked)
                else:  # A user's scores have no known scale to add on, so each block takes the higher one.
                    scores[: len(asked)].clamp_(min=asked)
            choice = self._adopt(position, self._choose(scores), state.top_block, report)
        renew_at = self._renewal_after(position, state.prompt_end)
        self.history.begin(state._replace(start=position, choice=choice, renew_at=renew_at))

    def check_initial_queries(self, length: int) -> None:
        """Refuse to select with initial queries that this sequence, of `length` tokens, did not keep."""
        wanted, pieces = set(self._retriever.layers), self.initial_queries.pieces
        if any(wanted - own.keys() for _, own in pieces) or not (pieces or length < self._sizes.n_init):
            raise CacheError(
                "question_first needs the initial tokens' queries, and this cache did not keep them. Read the text "
                "again with question_first and these retrieval_layers or retrieval_heads, its first tokens as a "
                "prompt and not as decoded ones."
            )

    def crop(self, length: int) -> None:
        self.history.crop(length)
        self.initial_queries = self.initial_queries.cropped(length)

    def fork(self) -> "Selector":
        twin = copy(self)
        twin.history = self.history.fork()
        return twin

    def held(self) -> Iterator[Held]:
        yield from self.history.held()
        yield from self.initial_queries.held()

    def _score(
        self,
        queries: Mapping[int, Queries],
        layers: Layers,
        before: int,
        evicted: int,
        weights: Tensor | None = None,
        centres: Centres | None = None,
    ) -> Scores:
        if self._config.block_scorer is not None:
            return Scores(ask_scorer(self._retriever, queries, layers, evicted), {})
        return score_blocks(self._retriever, queries, layers, before, weights, centres)

    def _choose(self, scores: Tensor) -> Choice:
        # The built-in scores already spread to a block's neighbours.
        return choose_blocks(scores, self._sizes.topk, with_neighbours=self._config.block_scorer is not None)

    def _adopt(self, position: int, choice: Choice, top: TopBlock | None, report: Report | None) -> Choice:
        """Report a selection, and put it in the order of the span."""
        if report:
            report(position, None, self._sizes.ranges(choice.blocks), choice.scores, None)
        return put_best_last(choice, top) if self._config.best_last else choice

    def _renewal_after(self, position: int, prompt_end: int) -> int | None:
        interval = self._config.renew_every
        if self._config.renew_early:  # Each time the answer has doubled.
            interval = min(interval, max(_FIRST_EARLY_RENEWAL, position - prompt_end))
        return position + interval if interval else None
