"""From messages, and any document before them, to the tokens that the model is given."""

from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from infllm_plus.config import Sizes
from infllm_plus.errors import InputError
from infllm_plus.generation.ids import Ids
from infllm_plus.methods.step import Marks
from infllm_plus.search.question import stands_alone
from infllm_plus.text.messages import Message, turns
from infllm_plus.text.prompt import REJOINED_CHARACTERS, ChatPrompt, PromptFormat, shared_length
from infllm_plus.text.tokens import encoder_of, int_array

# A model that loses sight of the tag with which it began to think ends its turn there, and gives no answer.
_THINKING_TAG_TOKENS = 4


class Tokenized(Protocol):
    """A document. `starts[i]` is the character of `text` at which the token `ids[i]` starts."""

    @property
    def text(self) -> str: ...
    @property
    def ids(self) -> array: ...
    @property
    def starts(self) -> array: ...


@dataclass(frozen=True)
class Prompt:
    """The `ids` from `question_start` on select what the model sees of the earlier ones."""

    tokenizer: Any
    ids: Ids
    question_start: int
    is_question_known: bool = False  # Otherwise the question is a guess: the prompt's last step.
    marks: Marks = Marks()
    lasting: int = 0  # This many ids should open the next turn's prompt too, so they are worth caching.
    # The rest is for a chat.
    form: PromptFormat | None = None
    messages: Sequence[Message] = ()
    sequel: ChatPrompt | None = None  # The tokens after the document, with the text that they stand for.
    cue: str | None = None  # The template's text at the end, which may have opened the model's reasoning.
    answer_prefix: str = ""

    @property
    def tools(self) -> Sequence[Message]:
        """Those that the model is shown."""
        return self.form.options.get("tools", ()) if self.form else ()


def plain_prompt(tokenizer: Any, sizes: Sizes, ids: array) -> Prompt:
    """A text to be continued, with no template."""
    return Prompt(tokenizer, Ids.of(ids), max(0, len(ids) - sizes.exc_block_size))


def chat_prompt(
    form: PromptFormat,
    sizes: Sizes,
    messages: Sequence[Message],
    document: Tokenized | None = None,
    *,
    answer_prefix: str = "",
    has_next_turn: bool = False,
) -> Prompt:
    """`messages` are as `checked_messages` or `turns` gives them. A `document` opens the first, which is a user's."""
    transcript = form.transcriber.transcribe(messages, document is not None)
    opening, prefix = form.answer_pieces(transcript.cue, answer_prefix)
    pieces, cue = [*transcript.pieces, opening, prefix], transcript.cue + opening.text
    if document is None:
        rest, starts = form.encode(pieces)
        ids = Ids(rest[:0], 0, rest)
    else:
        kept, rest, starts = form.encode_sequel(document.text, document.ids, pieces)
        ids = Ids(document.ids, kept, rest)
    sequel = ChatPrompt(rest, int_array(np.asarray(starts) + sum(len(piece.text) for piece in pieces)), transcript)

    start = ids.kept if document is not None and len(messages) == 1 else ids.kept + sequel.question_start
    # A message longer than the window is read like a document, and its end asks the question.
    is_known = len(ids) - start <= sizes.n_local
    start = start if is_known else len(ids) - sizes.exc_block_size
    lasting = 0
    if has_next_turn:  # A template may show a turn differently once another follows it.
        later = form.transcriber.transcribe([*messages, *reversed(turns("x", "x"))], document is not None)
        lasting = min(start, ids.kept + sequel.token_at(shared_length(transcript.text, later.text)))
    marks = _marks(sequel, messages, ids.kept, start)
    if "</think>" in getattr(form.tokenizer, "get_added_vocab", dict)():  # Mistral's own tokenizer has none.
        marks = marks._replace(reply_opening=_THINKING_TAG_TOKENS)
    marks = marks if document is None else _with_opening(marks._replace(text_end=ids.kept), form, document)
    return Prompt(form.tokenizer, ids, start, is_known, marks, lasting, form, messages, sequel, cue, answer_prefix)


def question_prompt(
    form: PromptFormat, sizes: Sizes, question: str, document: Tokenized, answer_prefix: str, is_bounded: bool
) -> Prompt:
    """One question about a document. Under a type with a bounded span, all of it must fit the local window."""
    if not (is_bounded and encoder_of(form.tokenizer).is_longer(question.strip() + answer_prefix, sizes.n_local)):
        prompt = chat_prompt(form, sizes, turns(question), document, answer_prefix=answer_prefix)
        if prompt.is_question_known or not is_bounded:
            return prompt
    raise InputError(
        f"The question is too long with its template and answer prefix: the local window holds {sizes.n_local:,} "
        "tokens. Shorten it, move its material into the document, or raise n_local."
    )


def _marks(sequel: ChatPrompt, messages: Sequence[Message], first: int, question_start: int) -> Marks:
    """`first` is the position of the sequel's first token."""
    places = sequel.transcript.places

    def latest(before: int, *roles: str) -> int:
        return max((n for n in places if n < before and messages[n]["role"] in roles), default=-1)

    def tokens(number: int) -> range:
        if number not in places:
            return range(0)
        place = places[number]
        return range(first + sequel.token_at(place.start), first + bisect_left(sequel.starts, place.stop))

    last = max(places, default=-1)
    question, previous, answer = tokens(last), latest(last, "user"), latest(last, "assistant")
    asked = (n for n in sorted(places, reverse=True) if n <= previous and messages[n]["role"] == "user")
    topic = next((n for n in asked if stands_alone(messages[n]["content"])), previous)
    return Marks(
        range(max(question.start, question_start), question.stop) or range(0),
        tokens(previous),
        tokens(answer if answer > previous else -1),
        tokens(min((n for n in places if messages[n]["role"] != "system"), default=-1)).start,
        is_tool_result=last in places and messages[last]["role"] == "tool",
        topic=tokens(topic if topic != previous else -1),
    )


def _with_opening(marks: Marks, form: PromptFormat, document: Tokenized) -> Marks:
    """Mark the tokens before the document's text, and give those of `form` if it was read after others.

    The template's last token may merge with the text's first, so both are cut where both start a token of the text.
    """
    ids, starts = form.encode_document(document.text[: document.starts[0] + REJOINED_CHARACTERS])
    for end in range(bisect_right(starts, starts[0]), len(ids)):
        if ids[:end] == document.ids[:end]:
            return marks._replace(opening_end=end)
        own_end = bisect_left(document.starts, starts[end])
        if starts[end] in document.starts[own_end : own_end + 1]:
            return marks._replace(opening_end=own_end, opening=tuple(ids[:end]))
    # They never do, as in a text of one word or a long run of one character. Then the document's own cut holds.
    own_end = bisect_right(document.starts, document.starts[0])
    ids, _ = form.encode_document(document.text[: document.starts[own_end] if own_end < len(document.starts) else None])
    return marks._replace(opening_end=own_end, opening=None if ids == document.ids[:own_end] else tuple(ids))
