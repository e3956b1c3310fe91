"""Files as people have them, read as text. Nothing here imports torch."""

from infllm_plus.files.reading import STANDARD_INPUT, check_question, check_text, read_files, read_text
from infllm_plus.files.source import Source

__all__ = ["STANDARD_INPUT", "Source", "check_question", "check_text", "read_files", "read_text"]
