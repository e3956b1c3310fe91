"""What a request asks for, judged by its wording alone: a logistic regression over its words, their pairs and parts.

It learns from the model-written requests in examples/, one file for each of `INTENTS`, in 20 languages. That takes
under a second, once in a process. To mend a wrong route, add requests like it there.
"""

import re
from functools import cache
from importlib.resources import files
from itertools import pairwise

import numpy as np

INTENTS = ("fact", "summary", "list", "count")
_UNSPACED = r"\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af"  # Here each character is a word.
_WORD = re.compile(rf"[{_UNSPACED}]|(?:[^\W{_UNSPACED}]|[\u0900-\u0963])+|[?\"]")  # Hindi's vowel signs are no `\w`.
_PLAIN = str.maketrans("“”«»„「」？0123456789", '"""""""?0000000000')
_PART = 4  # Letters. Parts serve other endings of a word, and typing errors.
_STEPS, _RATE, _MOMENTUM, _DECAY = 60, 100.0, 0.9, 1.5e-5


def intent_probabilities(request: str) -> np.ndarray:
    """[intents]"""
    rows, weights = _learnt()
    features = _features(request)
    known = sorted(rows[feature] for feature in features if feature in rows)
    return _softmax(weights[:, known].sum(1) / len(features) ** 0.5)


def is_familiar(request: str) -> bool:
    """Whether the examples have a third of its words, which they do not in a language that they lack."""
    words = [word for word in _words(request) if word not in '?"']
    return 3 * sum(word in _learnt()[0] for word in words) >= len(words)


def _words(request: str) -> list[str]:
    return _WORD.findall(request.casefold().translate(_PLAIN))


def _features(request: str) -> set[str]:
    """ "List ships" has list, ships, "^ list", "list ships", "ships $", "#<lis", "#list", "#ist>" and so on."""
    words = _words(request)
    marked = [f"<{word}>" for word in words if len(word) > 2]
    parts = {f"#{word[at : at + _PART]}" for word in marked for at in range(len(word) - _PART + 1)}
    return {*words, *map(" ".join, pairwise(["^", *words, "$"])), *parts}


@cache
def _learnt() -> tuple[dict[str, int], np.ndarray]:
    """Each feature's number, and the weights, [intents, features], from gradient descent with momentum."""
    texts = [(files(__package__) / "examples" / f"{intent}.txt").read_text("utf-8") for intent in INTENTS]
    examples = [(sorted(_features(line)), number) for number, text in enumerate(texts) for line in text.splitlines()]
    rows: dict[str, int] = {}
    entries = np.array([rows.setdefault(feature, len(rows)) for features, _ in examples for feature in features])
    counts = np.array([len(features) for features, _ in examples])
    firsts, wanted = counts.cumsum() - counts, np.eye(len(INTENTS))[:, [number for _, number in examples]]
    weights, velocity = np.zeros((2, len(INTENTS), len(rows)))
    for _ in range(_STEPS):
        logits = np.add.reduceat(weights.take(entries, 1), firsts, 1) / counts**0.5
        errors = (_softmax(logits) - wanted) / (counts**0.5 * len(examples))
        gradient = np.stack([np.bincount(entries, own.repeat(counts)) for own in errors]) + _DECAY * weights
        velocity = _MOMENTUM * velocity - _RATE * gradient
        weights += velocity
    return rows, weights


def _softmax(logits: np.ndarray) -> np.ndarray:
    """Over the first dimension."""
    odds = np.exp(logits - logits.max(0))
    return odds / odds.sum(0)
