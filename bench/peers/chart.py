"""Draws a comparison table as bars."""

from pathlib import Path

from matplotlib import colormaps
from matplotlib.figure import Figure

from ..timing import Table


def draw(table: Table, cpu: str, path: Path) -> None:
    """Each contender's speed over that of the first."""
    figure = Figure(figsize=(9, 3.2), layout="constrained")
    axes, cases = figure.subplots(), list(table.seconds.values())
    names = list(cases[0])
    width = 0.85 / len(names)
    for i, name in enumerate(names):
        speeds = [seconds[names[0]] / seconds[name] for seconds in cases]
        places = [j - 0.425 + (i + 0.5) * width for j in range(len(cases))]
        color = colormaps["Blues"](0.2 + 0.7 * i / len(names)) if i else "0.7"
        bars = axes.bar(places, speeds, width, label=name, color=color)
        if i:
            axes.bar_label(bars, fmt="%.1f", fontsize=8)
    axes.set_xticks(range(len(cases)), [c.replace(", ", "\n") for c in table.seconds], fontsize=9)
    axes.set(title=f"{table.title} ({cpu})", ylabel=f"speed over {names[0]}'s")
    axes.margins(y=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, ncols=len(names), loc="upper left")
    figure.savefig(path, dpi=110)
