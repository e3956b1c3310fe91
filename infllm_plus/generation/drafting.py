"""Guessing a reply's next tokens from the passages in view, as in prompt lookup decoding (Saxena, 2023).

Answers mostly quote. If the reply ends in "sailed from", and a passage has "sailed from Archangel in June", then
"Archangel in June" is the draft. It goes through the model in the same pass as the last token. Each next token is then
chosen as usual, and the draft only counts for as long as it equals what was chosen. So no output changes, greedy or
sampled. On a CPU a pass is bound by reading the weights, and a few more tokens in it cost little.
"""

from collections.abc import Iterable, Sequence

from infllm_plus.generation.ids import Ids
from infllm_plus.hf.state import Selection

TOKENS_IN_A_PASS = 8  # With their drafts, for all replies together.
_DRAFT_LENGTHS = {4: 7, 2: 3}  # By the number of the reply's last tokens that were found. One alone does not pay.
_GAP = chr(0x10FFFF)  # No token has this id.


class Drafter:
    """Each token is held as the character of that number, so that `str.rfind` does the search."""

    def __init__(self, ids: Ids, selections: Sequence[Selection], span: int) -> None:
        ranges = sorted({own for selection in selections for own in selection.ranges})
        self._text, last = "", 0
        for start, end in [*ranges, (max(0, len(ids) - span), len(ids))]:
            self._text += _GAP * (start != last) + _as_text(ids[start:end])
            last = end

    def add(self, token: int) -> None:
        self._text += chr(token)

    def draft(self, most: int) -> list[int]:
        """What followed the reply's last tokens where they stood last. The more of them match, the longer it is."""
        text = self._text
        for matched, length in _DRAFT_LENGTHS.items() if most > 0 else ():
            if (found := text.rfind(text[-matched:], 0, -1)) >= 0:
                start = found + matched
                return [*map(ord, text[start : start + min(length, most)].partition(_GAP)[0])]
        return []


def _as_text(ids: Iterable[int]) -> str:
    return "".join(map(chr, ids))
