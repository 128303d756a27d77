"""Brings a run's saves from one of its nodes, by a small cell that starts there as the run did."""

from __future__ import annotations

import contextlib
import json
import os
import shlex
from collections.abc import Iterator
from typing import Any

from ... import _core
from ...common import notices
from ...common.cell_format import RunPlace
from ...transfer.parcel import Parcel
from .. import supervise
from ..cell import Cell
from ..notebook import Notebook
from ..results.kept_run import KeptRun
from ..sending import outgoing

_CALL = "__import__('importlib').import_module('xeus_distributed.rank.results.for_notebook').hand_over_saves({!r});"


def fetch(notebook: Notebook, run: KeptRun, node: str) -> None:
    """Says why, if the node cannot be reached. An interrupt raises."""
    assert run.job is not None
    run_options = run.notes["options"]
    print(f"Fetching what {run.label} saved on {node}.", flush=True)
    place: RunPlace = {
        "store": os.path.dirname(run.job.folder),
        "is_default_store": run_options.get("store", "none") == "none",
        "store_limit": None,
        "name": run_options.get("background", run.job.name),
        "notes": run.notes,
    }
    line = " ".join(f"{name}={shlex.quote(value)}" for name, value in _options_for(run_options, node).items())
    try:
        options = _core.options_alone(line.encode())
        with _pinned_for_ray(node):
            _FetchingCell(run.job, node, notebook, options, notebook.bodies.read(_CALL.format(json.dumps(place)))).run()
    except _core.Refusal as error:
        print(f"What was saved on {node} cannot be fetched: {error}")


def _options_for(run_options: dict[str, str], node: str) -> dict[str, str]:
    options = {"nprocs": "1", "gpus": "none", "state": "off", "standby": "off", "autosave": "off"}
    options |= {name: run_options[name] for name in ("python", "allocation") if name in run_options}
    if run_options.get("hosts", "none") != "none":
        return {**options, "hosts": node}
    if run_options.get("ray", "none") != "none":
        return {**options, "ray": run_options["ray"], "nodes": "1"}
    flags = "" if run_options.get("slurm", "none") == "none" else run_options["slurm"]
    return {**options, "nodes": "1", "slurm": f"{flags} {shlex.quote(f'--nodelist={node}')}"}


@contextlib.contextmanager
def _pinned_for_ray(node: str) -> Iterator[None]:
    os.environ["XEUS_DISTRIBUTED_RAY_NODE"] = node
    try:
        yield
    finally:
        del os.environ["XEUS_DISTRIBUTED_RAY_NODE"]


class _FetchingCell(Cell):
    """A cell that runs on one node, and writes the saves that it gets from there into the run's local folder."""

    has_run_folder = False

    def __init__(self, job: _core.Job, node: str, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._job, self._node = job, node

    def _context(self) -> outgoing.Context:
        return outgoing.Context()

    def _launch(self, selection: outgoing.Selection, request: _core.Request) -> BaseException | None:
        session, view = self._notebook.session, self._view
        outcome = supervise.show(
            session,
            lambda: session.start(request, "", view.has_front_end),
            view,
            lambda ended, _: ended,
            is_users=False,
        )
        if outcome.was_interrupted:
            raise KeyboardInterrupt
        if outcome.error is not None:
            notices.say(f"what was saved on {self._node} cannot be fetched now: {outcome.error.headline}")
        elif self._keep([parcel.data for parcel in outcome.parcels]):
            self._job.add_word("fetched", self._node)
        return None

    def _keep(self, parcels: list[_core.Mapping]) -> bool:
        if not parcels:
            return True
        contents: dict[str, Any] = {}
        Parcel(parcels[0]).load(contents.__setitem__)
        if len(contents["order"]) != len(parcels) - 1:
            return False
        by_name = dict(zip(contents["order"], parcels[1:], strict=True))
        for text, blobs in contents["blobs"].items():
            with contextlib.closing(_core.SaveWriter(self._job)) as writer:
                for name in blobs:
                    # A blob that was damaged on the node gets another name here, so loading names the damage.
                    writer.put(by_name[name], lambda: None)
                writer.commit(_core.Entry.from_text(text), lambda: None)
        return True
