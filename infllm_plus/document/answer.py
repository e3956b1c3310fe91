"""An answer, and how a notebook shows it."""

from dataclasses import dataclass, field
from html import escape

from infllm_plus.document.passages import Passage

OPEN_PASSAGES = 3


@dataclass(frozen=True)
class Answer:
    """`text` is what the model wrote after any `answer_prefix`. `passages` are ordered best first.

    `is_cut` says that the answer reached `max_new_tokens` before the model ended it.
    """

    question: str
    text: str
    passages: list[Passage] = field(repr=False)
    document_length: int = field(repr=False)
    answer_prefix: str = ""
    is_cut: bool = False

    def __str__(self) -> str:
        return self.text

    def _repr_html_(self) -> str:
        marks = "".join(self._mark(passage) for passage in reversed(self.passages))
        passages = "".join(_details(passage, rank < OPEN_PASSAGES) for rank, passage in enumerate(self.passages))
        # The classes keep MathJax from typesetting whatever lies between two dollar signs.
        return (
            '<div class="tex2jax_ignore mathjax_ignore">'
            f"<p><b>{escape(self.question)}</b></p>"
            f'<p style="white-space:pre-wrap">{escape(self.answer_prefix + self.text)}</p>'
            f'<div style="position:relative;height:14px;background:#8883">{marks}</div>{passages}</div>'
        )

    def _mark(self, passage: Passage) -> str:
        """The passage's place on a bar that stands for the whole document."""
        rank = self.passages.index(passage)  # Scores have no fixed range.
        colour = f"rgba(230,110,0,{0.3 + 0.7 / (1 + rank):.2f})" if passage.selected else "#888"
        left, width = passage.start / self.document_length, len(passage.text) / self.document_length
        return (
            f'<div title="{escape(passage.place)}" style="position:absolute;height:100%;min-width:2px;'
            f'left:{left:.3%};width:{width:.3%};background:{colour}"></div>'
        )


def _details(passage: Passage, is_open: bool) -> str:
    reason = f"score {passage.score:.3g}" if passage.selected else "in view without selection"
    return (
        f"<details{' open' if is_open else ''}><summary>{escape(passage.place)}; {reason}</summary>"
        f'<blockquote style="white-space:pre-wrap">{escape(passage.text)}</blockquote></details>'
    )
