"""Seeded fault injection: `./run soak [--rounds N] [--seed N]`. test_faults.py runs each kind once."""

import argparse
import collections
import concurrent.futures
import contextlib
import os
import random
import signal
import sys
import time

import psutil

from .support.kernel import Kernel, is_gone, wait_until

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
# While the notebook pickles, its only processes are standby ranks, so every fault has something to hit.
PAIRS = [
    (moment, fault)
    for moment in MOMENTS
    for fault in FAULTS
    if (moment, fault) not in {("spawn", "exception"), ("standby", "exception")}
]
# On a loaded machine a fault can come too late. Such a round is played again, and fails if it never hits.
MISSED = "the fault hit nothing"
ATTEMPTS = 3

SETUP = """
    import atexit, os, resource, time
    def gate(moment):
        "Holds one process at the chosen moment until the test has done its harm."
        try:
            os.rename(f"stop-at-{moment}", "reached")
        except FileNotFoundError:
            return
        while not os.path.exists("go"):
            time.sleep(0.002)
        if os.path.exists("raise"):
            open("raised", "w").close()
            raise ValueError("injected")
    class Cargo:
        def __reduce__(self):
            gate("results" if "RANK" in os.environ else "pickling")
            return Cargo, (), {"data": bytearray(1 << 20)}
        def __setstate__(self, state):
            if "RANK" in os.environ:
                gate("transfer")
    cargo, precious, limits = Cargo(), list(range(100)), resource.getrlimit(resource.RLIMIT_NOFILE)
"""
CELL = """
%%distributed nprocs=2 gather=answer {options}
import psutil, os
atexit.register(gate, "teardown")
gate("run")
print("line")
answer = sum(precious) + rank, cargo
"""


class Round:
    def __init__(self, kernel, moment, fault, seed):
        self.kernel, self.moment, self.fault, self.random = kernel, moment, fault, random.Random(seed)
        self.has_struck = True

    def play(self):
        """Returns how the cell ended, or MISSED if the fault hit nothing."""
        kernel, moment, fault = self.kernel, self.moment, self.fault
        for name in ("go", "raise", "raised", "reached", *(f"stop-at-{one}" for one in MOMENTS), "logs/rank-0.stdout"):
            (kernel.folder / name).unlink(missing_ok=True)
        if moment in ("pickling", "standby"):
            kernel.ok(CELL.format(options=""))
            wait_until(lambda: len(self.find("boot.py")) == 2)
        kernel.ok("answer = None")
        options = {"stop rank": "timeout=2", "full disk": "logs=logs"}.get(fault, "")
        if fault == "full disk":
            (kernel.folder / "logs").mkdir(exist_ok=True)
            (kernel.folder / "logs" / "rank-0.stdout").symlink_to("/dev/full")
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
            return self.find("boot.py" if self.fault in SIGNALS else "agent local")
        return (self.kernel.folder / "reached").exists()

    def find(self, words):
        found = []
        for process in self.kernel.processes():
            try:
                if words in " ".join(process.cmdline()):
                    found.append(process)
            except psutil.Error:
                continue
        return found

    def strike(self):
        kernel, fault = self.kernel, self.fault
        time.sleep(self.random.choice([0, 0.001, 0.02]))
        self.started = [process.pid for process in kernel.processes()]
        if fault == "exception":
            (kernel.folder / "raise").touch()
        elif fault in SIGNALS or fault == "kill agent":
            victims = self.find("boot.py" if fault in SIGNALS else "agent local")
            self.has_struck = False
            with contextlib.suppress(psutil.Error, IndexError):
                self.random.choice(victims).send_signal(SIGNALS.get(fault, signal.SIGKILL))
                self.has_struck = True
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

    def check(self, cell):
        kernel, fault = self.kernel, self.fault
        if fault == "no descriptors":
            psutil.Process(kernel.pid).rlimit(psutil.RLIMIT_NOFILE, self.limits)
        true_words = {
            "exception": ["injected"],
            "segfault": ["SIGSEGV"],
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
            assert fault != "full disk" or "No space left" in cell.err
        else:
            assert any(words in cell.text + cell.ename for words in true_words), cell.text
            # An interrupt or a timeout can also land just after the ranks have handed over their results.
            may_be_bound = "interrupt" in fault or "results are bound" in cell.text
            assert answer is None or (may_be_bound and answer == [4950, 4951]), cell.text
        assert kernel.value("precious == list(range(100))"), "the notebook's variable has changed"
        for name in ("raise", "stop-at-run", f"stop-at-{self.moment}"):
            (kernel.folder / name).unlink(missing_ok=True)
        kernel.ok(CELL.format(options="standby=off"))
        assert (left := kernel.leftovers()) == [], left
        sockets = [one for one in psutil.Process(kernel.pid).net_connections("unix") if "xdist-" in one.laddr]
        assert sockets == [], sockets
        kernel.cells.clear()
        return cell.ename or "ok"


def play_all(rounds):
    """Yields each round's fault and ending, and replaces the kernel when a round has killed it."""
    kernel = None
    try:
        for moment, fault, seed in rounds:
            if kernel is None:
                kernel = Kernel()
                kernel.ok(SETUP)
            try:
                attempts = (Round(kernel, moment, fault, seed).play() for _ in range(ATTEMPTS))
                ending = next((one for one in attempts if one != MISSED), f"BROKEN at {moment}, seed {seed}: {MISSED}")
            except Exception as error:
                ending = f"BROKEN at {moment}, seed {seed}: {type(error).__name__}: {error}"
            if ending == "kernel killed" or ending.startswith("BROKEN"):
                kernel.close()
                kernel = None
            yield fault, ending
    finally:
        if kernel is not None:
            kernel.close()


def _play_seeds(seeds):
    endings = []
    for fault, ending in play_all((*random.Random(seed).choice(PAIRS), seed) for seed in seeds):
        endings.append((fault, ending.partition(" at ")[0]))
        if ending.startswith("BROKEN"):
            print(fault, ending, flush=True)
    return endings


def main():
    parser = argparse.ArgumentParser(prog="./run soak")
    parser.add_argument("--rounds", type=int, default=2000)
    parser.add_argument("--seed", type=int, default=0, help="the first round's; each later one has the next")
    parser.add_argument("--kernels", type=int, default=4, help="how many to play on at once")
    arguments = parser.parse_args()
    seeds = range(arguments.seed, arguments.seed + arguments.rounds)
    with concurrent.futures.ProcessPoolExecutor(arguments.kernels) as pool:
        shares = pool.map(_play_seeds, [seeds[lane :: arguments.kernels] for lane in range(arguments.kernels)])
        counts = collections.Counter(ending for share in shares for ending in share)
    for (fault, ending), count in sorted(counts.items()):
        print(f"{fault:16} {ending:18} {count}")
    broken = sum(count for (_, ending), count in counts.items() if ending == "BROKEN")
    print(f"{arguments.rounds - broken} passed, {broken} failed")
    return int(broken > 0)


if __name__ == "__main__":
    sys.exit(main())
