"""The heat map of recall over length and depth, and the curve of loss over position."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from benchmark.journal import Record

DEPTH_BINS = 5
LOSS_BINS = 32


def depth_grid(replies: Sequence[Record], lengths: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
    """The points and the number of questions in each cell; rows are depths and columns are lengths."""
    points, counts = np.zeros((2, DEPTH_BINS, len(lengths)))
    for reply in replies:
        cell = int(reply["depth"] * DEPTH_BINS), lengths.index(reply["length"])
        points[cell] += reply["score"]
        counts[cell] += 1
    return points, counts


def draw_heat_map(replies: Sequence[Record], path: Path) -> None:
    """One panel for each task and method."""
    tasks, methods = (list(dict.fromkeys(reply[key] for reply in replies)) for key in ("task", "method"))
    lengths = sorted({reply["length"] for reply in replies})
    size = (1.5 + max(2.4, 0.8 * len(lengths)) * len(methods), 0.4 + 2.4 * len(tasks))
    figure = Figure(figsize=size, layout="constrained")
    panels = figure.subplots(len(tasks), len(methods), squeeze=False, sharey=True)
    depths = [f"{n / DEPTH_BINS:.0%} to {(n + 1) / DEPTH_BINS:.0%}" for n in range(DEPTH_BINS)]
    for (row, column), panel in np.ndenumerate(panels):
        own = [reply for reply in replies if (reply["task"], reply["method"]) == (tasks[row], methods[column])]
        points, counts = depth_grid(own, lengths)
        scores = 100 * points / np.where(counts, counts, np.nan)
        image = panel.imshow(scores, vmin=0, vmax=100, cmap="viridis", aspect="auto")
        for y, x in np.argwhere(counts):
            colour = "black" if scores[y, x] > 60 else "white"
            panel.text(x, y, f"{points[y, x]:.3g}/{counts[y, x]:.0f}", ha="center", va="center", color=colour)
        panel.set_title(f"{tasks[row]}\n{methods[column]}", fontsize=9, parse_math=False)
        panel.set_xticks(range(len(lengths)), map(str, lengths))
        panel.set_yticks(range(DEPTH_BINS), depths)
    figure.supxlabel("tokens")
    figure.supylabel("depth of the fact")
    figure.colorbar(image, ax=panels, label="score")
    figure.savefig(path, dpi=130)


def draw_losses(records: Sequence[Record], path: Path) -> None:
    figure = Figure(figsize=(8, 4.5), layout="constrained")
    panel = figure.subplots()
    for record in records:
        losses = np.array(record["losses"])
        bins = np.array_split(np.arange(len(losses)), min(LOSS_BINS, len(losses)))
        positions = [record["length"] - len(losses) + part.mean() for part in bins]
        panel.plot(positions, [losses[part].mean() for part in bins], label=f"{record['method']}, {record['length']}")
    panel.set(xlabel="position (tokens)", ylabel="loss (nats)")
    panel.legend()
    figure.savefig(path, dpi=130)


def draw_reading(records: Sequence[Record], path: Path) -> None:
    figure = Figure(figsize=(9, 3.2), layout="constrained")
    pace, memory = figure.subplots(1, 2, sharex=True)
    for record in records:
        notes, name = record["notes"], f" ({record['method']}, {record['length']})" if len(records) > 1 else ""
        tokens = [note["tokens"] for note in notes]
        milliseconds = 1000 * np.array([note["seconds"] for note in notes]) / np.diff([0, *tokens])
        pace.stairs(milliseconds, [0, *tokens], baseline=None, linewidth=2, label=f"reading{name}")
        for tier in ("device", "host", "disk"):
            memory.plot(tokens, [note[f"{tier}_bytes"] / 2**30 for note in notes], "o-", label=f"{tier}{name}")
    for panel, unit in ((pace, "ms a token"), (memory, "GiB in the cache")):
        panel.set(xlabel="tokens read", ylabel=unit, ylim=(0, 1.2 * panel.get_ylim()[1]))
        panel.xaxis.set_major_formatter("{x:,.0f}")
        panel.locator_params("x", nbins=4)
        panel.legend()
    figure.savefig(path, dpi=110)
