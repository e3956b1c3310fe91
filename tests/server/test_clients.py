"""Agents, frameworks and evaluators, through their own clients. Every prompt with a text lies past the span."""

import json
from typing import Literal

import openai
import pytest
import torch
from langchain_core.messages import HumanMessage
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from pydantic import BaseModel

from infllm_plus import patch_model
from tests.support.chats import turns
from tests.support.documents import SIZES, TEXT, TOKENIZER, patched_model, plain_model
from tests.support.serving import COMPLETIONS, NAME, Reply, chat_ids, generated, served
from tests.support.thinking import THINK, TOOLS, prompts_of, taught_model, thinking_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # The client says so of /v1/completions.
CALL = '<tool_call>\n{"name": "tide", "arguments": {"port": "Brest"}}\n</tool_call>'
# Like SmolLM3's, it shows tools, and of a message only the content.
CONTENT_ONLY = "{{ tools | tojson }}{% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}<|im_start|>"


class Verdict(BaseModel):
    guilty: bool
    who: Literal["Ahab", "Ned"]


@tool
def tide(port: Literal["Brest", "Hull"]) -> str:
    """When is high water?"""
    return "At noon."


@pytest.fixture(scope="module")
def server():
    with served(patched_model()) as server:
        yield server


@pytest.fixture(scope="module")
def agent():
    """It thinks and calls `tide`, and after a result it answers."""
    tokenizer = thinking_tokenizer(THINK, CONTENT_ONLY)
    model = taught_model(tokenizer, "?<|im_end|><|im_start|>", f"<think>Hm.</think>{CALL}<|im_end|>")
    answering = taught_model(tokenizer, "noon.<|im_end|><|im_start|>", "Noon.<|im_end|>")
    model.generation_config.sequence_bias += answering.generation_config.sequence_bias
    with served(patch_model(model, SIZES | {"type": "reread"}), tokenizer) as server:
        server.prompts, server.tokenizer = prompts_of(model), tokenizer
        yield server


def langchain(server, **options):
    client = openai.DefaultHttpxClient(trust_env=False)
    return ChatOpenAI(base_url=f"{server.url}/v1", api_key="none", model=NAME, http_client=client, **options)


def test_openais_client_parses_chats_and_responses(server):
    client, asked = server.client, {"model": NAME, "input": TEXT, "text_format": Verdict}
    chat = client.chat.completions.parse(model=NAME, messages=turns(TEXT), response_format=Verdict, n=2)
    with client.responses.stream(**asked) as stream:
        streamed = stream.get_final_response()
    parsed = [own.message.parsed for own in chat.choices]
    assert all(isinstance(own, Verdict) for own in [*parsed, streamed.output_parsed])
    assert isinstance(client.responses.parse(**asked).output_parsed, Verdict)
    with pytest.raises(openai.LengthFinishReasonError):
        client.chat.completions.parse(model=NAME, messages=turns("Hi"), response_format=Verdict, max_tokens=3)
    closes = {str(TOKENIZER.encode("}")[0]): 100}
    assert server.reply("Hi", response_format={"type": "json_object"}, logit_bias=closes)[0].text == "{}"


@pytest.mark.parametrize("responses", [False, True])
@pytest.mark.parametrize("method", ["json_schema", "function_calling"])
def test_langchains_structured_output_also_from_a_model_that_is_shown_no_tools(server, method, responses):
    closes = {str(TOKENIZER.encode("}")[0]): 100}  # Or a random model would add keys, which the schema allows.
    model = langchain(server, use_responses_api=responses, extra_body={"logit_bias": closes})
    assert isinstance(model.with_structured_output(Verdict, method=method).invoke(TEXT), Verdict)


@pytest.mark.parametrize("options", [{}, {"use_responses_api": True, "streaming": True}], ids=str)
def test_langchains_tool_loop_under_a_template_that_shows_no_calls(agent, options):
    model, messages = langchain(agent, temperature=0, **options).bind_tools([tide]), [HumanMessage(f"{TEXT[:60]}When?")]
    messages.append(model.invoke(messages))
    (call,) = messages[-1].tool_calls
    assert (call["name"], call["args"]) == ("tide", {"port": "Brest"})
    assert model.invoke([*messages, tide.invoke(call)]).text == "Noon."
    shown = agent.tokenizer.encode(f"When?<|im_end|>{CALL}<|im_end|>At noon.<|im_end|><|im_start|>")
    assert agent.prompts[-1][-len(shown) :] == shown


def test_a_demanded_call_comes_after_the_reasoning_and_fits_its_tool(agent):
    tools = [*TOOLS, openai.pydantic_function_tool(Verdict)]
    for choice, offered in (({"type": "function", "function": {"name": "Verdict"}}, tools), ("required", tools[1:])):
        reply = agent.chat("Who?", tools=offered, tool_choice=choice, max_tokens=99).choices[0]
        (call,) = reply.message.tool_calls
        assert (reply.message.reasoning_content, reply.message.content, reply.finish_reason) == (
            "Hm.",
            None,
            "tool_calls",
        )
        assert call.function.name == "Verdict" and Verdict.model_validate_json(call.function.arguments)
    cut = agent.chat("Who?", tools=tools, tool_choice="required", max_tokens=12).choices[0]
    assert cut.finish_reason == "length" and not cut.message.tool_calls


def test_the_items_of_a_response_stream_in_order_and_can_be_sent_back(agent):
    asked = {"model": NAME, "temperature": 0, "tools": [{"type": "function", "name": "tide", "parameters": {}}]}
    events = list(agent.client.responses.create(input="When?", instructions="Be brief.", stream=True, **asked))
    names = [*dict.fromkeys(event.type.removeprefix("response.") for event in events)]
    assert " ".join(names) == (
        "created in_progress output_item.added content_part.added reasoning_text.delta reasoning_text.done "
        "content_part.done output_item.done function_call_arguments.delta function_call_arguments.done completed"
    )
    assert [event.sequence_number for event in events] == [*range(len(events))]
    thought, call = output = events[-1].response.output
    assert (thought.content[0].text, call.name, json.loads(call.arguments)) == ("Hm.", "tide", {"port": "Brest"})
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "At noon."}
    assert agent.client.responses.create(input=[*turns("When?"), *output, result], **asked).output_text == "Noon."


def test_a_response_is_the_chats_reply_and_says_when_it_is_cut(server):
    response = server.client.responses.create(model=NAME, input=TEXT, temperature=0, max_output_tokens=6)
    chat = server.chat(TEXT)
    assert (response.output_text, response.usage.total_tokens) == (
        chat.choices[0].message.content,
        chat.usage.total_tokens,
    )
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")


def test_tools_that_the_model_cannot_see_do_not_fail_the_request(server, caplog):
    response = server.chat("Hi", tools=TOOLS)
    assert response.choices[0].message.content == server.reply("Hi")[0].text
    assert "went unused" in response.warnings[0] and "went unused" in caplog.text


def test_a_final_message_is_continued_and_the_end_can_be_ignored(server):
    options = {"continue_final_message": True, "add_generation_prompt": False}
    reply, _ = server.reply(turns("Hi", "It is"), extra_body=options)
    reply.assert_equals(generated(plain_model(), chat_ids("Hi") + TOKENIZER.encode("It is")))
    ends = {str(TOKENIZER.eos_token_id): 100}
    response = server.chat("Hi", logit_bias=ends, extra_body={"ignore_eos": True})
    assert (response.choices[0].finish_reason, response.usage.completion_tokens) == ("length", 6)


def test_echo_scores_each_of_many_prompts(server):
    prompts, plain = [[5], *([*range(5, 7 + 5 * n)] for n in range(19))], plain_model()
    body = {"prompt": prompts, "echo": True, "logprobs": 1, "max_tokens": 0}
    response = json.loads(server.raw(COMPLETIONS, body)[1])
    for ids, choice in zip(prompts, response["choices"], strict=True):
        expected = plain(torch.tensor([ids])).logits[0].log_softmax(-1)[range(len(ids) - 1), ids[1:]]
        first, *rest = choice["logprobs"]["token_logprobs"]
        Reply(choice["text"], rest).assert_equals(Reply(TOKENIZER.decode(ids), expected.tolist()))
        assert first is None
    assert (response["usage"]["prompt_tokens"], response["usage"]["completion_tokens"]) == (sum(map(len, prompts)), 0)
    echoed = server.client.completions.create(model=NAME, prompt="Call me", echo=True, temperature=0, max_tokens=6)
    assert echoed.choices[0].text == "Call me" + generated(plain, TOKENIZER.encode("Call me")).text


def test_lm_evals_client_gets_the_scores_of_the_model_in_process(server, tmp_path, monkeypatch):
    pytest.importorskip("lm_eval")
    from lm_eval.api.instance import Instance
    from lm_eval.models.openai_completions import LocalCompletionsAPI

    from infllm_plus.lm_eval import PatchedLM

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    TOKENIZER.save_pretrained(tmp_path)
    remote = LocalCompletionsAPI(
        base_url=server.url + COMPLETIONS,
        model=NAME,
        tokenizer=str(tmp_path),
        tokenizer_backend="huggingface",
        batch_size=20,
    )
    local = PatchedLM(patched_model(), tokenizer=TOKENIZER)
    pairs = [Instance("loglikelihood", {}, (f"Call me {'a' * n}", " Ishmael."), n) for n in range(20)]
    ours, theirs = (model.loglikelihood(pairs) for model in (remote, local))
    assert ours == [(pytest.approx(score, abs=1e-3), is_greedy) for score, is_greedy in theirs]
    asked = [
        Instance("generate_until", {}, (own, {"until": ["\n"], "max_gen_toks": 8}), 0) for own in ("Hi", "Call me")
    ]
    assert remote.generate_until(asked) == local.generate_until(asked)
