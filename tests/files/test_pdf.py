import pytest

from infllm_plus import InputError
from infllm_plus.files import read_files, read_text
from tests.support.pdfs import stream, written_pdf

pytest.importorskip("pypdf")
pytestmark = pytest.mark.filterwarnings("error")

FONT = "/Resources<</Font<</F<</Type/Font/Subtype/Type1/BaseFont/Helvetica>>>>>>"
UNCLOSED = "BT /F 12 Tf [(Unclosed array) TJ ET"


def says(text):
    return f"BT /F 12 Tf ({text}) Tj ET"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "paper.pdf"


def test_bad_pages_are_named_and_cost_no_other(path):
    written_pdf(path, [says("First"), UNCLOSED, says("Third"), UNCLOSED])
    with pytest.warns(UserWarning, match="damaged.*page 2, page 4"):
        text, sources = read_files(path)
    assert text.split() == ["First", "Third"] and text[sources[2].start :].startswith("Third")


def test_a_pdf_that_is_all_bad_is_refused_and_costs_its_folder_nothing(path):
    with pytest.raises(InputError, match="page 1 is damaged"):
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
        ("/Widget/FT/Ch/T(Days)/V[(Mon)(Tue)]", "Days: Mon, Tue"),
        ("/Widget/FT/Btn/T(Agreed)/V/Yes/AS/Yes", "Agreed: Yes"),
        ("/Stamp/AP<</N 3 0 R>>", "APPROVED"),
        ("/Widget/FT/Tx/T(Unfilled)", ""),
        ("/FreeText/F 2/Contents(Hidden)", ""),
        ("/Link/Contents(A tooltip)", ""),
    ],
)
def test_fields_comments_and_stamps_are_read(path, annotation, added):
    drawing = stream(says("APPROVED"), f"/Subtype/Form{FONT}")
    written_pdf(path, [says("Body")], drawing, f"/Annots[null<</Type/Annot/Subtype{annotation}>>]")
    assert read_text(path).strip() == f"Body\n{added}".strip()


@pytest.mark.parametrize(
    ("cause", "parts"),
    [
        ("damaged.*page 1", {"extra": stream(UNCLOSED, f"/Subtype/Form{FONT}")}),
        ("damaged.*page 1", {"extra": stream("not deflated", f"/Subtype/Form/Filter/FlateDecode{FONT}")}),
        ("picture.*page 1", {"extra": stream("x", "/Subtype/Image/Width 1/Height 1")}),
        ("which letters.*page 1", {"font": "/Type0/BaseFont/A/Encoding/Identity-H/DescendantFonts[<</W[]>>]"}),
        ("attached files", {"catalog_entries": "/Names<</EmbeddedFiles<</Names[(a.pdf)<<>>]>>>>"}),
        ("XFA form", {"catalog_entries": "/AcroForm<</Fields[]/XFA[(template) 3 0 R]>>"}),
    ],
)
def test_what_a_viewer_shows_and_we_cannot_read_is_warned_of(path, cause, parts):
    written_pdf(path, [says("Body") + " /X Do" * ("extra" in parts)], **parts)
    with pytest.warns(UserWarning, match=cause):
        assert read_text(path).strip()


@pytest.mark.parametrize("damage", [(b"7 0 R 9 0 R]", b"8 9 R 9 0 R]"), (b"/Contents 6 0 R", b"/Contents 3 0 R")])
def test_a_page_that_is_gone_is_warned_of(path, damage):
    path.write_bytes(written_pdf(path, [says("One"), says("Two"), says("Three")]).read_bytes().replace(*damage))
    with pytest.warns(UserWarning, match="of its 3 pages"):
        assert read_text(path).split() == ["One", "Three"]


def test_a_form_that_uses_the_pages_font_is_read(path):
    written_pdf(path, [says("Page") + " /X Do"], stream(says("Form"), "/Subtype/Form/BBox[0 0 600 800]"))
    assert read_text(path).split() == ["Page", "Form"]


def test_headers_that_a_download_left_in_front_are_passed_over(path):
    path.write_bytes(b"HTTP/1.1 200 OK\r\n\r\n" + written_pdf(path, [says("Page")]).read_bytes())
    assert read_text(path).split() == ["Page"]
