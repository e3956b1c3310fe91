"""`infllm-plus chat`: a streamed conversation, about files or about nothing in particular."""

import argparse
import sys
import traceback

from infllm_plus.cli.conversation import Conversation
from infllm_plus.cli.keyboard import Entry, interrupts_only_when, next_entry, piped_lines, typed_lines
from infllm_plus.cli.opening import add_document_options, open_document
from infllm_plus.cli.options import add_output_options, add_scope_option, check_output_options
from infllm_plus.cli.printing import print_note
from infllm_plus.cli.sampling import add_sampling_options, sampling_from, seed_sampling
from infllm_plus.errors import InfLLMError, InputError
from infllm_plus.files.reading import STANDARD_INPUT, standard_input

SUMMARY = "Hold a conversation of any length, about files if you name some."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_document_options(parser)
    add_scope_option(parser)
    add_output_options(parser, passages=0)
    add_sampling_options(parser, max_new_tokens=1024)


def run(arguments: argparse.Namespace) -> None:
    options = sampling_from(arguments) | {"scope": arguments.scope}
    check_output_options(arguments)
    is_typed = standard_input().isatty() or STANDARD_INPUT in arguments.files
    if is_typed and not any(stream.isatty() for stream in (standard_input(), sys.stdout, sys.stderr)):
        raise InputError(
            "Standard input holds the document, and there is no terminal to type messages at. "
            "Name the document as a file and pipe the messages, or use `infllm-plus ask`."
        )
    model, tokenizer, document = open_document(arguments.files, arguments, is_chat=True)

    from infllm_plus import Chat

    seed_sampling(arguments)
    chat = Chat(model, tokenizer, document, system=arguments.system)
    conversation = Conversation(chat, options, arguments.passages, arguments.json)
    if is_typed:
        _converse(conversation)
        return
    # Later lines build on earlier ones, so an error or an interrupt ends a piped conversation.
    read_line = piped_lines(arguments.encoding)
    while (entry := next_entry(read_line)) is not None and conversation.take(entry):
        sys.stdout.flush()


def _converse(conversation: Conversation) -> None:
    print_note("Type a message, or /help. Ctrl-C stops an answer, and Ctrl-D leaves.")
    read_line, is_in_turn = typed_lines(), False
    with interrupts_only_when(lambda: is_in_turn):
        while True:
            try:
                is_in_turn = True
                if (entry := next_entry(read_line)) is None or not _take(conversation, entry):
                    return
            except InfLLMError as error:
                is_in_turn = False
                print_note(f"error: {error}")
            except KeyboardInterrupt:
                print_note("\n[Stopped. The conversation is kept; /quit or Ctrl-D leaves.]")
            finally:
                is_in_turn = False
            print_note("")


def _take(conversation: Conversation, entry: Entry) -> bool:
    """Nothing else holds the conversation, so it outlives a fault in one turn, such as a block scorer's."""
    try:
        return conversation.take(entry)
    except (InfLLMError, BrokenPipeError):
        raise
    except Exception:
        print_note(f"\n{traceback.format_exc()}[That turn failed. The earlier ones are kept.]")
        return True
