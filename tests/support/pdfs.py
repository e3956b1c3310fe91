"""PDFs for the tests of reading files."""

import io

import pytest


def pdf_of(pages, password=None):
    pypdf = pytest.importorskip("pypdf")
    from pypdf.generic import DecodedStreamObject, DictionaryObject, NameObject

    def dictionary(**entries):
        return DictionaryObject({NameObject(f"/{key}"): value for key, value in entries.items()})

    font = dictionary(Type=NameObject("/Font"), Subtype=NameObject("/Type1"), BaseFont=NameObject("/Helvetica"))
    writer = pypdf.PdfWriter()
    for text in pages:
        page, stream = writer.add_blank_page(600, 800), DecodedStreamObject()
        stream.set_data(f"BT /F1 12 Tf 50 700 Td ({text}) Tj ET".encode())
        page[NameObject("/Resources")] = dictionary(Font=dictionary(F1=font))
        page.replace_contents(stream)
    if password:
        writer.encrypt(password)
    writer.write(output := io.BytesIO())
    return output.getvalue()


def written_pdf(path, contents, extra="null", page_entries="", catalog_entries="", font="/Type1/BaseFont/Helvetica"):
    """One page for each content stream, which may be malformed. `extra` is object 3."""
    resources = f"/Resources<</Font<</F<</Type/Font/Subtype{font}>>>>/XObject<</X 3 0 R>>>>"
    kids = " ".join(f"{5 + 2 * n} 0 R" for n in range(len(contents)))
    objects = [f"<</Type/Catalog/Pages 2 0 R{catalog_entries}>>", f"<</Type/Pages/Kids[{kids}]/Count {len(contents)}>>"]
    objects.append(extra)
    for content in contents:
        objects.append(stream(content))
        objects.append(f"<</Type/Page/Parent 2 0 R{resources}/Contents {len(objects)} 0 R{page_entries}>>")
    body, table = "%PDF-1.4\n", "0000000000 65535 f \n"
    for number, text in enumerate(objects, 1):
        table += f"{len(body):010} 00000 n \n"
        body += f"{number} 0 obj\n{text}\nendobj\n"
    size = len(objects) + 1
    ending = f"xref\n0 {size}\n{table}trailer<</Size {size}/Root 1 0 R>>\nstartxref\n{len(body)}\n%%EOF"
    path.write_bytes((body + ending).encode())
    return path


def stream(content, entries=""):
    return f"<</Length {len(content)}{entries}>>\nstream\n{content}\nendstream"


def placed(cells, size=12):
    """A content stream that draws each (x, y, text)."""
    return " ".join(f"BT /F {size} Tf {x} {y} Td ({text}) Tj ET" for x, y, text in cells)
