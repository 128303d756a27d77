"""The matplotlib backend of ranks: figures are drawn by Agg and shown in the cell."""

from __future__ import annotations

from typing import Any

from matplotlib._pylab_helpers import Gcf
from matplotlib.backends.backend_agg import FigureCanvasAgg

from .display import display

FigureCanvas = FigureCanvasAgg


def show(*_: Any, **__: Any) -> None:
    for manager in Gcf.get_all_fig_managers():
        display(manager.canvas.figure)
    Gcf.destroy_all()
