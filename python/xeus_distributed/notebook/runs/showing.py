"""`%distributed show`: runs side by side."""

from __future__ import annotations

import difflib
import html
import time
from collections.abc import Iterator

from IPython.core.error import UsageError

from ... import _core
from ...common.cell_format import RunNotes
from ..results.kept_run import notes_of

_MOST_RUNS = 8


def describe(jobs: list[_core.Job]) -> tuple[str, str]:
    """As plain text and as HTML."""
    if len(jobs) > _MOST_RUNS:
        raise UsageError(f"show takes at most {_MOST_RUNS} runs, since no more colours can be told apart")
    notes = [notes_of(job) for job in jobs]
    rows = [
        ("", *(job.name for job in jobs)),
        ("started", *(time.strftime("%Y-%m-%d %H:%M", time.localtime(job.started_at())) for job in jobs)),
        ("state", *(job.state() for job in jobs)),
        ("last", *(" ".join(job.words_in("numbers")) for job in jobs)),
        *_settings([one["options"] for one in notes], "{}="),
        *_settings([one["inputs"] for one in notes], "{}"),
    ]
    marked = [("*" if len(set(row[1:])) > 1 and place > 3 else "", *row) for place, row in enumerate(rows)]
    code = "\n".join(_code(jobs, notes))
    lines, charts = _core.draw_runs(jobs)
    widths = [max(len(row[column]) for row in marked) for column in range(len(marked[0]))]
    table = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in marked)
    plain = _core.printable("\n".join([*table, "", code, "", *lines]).rstrip())
    return plain, f"{_as_table(marked)}<pre>{html.escape(code)}</pre>{charts}"


def _settings(of_runs: list[dict[str, str]], form: str) -> Iterator[tuple[str, ...]]:
    for name in dict.fromkeys(name for one in of_runs for name in one):
        yield form.format(name), *(one.get(name, "") for one in of_runs)


def _code(jobs: list[_core.Job], notes: list[RunNotes]) -> Iterator[str]:
    """The first run's cell, and how each other's differs from it."""
    first, *others = (one.get("text", "").strip("\n").splitlines() for one in notes)
    yield from first
    for job, lines in zip(jobs[1:], others, strict=True):
        if lines != first:
            yield ""
            yield from difflib.unified_diff(first, lines, jobs[0].name, job.name, n=1, lineterm="")


def _as_table(rows: list[tuple[str, ...]]) -> str:
    (_, _, *names), *rest = rows
    colours = [f"color:{_core.colour_of_line(place)};" * (len(names) > 1) for place in range(len(names))]
    head = "".join(
        f'<th style="{one}text-align:left">{html.escape(name)}</th>' for one, name in zip(colours, names, strict=True)
    )
    body = (
        "".join(
            f'<td style="text-align:left{";font-weight:bold" * bool(mark)}">{html.escape(text)}</td>' for text in row
        )
        for mark, *row in rest
    )
    return f"<table><tr><th></th>{head}</tr>{''.join(f'<tr>{one}</tr>' for one in body)}</table>"
