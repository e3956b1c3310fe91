"""Metrics that give partial credit for text shared with the answer. Each takes one answer and gives 0 to 1.

The libraries are slow to import, so each is imported by the metric that uses it.
"""

import logging
import re
import string
from collections import Counter
from collections.abc import Sequence
from difflib import SequenceMatcher

_ASCII_PUNCTUATION = str.maketrans("", "", string.punctuation)
# The official list, which has the closing title mark but not the opening one.
_ALL_PUNCTUATION = str.maketrans(
    "",
    "",
    string.punctuation
    + "！？｡。＂＃＄％＆＇（）＊＋，－／：；＜＝＞＠［＼］＾＿｀｛｜｝～｟｠｢｣､、〃》「」『』【】〔〕〖〗〘〙〚〛"
    "〜〝〞〟〰〾〿–—‘’‛“”„‟…‧﹏",
)


def word_f1(prediction: str, answer: str) -> float:
    return _f1(english_words(prediction), english_words(answer))


def chinese_word_f1(prediction: str, answer: str) -> float:
    predicted, wanted = (list(filter(None, map(without_punctuation, _segment(text)))) for text in (prediction, answer))
    return _f1(predicted, wanted)


def character_f1(prediction: str, answer: str) -> float:
    return _f1(without_punctuation(prediction), without_punctuation(answer))


def rouge_l(prediction: str, answer: str) -> float:
    """LongBench's ROUGE-L is the `rouge` package's, which counts distinct words."""
    from rouge import Rouge

    try:
        return Rouge(metrics=["rouge-l"]).get_scores(prediction, answer)[0]["rouge-l"]["f"]
    except (ValueError, RecursionError):  # An empty text or an endless sentence: 0 in the official scorer too.
        return 0.0


def chinese_rouge_l(prediction: str, answer: str) -> float:
    return rouge_l(" ".join(_segment(prediction)), " ".join(_segment(answer)))


def rouge_lsum(prediction: str, answer: str) -> float:
    from rouge_score.rouge_scorer import RougeScorer
    from rouge_score.tokenizers import DefaultTokenizer

    return RougeScorer(["rougeLsum"], tokenizer=DefaultTokenizer()).score(answer, prediction)["rougeLsum"].fmeasure


def edit_similarity(prediction: str, answer: str) -> float:
    """difflib's ratio in whole percent: what fuzzywuzzy gives unless python-Levenshtein happens to be installed."""
    code = (line for line in prediction.lstrip("\n").split("\n") if not re.search("`|#|//", line))
    line = next(code, "")
    return 1.0 if line == answer else round(100 * SequenceMatcher(None, line, answer).ratio()) / 100


def _f1(predicted: Sequence[str], wanted: Sequence[str]) -> float:
    shared = (Counter(predicted) & Counter(wanted)).total()
    return 2 * shared / (len(predicted) + len(wanted)) if shared else 0.0


def english_words(text: str) -> list[str]:
    return re.sub(r"\b(an?|the)\b", " ", text.lower().translate(_ASCII_PUNCTUATION)).split()


def without_punctuation(text: str) -> str:
    return "".join(text.lower().translate(_ALL_PUNCTUATION).split())


def _segment(text: str) -> list[str]:
    import jieba

    jieba.setLogLevel(logging.WARNING)
    return jieba.lcut(text)
