"""The questions benchmark's results file.

Beside the fields that are checked below, a reading has its `retrieval_heads`, and a question its `answers` and `reply`.
"""

from benchmark.journal import BaseJournal

_NUMBER = int | float


class Journal(BaseJournal):
    file_name = "questions.jsonl"
    format_version = 1
    # A reading has no index. A window is a baseline's, in tokens.
    key_fields = {"set": str, "method": str, "window": int | None, "text": int, "index": int | None}
    result_fields = {
        "question": {"question": str, "scores": dict, "first_passage_characters": int | None, "seconds": _NUMBER},
        "reading": {"tokens": int, "seconds": _NUMBER, "stored_bytes": int, "index_bytes": int},
    }
