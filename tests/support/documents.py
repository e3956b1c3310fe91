"""A tiny model and a text for the tests of documents."""

import random

import torch

from infllm_plus import Document, patch_model
from tests.support.tiny import TYPES, tiny_model, tiny_tokenizer

TOKENIZER = tiny_tokenizer()
SIZES = {"n_init": 12, "n_local": 48, "block_size": 8, "topk": 4, "exc_block_size": 16, "chunk_size": 64}
WORDS = ["whale ", "ship ", "sea. ", "曹操", "天下。", "🐋", "\n"]
TEXT = "".join(random.Random(0).choices(WORDS, k=80))
# A family and settings for each way in which a cache goes back, or cannot.
CASES = {kind: ("llama", {"type": kind}) for kind in TYPES}
CASES |= {"read ahead": ("llama", {"type": "reread", "read_layers": 2})}
CASES |= {"int8": ("llama", {"kv_dtype": "int8"}), "sliding layers": ("gemma3_text", {"exc_block_size": 32})}


def plain_model(seed=0, **overrides):
    return tiny_model(seed=seed, vocab_size=len(TOKENIZER), max_position_embeddings=256, **overrides)


def patched_model(**settings):
    return patch_model(plain_model(), **SIZES | settings)


def read(model, text=TEXT):
    return Document.read(model, TOKENIZER, text, progress=False)


def tokens_run_by(model, work):
    """How many tokens `work` sends into the model, and its result."""
    counts = []
    with model.register_forward_pre_hook(lambda _, inputs: counts.append(inputs[0].shape[1])):
        result = work()
    return sum(counts), result


def scores_of(ask):
    """The logits behind an answer: a random model's text alone hides small differences."""
    seen = []
    ask(logits_processor=[lambda ids, scores: seen.append(scores.clone()) or scores])
    return torch.cat(seen)


def assert_same_answers(first, second):
    expected = scores_of(lambda **options: first.ask("Who?", 6, **options))
    torch.testing.assert_close(
        scores_of(lambda **options: second.ask("Who?", 6, **options)), expected, atol=1e-5, rtol=0
    )
    assert [p.text for p in first.ask("Who?", 1).passages] == [p.text for p in second.ask("Who?", 1).passages]
