"""Set the figures in a speed.json against the project's targets for an H100."""

import argparse
import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from benchmark.command import run_command
from benchmark.markdown import markdown_table
from benchmark.speed.contenders import UNPATCHED, Measurement, Timing
from benchmark.speed.figures import read_seconds, token_seconds
from benchmark.speed.report import COLUMNS, best_seconds, show_number
from infllm_plus.errors import InputError
from infllm_plus.files.json_files import read_json

CARD, SHAPE, LENGTH = "H100", "llama-3-8b", 128 * 1024
LEAST_READING_GAIN, MOST_DECODE_MS, MOST_GIB = 2.5, 10, 20


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmark.speed.targets", description=__doc__)
    parser.add_argument("file", type=Path, help="a speed.json")
    path = parser.parse_args(argv).file
    stored = read_json(path)
    try:
        shape, results = stored["options"]["shape"], list(map(_measurement, stored["results"]))
    except (KeyError, TypeError):
        raise InputError(f"{path} holds no timings. Give the speed.json that benchmark.speed wrote.") from None
    print(against_targets(results, shape))


def against_targets(results: Sequence[Measurement], shape: str | None) -> str:
    """A target is called met or missed only on the card, the shape and the length for which it was set."""
    done = [result for result in results if not result.error]
    cards = [gpu["name"] for result in done for gpu in result.details["hardware"]["gpus"]]
    rows = [
        ["target", str(LENGTH), f"at least {LEAST_READING_GAIN}", f"at most {MOST_DECODE_MS}", f"at most {MOST_GIB}"]
    ]
    lines = [f"The targets are for an {CARD} and the shape {SHAPE}."]
    if done:
        lines.append(f"This run had {cards[0] if cards else 'no card'} and {shape or 'a checkpoint'}.")
    for result in results:
        if result.error:
            rows.append([result.label, str(result.length), *["failed"] * 3])
        elif result.method != UNPATCHED:
            gain = best_seconds(done, result, UNPATCHED, read_seconds) / read_seconds(result)
            decode, peak = COLUMNS["decode ms"](result), COLUMNS["peak GPU GiB"](result)
            has_read = not math.isnan(read_seconds(result))
            counts = has_read and (shape, result.length) == (SHAPE, LENGTH) and any(CARD in card for card in cards)
            figures = [(gain, gain >= LEAST_READING_GAIN), (decode, decode <= MOST_DECODE_MS), (peak, peak <= MOST_GIB)]
            cells = [_cell(figure, is_met if counts else None) for figure, is_met in figures]
            rows.append([result.label, str(result.length) if has_read else "two spans", *cells])
    for result in {result.length: result for result in done if result.method == UNPATCHED}.values():
        read, token = (best_seconds(done, result, UNPATCHED, phase) for phase in (read_seconds, token_seconds))
        reading = "" if math.isnan(read) else f"read {result.length} tokens in {show_number(read)} s, and "
        lines.append(f"At its best, dense attention {reading}took {show_number(1000 * token)} ms a decoded token.")
    header = ["contender", "tokens", "reading speed / dense", "ms a decoded token", "peak GPU GiB"]
    return f"{' '.join(lines)}\n\n{markdown_table(header, rows)}"


def _cell(figure: float, is_met: bool | None) -> str:
    if math.isnan(figure) or is_met is None:
        return show_number(figure)
    return f"{show_number(figure)}, {'met' if is_met else 'MISSED'}"


def _measurement(stored: dict[str, Any]) -> Measurement:
    reading, decoding = ([Timing(**timing) for timing in stored[phase]] for phase in ("reading", "decoding"))
    return replace(Measurement(**stored), reading=reading, decoding=decoding)


if __name__ == "__main__":
    run_command(main)
