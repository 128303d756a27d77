"""`%distributed runs`, and `xeus-distributed runs`."""

from __future__ import annotations

import time

from ... import _core
from ...common.cell_format import CALL_LABEL
from ..results.kept_run import KeptRun, notes_of

_HEADINGS = ("NAME", "STARTED", "CELL", "STATE", "LAST NUMBERS", "TO RECOVER")


def describe(store: _core.JobStore) -> str:
    rows = [_HEADINGS, *(row for _, row in sorted((_row_of(store, name) for name in store.names()), reverse=True))]
    if len(rows) == 1:
        return f"No runs are kept in {store.folder}.\n"
    shown = [[_core.printable(text).replace("\n", " ") for text in row] for row in rows]
    widths = [max(len(row[column]) for row in shown) for column in range(len(_HEADINGS))]
    return "".join("  ".join(map(str.ljust, row, widths)).rstrip() + "\n" for row in shown)


def _row_of(store: _core.JobStore, name: str) -> tuple[float, tuple[str, ...]]:
    try:
        job = store.open(name)
        run, started_at, state = KeptRun(notes_of(job), job), job.started_at(), job.state()
        saved = _describe_saved(run, state)
    except (_core.Refusal, ValueError) as error:
        return 0, (name, "", "", "unreadable", "", str(error))
    lines = (line.strip() for line in run.notes.get("text", "").splitlines())
    first = next((line for line in lines if line and not line.startswith(("#", "%", "import ", "from "))), "")
    first = label if (label := run.notes.get("label", "")).startswith(CALL_LABEL) else first
    started = time.strftime("%Y-%m-%d %H:%M", time.localtime(started_at))
    return started_at, (name, started, _cut(first, 32), state, _cut(" ".join(job.words_in("numbers")), 40), saved)


def _describe_saved(run: KeptRun, state: str) -> str:
    contents = run.contents()
    offer = contents.offer()
    names, step = (offer.names, offer.lead.entry.step) if offer else ([], 0)
    nodes = run.unfetched_nodes() if state not in ("done", "running") and not names else []
    said = [
        _cut(", ".join(names), 60) + (f" at step {step}" if step else ""),
        "a damaged save" if contents.damage else "",
    ]
    kinds = {entry.kind for entry in contents.entries}
    said += ["can be resumed"] * (_core.Kind.RESUME_POINT in kinds and _core.Kind.FINISHED not in kinds)
    said += ["a map's batches"] if contents.has_batches() and state != "running" else []
    return "; ".join(filter(None, [*said, f"perhaps on {_cut(', '.join(nodes), 40)}" if nodes else ""]))


def _cut(text: str, width: int) -> str:
    return text if len(text) <= width else text[: width - 1] + "…"
