"""Every task, and the names that stand for several."""

from dataclasses import dataclass, replace

from infllm_plus.errors import InputError


@dataclass(frozen=True)
class Task:
    name: str
    suite: str
    category: str
    metric: str
    languages: tuple[str, ...] = ("en",)

    @property
    def base_name(self) -> str:
        """An E set shares the prompt and the limit of the task it was resampled from."""
        return self.name.removesuffix("_e")

    @property
    def is_longbench(self) -> bool:
        return self.suite in ("longbench", "longbench_e")

    @property
    def data_file(self) -> str:
        """Where its rows lie in a data folder."""
        if self.suite == "longbench_v2":
            return "longbench/v2/data.json"
        return f"{self.suite.removesuffix('_e')}/{self.name}.jsonl"


_ZH = ("zh",)
_LONGBENCH = [
    Task("narrativeqa", "longbench", "Single-doc QA", "word_f1"),
    Task("qasper", "longbench", "Single-doc QA", "word_f1"),
    Task("multifieldqa_en", "longbench", "Single-doc QA", "word_f1"),
    Task("multifieldqa_zh", "longbench", "Single-doc QA", "chinese_word_f1", _ZH),
    Task("hotpotqa", "longbench", "Multi-doc QA", "word_f1"),
    Task("2wikimqa", "longbench", "Multi-doc QA", "word_f1"),
    Task("musique", "longbench", "Multi-doc QA", "word_f1"),
    Task("dureader", "longbench", "Multi-doc QA", "chinese_rouge_l", _ZH),
    Task("gov_report", "longbench", "Summary", "rouge_l"),
    Task("qmsum", "longbench", "Summary", "rouge_l"),
    Task("multi_news", "longbench", "Summary", "rouge_l"),
    Task("vcsum", "longbench", "Summary", "chinese_rouge_l", _ZH),
    Task("trec", "longbench", "Few-shot", "class"),
    Task("triviaqa", "longbench", "Few-shot", "word_f1"),
    Task("samsum", "longbench", "Few-shot", "rouge_l"),
    Task("lsht", "longbench", "Few-shot", "class", _ZH),
    Task("passage_count", "longbench", "Synthetic", "number_share"),
    Task("passage_retrieval_en", "longbench", "Synthetic", "number_share"),
    Task("passage_retrieval_zh", "longbench", "Synthetic", "number_share", _ZH),
    Task("lcc", "longbench", "Code", "edit_similarity", ("en", "zh")),
    Task("repobench-p", "longbench", "Code", "edit_similarity", ("en", "zh")),
]
_LONGBENCH_E = [
    replace(task, name=f"{task.name}_e", suite="longbench_e", languages=("en",))
    for task in _LONGBENCH
    if "en" in task.languages and task.name not in ("narrativeqa", "musique", "qmsum")
]
_INFINITEBENCH = [
    Task("passkey", "infinitebench", "Retrieval", "first_digits"),
    Task("number_string", "infinitebench", "Retrieval", "first_digits"),
    Task("kv_retrieval", "infinitebench", "Retrieval", "whole_word"),
    Task("longbook_sum_eng", "infinitebench", "Novel", "rouge_lsum"),
    Task("longbook_qa_eng", "infinitebench", "Novel", "word_f1"),
    Task("longbook_qa_chn", "infinitebench", "Novel", "character_f1", _ZH),
    Task("longbook_choice_eng", "infinitebench", "Novel", "book_choice"),
    Task("longdialogue_qa_eng", "infinitebench", "Dialogue", "character_name"),
    Task("code_debug", "infinitebench", "Code", "function_choice"),
    Task("code_run", "infinitebench", "Code", "last_integer"),
    Task("math_find", "infinitebench", "Math", "first_number"),
    Task("math_calc", "infinitebench", "Math", "number_prefix"),
]
_LONGBENCH_V2 = Task("longbench_v2", "longbench_v2", "Multiple choice", "stated_letter")

TASKS = {task.name: task for task in [*_LONGBENCH, *_LONGBENCH_E, _LONGBENCH_V2, *_INFINITEBENCH]}
GROUPS = {
    "longbench": _LONGBENCH,
    "longbench_en": [task for task in _LONGBENCH if "en" in task.languages],
    "longbench_qa": [task for task in _LONGBENCH if "en" in task.languages and task.category.endswith("QA")],
    "longbench_e": _LONGBENCH_E,
    "infinitebench": _INFINITEBENCH,
    "all": list(TASKS.values()),
}
KNOWN_TASKS = f"The tasks are: {', '.join(TASKS)}."


def parse_tasks(names: str) -> list[Task]:
    """Tasks and groups, separated by commas."""
    tasks: list[Task] = []
    for name in split_names(names) or [names]:
        if name not in TASKS and name not in GROUPS:
            raise InputError(f"Unknown task {name!r}. {KNOWN_TASKS} These name several: {', '.join(GROUPS)}.")
        tasks += GROUPS.get(name) or [TASKS[name]]
    return list(dict.fromkeys(tasks))


def split_names(names: str) -> list[str]:
    return names.replace(",", " ").split()
