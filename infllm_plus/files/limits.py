"""How large an input may be. Each limit is checked before the work that it bounds."""

from infllm_plus.errors import InputError

MAX_FILE_BYTES = 256 << 20
MAX_MARKUP_BYTES = 32 << 20  # Unpacked, and without pictures.
MAX_CHARACTERS = 64_000_000
MAX_CELLS = 4_000_000
MAX_PAGES = 20_000
MAX_FILES = 10_000


def check_length(characters: int, name: str) -> None:
    if characters > MAX_CHARACTERS:
        raise InputError(f"{name} is longer than the limit of {MAX_CHARACTERS:,} characters. Split it into parts.")


def check_markup(size: int, name: str) -> None:
    if size > MAX_MARKUP_BYTES:
        raise InputError(f"{name} holds more than the limit of {MAX_MARKUP_BYTES >> 20} MiB of markup. Split it.")


def check_cells(cells: int, name: str) -> None:
    if cells > MAX_CELLS:
        raise InputError(f"{name} has a table past the limit of {MAX_CELLS:,} cells. Split it.")
