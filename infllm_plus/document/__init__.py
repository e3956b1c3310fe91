"""Read a document once, and ask about it many times or hold a conversation."""

from infllm_plus.document.answer import Answer
from infllm_plus.document.chat import Chat
from infllm_plus.document.document import Document
from infllm_plus.document.passages import Passage
from infllm_plus.document.support import Citation

__all__ = ["Answer", "Chat", "Citation", "Document", "Passage"]
