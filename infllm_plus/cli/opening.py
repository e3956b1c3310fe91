"""From the FILE arguments of `ask` and `chat` to a model and its document."""

import argparse
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from infllm_plus.cli.defaults import with_defaults
from infllm_plus.cli.options import add_encoding_option, add_model_options, config_from
from infllm_plus.cli.precision import with_default_precision, with_saved_precision
from infllm_plus.cli.printing import print_note
from infllm_plus.cli.waiting import waiting
from infllm_plus.errors import InputError
from infllm_plus.files import Source, check_text, read_files, updating
from infllm_plus.files.escaping import printable_name
from infllm_plus.files.folders import is_saved_document
from infllm_plus.files.reading import STANDARD_INPUT, listed, standard_input

if TYPE_CHECKING:
    from infllm_plus.document import Document

_LISTED_CHANGES = 20


def add_document_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "files", nargs="*", metavar="FILE", help="files and folders, after any saved document; - is standard input"
    )
    add_reading_options(parser)


def add_reading_options(parser: argparse.ArgumentParser) -> None:
    add_model_options(parser)
    add_encoding_option(parser)
    parser.add_argument("--raw", action="store_true", help="keep the source of HTML, notebooks, mail, CSV and RTF")
    for option, meaning in {"--include": "read only the files", "--exclude": "leave out the files"}.items():
        explanation = f"in a folder, {meaning} that match; may be repeated"
        parser.add_argument(option, action="append", default=[], metavar="GLOB", help=explanation)
    parser.add_argument("--no-ignore", dest="ignore", action="store_false", help="also read what .gitignore lists")
    parser.add_argument("--system", metavar="TEXT", help="a system prompt; a saved document keeps its own")
    parser.add_argument("--save", metavar="DIR", type=Path, help="keep the read document, to pass later as FILE")


def files_or_standard_input(arguments: argparse.Namespace) -> list[str]:
    if not arguments.files and standard_input().isatty():
        raise InputError("There is nothing to read. Name a file, or pipe text to standard input.")
    return arguments.files or [STANDARD_INPUT]


def open_document(
    paths: list[str],
    arguments: argparse.Namespace,
    check: Callable[[Any, Any, str], None] | None = None,
    is_chat: bool = False,
) -> tuple[Any, Any, "Document | None"]:
    """The model, its tokenizer and the document, if there are `paths`. `check` may refuse a text before it is read.

    A server with no document keeps the library's defaults, since its clients may ask for the logits of a whole prompt.
    """
    if arguments.system is not None:
        check_text(arguments.system, "The system prompt")
    if arguments.save is not None and not paths:
        raise InputError("--save keeps a document, and there is none. Name a file too.")
    if late := next(filter(is_saved_document, paths[1:]), None):
        raise InputError(
            f"{printable_name(late)} is a saved document, which cannot follow other files or another save. "
            "Pass one, and pass it first."
        )
    saved = next(filter(is_saved_document, paths[:1]), None)
    files = paths[1:] if saved else paths
    config = None if saved else config_from(arguments)
    choices = {key: getattr(arguments, key) for key in ("encoding", "raw", "include", "exclude", "ignore")}
    text, sources = read_files(files, **choices) if files else ("", [])

    # Only now, so that a bad file or setting is refused without the wait for torch.
    with waiting("Starting"):
        from infllm_plus import Document, load_model
        from infllm_plus.document import identity, storage
        from infllm_plus.document.document import with_prompt
        from infllm_plus.engine.patch import require_patch

    if arguments.save is not None:
        storage.check_writable(arguments.save)
    if saved:
        used = identity.config_of(storage.read_manifest(Path(saved))["identity"])
        if arguments.model:
            used.pop("tokenizer_path", None)
            used.pop("revision", None)
        config = with_saved_precision(config_from(arguments, default=used), arguments, used)
    else:
        config = with_defaults(arguments, config_from(arguments)) if paths or is_chat else config_from(arguments)
        config = with_default_precision(config, arguments)
    model, tokenizer = load_model(config)
    # Whoever has set nothing needs no account of spans and blocks.
    require_patch(model).has_told_span = not (arguments.config or arguments.set)
    if not paths:
        return model, tokenizer, None
    if files and check is not None:
        check(model, tokenizer, text)
    if saved:
        document = with_prompt(Document.load(saved, model, tokenizer), arguments.system, None)
        document = _updated(document, text, sources, files, arguments) if files else document
    else:
        document = Document.read(model, tokenizer, text, sources=sources, system=arguments.system)
    if arguments.save is not None:
        document.save(arguments.save)
        print(f"Saved in {printable_name(arguments.save)}", file=sys.stderr)
    return model, tokenizer, document


def _updated(
    document: "Document", text: str, sources: list[Source], paths: list[str], arguments: argparse.Namespace
) -> "Document":
    """`document` in step with the files and folders `paths`, which gave `text`. It says what changed."""
    gone = updating.removed_files(document.sources, sources, paths, arguments.exclude, arguments.ignore)
    changes = updating.merge(document.text, document.sources, text, sources, gone).changes
    notes = [f"{kind.capitalize()}: {listed(names, _LISTED_CHANGES)}" for kind, names in changes.items() if names]
    print_note("\n".join(notes) or "No file has changed among those that were read.")
    document = document.update(text, sources, remove=gone)
    read = {source.name for source in sources}
    others = {source.name: source for source in document.sources if source.name not in read}
    if stale := [name for name, source in others.items() if source.is_stale()]:
        print_note(f"Kept as they were, though they have changed or gone: {listed(stale, _LISTED_CHANGES)}")
    return document
