import pytest
import torch
from tokenizers import Tokenizer, decoders, models
from transformers import GenerationConfig, PreTrainedTokenizerFast

from infllm_plus import Chat, Document, InputError, UnsupportedModelError
from infllm_plus.engine.engine import Engine
from tests.support.documents import TEXT, TOKENIZER, patched_model, plain_model, read, scores_of
from tests.support.tiny import TYPES


def generated(model, text, question, **options):
    turn = [{"role": "user", "content": f"{text}\n\n{question}"}]
    prompt = TOKENIZER.apply_chat_template(turn, add_generation_prompt=True, return_tensors="pt", return_dict=True)
    output = model.generate(**prompt, max_new_tokens=8, eos_token_id=TOKENIZER.eos_token_id, **options)
    return output[0, prompt["input_ids"].shape[1] :]


@pytest.fixture(scope="module")
def document():
    return read(patched_model())


@pytest.mark.parametrize("kind", TYPES)
def test_a_short_document_gets_the_unpatched_answer(kind):
    model, stock = patched_model(type=kind, n_local=96), plain_model()
    for text in ("x", " A ship.\n三国 sails.\n"):
        document = read(model, text)
        ours = scores_of(lambda document=document, **options: document.ask("Who?", 8, **options))
        theirs = scores_of(lambda text=text, **options: generated(stock, text, "Who?", **options))
        torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)
        assert [passage.text for passage in document.ask("Who?", 1).passages] == [text]


@pytest.mark.parametrize("options", [{"num_beams": 2}, {"do_sample": True, "top_k": 5}, {"repetition_penalty": 2.0}])
def test_generation_arguments_act_as_in_stock_generate(options):
    document, stock = read(patched_model(), "A ship."), plain_model()
    torch.manual_seed(0)
    expected = TOKENIZER.decode(generated(stock, "A ship.", "Who?", **options), skip_special_tokens=True)
    torch.manual_seed(0)
    assert document.ask("Who?", 8, **options).text == expected


@pytest.mark.parametrize(("given", "steps"), [({}, 3), ({"max_new_tokens": 5}, 5), ({"max_new_tokens": 64}, 64)])
def test_the_limit_in_a_generation_config_holds_unless_another_is_given(given, steps):
    model, config = patched_model(), GenerationConfig(max_new_tokens=3)
    before = config.to_dict()
    for ask in (read(model, "A ship.").ask, Chat(model, TOKENIZER).send):
        seen = []
        count = [lambda ids, scores, seen=seen: seen.append(ids) or scores]
        assert ask("Who?", generation_config=config, logits_processor=count, min_new_tokens=steps, **given).is_cut
        assert len(seen) == steps and config.to_dict() == before


@pytest.mark.parametrize("kind", TYPES)
def test_a_question_leaves_no_trace(kind):
    document = read(patched_model(type=kind))
    before, first = document.stats(), scores_of(lambda **options: document.ask("Who?", 4, **options))
    document.ask("Where is the ship?", 40, min_new_tokens=40)
    assert torch.equal(scores_of(lambda **options: document.ask("Who?", 4, **options)), first)
    assert (document.stats().tokens, document.stats().host_bytes) == (before.tokens, before.host_bytes)


def test_chunk_size_does_not_change_the_answer(document):
    other = read(patched_model(chunk_size=16))
    torch.testing.assert_close(
        scores_of(lambda **options: other.ask("Who?", 4, **options)),
        scores_of(lambda **options: document.ask("Who?", 4, **options)),
        atol=1e-4,
        rtol=0,
    )


def test_a_question_runs_only_its_own_tokens_and_all_of_them_select(document, monkeypatch):
    calls, add = [], Engine.add
    monkeypatch.setattr(Engine, "add", lambda own, *work: calls.append(work[1:]) or add(own, *work))
    document.ask("Where is the white ship?", 1, "In")
    ((call, ids),) = calls
    asking = ids[-call.question_tokens :]
    assert TOKENIZER.decode(asking) == "\n\nWhere is the white ship?<|im_end|>\n<|im_start|>assistant\nIn"
    assert len(ids) < len(asking) + 8


@pytest.mark.parametrize("kind", ["inf-llm-plus", "inf-llm"])
def test_passages_are_spans_of_the_text(kind):
    passages = read(patched_model(type=kind)).ask("谁?", 4).passages
    assert passages[0].selected and passages[0].score > 0
    assert all(TEXT[passage.start : passage.end] == passage.text for passage in passages)
    assert min(p.start for p in passages) == 0 and max(p.end for p in passages) == len(TEXT)
    assert sum(len(passage.text) for passage in passages) < len(TEXT)


def test_the_streamed_pieces_are_the_answer(document):
    pieces, ascii_only = [], TOKENIZER.encode("ab ", add_special_tokens=False)
    answer = document.ask("Who?", 12, stream=pieces.append, prefix_allowed_tokens_fn=lambda row, ids: ascii_only)
    assert len(answer.text) == 12
    assert "".join(pieces) == answer.text


@pytest.mark.parametrize(("prefix", "expected"), [("It is", " a\n b 曹"), ("", "a\n b 曹")])
def test_a_sentencepiece_answer_keeps_its_spaces(prefix, expected):
    reply = ["▁a", "<0x0A>", "▁b", "▁", *(f"<0x{byte:02X}>" for byte in "曹".encode())]
    vocabulary = ["▁", "▁a", "▁b", *(f"<0x{byte:02X}>" for byte in range(256))]
    backend = Tokenizer(models.BPE({piece: n for n, piece in enumerate(vocabulary)}, [], byte_fallback=True))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", left=1)]
    backend.decoder = decoders.Sequence(steps)
    document = Document.read(patched_model(), PreTrainedTokenizerFast(tokenizer_object=backend), "Hi.", progress=False)
    pieces, forced = [], map(vocabulary.index, reply)
    answer = document.ask(
        "Who?", len(reply), prefix, stream=pieces.append, prefix_allowed_tokens_fn=lambda row, ids: [next(forced)]
    )
    assert answer.text == "".join(pieces) == expected


def test_reading_shows_progress(capsys):
    Document.read(patched_model(), TOKENIZER, TEXT[:50])
    assert "100%" in capsys.readouterr().err


@pytest.mark.parametrize(("text", "cause"), [(" \n", "empty"), (b"text", "not bytes"), ("PK\0\0", "binary")])
def test_a_bad_document_is_refused(text, cause):
    with pytest.raises(InputError, match=cause):
        read(patched_model(), text)


@pytest.mark.parametrize(
    ("question", "options", "cause"),
    [
        ("", {}, "question is empty"),
        ("Why? " * 20, {}, "local window holds 48"),
        ("Who?", {"max_new_tokens": 0}, "at least 1"),
        ("Who?", {"answer_prefix": None}, "answer prefix must be a str"),
        ("Who?", {"use_cache": False}, "use_cache"),
        ("Who?", {"do_sample": True, "num_return_sequences": 2}, "one answer"),
        ("Who?", {"num_beams": 2, "stream": print}, "beam search"),
    ],
)
def test_a_bad_question_is_refused(document, question, options, cause):
    with pytest.raises(InputError, match=cause):
        document.ask(question, **options)


def test_an_unpatched_model_is_refused():
    with pytest.raises(UnsupportedModelError, match="patch_model"):
        read(plain_model())


@pytest.mark.parametrize("named", [{}, {"eos_token_id": 0}, {"stop_strings": ["z"]}], ids=str)
def test_a_generation_config_keeps_the_end_of_turn(document, named):
    ids = iter(TOKENIZER.encode("Ahab<|im_end|>user"))
    config = GenerationConfig(max_new_tokens=9, **named)
    assert (
        document.ask("Who?", generation_config=config, prefix_allowed_tokens_fn=lambda *_: [next(ids)]).text == "Ahab"
    )
