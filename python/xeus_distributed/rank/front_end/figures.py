"""The matplotlib backend of ranks: figures are drawn by Agg and shown in the cell."""

from __future__ import annotations

from typing import Any

from matplotlib.backends.backend_agg import FigureCanvasAgg

from .display import display

FigureCanvas = FigureCanvasAgg


def show(*_: Any, **__: Any) -> None:
    # The import is here because pyplot is what imports this module.
    from matplotlib import pyplot

    for number in pyplot.get_fignums():
        display(pyplot.figure(number))
    pyplot.close("all")
