"""Word processors' files, slides and workbooks read as their programs show them."""

import datetime
import zipfile

import pytest

from infllm_plus import InputError
from infllm_plus.files import read_files, read_text
from tests.support.office_files import docx, epub, open_document, paragraph, run, zipped

pytest.importorskip("anydoc")
openpyxl, pptx = pytest.importorskip("openpyxl"), pytest.importorskip("pptx")
pytestmark = pytest.mark.filterwarnings("error")

RAISED = '<w:vertAlign w:val="superscript"/>'
STYLES = {
    ".docx": {"styles": f'<w:style w:type="character" w:styleId="Up"><w:rPr>{RAISED}</w:rPr></w:style>'},
    ".odt": {
        "styles": '<style:style style:name="Up"><style:text-properties style:text-position="33% 58%"/></style:style>'
    },
}


def word_box(state):
    box = f'<w:ffData><w:checkBox><w:default w:val="0"/><w:checked w:val="{state}"/></w:checkBox></w:ffData>'
    parts = (f'<w:fldChar w:fldCharType="begin">{box}</w:fldChar>', "<w:instrText>FORMCHECKBOX</w:instrText>")
    return "".join(f"<w:r>{part}</w:r>" for part in (*parts, '<w:fldChar w:fldCharType="end"/>'))


def rtf_box(state):
    return rf"{{\field{{\*\fldinst FORMCHECKBOX{{\*\formfield{{\fftype1\ffres{state}\ffdefres0}}}}}}{{\fldrslt}}}}"


ODT_FORM = (
    '<office:forms><form:checkbox form:id="a" form:current-state="checked"/><form:checkbox form:id="b"/></office:forms>'
)
ODT_CHANGE = (
    '<text:changed-region text:id="c"><text:deletion><text:p>400</text:p></text:deletion></text:changed-region>'
)
SOURCES = {
    "The dose is 10⁶ cells.": [
        ("docx", paragraph("The dose is 10", run("6", RAISED), " cells.")),
        ("docx", paragraph("The dose is 10", run("6", '<w:rStyle w:val="Up"/>'), " cells.")),
        ("docx", paragraph("The dose is 10", run("6", '<w:position w:val="8"/>'), " cells.")),
        ("odt", '<text:p>The dose is 10<text:span text:style-name="Up">6</text:span> cells.</text:p>'),
        ("rtf", r"The dose is 10{\super 6} cells."),
        ("rtf", r"The dose is 10\super 6\nosupersub  cells."),
        ("html", "The dose is 10<sup>6</sup> cells."),
        ("html", 'The dose is 10<span style="vertical-align: super">6</span> cells.'),
        ("html", "The dose is <math><msup><mn>10</mn><mn>6</mn></msup></math> cells."),
        ("epub", "The dose is 10<sup>6</sup> cells."),
    ],
    "1st, 2^(x+1), H2O, 101₂, 10⁻¹²": [
        ("html", "1<sup>st</sup>, 2<sup>x</sup><sup>+1</sup>, H<sub>2</sub>O, 101<sub>2</sub>, 10<sup>−12</sup>"),
        ("rtf", r"1{\super st}, 2{\super x{\b +1}}, H{\sub 2}O, 101{\sub 2}, 10{\super -12}"),
    ],
    "The fee is 550.": [
        (
            "docx",
            paragraph(
                "The fee is ", "<w:del><w:r><w:delText>400</w:delText></w:r></w:del>", f"<w:ins>{run('550.')}</w:ins>"
            ),
        ),
        ("docx", paragraph("The fee is ", f"<w:moveFrom>{run('400')}</w:moveFrom>", run("9", "<w:vanish/>"), "550.")),
        ("docx", paragraph("The fee is ", f'<w:fldSimple w:instr="=SUM(ABOVE)">{run("550")}</w:fldSimple>', ".")),
        (
            "odt",
            f"<text:tracked-changes>{ODT_CHANGE}</text:tracked-changes>"
            '<text:p>The fee is <text:change text:change-id="c"/>550.</text:p>',
        ),
        ("rtf", r"{\*\revtbl{Editor;}}The fee is {\deleted\revauthdel1 400}{\revised\revauth1 550}."),
        ("rtf", r"The fee is \deleted 4\'80\u8364?\par\deleted0 {\v 9}{\field{\*\fldinst =SUM(A)}{\fldrslt 550}}."),
        ("html", "The fee is <del>400</del><ins>550</ins>."),
    ],
    "The fee is ~~400~~550.": [
        ("docx", paragraph("The fee is ", run("4", "<w:strike/><w:b/>"), run("00", "<w:strike/>"), "550.")),
        ("rtf", r"The fee is {\strike 400}550."),
        ("html", "The fee is <s>400</s>550."),
    ],
    "☒ yes ☐ no": [
        ("docx", paragraph(word_box(1), " yes ", word_box(0), " no")),
        ("docx", paragraph('<w:r><w:sym w:font="Wingdings" w:char="F0FE"/></w:r>', " yes ", run("\uf0a8"), " no")),
        ("odt", f'{ODT_FORM}<text:p><draw:control draw:control="a"/> yes <draw:control draw:control="b"/> no</text:p>'),
        ("rtf", f"{rtf_box(1)} yes {rtf_box(25)} no"),
        ("html", "<input type=checkbox checked> yes <input type=radio> no"),
    ],
    "An office file: 5 μg, A-1": [
        (
            "docx",
            paragraph(
                "An oﬃce ﬁle: 5 ",
                '<w:r><w:sym w:font="Symbol" w:char="F06D"/><w:t>g, A</w:t><w:noBreakHyphen/></w:r>',
                "1",
            ),
        ),
        ("html", "An oﬃce ﬁ&shy;le: 5&nbsp;μg, A&#x2011;1"),
    ],
    "café да 中 😀": [
        (
            "rtf",
            r"\ansicpg1252{\fonttbl{\f0\fcharset0 Arial;}{\f1\fcharset204 Arial;}{\f2\fcharset134 SimSun;}}"
            r"\f0 caf\'e9 \f1 \'e4\'e0 \f2 \'d6\'d0 \u-10179?\u-8704?",
        )
    ],
    "3.1 Notice": [
        ("rtf", r"\outlinelevel0{\listtext 3.1\tab}\ls1 Notice\par"),
        ("odt", '<text:h text:outline-level="2"><text:number>3.1</text:number>Notice</text:h>'),
    ],
    "iv. Pay v. Go": [("html", "<ol type=i start=4><li><p>Pay</p><li>Go</ol>")],
    "Draft Text[1] more[2] [1] Below [2] Comment: Why?": [
        ("rtf", r"{\header Draft\par}Text{\footnote Below} more{\*\atnid A}{\*\annotation Why?}")
    ],
    "Text [Comment: Why?] Boxed": [
        (
            "odt",
            "<text:p>Text<office:annotation><text:p>Why?</text:p></office:annotation>"
            "<draw:frame><draw:text-box><text:p>Boxed</text:p></draw:text-box></draw:frame></text:p>",
        )
    ],
}


@pytest.mark.parametrize(
    ("shown", "kind", "source"),
    [pytest.param(shown, *one, id=f"{shown[:9]}-{one[0]}") for shown, some in SOURCES.items() for one in some],
)
def test_a_file_reads_as_its_program_shows_it(tmp_path, shown, kind, source):
    path = tmp_path / f"a.{kind}"
    if write := {"docx": docx, "odt": open_document, "epub": epub}.get(kind):
        write(path, source, **STYLES.get(path.suffix, {}))
    else:
        path.write_text(rf"{{\rtf1\ansi {source}}}" if kind == "rtf" else source, encoding="utf-8")
    assert " ".join(read_text(path).split()) == shown


@pytest.mark.parametrize("by_style", [True, False], ids=["headings", "clauses"])
def test_headings_and_clauses_have_the_numbers_that_word_shows(tmp_path, by_style):
    listed = [f'<w:numPr><w:ilvl w:val="{level}"/><w:numId w:val="1"/></w:numPr>' for level in range(3)]
    levels = "".join(
        f'<w:lvl w:ilvl="{level}"><w:start w:val="1"/><w:numFmt w:val="decimal"/><w:lvlText w:val="{form}"/></w:lvl>'
        for level, form in enumerate(["%1.", "%1.%2", "%1.%2.%3"])
    )
    numbering = f'<w:abstractNum w:abstractNumId="0">{levels}</w:abstractNum>'
    numbering += '<w:num w:numId="1"><w:abstractNumId w:val="0"/></w:num>'
    styles = "".join(
        f'<w:style w:type="paragraph" w:styleId="H{n}"><w:name w:val="heading {n + 1}"/><w:pPr>{own}</w:pPr></w:style>'
        for n, own in enumerate(listed)
    )
    ways = [f'<w:pStyle w:val="H{level}"/>' for level in range(3)] if by_style else listed
    body = "".join(paragraph("x", properties=ways[level]) for level in (0, 1, 0, 2, 1))
    text = read_text(docx(tmp_path / "a.docx", body, numbering=numbering, styles=styles))
    assert text.split()[::2] == ["1.", "1.1", "2.", "2.1.1", "2.2"]


def test_words_headers_and_comments_follow_the_text(tmp_path):
    comment = f"<w:comment>{paragraph('Why?')}</w:comment>"
    path = docx(tmp_path / "a.docx", paragraph("Text"), header1=paragraph("Draft"), comments=comment)
    assert read_text(path) == "Text\n\nPage header: Draft\n\nComment: Why?\n"


def parts_of(path):
    text, sources = read_files(path)
    ends = [source.start for source in sources[1:]] + [None]
    return [(source, text[source.start : end].strip()) for source, end in zip(sources, ends, strict=True)]


def test_slides_keep_their_numbers_notes_and_raised_digits(tmp_path):
    deck = pptx.Presentation()
    slides = [deck.slides.add_slide(deck.slide_layouts[layout]) for layout in (5, 6, 5)]
    slides[0].shapes.title.text, slides[0].notes_slide.notes_text_frame.text = "Stock", "Say this."
    slides[2].shapes.title.text = "10"
    exponent = slides[2].shapes.title.text_frame.paragraphs[0].add_run()
    exponent.text = "6"
    exponent.font._element.set("baseline", "30000")
    deck.save(path := tmp_path / "talk")
    expected = [(1, "Slide 1\n\nStock\n\nSay this."), (2, "Slide 2"), (3, "Slide 3\n\n10⁶")]
    assert [(source.slide, text) for source, text in parts_of(path)] == expected
    frame = '<draw:page><draw:frame presentation:class="title"><draw:text-box><text:p>{}</text:p></draw:text-box></draw:frame></draw:page>'  # noqa: E501
    path = open_document(tmp_path / "a.odp", frame.format("One") + frame.format("Two"))
    assert [(source.slide, text.split()[-1]) for source, text in parts_of(path)] == [(1, "One"), (2, "Two")]


@pytest.mark.parametrize("others", [[], ["Empty"]])
def test_a_sheet_keeps_its_name_and_the_numbers_of_its_rows(tmp_path, others):
    sheet = (book := openpyxl.Workbook()).active
    sheet.title, sheet["B3"], sheet["B4"], sheet["C9"] = "Stock", "bolts", "filtered", 4150
    sheet.row_dimensions[4].hidden, sheet["B3"].comment = True, openpyxl.comments.Comment("Why?", "Ada")
    for name in others:
        book.create_sheet(name)
    book.save(path := tmp_path / "a.xlsx")
    assert [(source.sheet, source.row, text) for source, text in parts_of(path)] == [
        ("Stock", None, "Sheet: Stock"),
        ("Stock", 3, "bolts |\nfiltered |"),
        ("Stock", 9, "| 4150"),
        (None, None, "Comment on B3: Why?"),
    ]


def test_cells_read_as_they_are_shown(tmp_path):
    moment = datetime.datetime(2024, 3, 1, 14, 5, 9)
    cases = [
        (moment, "d mmm yyyy", "1 Mar 2024"),
        (moment, 'dddd", "dd\\.mm\\.yy hh:mm;@', "Friday, 01.03.24 14:05"),
        (moment, "[$-409]mmmm d, h:mm:ss AM/PM", "March 1, 2:05:09 PM"),
        (moment.date(), "mm-dd-yy", "2024-03-01"),  # This one follows the reader's region.
        (0.125, "0.0%", "12.5%"),
        (1234.5, '#,##0.00 "days"', "1,234.50 days"),
        (42, "00000", "00042"),
    ]
    for epoch in (openpyxl.utils.datetime.WINDOWS_EPOCH, openpyxl.utils.datetime.MAC_EPOCH):
        (book := openpyxl.Workbook()).epoch = epoch
        for row, (value, form, _) in enumerate(cases, 1):
            book.active.cell(row, 1, value).number_format = form
        book.save(path := tmp_path / "a.xlsx")
        assert read_text(path).splitlines()[2:-1] == [shown for *_, shown in cases]
    book.active["B2"] = "=1+1"
    book.save(path)
    with pytest.warns(UserWarning, match="no stored result, such as 'B2'"):
        read_text(path)


@pytest.mark.parametrize("kind", ["docx", "pptx", "xlsx", "odt", "epub"])
def test_a_damaged_file_is_named(tmp_path, kind):
    (path := tmp_path / f"a.{kind}").write_bytes(docx(tmp_path / "whole", paragraph("Text")).read_bytes()[:-40])
    with pytest.raises(InputError, match=f"a.{kind} could not be read as {kind.upper()}.*Save it again"):
        read_text(path)


def test_a_missing_sheet_is_not_passed_over(tmp_path):
    (book := openpyxl.Workbook()).create_sheet()["A1"] = "Text"
    book.save(path := tmp_path / "a.xlsx")
    with zipfile.ZipFile(path) as archive:
        parts = {name: archive.read(name) for name in archive.namelist() if "sheet1" not in name}
    with pytest.raises(InputError, match="sheet1.xml is missing"):
        read_text(zipped(path, parts))


def test_protected_and_old_files_name_the_cause(tmp_path):
    start = b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1"
    (old := tmp_path / "a.doc").write_bytes(start + bytes(500))
    (word := tmp_path / "a.docx").write_bytes(start + "EncryptedPackage".encode("utf-16-le"))
    writer = zipped(tmp_path / "a.odt", {"META-INF/manifest.xml": "<encryption-data/>", "content.xml": b"\x99\1"})
    book = epub(tmp_path / "a.epub", "x", encryption='<a><CipherReference URI="book/c%200.xhtml"/></a>')
    for path, cause in {old: "Office 97. Save it as .docx", word: "password", writer: "password", book: "DRM"}.items():
        with pytest.raises(InputError, match=cause):
            read_text(path)


def test_archive_bombs_are_refused_also_when_they_lie_about_their_size(tmp_path):
    for path in (docx(tmp_path / "a.docx", " " * (33 << 20)), epub(tmp_path / "a.epub", " " * (33 << 20))):
        with pytest.raises(InputError, match="limit of 32 MiB"):
            read_text(path)
    with zipfile.ZipFile(path := tmp_path / "a.docx") as archive:
        size = archive.getinfo("word/document.xml").file_size
    path.write_bytes(path.read_bytes().replace(size.to_bytes(4, "little"), (99).to_bytes(4, "little")))
    with pytest.raises(InputError, match="could not be read as DOCX"):
        read_text(path)


def test_rtf_is_held_to_the_limit_without_its_pictures_and_may_be_cut_short(tmp_path, monkeypatch):
    monkeypatch.setattr("infllm_plus.files.limits.MAX_MARKUP_BYTES", 1000)
    (path := tmp_path / "a.rtf").write_text(r"{\rtf1{\pict\pngblip " + "ab" * 999 + r"}{\*\x\bin2 }}}Text}")
    assert read_text(path) == "Text\n"
    path.write_text(r"{\rtf1 " + r"hello\par " * 200 + "}")
    with pytest.raises(InputError, match="limit"):
        read_text(path)
    path.write_text(r"{\rtf1 Half {\b of")
    with pytest.warns(UserWarning, match="cut short"):
        assert read_text(path) == "Half of\n"


def test_an_entity_does_not_pull_in_another_file(tmp_path):
    (other := tmp_path / "other.txt").write_text("Private")
    with zipfile.ZipFile(path := docx(tmp_path / "a.docx", paragraph("&x;"))) as archive:
        parts = {name: archive.read(name).decode() for name in archive.namelist()}
    parts["word/document.xml"] = f'<!DOCTYPE d [<!ENTITY x SYSTEM "{other.as_uri()}">]>' + parts["word/document.xml"]
    with pytest.raises(InputError, match="entities"):
        read_text(zipped(path, parts))
