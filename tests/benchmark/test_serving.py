"""The serving measure's arithmetic, and the command on a tiny model. Nothing here asserts how long anything takes."""

import json
import math

import pytest

from benchmark.speed.__main__ import main
from benchmark.speed.serving import CLIENTS, Streamed, tokens_a_second
from infllm_plus import InputError
from tests.support.documents import SIZES
from tests.support.tiny import save_tiny_checkpoint


def test_decoding_is_timed_only_while_every_client_decodes():
    def reply(*moments):
        return Streamed((0, 0), [(moment, 0) for moment in moments], {})

    assert tokens_a_second([reply(1, 2, 3, 4), reply(2, 3, 4, 16)], clock=0) == (4 / 2, 8 / 16)
    assert math.isnan(tokens_a_second([reply(1, 2), reply(3, 4)], clock=0)[0])


def test_the_command_asks_about_a_cached_text_with_one_client_and_with_several(tmp_path, capsys):
    settings = [f"path={save_tiny_checkpoint(tmp_path / 'tiny')}", *(f"{key}={size}" for key, size in SIZES.items())]
    options = ["--serving", "--lengths", "200", "--new_tokens", "3", "--output_dir_path", str(tmp_path), *settings]
    assert main(options) == 0
    [result] = json.loads((tmp_path / "serving.json").read_text())["results"]
    first, second = (result[name]["usage"]["prompt_tokens_details"]["cached_tokens"] for name in ("first", "second"))
    assert first == 0 and second > 200
    counts = [[len(reply["tokens"]) for reply in own] for own in result["alone"] + result["together"]]
    assert counts == [[3], [3], [3] * CLIENTS] and "second / first" in capsys.readouterr().out
    with pytest.raises(InputError, match="one checkpoint"):
        main([*options, "--shape", "tiny"])
