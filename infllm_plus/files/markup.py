"""Web pages, notebooks, books and word processors' files as their text, through pandoc.

RTF alone goes through striprtf, since pandoc takes every code page in it for Windows-1252.
"""

import codecs
import email
import email.policy
import html
import io
import re
import subprocess
import warnings
import zipfile
from pathlib import Path
from typing import Any

from infllm_plus.errors import InputError, MissingDependencyError, first_line
from infllm_plus.files.encodings import decode, is_utf8

MAX_MARKUP_BYTES = 32 << 20
MAX_HEAP = "4g"  # Dense HTML takes pandoc 300 times its size.
MAX_SECONDS = 300
INSTALL = "pip install pypandoc-binary striprtf"
ARCHIVES = ("docx", "odt", "epub")

_SUFFIXES = {
    **{f".{kind}": kind for kind in ("html", "mhtml", "ipynb", *ARCHIVES)},
    ".htm": "html",
    ".xhtml": "html",
    ".mht": "mhtml",
}
# For a pipe, and for a file saved under another ending.
_OPENINGS = {
    "html": re.compile(r"\s*(<\?xml[^>]*>\s*)?(<!--[^>]*>\s*)*(<!doctype html|<html[\s>])", re.IGNORECASE),
    "rtf": re.compile(r"\s*\{\\rtf"),
    "ipynb": re.compile(r'\s*\{\s*("cells"\s*:\s*\[\s*\{\s*"(attachments|cell_type)"|"nbformat"\s*:)'),
}
# With native_divs, pandoc drops all that lies outside <main>. Without raw_html, it tries to fetch each <iframe>.
_READERS = {"html": "html-native_divs+raw_html", "ipynb": "ipynb+markdown_in_html_blocks"}
_SUPERSETS = {"ascii": "cp1252", "iso8859-1": "cp1252", "gb2312": "gb18030", "gbk": "gb18030", "shift_jis": "cp932"}
_FILTER = Path(__file__).with_name("plain_text.lua")
# The parts of a DOCX or ODT file that hold text, and a run of text in them.
_TEXT_PART = re.compile(r"word/(document|header|footer|comments|footnotes|endnotes)\d*\.xml|(content|styles)\.xml")
_TEXT_RUN = re.compile(r"(?:<w:t(?: [^<>]*)?|</?text:[^<>]*)>([^<]+)")
_WORD = re.compile(r"[^\W\d_]{3,}")


def kind_of(path: str, opening: str = "") -> str | None:
    """The format of a file with this name, whose text starts with `opening`; None for plain text."""
    by_opening = (kind for kind, pattern in _OPENINGS.items() if pattern.match(opening, endpos=4096))
    return _SUFFIXES.get(Path(path).suffix.lower()) or next(by_opening, None)


def declared_encoding(data: bytes) -> str | None:
    """The one that a web page names for itself, as a browser takes it."""
    found = re.search(rb"""(?i)<(?:meta\s[^<>]*charset|\?xml\s[^<>]*encoding)\s*=\s*["']?([\w-]+)""", data[:4096])
    try:
        name = codecs.lookup(found[1].decode()).name if found else None
    except LookupError:
        return None
    # A declaration that can be read as ASCII is not in UTF-16, and one of UTF-8 is often a template's.
    return None if name is None or name.startswith("utf") else _SUPERSETS.get(name, name)


def to_text(data: bytes, kind: str, name: str) -> str:
    """`data` is one of the `ARCHIVES`, or else UTF-8."""
    try:
        import pypandoc
        from striprtf.striprtf import rtf_to_text

        pandoc = pypandoc.get_pandoc_path()
    except (ImportError, OSError):
        raise MissingDependencyError(f"Reading {name} as its text needs the markup extra: {INSTALL}") from None
    if kind == "rtf":
        if re.search(rb"\\(footnote|annotation|(header|footer)[lrf]?)\b", data):
            warnings.warn(f"{name} has page headers, footnotes or comments, which are not read.", stacklevel=2)
        try:  # Characters beyond 16 bits come as two halves.
            return rtf_to_text(data.decode()).encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        except (ValueError, LookupError) as error:
            raise _unreadable(name, kind, str(error)) from error
    if kind == "mhtml":
        data, kind = _page_of(data, name), "html"
    words = _words_of_archive(data, kind, name) if kind in ARCHIVES else []
    if kind == "html":  # Pictures take most of a page that was saved as one file.
        data = re.sub(rb"""(?<=["'(])data:[\w/+.-]+;base64,[\w+/=]+""", b"", data)
        data = re.sub(rb"(?i)<(/?)textarea\b", rb"<\1pre", data)  # pandoc would drop what it holds.
        _check_size(len(data), name)
    # pypandoc's own calls take no binary input and no time limit. The sandbox keeps pandoc from files and the network.
    command = [pandoc, "+RTS", f"-M{MAX_HEAP}", "-RTS", "--sandbox", "--quiet", "--from", _READERS.get(kind, kind)]
    command += ["--to=plain", "--wrap=none", "--eol=lf", "--preserve-tabs", "--ipynb-output=all", f"-L{_FILTER}"]
    try:
        done = subprocess.run(command, input=data, capture_output=True, timeout=MAX_SECONDS)
    except subprocess.TimeoutExpired:
        raise _unreadable(name, kind, f"it took over the limit of {MAX_SECONDS} seconds") from None
    if done.returncode:
        raise _unreadable(name, kind, done.stderr.decode(errors="replace"))
    text = done.stdout.decode(errors="replace").replace("\0", "\ufffd")
    _warn_of_missing(words, text, name)
    return text


def _page_of(data: bytes, name: str) -> bytes:
    """A browser's "single file" is an e-mail that holds the page and its pictures."""
    page: Any = email.message_from_bytes(data, policy=email.policy.default).get_body(("html",))
    if page is None:
        raise _unreadable(name, "mhtml", "it holds no page")
    data = page.get_payload(decode=True)
    return decode(data, name, None if is_utf8(data) else declared_encoding(data)).encode()


def _words_of_archive(data: bytes, kind: str, name: str) -> list[str]:
    """The words in a word processor's file. A change of font can split one. An oversized archive is refused."""
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            parts = [part for part in archive.infolist() if re.search(r"(?i)\.(xml|x?html?)$", part.filename)]
            size = sum(part.file_size for part in parts)
            parts = [part for part in parts if _TEXT_PART.fullmatch(part.filename) and size <= MAX_MARKUP_BYTES]
            source = b"".join(map(archive.read, parts)).decode(errors="replace")
    except Exception as error:  # a damaged archive can fail anywhere
        raise _unreadable(name, kind, first_line(error)) from error
    _check_size(size, name)
    return _WORD.findall(html.unescape(" ".join(_TEXT_RUN.findall(source))))


def _warn_of_missing(words: list[str], text: str, name: str) -> None:
    """pandoc does not say what it leaves out, such as the paragraph to which Word anchors a text box."""
    whole = set(_WORD.findall(text))
    joined = " ".join(whole)
    if missing := next((word for word in dict.fromkeys(words) if word not in whole and word not in joined), None):
        warnings.warn(
            f"{name} has page headers, comments, fields or text boxes, and some text is not read, such as the word "
            f"{missing[:40]!r}. To keep it, save the file as PDF.",
            stacklevel=3,
        )


def _check_size(size: int, name: str) -> None:
    if size > MAX_MARKUP_BYTES:
        raise InputError(f"{name} holds more than the limit of {MAX_MARKUP_BYTES >> 20} MiB of markup. Split it.")


def _unreadable(name: str, kind: str, cause: str) -> InputError:
    remedy = "without a password, or as plain text" if kind in ARCHIVES else "or pass --raw to read its source"
    return InputError(
        f"{name} could not be read as {kind} ({' '.join(cause.split())[:200]!r}). Save it again, {remedy}."
    )
