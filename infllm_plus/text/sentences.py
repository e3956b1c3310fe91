"""Cutting a text into sentences, and into pieces of a given number of tokens. Places are counted in characters."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence

Span = tuple[int, int]  # `text[start:end]`

LONGEST_SENTENCE = 400  # In characters. A longer one, such as a table, is cut at the best place within it.
# A full stop after a title, an initial or a list's number ends nothing.
NOT_SHORTENED = r"(?<!\b[A-Z])(?<!\b(?:Mr|Ms|Dr|St|vs|al))(?<!\bMrs)(?<!\.[a-z])(?<!^\d)(?<!^\d\d)"
_SENTENCE_END = rf"""(?:{NOT_SHORTENED}\.|[!?])["'”’)\]*]*\s+|[。！？।؟]["”’」』）]*\s*"""
_PARAGRAPH_END, _LINE_END = r"\n\s*\n", r"\n"
_ENDS = {
    False: re.compile(f"{_SENTENCE_END}|{_PARAGRAPH_END}", re.MULTILINE),
    True: re.compile(f"{_SENTENCE_END}|{_LINE_END}", re.MULTILINE),
}
_BEST_CUTS_FIRST = [re.compile(own, re.MULTILINE) for own in (_PARAGRAPH_END, _SENTENCE_END, _LINE_END, r"[\s，、；]")]


def sentences(text: str, span: Span | None = None, lines_end: bool = False) -> Iterator[Span]:
    """Those of `text` within `span`, without the blanks around them.

    Files wrap their prose, so a line break ends a sentence only with `lines_end`, which suits a model's reply.
    """
    start, last = span or (0, len(text))
    for end in [*(found.end() for found in _ENDS[lines_end].finditer(text, start, last)), last]:
        while start < end:
            is_long = end - start > LONGEST_SENTENCE and not lines_end
            cut = _best_cut(text, start, start + LONGEST_SENTENCE) if is_long else end
            if own := trimmed(text, (start, cut)):
                yield own
            start = cut


def pieces(text: str, token_starts: Sequence[int], tokens: int, span: Span | None = None) -> Iterator[Span]:
    """Spans of at most `tokens` tokens that cover `text`, or its `span`. Token i starts at `token_starts[i]`.

    Each cut depends only on the text before it, so a text that is extended keeps all of its pieces but the last.
    """
    start, last = span or (0, len(text))
    while start < last:
        # A template's opening tokens all stand at the text's first character, and are no part of it.
        first = max(bisect_left(token_starts, start), bisect_right(token_starts, token_starts[0]) - 1)
        limit = token_starts[first + tokens] if first + tokens < len(token_starts) else last
        end = last if limit >= last else _best_cut(text, start, max(limit, start + 1))
        yield start, end
        start = end


def trimmed(text: str, span: Span) -> Span | None:
    """`span` without the blanks at its ends, or None if it holds nothing else."""
    own = text[slice(*span)]
    start = span[1] - len(own.lstrip())
    return (start, start + len(own.strip())) if start < span[1] else None


def _best_cut(text: str, start: int, limit: int) -> int:
    """The last boundary of the best kind in the final third of `text[start:limit]`, or else `limit`."""
    for boundary in _BEST_CUTS_FIRST:
        if cuts := [found.end() for found in boundary.finditer(text, limit - (limit - start) // 3, limit)]:
            return cuts[-1]
    return limit
