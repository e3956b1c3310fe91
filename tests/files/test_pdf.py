import zlib

import pytest

from infllm_plus import InputError
from infllm_plus.files import read_files, read_text
from tests.support.pdfs import placed, stream, written_pdf

pytest.importorskip("pypdfium2")
pytestmark = pytest.mark.filterwarnings("error")

FONT = "/Resources<</Font<</F<</Type/Font/Subtype/Type1/BaseFont/Helvetica>>>>>>"
UNCLOSED = "BT /F 12 Tf [(Unclosed array) TJ ET"


def says(text):
    return placed([(50, 700, text)])


@pytest.fixture
def path(tmp_path):
    return tmp_path / "paper.pdf"


def test_bad_pages_are_named_and_cost_no_other(path):
    written_pdf(path, [says("First"), UNCLOSED, says("Third"), UNCLOSED])
    with pytest.warns(UserWarning, match="page 2, page 4.*damaged"):
        text, sources = read_files(path)
    assert text.split() == ["First", "Third"] and text[sources[2].start :].startswith("Third")


def test_a_pdf_that_is_all_bad_is_refused_and_costs_its_folder_nothing(path):
    with pytest.raises(InputError, match="damaged"):
        read_text(written_pdf(path, [UNCLOSED]))
    path.with_name("notes.txt").write_text("A note.")
    with pytest.warns(UserWarning, match="Skipped .*paper.pdf.*damaged"):
        assert read_files(path.parent)[0].endswith("A note.")


@pytest.mark.parametrize(
    ("annotation", "added"),
    [
        ("/FreeText/Contents(Typed on top)", "Typed on top"),
        ("/Text/Contents<FEFF4E2D6587>", "中文"),
        ("/Widget/FT/Tx/T(Name)/V(Ada)", "Name: Ada"),
        ("/Widget/Parent<</FT/Tx/T(f1)/TU(Town)/V(Oslo)>>", "Town: Oslo"),
        ("/Widget/FT/Ch/T(Days)/Ff 2097152/Opt[(Sun)(Mon)(Tue)]/V[(Mon)(Tue)]", "Days: Mon, Tue"),
        ("/Widget/FT/Btn/T(Agreed)/V/Yes/AS/Yes", "Agreed: ☒"),
        ("/Widget/FT/Btn/T(Agreed)/AS/Off", "Agreed: ☐"),
        ("/Widget/FT/Tx/T(Text7)/V(Ada)/Rect[90 695 150 712]", "Body (Text7): Ada"),
        ("/Stamp/Rect[0 0 600 800]/AP<</N 3 0 R>>", "APPROVED"),
        ("/Widget/FT/Tx/T(Unfilled)", ""),
        ("/FreeText/F 2/Contents(Hidden)", ""),
        ("/Link/Contents(A tooltip)", ""),
    ],
)
def test_fields_comments_and_stamps_are_read(path, annotation, added):
    drawing = stream(placed([(50, 50, "APPROVED")]), f"/Subtype/Form/BBox[0 0 600 800]{FONT}")
    written_pdf(path, [says("Body")], drawing, f"/Annots[null<</Type/Annot/Subtype{annotation}>>]")
    assert read_text(path).strip() == f"Body\n{added}".strip()


@pytest.mark.parametrize(
    ("cause", "parts"),
    [
        ("damaged", {"extra": stream("not deflated", f"/Subtype/Form/Filter/FlateDecode{FONT}")}),
        ("damaged", {"extra": stream("87cURD]~>", f"/Subtype/Form/Filter[/ASCII85Decode/FlateDecode]{FONT}")}),
        ("picture.*page 1", {"extra": stream("x", "/Subtype/Image/Width 1/Height 1")}),
        ("which letters.*page 1", {"font": "/Type0/BaseFont/A/Encoding/Identity-H/DescendantFonts[<</W[]>>]"}),
        ("attached files", {"catalog_entries": "/Names<</EmbeddedFiles<</Names[(a.pdf)<<>>]>>>>"}),
        ("XFA form", {"catalog_entries": "/AcroForm<</Fields[]/XFA[(template) 3 0 R]>>"}),
    ],
)
def test_what_a_viewer_shows_and_we_cannot_read_is_warned_of(path, cause, parts):
    written_pdf(path, [says("Body") + " 600 0 0 800 0 0 cm /X Do" * ("extra" in parts)], **parts)
    with pytest.warns(UserWarning, match=cause):
        assert read_text(path).strip()


@pytest.mark.parametrize("damage", [(b"7 0 R 9 0 R]", b"8 9 R 9 0 R]"), (b"/Contents 6 0 R", b"/Contents 3 0 R")])
def test_a_page_that_is_gone_is_warned_of(path, damage):
    path.write_bytes(written_pdf(path, [says("One"), says("Two"), says("Three")]).read_bytes().replace(*damage))
    with pytest.warns(UserWarning, match="of its 3 pages"):
        assert read_text(path).split() == ["One", "Three"]


def test_a_form_that_uses_the_pages_font_is_read(path):
    written_pdf(path, [says("Page") + " /X Do"], stream(placed([(50, 600, "Form")]), "/Subtype/Form/BBox[0 0 600 800]"))
    assert read_text(path).split() == ["Page", "Form"]


def test_headers_that_a_download_left_in_front_are_passed_over(path):
    path.write_bytes(b"HTTP/1.1 200 OK\r\n\r\n" + written_pdf(path, [says("Page")]).read_bytes())
    assert read_text(path).split() == ["Page"]


def showing(path, glyphs):
    """One line, with these characters from left to right."""
    codes = {glyph: f"{33 + n:02X}" for n, glyph in enumerate(sorted(set(glyphs)))}
    pairs = "\n".join(f"<{code}> <{glyph.encode('utf-16-be').hex()}>" for glyph, code in codes.items())
    table = f"begincmap 1 begincodespacerange <00> <FF> endcodespacerange {len(codes)} beginbfchar {pairs} endbfchar"
    line = f"BT /F 12 Tf 50 700 Td <{''.join(map(codes.get, glyphs))}> Tj ET"
    return written_pdf(path, [line], stream(f"{table} endcmap"), font="/Type1/BaseFont/A/ToUnicode 3 0 R")


@pytest.mark.parametrize("words", [["السعر", "١٢٣٤", "ريال"], ["המחיר", "הוא", "450", "שקלים"]])
def test_a_number_in_a_right_to_left_line_keeps_its_order_and_place(path, words):
    drawn = " ".join(word if word.isdigit() else word[::-1] for word in reversed(words))
    assert read_text(showing(path, drawn)).split() == words


@pytest.mark.parametrize(
    ("glyphs", "typed"),
    [
        ("\u2f47本の\u2f08\u2f1d\u2ed1", "日本の人口長"),
        ("o\ufb03ce \ufb01le", "office file"),
        (["م", "لا", "س"], "سلام"),
    ],
)
def test_radicals_and_ligatures_read_as_typed_and_a_sound_font_is_not_warned_of(path, glyphs, typed):
    assert read_text(showing(path, glyphs)).strip() == typed


def test_raised_digits_do_not_join_their_number(path):
    mark = f"{placed([(50, 700, 'Members: 4,120')])} {placed([(136.7, 705, '3')], 8)}"
    exponent = "BT /F 12 Tf 50 680 Td (The dose is 10) Tj /F 8 Tf 4 Ts (-6) Tj /F 12 Tf 0 Ts ( g of H) Tj "
    exponent += "/F 8 Tf -2 Ts (2) Tj /F 12 Tf 0 Ts (O.) Tj ET"
    note = f"{placed([(50, 105, '3')], 8)} {placed([(54.5, 100, '2021 count')])}"
    text = read_text(written_pdf(path, [f"{mark} {exponent} {note}"]))
    assert text.strip().splitlines() == ["Members: 4,120³", "The dose is 10⁻⁶ g of H2O.", "³2021 count"]


def test_columns_of_text_are_read_in_turn_and_split_words_are_joined(path):
    lines = ["A hyphen-", "ated word and COVID-", "19 too", *(f"line {n} of the column" for n in range(27))]
    cells = [(50 + 250 * (at // 15), 700 - 14 * (at % 15), line) for at, line in enumerate(lines)]
    text = read_text(written_pdf(path, [placed(cells)]))
    assert text.strip().splitlines() == ["A hyphenated word and COVID-19 too", *lines[3:]]


def test_a_logo_on_a_title_page_is_no_scan_but_a_picture_alone_is(path):
    picture = stream("x", "/Subtype/Image/Width 1/Height 1")
    assert read_text(written_pdf(path, [says("Title") + " 50 0 0 50 0 0 cm /X Do"], picture)).strip() == "Title"
    with pytest.raises(InputError, match="scan.*OCR"):
        read_text(written_pdf(path, ["600 0 0 800 0 0 cm /X Do"], picture))


def test_a_stream_that_unpacks_past_the_limit_is_refused(path):
    packed = zlib.compress(b" " * (33 << 20), 1)
    written_pdf(path, [says("Body")], stream("PACKED", "/Filter/FlateDecode"))
    path.write_bytes(path.read_bytes().replace(b"PACKED", packed))
    with pytest.raises(InputError, match="limit of 32 MiB"):
        read_text(path)
