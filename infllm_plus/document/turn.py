"""From the tokens that a reply attended to, back to passages of the document and of the earlier messages."""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate

from infllm_plus.document.content import Content
from infllm_plus.document.passages import Passage, attended_tokens, cut_passages
from infllm_plus.files import Source
from infllm_plus.generation import Prompt
from infllm_plus.hf.state import Selection
from infllm_plus.methods.setup import Setup

_SEPARATOR = "\n\n"


def passages_in_view(
    setup: Setup, content: Content | None, prompt: Prompt, selections: Sequence[Selection]
) -> tuple[list[Passage], int]:
    """The passages, best first, and the length of all the text before the question.

    That text is the document's, followed by each message as a source of its own, such as "turn 2, user".
    """
    kept, sequel, question = prompt.ids.kept, prompt.sequel, range(prompt.question_start, len(prompt.ids))
    parts, sources = ([content.text], list(content.sources)) if content else ([""], [])
    places, offsets, length = [], [], len(parts[0])
    if sequel is not None and question.start > kept:
        roles = [message["role"] for message in prompt.messages]
        turn_numbers = list(accumulate(role == "user" for role in roles))
        for number, place in sorted(sequel.transcript.places.items(), key=lambda item: item[1].start):
            sources.append(Source(length, f"turn {turn_numbers[number] or 1:d}, {roles[number]}", has_lines=False))
            parts.append(sequel.transcript.text[place.start : place.stop] + _SEPARATOR)
            places.append(place)
            offsets.append(length)
            length += len(parts[-1])
    firsts = [place.start for place in places]

    def character_at(token: int) -> int:
        if content and token < kept:
            return content.character_at(token) if token else 0
        if sequel is None or not places:
            return len(parts[0])
        position = sequel.starts[token - kept]
        if (index := bisect_right(firsts, position) - 1) < 0:
            return max(0, len(parts[0]) + min(position, 0))
        return offsets[index] + min(position - firsts[index], len(places[index]))

    window = setup.method.window_start(setup.sizes, question, prompt.marks) if setup.method.is_bounded else 0
    attended = attended_tokens(selections, setup.sizes, question.start, window)
    extents = [extent._replace(start=character_at(extent.start), end=character_at(extent.end)) for extent in attended]
    text = "".join(parts)[: character_at(question.start)]  # No passage is widened into the question.
    return cut_passages(text, extents, sources), len(text)
