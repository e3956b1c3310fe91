"""Metrics that look for a number, a name or a class in the prediction."""

import re
from decimal import Decimal
from itertools import takewhile


def class_share(prediction: str, answer: str, classes: list[str]) -> float:
    named = [name for name in classes if name in prediction]
    kept, unexamined = [], False
    for name in named:
        # The official scorer removes parts of the answer from the list it is walking, and so skips the next name.
        dropped = not unexamined and name != answer and name in answer
        if not dropped:
            kept.append(name)
        unexamined = dropped
    return 1 / len(kept) if answer in kept else 0.0


def number_share(prediction: str, answer: str) -> float:
    numbers = re.findall(r"\d+", prediction)
    return numbers.count(re.findall(r"\d+", answer)[0]) / len(numbers) if numbers else 0.0


def first_digits(prediction: str, answer: str) -> bool:
    return re.findall("[0-9]+", prediction)[:1] == [answer]


def whole_word(prediction: str, answer: str) -> bool:
    return answer in re.sub(r"""[:"'.,?!{}]""", " ", prediction).split()


def last_integer(prediction: str, answer: int) -> bool:
    try:
        return int(re.sub(r"""[.`'":]""", " ", prediction).split()[-1]) == answer
    except (IndexError, ValueError):
        return False


def first_number(prediction: str, answer: float) -> bool:
    """A decimal is wrong where an integer is wanted. The official scorer stops with an error there."""
    found = re.search(r"\d+(\.\d+)?", prediction)
    return found is not None and float(found[0]) == answer and not (found[1] and isinstance(answer, int))


def number_prefix(prediction: str, answers: list[int], skip_first: bool) -> float:
    numbers = re.findall("[0-9]+", prediction)[skip_first:]
    agreement = (Decimal(number) == answer for number, answer in zip(numbers, answers, strict=False))
    return sum(takewhile(bool, agreement)) / len(answers)


def character_name(prediction: str, answers: list[str], june: bool) -> bool:
    if june:
        return whole_word(prediction.upper(), answers[0])
    return any(answer.upper() in prediction.strip().upper() for answer in answers)
