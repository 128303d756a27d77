"""A chart of the comparisons."""

from __future__ import annotations

from pathlib import Path

from matplotlib.figure import Figure

from .measure import OURS, Result


def draw(results: list[Result], path: Path) -> None:
    races = [result for result in results if result.targets and result.unit == "s"]
    heights = [len(race.samples) for race in races]
    figure = Figure(figsize=(7.5, 0.3 * sum(heights) + 0.4 * len(races)), layout="constrained")
    for race, (axes,) in zip(races, figure.subplots(len(races), squeeze=False, height_ratios=heights), strict=True):
        medians = [race.median(name) for name in race.samples]
        bars = axes.barh(
            list(race.samples), medians, color=["#3b82f6" if name == OURS else "#b0b3bd" for name in race.samples]
        )
        axes.bar_label(bars, [race.format(median) for median in medians], padding=4, fontsize=9)
        axes.set_title(race.work, loc="left", fontsize=10, fontweight="bold")
        axes.set(xticks=[], xlim=(0, max(medians) * 1.15), frame_on=False)
        axes.tick_params(length=0, labelsize=9)
        axes.invert_yaxis()
    figure.savefig(path, dpi=110)
