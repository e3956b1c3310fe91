"""Bytes to text, in the encoding that the user names or chardet finds."""

import json
import re
import warnings

from infllm_plus.errors import InputError

_SAMPLE = 1 << 16
_WITH_BYTE_ORDER_MARK = ("utf-8-sig", "utf-16", "utf-32")
_DECLARED = 0.94  # chardet is surer than this of an encoding that the file names itself, as a web page does.
_CONTROL = re.compile(r"[\x00-\x06\x0e-\x19\x1c-\x1f]")
_REMEDY = "Name the encoding, as in --encoding cp1252 or --encoding gb18030, or save it as UTF-8."


class BinaryFileError(InputError):
    """The bytes are not text in any encoding."""


def decode(data: bytes, name: str, encoding: str | None = None, keeps_utf8: bool = False) -> str:
    """The text of `data`, with no byte order mark and with every line ending as a line feed.

    A byte order mark overrules `encoding`. With `keeps_utf8` so does UTF-8, for an encoding named for other inputs.
    """
    import chardet

    found: str
    remedy, confidence = _REMEDY, 1.0
    if chardet.__version__.startswith("6."):  # lm-eval installs this version, which can take UTF-8 for a code page.
        found, remedy = json.detect_encoding(data), f"{_REMEDY} To have it detected: pip install --upgrade chardet"
        keeps_utf8 = keeps_utf8 and not _bad_utf8_bytes(data)
    else:  # HZ and UTF-7 are written in ASCII, and source code can look like them.
        result = chardet.detect(data, max_bytes=len(data) + 1, exclude_encodings=["hz", "utf-7"])
        found, confidence = result["encoding"] or "utf-8", result["confidence"]
    is_guess = not (encoding or found.lower().startswith(("utf", "ascii")) or confidence > _DECLARED)
    if not encoding or found.lower() in _WITH_BYTE_ORDER_MARK or (keeps_utf8 and found == "utf-8"):
        encoding = found
    try:
        b"\xff".decode(encoding, errors="replace")  # Python has codecs for other things too, such as host names.
    except (LookupError, ValueError):
        raise InputError(f"{encoding!r} is not a text encoding. Use a name such as utf-8, cp1252 or gb18030.") from None
    if is_guess and 0 < _bad_utf8_bytes(data) <= len(re.sub(r"[\0-\x7f]+", "", data.decode(errors="ignore"))):
        encoding = "utf-8"  # It is UTF-8 with a few bad bytes. Refusing it beats garbling all of its other letters.
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        _refuse_binary(data[:_SAMPLE].decode(encoding, errors="replace"), name)
        raise InputError(f"{name} is not valid {encoding} at byte {error.start:,}. {remedy}") from None
    _refuse_binary(text, name)
    if is_guess:
        warnings.warn(
            f"{name} is not UTF-8, and was read as {encoding}. If that is wrong, pass --encoding.", stacklevel=2
        )
    # DOS editors end a file with Ctrl-Z.
    return text.removeprefix("\ufeff").removesuffix("\x1a").replace("\r\n", "\n").replace("\r", "\n")


def _bad_utf8_bytes(data: bytes) -> int:
    return len(data) - len(data.decode(errors="ignore").encode())


def _refuse_binary(text: str, name: str) -> None:
    sample, zero = text[:_SAMPLE], text.find("\0")
    if zero >= 0 or len(_CONTROL.findall(sample)) > len(sample) / 50:
        line = text.count("\n", 0, zero) + 1
        raise BinaryFileError(
            f"{name} is a binary file, not text{f': it has a zero byte on line {line:,}' if zero >= 0 else ''}. "
            "Export it as plain text or PDF. If it is UTF-16, pass --encoding utf-16-le or --encoding utf-16-be."
        )
