"""Bytes to text. An encoding is taken only on evidence; a doubtful file is refused, never guessed."""

import codecs
import re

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
# What other code pages look like when read as Windows-1252.
_NOT_WESTERN = re.compile(
    r"[^\x00-\x7f\xa0–—…•]{4,}"  # a long run of accents
    r"|(?<=[^\W\d])[¢£¤¥¦§¨¬¯±³¶¸¹¼½¾ƒ‚ˆ˜‰](?=[^\W\d])"  # a symbol inside a word
    r"|(?<=[a-z])[À-ÖØ-Þ]"  # a capital after a small letter
    r"|(?<![A-Za-z])[À-ÿ]{2,}(?![A-Za-z])"  # a word of accents alone
    r"|[¡£][¡-¿]"  # the punctuation of GB18030
)
_WIDE_PUNCTUATION = re.compile("[“”‘’—…，。：；！？（）]")
_REMEDY = "Name the encoding, as in --encoding cp1252 or --encoding gb18030, or save it as UTF-8."


class BinaryFileError(InputError):
    """The bytes are not text in any encoding."""


def decode(data: bytes, name: str, encoding: str | None = None) -> str:
    """The text of `data`, with no byte order mark and with every line ending as a line feed."""
    encoding = marked_encoding(data) or encoding or _detect(data, name)
    _check_encoding(encoding)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        if _is_binary(data[:SAMPLE_BYTES].decode(encoding, errors="replace")):
            raise _binary_error(name) from None
        raise InputError(f"{name} is not valid {encoding} at byte {error.start:,}. {_REMEDY}") from None
    if _is_binary(text):
        raise _binary_error(name)
    # DOS editors end a file with Ctrl-Z.
    return text.removeprefix("\ufeff").removesuffix("\x1a").replace("\r\n", "\n").replace("\r", "\n")


def marked_encoding(data: bytes) -> str | None:
    """The encoding that a byte order mark names. The decoded text may still start with the mark."""
    return next((codec for mark, codec in _BYTE_ORDER_MARKS if data.startswith(mark)), None)


def is_utf8(data: bytes) -> bool:
    return b"\0" not in data and _decoded(data, "utf-8") is not None


def _check_encoding(encoding: str) -> None:
    """Python has codecs for other things too, such as host names. One for text gets past any byte."""
    try:
        b"\xff".decode(encoding, errors="replace")
    except (LookupError, ValueError):
        raise InputError(f"{encoding!r} is not a text encoding. Use a name such as utf-8, cp1252 or gb18030.") from None


def _detect(data: bytes, name: str) -> str:
    if b"\0" in data:
        _refuse_stray_zeros(data, name)
        return _unmarked_utf16(data, name)
    if is_utf8(data):
        return "utf-8"
    if _is_binary(data[:SAMPLE_BYTES].decode("latin-1")):
        raise _binary_error(name)
    if _is_mostly_utf8(data):
        return "utf-8"  # so that the damaged byte is reported
    western, chinese = _looks_western(data), _looks_chinese(data)
    if western == chinese:
        raise InputError(f"The encoding of {name} is ambiguous: it is not UTF-8, and has no byte order mark. {_REMEDY}")
    return "cp1252" if western else "gb18030"


def _refuse_stray_zeros(data: bytes, name: str) -> None:
    """A log that was cut by a crash is text but for a few zero bytes."""
    rest = data.replace(b"\0", b"")
    if len(rest) > 0.95 * len(data) and is_utf8(rest) and not _is_binary(rest[:SAMPLE_BYTES].decode(errors="ignore")):
        line = data.count(b"\n", 0, data.index(b"\0")) + 1
        raise BinaryFileError(
            f"{name} has a zero byte on line {line:,}, as binary files do. If it is text, remove its zero bytes; "
            "if it is UTF-16, pass --encoding utf-16-le or --encoding utf-16-be."
        )


def _unmarked_utf16(data: bytes, name: str) -> str:
    """ASCII characters, line ends at least, put their zero byte on one side of each pair."""
    sample = data[:SAMPLE_BYTES]
    lean = (sample[1::2].count(0) - sample[0::2].count(0)) / len(sample)
    texts = {encoding: _decoded(data, encoding) for encoding in ("utf-16-le", "utf-16-be")}
    readable = {encoding: text for encoding, text in texts.items() if text is not None and not _is_binary(text)}
    if abs(lean) > 1 / 4 and (encoding := "utf-16-le" if lean > 0 else "utf-16-be") in readable:
        return encoding
    if any("".join(text[:SAMPLE_BYTES].split()).isprintable() for text in readable.values()):
        raise InputError(
            f"{name} holds zero bytes: it is a binary file, or UTF-16 with no byte order mark. "
            "If it is text, pass --encoding utf-16-le or --encoding utf-16-be."
        )
    raise _binary_error(name)


def _is_mostly_utf8(data: bytes) -> bool:
    text = data.decode("utf-8", errors="replace")
    damaged = text.count("\ufffd")
    return _count_non_ascii(text) - damaged >= damaged


def _looks_western(data: bytes) -> bool:
    text = _decoded(data, "cp1252")
    return text is not None and sum(map(len, _NOT_WESTERN.findall(text))) <= _count_non_ascii(text) / 20


def _looks_chinese(data: bytes) -> bool:
    """Korean, Japanese and Big5 text often decode as GB18030 too; a statistical detector tells them apart."""
    text = _decoded(data, "gb18030")
    if text is None:
        return False
    start = re.search(r"[\u4e00-\u9fff]{2}", text)
    if start is None:  # English typed on a Chinese system
        return len(_WIDE_PUNCTUATION.findall(text)) > _count_non_ascii(text) / 2
    sample = re.sub(r"[\x00-\x7f]{2,}", " ", text[start.start() : start.start() + SAMPLE_BYTES])
    from charset_normalizer import from_bytes  # Slow to import, and seldom needed.

    best = from_bytes(
        sample.encode("gb18030"), cp_isolation=["gb18030", "big5", "cp949", "euc_jp", "cp932", "cp1251"]
    ).best()
    return best is not None and best.encoding == "gb18030"


def _decoded(data: bytes, encoding: str) -> str | None:
    try:
        return data.decode(encoding)
    except UnicodeDecodeError:
        return None


def _count_non_ascii(text: str) -> int:
    return len(text) - len(text.encode("ascii", errors="ignore"))


def _is_binary(text: str) -> bool:
    sample = text[:SAMPLE_BYTES]
    return "\0" in text or len(_CONTROL.findall(sample)) > len(sample) / 50


def _binary_error(name: str) -> BinaryFileError:
    return BinaryFileError(f"{name} is a binary file, not text. Export it as plain text or PDF, and pass that.")
