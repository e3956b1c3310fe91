"""Fixtures for the tests of the command line."""

import pytest

from tests.support.documents import SIZES, TEXT
from tests.support.tiny import save_tiny_checkpoint


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkpoint")
    save_tiny_checkpoint(folder, max_position_embeddings=256)
    return str(folder)


@pytest.fixture
def model_options(checkpoint):
    """In float32, as the library's own default is, so that the two can be compared exactly."""
    return ["--model", checkpoint, "--set=quantization=null", *(f"--set={key}={value}" for key, value in SIZES.items())]


@pytest.fixture(autouse=True)
def in_a_folder_with_a_book(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "book.txt").write_text(TEXT, encoding="utf-16", newline="\r\n")
