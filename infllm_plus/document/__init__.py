"""Read a document once, and ask about it many times."""

from infllm_plus.document.answer import Answer
from infllm_plus.document.document import Document
from infllm_plus.document.passages import Passage

__all__ = ["Answer", "Document", "Passage"]
