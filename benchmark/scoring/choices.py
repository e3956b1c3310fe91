"""Metrics of multiple-choice tasks. `june` selects InfiniteBench's rules of June 2024, before they were loosened."""

import re


def stated_letter(prediction: str, letter: str) -> bool:
    """LongBench v2."""
    text = prediction.replace("*", "")
    found = re.search(r"The correct answer is \(([A-D])\)", text) or re.search("The correct answer is ([A-D])", text)
    return found is not None and found[1] == letter


def book_choice(prediction: str, option: str, letter: str, june: bool) -> bool:
    text, accepted = prediction.strip(), (option, letter)
    if not june and _closing_letter(text, "A-D") == letter:
        return True
    if not text:
        return False
    if text[0] in "ABCD":
        return text[0] in accepted
    if text == option:
        return True
    text = re.sub(r"""[\n"'.,?!{} ]+""", " ", text)
    stated = _text_after(text, ("answer is:", "answer:", "answer is", "option is"))
    if stated is not None:
        return stated.startswith(accepted)
    return next((word for word in text.split() if word in "ABCD"), None) in accepted


def function_choice(prediction: str, function: str, letter: str, june: bool) -> bool:
    text, accepted = prediction.strip(), (function, letter)
    plain = re.sub(r"""(?:[\n`'"*\- ]|[Oo]ption)+""", " ", text)
    if june:
        direct = text.startswith((f"{letter}.", f"{letter}:"))
    else:
        direct = _closing_letter(text, "A-J") == letter or plain.startswith(accepted)
    return direct or (_text_after(plain, ("answer is:", "is:", "answer:")) or "").startswith(accepted)


def _closing_letter(text: str, letters: str) -> str | None:
    """The last letter that stands alone, on the first line that has one."""
    lines = (re.findall(rf"\b[{letters}]\b", line) for line in text.split("\n"))
    return next((found[-1] for found in lines if found), None)


def _text_after(text: str, markers: tuple[str, ...]) -> str | None:
    """What follows the first of `markers` that occurs, less one character for the space."""
    return next((text.partition(marker)[2][1:] for marker in markers if marker in text), None)
