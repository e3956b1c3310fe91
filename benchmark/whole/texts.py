"""A text for the plans and the router, which use nothing that a type stores of it, so it need not be read first."""

from typing import Any

from benchmark.questions import product
from infllm_plus import Document, MemoryCache
from infllm_plus.document.content import Content
from infllm_plus.engine.patch import require_patch


def tokenize(model: Any, tokenizer: Any, text: str) -> Content:
    return product.tokenize(tokenizer, require_patch(model).config, text)


def unread_document(model: Any, tokenizer: Any, text: str) -> Document:
    return Document(model, tokenizer, tokenize(model, tokenizer, text), MemoryCache(model))
