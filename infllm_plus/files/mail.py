"""Saved e-mails as a mail program shows them: the main headers, the body, then each attachment that holds text."""

import email
import email.policy
import re
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from infllm_plus.errors import InputError, MissingDependencyError
from infllm_plus.files.archives import protected
from infllm_plus.files.encodings import decode
from infllm_plus.files.escaping import printable_name
from infllm_plus.files.web import page_text

_HEADERS = ("From", "To", "Cc", "Date", "Subject")
_LOSSES = ("CloseBoundaryNotFound", "StartBoundaryNotFound", "InvalidBase64")  # Among the defects that Python notes.
# Mail programs write these names for the larger character sets.
_SUPERSETS = {"iso-8859-1": "cp1252", "gb2312": "gb18030", "shift_jis": "cp932", "ks_c_5601-1987": "cp949"}
_PARSE_HEADER: Any = email.policy.default.header_factory
# Parsing a header takes time and memory by the square of its length, so a very long one stays as it is written.
_POLICY = email.policy.default.clone(
    header_factory=lambda key, text: _PARSE_HEADER(key, text) if len(text) < 8192 else text
)

# Takes an attachment's bytes, its file name, and its name for messages.
FileReader = Callable[[bytes, str, str], str]


def read_texts(data: bytes, kind: str, name: str, read_file: FileReader) -> Iterator[str]:
    if kind == "msg":
        yield from _outlook(data, name, read_file)
        return
    for one in re.split(rb"(?m)^From .*\n", data) if kind == "mbox" else [data]:
        message = email.message_from_bytes(one.removeprefix(b"\xef\xbb\xbf").lstrip(), policy=_POLICY)
        if kind != "mhtml":
            yield from _part(message, name, read_file)
        elif page := message.get_body(("html",)):  # A browser's "single file" is a mail of a page and its pictures.
            yield page_text(_decoded(page, name), name)
        else:
            raise ValueError("it holds no page")
        if any(type(defect).__name__.startswith(_LOSSES) for part in message.walk() for defect in part.defects):
            warnings.warn(f"{name} is damaged, so that text may be missing. Save it again.", stacklevel=2)


def _part(part: Any, name: str, read_file: FileReader) -> Iterator[str]:
    yield "\n".join(f"{header}: {part[header]}" for header in _HEADERS if part[header])
    if encoding := part["Content-Transfer-Encoding"]:  # Python does not know "base64 " for base64.
        part.replace_header("Content-Transfer-Encoding", encoding.strip())
    kind, file = part.get_content_type(), part.get_filename()
    if kind == "multipart/encrypted" or kind.endswith("pkcs7-mime"):
        raise protected(name)
    if kind == "multipart/alternative" and part.is_multipart():  # The HTML form is the one that keeps tables.
        forms = part.get_payload()
        rich = [form for form in forms if form.is_multipart() or form.get_content_type() == "text/html"]
        yield from _part((rich or forms[:1])[-1], name, read_file)
    elif part.is_multipart():
        for inner in part.get_payload():
            yield from _part(inner, name, read_file)
    elif kind.startswith("text/") and not file:
        yield page_text(_decoded(part, name), name) if kind == "text/html" else _decoded(part, name)
    elif not (kind.startswith("image/") and part["Content-ID"] or kind.endswith("-signature")):  # Such as a logo.
        is_declared = kind.startswith("text/") and part.get_content_charset()
        data = _decoded(part, name).encode() if is_declared else part.get_payload(decode=True)
        yield _attachment(data, file or kind, name, read_file)


def _decoded(part: Any, name: str) -> str:
    data, charset = part.get_payload(decode=True), part.get_content_charset()
    return decode(data, name, None if charset == "us-ascii" else _SUPERSETS.get(charset, charset), keeps_utf8=True)


def _outlook(data: bytes, name: str, read_file: FileReader) -> Iterator[str]:
    from oxmsg import Message

    message = Message.load(data)
    receivers = ", ".join(filter(None, (one.email_address or one.name for one in message.recipients)))
    values = (message.sender, receivers, None, message.sent_date, message.subject)
    headers = {header: str(value) for header, value in zip(_HEADERS, values, strict=True) if value}
    headers |= {header: value for header, value in message.message_headers.items() if header in _HEADERS}
    yield "\n".join(f"{key}: {_POLICY.header_fetch_parse(key, value)}" for key, value in headers.items())
    if not (message.html_body or message.body):
        warnings.warn(f"{name} has no body as text or HTML. If it should, save it as .eml.", stacklevel=2)
    yield page_text(message.html_body, name) if message.html_body else (message.body or "").replace("\r\n", "\n")
    for file in message.attachments:
        yield _attachment(file.file_bytes if file.attached_by_value else None, file.file_name or "", name, read_file)


def _attachment(data: bytes | None, file: str, name: str, read_file: FileReader) -> str:
    heading, shown = f"Attachment: {printable_name(file)}", f"{printable_name(file)}, attached to {name},"
    try:
        if data is None:
            raise InputError(f"{shown} is a link or another message. Save it as a file of its own.")
        return f"{heading}\n\n{read_file(data, file, shown)}"
    except (InputError, MissingDependencyError) as error:
        warnings.warn(f"An attachment is not read: {error}", stacklevel=2)
        return heading
