"""`infllm-plus ask`: questions about files, or about a saved document."""

import argparse
import json
import sys
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

from infllm_plus.cli.options import add_encoding_option, add_model_options, config_from, positive_integer
from infllm_plus.cli.terminal import excerpt, printable
from infllm_plus.errors import InputError
from infllm_plus.files import STANDARD_INPUT, check_question, read_files

if TYPE_CHECKING:
    from infllm_plus.document import Document

SUMMARY = "Read files once, and answer questions about them."
JSON_VERSION = 1
EXCERPT_CHARACTERS = 600


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "files", nargs="*", metavar="FILE", help="text files, PDFs, folders, or one saved document; - is standard input"
    )
    parser.add_argument("-q", "--question", action="append", default=[], help="may be repeated")
    add_model_options(parser)
    parser.add_argument("--save", metavar="DIR", type=Path, help="keep the read document, to pass later as FILE")
    parser.add_argument("--json", action="store_true", help="print one JSON object a line, for each question")
    parser.add_argument("--max-new-tokens", type=positive_integer, default=256, metavar="N", help="default: 256")
    parser.add_argument("--answer-prefix", default="", metavar="TEXT", help="words that the answer must start with")
    parser.add_argument("--passages", type=int, default=3, metavar="N", help="how many to print (default: 3)")
    add_encoding_option(parser)


def run(arguments: argparse.Namespace) -> None:
    if not arguments.question and arguments.save is None:
        raise InputError("There is nothing to do. Give a question with -q, or a folder with --save.")
    if arguments.passages < 0:
        raise InputError(f"--passages is {arguments.passages}. Give 0 or more.")
    for question in arguments.question:
        check_question(question, arguments.answer_prefix)
    if not arguments.files and sys.stdin.isatty():
        raise InputError("There is nothing to read. Name a file, or pipe text to standard input.")

    document = _open(arguments.files or [STANDARD_INPUT], arguments)
    if arguments.save is not None:
        document.save(arguments.save)
        print(f"Saved in {arguments.save}", file=sys.stderr)
    for question in arguments.question:
        (_print_json if arguments.json else _print_text)(document, question, arguments)


def _open(paths: list[str], arguments: argparse.Namespace) -> "Document":
    """Whatever can be refused is refused before the model loads, or at least before it reads."""
    from infllm_plus import Document, load_model
    from infllm_plus.document import identity, storage
    from infllm_plus.document.document import check_question_fits

    if arguments.save is not None:
        storage.check_destination(arguments.save)
    if saved := [path for path in paths if storage.is_saved(Path(path))]:
        if len(paths) > 1:
            raise InputError(f"{saved[0]} is a saved document, which cannot be joined with others. Pass it alone.")
        used = identity.config_of(storage.read_manifest(Path(saved[0]))["identity"])
        if arguments.model:
            used.pop("tokenizer_path", None)
        return Document.load(saved[0], *load_model(config_from(arguments, default=used)))
    config = config_from(arguments)
    text, sources = read_files(paths, arguments.encoding)
    model, tokenizer = load_model(config)
    for question in arguments.question:
        check_question_fits(model, tokenizer, text, question, arguments.answer_prefix)
    return Document.read(model, tokenizer, text, sources=sources)


def _print_json(document: "Document", question: str, arguments: argparse.Namespace) -> None:
    answer = document.ask(question, arguments.max_new_tokens, arguments.answer_prefix)
    passages = [asdict(passage) for passage in answer.passages]
    record = {"version": JSON_VERSION, "question": question, "answer": answer.text, "passages": passages}
    print(json.dumps(record), flush=True)


def _print_text(document: "Document", question: str, arguments: argparse.Namespace) -> None:
    def show(text: str) -> None:
        print(printable(text), end="", flush=True)

    several = len(arguments.question) > 1
    show((f"> {question}\n" if several else "") + arguments.answer_prefix)
    answer = document.ask(question, arguments.max_new_tokens, arguments.answer_prefix, stream=show)
    print()
    for rank, passage in enumerate(answer.passages[: arguments.passages], start=1):
        print(f"\n[{rank}] {printable(passage.place)}\n{excerpt(passage.text, EXCERPT_CHARACTERS, indent='    ')}")
    if several:
        print()
