"""How a task is put to the model: its template, its answer limit and its decoding rules."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmark.suites.tasks import Task
from infllm_plus.errors import InputError
from infllm_plus.files.json_files import digest, open_text, read_json

PROTOCOLS = ("official", "infllm")

_FIELD = re.compile(r"\{(\w+)\}|\$(DOC|Q|C_[A-D])\$")

# Where the protocol of thunlp/InfLLM (commit 12b7079) departs from InfiniteBench's gpt4 prompts and its limits.
_INFLLM_EDITS = {
    "kv_retrieval": (r"specified key", "specified key {key}"),
    "longbook_qa_eng": (r"Be very concise\.$", "Please answer as short as possible. The answer is:"),
    "code_debug": (
        r"You should first find .* give me your answer(.*)$",
        r"Give me your answer\1 Your answer MUST be chosen from one of the four options without any explanation. "
        "If you cannot determine answers accurately, you also MUST provide the answer you think is most likely. "
        "Absolutely do not say you do not know or you need more information.",
    ),
}
_INFLLM_LIMITS = {"kv_retrieval": 100, "longbook_sum_eng": 1536, "math_calc": 64000}
_INFLLM_USUAL_LIMIT = 32


@dataclass(frozen=True)
class Recipe:
    prompt_set: str
    template: str
    max_new_tokens: int
    chat: bool
    temperature: float = 0.0
    stop_at_newline: bool = False
    min_new_tokens: int = 0

    def fill(self, fields: dict[str, str]) -> str:
        """One pass over the template, so that braces and markers in a document stay text."""
        try:
            return _FIELD.sub(lambda found: fields[found[1] or found[2]], self.template)
        except KeyError as error:
            raise InputError(f"The template asks for {error}, but rows have only {list(fields)}. Fix it.") from None

    def describe(self) -> dict[str, Any]:
        settings = {name: value for name, value in vars(self).items() if name != "template"}
        return settings | {"template_sha256": digest(self.template)}


def load_recipe(task: Task, protocol: str, templates: Path, limits: Path | None = None) -> Recipe:
    if limits is None:
        with open_text(templates) as file:
            return Recipe("longbench_v2/0shot", file.read(), 128, chat=True, temperature=0.1)
    limit = _entry(limits, int, task.base_name)
    if task.is_longbench:
        samsum = task.base_name == "samsum"
        return Recipe(
            "longbench",
            _entry(templates, str, task.base_name),
            limit,
            chat=task.category not in ("Few-shot", "Code"),
            stop_at_newline=samsum,
            min_new_tokens=int(samsum and protocol == "official"),
        )
    if protocol == "official":
        template = _entry(templates, str, "yarn_mistral_templates", task.name)
        return Recipe("infinitebench/yarn_mistral", template, limit, chat=False)
    template = _entry(templates, str, "gpt4_templates", task.name)
    if task.name in _INFLLM_EDITS:
        template, edits = re.subn(*_INFLLM_EDITS[task.name], template)
        if edits != 1:
            raise InputError(f"{templates} lacks the official {task.name} prompt, which InfLLM edits. Download it.")
    return Recipe("infinitebench/infllm", template, _INFLLM_LIMITS.get(task.name, _INFLLM_USUAL_LIMIT), chat=True)


def _entry(path: Path, kind: type, *keys: str) -> Any:
    value = read_json(path)
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    if type(value) is not kind or not value or (isinstance(value, int) and value < 0):
        raise InputError(f"{path} has no usable entry for {'/'.join(keys)}. Delete the file to download it again.")
    return value
