"""Retrieval by the cosine between mean-pooled embeddings, as the E5 models are trained for."""

from collections.abc import Sequence

import numpy as np
import torch
from transformers import AutoModel, AutoTokenizer

from benchmark.bm25 import LexicalIndex
from infllm_plus.errors import InputError, first_line

_BATCH = 32


class Encoder:
    """`prefixes` stand before a question and before a passage."""

    def __init__(self, path: str, prefixes: Sequence[str], device: torch.device) -> None:
        try:
            self._tokenizer = AutoTokenizer.from_pretrained(path, trust_remote_code=False)
            model = AutoModel.from_pretrained(path, dtype=torch.float32, use_safetensors=True, trust_remote_code=False)
        except OSError as error:
            raise InputError(
                f"Cannot load the embedding model {path} ({first_line(error)}). "
                "Correct --embedding_model, or leave embedding out of --methods."
            ) from None
        self._model = model.to(device).eval()
        self._longest = min(self._tokenizer.model_max_length, model.config.max_position_embeddings)
        self.question_prefix, self.passage_prefix = prefixes

    @torch.no_grad()
    def embed(self, texts: Sequence[str]) -> torch.Tensor:
        """[texts, features], of length 1 and on the CPU."""
        vectors = []
        for first in range(0, len(texts), _BATCH):
            batch = self._tokenizer(
                texts[first : first + _BATCH], padding=True, split_special_tokens=True, return_tensors="pt"
            ).to(self._model.device)
            if (length := batch["input_ids"].shape[1]) > self._longest:
                raise InputError(
                    f"A window or a question has {length} of the embedding model's tokens, and it reads "
                    f"{self._longest}. Lower --embedding_windows, or choose another --embedding_model."
                )
            states = self._model(**batch).last_hidden_state * batch["attention_mask"][..., None]
            vectors.append(torch.nn.functional.normalize(states.sum(1), dim=-1).cpu())
        return torch.cat(vectors)


class EmbeddingIndex:
    def __init__(self, texts: list[str], encoder: Encoder) -> None:
        self._encoder = encoder
        self._vectors = encoder.embed([encoder.passage_prefix + text for text in texts])
        self.nbytes = self._vectors.nbytes

    def scores(self, question: str) -> np.ndarray:
        return (self._vectors @ self._encoder.embed([self._encoder.question_prefix + question])[0]).numpy()


class FusedIndex:
    """BM25's scores and the embeddings', each in standard deviations above its mean, added up."""

    def __init__(self, texts: list[str], encoder: Encoder, language: str) -> None:
        self._indexes = LexicalIndex(texts, language), EmbeddingIndex(texts, encoder)
        self.nbytes = sum(index.nbytes for index in self._indexes)

    def scores(self, question: str) -> np.ndarray:
        both = np.stack([index.scores(question) for index in self._indexes])
        return ((both - both.mean(1, keepdims=True)) / both.std(1, keepdims=True).clip(1e-9)).sum(0)
