"""Each value stays under its own heading and beside its own row, in every format that has tables."""

import csv
import random

import pytest

from infllm_plus import InputError
from infllm_plus.files import read_files, read_text
from tests.support.office_files import docx, epub, open_document, paragraph
from tests.support.pdfs import placed, written_pdf

pytest.importorskip("anydoc")
pytestmark = pytest.mark.filterwarnings("error")

HEADINGS = ["Depot", "Item", "Bought", "Sold"]
LEFT, ABOVE = object(), object()  # In a grid, a place that belongs to the cell on its left, or above it.


def spans(grid, row, column):
    across = next((n for n, cell in enumerate([*grid[row][column + 1 :], ""], 1) if cell is not LEFT))
    down = next((n for n, line in enumerate(grid[row + 1 :], 1) if line[column] is not ABOVE), len(grid) - row)
    return across, down


def written_rows(grid, cell, row):
    return "".join(
        row.format("".join(cell(text, *spans(grid, at, column)) for column, text in enumerate(line)))
        for at, line in enumerate(grid)
    )


def html_table(grid):
    def cell(text, across, down):
        return f"<td colspan={across} rowspan={down}>{text}" if isinstance(text, str) else ""

    return f"<table>{written_rows(grid, cell, '<tr>{}')}</table>"


def word_table(grid):
    def cell(text, across, down):
        merge = "<w:vMerge/>" if text is ABOVE else '<w:vMerge w:val="restart"/>' * (down > 1)
        content = paragraph() if text is ABOVE else text if str(text).startswith("<w:") else paragraph(str(text))
        return "" if text is LEFT else f'<w:tc><w:tcPr><w:gridSpan w:val="{across}"/>{merge}</w:tcPr>{content}</w:tc>'

    return f"<w:tbl>{written_rows(grid, cell, '<w:tr>{}</w:tr>')}</w:tbl>"


def odf_table(grid):
    def cell(text, across, down):
        if not isinstance(text, str):
            return "<table:covered-table-cell/>"
        content = text if text.startswith("<") else f"<text:p>{text}</text:p>"
        size = f'table:number-columns-spanned="{across}" table:number-rows-spanned="{down}"'
        return f"<table:table-cell {size}>{content}</table:table-cell>"

    return (
        f'<table:table table:name="S">{written_rows(grid, cell, "<table:table-row>{}</table:table-row>")}</table:table>'
    )


def origins(grid):
    places = ((row, column, text) for row, line in enumerate(grid) for column, text in enumerate(line))
    return [(row, column, text, *spans(grid, row, column)) for row, column, text in places if isinstance(text, str)]


def write(path, grid):
    match path.suffix:
        case ".html":
            path.write_text(html_table(grid))
        case ".epub":
            epub(path, html_table(grid))
        case ".docx":
            docx(path, word_table(grid))
        case ".odt" | ".ods":
            open_document(path, odf_table(grid))
        case ".xlsx":
            sheet = (book := pytest.importorskip("openpyxl").Workbook()).active
            for row, column, text, across, down in origins(grid):
                sheet.cell(row + 1, column + 1, text or None)
                if across * down > 1:
                    sheet.merge_cells(None, row + 1, column + 1, row + down, column + across)
            book.save(path)
        case ".pptx":
            slides = pytest.importorskip("pptx").Presentation()
            shapes = slides.slides.add_slide(slides.slide_layouts[6]).shapes
            table = shapes.add_table(len(grid), len(grid[0]), 0, 0, 900, 900).table
            for row, column, text, across, down in origins(grid):
                if across * down > 1:
                    table.cell(row, column).merge(table.cell(row + down - 1, column + across - 1))
                table.cell(row, column).text = text
            slides.save(path)
        case ".rtf":
            rows = ""
            for at, line in enumerate(grid):
                cells = [
                    (column, text, *spans(grid, at, column)) for column, text in enumerate(line) if text is not LEFT
                ]
                rows += r"\trowd" + "".join(
                    (r"\clvmrg" if text is ABOVE else r"\clvmgf" * (down > 1)) + rf"\cellx{900 * (column + across)}"
                    for column, text, across, down in cells
                )
                rows += "".join(rf"\intbl {'' if text is ABOVE else text}\cell" for _, text, *_ in cells) + r"\row"
            path.write_text(rf"{{\rtf1{rows}}}")
        case ".csv":
            with path.open("w", newline="") as file:
                csv.writer(file, delimiter=";").writerows(grid)
        case ".pdf":
            cells = [(row, column, text) for row, column, text, *_ in origins(grid) if text]
            pages = [
                [(50 + 120 * x, 760 - 20 * (y % 12), text) for y, x, text in cells if y // 12 == n] for n in (0, 1, 2)
            ]
            written_pdf(path, [placed([*page, (300, 30, f"Page {n}")]) for n, page in enumerate(pages, 1) if page])
    return path


MERGING = ["html", "epub", "docx", "odt", "ods", "xlsx", "pptx", "rtf"]


@pytest.mark.parametrize("kind", [*MERGING, "csv", "pdf"])
def test_every_row_of_a_long_table_brings_its_headings(tmp_path, kind):
    for rng in map(random.Random, range(3)):
        figures = ([str(rng.randrange(999)) * (rng.random() < 0.7) for _ in "ab"] for _ in range(30))
        rows = [[f"Depot{at}", rng.choice(["bolts", "wing nuts"]), *pair] for at, pair in enumerate(figures)]
        lines = read_text(write(tmp_path / f"a.{kind}", [HEADINGS, *rows])).splitlines()
        read = [dict(cell.split(": ") for cell in line.split(" | ")) for line in lines if line.startswith("Depot: ")]
        assert read == [{name: cell for name, cell in zip(HEADINGS, row, strict=True) if cell} for row in rows]


@pytest.mark.parametrize("kind", MERGING)
def test_a_merged_cell_stands_in_each_place_that_it_covers(tmp_path, kind):
    grid = [HEADINGS, ["North", "bolts", "41", "17"], [ABOVE, "nuts", "", "23"], ["Total", LEFT, "41", "40"]]
    expected = "Depot | Item | Bought | Sold\nNorth | bolts | 41 | 17\nNorth | nuts | | 23\nTotal | Total | 41 | 40\n"
    assert expected in read_text(write(tmp_path / f"a.{kind}", grid))


@pytest.mark.parametrize("kind", MERGING)
def test_headings_in_two_rows_below_a_title_are_joined(tmp_path, kind):
    top = [["Stock", LEFT, LEFT], ["Depot", "2024", LEFT], [ABOVE, "In", "Out"]]
    text = read_text(write(tmp_path / f"a.{kind}", top + [["North", str(n), "7"] for n in range(20)]))
    assert "Stock\n" in text and "Depot: North | 2024 In: 11 | 2024 Out: 7\n" in text


@pytest.mark.parametrize("kind", ["html", "docx", "xlsx", "csv", "pdf"])
def test_a_first_row_of_values_is_not_taken_for_headings(tmp_path, kind):
    pairs = [["Name", "Ada"], *([f"Detail {letter}", "unknown"] for letter in "abcdefghijklmno")]
    for grid in (pairs, [[f"Depot{n}", str(n), "7"] for n in range(20)]):
        assert ": " not in read_text(write(tmp_path / f"a.{kind}", grid)).partition("\n")[2]


@pytest.mark.parametrize(("kind", "table"), [("html", html_table), ("docx", word_table), ("odt", odf_table)])
def test_a_table_inside_a_cell_keeps_its_rows(tmp_path, kind, table):
    grid = [["Depot", "Stock"], ["North", table([["2021", "4150"], ["2022", "7730"]])]]
    assert "North | 2021, 4150; 2022, 7730" in read_text(write(tmp_path / f"a.{kind}", grid))


def test_a_row_that_starts_late_and_a_caption(tmp_path):
    late = f'<w:tr><w:trPr><w:gridBefore w:val="1"/></w:trPr><w:tc>{paragraph("4150")}</w:tc></w:tr></w:tbl>'
    word = docx(tmp_path / "a.docx", word_table([["North", "7730"]]).replace("</w:tbl>", late))
    assert read_text(word) == "North | 7730\n| 4150\n"
    (page := tmp_path / "a.html").write_text(
        "<table><caption>Stock</caption><tfoot><tr><td>c<td>d<tbody><tr><td>a<td>b"
    )
    assert read_text(page) == "Stock\na | b\nc | d\n"


def test_a_second_table_on_a_sheet_has_its_own_headings_and_an_empty_row_changes_none(tmp_path):
    first = [HEADINGS, *([f"Depot{n}", "bolts", "1", "2"] for n in range(9)), [""] * 4, ["Last", "nuts", "3", "4"]]
    second = [[""] * 4, ["Driver", "Van", "Hours", ""], ["Ada", "blue", "8", ""]]
    text = read_text(write(tmp_path / "a.xlsx", first + second))
    assert "Depot: Last | Item: nuts | Bought: 3 | Sold: 4\n" in text and "Driver: Ada | Van: blue | Hours: 8\n" in text


def test_a_csv_file_keeps_its_lines_and_raw_keeps_its_source(tmp_path):
    path = write(tmp_path / "a.csv", [HEADINGS, ["a", "two\nlines", "1", "2"], *[["North", "x; y", "3", "4"]] * 20])
    text, (source,) = read_files(path)
    assert source.has_lines and text.split("\n")[3] == "Depot: North | Item: x; y | Bought: 3 | Sold: 4"
    assert read_text(path, raw=True) == path.read_text()


def test_a_pdfs_debit_and_credit_do_not_read_alike(tmp_path):
    top = [(50, 700, "Item"), (200, 700, "Debit"), (350, 700, "Credit"), (50, 680, "Transfer")]
    rows = [read_text(written_pdf(tmp_path / "a.pdf", [placed([*top, (x, 680, "250.00")])])) for x in (200, 350)]
    assert [text.splitlines()[1] for text in rows] == ["Transfer | 250.00 |", "Transfer | | 250.00"]


@pytest.mark.parametrize("turned", ["", "0 1 -1 0 800 0 cm"], ids=["upright", "sideways"])
def test_a_pdfs_wrapped_cells_and_figures_set_to_the_right(tmp_path, turned):
    cells = [(50, 700, "Item"), (200, 700, "Note"), (350, 700, "Sum")]
    for y in range(670, 400, -40):
        cells += [(50, y, "Wing"), (50, y - 13, "nuts"), (200, y, "sent by"), (200, y - 13, "boat"), (420, y, str(y))]
    text = read_text(written_pdf(tmp_path / "a.pdf", [f"{turned} {placed(cells)}"]))
    assert text.splitlines()[2] == "Item: Wing nuts | Note: sent by boat | Sum: 630"


def test_a_pdfs_ruled_lines_show_which_cells_are_merged(tmp_path):
    cells = [(60, 700, "Fact"), (160, 700, "Spain"), (260, 700, "Italy"), (60, 680, "Money"), (215, 680, "Euro")]
    rules = " ".join(f"{x} {675 + 20 * (x == 250)} m {x} 715 l S" for x in (50, 150, 250, 350))
    cells += [(60, 660, "Code"), (160, 660, "34"), (260, 660, "39")]
    assert "Money | Euro | Euro\n" in read_text(written_pdf(tmp_path / "a.pdf", [f"{placed(cells)} {rules}"]))


def test_spans_that_multiply_a_small_file_are_refused(tmp_path):
    for rows in ("<tr><td colspan=1000>x" * 5000, f"<tr><td colspan=1000 rowspan=0>{'x' * 999}<td>y" + "<tr>" * 999):
        (path := tmp_path / "a.html").write_text(f"<table>{rows}")
        with pytest.raises(InputError, match="limit"):
            read_text(path)
