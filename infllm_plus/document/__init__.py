"""Read a document once, and ask about it many times or hold a conversation."""

from infllm_plus.document.answer import Answer
from infllm_plus.document.chat import Chat
from infllm_plus.document.document import Document
from infllm_plus.document.passages import Passage

__all__ = ["Answer", "Chat", "Document", "Passage"]
