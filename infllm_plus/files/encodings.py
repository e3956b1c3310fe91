"""Bytes to text: by a byte order mark, as UTF-8, or in the encoding that chardet finds."""

import codecs
import re
import warnings

from infllm_plus.errors import InputError

SAMPLE_BYTES = 1 << 16

# UTF-32's little-endian mark starts with UTF-16's, so it goes first.
_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8"),
    ("\ufeff".encode("gb18030"), "gb18030"),
)
_CONTROL = re.compile(r"[\x00-\x06\x0e-\x19\x1c-\x1f]")
_REMEDY = "Name the encoding, as in --encoding cp1252 or --encoding gb18030, or save it as UTF-8."


class BinaryFileError(InputError):
    """The bytes are not text in any encoding."""


def decode(data: bytes, name: str, encoding: str | None = None) -> str:
    """The text of `data`, with no byte order mark and with every line ending as a line feed."""
    known = marked_encoding(data) or encoding or ("utf-8" if is_utf8(data, may_be_damaged=True) else None)
    if known is None:
        import chardet

        # Zero bytes mean UTF-16 or a binary file, and the start tells which.
        encoding = chardet.detect(data, max_bytes=SAMPLE_BYTES if b"\0" in data else len(data))["encoding"]
    encoding = known or encoding or "utf-8"
    try:
        b"\xff".decode(encoding, errors="replace")  # Python has codecs for other things too, such as host names.
    except (LookupError, ValueError):
        raise InputError(f"{encoding!r} is not a text encoding. Use a name such as utf-8, cp1252 or gb18030.") from None
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        _refuse_binary(data[:SAMPLE_BYTES].decode(encoding, errors="replace"), name)
        raise InputError(f"{name} is not valid {encoding} at byte {error.start:,}. {_REMEDY}") from None
    _refuse_binary(text, name)
    if known is None and not encoding.lower().startswith("utf"):
        warnings.warn(
            f"{name} is not UTF-8, and was read as {encoding}. If that is wrong, pass --encoding.", stacklevel=2
        )
    # DOS editors end a file with Ctrl-Z.
    return text.removeprefix("\ufeff").removesuffix("\x1a").replace("\r\n", "\n").replace("\r", "\n")


def marked_encoding(data: bytes) -> str | None:
    """The encoding that a byte order mark names. The decoded text may still start with the mark."""
    return next((codec for mark, codec in _BYTE_ORDER_MARKS if data.startswith(mark)), None)


def is_utf8(data: bytes, may_be_damaged: bool = False) -> bool:
    """Damaged UTF-8 has no more bad bytes than good characters beyond ASCII. A detector takes it for a code page."""
    if b"\0" in data:
        return False
    good = data.decode(errors="ignore")
    return len(data) - len(good.encode()) <= may_be_damaged * (len(good) - len(good.encode("ascii", errors="ignore")))


def _refuse_binary(text: str, name: str) -> None:
    sample, zero = text[:SAMPLE_BYTES], text.find("\0")
    if zero >= 0 or len(_CONTROL.findall(sample)) > len(sample) / 50:
        line = text.count("\n", 0, zero) + 1
        raise BinaryFileError(
            f"{name} is a binary file, not text{f': it has a zero byte on line {line:,}' if zero >= 0 else ''}. "
            "Export it as plain text or PDF. If it is UTF-16, pass --encoding utf-16-le or --encoding utf-16-be."
        )
