"""tqdm: every bar of a rank is drawn on that rank's one live line."""

from __future__ import annotations

from typing import Any


def patch_cursor(std: Any) -> None:
    """A nested bar reaches its row by printing newlines, each of which would end a line in the cell."""
    std.tqdm.moveto = lambda self, rows: None


def patch_widget(notebook: Any) -> None:
    """A widget for each rank's bar would be in no log, and would show nothing in a background job."""
    notebook.tqdm = notebook.tqdm_notebook = notebook.std_tqdm
