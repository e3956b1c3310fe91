"""The generated questions. Each task makes those of one text, whose facts distract from one another."""

import random
import re
import string
import uuid
from collections.abc import Callable
from dataclasses import dataclass, replace

from benchmark.recall.paraphrases import PARAPHRASES
from infllm_plus.question_sets.facts import NAMES, Fact, generate_facts

PERPLEXITY = "perplexity"
MAX_QUESTIONS_PER_TEXT = len(PARAPHRASES)
VALUES_PER_KEY = 3
VARIABLES_PER_CHAIN = 3

_THINGS = (
    "anchor apricot badger banjo beacon blanket cactus candle canoe carrot castle cherry compass cricket dolphin "
    "dragon falcon feather garlic giraffe glacier hammer helmet igloo jacket kettle ladder lantern lemon lobster "
    "magnet mirror mushroom olive otter panda parrot pencil pepper piano pillow pumpkin rabbit rocket saddle tiger "
    "trumpet walnut"
)
_SHOPS = (
    "amber azure bronze cedar cobalt copper coral cotton crimson crystal desert eastern emerald forest frosty golden "
    "granite harbour hazel indigo island ivory jade jungle lilac lunar maple marble meadow misty northern orange "
    "orchard pearl polar purple river royal ruby rustic scarlet silver solar southern sunny valley velvet willow"
)
_LIMITS = ("timeout", "port", "quota", "buffer_size", "seed", "version")
_TOWNS = tuple(start + end for start in "青白金云松石龙凤" for end in "山水林河湖原")
_TOWN_NUMBERS = ("人口", "邮政编码", "图书馆藏书数量", "仓库密码", "医院电话", "果树总数")


@dataclass(frozen=True)
class Question:
    """`statements` are planted in this order. A full reply holds every one of `answers`.

    `earlier` is a question and its reply that make up a turn before this one. One that `comes_first` precedes the text.
    """

    statements: tuple[str, ...]
    text: str
    answer_prefix: str
    answers: tuple[str, ...]
    earlier: tuple[str, str] | None = None
    comes_first: bool = False

    @classmethod
    def about(cls, fact: Fact) -> "Question":
        return cls((fact.statement,), fact.question, fact.answer_prefix, (fact.answer,))

    def score(self, reply: str) -> float:
        """The share of the answers that stand in `reply` as whole words, ignoring case."""
        flags = re.IGNORECASE | re.ASCII  # Chinese puts no space beside a number.
        found = [re.search(rf"(?<!\w){re.escape(answer)}(?!\w)", reply, flags) for answer in self.answers]
        return sum(map(bool, found)) / len(found)


def _needle(count: int, rng: random.Random) -> list[Question]:
    return [Question.about(fact) for fact in generate_facts(count, rng.getrandbits(32))]


def _many_keys(count: int, rng: random.Random) -> list[Question]:
    return [
        Question.about(Fact.completing(f"The magic number for {key} is", f"What is the magic number for {key}?", value))
        for key, value in zip(rng.sample(_THINGS.split(), count), _numbers(count, rng), strict=True)
    ]


def _many_values(count: int, rng: random.Random) -> list[Question]:
    numbers = _numbers(count * VALUES_PER_KEY, rng)
    questions = []
    for index, key in enumerate(rng.sample(_SHOPS.split(), count)):
        shop, values = f"the {key.title()} Shop", tuple(numbers[index::count])
        statements = tuple(f"One of the door codes of {shop} is {value}." for value in values)
        text = f"What are all {VALUES_PER_KEY} door codes of {shop}?"
        questions.append(Question(statements, text, f"The {VALUES_PER_KEY} door codes of {shop} are", values))
    return questions


def _uuid(count: int, rng: random.Random) -> list[Question]:
    pairs = [[str(uuid.UUID(int=rng.getrandbits(128), version=4)) for _ in range(2)] for _ in range(count)]
    return [
        Question.about(Fact.completing(f"The value of key {key} is", f"What is the value of key {key}?", value))
        for key, value in pairs
    ]


def _variable_tracking(count: int, rng: random.Random) -> list[Question]:
    # Consonants, so that no name is a word that a reply might hold by chance.
    letters = [letter for letter in string.ascii_uppercase if letter not in "AEIOUY"]
    codes = rng.sample(range(len(letters) ** 4), count * VARIABLES_PER_CHAIN)
    names = ["".join(letters[code // len(letters) ** place % len(letters)] for place in range(4)) for code in codes]
    questions = []
    for index, value in enumerate(_numbers(count, rng)):
        chain = tuple(names[index::count])
        sources = [value, *(f"VAR {name}" for name in chain[:-1])]
        statements = tuple(f"VAR {name} = {source}." for name, source in zip(chain, sources, strict=True))
        text = f"Which variables hold the value {value}, directly or through another variable?"
        questions.append(Question(statements, text, f"The {len(chain)} variables that hold {value} are", chain))
    return questions


def _paraphrase(count: int, rng: random.Random) -> list[Question]:
    return [
        Question((f"The person who {told} is {name}.",), f"Who {asked}?", f"The person who {asked} is", (name,))
        for (told, asked), name in zip(rng.sample(PARAPHRASES, count), rng.sample(NAMES, count), strict=True)
    ]


def _second_turn(count: int, rng: random.Random) -> list[Question]:
    facts = generate_facts(max(2, count), rng.getrandbits(32))
    earlier = [(fact.question, fact.statement) for fact in facts]
    return [replace(Question.about(fact), earlier=earlier[n - 1]) for n, fact in enumerate(facts[:count])]


def _question_first(count: int, rng: random.Random) -> list[Question]:
    # An answer prefix would repeat the question after the text.
    return [replace(question, answer_prefix="", comes_first=True) for question in _needle(count, rng)]


def _code(count: int, rng: random.Random) -> list[Question]:
    names = [f"get_{thing}_{rng.choice(_LIMITS)}()" for thing in rng.sample(_THINGS.split(), count)]
    questions = []
    for name, value in zip(names, _numbers(count, rng), strict=True):
        # Asked only what a function returns, a small model describes it and names no number.
        text, prefix = f"Which number does {name} return?", f"{name} returns the number"
        questions.append(Question((f"\ndef {name}:\n    return {value}\n",), text, prefix, (value,)))
    return questions


def _chinese(count: int, rng: random.Random) -> list[Question]:
    subjects = [f"{town}镇的{rng.choice(_TOWN_NUMBERS)}是" for town in rng.sample(_TOWNS, count)]
    return [
        Question((f"{subject}{value}。",), f"{subject}多少？", subject, (value,))
        for subject, value in zip(subjects, _numbers(count, rng), strict=True)
    ]


def _numbers(count: int, rng: random.Random) -> list[str]:
    return [str(number) for number in rng.sample(range(10_000, 100_000), count)]


TASKS: dict[str, Callable[[int, random.Random], list[Question]]] = {
    "needle": _needle,
    "many_keys": _many_keys,
    "many_values": _many_values,
    "uuid": _uuid,
    "variable_tracking": _variable_tracking,
    "paraphrase": _paraphrase,
    "second_turn": _second_turn,
    "question_first": _question_first,
    "code": _code,
    "chinese": _chinese,
}
# Needles in another kind of prompt. `Document.ask` has no such prompts, and their facts would clash in a shared text.
PROMPT_TASKS = ("second_turn", "question_first")
# What `all` stands for. Code and Chinese want a haystack of their own kind.
PLAIN_TASKS = tuple(task for task in TASKS if task not in (*PROMPT_TASKS, "code", "chinese"))
