"""`xeus-distributed jobs`, `logs`, `stop` and `forget`."""

from __future__ import annotations

import json
import os
import sys
import time

from .. import _core
from ..common.stores import unfetched_nodes
from . import stopping_jobs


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
        print(forget(store, name))
    return 0


def forget(store: _core.JobStore, name: str) -> str:
    """Deletes a job or run, and returns the line that says so."""
    job = store.open(os.fsencode(name))
    nodes = [] if job.state() == "done" else unfetched_nodes(job)
    store.forget(os.fsencode(name))
    left = f" What its ranks saved on {', '.join(nodes)} stays in the store there." if nodes else ""
    return _core.printable(f"Forgot the {'job' if job.is_background() else 'run'} '{name}'.{left}")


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
