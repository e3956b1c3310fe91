"""Templates, tokenizers and conversations for the tests of prompts."""

import random

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from tests.support.documents import TOKENIZER
from tests.support.tiny import tiny_tokenizer

# Like Qwen3's, it drops the reasoning of earlier answers. Like Mistral's, it moves the system prompt to the last turn.
REWRITING = (
    "{% for m in messages if m.role != 'system' %}<|im_start|>"
    "{% if loop.last and messages[0].role == 'system' %}{{ messages[0].content }}: {% endif %}"
    "{{ m.content if loop.revindex <= 2 else m.content.split('</think>')[-1] | trim }}<|im_end|>{% endfor %}"
)
PIECES = ["the", "whale", "user", " ", " ", "  ", "\n", "\n\n", ".", "?", "aaaa", "三国", "🐋", "12"]


def templated(template):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = template
    return tokenizer


def turns(*texts):
    return [{"role": ("user", "assistant")[number % 2], "content": text} for number, text in enumerate(texts)]


def forced(text):
    """Options under which the model says `text`."""
    ids = iter([*TOKENIZER.encode(text, add_special_tokens=False), TOKENIZER.eos_token_id])
    return {"prefix_allowed_tokens_fn": lambda row, seen: [next(ids)]}


def random_text(rng, pieces):
    return "".join(rng.choices(PIECES, k=pieces))


def merging_tokenizer(kind, template):
    backend = Tokenizer(models.BPE())
    if kind == "bytes":
        backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    else:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        backend.decoder = decoders.Metaspace(prepend_scheme="first")
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=420, special_tokens=["<s>", "</s>"], initial_alphabet=alphabet)
    backend.train_from_iterator([random_text(random.Random(seed), 50) for seed in range(200)], trainer)
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=template)
