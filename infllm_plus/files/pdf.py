"""The text of a PDF, page by page."""

import io

from infllm_plus.errors import InputError, MissingDependencyError


def is_pdf(data: bytes) -> bool:
    return data.startswith(b"%PDF-")


def read_pages(data: bytes, name: str) -> list[str]:
    try:
        import pypdf
    except ImportError:
        raise MissingDependencyError(f"{name} is a PDF, which needs pypdf: pip install 'infllm-plus[pdf]'") from None

    try:
        pages = [page.extract_text() for page in pypdf.PdfReader(io.BytesIO(data)).pages]
    except pypdf.errors.FileNotDecryptedError:
        raise InputError(f"{name} is protected by a password. Save a copy without it, and pass that.") from None
    except Exception as error:  # a damaged file can fail anywhere in the parser
        raise InputError(f"{name} could not be read as a PDF ({error}). Export it again, or as plain text.") from error
    if not any(page.strip() for page in pages):
        raise InputError(f"{name} has no text layer; it may be a scan. Run OCR on it first.")
    # A font's broken character map can yield lone surrogates, which no tokenizer takes.
    return [page.encode("utf-16", "surrogatepass").decode("utf-16", "replace") for page in pages]
