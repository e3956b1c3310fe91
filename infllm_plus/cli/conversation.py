"""What `infllm-plus chat` does with one entry: a message, or a slash command."""

import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from infllm_plus.cli.keyboard import Entry
from infllm_plus.cli.printing import print_ending, print_json, print_memory, print_note, print_passages, printers
from infllm_plus.cli.terminal import excerpt
from infllm_plus.errors import InputError

if TYPE_CHECKING:
    from infllm_plus.document import Answer, Chat

HELP = '''\
/passages [N]  show the N passages that the last answer looked at most (3)
/memory        show the tokens and bytes held
/history       list the turns
/undo [N]      take back the last N turns (1)
/edit TEXT     replace your last message, and answer again
/retry         answer your last message again
/reset         forget the conversation, and keep the document
/help          show this
/quit          leave
Put a message of several lines between """ and """. Type //help to send /help as a message.'''

_OTHER_NAMES = {"?": "help", "exit": "quit", "bye": "quit", "clear": "reset"}


class Conversation:
    def __init__(self, chat: "Chat", options: dict[str, Any], passages: int, as_json: bool) -> None:
        self._chat, self._options, self._passages, self._as_json = chat, options, passages, as_json
        self._answer: Answer | None = None

    def take(self, entry: Entry) -> bool:
        """Returns whether the conversation goes on."""
        if entry.command is None:
            self._send(entry.text)
            return True
        name, argument = _OTHER_NAMES.get(entry.command, entry.command), entry.text
        with_argument = {"passages": self._show_passages, "undo": self._undo, "edit": self._edit}
        bare: dict[str, Callable[[], None]] = {
            "memory": self._show_memory,
            "history": self._show_history,
            "retry": lambda: self._edit(self._last_turn()[0]["content"]),
            "reset": lambda: self._keep_turns(0),
            "help": lambda: print_note(HELP),
            "quit": lambda: None,
        }
        if name in with_argument:
            with_argument[name](argument)
        elif name not in bare:
            raise InputError(f"/{name[:40]} is not a command. Type /help, or start with // to send it as a message.")
        elif argument:
            raise InputError(f"/{name} takes nothing after it. Type it alone, or start with // to send a message.")
        elif self._as_json and name in ("memory", "history"):
            raise InputError(f"/{name} prints plain text, which would break the JSON lines. Leave out --json.")
        else:
            bare[name]()
        return name != "quit"

    def _send(self, message: str) -> None:
        count = len(self._chat.messages)
        try:
            with printers() as callbacks:
                answer = self._chat.send(message, **self._options | ({} if self._as_json else callbacks))
        except KeyboardInterrupt:
            if len(self._chat.messages) > count:
                self._answer = None
            else:
                print_note("\n[There was no answer yet, so that message is not part of the conversation.]")
            raise
        self._answer = answer
        if self._as_json:
            print_json(answer)
        else:
            print_ending(answer)
            print_passages(answer, self._passages)

    def _edit(self, message: str) -> None:
        if not message:
            raise InputError("/edit needs the new message. Type it after the command.")
        last, messages = self._last_turn(), self._chat.messages
        del messages[-2:]
        count = len(messages)
        try:
            self._send(message)
        finally:
            if len(messages) == count:
                messages += last

    def _undo(self, argument: str) -> None:
        count, turns = _count("/undo", argument or "1"), len(self._chat.messages) // 2
        if count > turns:
            raise InputError(f"Cannot take back {count} of {turns} turns. /history lists them.")
        self._keep_turns(turns - count)

    def _keep_turns(self, turns: int) -> None:
        del self._chat.messages[2 * turns :]
        self._answer = None
        print_note(f"[Turns left: {turns}.]")

    def _last_turn(self) -> list[dict[str, Any]]:
        if not self._chat.messages:
            raise InputError("There is no turn to answer again. Send a message first.")
        return self._chat.messages[-2:]

    def _show_passages(self, argument: str) -> None:
        count = _count("/passages", argument or "3")
        if self._answer is None:
            raise InputError("Passages are known only for the latest answer, once it is whole. Send a message first.")
        if self._as_json:
            print_json(self._answer)
        elif self._answer.passages:
            print_passages(self._answer, count)
        else:
            print_note("[Nothing came before that message.]")

    def _show_memory(self) -> None:
        stats = self._chat.stats()
        print(f"Tokens held:   {stats.tokens:,}, without the latest turn.")
        print_memory(stats)

    def _show_history(self) -> None:
        for number, message in enumerate(self._chat.messages):
            print(f"{number // 2 + 1} {message['role']}: {excerpt(message['content'], 70)}")


def _count(command: str, text: str) -> int:
    if not re.fullmatch(r"[1-9][0-9]{0,8}\s*", text):
        raise InputError(f"{command} takes a whole number of at least 1, as in {command} 2.")
    return int(text)
