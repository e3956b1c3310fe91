"""What code counts exactly, with no model: the mentions of a word, and the text's words, lines or paragraphs."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterator
from itertools import islice

from infllm_plus.index.terms import terms_of
from infllm_plus.text.sentences import Span, trimmed
from infllm_plus.whole.reader import Reader, Result
from infllm_plus.whole.wording import MENTIONED, NO_MORE, THE_TEXT

_UNSPACED = r"\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af"  # Chinese and the like.
_LETTER = rf"[^\W_{_UNSPACED}]"
_QUOTED = re.compile(r"""["“„«「『`]\s*([^"“”„«»「」『』`]+?)\s*["”“»」』`]|(?<!\w)['‘](.+?)'(?!\w)""")
_TIMES = r"(?:how many (?:\w+ )?times|how often|how frequently|number of times)"
_TIMES_UNSPACED = r"(?:多少|几|幾)次|次[数數]|何回"
USED = rf"(?:{MENTIONED}|used|said|written)"
_MENTIONS_OF = r"(?:(?:mentions|occurrences|appearances|instances|uses) of|(?:references|calls) to)"
_IS_ABOUT_MENTIONS = re.compile(
    rf"{_TIMES}|{USED} (?:more|most|less|least)|\b{_MENTIONS_OF}\b"
    r"|\b(?:fois|oft|häufig\w*|veces|vezes|volte|vaak|keer|razy?|раз|разів|чаще|частіше|kolikrát|gånger|kez|kali|lần)\b"
    rf"|{_TIMES_UNSPACED}|몇 번|كم مرة|कितनी बार",
    re.IGNORECASE,
)
# Each has the words to be counted as its group. The first that matches is taken.
_UNQUOTED = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        rf"\bthe (?:word|name|phrase|term|string)s? (?!{USED})(.+?)(?: {USED}| are there|{NO_MORE})",
        rf"\b{_MENTIONS_OF} (.+?)(?: (?:are|is) (?:there|in)\b|{NO_MORE})",
        rf"{_TIMES} (?:does|do|did) (?:{THE_TEXT}|the author) (?:mention|say|use|name|cite) (.+?){NO_MORE}",
        rf"{_TIMES} (?:(?:is|are|was|were|does|do|did) )?(.+?) {USED}",
        rf"{USED} (?:more|most|less|least)\b[^,:]*[,:] (.+? or .+?){NO_MORE}",
        rf"^(?:is|are|does|do) (.+? or .+?) {USED}",
        r"\b(?:mot|nom|wort|palabra|nombre|palavra|parola|woord|ordet|slovo|słowo|kata|слово|имя)"
        r" (?:d[eiou] |d')?(\w+)",
    )
]
_TITLE = re.compile(rf"(?<=\w) in (?:{_QUOTED.pattern})")  # As in: How often is Ahab named in "Moby-Dick"?
_AROUND_A_WORD = re.compile(
    r"^(?:(?:in total|in all|altogether|exactly|is|are|was|were|does|do|did|has|have|the|an?|of|character) )+"
    r"|(?:'s name| been| (?:being|actually|ever))+$"
)
_SEPARATOR = re.compile(r",? (?:or|and|vs\.?|versus) |, ", re.IGNORECASE)
# All of a Chinese or Japanese question but the word itself, as in 曹操在书中出现了多少次.
_UNSPACED_FRAME = re.compile(
    r"请问?|在?(?:这|這|本|全|整)?[本篇个份部]?(?:书|書|文本|文章|文档|小说|小說|文)[中里裡]|一词|[这這][个個](?:词|詞|名字)|[一总總]?共"
    r"|被?(?:出现|出現|提到|提及)[了过過的]*|(?:多少|几|幾)次|次[数數]|统计|一下|的名字|呢|是多少|(?:という\w+?)?[はが]?何回.*|\W"
)
_UNSPACED_CHOICE = re.compile(r"哪一?[个個]|[谁誰]|[更最]多|分[别別]|各自?|比[较較]多|[和与與或]|[还還]是")
_NAME = re.compile(r"(?<=\w )(?!(?:Text|Buch|Dokument|Roman|Name|Mal)\b)[A-ZÀ-ÞА-Я][\w'-]*(?: [A-ZÀ-ÞА-Я][\w'-]*)*")
_WORD, _COMMONEST = re.compile(rf"(?<!['’])\b{_LETTER}{{2,}}\b"), 10
_UNITS = {
    "word": re.compile(rf"[{_UNSPACED}]|[^\s{_UNSPACED}]+"),
    "line": re.compile(r"\S[^\n]*"),
    "paragraph": re.compile(r"\S[^\n]*(?:\n[^\S\n]*\S[^\n]*)*"),
}
ASKS_FOR_UNITS = re.compile(
    r"\b(?:how many|number of|count(?: the| all)?) (unique |distinct |different )?(word|line|paragraph)s"
    rf"(?: (?:are|is)(?: there)?| there are| does {THE_TEXT} (?:have|contain))?(?: after removing duplicates)?{NO_MORE}"
    r"|^()(word) count\b",
    re.IGNORECASE,
)
_NUMBERING = re.compile(r"^(?:(?:paragraph|line) )?\d+[.:)]\s+", re.IGNORECASE)


def quoted_in(request: str) -> list[str]:
    return [double or single for double, single in _QUOTED.findall(request)]


def is_about_mentions(request: str) -> bool:
    """It asks how often, and not how many."""
    return bool(_IS_ABOUT_MENTIONS.search(request))


def words_to_count(request: str) -> list[str]:
    """["Ahab", "Stubb"] for "Who is mentioned more, Ahab or Stubb?", and none for a count of another kind."""
    if not is_about_mentions(request) and not re.search(r"\bcount the words? \w", request, re.IGNORECASE):
        return []
    if quoted := quoted_in(_TITLE.sub("", request)):
        return quoted
    if found := next(filter(None, (pattern.search(request) for pattern in _UNQUOTED)), None):
        return [word for part in _SEPARATOR.split(found[1]) if (word := _AROUND_A_WORD.sub("", part))]
    if re.search(_TIMES_UNSPACED, request):
        request = _UNSPACED_CHOICE.sub(" ", request) if re.search("[哪谁誰各]|分[别別]", request) else request
        return _UNSPACED_FRAME.sub(" ", request).split()
    return [] if re.search(_TIMES, request, re.IGNORECASE) else _NAME.findall(request)


def pattern_of(words: str) -> re.Pattern[str]:
    """It finds `words` in any case and across line breaks, but not inside a longer word or a name such as a_b."""
    forms = {unicodedata.normalize(form, words) for form in ("NFC", "NFD")}
    spelt = "|".join(r"\s+".join(re.sub("['’]", "['’]", re.escape(part)) for part in form.split()) for form in forms)
    before = rf"(?<!{_LETTER})(?<!{_LETTER}_)" if re.match(_LETTER, words) else ""
    after = rf"(?!_?{_LETTER}|[\u0300-\u036f])" if re.match(_LETTER, words[-1]) else ""
    return re.compile(f"{before}(?i:{spelt}){after}")


def count_mentions(reader: Reader, wanted: list[str]) -> Result:
    """A line for each of `wanted`, the most frequent first. Each cites its first mention."""
    counted = []
    for words in reader.each("Counting" if len(wanted) > _COMMONEST else None, [*dict.fromkeys(wanted)]):
        pattern, count, as_written, first = pattern_of(words), 0, 0, None
        for found in (found for body in reader.bodies() for found in pattern.finditer(reader.text, *body)):
            count, first = count + 1, first or found.span()
            as_written += found[0][:1].isupper() == words[:1].isupper()
        line = f'"{words}" occurs {count:,} time{"s" * (count != 1)} in the text'
        if as_written < count:  # "Will" and "will" are not the same to everyone.
            capitalised = as_written if words[:1].isupper() else count - as_written
            line += f", {capitalised:,} of them with a capital letter"
        counted.append((count, line + ".", first))
    counted.sort(key=lambda entry: -entry[0])
    return Result([(line, first) for _, line, first in counted])


def commonest_words(reader: Reader) -> Result:
    counts = Counter(own[0].casefold() for body in reader.bodies() for own in _WORD.finditer(reader.text, *body))
    words = [*islice((word for word, _ in counts.most_common() if terms_of(word)), _COMMONEST)]
    heading = 'The commonest words, without such as "the":' if words else "The text has no words between spaces."
    return Result([(heading, None), *count_mentions(reader, words).lines])


def count_units(reader: Reader, found: re.Match[str]) -> Result:
    """For a request such as "How many different lines are there?". Numbers before lines make no difference."""
    is_distinct, unit = bool(found[1]), (found[2] or found[4]).lower()
    texts = (reader.text[slice(*span)] for span in units(reader, unit))
    if is_distinct:
        count = len({" ".join(re.findall(r"\w+", _NUMBERING.sub("", text).casefold())) for text in texts} - {""})
    else:
        count = sum(1 for _ in texts)
    kind = f"{'different ' * is_distinct}{unit}{'s' * (count != 1)}"
    return Result([(f"The text has {count:,} {kind}{', without blank ones' * (unit == 'line')}.", None)])


def units(reader: Reader, unit: str) -> Iterator[Span]:
    """Each word, line or paragraph. In Chinese and Japanese, each character counts as a word."""
    for body in reader.bodies():
        yield from filter(None, (trimmed(reader.text, own.span()) for own in _UNITS[unit].finditer(reader.text, *body)))
