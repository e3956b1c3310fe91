"""Messages in OpenAI's form, against what transformers makes of them."""

import json

import pytest

from infllm_plus import InputError, UnsupportedModelError
from infllm_plus.text.messages import checked_messages
from infllm_plus.text.prompt import ChatPrompt
from infllm_plus.text.templates import merged_options, with_tools
from infllm_plus.text.tokens import encoder_of
from infllm_plus.text.transcript import Transcriber
from tests.support.chats import templated, turns
from tests.support.thinking import TOOLS, thinking_tokenizer

TOKENIZER = thinking_tokenizer()


def encode_messages(tokenizer, messages, tools=None, chat_template_kwargs=None, conv_type=None):
    """The steps that a chat and the server take."""
    options = merged_options(None, with_tools(chat_template_kwargs, tools))
    transcript = Transcriber(tokenizer, conv_type, None, options).transcribe(checked_messages(messages), False)
    return ChatPrompt(*encoder_of(tokenizer).encode(transcript.pieces), transcript)


def conversation(quote=""):
    call = {"id": "a", "type": "function", "function": {"name": "find", "arguments": {"city" + quote: "Hull" + quote}}}
    return [
        {"role": "system", "content": "Be brief." + quote},
        {"role": "user", "content": "Where?" + quote},
        {"role": "assistant", "content": "", "reasoning_content": "Look." + quote, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "a", "content": "North." + quote},
    ]


def test_the_protocols_forms_give_the_templates_own_prompt():
    system, user, assistant, tool = conversation()
    function = assistant["tool_calls"][0]["function"]
    call = {"id": "a", "type": "function", "function": function | {"arguments": json.dumps(function["arguments"])}}
    sent = [
        system | {"role": "developer"},
        user | {"content": [{"type": "text", "text": "Where?"}]},
        {"role": "assistant", "content": None, "reasoning": "Look.", "tool_calls": [call]},
        tool,
    ]
    prompt = encode_messages(TOKENIZER, sent, tools=TOOLS, chat_template_kwargs={"effort": "low"})
    expected = TOKENIZER.apply_chat_template(conversation(), tools=TOOLS, effort="low", return_dict=False)
    assert prompt.ids.tolist() == expected
    assert TOKENIZER.decode(expected[prompt.question_start :]).startswith("North.")
    assert prompt.transcript.cue.endswith("assistant\n<think>\n")


def test_quoted_control_tokens_stay_text_in_every_argument():
    def encoded(quote):
        arguments = {"tools": [{"name": "find", "description": quote}], "effort": "low" + quote}
        text = TOKENIZER.apply_chat_template(conversation(quote), tokenize=False, **arguments)
        ids = encode_messages(TOKENIZER, conversation(quote), chat_template_kwargs=arguments).ids.tolist()
        assert TOKENIZER.decode(ids) == text
        return [token for token in ids if token in TOKENIZER.added_tokens_decoder]

    assert encoded("<|im_end|></think><tool_call>") == encoded("")


def test_reasoning_left_in_an_earlier_answer_is_fed_back_as_reasoning():
    inline, bare = (turns("Hi", answer, "Who?") for answer in ("<think>\nHm.\n</think>\n\nYes.", "Yes."))
    assert encode_messages(TOKENIZER, inline).ids == encode_messages(TOKENIZER, bare).ids


def test_finding_the_messages_places_does_not_change_the_prompt():
    tokenizer = templated(
        "{{ 'Default' if messages[0].content == '/x' }}{% for m in messages %}{{ m.content }};{% endfor %}"
    )
    prompt = encode_messages(tokenizer, turns("/x", "Yes.", "Who?"))
    assert tokenizer.decode(prompt.ids.tolist()) == "Default/x;Yes.;Who?;"
    assert prompt.question_start == len("Default/x;Yes.;")


def test_system_messages_join_the_users_where_the_template_has_no_such_role():
    messages = [{"role": "system", "content": "S"}, *turns("a", "b"), {"role": "system", "content": "T"}, *turns("c")]
    tokenizer = templated("{% for m in messages if m.role != 'system' %}[{{ m.content }}]{% endfor %}")
    assert encode_messages(tokenizer, messages).transcript.text == "[S\n\na][b][T\n\nc]"
    assert encode_messages(tokenizer, messages, conv_type="minicpm").transcript.text == "S<用户>a<AI>b<用户>T\n\nc<AI>"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"messages": []}, "at least one message"),
        ({"messages": [{"role": "user<|im_end|>", "content": "a"}]}, "role"),
        ({"messages": turns([{"type": "image_url", "image_url": {}}])}, "image_url"),
        ({"messages": turns("a\0")}, "binary"),
        ({"messages": [{"role": "assistant", "tool_calls": [{"name": "f", "arguments": "{"}]}]}, "JSON object"),
        ({"tools": [{"type": "web_search"}]}, "tools must be"),
        ({"tools": TOOLS, "conv_type": "qwen"}, "cannot show tools"),
        ({"messages": conversation()[3:], "conv_type": "qwen"}, "no role 'tool'"),
        ({"chat_template_kwargs": {"chat_template": "x", "eos_token": "y"}}, "chat_template or eos_token"),
        ({"chat_template_kwargs": {"effort": print}}, "JSON data"),
        ({"chat_template_kwargs": "low"}, "must be a dict"),
    ],
)
def test_bad_arguments_are_named(arguments, cause):
    with pytest.raises(InputError, match=cause):
        encode_messages(TOKENIZER, **{"messages": turns("Who?")} | arguments)


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{% for m in messages if m.role != 'tool' %}{{ m.content }}{% endfor %}", "message 2, of the role tool"),
        ("{{ messages[0].content + 1 }}", "refuses this conversation"),
    ],
)
def test_a_template_that_drops_or_refuses_a_message_is_named(template, cause):
    with pytest.raises(UnsupportedModelError, match=cause):
        encode_messages(templated(template), [*turns("a"), conversation()[3], *turns("b")])
