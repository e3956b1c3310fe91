"""Counting records, such as lines or reviews: by their words if code can, and else by the model's label for each."""

import re

from infllm_plus.text.sentences import Span, sentences
from infllm_plus.whole.labels import can_say_yes_or_no, label_logprobs, say_yes_or_no, typical_logprob
from infllm_plus.whole.mentions import pattern_of, quoted_in, units
from infllm_plus.whole.reader import Reader, Result
from infllm_plus.whole.wording import NO_MORE, RECORD_WORD, THE_TEXT

_TOPICS = """\
Text: who won the match last night
Topic: sports

Text: my tooth has ached since monday
Topic: health

Text: play something by miles davis
Topic: music

Text: when is the essay due
Topic: school

"""
_SORTS = """\
Text: Dreadful film, I left early.
Label: negative

Text: please call back at once, it cannot wait
Label: urgent

Text: A lovely stay, we will be back!
Label: positive

"""
_BELOW_TYPICAL, _ABOVE_BLANK = 0.75, 0.5  # In log-probability. See `_likely_ones`.
_QUESTION = 'Does this text count towards "{}"?'
_RECORD_TOKENS = 256  # A longer record is labelled in parts, and counts if any part does.
_LINES_OF_A_RECORD = 20  # Blocks between blank lines that are longer than this, on average, hold a record a line.
ESTIMATE = "This is an estimate: the model {}, and can be wrong."

_RECORDS = rf"(?P<noun>{RECORD_WORD}|these|them)(?: in {THE_TEXT})?"
ASKS_FOR_RECORDS = re.compile(
    r"\b(?:how many|(?:share|fraction|percentage|proportion|number|cnt) of|count|tally(?: up)?|(?:are|is) there more) "
    rf"(?:(?:of|the|all|these) )*(?P<before>(?:[\w.-]+ ){{0,3}}?){_RECORDS}\b(?: (?:are there|that|which))?"
    rf"(?P<after>.*?){NO_MORE}",
    re.IGNORECASE,
)
_VERB = re.compile(
    r"(?:mention|contain|concern|ask|talk|deal|complain|relate|belong|have|include|say|discuss|use|do)\b"
)
_ABOUT = re.compile(r"(?:\w+ )?about |(?:concern|mention|discuss|deal with|relate to|related to|on) ")
_NO_CONDITION = re.compile(
    rf"(?:are|is|there are|exist|do(?:es)? (?:{THE_TEXT}|we|I) (?:have|contain))?", re.IGNORECASE
)
_BY_WORDS = re.compile(
    r"(?P<no>do not |don't |not )?(?P<verb>contain|mention|have|include|use|with(?:out)?"
    r"|(?:start|begin|end)(?:ing)? with)(?:ing)? (?P<named>the words? )?(?P<words>.+)"
)
_BLANK_LINE = re.compile(r"^[^\S\n]*\n", re.MULTILINE)


def count_records(reader: Reader, request: str, asked: re.Match[str]) -> Result:
    """`asked` is from `ASKS_FOR_RECORDS`."""
    noun = "records" if asked["noun"].lower() in ("these", "them") else asked["noun"].lower()
    before, after = asked["before"].strip(), asked["after"].strip()
    (unit, records), after = _records(reader, noun), "" if _NO_CONDITION.fullmatch(after) else after
    if not before and not after:
        assumed = "" if noun.startswith(unit) else f", if each {unit} is one"
        return Result([(f"The text has {len(records):,} {noun}{assumed}.", None)])
    if unit == "line" and f"{before}{after}".removeprefix("are ") in ("blank", "empty"):
        blank = sum(1 for body in reader.bodies() for _ in _BLANK_LINE.finditer(reader.text[slice(*body)].rstrip()))
        return Result([(f"The text has {blank:,} blank line{'s' * (blank != 1)} between the others.", None)])
    if not before and (result := _by_words(reader, noun, records, after)):
        return result
    if re.search(r"\b(?:more|vs|versus)\b", request[: asked.start("noun")], re.IGNORECASE):
        sides = re.split(r" (?:or|than|vs\.?|versus) ", f"{before} {after}".strip())
        first, *others = (own.removesuffix(f" {asked['noun']}").removesuffix(" ones") for own in sides)
        kinds = [first, *("about " * first.startswith("about ") + own.removeprefix("about ") for own in others)]
    else:  # Both, in "How many negative reviews are about the price?"
        kinds = [" and ".join(filter(None, [before, after.removeprefix("are ")]))]
    return _label(reader, noun, records, kinds)


def count_by_request(reader: Reader, request: str) -> Result:
    """For a request that code cannot take apart. Only a model that answers yes or no can follow it."""
    return _label(reader, "records", _records(reader, "")[1], [request], is_foreign=True)


def _by_words(reader: Reader, noun: str, records: list[Span], condition: str) -> Result | None:
    """For a `condition` such as 'contain "error" or "warning"'. "Contain dates" names a kind, and not a word."""
    if not (asked := _BY_WORDS.fullmatch(condition)):
        return None
    verb, rest = asked["verb"], asked["words"]
    is_one_word = verb not in ("mention", "have", "include", "use") and re.fullmatch(r"\S+", rest)
    if not (words := quoted_in(rest) or ([rest] if asked["named"] or is_one_word else [])):
        return None
    is_negated, needs_all = bool(asked["no"]) or verb == "without", bool(re.search(r"\W and \W", rest))
    patterns, verb = (
        [*map(pattern_of, words)],
        {"sta": "start with", "beg": "start with", "end": "end with"}.get(verb[:3]),
    )

    def holds(pattern: re.Pattern[str], record: Span) -> bool:
        if verb == "end with":
            return any(own.end() == record[1] for own in pattern.finditer(reader.text, *record))
        return bool((pattern.match if verb else pattern.search)(reader.text, *record))

    holders = {own for own in records if (all if needs_all else any)(holds(pattern, own) for pattern in patterns)}
    if not (quoted_in(rest) or asked["named"]) and rest.islower() and (not holders or rest.endswith("s")):
        return None
    hits = [own for own in records if (own in holders) != is_negated]
    said = f"{'do not ' * is_negated}{verb or 'contain'} " + (" and " if needs_all else " or ").join(
        map('"{}"'.format, words)
    )
    return Result([(f"{len(hits):,} of the {len(records):,} {noun} {said}.", next(iter(hits), None))])


def _records(reader: Reader, noun: str) -> tuple[str, list[Span]]:
    """The unit that `noun` counts, and each one: files, pages or sentences if it says so, else paragraphs or lines."""
    if noun.startswith("sentence"):
        return "sentence", [span for body in reader.bodies() for span in sentences(reader.text, body)]
    if noun.startswith("page") and any(source.page for source in reader.content.sources):
        return "page", reader.bodies()
    if noun.startswith("file") and reader.content.sources:
        return "file", reader.files()
    lines, paragraphs = list(units(reader, "line")), list(units(reader, "paragraph"))
    has_blocks = len(paragraphs) > 2 and len(lines) <= _LINES_OF_A_RECORD * len(paragraphs)
    is_by_paragraph = noun.startswith("paragraph") or (has_blocks and not noun.startswith(("line", "row")))
    return ("paragraph", paragraphs) if is_by_paragraph else ("line", lines)


def _label(reader: Reader, noun: str, records: list[Span], kinds: list[str], is_foreign: bool = False) -> Result:
    """`kinds` are as "about banking" or "ask for a refund". If `is_foreign`, the one kind is the whole request."""
    size = min(_RECORD_TOKENS, reader.room_after(reader.count_tokens(_TOPICS + max(kinds, key=len) + _QUESTION)))
    # On one line, a record cannot pass for an example. Records that are alike are labelled once.
    parts = [(record, reader.on_one_line(part)) for record in records for part in reader.pieces(size, record)]
    texts, label = list(dict.fromkeys(text for _, text in parts)), f"Reading the {noun}"
    can_be_asked, counted = can_say_yes_or_no(reader), []
    for kind in kinds:
        said, asked = (kind, f"Does it {kind}?") if _VERB.match(kind) else (f"are {kind}", f"Is it {kind}?")
        said, asked = ("match", _QUESTION.format(kind)) if is_foreign else (said, asked)
        cases = [(text, asked) for text in texts]
        found = say_yes_or_no(reader, label, cases) if can_be_asked else _likely_ones(reader, label, texts, kind)
        labels = dict(zip(texts, found, strict=True))
        reader.failed |= {record: own for record, text in parts if isinstance(own := labels[text], Exception)}
        hits = sorted({record for record, text in parts if labels[text] is True})
        share = f"{len(hits):,} of the {len(records):,} {noun} ({len(hits) / max(1, len(records)):.0%})"
        counted.append((len(hits), f"About {share} {said}.", next(iter(hits), None)))
    lines = [(line, first) for _, line, first in sorted(counted, key=lambda entry: -entry[0])]
    return Result([*lines, (ESTIMATE.format("labelled each one"), None)])


def _likely_ones(reader: Reader, label: str, texts: list[str], kind: str) -> list[bool | Exception]:
    """For a model that cannot say yes or no. A text counts if `kind` is about as likely its label as is typical."""
    about = _ABOUT.match(kind)
    examples, heading, words = (_TOPICS, "Topic", kind[about.end() :]) if about else (_SORTS, "Label", kind)
    cases = [f"Text: {own}\n{heading}:" for own in ["N/A", *texts]]
    blank, *found = label_logprobs(reader, label, examples, cases, words)
    if isinstance(blank, Exception):
        raise blank
    least = max(blank + _ABOVE_BLANK, typical_logprob([blank, *found]) - _BELOW_TYPICAL)
    return [own if isinstance(own, Exception) else bool(own > least) for own in found]
