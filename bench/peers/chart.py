"""Draws a comparison table as bars."""

from pathlib import Path

from matplotlib.figure import Figure

from ..timing import Table


def draw(table: Table, cpu: str, path: Path) -> None:
    figure = Figure(figsize=(8, 3.2), layout="constrained")
    axes, cases = figure.subplots(), list(table.seconds)
    names = list(table.seconds[cases[0]])
    width = 0.8 / len(names)
    for i, name in enumerate(names):
        speeds = [
            table.speedups[case] * table.seconds[case]["seqkern"] / table.seconds[case][name]
            for case in cases
        ]
        places = [j - 0.4 + (i + 0.5) * width for j in range(len(cases))]
        color = "#1f6fb4" if name == "seqkern" else str(0.8 - 0.2 * (i % 3))
        bars = axes.bar(places, speeds, width, label=name, color=color)
        if name == "seqkern":
            axes.bar_label(bars, fmt="%.1fx")
    axes.set_xticks(range(len(cases)), cases)
    axes.set(title=f"{table.title} ({cpu})", ylabel="speed over the best peer's")
    axes.margins(y=0.1)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(path, dpi=110)
