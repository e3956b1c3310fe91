"""The score of one row, as the official programs give it.

InfLLM's own InfiniteBench scorer is left out: it guesses on code_debug, and mis-scores the book and dialogue tasks.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from benchmark.scoring import choices, matching, overlap
from benchmark.suites.tasks import Task
from infllm_plus.files.json_files import Row

LONGBENCH_SCORER = "THUDM/LongBench 2e00731"
INFINITEBENCH_SCORERS = {"2024_09": "OpenBMB/InfiniteBench 51d9b37", "2024_06": "OpenBMB/InfiniteBench 88b3daa"}

# A row scores by the answer that suits its prediction best.
_BY_BEST_ANSWER: dict[str, Callable[[str, Any], float]] = {
    metric.__name__: metric
    for metric in (
        overlap.word_f1,
        overlap.chinese_word_f1,
        overlap.character_f1,
        overlap.rouge_l,
        overlap.chinese_rouge_l,
        overlap.rouge_lsum,
        overlap.edit_similarity,
        matching.number_share,
    )
}
_BY_FIRST_ANSWER: dict[str, Callable[[str, Any], bool]] = {
    "first_digits": matching.first_digits,
    "whole_word": matching.whole_word,
    "last_integer": matching.last_integer,
    "first_number": matching.first_number,
    "stated_letter": choices.stated_letter,
}


@dataclass(frozen=True)
class Scorer:
    infinitebench: str = "2024_09"
    math_calc_skip_first: bool = False

    def describe(self, task: Task) -> str:
        if task.suite != "infinitebench":
            return LONGBENCH_SCORER
        skips = task.name == "math_calc" and self.math_calc_skip_first
        return INFINITEBENCH_SCORERS[self.infinitebench] + (", first number skipped" if skips else "")

    def score(self, task: Task, prediction: str, label: Row) -> float:
        """From 0 to 1."""
        answers, june = label["answers"], self.infinitebench == "2024_06"
        if task.category == "Few-shot":
            prediction = prediction.lstrip("\n").partition("\n")[0]
        match task.metric:
            case "class":
                return max(matching.class_share(prediction, answer, label["all_classes"]) for answer in answers)
            case "book_choice":
                return float(choices.book_choice(prediction, answers[0], answers[1], june))
            case "function_choice":
                return float(choices.function_choice(prediction, answers[0], answers[1], june))
            case "character_name":
                return float(matching.character_name(prediction, answers, june))
            case "number_prefix":
                return matching.number_prefix(prediction, answers, self.math_calc_skip_first)
            case metric if metric in _BY_FIRST_ANSWER:
                return float(_BY_FIRST_ANSWER[metric](prediction, answers[0]))
        return float(max(_BY_BEST_ANSWER[task.metric](prediction, answer) for answer in answers))
