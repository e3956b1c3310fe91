"""argparse takes any unambiguous start of an option, so a new option can break a command line that worked."""

import argparse


def keep_abbreviations(parser: argparse.ArgumentParser, *newer: str) -> None:
    """An abbreviation that only the `newer` options make ambiguous goes on meaning the older option."""
    actions = parser._option_string_actions  # A name given to add_argument would show in the help.
    older = [name for name in actions if name not in newer]
    for start in {name[:end] for name in newer for end in range(len("--x"), len(name))}:
        if len(meant := [name for name in older if name.startswith(start)]) == 1:
            actions[start] = actions[meant[0]]
