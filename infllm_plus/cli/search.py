"""`infllm-plus search`: the passages of some files that best answer a question, with no answer generated."""

import argparse
import json
from dataclasses import asdict
from typing import Any

from infllm_plus.cli.opening import add_document_options, files_or_standard_input, open_document
from infllm_plus.cli.options import positive_integer
from infllm_plus.cli.printing import JSON_VERSION, print_note
from infllm_plus.cli.waiting import waiting
from infllm_plus.files.escaping import printable
from infllm_plus.files.reading import check_question

SUMMARY = "Print the passages that best answer a question, with their file, page and line."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-q", "--question", action="append", required=True, help="may be repeated")
    add_document_options(parser)
    parser.add_argument(
        "--tokens", type=positive_integer, default=256, metavar="N", help="for all passages (default: %(default)s)"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object a line, for each question")


def run(arguments: argparse.Namespace) -> None:
    for question in arguments.question:
        check_question(question, "")

    def check_before_reading(model: Any, tokenizer: Any, text: str) -> None:
        from infllm_plus.document.document import check_question_fits
        from infllm_plus.document.search import check_can_search
        from infllm_plus.engine.patch import require_patch

        check_can_search(require_patch(model), arguments.tokens)
        for question in arguments.question:
            check_question_fits(model, tokenizer, text, question, "")

    *_, document = open_document(files_or_standard_input(arguments), arguments, check_before_reading)
    assert document is not None
    for question in arguments.question:
        with waiting("Searching"):
            passages = document.search(question, arguments.tokens)
        if arguments.json:
            record = {"version": JSON_VERSION, "question": question, "passages": list(map(asdict, passages))}
            print(json.dumps(record), flush=True)
            continue
        if not passages:
            print_note(f"Nothing was found for: {question}")
        if len(arguments.question) > 1:
            print(printable(f"> {question}\n"))
        for rank, passage in enumerate(passages, start=1):
            print(printable(f"[{rank}] {passage.place}\n{passage.text.strip()}\n"), flush=True)
