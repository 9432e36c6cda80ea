"""Draws docs/performance.svg from the file that `run.py --json` wrote."""

from __future__ import annotations

import json
import sys
from pathlib import Path

import matplotlib

matplotlib.use("svg")
from matplotlib import pyplot

ROWS = ["save", "stall", "load", "resharded load"]
COLOURS = {"floor": "#bbbbbb", "dist_ckpt": "#d1495b"}


def main(source: str, target: str) -> None:
    figures = json.loads(Path(source).read_text())
    pyplot.rcParams |= {"svg.fonttype": "none", "font.size": 9}
    figure, grid = pyplot.subplots(len(figures), len(ROWS), figsize=(12, 4.8), squeeze=False)
    for panels, (title, rows) in zip(grid, figures.items(), strict=True):
        for panel, row in zip(panels, ROWS, strict=True):
            times = {name: ms for name, ms in rows[f"{row} (ms)"].items() if "thread" not in name}
            colours = [COLOURS.get(name, "#4f7cac") for name in times]
            panel.bar_label(
                panel.barh(list(times), list(times.values()), color=colours), fmt=" %.0f"
            )
            panel.set(title=f"{row} (ms)\n{title}", xticks=[], xlim=(0, 1.25 * max(times.values())))
            panel.title.set_fontsize(9)
            panel.invert_yaxis()
            panel.spines[["top", "right", "bottom"]].set_visible(False)
    figure.tight_layout()
    figure.savefig(target, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main(*sys.argv[1:])
