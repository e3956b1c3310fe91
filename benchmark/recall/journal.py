"""The recall benchmark's results file."""

from benchmark.journal import BaseJournal
from infllm_plus.errors import InputError


class Journal(BaseJournal):
    file_name = "recall.jsonl"
    format_version = 1
    key_fields = {"method": str, "task": str, "length": int | None, "index": int}
    result_fields = {
        "reply": {"depth": int | float, "score": int | float, "selected": int | float | None},
        "losses": {"losses": list, "ending": str, "continuation": str},
        "reading": {"notes": list},
    }

    def check_questions(self, asked: dict[tuple[str, int], str]) -> None:
        """Refuse to pair replies to two wordings. `asked` holds each question by its task and index."""
        for reply in self.results("reply"):
            wanted = asked.get((reply["task"], reply["index"]))
            if wanted and reply.get("question", wanted) != wanted:
                raise InputError(
                    f"{self.path} holds a reply to {reply['question']!r}, where {reply['task']} now asks {wanted!r}. "
                    "Use another --output_dir_path."
                )
