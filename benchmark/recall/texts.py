"""Build a text of a given length that holds the facts of many questions, and the prompts that ask for them."""

import random
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from benchmark.prediction.answering import truncate
from benchmark.recall.tasks import TASKS, Question
from infllm_plus.errors import InputError
from infllm_plus.question_sets.facts import PlantedText, plant
from infllm_plus.text.messages import turns
from infllm_plus.text.reply_formats import answer_opening
from infllm_plus.text.templates import ChatTemplate, Options
from infllm_plus.text.tokens import Piece, encode, encode_text, encoder_of, leading_ids

INSTRUCTION = "Read the text, then answer the question about it.\n\n"
# With nothing after the text, a small model goes on with it, however short it is.
REMINDER = "Now answer the question that was asked before the text."
SPARE_TOKENS_PER_ANSWER = 4
_TEXT_MARK = "\0"
Span = tuple[int, int]


@dataclass(frozen=True)
class Probe:
    """A question as the model gets it: `lead` precedes the text and `ids` follow it. Each statement has a depth."""

    task: str
    index: int
    question: Question
    depths: tuple[float, ...]
    ids: tuple[int, ...]
    max_new_tokens: int
    lead: tuple[int, ...] = ()
    cue: str = ""  # The template's text before the reply, or before its prefix.


@dataclass(frozen=True)
class Text:
    """`ids` are the prompt's opening and then `body`. The spans are those of each probe's statements.

    `starts[i]` is the character of `body` at which the token `ids[i]` starts.
    """

    body: str
    ids: list[int]
    starts: list[int]
    opening_tokens: int
    character_spans: dict[Probe, list[Span]]
    token_spans: dict[Probe, list[Span]]

    @property
    def question_room(self) -> int:
        return question_room(list(self.token_spans))

    def prompts(self) -> list["Text"]:
        """Itself, or, where the questions precede the text, a text for each of them."""
        return [self._led_by(probe) for probe in self.token_spans if probe.lead] or [self]

    def truncated(self, max_len: int | None, mode: str | None) -> "Text":
        """One cut serves all questions. A statement that it touches loses its spans."""
        kept = truncate(list(range(len(self.ids))), max_len, self.question_room, mode)
        if not (gap := len(self.ids) - len(kept)):
            return self
        cut = next((place for place, token in enumerate(kept) if place != token), len(kept))
        first, last = self.starts[cut], self.starts[cut + gap]
        return Text(
            self.body[:first] + self.body[last:],
            [self.ids[token] for token in kept],
            self.starts[:cut] + [start - (last - first) for start in self.starts[cut + gap :]],
            min(cut, self.opening_tokens),
            {probe: _without(spans, first, last) for probe, spans in self.character_spans.items()},
            {probe: _without(spans, cut, cut + gap) for probe, spans in self.token_spans.items()},
        )

    def _led_by(self, probe: Probe) -> "Text":
        opening, shift = self.opening_tokens, len(probe.lead)
        led = replace(probe, lead=())
        return Text(
            self.body,
            [*self.ids[:opening], *probe.lead, *self.ids[opening:]],
            [0] * shift + self.starts,
            opening + shift,
            {led: self.character_spans[probe]},
            {led: [(start + shift, end + shift) for start, end in self.token_spans[probe]]},
        )


def _without(spans: Sequence[Span], first: int, last: int) -> list[Span]:
    """Where `spans` lie once all from `first` to `last` is taken out."""
    before = [(start, end) for start, end in spans if end <= first]
    return before + [(start - last + first, end - last + first) for start, end in spans if start >= last]


def question_room(probes: Sequence[Probe]) -> int:
    return max(len(probe.lead) + len(probe.ids) + probe.max_new_tokens for probe in probes)


class TextBuilder:
    def __init__(
        self, tokenizer: Any, conv_type: str | None, haystack: str, seed: int, options: Options | None = None
    ) -> None:
        self.tokenizer, self.haystack, self.seed = tokenizer, haystack, seed
        self.haystack_ids, self._haystack_ends = self._tokenize(haystack)
        self._template = ChatTemplate(tokenizer, conv_type, options)
        self._template.warn_of_unused_options()
        if not self._template.is_completion:
            opening, self._closing = (encode(tokenizer, [Piece(part)]) for part in self._template.frame)
            self._answer_cue = ""
        else:
            opening, self._closing, self._answer_cue = leading_ids(tokenizer), [], "\nAnswer: "
        self._opening = opening + encode_text(tokenizer, INSTRUCTION)

    def probes(self, task: str, indices: range) -> list[Probe]:
        """The questions of one text. They and their depths are the same at every length and for every method."""
        rng = random.Random(f"{self.seed} {task} {indices.start}")
        count = len(indices)
        questions = TASKS[task](count, rng)
        # One fact in each of `count` equal stretches, so that no depth is left out by chance.
        rounds = [
            [(n + rng.random()) / count for n in rng.sample(range(count), count)] for _ in questions[0].statements
        ]
        depths = [tuple(sorted(row)) for row in zip(*rounds, strict=True)]
        limit = max(self._answer_limit(question) for question in questions)
        return [
            Probe(
                task,
                index,
                question,
                depth,
                self._question_ids(question),
                limit,
                self._lead(question),
                self._template.frame[1] + self._answer_opening(question),
            )
            for index, question, depth in zip(indices, questions, depths, strict=True)
        ]

    def long_text(self, probes: Sequence[Probe], length: int) -> Text:
        """The text, its longest question and that question's answer come to just under `length` tokens."""
        room = length - question_room(probes)
        needed = len(self.short_text(probes, 0).ids)
        filler = room - needed
        while filler > 0:
            text = self.short_text(probes, filler)
            if len(text.ids) <= room:
                return text
            filler -= len(text.ids) - room
        raise InputError(
            f"The facts and a question take {needed + length - room} tokens, which leaves no haystack in {length}. "
            "Raise --lengths or lower --questions_per_text."
        )

    def short_text(self, probes: Sequence[Probe], filler: int) -> Text:
        """The facts amid the haystack's first `filler` tokens."""
        self.require_haystack(filler)
        statements = [statement for probe in probes for statement in probe.question.statements]
        haystack = self.haystack[: self._haystack_ends[filler - 1]] if filler else ""
        return self._locate(probes, plant(haystack, statements, depths=[d for probe in probes for d in probe.depths]))

    def require_haystack(self, tokens: int) -> None:
        if tokens > len(self.haystack_ids):
            raise InputError(
                f"The haystack has {len(self.haystack_ids)} tokens, and {tokens} are needed. "
                "Give a longer text with --haystack, or lower --lengths."
            )

    def _locate(self, probes: Sequence[Probe], planted: PlantedText) -> Text:
        ids, ends = self._tokenize(planted.text)
        shift, spans = len(self._opening), iter(planted.spans)
        characters = {probe: [next(spans) for _ in probe.depths] for probe in probes}

        def in_tokens(start: int, end: int) -> Span:
            # The bytes of one character may be several tokens, which all end with it.
            return shift + bisect_right(ends, start), shift + bisect_right(ends, ends[bisect_left(ends, end)])

        tokens = {probe: [in_tokens(*span) for span in own] for probe, own in characters.items()}
        return Text(planted.text, self._opening + ids, [0] * (shift + 1) + ends[:-1], shift, characters, tokens)

    def _tokenize(self, text: str) -> tuple[list[int], list[int]]:
        """The ids, and the character at which each token ends."""
        if not self.tokenizer.is_fast:
            raise InputError("This tokenizer gives no character offsets. Set tokenizer_path to a fast tokenizer.")
        ids, starts = encoder_of(self.tokenizer).encode([Piece(text, is_literal=True)])
        starts.append(len(text))
        return ids.tolist(), [starts[bisect_right(starts, start)] for start in starts[:-1]]

    def _question_ids(self, question: Question) -> tuple[int, ...]:
        if question.earlier:
            first, reply = question.earlier
            shown = self._template.render(turns(f"{_TEXT_MARK}\n\nQuestion: {first}", reply, question.text))
            asked = encode(self.tokenizer, [Piece(shown.partition(_TEXT_MARK)[2] + self._answer_opening(question))])
            return (*asked, *encode_text(self.tokenizer, " " * self._template.is_completion + question.answer_prefix))
        ending = REMINDER if question.comes_first else f"Question: {question.text}"
        asked = encode_text(self.tokenizer, f"\n\n{ending}")
        closing = self._closing + encode(self.tokenizer, [Piece(self._answer_opening(question))])
        return (*asked, *closing, *encode_text(self.tokenizer, self._answer_cue + question.answer_prefix))

    def _answer_opening(self, question: Question) -> str:
        return answer_opening(self.tokenizer, self._template.frame[1]) if question.answer_prefix else ""

    def _lead(self, question: Question) -> tuple[int, ...]:
        return tuple(encode_text(self.tokenizer, f"Question: {question.text}\n\n")) if question.comes_first else ()

    def _answer_limit(self, question: Question) -> int:
        """With no prefix, there is room to restate each fact."""
        expected = question.answers if question.answer_prefix else question.statements
        return sum(len(encode_text(self.tokenizer, f" {part}")) + SPARE_TOKENS_PER_ANSWER for part in expected)
