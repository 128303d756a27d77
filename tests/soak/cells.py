"""Faults in an ordinary cell."""

import os
import random
import signal
import time

import psutil

from ..support.kernel import Kernel, is_gone, is_rank, wait_until
from .rounds import MISSED, SETUP, find, ranks_of, send_to_one

ROUNDS = 2000
MOMENTS = ("pickling", "spawn", "transfer", "run", "results", "teardown", "standby")
SIGNALS = {"segfault": signal.SIGSEGV, "kill rank": signal.SIGKILL, "stop rank": signal.SIGSTOP}
FAULTS = (
    "exception",
    *SIGNALS,
    "kill agent",
    "kill kernel",
    "interrupt",
    "many interrupts",
    "full disk",
    "no descriptors",
)
# While the notebook pickles, its only processes are templates, and there is no agent to kill.
PAIRS = [
    (moment, fault)
    for moment in MOMENTS
    for fault in FAULTS
    if (moment, fault)
    not in {("spawn", "exception"), ("standby", "exception"), ("standby", "kill agent"), ("pickling", "kill agent")}
]
CELL = """
%%distributed nprocs=2 gather=answer {options}
import psutil, os
atexit.register(gate, "teardown")
gate("run")
print("line")
answer = sum(precious) + rank, cargo
open(f"has-answer-{{rank}}", "w").close()
"""


class Round:
    def __init__(self, kernel, moment, fault, seed):
        self.kernel, self.moment, self.fault, self.random = kernel, moment, fault, random.Random(seed)
        self.has_struck = True
        self.hit_a_keeper = False
        # Without their agent, or after a second Stop, no rank lives on.
        self.victims = {0, 1} if fault in ("kill agent", "many interrupts") else set()

    def play(self):
        """Returns how the cell ended, or MISSED if the fault hit nothing."""
        kernel, moment, fault = self.kernel, self.moment, self.fault
        for name in ("go", "raise", "raised", "reached", *(f"stop-at-{one}" for one in MOMENTS), "logs/rank-1.stdout"):
            (kernel.folder / name).unlink(missing_ok=True)
        if moment in ("pickling", "standby"):
            kernel.ok(CELL.format(options=""))
            wait_until(lambda: len(find(self.kernel, "boot.py")) >= 2)
        kernel.ok("answer = None")
        kernel.run("%distributed recover --discard")
        for path in kernel.folder.glob("has-answer-*"):
            path.unlink()
        options = {"stop rank": "timeout=2", "full disk": "logs=logs"}.get(fault, "")
        if fault == "full disk":
            (kernel.folder / "logs").mkdir(exist_ok=True)
            # Rank 0's log carries the folder's lock, which on /dev/full all the kernels would share.
            (kernel.folder / "logs" / "rank-1.stdout").symlink_to("/dev/full")
        if moment == "standby":
            self.strike()
            if fault == "kill kernel":
                return self.check_after_death()
        else:
            # A launch cannot be held. Holding the cell's body keeps the processes there to be hit.
            (kernel.folder / f"stop-at-{'run' if moment == 'spawn' else moment}").touch()
        cell = kernel.start(CELL.format(options=options))
        if moment != "standby":
            # On a loaded machine a round's timeout can end the cell before its moment comes.
            wait_until(
                lambda: self.has_reached_moment() or (fault == "stop rank" and (kernel.pump() or cell.idle)), 30, moment
            )
            self.strike()
        (kernel.folder / "go").touch()
        if fault == "kill kernel":
            return self.check_after_death()
        ending = self.check(cell.finish(30))
        has_struck = (kernel.folder / "raised").exists() if fault == "exception" else self.has_struck
        return ending if has_struck else MISSED

    def has_reached_moment(self):
        if self.moment == "spawn":
            return find(self.kernel, "boot.py" if self.fault in SIGNALS else "agent local")
        return (self.kernel.folder / "reached").exists()

    def strike(self):
        kernel, fault = self.kernel, self.fault
        time.sleep(self.random.choice([0, 0.001, 0.02]))
        self.started = [process.pid for process in kernel.processes()]
        if fault == "exception":
            (kernel.folder / "raise").touch()
        elif fault in SIGNALS or fault == "kill agent":
            victims = find(self.kernel, "boot.py" if fault in SIGNALS else "agent local")
            # Half of the signals go to a rank, and the rest to a rank, a template or a keeper.
            if fault in SIGNALS and (ranks := list(filter(is_rank, victims))):
                victims = ranks if self.random.random() < 0.5 else victims + find(self.kernel, "agent keeper")
            victims = self.random.sample(victims, min(len(victims), 1))
            self.victims |= ranks_of(victims)
            self.hit_a_keeper = not set(victims).isdisjoint(find(self.kernel, "agent keeper"))
            self.has_struck = send_to_one(victims, SIGNALS.get(fault, signal.SIGKILL), self.random)
        elif fault == "kill kernel":
            os.kill(kernel.pid, signal.SIGKILL)
        elif fault == "no descriptors":
            process = psutil.Process(kernel.pid)
            self.limits = process.rlimit(psutil.RLIMIT_NOFILE)
            used = {int(name) for name in os.listdir(f"/proc/{kernel.pid}/fd")}
            free = sorted(set(range(max(used) + 50)) - used)
            process.rlimit(psutil.RLIMIT_NOFILE, (free[self.random.choice([0, 0, 1, 3, 10, 30])], self.limits[1]))
        elif "interrupt" in fault:
            for _ in range(1 if fault == "interrupt" else self.random.randint(2, 30)):
                os.kill(kernel.pid, signal.SIGINT)
                time.sleep(self.random.choice([0, 0.002]))

    def check_after_death(self):
        wait_until(
            lambda: (
                all(map(is_gone, self.started))
                and not self.kernel.processes()
                and not list(self.kernel.temp.glob("xdist-*"))
            ),
            10,
            "the clean-up",
        )
        return "kernel killed"

    def check_recovery(self, cell, answer):
        """Each rank that had its answer, and that no signal hit, has to give it up."""
        kernel = self.kernel
        had = {rank for rank in (0, 1) if (kernel.folder / f"has-answer-{rank}").exists()} - self.victims
        if answer is None:
            kernel.run("%distributed recover")
            answer = kernel.value("[one and one[0] for one in answer or [None, None]]")
        assert all(one in (None, 4950 + rank) for rank, one in enumerate(answer)), answer
        assert all(answer[rank] is not None for rank in had), (had, answer, cell.text)

    def check(self, cell):
        kernel, fault = self.kernel, self.fault
        if fault == "no descriptors":
            psutil.Process(kernel.pid).rlimit(psutil.RLIMIT_NOFILE, self.limits)
        true_words = {
            "exception": ["injected"],
            # A rank is killed when its keeper dies.
            "segfault": ["SIGSEGV", "SIGKILL"] if self.hit_a_keeper else ["SIGSEGV"],
            "kill rank": ["SIGKILL"],
            "stop rank": ["timed out"],
            "kill agent": ["agent"],
            "interrupt": ["KeyboardInterrupt"],
            "many interrupts": ["KeyboardInterrupt"],
            "no descriptors": ["Too many open files"],
        }.get(fault, [])
        answer = kernel.value("answer and [one[0] for one in answer]")
        if cell.status == "ok":
            assert answer == [4950, 4951] and cell.lines == ["[rank 0] line", "[rank 1] line"], cell.text
            assert fault != "full disk" or "No space left" in cell.err, cell.text
        else:
            assert any(words in cell.text + cell.ename for words in true_words), cell.text
            # An interrupt or a timeout can also land just after the ranks have handed over their results.
            may_be_bound = "interrupt" in fault or "results are bound" in cell.text
            assert answer is None or (may_be_bound and answer == [4950, 4951]), cell.text
            self.check_recovery(cell, answer)
        assert kernel.value("precious == list(range(100))"), "the notebook's variable has changed"
        for name in ("raise", "stop-at-run", f"stop-at-{self.moment}"):
            (kernel.folder / name).unlink(missing_ok=True)
        kernel.ok(CELL.format(options=""))
        kernel.ok("%distributed stop")
        assert (left := kernel.leftovers()) == [], left
        wait_until(lambda: not find(kernel, "boot.py"), what="the templates to end")
        sockets = [one for one in psutil.Process(kernel.pid).net_connections("unix") if "xdist-" in one.laddr]
        assert sockets == [], sockets
        kernel.cells.clear()
        return cell.ename or "ok"


class Table:
    """The kernel that rounds are played on."""

    def __init__(self):
        self._kernel = Kernel()
        self._kernel.ok(SETUP)

    def play(self, moment, fault, seed):
        ending = Round(self._kernel, moment, fault, seed).play()
        if ending == "kernel killed":
            self._kernel.restart()
            self._kernel.ok(SETUP)
        return ending

    def close(self):
        self._kernel.close()
