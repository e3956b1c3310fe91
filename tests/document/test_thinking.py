"""Reasoning, tools and template options, through `Document`, `Chat` and the commands."""

import json
from datetime import datetime

import pytest

from infllm_plus import Chat, ConfigError, Document, InputError, load_config, patch_model
from infllm_plus.cli import main
from infllm_plus.config import parse_overrides
from infllm_plus.text import templates
from tests.support.chats import turns
from tests.support.documents import SIZES, assert_same_answers
from tests.support.thinking import CHANNELS, THINKING, TOOLS, prompts_of, taught_model, thinking_tokenizer

TOKENIZER, TEXT = thinking_tokenizer(), "The captain is Ahab."
REASONING = "Line one names him, and nothing later in this short text says otherwise."
OFF = {"enable_thinking": False}


def thinker(reply=f"{REASONING}\n</think>\n\nAhab.<|im_end|>", **settings):
    return patch_model(taught_model(TOKENIZER, "<think>\n", reply), **SIZES | settings)


def read(model, tokenizer=TOKENIZER, text=TEXT, **options):
    return Document.read(model, tokenizer, text, progress=False, **options)


def stock_prompt(messages, **options):
    return TOKENIZER.apply_chat_template(messages, return_dict=False, **options)


def test_reasoning_is_apart_from_the_answer_also_when_streamed():
    document, text, reasoning = read(thinker()), [], []
    answer = document.ask("Who?", stream=text.append, stream_reasoning=reasoning.append)
    assert (answer.reasoning, answer.text, answer.is_cut) == (REASONING, "Ahab.", False)
    assert ("".join(reasoning), "".join(text)) == (REASONING, "Ahab.")
    assert REASONING in answer._repr_html_()


@pytest.mark.parametrize(
    ("options", "reasoning", "text"),
    [
        ({"max_new_tokens": 4}, "Line", ""),
        ({"max_new_tokens": 4, "num_beams": 2}, "Line", ""),
        ({"max_new_tokens": 2, "max_reasoning_tokens": 99}, REASONING, "Ah"),
        ({"max_new_tokens": 2, "max_reasoning_tokens": 99, "prompt_lookup_num_tokens": 3}, REASONING, "Ah"),
        ({"max_reasoning_tokens": 8}, "Line one", ""),
    ],
)
def test_each_limit_cuts_its_own_part(options, reasoning, text):
    model = thinker()
    answer = read(model).ask("Who?", **options)
    assert (answer.reasoning, answer.text, answer.is_cut) == (reasoning, text, True)


@pytest.mark.parametrize(
    ("tokenizer", "ending"),
    [
        (TOKENIZER, "<think>\n\n</think>\n\nIt is"),
        (thinking_tokenizer(CHANNELS, "{{ messages[0].content }}<|start|>assistant"), "final<|message|>It is"),
    ],
    ids=["think", "channels"],
)
def test_an_answer_prefix_opens_the_answer(tokenizer, ending):
    model = patch_model(taught_model(tokenizer, "It is", " Ahab.<|im_end|>"), **SIZES)
    prompts = prompts_of(model)
    answer = read(model, tokenizer).ask("Who?", answer_prefix="It is")
    assert (answer.reasoning, answer.text) == ("", " Ahab.") and tokenizer.decode(prompts[0]).endswith(ending)


def test_template_options_work_at_every_level():
    expected = stock_prompt(turns(f"{TEXT}\n\nWho?"), **OFF)
    for configured, given in ((OFF, None), ({"enable_thinking": True}, OFF)):
        model = thinker(chat_template_kwargs=configured)
        prompts, options = prompts_of(model), {"chat_template_kwargs": given}
        read(model, **options).ask("Who?", 1)
        read(model).ask("Who?", 1, **options)
        Chat(model, TOKENIZER, read(model), **options).send("Who?", 1)
        Chat(model, TOKENIZER, read(model)).send("Who?", 1, **options)
        Chat(model, TOKENIZER, **options).send(f"{TEXT}\n\nWho?", 1)
        assert prompts == [expected] * 5


def test_an_option_before_the_document_reads_it_again_or_is_refused(tmp_path):
    model, options = thinker(), {"chat_template_kwargs": {"effort": "high"}}
    prompts, document = prompts_of(model), read(model)
    with pytest.raises(InputError, match="before the document"):
        document.ask("Who?", **options)
    with pytest.warns(UserWarning, match="read again"):
        Chat(model, TOKENIZER, document, progress=False, **options).send("Who?", 1)
    with pytest.warns(UserWarning, match="read again"):
        Chat(model, TOKENIZER, document, progress=False).send("Who?", 1, **options)
    assert prompts == [stock_prompt(turns(f"{TEXT}\n\nWho?"), effort="high")] * 2
    document.save(tmp_path)
    with pytest.warns(UserWarning, match="read again"):
        assert_same_answers(Document.load(tmp_path, thinker(**options), TOKENIZER), read(model, **options))


@pytest.mark.filterwarnings("error::UserWarning:infllm_plus", "error:.*read again")
def test_a_saved_document_keeps_its_options_and_its_date(tmp_path, monkeypatch):
    tokenizer, low = thinking_tokenizer(template="{{ strftime_now('%Y') }}" + THINKING), {"effort": "low"}
    for text in (TEXT, TEXT * 30):
        monkeypatch.setattr(templates, "datetime", type("Clock", (), {"now": lambda: datetime(1999, 12, 31)}))
        saved = read(thinker(chat_template_kwargs=low), tokenizer, text, chat_template_kwargs={"effort": "high"})
        saved.save(tmp_path)
        monkeypatch.undo()
        prompts = prompts_of(model := thinker(chat_template_kwargs=low | OFF))
        document = Document.load(tmp_path, model, tokenizer)
        document.ask("Who?", 1)
        Chat(model, tokenizer, document).send("Who?", 1)
        assert prompts == [tokenizer.encode("1999") + stock_prompt(turns(f"{text}\n\nWho?"), effort="high", **OFF)] * 2


@pytest.mark.filterwarnings("error:.*read again")
def test_a_date_stays_wherever_the_template_prints_it(tmp_path, monkeypatch):
    date = "{{ strftime_now( '%Y' ) }}"
    tokenizer, model = thinking_tokenizer(template=date + THINKING + date), thinker()
    monkeypatch.setattr(templates, "datetime", type("Clock", (), {"now": lambda: datetime(1999, 12, 31)}))
    read(model, tokenizer, TEXT).save(tmp_path)
    monkeypatch.undo()
    prompts, document = prompts_of(model), Document.load(tmp_path, model, tokenizer)
    document.ask("Who?", 1, chat_template_kwargs=OFF)
    document.extend("", progress=False).ask("Who?", 1)
    Chat(model, tokenizer, document).send("Who?", 1)
    assert [tokenizer.decode(ids).count("1999") for ids in prompts] == [2, 2, 2]


def test_an_option_that_the_template_lacks_is_warned_of():
    with pytest.warns(UserWarning, match="no option enable_thinkin,"):
        read(thinker(), chat_template_kwargs={"enable_thinkin": False})


@pytest.mark.parametrize("has_document", [False, True])
def test_a_chat_feeds_back_reasoning_calls_and_results(has_document):
    model = thinker('Hm.</think><tool_call>{"name": "find", "arguments": {"days": 2}}</tool_call><|im_end|>')
    document = read(model, system="Be brief.", chat_template_kwargs={"tools": TOOLS}) if has_document else None
    chat, prompts = Chat(model, TOKENIZER, document, tools=TOOLS, progress=False), prompts_of(model)
    chat.messages = [{"role": "system", "content": "Be brief."}]
    (call,) = chat.send("Where?").tool_calls
    assert call["function"] == {"name": "find", "arguments": {"days": 2}}
    assert chat.messages[-1] == {"role": "assistant", "content": "", "reasoning_content": "Hm.", "tool_calls": [call]}
    chat.send({"role": "tool", "tool_call_id": call["id"], "content": "North."}, 1)
    messages = json.loads(json.dumps(chat.messages[:-1]))
    messages[1]["content"] = f"{TEXT}\n\n" * has_document + "Where?"
    assert prompts[-1] == stock_prompt(messages, tools=TOOLS) and "<think>Hm." in TOKENIZER.decode(prompts[-1])


def test_the_config_key_reads_as_people_write_it(tmp_path):
    (tmp_path / "a.yaml").write_text("chat_template_kwargs:\n  enable_thinking: False\n  effort: none\n  budget: 12\n")
    config = load_config(tmp_path / "a.yaml")
    assert config.chat_template_kwargs == OFF | {"effort": "none", "budget": 12} and {config, load_config(config)} == {
        config
    }
    for text in ("{enable_thinking: false}", '{"enable_thinking":false}', "enable_thinking=false"):
        assert parse_overrides([f"chat_template_kwargs={text}"]) == {"chat_template_kwargs": OFF}
    for value in ("{enable_thinking:false}", "low", ["a"], {"a": print}):
        with pytest.raises(ConfigError, match="chat_template_kwargs must be"):
            load_config(chat_template_kwargs=value)


def test_the_command_keeps_reasoning_out_of_standard_output(tmp_path, capsys):
    taught_model(TOKENIZER, "<think>\n", "Hm, so.</think>Ahab.<|im_end|>").save_pretrained(tmp_path)
    TOKENIZER.save_pretrained(tmp_path)
    (tmp_path / "a.txt").write_text(TEXT)

    def ask(*options):
        assert (
            main(["ask", str(tmp_path / "a.txt"), "--model", str(tmp_path), "-q", "Who?", "--passages", "0", *options])
            == 0
        )
        return capsys.readouterr()

    printed = ask()
    assert printed.out == "Ahab.\n" and "Hm, so." in printed.err
    assert json.loads(ask("--json").out).items() >= {"answer": "Ahab.", "reasoning": "Hm, so."}.items()
    assert "cut in its reasoning" in ask("--max-reasoning-tokens", "2").err
    assert "Reasoning" not in ask("--set", "chat_template_kwargs={enable_thinking: false}", "--max-new-tokens", "2").err
