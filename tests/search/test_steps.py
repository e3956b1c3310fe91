"""The steps of `reread`'s search. A random model's attention means nothing, so most cases look at the shortlist."""

import random
import sys

import numpy as np
import pytest
import torch

from infllm_plus import Chat, Document, MemoryCache, patch_model
from infllm_plus.engine.patch import require_patch
from infllm_plus.engine.reader import ModelReader
from infllm_plus.index.calibration import ASKING, draw_ids
from infllm_plus.models.attention_hook import CACHE_ARGUMENT
from infllm_plus.search import rerank, search
from infllm_plus.search.heads import starting_at
from tests.support.naive_words import middles, word_scores
from tests.support.runs import calibrated, patched
from tests.support.tiny import LATENT, TINY, random_ids, tiny_model
from tests.support.worded import model_for, tokenizer_for

FILLER = ["wind", "rain", "stone", "river", "cloud", "grass", "sand", "hill", "lake", "moss", "fern", "reed"]
FACTS = [
    "The bridge at Ashford was designed by Ada.",
    "The council paid for the Ashford bridge.",
    "A widow paid for the Oakmere chapel.",
    "Every answer in one sentence was a brief word of reply.",
    "Bo owns a dog.",
    "Metropolis\nThis film was made by Fritz Lang.",
    "Fritz Lang\nHe was born in Vienna.",
    "Anna Berg\nShe was born in Oslo.",
    "We discuss and say and tell nothing.",
]
QUESTIONS = "Who designed the Ashford bridge? Who has a hound? And who paid for it? Where was its maker born?"


def filler(seed, sentences=25):
    draw = random.Random(seed)
    return " ".join(" ".join(draw.choices(FILLER, k=8)) + "." for _ in range(sentences))


TEXT = "\n\n".join([*(f"{filler(n)}\n\n{fact}" for n, fact in enumerate(FACTS)), filler(99)])
TOKENIZER = tokenizer_for(f"{TEXT} {QUESTIONS}")


@pytest.fixture
def document(monkeypatch):
    """It ranks by words alone."""
    monkeypatch.setattr(search, "rerank", lambda index, reader, words, shortlist, parts, scores: (scores, None))
    model = model_for(TOKENIZER)
    return Document.read(model, TOKENIZER, TEXT, progress=False)


def test_nothing_is_read_ahead_and_a_search_stops_at_its_deepest_head():
    model = patch_model(tiny_model(num_hidden_layers=6), TINY, type="reread")
    layers, passes = {head.layer for head in require_patch(calibrated(model)).setup.retriever.rerank_heads}, []
    for number, layer in enumerate(model.model.layers):
        layer.register_forward_pre_hook(lambda *_, number=number: passes.append(number))
    model(random_ids(3000), read_only=True, logits_to_keep=1, **{CACHE_ARGUMENT: (cache := MemoryCache(model))})
    assert not passes and layers == {2, 3}
    model.generate(random_ids(3006), max_new_tokens=1, question_tokens=6, **{CACHE_ARGUMENT: cache})
    assert passes == [0, 1, 2, 3, 0, 1, 2, 3, 4, 5]


def attention(plain, ids, heads):
    """[heads, tokens, tokens], from the unpatched model."""
    plain.set_attn_implementation("eager")
    layers = [own for own in plain(torch.tensor([ids]), output_attentions=True).attentions if own is not None]
    numbers = [
        n for n, kind in enumerate(getattr(plain.config, "layer_types", None) or layers) if kind != "linear_attention"
    ]
    return torch.stack([layers[numbers.index(layer)][0, head] for layer, head in heads]).detach()


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "qwen3_5_text", *LATENT])
def test_sentences_get_the_scores_of_the_naive_formula_on_the_unpatched_models_attention(family):
    model, plain, ids = calibrated(patched("reread", family)), tiny_model(family), random_ids(900)[0].tolist()
    retriever = require_patch(model).setup.retriever
    text, asked, places = ids[:868], ids[-6:], np.array(middles(868))
    embeddings = plain.get_input_embeddings()(torch.arange(96)).detach()
    embeddings = torch.nn.functional.normalize(embeddings - embeddings.mean(0), dim=1)
    near = {token: (embeddings @ embeddings[token]).topk(32) for token in asked}
    suggested = {
        token: dict(zip(own.indices[1:].tolist(), own.values[1:].tolist(), strict=True)) for token, own in near.items()
    }
    by_words, runs = word_scores(text, [asked], suggested), [text[max(4, n) : n + 16] for n in range(0, 868, 16)]
    shortlist, room = [], retriever.trained_window // 2
    for sentence in np.argsort(-by_words):
        if len(runs[sentence]) <= room:
            shortlist, room = sorted([*shortlist, sentence]), room - len(runs[sentence])
        elif room < 4:
            break
    read = [*ids[:4], *(token for sentence in shortlist for token in runs[sentence]), *asked]
    received = attention(plain, read, [(head.layer, head.number) for head in retriever.rerank_heads])[:, -6:, 4:-6]
    received = [float(own.sum()) for own in received.split([len(runs[sentence]) for sentence in shortlist], 2)]
    apart, by_attention = abs(np.subtract.outer(places[shortlist], places[shortlist])), np.zeros(len(runs))
    for reach in (48, 192):
        spread = np.clip(1 - apart / reach, 0, None) @ received
        by_attention[shortlist] += np.sqrt(spread / spread.max())
    expected = by_attention / by_attention.max() + by_words / by_words.max()
    with (cache := MemoryCache(model)).trace() as trace:
        model.generate(torch.tensor([ids]), max_new_tokens=1, question_tokens=6, **{CACHE_ARGUMENT: cache})
    found = [start // 16 for start, _ in trace[0].ranges]
    assert expected.argmax() in found
    np.testing.assert_allclose(trace[0].scores, expected[found], atol=2e-3)


def test_the_reranking_heads_are_those_that_attend_most_to_the_block_asked_for_and_are_remembered():
    def model():
        return patch_model(tiny_model(num_hidden_layers=9, max_position_embeddings=144), TINY, type="reread")

    plain, heads = tiny_model(num_hidden_layers=9), [(layer, head) for layer in (3, 4, 5) for head in range(4)]
    texts, questions = draw_ids(96, 2, 9, 8)
    shares = sum(
        attention(plain, [*texts[n // 8], *question], heads)[:, 72:][:, ASKING, 8 * (n % 8 + 1) :][..., :8].sum((1, 2))
        for n, question in enumerate(questions)
    )
    found = require_patch(calibrated(model())).setup.retriever.rerank_heads
    assert [(head.layer, head.number) for head in found] == sorted(heads[n] for n in shares.topk(8).indices)
    (again := model()).model.layers[0].register_forward_pre_hook(lambda *_: pytest.fail("It was calibrated again."))
    assert require_patch(calibrated(again)).setup.retriever.rerank_heads == found


@pytest.mark.parametrize(
    "question",
    [
        "Who designed the Ashford bridge?",
        "Who designed the Ashford bridge? Answer in one sentence. Reply with a brief word.",
        "Name who designed the Ashford bridge. Answer in one brief sentence.",
        'Who "designed" (Ashford) AND NOT bridge* field:[a TO',
    ],
)
def test_instructions_quotes_and_operators_do_not_take_the_questions_place(document, question):
    passages = document.search(question, 40)
    assert FACTS[0] in passages[0].text and not any("Every answer" in passage.text for passage in passages)


def test_verbs_of_telling_do_not_outweigh_the_topic(document):
    [passage] = document.search("What did they say and tell of Oakmere?", 12)
    assert FACTS[2] in passage.text


def test_a_broad_question_gets_one_stretch_and_the_best_sentence_where_a_narrow_one_gets_each_mention(document):
    talk = " ".join(f"A widow paid. {filler(seed, 6)}" for seed in range(8))
    text = " ".join([filler(0, 200), talk, filler(1, 400), FACTS[2], filler(2, 200)])
    document = Document.read(document._model, TOKENIZER, text, progress=False)
    narrow, broad = (document.search(f"What {verb} the widow of Oakmere?", 200) for verb in ("of", "was discussed on"))
    assert len(narrow) > 3 and FACTS[2] in narrow[0].text
    best, stretch = sorted(broad, key=lambda passage: len(passage.text))
    assert best.text.strip() == FACTS[2] and stretch.text.strip() in talk and stretch.text.count("widow") >= 2


def test_the_model_suggests_words_for_a_question_that_shares_none(document):
    embeddings, [hound, dog] = document._model.get_input_embeddings().weight.data, TOKENIZER.encode(" hound dog")
    embeddings[hound] = embeddings[dog] * 1.1
    assert FACTS[4] in document.search("Who has a hound?", 12)[0].text


def test_a_paragraph_that_is_found_leads_to_the_one_that_it_names(document):
    passages = [passage.text.strip() for passage in document.search("Where was the maker of Metropolis born?", 28)]
    assert passages == FACTS[5:7]


def test_a_follow_up_searches_with_what_it_refers_to(document):
    def paid_after(first):
        chat = Chat(document._model, TOKENIZER, document, progress=False)
        chat.messages += [{"role": "user", "content": first}, {"role": "assistant", "content": "Ada."}]
        found = " ".join(own.text for own in chat.send("And who paid for it?", 1).passages if own.selected)
        return [fact for fact in FACTS[1:3] if fact in found][:1]

    assert paid_after("Who designed the Ashford bridge?") == FACTS[1:2]
    assert paid_after("Who designed the Oakmere chapel?") == FACTS[2:3]


def searched_with(monkeypatch, chat, message):
    """The text and weight of each part of the question, in the search for the reply to `message`."""
    seen, make_query = [], search.make_query
    monkeypatch.setattr(search, "make_query", lambda parts, *rest: seen.append(parts) or make_query(parts, *rest))
    chat.send(message, 1)
    return [(TOKENIZER.decode(part.ids).strip(), part.weight) for part in seen[0]]


@pytest.mark.parametrize(
    "message", ["Answer in one brief sentence.", *({"role": "tool", "content": filler(7, n)} for n in (1, 25))]
)
def test_an_instruction_or_a_tools_result_leaves_the_users_question_standing(document, monkeypatch, message):
    chat, question = Chat(document._model, TOKENIZER, document, progress=False), "Who designed the Ashford bridge?"
    chat.messages += [{"role": "user", "content": question}, {"role": "assistant", "content": "Ada."}]
    *others, last = searched_with(monkeypatch, chat, message)
    assert last == (question, 1) and {weight for _, weight in others} == {0.3, 0.5}


@pytest.mark.parametrize("between", ["And who paid for it?", "Answer in one sentence."])
@pytest.mark.parametrize("message", ["And when was it made?", "Answer in one word."])
def test_a_second_follow_up_still_knows_the_topic(document, monkeypatch, between, message):
    chat, question = Chat(document._model, TOKENIZER, document, progress=False), "Who designed the Ashford bridge?"
    for asked in ("Who designed the Oakmere chapel?", question, between):
        chat.messages += [{"role": "user", "content": asked}, {"role": "assistant", "content": "Ada."}]
    searched = dict(searched_with(monkeypatch, chat, message))
    assert searched[question] >= 0.7 and "Oakmere" not in str(searched) and "sentence" not in str(searched)


@pytest.mark.parametrize("message", ["Is there a dog?", "Who has his dog?"])
def test_a_new_subject_is_found_even_if_its_question_seems_to_refer_back(document, message):
    chat, asked = Chat(document._model, TOKENIZER, document, progress=False), f"{FACTS[1]} {FACTS[2]} {filler(0, 1)}"
    chat.messages += [{"role": "user", "content": asked}, {"role": "assistant", "content": FACTS[5]}]
    assert any(FACTS[4] in own.text for own in chat.send(message, 1).passages if own.selected)


@pytest.mark.parametrize("message", ["Explain the JSON output format.", "Name the source of the quote."])
def test_a_request_about_formats_or_sources_is_no_instruction(document, monkeypatch, message):
    chat = Chat(document._model, TOKENIZER, document, progress=False)
    assert searched_with(monkeypatch, chat, f"{message} No more than 20 words.") == [(message, 1)]


def test_a_word_of_the_system_prompt_does_not_draw_the_texts_opening():
    document = Document.read(model_for(TOKENIZER), TOKENIZER, TEXT, system="Mind the zzyzx", progress=False)
    assert document.search("Zzyzx?") == [] and not any(own.selected for own in document.ask("Zzyzx?", 1).passages)


@pytest.mark.parametrize("kind", ["reread", "inf-llm-plus"])
def test_a_pasted_text_is_no_part_of_the_question_after_it_nor_of_a_follow_up(monkeypatch, kind):
    question = "Who designed the Ashford bridge? Where was its maker born?"
    chat = Chat(model_for(TOKENIZER, type=kind, exc_block_size=64), TOKENIZER, progress=False)
    cue = TOKENIZER.apply_chat_template([{"role": "user", "content": "@"}], add_generation_prompt=True, tokenize=False)
    length = len(TOKENIZER.encode(question + cue.partition("@")[2]))  # A trained model's attention would find this.
    for module in ("search.heads", "methods.selector"):
        monkeypatch.setattr(f"infllm_plus.{module}.starting_at", lambda own, _: starting_at(own, torch.ones(length)))
    assert " ".join(text for text, _ in searched_with(monkeypatch, chat, f"{TEXT}\n\n{question}")) == question
    asked = " ".join(text for text, _ in searched_with(monkeypatch, chat, "And who paid for it?"))
    assert question in asked and len(TOKENIZER.encode(asked)) < 128


def test_the_most_alike_tokens_are_found_across_the_parts_of_the_vocabulary(monkeypatch):
    monkeypatch.setattr("infllm_plus.engine.reader.EMBEDDINGS_AT_ONCE", 7)
    embeddings = (model := patched("reread")).get_input_embeddings().weight.detach()
    embeddings = torch.nn.functional.normalize(embeddings - embeddings.mean(0), dim=1)
    found = ModelReader(require_patch(model), 64).similar_tokens([3, 90], 10)
    assert list(map(list, found)) == (embeddings[[3, 90]] @ embeddings.T).topk(10).indices.tolist()


@pytest.mark.parametrize("tokens", [sys.maxsize, 10**30])
def test_a_boundless_budget_gives_all_that_matches(document, tokens):
    assert document.search("Who owns a dog?", tokens) == document.search("Who owns a dog?", 10**6) != []


@pytest.mark.parametrize("question", ["Who is he?", "???", "Zzyzx?"])
def test_a_question_that_matches_nothing_finds_nothing_unless_there_are_other_means(question):
    def passages(text, **settings):
        document = Document.read(model_for(TOKENIZER, **settings), TOKENIZER, text, progress=False)
        return document.search(question), [own for own in document.ask(question, 1).passages if own.selected]

    assert passages(TEXT) == ([], [])
    assert all(passages(TEXT, read_layers=1))  # The retrieval heads need no words.
    assert passages(filler(0, 5))[0]  # A short text is reranked whole.


def test_an_answer_that_moves_on_brings_its_own_passage_into_view():
    model, ids = patched("reread", renew_every=8), random_ids(900)
    ids[0, 100:108] = quoted = torch.tensor([1, 2, 1, 1, 2, 2, 1, 2])
    with (cache := MemoryCache(model)).trace() as trace:
        model(ids, logits_to_keep=1, **{CACHE_ARGUMENT: cache})
        start, stop = trace[0].ranges[0]
        model(ids[:, stop - 8 : stop], score_from=0, **{CACHE_ARGUMENT: cache})
        model(quoted.repeat(2)[None], score_from=0, **{CACHE_ARGUMENT: cache})
    assert not any(start < 108 and stop > 100 for start, stop in trace[0].ranges)
    assert any(start < 108 and stop > 96 for start, stop in trace[-1].ranges)


def test_long_options_do_not_push_the_question_out_of_the_reranking(monkeypatch):
    document, rows, attention_of = (
        Document.read(model_for(TOKENIZER), TOKENIZER, TEXT, progress=False),
        [],
        rerank.attention_of,
    )
    monkeypatch.setattr(rerank, "attention_of", lambda *given: rows.append(given[3]) or attention_of(*given))
    document.search(f"Who designed the Ashford bridge? {filler(0, 4)}")
    assert len(rows[0]) == 32 and TOKENIZER.decode(rows[0]).startswith("Who designed the Ashford bridge?")
