"""The text of a PDF, page by page."""

import io
import re
import warnings
from collections.abc import Iterator

from infllm_plus.errors import InputError, MissingDependencyError

MAX_PAGES = 20_000
_INSTALL = 'pip install "pypdf[crypto]"'


class NoTextLayerError(InputError):
    """The PDF is a scan or a figure."""


def is_pdf(data: bytes) -> bool:
    """Some web servers put blank lines or a byte order mark in front."""
    return re.match(rb"(\xef\xbb\xbf)?\s*%PDF-", data[:1024]) is not None


def read_pages(data: bytes, name: str) -> Iterator[str]:
    blank, page = [], 0
    for page, text in enumerate(_extract(data[data.index(b"%PDF-") :], name), start=1):
        # A font's broken character map can yield NULs and lone surrogates, which no tokenizer takes.
        text = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace").replace("\0", "\ufffd")
        if not text.strip():
            blank.append(page)
        yield re.sub(r"\r\n?", "\n", text)
    if len(blank) == page:
        raise NoTextLayerError(f"{name} has no text layer; it may be a scan. Run OCR on it first.")
    if blank:
        warnings.warn(
            f"{name} has no text on {len(blank)} of its {page} pages, the first being page {blank[0]}. "
            "If they are scans, run OCR on it.",
            stacklevel=2,
        )


def _extract(data: bytes, name: str) -> Iterator[str]:
    try:
        import pypdf
    except ImportError:
        raise MissingDependencyError(f"{name} is a PDF, which needs pypdf: {_INSTALL}") from None

    try:
        pages = pypdf.PdfReader(io.BytesIO(data)).pages
        if (count := len(pages)) <= MAX_PAGES:
            yield from (page.extract_text() for page in pages)
    except pypdf.errors.FileNotDecryptedError:
        raise InputError(f"{name} is protected by a password. Save a copy without it, and pass that.") from None
    except pypdf.errors.DependencyError as error:  # Even a PDF that only forbids editing is encrypted.
        raise MissingDependencyError(f"{name} needs another package ({error}): {_INSTALL}") from None
    except Exception as error:  # a damaged file can fail anywhere in the parser
        raise InputError(f"{name} could not be read as a PDF ({error}). Export it again, or as plain text.") from error
    if count > MAX_PAGES:
        raise InputError(f"{name} has more than the limit of {MAX_PAGES:,} pages. Split it into parts.")
