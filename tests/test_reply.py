"""A long reply is streamed from its latest tokens only, and reads as if it were decoded whole."""

import random

import pytest
import torch
from tokenizers import Tokenizer, decoders, models, normalizers
from transformers import PreTrainedTokenizerFast

from infllm_plus.document.generation import _stop_criterion
from infllm_plus.text.reply import ReplyDecoder, ReplyStreamer
from tests.support.tiny import tiny_tokenizer

STOP = "\nQuestion:"
WORDS = {"mixed": ["a", " b", " ", "  ", "\n", "\nQuest", ".", "é", "曹", "🐋", "<|pad|>"], "chinese": ["曹", "操"]}


def sentencepiece_tokenizer():
    vocabulary = ["▁", "a", "b", *(f"<0x{byte:02X}>" for byte in range(256))]
    backend = Tokenizer(models.BPE({piece: n for n, piece in enumerate(vocabulary)}, [], byte_fallback=True))
    backend.normalizer = normalizers.Replace(" ", "▁")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", left=1)]
    backend.decoder = decoders.Sequence(steps)
    return PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="<|pad|>")


def watched(tokenizer, monkeypatch):
    """The length of each call to decode."""
    lengths, decode = [], tokenizer.decode
    monkeypatch.setattr(tokenizer, "decode", lambda ids, **options: lengths.append(len(ids)) or decode(ids, **options))
    return lengths


@pytest.mark.parametrize("make_tokenizer", [tiny_tokenizer, sentencepiece_tokenizer])
@pytest.mark.parametrize("words", WORDS)
@pytest.mark.parametrize(
    ("follows_text", "stop", "most_at_once"), [(False, None, 1), (True, STOP, 1), (False, STOP, 5)]
)
def test_each_piece_is_what_the_whole_reply_has_settled(
    monkeypatch, make_tokenizer, words, follows_text, stop, most_at_once
):
    tokenizer, rng = make_tokenizer(), random.Random(0)
    ids = tokenizer.encode("".join(rng.choices(WORDS[words], k=250)) + STOP + " a" * 50)
    whole, lengths = ReplyDecoder(make_tokenizer(), follows_text, stop), watched(tokenizer, monkeypatch)
    pieces, end, settled = [], 0, ""
    streamer = ReplyStreamer(ReplyDecoder(tokenizer, follows_text, stop), pieces.append)
    streamer.put(torch.tensor([[5, 6]]))
    while end < len(ids):
        start, end = end, end + rng.randint(1, most_at_once)
        streamer.put(torch.tensor(ids[start:end]))
        settled = max(settled, whole.settled(ids[:end]), key=len)
        assert "".join(pieces) == settled
    streamer.end()
    assert "".join(pieces) == streamer.sent == whole.decode(ids)
    assert max(lengths) < 200 < len(ids) / 2


@pytest.mark.parametrize("at_once", [1, 70])
def test_the_stop_is_found_in_the_latest_tokens_and_never_in_the_prompt(monkeypatch, at_once):
    tokenizer = tiny_tokenizer()
    prompt, reply = tokenizer.encode(STOP), tokenizer.encode("a" * 345 + STOP + "b" * 70)
    rows, lengths = torch.tensor([prompt + reply]), watched(tokenizer, monkeypatch)
    has_stopped = _stop_criterion(ReplyDecoder(tokenizer, False, STOP), len(prompt))
    ends = range(at_once, len(reply), at_once)
    found = next(end for end in ends if has_stopped(rows[:, : len(prompt) + end]))
    assert found == next(end for end in ends if end >= 345 + len(STOP))
    assert max(lengths) < 110
