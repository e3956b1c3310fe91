"""A run's figures against the length."""

import math
from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure as Plot

from benchmark.speed.contenders import Measurement
from benchmark.speed.report import COLUMNS

PLOTTED = ("read tokens/s", "decode ms", "peak host GiB", "peak GPU GiB", "device cache GiB", "hit rate")


def draw(results: Sequence[Measurement], path: Path) -> None:
    done = [result for result in results if not result.error]
    names = [name for name in PLOTTED if not all(math.isnan(COLUMNS[name](result)) for result in done)]
    if not names:
        return
    lengths = sorted({result.length for result in done})
    plot = Plot(figsize=(3.2 * len(names), 3.8), layout="constrained")
    for name, panel in zip(names, plot.subplots(1, len(names)), strict=True):
        for label in dict.fromkeys(result.label for result in done):
            own = [result for result in done if result.label == label]
            panel.plot([result.length for result in own], list(map(COLUMNS[name], own)), "o-", label=label)
        panel.set(title=name, xlabel="tokens", xscale="log", ylim=(0, 1.1 * panel.get_ylim()[1]))
        panel.set_xticks(lengths, map(str, lengths))
        panel.minorticks_off()
    plot.legend(*panel.get_legend_handles_labels(), loc="outside lower center", ncols=4)
    plot.savefig(path, dpi=130)
