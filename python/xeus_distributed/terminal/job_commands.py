"""`xeus-distributed jobs`, `logs`, `stop` and `forget`."""

from __future__ import annotations

import json
import os
import sys
import time

from .. import _core
from ..common.stores import unfetched_nodes
from . import stopping_jobs

DONE = "--done"


def run(command: str, name: str, follows: bool, folder: str) -> int:
    """Returns the exit status."""
    store = _core.JobStore(_core.Environment(dict(os.environb)), os.fsencode(folder))
    if command == "jobs":
        print(store.describe(), end="")
    elif command == "logs":
        return _print_output(_core.JobTranscript(store.open(os.fsencode(name)), follows))
    elif command == "stop":
        print(stopping_jobs.stop(store.open(os.fsencode(name))))
    else:
        print(forget_done(store) if name == DONE else forget(store, name))
    return 0


def forget(store: _core.JobStore, name: str) -> str:
    """Deletes a job or run, and returns the line that says so."""
    job = store.open(os.fsencode(name))
    nodes = [] if job.state() == "done" else unfetched_nodes(job)
    store.forget(os.fsencode(name))
    left = f" What its ranks saved on {', '.join(nodes)} stays in the store there." if nodes else ""
    return _core.printable(f"Forgot the {'job' if job.is_background() else 'run'} '{name}'.{left}")


def forget_done(store: _core.JobStore) -> str:
    """Deletes every run that has ended with nothing to recover or resume."""
    from ..notebook.runs import summary

    runs = summary.of_store(store)
    spare = [run for run in runs if not run.left and run.state != "running" and not _is_being_saved(store, run.name)]
    for run in spare:
        store.forget(os.fsencode(run.name))
    freed = _core.format_bytes(sum(run.size for run in spare))
    rest = " The others run, or hold something that only `forget NAME` deletes." if len(spare) < len(runs) else ""
    return f"Forgot {len(spare):,} of {len(runs):,} runs, which frees {freed}.{rest}"


def _is_being_saved(store: _core.JobStore, name: str) -> bool:
    """A run that has ended may still be written to, since the ranks of a lost kernel go on saving."""
    return _core.SaveFolder(store.open(os.fsencode(name))).is_being_written()


def _print_output(transcript: _core.JobTranscript) -> int:
    while not transcript.has_ended():
        outputs = transcript.next()
        for kind, text, detail, _ in outputs:
            if kind == "display":
                shown = str(json.loads(detail)["data"].get("text/plain", "(a display)"))
                kind, text = "stdout", "".join(f"{text}{line}\n" for line in shown.split("\n"))
            if kind in ("stdout", "stderr"):
                print(_core.printable(text, keep_colours=True), end="", file=getattr(sys, kind), flush=True)
        if not outputs and transcript.is_at_rest():
            time.sleep(0.05)
    if error := transcript.error():
        print(error, file=sys.stderr)
    return int(transcript.has_met_damage())
