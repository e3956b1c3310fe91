"""Files as people have them, read as text. Nothing here imports torch."""

from infllm_plus.files.reading import STANDARD_INPUT, Source, check_question, check_text, read_files, read_text

__all__ = ["STANDARD_INPUT", "Source", "check_question", "check_text", "read_files", "read_text"]
