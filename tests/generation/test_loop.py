"""Many short prompts through the loop, against the unpatched model."""

import itertools
import threading

import pytest
import torch

from infllm_plus import MemoryBudgetError, MemoryCache, settings_of
from infllm_plus.generation import Loop, chat_prompt, make_request, sampling
from infllm_plus.generation.prefixes import Prefixes
from infllm_plus.generation.request import scoring_request
from infllm_plus.generation.worker import Worker
from infllm_plus.text.prompt import PromptFormat
from tests.support.chats import forced, turns
from tests.support.documents import TEXT, TOKENIZER, patched_model, plain_model, read
from tests.support.serving import SETUPS, Gate, model_of

FORM, PLAIN = PromptFormat(TOKENIZER, None), plain_model()


def prompt_of(model, text):
    return chat_prompt(FORM, settings_of(model), turns(text))


def endless_requests(model, taken):
    for number in itertools.count():
        taken.append(number)
        yield make_request(model, prompt_of(model, f"Piece {number}"), {"max_new_tokens": 1 + number % 5})


def expected_text(request):
    ids = torch.tensor([request.prompt.ids[:]])
    new = PLAIN.generate(ids, max_new_tokens=request.most_tokens, eos_token_id=TOKENIZER.eos_token_id)
    return TOKENIZER.decode(new[0, ids.shape[1] :], skip_special_tokens=True)


@pytest.mark.parametrize("kind", ["inf-llm-plus", "reread"])
def test_requests_are_taken_lazily_and_come_back_in_order(kind):
    model, taken = patched_model(type=kind), []
    loop = Loop(model, TOKENIZER, places=3)
    done = loop.generate(endless_requests(model, taken))
    for number, request in enumerate(itertools.islice(done, 10)):
        assert request.prompt.messages == turns(f"Piece {number}")
        assert request.result().parser.text == expected_text(request)
    done.close()
    assert len(taken) < 20 and not loop.runs and not loop.prefixes.setup.allocator.sequences()


def test_one_request_fails_alone():
    model = patched_model()
    options = [{}, {"logits_processor": [lambda ids, scores: 1 / 0]}, {}]
    requests = [make_request(model, prompt_of(model, "Hi"), {"max_new_tokens": 3} | own) for own in options]
    first, second, third = Loop(model, TOKENIZER).generate(requests)
    assert first.result().parser.text == third.result().parser.text == expected_text(first)
    with pytest.raises(ZeroDivisionError):
        second.result()


@pytest.mark.parametrize("kind", ["inf-llm-plus", "inf-llm", "reread"])
def test_continuations_get_the_unpatched_log_probabilities(kind):
    model = patched_model(type=kind, n_local=192)
    prompt, continuations = prompt_of(model, "Is it so?"), [[9], [70, 71, 72], [11], [*range(5, 140)]]
    (request,) = Loop(model, TOKENIZER).generate([scoring_request(prompt, continuations, top=2)])
    for reply, own in zip(request.replies, continuations, strict=True):
        logprobs = PLAIN(torch.tensor([[*prompt.ids[:], *own]])).logits[0, -len(own) - 1 : -1].log_softmax(-1)
        assert reply.logprob == pytest.approx(logprobs[range(len(own)), own].sum().item(), rel=1e-5, abs=1e-4)
        assert [entry.top[0][0] for entry in reply.logprobs] == logprobs.argmax(-1).tolist()


def test_a_worker_generates_for_another_thread_until_that_is_cancelled():
    model, taken, cancelled = patched_model(), [], threading.Event()
    worker = Worker(model, TOKENIZER, Prefixes(MemoryCache(model)), 4, lambda error: error)
    done = worker.generate(endless_requests(model, taken), cancelled)
    for request in itertools.islice(done, 5):
        assert request.result().parser.text == expected_text(request)
    cancelled.set()
    with pytest.raises(InterruptedError):
        next(done)
    worker.stop()
    assert len(taken) <= 7 and not worker.loop.runs


def test_processors_give_for_a_shortened_prompt_what_they_give_for_the_whole(monkeypatch):
    document = read(patched_model())
    options = {"repetition_penalty": 3.0, "min_new_tokens": 9, "begin_suppress_tokens": [*range(99)]}
    expected = document.ask("Who?", 20, **options).text
    monkeypatch.setattr(sampling, "_LAST_TOKENS", 8)
    assert document.ask("Who?", 20, **options).text == expected != document.ask("Who?", 20).text


def test_a_limit_past_the_budgets_fails_only_if_the_answer_gets_there():
    document = read(patched_model(host_memory=400_000, device_memory="1GB"), TEXT[:100])
    assert document.ask("Who?", 10**6, **forced("Ned")).text == "Ned"
    with pytest.raises(MemoryBudgetError):
        document.ask("Who?", 10**6, min_new_tokens=10**5)


@pytest.mark.parametrize("options", [{}, {"do_sample": True}], ids=["greedy", "sampled"])
@pytest.mark.parametrize("name", ["inf-llm-plus", "inf-llm", "stream-llm", "origin", "reread", "sliding layers"])
def test_drafts_spare_passes_and_change_no_logit_token_or_passage(name, options, monkeypatch):
    family, settings = SETUPS[name]
    document = read(model := model_of(family, settings | {"renew_every": 8, "renew_queries": 4}))
    gate, few = Gate(model), TOKENIZER.encode("sea. ")  # With few tokens to choose from, drafts are right and wrong.

    def ask():
        torch.manual_seed(0)
        gate.passes.clear()
        seen = []
        watch = [lambda ids, scores: seen.append(scores[0, few]) or scores]
        answer = document.ask("Who?", 60, prefix_allowed_tokens_fn=lambda *_: few, logits_processor=watch, **options)
        return answer.text, [own.text for own in answer.passages], torch.stack(seen), len(gate.passes)

    *drafted, logits, passes = ask()
    monkeypatch.setattr(Loop, "draft_room", lambda loop: 0)
    *plain, expected, all_passes = ask()
    assert drafted == plain and passes < all_passes
    torch.testing.assert_close(logits, expected, atol=1e-4, rtol=0)
