from email.message import EmailMessage

import pytest

from infllm_plus import InputError
from infllm_plus.files import read_text
from tests.support.office_files import docx, paragraph

pytest.importorskip("anydoc")
pytestmark = pytest.mark.filterwarnings("error")

BODY = "Die Schlüssel liegen im Büro. Die Kaution beträgt 1450 €."
TEXT = f"From: office@example.org\nSubject: Übergabe\n\n{BODY}\n"


def mail(**how):
    message = EmailMessage()
    message["From"], message["Subject"] = "office@example.org", "Übergabe"
    message.set_content(BODY, **how)
    return message


def read(tmp_path, message, name="a.eml"):
    (path := tmp_path / name).write_bytes(bytes(message))
    return read_text(path)


@pytest.mark.parametrize("charset", ["utf-8", "iso-8859-15"])
@pytest.mark.parametrize("transfer", ["base64", "quoted-printable"])
def test_a_mail_reads_as_a_mail_program_shows_it(tmp_path, transfer, charset):
    message = mail(cte=transfer, charset=charset)
    assert read(tmp_path, message) == read(tmp_path, message, "without-ending") == TEXT
    assert read(tmp_path, (b"From office Mon Jan 1\n" + bytes(message)) * 2, "a.mbox") == f"{TEXT}\n{TEXT}"


def test_one_form_of_the_body_and_every_attachment_with_text(tmp_path):
    message = mail()
    message.add_alternative("<p>10<sup>6</sup></p>", subtype="html")
    message.add_attachment("Łódź", charset="iso-8859-2", filename="town.txt")
    letter = docx(tmp_path / "a.docx", paragraph("A letter.")).read_bytes()
    message.add_attachment(letter, "application", "octet-stream", filename="letter.docx")
    message.add_attachment(bytes(99), "image", "png", filename="scan.png")
    message.add_attachment(mail())
    with pytest.warns(UserWarning, match="not read: scan.png, attached to .*a.eml, is a binary file"):
        text = read(tmp_path, message)
    attached = "Attachment: town.txt\n\nŁódź\n\nAttachment: letter.docx\n\nA letter.\n\nAttachment: scan.png"
    assert text == TEXT.replace(BODY, f"10⁶\n\n{attached}") + "\n" + TEXT


def test_a_mail_that_is_cut_short_is_warned_of(tmp_path):
    (message := mail()).add_attachment("More.", filename="a.txt")
    with pytest.warns(UserWarning, match="damaged"):
        read(tmp_path, bytes(message)[:-60])


def test_an_encrypted_mail_is_refused(tmp_path):
    with pytest.raises(InputError, match="protected"):
        read(tmp_path, b"Content-Type: application/pkcs7-mime; smime-type=enveloped-data\n\nMIAGCSqG")
