import io
import json
import sys

import pytest

from infllm_plus import InputError, MissingDependencyError
from infllm_plus.files import Source, limits, read_files, read_text
from tests.support.office_files import docx, epub, paragraph

pytest.importorskip("selectolax")
pytestmark = pytest.mark.filterwarnings("error")

PICTURE = "iVBORw0KGgoAAAANSUhEUg" * 100
PAGE = f"""<!DOCTYPE html><html><head><title>Menu</title><style>p {{ color: red }}</style></head><body>
<main><script>var x = 1</script><p>The caf&eacute; <img alt="a cup" src="data:image/png;base64,{PICTURE}"></p>
<table><tr><th>Drink</th><th>Price</th></tr><tr><td>Tea</td><td>2</td></tr></table>
<ol start="3"><li>Pay</ol><pre>if x:\n    pass</pre></main>
<iframe src="other.txt"></iframe><footer>Closed on Mondays</footer></body></html>"""
PAGE_TEXT = "Menu\n\nThe café a cup\n\nDrink | Price\nTea | 2\n\n3. Pay\n\nif x:\n    pass\n\nClosed on Mondays\n"


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def written(name, text, encoding="utf-8"):
    with open(name, "w", encoding=encoding) as file:
        file.write(text)
    return name


@pytest.mark.parametrize(("name", "encoding"), [("a.html", "utf-8"), ("A.HTM", "utf-16"), ("saved", "utf-8-sig")])
def test_a_page_gives_all_its_text_and_nothing_else(name, encoding):
    written("other.txt", "Another file, which the page must not pull in.")
    assert read_files(written(name, PAGE, encoding)) == (PAGE_TEXT, [Source(0, name, has_lines=False)])
    assert read_files(name, raw=True) == (PAGE, [Source(0, name)])


def test_a_piped_page_and_one_saved_as_a_single_file(monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(PAGE.encode())))
    assert read_text("-") == PAGE_TEXT
    part = "Content-Type: text/html\nContent-Transfer-Encoding: quoted-printable\n\n<p>The caf=C3=\n=A9</p>"
    message = f'Content-Type: multipart/related; boundary="b"\n\n--b\n{part}\n--b--\n'
    assert read_text(written("a.mhtml", message)) == "The café\n"


def test_a_notebook_gives_its_cells_and_one_form_of_each_output():
    forms = [
        {"text/plain": "a table", "text/html": "<b>a table</b>"},
        {"text/plain": "<IPython.core.display.HTML object>", "text/html": "<script>x</script><b>Shown</b>"},
        {"text/plain": "<IPython.core.display.Markdown object>", "text/markdown": "Marked"},
        {"image/png": PICTURE},
    ]
    outputs = [{"output_type": "display_data", "metadata": {}, "data": data} for data in forms]
    outputs.append({"output_type": "stream", "name": "stdout", "text": "Printed"})
    outputs.append({"output_type": "error", "ename": "E", "evalue": "", "traceback": ["\x1b[0;31mKeyError\x1b[0m"]})
    cells = [
        {"cell_type": "markdown", "metadata": {}, "source": "The café.\n\n<div>Boxed</div>"},
        {"cell_type": "raw", "metadata": {}, "source": "Raw"},
        {"cell_type": "code", "metadata": {}, "source": "if x:\n\tshow()", "execution_count": 1, "outputs": outputs},
    ]
    notebook = {"cells": cells, "metadata": {}, "nbformat": 4, "nbformat_minor": 4}
    text = read_text(written("a.ipynb", json.dumps(notebook)))
    assert " ".join(text.split()) == "The café. <div>Boxed</div> Raw if x: show() a table Shown Marked Printed KeyError"
    assert "if x:\n\tshow()" in text


def test_a_book_gives_its_chapters_in_reading_order(tmp_path):
    assert read_text(epub(tmp_path / "a.epub", "<script/><p>The café</p>", "<p>中文</p>")) == "The café\n\n中文\n"


def test_tags_that_never_close_lose_no_text_and_too_many_are_refused():
    assert read_text(written("a.html", "<font><div>x" * 2000)).split() == ["x"] * 2000
    with pytest.raises(InputError, match="nested past the limit"):
        read_text(written("a.html", "<div>" * 100_000))


@pytest.mark.parametrize(
    ("declared", "encoding", "text"),
    [("ISO-8859-2", "iso8859-2", "Łódź ma ćmę"), ("gb2312", "gbk", "曹操"), ("iso-8859-1", "utf-8", "café")],
)
def test_a_page_that_is_not_utf8_is_read_in_the_encoding_that_it_declares(declared, encoding, text):
    assert read_text(written("a.html", f'<meta charset="{declared}"><p>{text}', encoding)) == text + "\n"


def test_a_text_area_and_a_notebook_from_colab_without_its_ending():
    assert read_text(written("a.html", "<textarea rows=2>a &lt; b</textarea>")).strip() == "a < b"
    cells = [{"cell_type": "markdown", "metadata": {}, "source": "Hello"}]
    notebook = {"nbformat": 4, "nbformat_minor": 0, "metadata": {}, "cells": cells}
    assert read_text(written("piped", json.dumps(notebook))) == "Hello\n"


def test_a_picture_inside_plain_text_is_warned_of():
    with pytest.warns(UserWarning, match="a.md holds base64"):
        read_text(written("a.md", f"![](data:image/png;base64,{PICTURE})"))


def test_without_the_extra_the_source_is_read_with_a_warning(monkeypatch):
    docx("menu.docx", paragraph("Text"))
    for module in ("anydoc", "selectolax.lexbor"):
        monkeypatch.setitem(sys.modules, module, None)
    with pytest.warns(UserWarning, match="pip install firecrawl-anydoc"):
        assert read_text(written("a.html", PAGE)) == PAGE
    with pytest.raises(MissingDependencyError, match="menu.docx.*pip install firecrawl-anydoc"):
        read_text("menu.docx")


@pytest.mark.parametrize("name", ["a.ipynb", "a.mhtml"])
def test_a_damaged_file_is_named(name):
    with pytest.raises(InputError, match=f"{name} could not be read as"):
        read_text(written(name, '{"cells": ['))


def test_a_page_that_only_a_script_fills_is_not_dropped_in_silence():
    written("notes.txt", "A note.")
    with pytest.raises(InputError, match="app.html holds no text.*--raw"):
        read_text(written("app.html", "<script>show()</script>"))
    written("page.html", PAGE)
    with pytest.warns(UserWarning) as caught:
        read_files(".")
    assert [str(warning.message)[:28] for warning in caught] == [
        "Skipped app.html: it cannot ",
        "Read only the text of page.h",
    ]


def test_markup_past_the_limit_is_refused_but_pictures_do_not_count(monkeypatch):
    monkeypatch.setattr(limits, "MAX_MARKUP_BYTES", 1000)
    assert read_text(written("a.html", PAGE)) == PAGE_TEXT
    for name in (written("b.html", PAGE * 3), docx("a.docx", paragraph("Text") * 20)):
        with pytest.raises(InputError, match="limit"):
            read_text(name)
