"""Random weights show that the arithmetic is right. Only trained ones show that the selection finds anything."""

import re

import pytest
from huggingface_hub import snapshot_download

from infllm_plus import load_config
from infllm_plus.cli import main

# A quarter of the text is in view, so a blind selection would recall about one of the six facts.
SIZES = ["n_init=32", "n_local=192", "block_size=32", "topk=6", "exc_block_size=64"]


def test_the_demo_recalls_facts_from_far_outside_its_window(capsys):
    try:
        snapshot_download(load_config("smollm2").path, allow_patterns=["config.json", "model.safetensors"])
    except OSError as error:
        pytest.skip(f"needs the default model, which could not be downloaded: {error}")
    assert main(["demo", "--tokens", "1600", "--facts", "6", *(f"--set={size}" for size in SIZES)]) == 0
    output = capsys.readouterr().out
    assert int(re.search(r"Recalled (\d) of 6", output)[1]) >= 5, output
