"""`%distributed runs`, and `xeus-distributed runs`."""

from __future__ import annotations

import html
from collections.abc import Mapping

from ... import _core
from ..front_end.text_table import aligned_lines
from ..results.kept_run import Held
from . import summary
from .summary import Summary, cut

MOST_RUNS = 20
_HEADINGS = ("name", "started", "took", "state", "cell", "trained", "last numbers", "size", "to recover")
_ATTENTION = "box-shadow:inset 3px 0 #e8912d;font-weight:600"


def describe(store: _core.JobStore, held: Mapping[str, Held], most: int = MOST_RUNS) -> tuple[str, str]:
    """As plain text and as HTML. A run that was cut short with something to get back is listed however old it is."""
    runs = summary.of_store(store, held)
    if not runs:
        text = _core.printable(f"No runs are kept in {store.folder}.")
        return text, html.escape(text)
    shown = runs[:most] + [run for run in runs[most:] if run.needs_attention]
    footer = f"Together: {_core.format_bytes(sum(run.size for run in runs))}."
    if len(shown) < len(runs):
        footer = f"{len(runs) - len(shown):,} older ones are left out, which `runs {len(runs)}` lists. {footer}"
    return f"{_as_text(shown)}{footer}", f"{_as_html(shown)}<div>{footer}</div>"


def _row_of(run: Summary) -> list[str]:
    size = _core.format_bytes(run.size) if run.size else ""
    shortened = cut(run.cell, 32), cut(run.trained, 24), cut(run.numbers, 40)
    texts = run.name, run.started, run.took, run.state, *shortened, size, run.saves
    return [_core.printable(text).replace("\n", " ") for text in texts]


def _as_text(runs: list[Summary]) -> str:
    rows = [[heading.upper() for heading in _HEADINGS], *map(_row_of, runs)]
    return "\n".join(aligned_lines(rows)) + "\n"


def _as_html(runs: list[Summary]) -> str:
    head = "".join(f'<th style="text-align:left">{heading}</th>' for heading in _HEADINGS)
    rows = []
    for run in runs:
        *short, left = map(html.escape, _row_of(run))
        cells = "".join(f'<td style="text-align:left;white-space:nowrap">{text}</td>' for text in short)
        style = _ATTENTION if run.needs_attention else ""
        rows.append(f'<tr style="{style}">{cells}<td style="text-align:left">{left}</td></tr>')
    # MathJax would take the text between two dollar signs for a formula.
    return f'<table class="tex2jax_ignore mathjax_ignore"><tr>{head}</tr>{"".join(rows)}</table>'
