import json
import re

from benchmark import answering
from tests.support.commands import checkpoint, in_a_folder_with_a_book, model_options  # noqa: F401
from tests.support.documents import TEXT


def test_it_compares_the_answers_that_it_times(model_options, tmp_path, capsys):  # noqa: F811
    asked = [
        {"id": own, "question": own, "answers": [{"text": TEXT[:2], "answer_start": 0}]} for own in ("Who?", "Why?")
    ]
    (data := tmp_path / "set.json").write_text(
        json.dumps({"data": [{"paragraphs": [{"context": TEXT, "qas": asked}]}]})
    )
    answering.main(["--data", str(data), "--max_new_tokens", "20", *model_options])
    printed = capsys.readouterr().out
    assert printed.count("2 answers equal") == 2 and re.search(r"under a schema: [+-]\d", printed)
