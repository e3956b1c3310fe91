"""The results file of the benchmark of whole-text questions."""

from benchmark.journal import BaseJournal


class Journal(BaseJournal):
    file_name = "whole.jsonl"
    format_version = 1
    key_fields = {"task": str, "set": str, "method": str, "case": str}
    result_fields = {"case": {"question": str, "reply": str, "scores": dict, "cpu_seconds": int | float}}
