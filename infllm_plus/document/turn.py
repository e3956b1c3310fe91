"""One turn's prompt: its tokens, how far they will last, and the text that they stand for."""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from infllm_plus.config import Sizes
from infllm_plus.document.content import Content
from infllm_plus.document.passages import Extent, Passage, cut_passages
from infllm_plus.files import Source
from infllm_plus.text.messages import Message, turns
from infllm_plus.text.prompt import ChatPrompt, PromptFormat, shared_length
from infllm_plus.text.tokens import int_array

_SEPARATOR = "\n\n"


class Turn:
    """The `ids` from `question_start` on select blocks. The first `lasting` should open the next turn's prompt too."""

    def __init__(self, prompt: PromptFormat, content: Content, messages: list[Message], sizes: Sizes) -> None:
        has_document = bool(content.text)
        self._content, self._roles = content, [message["role"] for message in messages]
        transcript = prompt.transcriber.transcribe(messages, has_document)
        if has_document:
            self._kept, ids, starts = prompt.encode_sequel(content.text, content.ids, transcript.pieces)
        else:
            self._kept, (ids, starts) = 0, prompt.encode(transcript.pieces)
        self.ids, self.cue = content.ids[: self._kept] + ids, transcript.cue
        self._sequel = sequel = ChatPrompt(ids, int_array(np.asarray(starts) + len(transcript.text)), transcript)

        opens_on_document = has_document and len(messages) == 1
        start = self._kept if opens_on_document else self._kept + sequel.question_start
        # A message longer than the window is read like a document, and its end asks the question.
        self.is_question_known = len(self.ids) - start <= sizes.n_local
        self.question_start = start if self.is_question_known else len(self.ids) - sizes.exc_block_size
        # A template may show a turn differently once another follows it.
        later = prompt.transcriber.transcribe([*messages, *reversed(turns("x", "x"))], has_document)
        self.lasting = min(
            self.question_start, self._kept + sequel.token_at(shared_length(transcript.text, later.text))
        )

    def passages(self, attended: Sequence[Extent]) -> tuple[list[Passage], int]:
        """Passages of the document and the messages up to the question, and the length of all that text."""
        parts, sources, length = [self._content.text], list(self._content.sources), len(self._content.text)
        transcript, turn_numbers = self._sequel.transcript, list(accumulate(role == "user" for role in self._roles))
        places = sorted(transcript.places.items(), key=lambda item: item[1].start)
        firsts, offsets = [place.start for _, place in places], []
        for number, place in places:
            sources.append(
                Source(length, f"turn {turn_numbers[number] or 1:d}, {self._roles[number]}", has_lines=False)
            )
            offsets.append(length)
            parts.append(transcript.text[place.start : place.stop] + _SEPARATOR)
            length += len(parts[-1])

        def character_at(token: int) -> int:
            if token < self._kept:
                return self._content.character_at(token) if token else 0
            position = self._sequel.starts[token - self._kept]
            if (index := bisect_right(firsts, position) - 1) < 0:
                return max(0, len(self._content.text) + min(position, 0))
            return offsets[index] + min(position - firsts[index], len(places[index][1]))

        extents = [
            extent._replace(start=character_at(extent.start), end=character_at(extent.end)) for extent in attended
        ]
        text = "".join(parts)[: character_at(self.question_start)]  # No passage is widened into the question.
        return cut_passages(text, extents, sources), len(text)
