"""Invented facts to plant in a long text and ask for afterwards. Everything is seeded; nothing imports torch."""

import random
import re
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from infllm_plus.errors import InputError

# (statement up to its answer, question). "{}" is a place. The patterns vary because a small model confuses
# facts that read alike, even in a short text.
_NUMBER_PATTERNS = (
    ("The combination of the safe at {} is", "What is the combination of the safe at {}?"),
    ("The lottery in {} was won by ticket number", "Which ticket number won the lottery in {}?"),
    ("At the last census, the population of {} was", "What was the population of {} at the last census?"),
    ("The {} telescope bears the serial number", "What serial number does the {} telescope bear?"),
    ("Letters sent to {} need the postal code", "Which postal code do letters sent to {} need?"),
    ("The number of bricks in the {} chimney is", "How many bricks are in the {} chimney?"),
    ("The {} dentist can be telephoned on", "On which number can the {} dentist be telephoned?"),
    ("The {} windmill was granted patent number", "Which patent number was the {} windmill granted?"),
    ("The record score at the {} pinball contest is", "What is the record score at the {} pinball contest?"),
    ("The odometer of the {} ambulance reads", "What does the odometer of the {} ambulance read?"),
    ("The height of the {} volcano, in feet, is", "What is the height of the {} volcano, in feet?"),
    ("The {} orchestra keeps its savings in account", "In which account does the {} orchestra keep its savings?"),
)
_NAME_PATTERNS = (
    ("The keeper of the {} lighthouse is called", "What is the keeper of the {} lighthouse called?"),
    ("The bridge at {} was designed by", "Who designed the bridge at {}?"),
    ("The oldest tortoise in the {} zoo is named", "What is the oldest tortoise in the {} zoo named?"),
    ("The chess tournament in {} was won by", "Who won the chess tournament in {}?"),
    ("The mural in the {} library was painted by", "Who painted the mural in the {} library?"),
    ("The bakery in {} belongs to", "To whom does the bakery in {} belong?"),
    ("The anthem of {} was composed by", "Who composed the anthem of {}?"),
    ("The caves under {} were discovered by", "Who discovered the caves under {}?"),
    ("The {} football team is coached by", "Who coaches the {} football team?"),
    ("The stolen {} necklace was returned by", "Who returned the stolen {} necklace?"),
    ("The first balloon over {} was piloted by", "Who piloted the first balloon over {}?"),
    ("The bees of {} Abbey are tended by", "Who tends the bees of {} Abbey?"),
)
_PLACE_STARTS = "Ash Birch Clay Dun Elm Fox Glen Holm Ivy Kings Lang Marl Nor Oak Pen Red Stan Thorn Wolf Yar"
_PLACE_ENDS = "ford wick bury mere stead dale moor field haven cliff"
_NAMES = (
    "Abigail Agatha Amara Anselm Barnaby Beatrice Benedict Bianca Camille Casper Cecilia Cornelius Daphne Desmond "
    "Dmitri Dorothy Edmund Eleanor Emilio Esther Fatima Felix Fiona Florian Gideon Greta Gustav Harriet Hector "
    "Hiroshi Imogen Ingrid Isidore Jasper Joaquin Juliet Kasimir Katrina Leopold Lorenzo Lucinda Magnus Matilda "
    "Miriam Nadia Nikolai Octavia Olivia Oswald Penelope Percival Priscilla Quentin Rafael Rosalind Rupert Sabine "
    "Sebastian Tabitha Theodore Tobias Ursula Valentina Vincent Wendell Winifred Xavier Yolanda Yusuf Zachary"
)
_SENTENCE_END = re.compile(r"""[.!?]["'”’)]*\s+(?=["'“‘(]?[A-Z])|[。！？]""")
_ABBREVIATIONS = ("Mr", "Mrs", "Dr", "St")
# More than any tokenizer's average, so that a huge file need not be tokenized to take its start.
_CHARACTERS_PER_TOKEN = 16

NAMES = tuple(_NAMES.split())
PLACES = tuple(start + end for start in _PLACE_STARTS.split() for end in _PLACE_ENDS.split())
MAX_FACTS = 2 * len(NAMES)


@dataclass(frozen=True)
class Fact:
    """`statement` is `answer_prefix`, a space, `answer` and a full stop."""

    statement: str
    question: str
    answer_prefix: str
    answer: str

    @classmethod
    def completing(cls, answer_prefix: str, question: str, answer: str) -> "Fact":
        return cls(f"{answer_prefix} {answer}.", question, answer_prefix, answer)


@dataclass(frozen=True)
class PlantedText:
    """`text[start:end]` is the statement, for each span, in the order in which the statements were given."""

    text: str
    spans: tuple[tuple[int, int], ...]


def generate_facts(count: int, seed: int = 0) -> list[Fact]:
    """Numbers and names alternate. No two facts share a subject or an answer."""
    if not 1 <= count <= MAX_FACTS:
        raise InputError(f"Cannot make {count} distinct facts. Ask for 1 to {MAX_FACTS}.")
    rng = random.Random(seed)
    places = rng.sample(PLACES, MAX_FACTS)
    patterns = [rng.sample(kind, len(kind)) for kind in (_NUMBER_PATTERNS, _NAME_PATTERNS)]
    answers = [[str(n) for n in rng.sample(range(10_000, 100_000), len(NAMES))], rng.sample(NAMES, len(NAMES))]
    facts = []
    for index, place in enumerate(places[:count]):
        turn, kind = divmod(index, 2)
        prefix, question = patterns[kind][turn % len(patterns[kind])]
        facts.append(Fact.completing(prefix.format(place), question.format(place), answers[kind][turn]))
    return facts


def plant(
    haystack: str, statements: Sequence[str], *, seed: int = 0, depths: Sequence[float] | None = None
) -> PlantedText:
    """Insert each statement between two sentences, at its depth (0 is the start, 1 the end) or at a random one."""
    if depths is None:
        rng = random.Random(seed)
        depths = [rng.random() for _ in statements]
    if len(depths) != len(statements) or not all(0 <= depth <= 1 for depth in depths):
        raise InputError(f"Give one depth from 0 to 1 for each of the {len(statements)} statements.")
    boundaries = _boundaries(haystack)
    pieces, spans = [], [(0, 0)] * len(statements)
    copied = length = 0
    for index in sorted(range(len(statements)), key=depths.__getitem__):
        offset = _nearest(boundaries, depths[index] * len(haystack))
        before = haystack[copied:offset]
        if before and not before[-1].isspace():
            before += " "
        start = length + len(before)
        spans[index] = (start, start + len(statements[index]))
        pieces += [before, statements[index], " "]
        copied, length = offset, spans[index][1] + 1
    return PlantedText("".join(pieces) + haystack[copied:], tuple(spans))


def default_haystack() -> str:
    """Python's language reference, which ships with the interpreter. It differs a little between versions."""
    from pydoc_data.topics import topics

    # The topics overlap, and their tables and rules hold no sentences.
    paragraphs = (" ".join(part.split()) for name in sorted(topics) for part in topics[name].split("\n\n"))
    return "\n\n".join(dict.fromkeys(p for p in paragraphs if p and not re.search(r"[-=*~]{4}", p)))


def first_tokens(tokenizer: Any, text: str, count: int) -> tuple[str, int]:
    """The start of `text` that holds `count` tokens, or all of it, and its length in tokens."""
    from infllm_plus.text.tokens import encode_text  # It imports numpy, which `--help` should not wait for.

    start = text[: count * _CHARACTERS_PER_TOKEN]
    ids = encode_text(tokenizer, start)[:count]
    return tokenizer.decode(ids), len(ids)


def _boundaries(text: str) -> list[int]:
    """Where sentences start; in a text with next to none, such as code, where lines or else words do."""
    starts = [m.end() for m in _SENTENCE_END.finditer(text) if not text.endswith(_ABBREVIATIONS, 0, m.start())]
    for coarser in (r"\n", r"\s+", r"."):
        if len(starts) >= len(text) // 2000:
            break
        starts = [match.end() for match in re.finditer(coarser, text)]
    return [0, *starts, len(text)]


def _nearest(ordered: list[int], target: float) -> int:
    after = bisect_left(ordered, target)
    return min(ordered[max(0, after - 1) : after + 1], key=lambda offset: abs(offset - target))
