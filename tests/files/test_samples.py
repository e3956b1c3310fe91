"""Other converters' sample files, which stay out of the project. What each must say was checked against its source."""

import warnings

from infllm_plus.files import read_text

SAYS = {
    "example_08.html": "Year: 2025 | Quarter: Q2 | Month: April | Revenue: $210 | Cost: $150",
    "word_tables.docx": "Header 0.0: Cell 2.0 | Header 0.1: Merged Cell 1.1 2.1 | Header 0.2: Cell 2.2",
    "text_document_03.odt": "A, B, C; Cell 1, Cell 2, Cell 3",
    "text_document_01.odt": "X² + Y2 = Z",
    "unit_test_headers_numbered.docx": "1.2.1. Section 1.2.3",
    "docx_checkboxes.docx": "☒ Orange juice\n☐ Tea",
    "eml_with_attachment.eml": "Attachment: test.txt\n\nThis is a test attachment file.",
    "right_to_left_01.pdf": "تحسين الإنتاجية وحل المشكلات",
    "SPARSE-2024-INV-1234_borderless_table.pdf": "Location: B-07 | Actual: 289 | Variance: -23",
    "google-doc-document.pdf": "Indonesia: 273.879.750¹ | Germany: 83,190,556²",
    "multicolumn.pdf": "Country: Denmark | Population (millions): 5.8 | Area (km²): 42,951",
    "libreoffice-form.pdf": "First Name: Alice",
    "test.pptx": "Slide 3\n\nA table to test parsing:",
    "test.xlsx": "Alpha: 89 | Beta: 82 | Gamma: 100 | Delta: 12",
    "test_mskanji.csv": "髙橋淳,35,名古屋",
    "test_outlook_msg.msg": "Subject: Test Email Message\n\nThis is the body of the test email message",
}
WARNS = {"test_mskanji.csv": "was read as CP932", "right_to_left_03.pdf": "ticks are not read"}


def test_every_sample_is_read_and_only_true_warnings_are_given(shared_data):
    paths = list(shared_data.glob("files/*/*"))
    assert set(SAYS) <= {path.name for path in paths}
    for path in paths:
        with warnings.catch_warnings(record=True) as said:
            warnings.simplefilter("always")
            assert SAYS.get(path.name, " ") in read_text(path), path.name
        assert [WARNS.get(path.name, "nothing") in str(one.message) for one in said] == [True] * (path.name in WARNS)
