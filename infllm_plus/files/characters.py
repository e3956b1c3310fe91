"""Typeset characters as people type them: raised digits, ligatures, radicals symbol fonts and the numbers of lists."""

import re
import unicodedata

# Every format marks its raised and lowered text with these, as in f"10{RAISED}6{LEVEL}". Unicode reserves them for
# a program's own use, so no document holds them.
RAISED, LOWERED, LEVEL = "\ufdd0", "\ufdd1", "\ufdd2"
TICKS = {True: "☒", False: "☐"}

_SHIFTED = re.compile(f"([{RAISED}{LOWERED}])([^{RAISED}-{LEVEL}\n]*(?:{LEVEL}\\1[^{RAISED}-{LEVEL}\n]*)*)")
_ROMAN = ("m", "cm", "d", "cd", "c", "xc", "l", "xl", "x", "ix", "v", "iv", "i")
_MARKS = dict.fromkeys(map(ord, RAISED + LOWERED + LEVEL))
_SMALL = {
    RAISED: str.maketrans("0123456789+-−–=()n", "⁰¹²³⁴⁵⁶⁷⁸⁹⁺⁻⁻⁻⁼⁽⁾ⁿ"),
    LOWERED: str.maketrans("0123456789", "₀₁₂₃₄₅₆₇₈₉"),
}
# Kangxi radicals, and the ligatures and positional forms of Latin, Hebrew and Arabic.
_PRESENTATION_FORMS = re.compile("[\u2e80-\u2fdf\ufb00-\ufdcf\ufdf0-\ufdff\ufe70-\ufefc]+")
_LOOKALIKES = str.maketrans(
    # Radicals that fonts draw for common characters and NFKC leaves alone, then the bullets and boxes of Wingdings.
    "⺠⻄⻅⻆⻉⻋⻑⻒⻓⻔⻘⻙⻚⻛⻜⻝⻢⻣⻤⻥⻦⻨⻩⻬⻭⻮⻯⻰⻲\uf0b7\uf0a7\uf06f\uf0a8\uf0fe\uf0fd\uf0fc\uf0fb\u2011\0",
    "民西见角贝车長镸长门青韦页风飞食马骨鬼鱼鸟麦黄齐歯齿竜龙亀••☐☐☒☒✓✗-\ufffd",
    "\xad",
)
# What the font Symbol draws for these codes. Without this, 5 μg would read as 5 mg.
SYMBOL_FONT = str.maketrans(
    "abgdezhqiklmnxoprstufcywDFGLPQSW\xa3\xb3\xb1\xb4\xb8\xb9\xbb\xa5\xae\xb7",
    "αβγδεζηθικλμνξοπρστυφχψωΔΦΓΛΠΘΣΩ≤≥±×÷≠≈∞→•",
)


def as_typed(text: str) -> str:
    """Marked text gives 10⁶, 2^x, 1st, H2O and 101₂, and "oﬃce" gives "office"."""
    if not re.search("[\0\xad\u2011\u2e80-\u2fdf\uf000-\ufefc]", text):
        return text
    text = _SHIFTED.sub(_shifted, text).translate(_MARKS | _LOOKALIKES)
    return _PRESENTATION_FORMS.sub(lambda forms: unicodedata.normalize("NFKC", forms[0]), text)


def list_marker(style: str, number: int) -> str:
    """`style` is the list's first marker, as in HTML: 1, a, A, i or I; or else "-" for bullets."""
    label = str(number)
    if style in ("a", "A") and 0 < number < 1000:
        label = chr(ord("a") + (number - 1) % 26) * (1 + (number - 1) // 26)
    elif style in ("i", "I") and 0 < number < 4000:
        label = ""
        for value, letters in zip((1000, 900, 500, 400, 100, 90, 50, 40, 10, 9, 5, 4, 1), _ROMAN, strict=True):
            label, number = label + letters * (number // value), number % value
    return "-" if style == "-" else f"{label.upper() if style.isupper() else label}."


def _shifted(match: re.Match[str]) -> str:
    mark, text, before = match[1], match[2].translate(_MARKS), match.string[max(match.start() - 1, 0) : match.start()]
    if mark == LOWERED:
        return text.translate(_SMALL[mark]) if before.isdigit() else text
    if re.fullmatch(r"[-+−–=()n0-9, ]*", text):
        return text.translate(_SMALL[mark])
    if re.fullmatch(r"\s*(\[.*|\W+|st|nd|rd|th|è?re|er|e|ème|o|TM)\s*", text):  # These read rightly on the line.
        return text
    return f"^{text}" if len(text.strip()) == 1 else f"^({text})"
