"""Faults in a background job."""

import contextlib
import os
import random
import signal
import time

from ..support import jobs
from ..support.kernel import Kernel, is_rank, wait_until
from ..support.small_disk import SmallDisk
from .rounds import MISSED, SETUP, ranks_of, send_to_one

ROUNDS = 2000
MOMENTS = ("pickling", "handover", "transfer", "run", "inside", "results", "teardown", "storing", "stored", "attached")
FAULTS = ("kill kernel", "kill supervisor", "two attached", "full disk", "kill rank", "stop job")
_BEFORE_THE_JOB = {("pickling", fault) for fault in ("kill supervisor", "two attached", "kill rank", "stop job")}
_WITHOUT_RANKS = {(moment, "kill rank") for moment in ("handover", "storing", "stored")}
_AFTER_THE_JOB = {("stored", "kill supervisor"), ("stored", "stop job"), ("storing", "stop job")}
PAIRS = [
    (moment, fault)
    for moment in MOMENTS
    for fault in FAULTS
    if (moment, fault) not in _BEFORE_THE_JOB | _WITHOUT_RANKS | _AFTER_THE_JOB
]
CELL = """
%%distributed nprocs=2 background=soak gather=answer
import xeus_distributed
atexit.register(gate, "teardown")
print("line")
gate("run")
while os.path.exists("keep-stepping"):
    time.sleep(0.001)
    xeus_distributed.report()
answer = sum(precious) + rank, cargo, bytes(2 << 20)
open(f"has-answer-{rank}", "w").close()
"""
ATTACH = "answer = None\n%distributed attach soak"
RIGHT = [4950, 4951]


class Table:
    """Two kernels that share a small disk."""

    def __init__(self):
        self._parts = contextlib.ExitStack()
        self.disk = self._parts.enter_context(SmallDisk())
        self.kernel, self.other = (self._parts.enter_context(Kernel(**self.disk.for_kernel)) for _ in range(2))
        self.kernel.ok(SETUP)

    def play(self, moment, fault, seed):
        return Round(self, moment, fault, seed).play()

    def close(self):
        self._parts.close()


class Round:
    def __init__(self, table, moment, fault, seed):
        self.kernel, self.other, self.disk = table.kernel, table.other, table.disk
        self.moment, self.fault, self.random = moment, fault, random.Random(seed)
        self.job = self.disk.root / "xeus-distributed" / "soak"
        self.cells, self.attached = [], []
        # Without their supervisor no rank lives on.
        self.victims = {0, 1} if fault == "kill supervisor" else set()

    def play(self):
        kernel = self.kernel
        self.come_to_the_moment()
        time.sleep(self.random.choice([0, 0.001, 0.02]) if self.moment != "storing" else self.random.random() / 50)
        was_listed, was_stored = self.job.exists(), (self.job / "outcome").exists()
        had_output = any(b"line\n" in path.read_bytes() for path in self.job.glob("events-*"))
        has_struck = self.strike()
        (kernel.folder / "keep-stepping").unlink(missing_ok=True)
        (kernel.folder / "go").touch()
        if self.fault == "kill kernel":
            kernel.restart()
            kernel.ok(SETUP)
            self.cells, self.attached = [], []
        for cell in self.cells:
            cell.finish(60)
        # A supervisor that has its request may not have listed the job yet.
        wait_until(lambda: self.job.exists() or not jobs.supervisors(kernel))
        if self.job.exists():
            self.attached.append(self.random.choice([kernel, self.other]).start(ATTACH))
            endings = [self.check(cell.finish(60), was_stored, had_output) for cell in self.attached]
            assert len(set(endings)) == 1, endings
        else:
            assert not was_listed and self.moment in ("pickling", "handover")
            assert self.fault == "kill kernel" or self.cells[0].ename == "UsageError", self.cells[0].text
            endings = ["not started"]
        self.clean_up(endings[0])
        return endings[0] if has_struck else MISSED

    def come_to_the_moment(self):
        kernel, moment, folder = self.kernel, self.moment, self.kernel.folder
        for path in [folder / "go", folder / "reached", *folder.glob("stop-at-*"), *folder.glob("has-answer-*")]:
            path.unlink(missing_ok=True)
        gate = {"handover": "run", "attached": "run", "storing": "teardown"}.get(moment, moment)
        (folder / f"stop-at-{gate}").touch()
        if moment == "inside":
            (folder / "keep-stepping").touch()
        self.cells.append(kernel.start(CELL))
        if moment == "inside":
            self.cells.append(kernel.start("%%distributed into=soak\ngate('inside')"))
        if moment == "handover":
            wait_until(lambda: jobs.supervisors(kernel), 30, moment)
        else:
            wait_until((self.job / "outcome" if moment == "stored" else folder / "reached").exists, 30, moment)
        if moment == "attached":
            self.attached.append(kernel.start(ATTACH).until_shown("line"))
        if moment == "storing":
            self.supervisors = jobs.supervisors(kernel)
            (folder / "go").touch()
            while not (self.job / "saves").exists() and self.supervisors[0].is_running():
                time.sleep(0.0005)

    def strike(self):
        kernel = self.kernel
        if self.fault in ("two attached", "stop job"):
            wait_until(self.job.exists)
        if self.fault == "kill supervisor":
            victims = self.supervisors if self.moment == "storing" else jobs.supervisors(kernel)
            return send_to_one(victims, signal.SIGKILL, self.random)
        if self.fault == "kill rank":
            ranks = list(filter(is_rank, kernel.processes()))
            self.victims |= ranks_of(ranks := self.random.sample(ranks, min(len(ranks), 1)))
            return send_to_one(ranks, signal.SIGKILL, self.random)
        if self.fault == "kill kernel":
            os.kill(kernel.pid, signal.SIGKILL)
        elif self.fault == "two attached":
            self.attached += [one.start(ATTACH) for one in (kernel, self.other)]
        elif self.fault == "full disk":
            self.disk.fill()
        else:
            return "has stopped" in self.other.ok("%distributed stop soak").out
        return True

    def check(self, cell, was_stored, had_output):
        if cell.status == "ok":
            assert cell.lines == ["[rank 0] line", "[rank 1] line"], cell.text
        else:
            true_words = {"kill supervisor": "is lost", "kill rank": "SIGKILL", "stop job": "was stopped"}
            assert not was_stored and true_words.get(self.fault, "no error at all") in cell.text, cell.text
            assert "line" in cell.out or not had_output, cell.text
        answer = cell.kernel.value("answer and [one[0] for one in answer]")
        assert answer == (RIGHT if cell.status == "ok" or "results are bound" in cell.text else None), cell.text
        if answer is None:
            said = cell.kernel.run("%distributed recover").text
            answer = cell.kernel.value("[one and one[0] for one in answer or [None, None]]")
            had = {rank for rank in (0, 1) if (self.kernel.folder / f"has-answer-{rank}").exists()} - self.victims
            assert all(answer[rank] == RIGHT[rank] for rank in had), (had, answer, cell.text, said)
            # This kernel may have attached twice, and its other cell is checked next.
            cell.kernel.ok("answer = None")
        return cell.ename or "ok"

    def clean_up(self, ending):
        kernel = self.kernel
        self.disk.make_room()
        if self.fault == "full disk" and ending == "ok":
            wait_until((self.job / "outcome").exists, 60, "the results to be written once there is room")
            self.check(self.other.run(ATTACH), True, True)
        jobs.wait_until_nothing_is_left(kernel)
        if ending != "not started":
            # A dying process leaves the list of processes a moment before its locks go.
            wait_until(lambda: kernel.run("%distributed forget soak").status == "ok", 10, "the run to be forgotten")
        assert kernel.value("precious == list(range(100))"), "the notebook's variable has changed"
        wait_until(lambda: all(path.name.startswith(("logs", "template")) for path in kernel.temp.glob("xdist-*/*")))
        for one in (kernel, self.other):
            one.cells.clear()
            one.updates.clear()
