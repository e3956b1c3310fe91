"""The smallest Word, OpenDocument and EPUB files that hold some XML, for the tests of reading files."""

import zipfile

_OFFICE = "http://schemas.openxmlformats.org"
_ODF = " ".join(
    f'xmlns:{prefix}="urn:oasis:names:tc:opendocument:xmlns:{name}:1.0"'
    for prefix, name in {name: name for name in ("office", "text", "table", "style", "form", "presentation")}.items()
    | {"draw": "drawing"}.items()
)


def zipped(path, parts):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in parts.items():
            archive.writestr(name, content)
    return path


def docx(path, body, **others):
    """`others` are further parts, such as `styles` or `header1`."""
    link = f'Id="r" Type="{_OFFICE}/officeDocument/2006/relationships/officeDocument" Target="word/document.xml"'
    links = f'<Relationships xmlns="{_OFFICE}/package/2006/relationships"><Relationship {link}/></Relationships>'
    parts = {"_rels/.rels": links}
    for name, xml in {"document": f"<w:body>{body}</w:body>", **others}.items():
        tag = {"header1": "hdr"}.get(name, name)
        parts[f"word/{name}.xml"] = f'<w:{tag} xmlns:w="{_OFFICE}/wordprocessingml/2006/main">{xml}</w:{tag}>'
    return zipped(path, parts)


def run(text, properties=""):
    return f'<w:r><w:rPr>{properties}</w:rPr><w:t xml:space="preserve">{text}</w:t></w:r>'


def paragraph(*contents, properties=""):
    runs = "".join(part if part.startswith("<") else run(part) for part in contents)
    return f"<w:p><w:pPr>{properties}</w:pPr>{runs}</w:p>"


def open_document(path, body, styles=""):
    """The path's ending says whether it is a text, a workbook or slides."""
    kind = {".odt": "text", ".ods": "spreadsheet", ".odp": "presentation"}[path.suffix]
    inner = f"<office:automatic-styles>{styles}</office:automatic-styles>"
    inner += f"<office:body><office:{kind}>{body}</office:{kind}></office:body>"
    return zipped(path, {"content.xml": f"<office:document-content {_ODF}>{inner}</office:document-content>"})


def epub(path, *chapters, **others):
    items = "".join(f'<item id="c{at}" href="c%20{at}.xhtml"/>' for at in range(len(chapters)))
    order = "".join(f'<itemref idref="c{at}"/>' for at in range(len(chapters)))
    parts = {f"book/c {at}.xhtml": f"<html><head><title/></head>{page}</html>" for at, page in enumerate(chapters)}
    parts = dict(reversed(parts.items())) | {f"META-INF/{name}.xml": xml for name, xml in others.items()}
    parts["META-INF/container.xml"] = '<container><rootfiles><rootfile full-path="book/a.opf"/></rootfiles></container>'
    parts["book/a.opf"] = f"<package><manifest>{items}</manifest><spine>{order}</spine></package>"
    return zipped(path, parts)
