"""What `runs`, `show` and `forget --done` say of one stored run."""

from __future__ import annotations

import time
from collections.abc import Mapping
from typing import NamedTuple

from ... import _core
from ...common.cell_format import CALL_LABEL, RunNotes
from ...errors import is_pruning
from ...resuming.file_history import has_files_to_undo
from ..results.contents import Contents
from ..results.kept_run import Held, KeptRun, notes_of


class Summary(NamedTuple):
    """One run's row in a listing. The texts are for people, and are empty where there is nothing to say."""

    name: str
    state: str
    started_at: float = 0
    took: str = ""
    cell: str = ""
    trained: str = ""
    numbers: str = ""
    size: int = 0
    left: str = ""
    """What can be recovered or resumed."""
    was_dropped: bool = False
    """Whether the store has deleted saves that were the only copy."""

    @property
    def started(self) -> str:
        return time.strftime("%Y-%m-%d %H:%M", time.localtime(self.started_at)) if self.started_at else ""

    @property
    def saves(self) -> str:
        return self.left or ("deleted for room" if self.was_dropped else "")

    @property
    def needs_attention(self) -> bool:
        return bool(self.left) and self.state not in ("done", "running", "unreadable")


def of_store(store: _core.JobStore, held: Mapping[str, Held]) -> list[Summary]:
    """The latest first."""
    summaries, jobs, later_steps = [], [], dict[str, int]()
    for name in store.names():
        try:
            jobs.append(((job := store.open(name)).started_at(), job))
        except (_core.Refusal, ValueError) as error:
            summaries.append(Summary(name, "unreadable", left=str(error)))
    for _, job in sorted(jobs, key=lambda pair: pair[0], reverse=True):
        try:
            summaries.append(of_run(job, held, later_steps))
        except (_core.Refusal, ValueError) as error:
            summaries.append(Summary(job.name, "unreadable", left=str(error)))
    return sorted(summaries, key=lambda summary: (summary.started_at, summary.name), reverse=True)


def of_run(job: _core.Job, held: Mapping[str, Held], later_steps: dict[str, int]) -> Summary:
    """`later_steps` has the furthest resume point of each piece of work in later runs, and gets this run's."""
    run, state = KeptRun(notes_of(job), job), job.state()
    run.in_memory, run.bound_tasks = held.get(run.notes["id"], Held({}, set()))
    contents = run.contents()
    trained = dict.fromkeys(name for entry in contents.entries for name in entry.trained)
    work = run.notes["resume"]["work"] if "resume" in run.notes else ""
    left = [] if _is_overtaken(run.notes, contents, later_steps.get(work)) else _to_recover(run, contents, state)
    left.append(_to_resume(job, contents, is_continued=work in later_steps))
    if steps := [entry.step for entry in contents.entries if entry.kind == _core.Kind.RESUME_POINT]:
        later_steps[work] = max(*steps, later_steps.get(work, 0))
    return Summary(
        name=job.name,
        state="pruned" if state == "failed" and is_pruning(job.error()) else state,
        started_at=job.started_at(),
        took=job.duration(),
        cell=call_of(run.notes) or _first_line(run.notes),
        trained=", ".join(trained),
        numbers=" ".join(job.words_in("numbers")),
        size=job.size(),
        left="; ".join(filter(None, left)),
        was_dropped=bool(job.words_in("dropped")),
    )


def call_of(notes: RunNotes) -> str:
    """Empty unless the run is the call of a `@distributed` function."""
    return label if (label := notes.get("label", "")).startswith(CALL_LABEL) else ""


def _first_line(notes: RunNotes) -> str:
    lines = (line.strip() for line in notes.get("text", "").splitlines())
    return next((line for line in lines if line and not line.startswith(("#", "%", "import ", "from "))), "")


def _to_recover(run: KeptRun, contents: Contents, state: str) -> list[str]:
    said = []
    if (offer := contents.offer()) is not None:
        step = offer.lead.entry.step
        where = " in this kernel's memory" if offer.lead.entry.place == _core.Place.MEMORY else ""
        said.append(cut(", ".join(offer.names), 60) + (f" at step {step}" if step else "") + where)
    elif state not in ("done", "running") and (nodes := run.unfetched_nodes()):
        said.append(f"perhaps on {cut(', '.join(nodes), 40)}")
    if contents.damage:
        said.append("a damaged save")
    if contents.has_batches() and state != "running":
        said.append("a map's batches")
    return said


def _is_overtaken(notes: RunNotes, contents: Contents, later_step: int | None) -> bool:
    """Whether a later run has taken the same training further. The steps of a sweep's trials cannot be compared."""
    if later_step is None or notes["trials"] or not contents.entries:
        return False
    return all(0 < entry.step < later_step for entry in contents.entries)


def _to_resume(job: _core.Job, contents: Contents, is_continued: bool) -> str:
    kinds = {entry.kind for entry in contents.entries}
    if _core.Kind.RESUME_POINT not in kinds:
        is_needed = not is_continued and _core.Kind.FINISHED not in kinds and has_files_to_undo(job)
        return "files that resume=on puts back" if is_needed else ""
    if is_continued:
        return "a later run went on from it"
    return "results for resume=on" if _core.Kind.FINISHED in kinds else "can be resumed"


def cut(text: str, width: int) -> str:
    return text if len(text) <= width else text[: width - 1] + "…"
