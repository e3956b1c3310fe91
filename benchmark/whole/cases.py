"""The texts and questions of the tasks that ask about a whole text, each with the way to score a reply."""

import random
import re
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from infllm_plus.errors import InputError
from infllm_plus.files.json_files import Row, field, read_rows
from infllm_plus.index.terms import terms_of
from infllm_plus.question_sets.facts import NAMES, first_tokens
from infllm_plus.text.sentences import sentences

Scores = dict[str, float]

_FRUITS = (
    "mango papaya apricot banana cherry lemon lime peach pear plum pineapple coconut grapefruit guava kiwi lychee "
    "melon nectarine pomegranate quince raspberry strawberry blueberry blackberry cranberry gooseberry tangerine "
    "watermelon persimmon fig avocado clementine kumquat mulberry cantaloupe elderberry grape mandarin damson durian"
)
# A request, what may be planted for it, and the sentences to plant it in. Those for fruits never say "fruit".
_LISTS = {
    "named": (
        "List every winner of the regatta.",
        NAMES,
        (
            "That year the regatta was won by {}.",
            "{} was the winner of the regatta.",
            "The regatta's prize went to {}.",
        ),
    ),
    "unnamed": (
        "List all the fruits mentioned in the text.",
        _FRUITS.split(),
        ("Someone had left a {} on the desk.", "For lunch there was only a {}.", "A {} rolled out of the basket."),
    ),
}
_DOMAINS_IN_WORDS = {"utility": "utilities such as the time, weather or alarms", "meta": "the assistant's own settings"}
_NUMBER = re.compile(r"\d[\d,]*")


class Case(NamedTuple):
    set: str
    name: str
    text: str
    question: str
    score: Callable[[str], Scores]


def find_file(folder: Path, name: str) -> Path:
    if path := next(filter(Path.is_file, (folder / own / name for own in ("", "whole", "questions"))), None):
        return path
    raise InputError(f"There is no {name} in {folder}, or in its whole/ or questions/. Check --data_dir.")


def summaries(folder: Path, limit: int | None) -> Iterator[Case]:
    """SQuALITY's plots and QMSum's general queries, the shortest texts first."""
    stories, meetings = [], []
    for number, (place, row) in enumerate(read_rows(find_file(folder, "squality.jsonl"))):
        plot = field(row, place, ["questions"], list)[0]
        score = partial(_rouge, field(plot, place, ["references"], list))
        stories.append(Case("squality", str(number), field(row, place, ["document"]), plot["question"], score))
    for number, (place, row) in enumerate(read_rows(find_file(folder, "qmsum.jsonl"))):
        text = "\n".join(
            f"{turn['speaker']}: {turn['content']}" for turn in field(row, place, ["meeting_transcripts"], list)
        )
        for query in field(row, place, ["general_query_list"], list)[:1]:
            meetings.append(Case("qmsum", str(number), text, query["query"], partial(_rouge, [query["answer"]])))
    for cases in (stories, meetings):
        yield from sorted(cases, key=lambda case: len(case.text))[:limit]


def planted_lists(tokenizer: Any, haystack: str, lengths: list[int], spacing: int, seed: int) -> Iterator[Case]:
    """Items at random places between sentences, one in every `spacing` tokens."""
    for length in lengths:
        text = first_tokens(tokenizer, _repeated(tokenizer, haystack, length), length)[0]
        for kind, (request, known, patterns) in _LISTS.items():
            rng, ends = random.Random(f"{seed} {length} {kind}"), [end for _, end in sentences(text)]
            absent = [item for item in known if item.lower() not in text.lower()]
            items = rng.sample(absent, min(len(absent), len(ends), max(1, length // spacing)))
            planted = text
            for item, place in zip(items, sorted(rng.sample(ends, len(items)), reverse=True), strict=True):
                planted = f"{planted[:place]} {rng.choice(patterns).format(item)}{planted[place:]}"
            yield Case(f"{length:,} tokens", kind, planted, request, partial(score_list, items))


def mentions(tokenizer: Any, haystack: str, tokens: int, limit: int | None) -> Iterator[Case]:
    """Common and rare words of the haystack. The right counts come from splitting it into words."""
    text = first_tokens(tokenizer, _repeated(tokenizer, haystack, tokens), tokens)[0]
    counts = Counter(word.strip("_") for word in re.split(r"\W+", text.lower()))
    ranked = [word for word, _ in counts.most_common() if len(word) > 3 and word.isalpha()]
    for word in [ranked[rank] for rank in (0, 10, 100, 300, 1000) if rank < len(ranked)][:limit]:
        question = f'How many times does the word "{word}" appear in the text?'
        yield Case(f"{tokens:,} tokens", word, text, question, partial(_score_count, counts[word], None))


def records(folder: Path, count: int, seed: int, limit: int | None) -> Iterator[Case]:
    """A sample of CLINC150's requests, one a line. The first half of the shuffled set is kept from tuning."""
    rows: list[Row] = [
        {name: field(row, place, [name]) for name in ("text", "domain")}
        for place, row in read_rows(find_file(folder, "clinc150.jsonl"))
    ]
    random.Random(0).shuffle(rows)
    rows = random.Random(seed).sample(kept := rows[: len(rows) // 2], min(count, len(kept)))
    text, counts = "\n".join(row["text"] for row in rows), Counter(row["domain"] for row in rows)
    for domain in sorted(counts)[:limit]:
        question = f"How many requests are about {_DOMAINS_IN_WORDS.get(domain, domain.replace('_', ' '))}?"
        yield Case("clinc150", domain, text, question, partial(_score_count, counts[domain], "estimate"))


def score_list(items: list[str], reply: str) -> Scores:
    """An entry is a line or what stands between commas. It is real if it names an item that was planted."""
    entries = [own for line in reply.splitlines() if not line.startswith("[") for own in line.split(",") if own.strip()]
    named = [{item for item in items if {*terms_of(item)} <= {*terms_of(entry)}} for entry in entries]
    return {"listed": len(set().union(*named)) / len(items), "real": sum(map(bool, named)) / max(1, len(named))}


def _score_count(right: int, must_say: str | None, reply: str) -> Scores:
    said = int(found[0].replace(",", "")) if (found := _NUMBER.search(reply)) else 0
    if must_say is None:
        return {"exact": float(said == right)}
    return {"relative_error": abs(said - right) / right, f"says_{must_say}": float(must_say in reply)}


def _rouge(references: list[str], reply: str) -> Scores:
    """F1 with stemming, against the best of the references, as both sets' authors report it."""
    from rouge_score.rouge_scorer import RougeScorer

    scores = RougeScorer(["rouge1", "rouge2", "rougeL"], use_stemmer=True).score_multi(references, reply)
    return {name: score.fmeasure for name, score in scores.items()}


def _repeated(tokenizer: Any, haystack: str, tokens: int) -> str:
    held = first_tokens(tokenizer, haystack, tokens)[1]
    return "\n\n".join([haystack] * (1 if held >= tokens else tokens // held + 1))
