"""`%distributed show`: runs side by side."""

from __future__ import annotations

import difflib
import html
from collections.abc import Iterator, Mapping

from IPython.core.error import UsageError

from ... import _core
from ...common.cell_format import RunNotes
from ..front_end.text_table import aligned_lines
from ..results.kept_run import Held, notes_of
from . import summary

_MOST_RUNS = 8


def describe(jobs: list[_core.Job], held: Mapping[str, Held]) -> tuple[str, str]:
    """As plain text and as HTML."""
    if len(jobs) > _MOST_RUNS:
        raise UsageError(f"show takes at most {_MOST_RUNS} runs, since no more colours can be told apart")
    notes = [notes_of(job) for job in jobs]
    runs = [summary.of_run(job, held, {}) for job in jobs]
    facts = [
        ("", *(run.name for run in runs)),
        ("started", *(run.started for run in runs)),
        ("took", *(run.took for run in runs)),
        ("state", *(run.state for run in runs)),
        ("error", *(summary.cut(job.error().partition("\n")[0], 120) for job in jobs)),
        ("last", *(run.numbers for run in runs)),
        ("saves", *(run.saves for run in runs)),
        ("size", *(_core.format_bytes(run.size) for run in runs)),
    ]
    compared = [*_settings([of_run["options"] for of_run in notes], "{}="), *_settings(list(map(_inputs, notes)), "{}")]
    marked = [("", *row) for row in facts if any(row[1:])]
    marked += [("*" if len(set(row[1:])) > 1 else "", *row) for row in compared]
    code = "\n".join(_code(jobs, notes))
    lines, charts = _core.draw_runs(jobs)
    plain = _core.printable("\n".join([*aligned_lines(marked), "", code, "", *lines]).rstrip())
    return plain, f"{_as_table(marked)}<pre>{html.escape(code)}</pre>{charts}"


def latest_in(store: _core.JobStore) -> _core.Job:
    if not (runs := summary.of_store(store, {})):
        raise UsageError(f"no runs are kept in {store.folder}")
    return store.open(runs[0].name)


def _inputs(notes: RunNotes) -> dict[str, str]:
    """A configuration is shown field by field."""
    settings = notes.get("settings", {})
    with_fields = {label.partition(".")[0] for label in settings}
    return {name: text for name, text in notes["inputs"].items() if name not in with_fields} | settings


def _settings(of_runs: list[dict[str, str]], form: str) -> Iterator[tuple[str, ...]]:
    for name in dict.fromkeys(name for of_run in of_runs for name in of_run):
        yield form.format(name), *(of_run.get(name, "") for of_run in of_runs)


def _code(jobs: list[_core.Job], notes: list[RunNotes]) -> Iterator[str]:
    """The first run's cell, and how each other's differs from it."""
    # The text of a function's call is made up.
    texts = (summary.call_of(of_run) or of_run.get("text", "") for of_run in notes)
    first, *others = (text.strip("\n").splitlines() for text in texts)
    yield from first
    for job, lines in zip(jobs[1:], others, strict=True):
        if lines != first:
            yield ""
            yield from difflib.unified_diff(first, lines, jobs[0].name, job.name, n=1, lineterm="")


def _as_table(rows: list[tuple[str, ...]]) -> str:
    (_, _, *names), *rest = rows
    colours = [f"color:{_core.colour_of_line(place)};" if len(names) > 1 else "" for place in range(len(names))]
    head = "".join(
        f'<th style="{colour}text-align:left">{html.escape(name)}</th>'
        for colour, name in zip(colours, names, strict=True)
    )
    body = (
        "".join(
            f'<td style="text-align:left{";font-weight:bold" if mark else ""}">{html.escape(text)}</td>' for text in row
        )
        for mark, *row in rest
    )
    return f"<table><tr><th></th>{head}</tr>{''.join(f'<tr>{cells}</tr>' for cells in body)}</table>"
