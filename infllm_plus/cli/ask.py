"""`infllm-plus ask`: questions about files, or about a saved document."""

import argparse
from functools import partial
from typing import Any

from infllm_plus.cli.opening import add_document_options, files_or_standard_input, open_document
from infllm_plus.cli.options import add_output_options, add_scope_option, check_output_options
from infllm_plus.cli.printing import print_answer, print_ending, print_json, print_passages, print_piece, printers
from infllm_plus.cli.sampling import add_sampling_options, sampling_from, seed_sampling
from infllm_plus.cli.waiting import waiting_between
from infllm_plus.errors import InputError
from infllm_plus.files.reading import check_question

SUMMARY = "Read files once, and answer questions about them."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-q", "--question", action="append", default=[], help="may be repeated")
    add_document_options(parser)
    parser.add_argument("--answer-prefix", default="", metavar="TEXT", help="words that the answer must start with")
    add_scope_option(parser)
    add_output_options(parser, passages=3)
    add_sampling_options(parser, max_new_tokens=256)


def run(arguments: argparse.Namespace) -> None:
    questions, prefix, options = arguments.question, arguments.answer_prefix, sampling_from(arguments)
    options["scope"] = arguments.scope
    if not questions and arguments.save is None:
        raise InputError("There is nothing to do. Give a question with -q, or a folder with --save.")
    check_output_options(arguments)
    for question in questions:
        check_question(question, prefix)

    def check_questions_fit(model: Any, tokenizer: Any, text: str) -> None:
        from infllm_plus.document.document import check_question_fits

        for question in questions:
            check_question_fits(model, tokenizer, text, question, prefix)

    *_, document = open_document(files_or_standard_input(arguments), arguments, check_questions_fit)
    assert document is not None
    seed_sampling(arguments)
    known = set(document._content.summaries)
    if len(questions) == 1 and not arguments.json:
        with printers(prefix) as callbacks:
            answer = document.ask(questions[0], answer_prefix=prefix, **callbacks, **options)
        print_piece(prefix * (answer.is_supported is None))  # An empty answer is not judged.
        print_ending(answer)
        print_passages(answer, arguments.passages)
    else:
        show = print_json if arguments.json else partial(print_answer, passages=arguments.passages)
        with waiting_between("Looking for the answer", show) as on_answer:
            document.ask_many(questions, answer_prefix=prefix, on_answer=on_answer, **options)
    if arguments.save is not None and known != set(document._content.summaries):
        document.save(arguments.save)  # With the summaries, so that the next such question is quick.
