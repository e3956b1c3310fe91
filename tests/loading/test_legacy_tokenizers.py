"""Tokenizers built from vocabulary files, against the sentencepiece and tiktoken libraries."""

import base64
import io
import json
import random
import shutil
from pathlib import Path
from pydoc_data.topics import topics

import pytest
import sentencepiece
import tiktoken
from tokenizers import ByteLevelBPETokenizer
from transformers.convert_slow_tokenizer import bytes_to_unicode
from transformers.utils.sentencepiece_model_pb2_new import ModelProto

from infllm_plus import ConfigError
from infllm_plus.loading import load_unpatched
from infllm_plus.loading.legacy.vocabularies import GLM4_PATTERN

LEGACY = Path(__file__).parents[1] / "data" / "legacy"
CORPUS = [*topics["specialnames"].splitlines()[:600], *["长文本模型读完整本书。"] * 20]
SPARE_PIECES = ["[UNUSED_0]", "[UNUSED_1]", "<reserved_106>", "<reserved_107>", "\n\n"]
pytestmark = pytest.mark.filterwarnings("ignore:The tokenizer of")


def texts():
    rng = random.Random(0)
    odd = ["", " ", "  ", "    ", "\n", "\n\n\n", "\r\n", "\t", "🐋", "é", "鲸", "12345", "It's"]
    return [*odd, *("".join(rng.choice(rng.choice([CORPUS, odd])) for _ in range(6)) for _ in range(100))]


def train_sentencepiece(**options):
    file = io.BytesIO()
    defaults = {"normalization_rule_name": "identity", "add_dummy_prefix": False, "remove_extra_whitespaces": False}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS),
        model_writer=file,
        vocab_size=700,
        byte_fallback=True,
        minloglevel=2,
        **{"model_type": "bpe", "user_defined_symbols": SPARE_PIECES, **defaults, **options},
    )
    return file.getvalue()


def load_tokenizer(family, folder, vocabulary, **settings):
    shutil.copytree(LEGACY / family, folder, dirs_exist_ok=True)
    (folder / "tokenizer.model").write_bytes(vocabulary)
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return load_unpatched(path=str(folder))[1]


def saved_and_loaded(tokenizer, folder):
    tokenizer.save_pretrained(folder / "saved")
    return load_unpatched(path=str(folder), tokenizer_path=str(folder / "saved"))[1]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"add_dummy_prefix": True, "split_digits": True, "allow_whitespace_only_pieces": True},
        {
            "add_dummy_prefix": True,
            "remove_extra_whitespaces": True,
            "normalization_rule_name": "nmt_nfkc",
            "user_defined_symbols": SPARE_PIECES[:-1],
        },
    ],
)
def test_equals_sentencepiece(options, tmp_path):
    vocabulary = train_sentencepiece(**options)
    reference = sentencepiece.SentencePieceProcessor(model_proto=vocabulary)
    tokenizer = load_tokenizer("internlm2", tmp_path, vocabulary)
    for built in (tokenizer, saved_and_loaded(tokenizer, tmp_path)):
        for text in texts():
            ids = reference.encode(text)
            assert built.encode(text) == [reference.bos_id(), *ids], repr(text)
            assert built.decode(ids) == reference.decode(ids)


def test_internlm2_has_a_nul_piece_and_renames_spare_pieces(tmp_path):
    proto = ModelProto.FromString(train_sentencepiece())
    proto.pieces.add(piece="\0", score=-1000)
    tokenizer = load_tokenizer(
        "internlm2",
        tmp_path,
        proto.SerializeToString(),
        tokenizer_class="InternLM2Tokenizer",
        auto_map={"AutoTokenizer": ["tokenization_internlm2.InternLM2Tokenizer", None]},
        added_tokens_decoder={"3": {"content": "<|im_start|>", "special": True}},
        chat_template="{{ bos_token }}<|im_start|>{{ messages[0].content }}",
    )
    for built in (tokenizer, saved_and_loaded(tokenizer, tmp_path)):
        ids = built.apply_chat_template([{"role": "user", "content": "\0"}])["input_ids"]
        assert ids == [1, 3, 700]
        assert built.decode(ids, skip_special_tokens=True) == "\0"
        assert len(built) == 701


def test_baichuan_chat_takes_its_speakers_from_the_generation_config(tmp_path):
    vocabulary = train_sentencepiece()
    (tmp_path / "generation_config.json").write_text('{"user_token_id": 5, "assistant_token_id": 6}')
    pad = {"__type": "AddedToken", "content": "<unk>", "single_word": True}
    tokenizer = load_tokenizer(
        "baichuan-7b", tmp_path, vocabulary, tokenizer_class="BaichuanTokenizer", add_bos_token=False, pad_token=pad
    )
    question = sentencepiece.SentencePieceProcessor(model_proto=vocabulary).encode("Which method?")
    chat = tokenizer.apply_chat_template([{"role": "user", "content": "Which method?"}], add_generation_prompt=True)
    assert chat["input_ids"] == [5, *question, 6]
    assert tokenizer.encode("Which method?") == question
    assert tokenizer.pad_token_id == 0


def test_chatglm4_equals_tiktoken(tmp_path):
    trained = ByteLevelBPETokenizer()
    trained.train_from_iterator(CORPUS, vocab_size=700, show_progress=False)
    byte_of = {letter: byte for byte, letter in bytes_to_unicode().items()}
    ranks = {bytes(map(byte_of.get, token)): rank for token, rank in trained.get_vocab().items()}
    reference = tiktoken.Encoding("test", pat_str=GLM4_PATTERN, mergeable_ranks=ranks, special_tokens={})
    lines = b"".join(b"%s %d\r\n" % (base64.b64encode(token), rank) for token, rank in ranks.items())

    tokenizer = load_tokenizer("chatglm4", tmp_path, lines, tokenizer_class="ChatGLM4Tokenizer")
    for built in (tokenizer, saved_and_loaded(tokenizer, tmp_path)):
        assert (built.eos_token_id, built.convert_tokens_to_ids("<|user|>")) == (700, 707)
        for text in texts():
            assert built.encode(text) == [702, 704, *reference.encode(text)], repr(text)
            assert built.decode(built.encode(text), skip_special_tokens=True) == text


@pytest.mark.parametrize("family", ["internlm2", "chatglm4"])
@pytest.mark.parametrize("vocabulary", [b"", b"version 1\noid sha256:0123\nsize 1477754\n", b"\xff\xfe\x00"])
def test_a_damaged_vocabulary_is_named(family, vocabulary, tmp_path):
    with pytest.raises(ConfigError, match="tokenizer.model"):
        load_tokenizer(family, tmp_path, vocabulary)
