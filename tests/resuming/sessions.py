"""A folder whose notebook is run in one kernel after another."""

import contextlib
import json
import os
import shutil
import signal
import textwrap
import time

import psutil

from ..support.kernel import Kernel, is_gone, wait_until
from .notebooks import PROBE, TRAINING_MODULE

# A point is due every 0.12 s, which is about ten steps.
RESUME = "resume=on autosave=0.002"
# This stops at the first turn that it can, and so needs no timing.
AT_ONCE = f"{RESUME} stop_after=1e-9"


class Sessions:
    def __init__(self, name="xdistributed", **options):
        self.kernel = Kernel(name, {"OMP_NUM_THREADS": "1"}, **options)
        self.folder = self.kernel.folder
        self.store = self.kernel.state / "xeus-distributed"
        self.clear()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kernel.close()

    def clear(self):
        """Leaves no file and no run."""
        for path in [*self.folder.iterdir(), self.store]:
            shutil.rmtree(path, ignore_errors=True) if path.is_dir() else path.unlink(missing_ok=True)
        (self.folder / ".probe").mkdir()
        (self.folder / ".probe" / "steps").touch()
        (self.folder / "probe.py").write_text(PROBE)
        (self.folder / "fitting.py").write_text(TRAINING_MODULE)

    def forget(self):
        """Is far quicker than a new kernel, and leaves as little of the earlier cells."""
        self.kernel.reset()
        self.kernel.ok("vars(get_ipython()._xeus_distributed.state.notebook).pop('works', None);")

    @property
    def steps(self):
        """All that have been made in the folder."""
        return (self.folder / ".probe" / "steps").stat().st_size

    def start(self, notebook, options="", runs_above=True):
        if runs_above:
            self.kernel.ok("import sys; sys.modules.pop('fitting', None);\n" + textwrap.dedent(notebook.above))
        return self.kernel.start(f"%%distributed {notebook.options} {options}\n{textwrap.dedent(notebook.cell)}")

    def run(self, notebook, options="", runs_above=True):
        """Returns the cell, which has the `outcome` and the number of `steps` that it made."""
        before = self.steps
        cell = self.start(notebook, options, runs_above).finish(240)
        cell.steps = self.steps - before
        cell.outcome = self.kernel.value("outcome") if cell.status == "ok" else None
        return cell

    def wait_for_steps(self, cell, count):
        """Returns False if the cell has ended before."""
        wanted = self.steps + count
        deadline = time.monotonic() + 180
        while self.steps < wanted and not cell.idle:
            assert time.monotonic() < deadline, cell.text
            self.kernel.pump()
        return not cell.idle

    def has_point(self):
        return bool(self.points())

    def points(self):
        """Each as its entry with its file, the latest last."""
        found = []
        for path in self.store.glob("*/saves/save.*"):
            with contextlib.suppress(FileNotFoundError):
                entry = json.loads(path.read_text().splitlines()[1])
                found += [{**entry, "file": path}] * (entry["what"] == "resume_point")
        return sorted(found, key=lambda entry: (entry["step"], entry["at"]))

    def lose(self, everything=True):
        """Kills the kernel, and starts another."""
        os.kill(self.kernel.pid, signal.SIGKILL)

        def have_all_gone():
            for process in (others := self.kernel.processes()) if everything else ():
                with contextlib.suppress(psutil.Error):
                    process.kill()
            return is_gone(self.kernel.pid) and not (others if everything else self.kernel.processes())

        wait_until(have_all_gone)
        # A dying loader worker has left the list of processes a moment before it closes the kernel's sockets.
        wait_until(lambda: not self.kernel.is_listening())
        self.kernel.restart()

    def lose_after(self, notebook, steps, options=RESUME):
        cell = self.start(notebook, options)
        assert self.wait_for_steps(cell, steps), cell.text
        self.lose()
        return cell


def assert_goes_on(sessions, notebook, stops=3):
    unbroken = sessions.run(notebook)
    assert unbroken.status == "ok", unbroken.text
    sessions.clear()
    for _ in range(stops):
        sessions.forget()
        stopped = sessions.run(notebook, AT_ONCE)
        assert "results are partial" in stopped.text and "cannot be resumed" not in stopped.text, stopped.text
    sessions.forget()
    last = sessions.run(notebook, RESUME)
    assert last.outcome == unbroken.outcome and 0 < last.steps <= unbroken.steps - stops, last.text
    assert "cannot be resumed" not in last.text and "could not be written" not in last.text, last.text
    sessions.forget()
    again = sessions.run(notebook, RESUME)
    assert (again.outcome, again.steps) == (unbroken.outcome, 0) and "taken over" in again.text, last.text + again.text
