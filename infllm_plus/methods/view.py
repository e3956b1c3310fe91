"""What the whole model reads under `reread`: the opening, the passages that a search found, and the window.

the sequence:  | first tokens | hidden, which is searched ...................... | window, with the question |
its view:      | first tokens | passages | window, with the question |
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from infllm_plus.config import Sizes
from infllm_plus.errors import InputError
from infllm_plus.memory.token_ids import TokenIds
from infllm_plus.methods.context import Context
from infllm_plus.methods.step import Marks
from infllm_plus.search.pack import Segment, join_segments

_END_OF_A_DOCUMENT = 64  # Its last tokens that stay in view.
_MOST_WIDENING = 4096  # For a long opening. Every question reads these tokens again.


class View(NamedTuple):
    """The ids of `opening`, the tokens of `lead`, and all from `window` on, numbered from 0 as one short prompt.

    `View((range(4), range(100, 130)), 900)` has 4 + 30 tokens before the sequence's token 900, which so stands at 34.
    `View()` is the whole sequence.
    """

    lead: tuple[range, ...] = ()
    window: int = 0
    opening: tuple[int, ...] = ()  # Ids that are not the sequence's own, as of a new system prompt.
    extra: int = 0  # The tokens by which it may exceed the span, to hold a long opening.

    def length(self, position: int) -> int:
        """The tokens in view before the sequence's token `position`, which lies in the window."""
        return len(self.opening) + sum(map(len, self.lead)) + position - self.window

    def full_at(self, sizes: Sizes) -> int:
        """The first token of the sequence for which it has no room."""
        return sizes.span + self.extra - self.length(0)

    def ids(self, ids: TokenIds, position: int) -> Tensor:
        parts = (ids.read(part.start, part.stop) for part in (*self.lead, range(self.window, position)))
        return torch.cat([torch.tensor(self.opening, dtype=torch.long, device="cpu"), *parts])


class Frame(NamedTuple):
    """A view that still lacks its passages. A search may fill it with `room` of the tokens `hidden`."""

    empty: View
    question: range  # What a long answer has pushed out of the window of its question, which stays in view.
    hidden: range
    room: int

    def filled(self, segments: Sequence[Segment], best_last: bool) -> View:
        passages = join_segments(_without(segments, self.question), best_last)
        return self.empty._replace(lead=(*self.empty.lead, *passages, *filter(None, [self.question])))


def window_of(sizes: Sizes, position: int, marks: Marks) -> int:
    """Where the window of a sequence of `position` tokens starts.

    `n_local` is room for a conversation. Every question would pay for reading a document's end that filled it.
    """
    return max(sizes.window_at(position), sizes.block_start(sizes.whole_blocks(marks.text_end - _END_OF_A_DOCUMENT)))


def widening(setup: Context, opening: int) -> int:
    """The tokens by which a view may exceed the span, to hold an opening of that length."""
    spare = min(setup.retriever.trained_window - setup.sizes.span, _MOST_WIDENING)
    return max(0, min(opening - setup.sizes.n_init, spare))


def frame_at(setup: Context, position: int, question: range, marks: Marks) -> Frame:
    """For a sequence of `position` tokens, which is past the span.

    An opening longer than `n_init` widens the view, and then takes up to half of the passages' room. One that is longer
    still is likely a document in a system prompt, so it is searched like any text.
    """
    sizes = setup.sizes
    window, room = window_of(sizes, position, marks), sizes.topk * sizes.block_size
    longest = sizes.n_init + widening(setup, sizes.n_init + _MOST_WIDENING) + room // 2
    end = max(sizes.n_init, marks.opening_end)
    opening, first = marks.opening or (), range(min(end, window) if end <= longest else sizes.n_init)
    if marks.opening is not None:
        first, window = range(marks.opening_end, end), max(window, end)
    if (length := len(opening) + len(first)) > longest:
        raise InputError(
            f"The system prompt and tools take {length:,} tokens, and only {longest:,} fit beside the passages. "
            "Shorten them, or give them when the document is first read."
        )
    extra = widening(setup, length)
    room -= max(0, length - sizes.n_init - extra)
    stop = min(question.stop + marks.reply_opening * bool(question), window)
    pushed_out = range(max(question.start, first.stop, stop - room // 2), stop)
    empty = View((first,), window, opening, extra)
    return Frame(empty, pushed_out, range(first.stop, window_of(sizes, position, marks)), room - len(pushed_out))


def _without(segments: Sequence[Segment], taken: range) -> list[Segment]:
    """The parts of `segments` outside the tokens `taken`, so that no token is in view twice."""
    if not taken:
        return list(segments)
    parts = [(s._replace(stop=min(s.stop, taken.start)), s._replace(start=max(s.start, taken.stop))) for s in segments]
    return [part for pair in parts for part in pair if part.start < part.stop]
