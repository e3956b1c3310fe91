"""The figures of a run, and how they compare."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import median

from benchmark.markdown import markdown_table
from benchmark.speed.figures import NOT_MEASURED, least
from benchmark.speed.peers.engines import FLOAT32, INT8, LLAMA_CPP, PACKAGES, Generated
from benchmark.speed.report import show_number


@dataclass
class Result:
    """`plain` and `answers` have one entry for each round."""

    name: str
    threads: int
    plain: list[Generated] = field(default_factory=list)
    answers: list[Generated] = field(default_factory=list)

    def seconds(self, clock: str) -> tuple[float, float, float]:
        """For a prompt up to its first token, and for each later token: medians. For a whole answer: the mean."""
        plain, answers = ([getattr(own, clock) for own in kind] for kind in (self.plain, self.answers))
        prompt = median(moments[0] for moments in plain)
        token = median((moments[-1] - moments[0]) / (len(moments) - 1) for moments in plain)
        return prompt, token, sum(moments[-1] for moments in answers) / len(answers) if answers else NOT_MEASURED


def tables(results: Sequence[Result], prompt_tokens: int, clock: str) -> str:
    figures, ratios = [], []
    for threads in dict.fromkeys(result.threads for result in results):
        alike = {result.name: result for result in results if result.threads == threads}
        for name, result in alike.items():
            prompt, token, answer = result.seconds(clock)
            shown = map(show_number, (prompt_tokens / prompt, 1000 * token, answer))
            figures.append([str(threads), name, *shown, _agreement(result, alike.get(FLOAT32))])
        if INT8 in alike:
            ratios.append([str(threads), *map(show_number, _ratios({n: r.seconds(clock) for n, r in alike.items()}))])
    header = ["threads", "contender", "prompt tokens/s", "ms a token", "whole answer s", "tokens as in float32"]
    compared = [
        "prompt: speed / float32",
        "/ the faster peer",
        "token: time / llama.cpp",
        "answer: time / the faster peer",
    ]
    return f"{markdown_table(header, figures)}\n\n{markdown_table(['threads', *compared], ratios)}"


def _ratios(seconds: dict[str, tuple[float, float, float]]) -> list[float]:
    def best(names: Sequence[str], phase: int) -> float:
        return least(seconds[name][phase] for name in names if name in seconds)

    (prompt, token, answer), peers = seconds[INT8], list(PACKAGES)
    return [best([FLOAT32], 0) / prompt, best(peers, 0) / prompt, token / best([LLAMA_CPP], 1), answer / best(peers, 2)]


def _agreement(result: Result, exact: Result | None) -> str:
    """How many tokens came before the first that differs, in all rounds. With wrong weights it would be none."""
    if exact is None:
        return ""
    same = 0
    for own, expected in zip(result.plain, exact.plain, strict=True):
        pairs = list(zip(own.tokens, expected.tokens, strict=True))
        same += next((place for place, (found, wanted) in enumerate(pairs) if found != wanted), len(pairs))
    return f"{same} of {sum(len(own.tokens) for own in exact.plain)}"
