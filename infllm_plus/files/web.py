"""Web pages as the text that a browser shows, and the formats that hold pages: e-books and notebooks."""

import json
import posixpath
import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

from infllm_plus.files import limits
from infllm_plus.files.archives import Archive, parse_xml, protected
from infllm_plus.files.characters import LEVEL, LOWERED, RAISED, TICKS, as_typed, list_marker
from infllm_plus.files.encodings import decode
from infllm_plus.files.tables import Spanned, table_text

_BREAK, _SPACE = "\n\n", "\ufdd4"  # The second is a space that must not collapse, as in <pre>.
_UNSEEN = "script, style, template, iframe, del, rp, datalist, annotation, annotation-xml"
_BLOCKS = """address article aside blockquote caption center details dl div fieldset figcaption figure footer form h1 h2
h3 h4 h5 h6 header hr legend main nav ol p section summary title ul""".split()  # noqa: SIM905
_AROUND = dict.fromkeys(_BLOCKS, (_BREAK, _BREAK)) | dict.fromkeys(("s", "strike"), ("~~", "~~"))
_AROUND |= {"sup": (RAISED, LEVEL), "sub": (LOWERED, LEVEL), "br": ("\n", ""), "dt": ("\n", ""), "dd": ("\n", "")}
_AROUND |= {"rt": ("(", ")"), "q": ("“", "”"), "button": (" ", " "), "label": (" ", " "), "text": (" ", " ")}
_STYLED = {r"vertical-align:\s*super": "sup", r"vertical-align:\s*sub": "sub", r"line-through": "s"}
_FORMATTING = re.compile(r"""(?i)<(font|b|i|u|s|em|strong|strike|big|small|tt|code|nobr)\s(?:[^<>"]|"[^<>"]*")*>""")
_SELF_CLOSED = re.compile(r"<(?!br\b)([a-zA-Z][\w:]*)(\s[^<>]*)?/>")


def page_text(page: str, name: str) -> str:
    from selectolax.lexbor import LexborHTMLParser

    page = re.sub(r"""(?<=["'(])data:[\w/+.-]+;base64,[\w+/=]+""", "", page)  # Pictures can be most of a saved page.
    limits.check_markup(len(page), name)
    _check_nesting(page)
    # The parser opens every unclosed <font> again in each paragraph, but at most three that are alike.
    tree = LexborHTMLParser(_FORMATTING.sub(r"<\1>", page))
    for node in reversed(tree.css(_UNSEEN)):
        node.decompose()
    return _text(tree.root, name).replace(_SPACE, " ") + "\n"


def book_text(data: bytes, name: str) -> str:
    """An EPUB's title and authors, then its chapters in reading order."""
    archive = Archive(data, name)
    path = parse_xml(*archive.read(["META-INF/container.xml"])).find(".//{*}rootfile").get("full-path")
    package = parse_xml(*archive.read([path]))
    files = {item.get("id"): unquote(item.get("href")) for item in package.iter("{*}item")}
    order = [files[item.get("idref")] for item in package.iter("{*}itemref")]
    order = [posixpath.normpath(posixpath.join(posixpath.dirname(path), file)) for file in order]
    if "META-INF/encryption.xml" in archive.zip.namelist():  # It may list only fonts.
        locked = parse_xml(*archive.read(["META-INF/encryption.xml"])).iter("{*}CipherReference")
        if {unquote(part.get("URI", "")) for part in locked} & set(order):
            raise protected(name)
    texts = [f"{entry.text}\n" for entry in package.iter("{*}title", "{*}creator") if entry.text]
    for chapter in archive.read(order):  # To an HTML parser, XHTML's <title/> or <script/> would never end.
        page = _SELF_CLOSED.sub(r"<\1\2></\1>", decode(chapter, name))
        texts.append(page_text(re.sub(r"<title>[^<]*</title>", "", page, count=1), name))
    return "\n".join(filter(str.strip, texts))


def notebook_text(source: str, name: str) -> str:
    """Each cell, and one form of each of its outputs."""
    source = re.sub(r'(?<=")[A-Za-z0-9+/=]{1000,}(\\n)?(?=")|(?<=;base64,)[A-Za-z0-9+/=]+', "", source)  # Pictures.
    limits.check_markup(len(source), name)
    texts = []
    for cell in json.loads(source)["cells"]:
        texts.append("".join(cell["source"]))
        for output in cell.get("outputs", ()):
            forms = {kind: "".join(form) for kind, form in output.get("data", {}).items() if kind.startswith("text/")}
            page, plain = forms.get("text/html", ""), forms.get("text/plain", "")
            if "<table" in page or re.match(r"<IPython\.[\w.]+ object>|$", plain):
                plain = forms.get("text/markdown") or forms.get("text/latex") or page_text(page, name)
            shown = "".join(output.get("text", ())) or "\n".join(output.get("traceback", ())) or plain
            texts.append(re.sub(r"\x1b\[[\d;]*m", "", shown))
    return "\n\n".join(text.strip("\n") for text in texts if text.strip()) + "\n"


def _check_nesting(page: str) -> None:
    """The parser's time grows with the square of the depth, so a page of tags that never close is refused first."""
    depth = 0
    for tag in re.finditer(r"(?i)<(/?)(?:div|ul|ol|dl|section|blockquote|center|article)[\s>]", page):
        if (depth := max(depth - 1, 0) if tag[1] else depth + 1) > 5000:
            raise ValueError("its tags are nested past the limit of 5,000")


def _text(top: Any, name: str) -> str:
    pieces, pending = [], [top]
    while pending:  # No recursion, since old pages nest thousands of tags that they never close.
        node = pending.pop()
        if isinstance(node, str):
            pieces.append(node)
        elif node.is_text_node:
            pieces.append(re.sub(r"[ \t\n\f\xa0]+", " ", node.text_content))
        elif node.is_element_node:
            pending += reversed(list(_contents(node, name)))
    lines = (re.sub(" +", " ", line).strip() for line in as_typed("".join(pieces)).split("\n"))
    return re.sub(r"\n{3,}", _BREAK, "\n".join(lines)).strip()


def _contents(node: Any, name: str) -> Iterator[Any]:
    """What an element shows: strings, and the nodes inside it."""
    tag, attributes = node.tag, node.attributes
    if tag == "table":
        captions = [_text(child, name) for child in node.iter() if child.tag == "caption"]
        yield _BREAK + "\n".join([*captions, _table(node, name)]) + _BREAK
    elif tag in ("pre", "textarea"):
        for line_break in node.css("br"):
            line_break.replace_with("\n")
        yield _BREAK + node.text().replace(" ", _SPACE).replace("\t", _SPACE * 4) + _BREAK
    elif tag == "input":
        kind = (attributes.get("type") or "").lower()
        value = "" if kind in ("hidden", "password") else attributes.get("value") or ""
        yield f" {TICKS['checked' in attributes] if kind in ('checkbox', 'radio') else value} "
    elif tag == "select":
        yield f" {', '.join(option.text().strip() for option in node.css('[selected]') or node.css('option')[:1])} "
    elif tag == "img" or (tag == "math" and attributes.get("alttext")):
        yield f" {attributes.get('alt') or attributes.get('alttext') or ''} "
    else:
        style = attributes.get("style")
        tag = next((like for rule, like in _STYLED.items() if re.search(rule, style)), tag) if style else tag
        before, after = _AROUND.get(tag, ("", ""))
        yield before
        number, step = _integer(attributes.get("start"), 1), -1 if "reversed" in attributes else 1
        if step < 0 and "start" not in attributes:
            number = sum(child.tag == "li" for child in node.iter())
        for at, child in enumerate(node.iter(include_text=True)):
            if child.tag == "li":
                number = _integer(child.attributes.get("value"), number)
                yield f"\n{list_marker(attributes.get('type') or '1', number) if tag == 'ol' else '-'} "
                number += step
                yield from _without_first_break(child)
            elif child.tag == "a" and at and child.prev.tag == "a":  # Links in a menu, which a style sheet sets apart.
                yield from (" ", child)
            else:
                is_exponent = tag == "msup" and child.is_element_node and child != next(node.iter())
                yield from (RAISED, child, LEVEL) if is_exponent else (child,)
        yield after


def _without_first_break(item: Any) -> list[Any]:
    """The nodes of a list's item, so that <li><p>Pay keeps its number on its line."""
    nodes = list(item.iter(include_text=True))
    first = next((at for at, node in enumerate(nodes) if not node.is_empty_text_node), None)
    if first is not None and nodes[first].tag == "p":
        nodes[: first + 1] = [*nodes[first].iter(include_text=True), "\n"]
    return nodes


def _table(table: Any, name: str) -> str:
    sections = sorted(table.iter(), key=lambda section: {"thead": 0, "tfoot": 2}.get(section.tag, 1))
    lines = [line for section in sections for line in section.iter() if line.tag == "tr"]
    grid: list[dict[int, str]] = [{} for _ in lines]
    heading_rows = size = 0
    for at, line in enumerate(lines):
        cells, column = [cell for cell in line.iter() if cell.tag in ("td", "th")], 0
        texts = [_text(cell, name) for cell in cells]
        are_headings = (cell.tag == "th" or not text for cell, text in zip(cells, texts, strict=True))
        may_head = at == 0 or any(isinstance(text, Spanned) for text in grid[at - 1].values())
        heading_rows += heading_rows == at and (line.parent.tag == "thead" or (may_head and all(are_headings)))
        for cell, text in zip(cells, texts, strict=True):
            while column in grid[at]:
                column += 1
            width = min(max(_integer(cell.attributes.get("colspan"), 1), 1), 1000)
            covered = grid[at : at + (max(_integer(cell.attributes.get("rowspan"), 1), 0) or len(grid))]
            limits.check_cells(size := size + width * len(covered), name)
            spread = {column: text} | dict.fromkeys(range(column + 1, column + width), Spanned(text))
            for row in covered:
                row.update(spread)
    width = max((max(row) + 1 for row in grid if row), default=0)
    limits.check_cells(width * len(grid), name)
    return table_text([[row.get(column, "") for column in range(width)] for row in grid], name, heading_rows)


def _integer(value: str | None, default: int) -> int:
    return int(digits[0]) if (digits := re.match(r"\s*-?\d{1,9}", value or "")) else default
