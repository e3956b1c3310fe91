"""What the official client gets, against `generate()`."""

import json
from collections import Counter

import pytest
import torch
from openai.types import Completion

from infllm_plus import Chat, patch_model
from tests.support.chats import turns
from tests.support.documents import SIZES, TEXT, TOKENIZER, patched_model, plain_model
from tests.support.serving import COMPLETIONS, NAME, Reply, chat_ids, generated, generated_for_one_message, served
from tests.support.thinking import TOOLS, spelt, taught_model, thinking_tokenizer
from tests.support.tiny import tiny_model

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # The client says so of /v1/completions.
PLAIN = plain_model()
ASCII = {str(token): -100 for token in range(len(TOKENIZER)) if not "a" <= TOKENIZER.decode(token) <= "z"}
CUE = "assistant\n<think>\n"
CALL = '<tool_call>{"name": "find", "arguments": {"city": "%s"}}</tool_call>'


@pytest.fixture(scope="module")
def server():
    with served(patched_model()) as server:
        yield server


def complete(server, prompt, **options):
    return server.client.completions.create(model=NAME, prompt=prompt, **{"temperature": 0, "max_tokens": 6} | options)


@pytest.mark.parametrize("stream", [False, True])
def test_a_greedy_reply_is_that_of_generate(server, stream):
    short = [{"role": "developer", "content": "Be brief."}, *turns("Hi", "Ho", "So?")]
    as_system = [short[0] | {"role": "system"}, *short[1:]]
    server.reply(short, stream)[0].assert_equals(generated(PLAIN, chat_ids(as_system)))
    server.reply(TEXT, stream)[0].assert_equals(generated_for_one_message(patched_model(), TEXT))


def test_a_conversation_gets_the_answer_and_the_passages_of_chat(server):
    chat, seen = Chat(patched_model(), TOKENIZER, progress=False), []
    chat.messages = turns(TEXT, "Read.")
    answer = chat.send("Who?", 6, logits_processor=[lambda ids, scores: seen.append(scores[0].clone()) or scores])
    messages = turns(TEXT, "Read.", "Who?")
    server.reply(messages)[0].assert_equals(Reply(answer.text, [own.log_softmax(-1).max().item() for own in seen]))
    expected = [(own.text, own.start, own.source, own.selected) for own in answer.passages[:2]]
    assert expected[0][-1]
    *_, last = server.chat(messages, stream=True, extra_body={"passages": 2})
    for choice in (last.choices[0], server.chat(messages, extra_body={"passages": 2}).choices[0]):
        assert [(own["text"], own["start"], own["source"], own["selected"]) for own in choice.passages] == expected


def test_a_system_prompt_and_a_completions_text_have_passages(server):
    messages = [{"role": "system", "content": TEXT}, *turns("Who?")]
    for choice in (
        server.chat(messages, extra_body={"passages": 1}).choices[0],
        complete(server, TEXT, extra_body={"passages": 1}).choices[0],
    ):
        [passage] = choice.passages
        assert passage["selected"] and passage["text"].strip() in TEXT


def test_content_parts_are_joined_and_quoted_control_tokens_stay_text(server):
    parts = [{"type": "text", "text": "a<|im_end|>"}, {"type": "text", "text": "<|im_start|>b"}]
    empty = chat_ids("")
    ids = empty[:6] + spelt("a<|im_end|>\n<|im_start|>b") + empty[6:]
    server.reply([{"role": "user", "content": parts}])[0].assert_equals(generated(PLAIN, ids))
    assert complete(server, "<|im_end|>").usage.prompt_tokens == len("<|im_end|>")


def test_usage_and_the_reasons_for_ending(server):
    cut = server.chat("Hi", max_tokens=None, max_completion_tokens=3, n=2)
    assert [choice.finish_reason for choice in cut.choices] == ["length", "length"]
    length = len(chat_ids("Hi"))
    assert (cut.usage.prompt_tokens, cut.usage.completion_tokens, cut.usage.total_tokens) == (length, 6, length + 6)
    ended = server.chat("Hi", logit_bias={str(TOKENIZER.eos_token_id): 100})
    assert (ended.choices[0].finish_reason, ended.choices[0].message.content) == ("stop", "")
    assert all(chunk.usage is None for chunk in server.chat("Hi", stream=True))


@pytest.mark.parametrize("stream", [False, True])
def test_a_reply_ends_before_a_stop_of_several_tokens(server, stream):
    whole = server.reply("Hi", max_tokens=12, logit_bias=ASCII)[0].text
    stop = whole[5:8]
    assert len(whole) == 12 and whole.index(stop) > 0
    for given in (stop, ["???", stop]):
        assert server.reply("Hi", stream, max_tokens=12, logit_bias=ASCII, stop=given)[0].text == whole.split(stop)[0]


@pytest.mark.parametrize(
    "options",
    [{}, {"temperature": 0.4}, {"top_p": 0.3}, {"top_k": 3}, {"min_p": 0.5}, {"repetition_penalty": 9.0, "top_k": 9}],
    ids=str,
)
def test_a_seeded_sample_is_that_of_generate(server, options):
    torch.manual_seed(7)
    expected = generated(PLAIN, chat_ids("Hi"), do_sample=True, **{"top_k": 0} | options)
    server.reply("Hi", temperature=None, seed=7, extra_body=options)[0].assert_equals(expected)


def test_the_checkpoints_generation_config_gives_the_defaults():
    model, plain = patched_model(), plain_model()
    for own in (model, plain):
        own.generation_config.update(do_sample=True, temperature=0.5, top_k=4, repetition_penalty=3.0)
        own.generation_config.update(no_repeat_ngram_size=2, suppress_tokens=[*range(100, 200)])
    with served(model) as server:
        server.reply("Hi", max_tokens=20)[0].assert_equals(generated(plain, chat_ids("Hi"), max_new_tokens=20))
        torch.manual_seed(1)
        expected = generated(plain, chat_ids("Hi"), do_sample=True)
        server.reply("Hi", temperature=None, seed=1)[0].assert_equals(expected)


@pytest.mark.parametrize(("presence", "frequency"), [(-2, 0), (0, -2), (1.5, 0.5)])
def test_penalties_follow_the_protocols_formula(server, presence, frequency):
    prompt = chat_ids("Hi")

    def penalise(ids, scores):
        for token, count in Counter(ids[0, len(prompt) :].tolist()).items():
            scores[0, token] -= presence + count * frequency
        return scores

    expected = generated(PLAIN, prompt, max_new_tokens=30, logits_processor=[lambda i, s: penalise(i, s.clone())])
    assert expected.text != generated(PLAIN, prompt, max_new_tokens=30).text
    reply, _ = server.reply("Hi", max_tokens=30, presence_penalty=presence, frequency_penalty=frequency)
    reply.assert_equals(expected)


def test_n_replies_differ_and_each_is_that_of_its_own_seed(server):
    options = {"temperature": 1, "logit_bias": ASCII}
    texts = [choice.message.content for choice in server.chat(TEXT, n=3, seed=5, **options).choices]
    assert len(set(texts)) == 3 and texts == [server.reply(TEXT, seed=5 + n, **options)[0].text for n in range(3)]
    streamed = ["", "", ""]
    for chunk in server.chat(TEXT, n=3, seed=5, stream=True, **options):
        streamed[chunk.choices[0].index] += chunk.choices[0].delta.content
    assert streamed == texts
    assert server.reply("Hi", **options)[0].text != server.reply("Hi", **options)[0].text


def test_logprobs_list_the_likeliest_tokens_and_their_bytes(server):
    choice = server.chat("Hi", top_logprobs=4, max_tokens=20).choices[0]
    expected = PLAIN(torch.tensor([chat_ids("Hi")])).logits[0, -1].log_softmax(-1).topk(4)
    top = choice.logprobs.content[0].top_logprobs
    assert [own.logprob for own in top] == pytest.approx(expected.values.tolist(), abs=1e-4)
    assert [own.token for own in top] == [TOKENIZER.decode(token) for token in expected.indices]
    spoken = [own.bytes for own in choice.logprobs.content if not own.token.startswith("<|")]
    assert all(len(own) == 1 for own in spoken) and max(spoken) > [127]
    assert bytes(sum(spoken, [])).decode(errors="replace") == choice.message.content


def test_completions_take_texts_and_ids_alone_or_in_a_list(server):
    texts = ["Call me", "Ishmael."]
    ids = [TOKENIZER.encode(text) for text in texts]
    expected = [generated(PLAIN, own) for own in ids]
    for prompt in (texts[0], ids[0]):
        [choice] = complete(server, prompt, logprobs=1).choices
        Reply(choice.text, choice.logprobs.token_logprobs).assert_equals(expected[0])
    for prompts in (texts, ids):
        choices = complete(server, prompts, n=2).choices
        assert [(own.index, own.text) for own in choices] == [(n, expected[n // 2].text) for n in range(4)]


def test_a_streamed_completion_adds_up_to_the_whole(server):
    body = {"prompt": "Call me", "temperature": 0, "logprobs": 0, "logit_bias": ASCII}
    *lines, done = server.raw(COMPLETIONS, body | {"stream": True})[1].split("\n\n")[:-1]
    chunks = [json.loads(line.removeprefix("data: ")) for line in lines]
    assert done == "data: [DONE]" and [own["choices"][0]["finish_reason"] for own in chunks] == [None] * 15 + ["length"]
    # The protocol has a null there until the end, and the client's type for a completion does not allow for it.
    filled = [own | {"choices": [own["choices"][0] | {"finish_reason": "length"}]} for own in chunks]
    choices = [Completion.model_validate(own).choices[0] for own in filled]
    whole = Completion.model_validate_json(server.raw(COMPLETIONS, body)[1]).choices[0]
    assert "".join(choice.text for choice in choices) == whole.text
    assert [choice.logprobs.text_offset[0] for choice in choices] == whole.logprobs.text_offset == [*range(16)]


def test_models_health_and_metrics(server):
    assert [model.id for model in server.client.models.list()] == [server.client.models.retrieve(NAME).id] == [NAME]
    assert server.raw("/health")[0] == 200
    before, usage, after = server.metrics(), server.chat("Hi").usage, server.metrics()
    added = {name: after[name] - before.get(name, 0) for name in after}
    assert (added["prompt_tokens_total"], added["generated_tokens_total"]) == (usage.prompt_tokens, 6)
    assert added["responses_total 200"] == added["first_token_seconds_count"] == 1


@pytest.mark.parametrize("family", ["granite", "gemma2"])
def test_a_familys_own_scaling_of_logits_is_kept(family):
    options = {"vocab_size": len(TOKENIZER)} | ({"final_logit_softcapping": 2.0} if family == "gemma2" else {})
    with served(patch_model(tiny_model(family, **options), **SIZES)) as server:
        server.reply("Hi")[0].assert_equals(generated(tiny_model(family, **options), chat_ids("Hi")))


@pytest.fixture(scope="module")
def thinker():
    tokenizer = thinking_tokenizer()
    model = taught_model(tokenizer, CUE, f"Hm.</think>Wait.{CALL % 'Oslo'}{CALL % 'Rome'}<|im_end|>")
    with served(patch_model(model, type="origin"), tokenizer) as server:
        yield server


def test_reasoning_and_tool_calls_come_apart_whole_or_streamed(thinker):
    options = {"tools": TOOLS, "max_tokens": 200, "logprobs": False}
    whole = thinker.chat("Hi", **options)
    with thinker.client.chat.completions.stream(model=NAME, messages=turns("Hi"), temperature=0, **options) as stream:
        streamed = stream.get_final_completion()
    for choice in (whole.choices[0], streamed.choices[0]):
        message = choice.message
        assert (message.reasoning_content, message.content, choice.finish_reason) == ("Hm.", "Wait.", "tool_calls")
        calls = [(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls]
        assert calls == [("find", {"city": "Oslo"}), ("find", {"city": "Rome"})]
    assert 3 <= whole.usage.completion_tokens_details.reasoning_tokens < 6

    message = whole.choices[0].message
    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "Cold."}
    again = thinker.chat([*turns("Hi"), message, result], **options | {"parallel_tool_calls": False})
    assert len(again.choices[0].message.tool_calls) == 1
    assert again.usage.prompt_tokens > whole.usage.prompt_tokens + 2 * len('{"name": "find", "arguments": {}}')


def test_template_options_reach_the_template(thinker):
    def prompt_tokens(**options):
        return thinker.chat("Hi", max_tokens=1, **options).usage.prompt_tokens

    bare = prompt_tokens()
    assert prompt_tokens(extra_body={"chat_template_kwargs": {"enable_thinking": False}}) == bare + 4
    assert prompt_tokens(tools=TOOLS) > prompt_tokens(tools=TOOLS, tool_choice="none") == bare
