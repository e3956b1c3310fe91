"""A document's text and tokens."""

from array import array
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from infllm_plus.document.storage import TensorFile
from infllm_plus.files import Source


@dataclass(frozen=True)
class Content:
    """`starts[i]` is the character of `text` at which the token `ids[i]` starts.

    `options` are the `chat_template_kwargs` in force, or None for those of the model's config.
    """

    text: str
    sources: tuple[Source, ...]
    ids: array
    starts: array
    system: str | None = None
    options: dict[str, Any] | None = None
    file: TensorFile | None = None  # Of a loaded document, whose blocks lie in it.
    read_at: datetime | None = None  # A template that prints the date goes on printing this one.
    check_model: Callable[[], None] | None = None  # Refuses a model whose adapters have been switched since.
    # The summaries of its pieces that questions have needed so far, each under a hash of its prompt.
    summaries: dict[str, str] = field(default_factory=dict, compare=False)

    def check_file(self) -> None:
        """To be called before anything reads the document's blocks."""
        if self.check_model is not None:
            self.check_model()
        if self.file is not None:
            self.file.check()

    def character_at(self, token: int) -> int:
        return self.starts[token] if token < len(self.starts) else len(self.text)
