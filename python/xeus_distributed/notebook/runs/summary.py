"""What `runs`, `show` and `forget --done` say of one stored run."""

from __future__ import annotations

import time
from typing import NamedTuple

from ... import _core
from ...common.cell_format import CALL_LABEL, RunNotes
from ..results.contents import Contents
from ..results.kept_run import KeptRun, notes_of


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

    @property
    def started(self) -> str:
        return time.strftime("%Y-%m-%d %H:%M", time.localtime(self.started_at)) if self.started_at else ""

    @property
    def needs_attention(self) -> bool:
        return bool(self.left) and self.state not in ("done", "running", "unreadable")


def of_store(store: _core.JobStore) -> list[Summary]:
    """The latest first."""
    summaries, resumed_work = [], set[str]()
    jobs = []
    for name in store.names():
        try:
            jobs.append(((job := store.open(name)).started_at(), job))
        except (_core.Refusal, ValueError) as error:
            summaries.append(Summary(name, "unreadable", left=str(error)))
    for _, job in sorted(jobs, key=lambda pair: pair[0], reverse=True):
        try:
            summaries.append(of_run(job, resumed_work))
        except (_core.Refusal, ValueError) as error:
            summaries.append(Summary(job.name, "unreadable", left=str(error)))
    return sorted(summaries, key=lambda summary: (summary.started_at, summary.name), reverse=True)


def of_run(job: _core.Job, resumed_work: set[str]) -> Summary:
    """`resumed_work` has the work that later runs have resume points of, and gets this run's."""
    run, state = KeptRun(notes_of(job), job), job.state()
    contents = run.contents()
    trained = dict.fromkeys(name for entry in contents.entries for name in entry.trained)
    left = [*_to_recover(run, contents, state), _to_resume(run.notes, contents, resumed_work)]
    return Summary(
        name=job.name,
        state=state,
        started_at=job.started_at(),
        took=job.duration(),
        cell=_first_line(run.notes),
        trained=", ".join(trained),
        numbers=" ".join(job.words_in("numbers")),
        size=job.size(),
        left="; ".join(filter(None, left)),
    )


def _first_line(notes: RunNotes) -> str:
    if (label := notes.get("label", "")).startswith(CALL_LABEL):
        return label
    lines = (line.strip() for line in notes.get("text", "").splitlines())
    return next((line for line in lines if line and not line.startswith(("#", "%", "import ", "from "))), "")


def _to_recover(run: KeptRun, contents: Contents, state: str) -> list[str]:
    said = []
    if (offer := contents.offer()) is not None:
        step = offer.lead.entry.step
        said.append(cut(", ".join(offer.names), 60) + (f" at step {step}" if step else ""))
    elif state not in ("done", "running") and (nodes := run.unfetched_nodes()):
        said.append(f"perhaps on {cut(', '.join(nodes), 40)}")
    if contents.damage:
        said.append("a damaged save")
    if contents.has_batches() and state != "running":
        said.append("a map's batches")
    return said


def _to_resume(notes: RunNotes, contents: Contents, resumed_work: set[str]) -> str:
    kinds = {entry.kind for entry in contents.entries}
    if _core.Kind.RESUME_POINT not in kinds or "resume" not in notes:
        return ""
    if notes["resume"]["work"] in resumed_work:
        return "a later run went on from it"
    resumed_work.add(notes["resume"]["work"])
    return "results for resume=on" if _core.Kind.FINISHED in kinds else "can be resumed"


def cut(text: str, width: int) -> str:
    return text if len(text) <= width else text[: width - 1] + "…"
