"""Files as people have them, read as text. Nothing here imports torch."""

from infllm_plus.files.reading import Source, read_files, read_text

__all__ = ["Source", "read_files", "read_text"]
