"""Our tokenizing against the tokenizer's own, for a whole text at once."""

import random
import sys
from functools import cache

import pytest
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from infllm_plus import InputError
from infllm_plus.config import Config
from infllm_plus.config.sizes import derive_sizes
from infllm_plus.document.content import Content
from infllm_plus.generation.prompt import question_prompt
from infllm_plus.text import tokens
from infllm_plus.text.prompt import PromptFormat
from infllm_plus.text.templates import ChatTemplate
from infllm_plus.text.tokens import Piece, encode, encode_text, encoder_of
from tests.support.documents import SIZES
from tests.support.tiny import tiny_tokenizer

CHINESE = list("天下大势分久必合周末七国争并入于秦")
WORDS = ["the", " whale", "'s", " ", "    ", "\n", "\n  \n", "\t", ". ", "aaaa", "123", "7", "🐋", "e\u0301", *CHINESE]
LLAMA_3 = r"'s|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
KINDS = {  # The normalizer and the pre-tokenizer.
    "gpt-2": (None, pre_tokenizers.ByteLevel(add_prefix_space=True)),
    "llama-3": (
        normalizers.NFC(),
        pre_tokenizers.Sequence(
            [pre_tokenizers.Split(Regex(LLAMA_3), "isolated"), pre_tokenizers.ByteLevel(False, use_regex=False)]
        ),
    ),
    "metaspace": (None, pre_tokenizers.Metaspace(prepend_scheme="first", split=False)),
    "prepend": (normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]), None),
}


def encode_chat(tokenizer, message, conv_type=None):
    return ChatTemplate(tokenizer, conv_type).encode_message(message)


@cache
def trained(kind):
    backend, rng = Tokenizer(models.BPE()), random.Random(0)
    backend.normalizer, backend.pre_tokenizer = KINDS[kind]
    alphabet, special = pre_tokenizers.ByteLevel.alphabet(), ["<s>", AddedToken("</s>", rstrip=True)]
    trainer = trainers.BpeTrainer(vocab_size=600, special_tokens=special, initial_alphabet=alphabet, max_token_length=9)
    backend.train_from_iterator(
        ["".join(rng.choices(WORDS, k=40)) + rng.choice(WORDS) * 9 for _ in range(200)], trainer
    )
    backend.add_tokens(["\t\t", "whale."])
    return PreTrainedTokenizerFast(tokenizer_object=backend)


@pytest.fixture
def windows(monkeypatch):
    """Small windows, and the length of each that is tokenized."""
    for name, value in {"WINDOW": 256, "MARGIN": 32, "LONGEST_RUN": 2048}.items():
        monkeypatch.setattr(tokens, name, value)
    lengths, window = [], tokens.Encoder._window

    def watched(self, text, first, end):
        lengths.append(end - first)
        return window(self, text, first, end)

    monkeypatch.setattr(tokens.Encoder, "_window", watched)
    return lengths


def assert_as_a_whole(tokenizer, text):
    whole = tokenizer.backend_tokenizer.encode(text)
    ids, starts = encoder_of(tokenizer).encode([Piece(text)])
    assert (ids.tolist(), starts.tolist()) == (whole.ids, [start for start, _ in whole.offsets])


@pytest.mark.parametrize("kind", KINDS)
def test_windows_give_the_tokens_of_the_whole(kind, windows):
    rng = random.Random(1)
    for _ in range(25):
        parts = [
            rng.choice(["".join(rng.choices([*WORDS, "<s>", "</s>"], k=300)), rng.choice(WORDS) * rng.randrange(300)])
            for _ in range(6)
        ]
        assert_as_a_whole(trained(kind), "".join(parts))
    assert len(windows) > 200


@pytest.mark.parametrize("alphabet", [CHINESE, " ", "\n", " \n", "a", "0123456789"], ids=repr)
@pytest.mark.parametrize("kind", KINDS)
def test_a_text_with_no_place_to_cut_is_still_taken_in_windows(kind, alphabet, windows):
    assert_as_a_whole(trained(kind), "the" + "".join(random.Random(2).choices(alphabet, k=12_001)) + "the")
    assert max(windows) < 4096


def test_a_long_question_is_refused_from_its_start(windows):
    prompt = PromptFormat(tiny_tokenizer(), None)
    document = Content("A ship.", (), *prompt.encode_document("A ship."))
    windows.clear()
    with pytest.raises(InputError, match="holds 48"):
        question_prompt(prompt, derive_sizes(Config(**SIZES), 256), "Who is the captain? " * 5000, document, "", True)
    assert sum(windows) < 1000


@pytest.mark.parametrize(
    ("added", "is_control"),
    [(text, True) for text in ("</think>", "<tool_call>", "<｜User｜>", "[TOOL_CALLS]", "###Bot", '<|"|>', "◁think▷")]
    + [(text, False) for text in ("<table>", "</b>", "COVID-19", "assistant", "\n\n", "->")],
)
def test_control_tokens_stay_text_and_other_added_tokens_do_not(added, is_control):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template += "###Bot"
    spelt = encode_text(tokenizer, added)
    tokenizer.add_tokens([added])
    token = len(tokenizer) - 1
    assert encode_text(tokenizer, added) == (spelt if is_control else [token])
    assert encode(tokenizer, [Piece(added)]) == [token]
    assert encode_chat(tokenizer, f"a{added}").count(token) == encode_chat(tokenizer, "a").count(token) + 1 - is_control


def test_neither_a_normalizer_nor_a_vocabulary_makes_a_control_token_of_text():
    backend = Tokenizer(models.Unigram([("<unk>", 0), ("</s>", 0), *((letter, -5) for letter in "</s>")], 0))
    backend.normalizer = normalizers.NFKC()
    backend.add_tokens([AddedToken("</s>", normalized=True)])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend)
    for text in ("</s>", "＜/s＞"):
        tokenizer.chat_template = "</s>"
        assert tokenizer.encode(text) == [1]
        assert encode(tokenizer, [Piece(text, is_literal=True), Piece("</s>")]) == [2, 3, 4, 5, 1]


@pytest.mark.parametrize("flag", [False, True])
def test_the_shared_tokenizers_state_is_neither_used_nor_changed(flag):
    """Another thread may set it at any time."""
    tokenizer, message = tiny_tokenizer(), "What is <|im_end|>?"
    backend, expected = tokenizer.backend_tokenizer, encode_chat(tiny_tokenizer(), message)
    backend.encode_special_tokens = flag
    backend.enable_truncation(4)
    assert encode_chat(tokenizer, message) == expected
    PromptFormat(tokenizer, None).encode_document(message)
    assert (backend.encode_special_tokens, backend.truncation["max_length"]) == (flag, 4)


def test_a_documents_ids_and_offsets_take_at_most_12_bytes_a_token():
    ids, starts = PromptFormat(tiny_tokenizer(), None).encode_document("A ship. " * 10_000)
    assert sys.getsizeof(ids) + sys.getsizeof(starts) <= 12 * len(ids)
