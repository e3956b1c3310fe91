import encodings
import io
import pkgutil
import random
import subprocess
import sys
from contextlib import suppress

import pytest

from infllm_plus import InputError, MissingDependencyError
from infllm_plus.files import Source, limits, read_files, read_text
from tests.support.pdfs import pdf_of

WESTERN = "“Déjà vu,” said the café’s owner — again.\nA ação custa 5 €; die Größe ist gleich.\n"
CHINESE = "今天天气很好，我们一起去公园散步。\n他说：“这本书的第三章最有意思，大家都应该看一看。”\n"
TYPOGRAPHIC = "“It’s late,” she said—and left.\n"


def written(tmp_path, data, name="file.txt"):
    path = tmp_path / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
    return path


SAMPLES = [
    *((text, encoding) for text in (WESTERN, CHINESE) for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-32")),
    *((WESTERN, encoding) for encoding in ("utf-16-le", "utf-16-be", "cp1252")),
    (CHINESE, "gb18030"),
    (TYPOGRAPHIC, "cp1252"),
    ("Привет, как дела? Это русский текст.", "cp1251"),
    ("これは日本語の文章です。今日は天気がいいですね。", "shift_jis"),
    ("안녕하세요. 오늘 날씨가 참 좋습니다. 우리는 학교에 갑니다.", "euc_kr"),
    ("Była mała, a potem urosła.", "cp1250"),
    ("\x1b[31mA coloured log\x1b[0m with ~{ab~} in it.\n", "utf-8"),
    ('(format t "~{~a~}" names)\n', "utf-8"),
    ("氏名,部署,内線\n" + "山田花子,営業部,201\n髙田一郎,総務部,305\n" * 5, "cp932"),
    (TYPOGRAPHIC, "gb18030"),
    (TYPOGRAPHIC, "mac_roman"),
    (CHINESE, "utf-16-le"),
]


@pytest.mark.filterwarnings("ignore:.*is not UTF-8")
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(("text", "encoding"), SAMPLES)
def test_usual_encodings_and_line_ends_read_alike(tmp_path, text, encoding, line_end):
    assert read_text(written(tmp_path, text.replace("\n", line_end).encode(encoding))) == text


@pytest.mark.filterwarnings("error")
def test_a_named_encoding_and_utf8_need_no_warning(tmp_path):
    for text, encoding in SAMPLES:
        assert read_text(written(tmp_path, text.encode(encoding)), None if encoding == "utf-8" else encoding) == text


def test_with_the_old_chardet_of_lm_eval_nothing_is_guessed(tmp_path, monkeypatch):
    monkeypatch.setattr("chardet.__version__", "6.0.0")
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        assert read_text(written(tmp_path, WESTERN.encode(encoding))) == WESTERN
    with pytest.raises(InputError, match="--encoding.*pip install --upgrade chardet"):
        read_text(path := written(tmp_path, WESTERN.encode("cp1252")))
    assert read_text(path, "cp1252") == WESTERN


def test_plain_text_imports_no_converter(tmp_path):
    program = "import sys; from infllm_plus.files import read_text; read_text(sys.argv[1]); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program, written(tmp_path, b"Text.")], text=True).split()
    assert not {"anydoc", "lxml", "pypdfium2", "selectolax", "oxmsg", "torch"} & set(loaded)


def test_a_code_page_is_detected_from_the_whole_file_and_named(tmp_path):
    text = "A plain line of English text.\n" * 10_000 + WESTERN
    with pytest.warns(UserWarning, match="(?i)file.txt is not UTF-8.*windows-1252.*--encoding"):
        assert read_text(written(tmp_path, text.encode("cp1252"))) == text


@pytest.mark.parametrize("data", ["Un café très serré.".encode(), CHINESE.encode() * 50], ids=["French", "Chinese"])
def test_damaged_utf8_is_not_read_as_another_encoding(tmp_path, data):
    with pytest.raises(InputError, match=f"not valid utf-8 at byte {len(data):,}"):
        read_text(written(tmp_path, data + b"\xe9 and on."))


@pytest.mark.parametrize("encoding", [None, "latin-1"])
def test_binary_files_are_refused(tmp_path, encoding):
    for data in [bytes(64), b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", *(random.Random(n).randbytes(2000) for n in range(20))]:
        with pytest.raises(InputError, match="binary"):
            read_text(written(tmp_path, data), encoding)


def test_a_stray_zero_byte_is_named_with_its_line(tmp_path):
    with pytest.raises(InputError, match="zero byte on line 3"):
        read_text(written(tmp_path, (WESTERN + "\0" + WESTERN).encode()))


def test_a_wrong_path_or_encoding_is_named(tmp_path):
    with pytest.raises(InputError, match="absent.txt"):
        read_text(tmp_path / "absent.txt")
    with pytest.raises(InputError, match="'klingon' is not a text encoding"):
        read_text(written(tmp_path, b"text"), "klingon")


@pytest.mark.parametrize("encoding", ["idna", "punycode", "undefined", "rot13", "hex", "utf\0", "\udcff"])
def test_a_codec_that_is_not_for_text_is_refused(tmp_path, encoding):
    with pytest.raises(InputError, match="is not a text encoding"):
        read_text(written(tmp_path, WESTERN.encode("cp1252")), encoding)


def test_every_codec_of_python_gives_text_or_an_input_error(tmp_path):
    texts = set()
    for data in (b"xn--a. Plain text", WESTERN.encode("cp1252"), CHINESE.encode("gb18030")):
        path = written(tmp_path, data)
        for codec in pkgutil.iter_modules(encodings.__path__):
            with suppress(InputError):
                texts.add(read_text(path, codec.name))
    assert {WESTERN, CHINESE} <= texts


@pytest.mark.parametrize(("limit", "value"), [("MAX_FILE_BYTES", 9), ("MAX_CHARACTERS", 19), ("MAX_FILES", 1)])
def test_limits_are_enforced(tmp_path, monkeypatch, limit, value):
    for name in "ab":
        written(tmp_path, b"0123456789", name)
    monkeypatch.setattr(limits, limit, value)
    with pytest.raises(InputError, match="limit"):
        read_files([tmp_path])


def test_a_folder_is_read_in_order_without_hidden_or_binary_files(tmp_path):
    written(tmp_path, WESTERN.encode("cp1252"), "sub/b.txt")
    written(tmp_path, CHINESE.encode(), "a.md")
    written(tmp_path, b"hidden", ".git/config")
    written(tmp_path, b"", "empty.py")
    written(tmp_path, bytes(32), "image.png")
    with pytest.warns(UserWarning, match="image.png"):
        text, (first, second) = read_files([tmp_path], "cp1252")
    assert (first.name, second.name) == (str(tmp_path / "a.md"), str(tmp_path / "sub" / "b.txt"))
    assert text[first.start : second.start] == f"File: {first.name}\n\n{CHINESE}"
    assert text[second.start :] == f"\n\nFile: {second.name}\n\n{WESTERN}"


def test_nothing_to_read_is_refused(tmp_path):
    with pytest.raises(InputError, match="no text file"):
        read_files([tmp_path])
    with pytest.raises(InputError, match="file.txt is empty"):
        read_files([written(tmp_path, b"\xef\xbb\xbf\r\n")])


def test_standard_input_is_decoded_like_a_file(monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(CHINESE.encode("utf-16"))))
    assert read_files(["-"]) == (CHINESE, [Source(0, "standard input")])


@pytest.mark.filterwarnings("ignore:.*no text on")
def test_a_pdf_keeps_its_page_numbers(tmp_path):
    text, sources = read_files([written(tmp_path, pdf_of(["First page.", "", "Third page."]), "paper.pdf")])
    assert [source.page for source in sources] == [1, 2, 3]
    assert text[: sources[1].start].strip() == "First page."
    assert text[sources[2].start :].strip() == "Third page."


def test_unreadable_pdfs_name_the_cause(tmp_path, monkeypatch):
    causes = {"no text layer": pdf_of([""]), "password": pdf_of(["x"], "secret"), "as PDF": pdf_of(["x"])[:200]}
    for cause, data in causes.items():
        with pytest.raises(InputError, match=cause):
            read_text(written(tmp_path, data))
    monkeypatch.setitem(sys.modules, "pypdfium2", None)
    with pytest.raises(MissingDependencyError, match="pip install pypdfium2$"):
        read_text(written(tmp_path, b"%PDF-1.7"))


@pytest.mark.parametrize("encoding", ["cp1252", "gb18030"])
def test_naming_an_encoding_still_skips_a_folders_binary_files(tmp_path, encoding):
    written(tmp_path, TYPOGRAPHIC.encode(encoding))
    written(tmp_path, random.Random(0).randbytes(2000), "image.png")
    with pytest.warns(UserWarning, match="image.png"):
        assert read_files([tmp_path], encoding)[0].endswith(TYPOGRAPHIC)


def test_a_lone_path_is_not_taken_for_a_list_of_letters(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    written(tmp_path, b"A text.", "book")
    assert read_files("book") == ("A text.", [Source(0, "book")])


@pytest.mark.filterwarnings("ignore:.*which letters")
def test_a_pdf_is_read_despite_stray_bytes_and_warns_of_pages_without_text(tmp_path):
    with pytest.warns(UserWarning, match="1 of its 2 pages, the first being page 2"):
        assert read_text(written(tmp_path, b"\xef\xbb\xbf\r\n" + pdf_of([r"a\000b", ""]))).strip() == "a\ufffdb"


def test_a_pdf_past_a_limit_is_refused(tmp_path, monkeypatch):
    path = written(tmp_path, pdf_of(["First page.", "Second page."]))
    monkeypatch.setattr(limits, "MAX_CHARACTERS", 12)
    with pytest.raises(InputError, match="12 characters"):
        read_text(path)
    monkeypatch.setattr(limits, "MAX_PAGES", 1)
    with pytest.raises(InputError, match="1 pages"):
        read_text(path)


def test_a_saved_document_inside_a_folder_is_not_read_as_text(tmp_path):
    written(tmp_path, b"A text.")
    written(tmp_path, b'{"text": "A text."}', "saved/infllm-document.json")
    with pytest.warns(UserWarning, match="saved document"):
        assert read_files([tmp_path])[0] == "A text."


def test_a_folder_is_read_despite_figures_and_links_and_each_is_named(tmp_path):
    written(tmp_path, b"A text.", "notes/a.txt")
    written(tmp_path, pdf_of([""]), "notes/figure.pdf")
    (tmp_path / "notes" / "chapters").symlink_to(written(tmp_path, b"More.", "elsewhere/b.txt").parent)
    (tmp_path / "notes" / "moved.txt").symlink_to("absent.txt")
    with pytest.warns(UserWarning) as caught:
        assert read_files(tmp_path / "notes")[0].endswith("A text.")
    causes = [
        "chapters: it is a link to a folder",
        "moved.txt: it is a broken link",
        "figure.pdf has no text layer",
    ]
    assert all(cause in str(warning.message) for cause, warning in zip(causes, caught, strict=True))
