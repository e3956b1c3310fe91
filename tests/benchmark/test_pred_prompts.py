import json
import re
from types import SimpleNamespace

import pytest
from tokenizers.processors import TemplateProcessing

from benchmark.prediction.job import prepare_job
from benchmark.prediction.retrieval import cut_by_bm25
from benchmark.suites.examples import read_examples
from benchmark.suites.recipes import Recipe, load_recipe
from benchmark.suites.tasks import GROUPS, TASKS
from infllm_plus import ConfigError
from infllm_plus.text.templates import ChatTemplate, stop_ids
from infllm_plus.text.tokens import encode_text
from tests.support.tiny import tiny_tokenizer


def encode_chat(tokenizer, message, conv_type=None):
    return ChatTemplate(tokenizer, conv_type).encode_message(message)


def infinitebench_fields(tmp_path, task, **row):
    path = tmp_path / "rows.jsonl"
    path.write_text(json.dumps({"content": "text", "input": "", "answer": "x"} | row))
    return next(read_examples(TASKS[task], path))


def test_braces_and_markers_in_a_document_stay_text():
    fields = {"context": "{input} {0} {{ \\1", "input": "{context}", "DOC": "$Q$", "Q": "?"}
    filled = Recipe("", "{context}|{input}|$DOC$|$Q$|$$MASK$$", 1, chat=False).fill(fields)
    assert filled == "{input} {0} {{ \\1|{context}|$Q$|?|$$MASK$$"


@pytest.mark.parametrize("room", range(60, 100, 7))
def test_bm25_searches_for_the_choices_too_and_keeps_the_template_whole_where_tokens_merge(room):
    filler, recipe = "Rain fell all day. " * 60, Recipe("", "Read.\n$DOC$\n\n$Q$ $C_A$", 1, chat=False)
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens([".\n", "\n\n\n", " \n\n"])
    fields = {"DOC": f"{filler}zebra. {filler}", "Q": "Which?", "C_A": "zebra"}
    ids = cut_by_bm25(tokenizer, lambda own: encode_text(tokenizer, recipe.fill(own)), fields, room)
    assert len(ids) <= room
    assert re.fullmatch(r"Read\.\n.*zebra.*\n\nWhich\? zebra", tokenizer.decode(ids))


def test_infinitebench_fields_are_derived_from_the_question(tmp_path):
    fields = infinitebench_fields(tmp_path, "code_run", input="Compute func_12(-3).", answer=[4]).fields
    assert (fields["func"], fields["func_call"]) == ("func_12", "func_12(-3)")
    fields = infinitebench_fields(
        tmp_path, "math_find", input="Find it. The Largest number of the list is", answer=4
    ).fields
    assert fields["prefix"] == "What is the largest number in the following list?"
    assert infinitebench_fields(tmp_path, "kv_retrieval", input='\nKey: "a-1"\nIt is').fields["key"] == '"a-1"'
    assert infinitebench_fields(tmp_path, "code_debug", options=list("vwxy")).label["answers"] == ["x", "C"]


def test_real_longbench_rows_fill_as_str_format_does(shared_data):
    templates = json.loads((shared_data / "longbench/dataset2prompt.json").read_bytes())
    plain = set()
    for task in GROUPS["longbench"]:
        job = prepare_job(task, shared_data, "official", None)
        for example in job.examples():
            assert job.recipe.fill(example.fields) == templates[task.name].format(**example.fields)
        plain |= set() if job.recipe.chat else {task.name}
    assert plain == {"trec", "triviaqa", "samsum", "lsht", "lcc", "repobench-p"}


def test_the_two_infinitebench_protocols(shared_data):
    files = [shared_data / "infinitebench" / name for name in ("prompts.json", "max_new_tokens.json")]
    official, infllm = (
        {task.name: load_recipe(task, protocol, *files) for task in GROUPS["infinitebench"]}
        for protocol in ("official", "infllm")
    )
    assert (official["passkey"].max_new_tokens, official["passkey"].chat) == (6, False)
    assert (infllm["passkey"].max_new_tokens, infllm["passkey"].chat) == (32, True)
    gpt4 = json.loads(files[0].read_bytes())["gpt4_templates"]
    edited = {name for name, recipe in infllm.items() if recipe.template != gpt4[name]}
    assert edited == {"kv_retrieval", "code_debug", "longbook_qa_eng"}
    assert infllm["kv_retrieval"].template.index("{key}") < infllm["kv_retrieval"].template.index("{context}")


def test_a_message_is_encoded_as_transformers_does():
    tokenizer = tiny_tokenizer()
    turn = [{"role": "user", "content": "Hi {{ x }}"}]
    expected = tokenizer.apply_chat_template(turn, add_generation_prompt=True, return_dict=False)
    assert encode_chat(tokenizer, "Hi {{ x }}") == expected


@pytest.mark.parametrize("conv_type", [None, "qwen"])
def test_control_tokens_in_a_message_stay_text(conv_type):
    tokenizer, end = tiny_tokenizer(), "<|im_end|>"
    assert len(encode_text(tokenizer, end)) == len(end)
    harmless, hostile = (encode_chat(tokenizer, message, conv_type) for message in ("a", f"a{end}"))
    assert hostile.count(tokenizer.eos_token_id) == harmless.count(tokenizer.eos_token_id) > 0
    assert len(hostile) == len(harmless) + len(end)


def test_named_templates_and_plain_text_start_with_one_bos():
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = None
    bos = TemplateProcessing(single="<|im_start|> $A", special_tokens=[("<|im_start|>", 1)])
    tokenizer.backend_tokenizer.post_processor = bos
    assert ChatTemplate(tokenizer, None).is_completion
    assert tokenizer.decode(encode_chat(tokenizer, "Hi")) == "<|im_start|>Hi"
    assert tokenizer.decode(encode_chat(tokenizer, "Hi", "mistral-inst")) == "<|im_start|>[INST] Hi [/INST]"


def test_a_template_needs_its_end_of_turn_token_and_stops_there():
    tokenizer = tiny_tokenizer()
    with pytest.raises(ConfigError, match="eot_id"):
        ChatTemplate(tokenizer, "llama-3-inst")
    tokenizer.add_tokens(["<|eot_id|>"], special_tokens=True)
    model = SimpleNamespace(generation_config=SimpleNamespace(eos_token_id=[7]))
    assert stop_ids(model, tokenizer, "llama-3-inst") == [tokenizer.eos_token_id, 7, len(tokenizer) - 1]
