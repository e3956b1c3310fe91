"""The line that a check or a contender gets in a report, as soon as it ends."""

import textwrap


def list_item(name: str, has_passed: bool, seconds: float, remark: str = "", stack: str = "") -> str:
    text = f"{'passed' if has_passed else 'FAILED'} in {seconds:.1f} s: {name}" + (f": {remark}" if remark else "")
    if stack:
        text += f"\n\n```\n{stack}\n```\n"
    return "- " + textwrap.indent(text, "  ").lstrip()
