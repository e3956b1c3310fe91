"""An answer, and how a notebook shows it."""

from dataclasses import asdict, dataclass, field
from html import escape
from typing import Any

from infllm_plus.document.passages import Passage
from infllm_plus.document.support import Citation
from infllm_plus.text.reply import ReplyParser

OPEN_PASSAGES = 3
UNSUPPORTED = "Nothing was found in the text to bear this answer out, so it may be a guess."


@dataclass(frozen=True)
class Answer:
    """`text` is what the model wrote after any `answer_prefix`. `passages` are ordered best first.

    `is_cut` says that the reply reached a limit before the model ended it. If that was in its `reasoning`, there is
    no text. `tool_calls` are as a message holds them. Under a `schema`, `parsed` is the pydantic object or the JSON
    value of an answer that is not cut.

    `scope` is "passages" or "whole", and `coverage` the share of the document that was read for this answer.
    `is_supported` says whether the document bears the answer out. It is None if there is no document or no text, if
    the answer follows a tool's result, or if it only asks for a clearer question. `citations` has an entry for each
    sentence, or for each line of a list.
    """

    question: str
    text: str
    passages: list[Passage] = field(repr=False)
    document_length: int = field(repr=False)
    answer_prefix: str = ""
    is_cut: bool = False
    reasoning: str = field(default="", repr=False)
    tool_calls: list[dict[str, Any]] = field(default_factory=list, repr=False)
    parsed: Any = field(default=None, repr=False)
    scope: str = field(default="passages", repr=False)
    coverage: float = field(default=0.0, repr=False)
    is_supported: bool | None = None
    citations: list[Citation] = field(default_factory=list, repr=False)

    def __str__(self) -> str:
        return self.text

    def grounds(self) -> dict[str, Any]:
        """What the answer rests on, as JSON, for the commands and the server."""
        grounds = {"scope": self.scope, "coverage": self.coverage, "is_supported": self.is_supported}
        return grounds | {"citations": [asdict(citation) for citation in self.citations]}

    def _repr_html_(self) -> str:
        marks = "".join(self._mark(passage) for passage in reversed(self.passages))
        passages = "".join(_details(passage, rank < OPEN_PASSAGES) for rank, passage in enumerate(self.passages))
        reasoning = self.reasoning and _folded("Reasoning", self.reasoning, is_open=False)
        warning = f"<p><i>{escape(UNSUPPORTED)}</i></p>" * (self.is_supported is False)
        # The classes keep MathJax from typesetting whatever lies between two dollar signs.
        return (
            '<div class="tex2jax_ignore mathjax_ignore">'
            f"<p><b>{escape(self.question)}</b></p>{reasoning}{warning}"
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


def answer_of(reply: ReplyParser, question: str, passages: list[Passage], length: int, prefix: str = "") -> Answer:
    parts = (reply.is_cut, reply.reasoning, reply.tool_calls, reply.parsed)
    return Answer(question, reply.text, passages, length, prefix, *parts)


def _details(passage: Passage, is_open: bool) -> str:
    reason = f"score {passage.score:.3g}" if passage.selected else "in view without selection"
    return _folded(f"{passage.place}; {reason}", passage.text, is_open)


def _folded(summary: str, text: str, is_open: bool) -> str:
    return (
        f"<details{' open' if is_open else ''}><summary>{escape(summary)}</summary>"
        f'<blockquote style="white-space:pre-wrap">{escape(text)}</blockquote></details>'
    )
