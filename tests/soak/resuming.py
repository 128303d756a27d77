"""Up to three strikes at one training. Running its cells again has to end bit for bit as an unbroken run does."""

import random
import time

from ..resuming.notebooks import NOTEBOOKS
from ..resuming.sessions import RESUME, Sessions
from .rounds import MISSED

ROUNDS = 500
FAULTS = ("kill kernel", "kill all", "Stop", "stop_after")
_SLOW_TO_START = ("trainer", "trainer on ranks", "lora", "lightning", "lightning on ranks", "ddp on three")
PAIRS = [(name, fault) for name in NOTEBOOKS for fault in FAULTS for _ in range(1 if name in _SLOW_TO_START else 3)]


class Table:
    def __init__(self):
        self.sessions = Sessions()
        self.unbroken = {}

    def close(self):
        self.sessions.kernel.close()

    def play(self, name, fault, seed):
        sessions, notebook, chance = self.sessions, NOTEBOOKS[name], random.Random(seed)
        if name not in self.unbroken:
            sessions.clear()
            self.unbroken[name] = sessions.run(notebook)
            assert self.unbroken[name].status == "ok", self.unbroken[name].text
        sessions.clear()
        unbroken, faults = self.unbroken[name], [fault, *chance.choices(FAULTS, k=chance.choice([0, 0, 1, 2]))]
        runs_above, struck = True, 0
        for number, fault in enumerate(faults, 1):
            steps = chance.randrange(1, max(2, (unbroken.steps - 2) // len(faults)))
            if not self.strike(notebook, fault, steps, chance, runs_above):
                break
            struck += 1
            # A Stop leaves the kernel, and then a user may run the cell alone, run all cells, or restart.
            way = "restart" if fault.startswith("kill") or number == len(faults) else chance.choice(["cell", "all"])
            runs_above = way != "cell"
            if way == "restart":
                sessions.lose(everything=fault != "kill kernel")
        else:
            way = "restart"
        if not struck:
            return MISSED
        if way != "restart" or struck < len(faults):
            sessions.lose()
        had_point = sessions.has_point()
        last = sessions.run(notebook, RESUME)
        assert last.outcome == unbroken.outcome, (name, faults, last.outcome, unbroken.outcome, last.text[-2000:])
        assert "cannot be resumed" not in last.text, last.text
        # A rank may have been killed before it had written the point that its peer has.
        assert last.steps < unbroken.steps or not had_point or "gather" in notebook.options, last.text
        sessions.kernel.reset()
        return "went on" if last.steps < unbroken.steps else "started again"

    def strike(self, notebook, fault, steps, chance, runs_above):
        """Returns False if the cell was quicker. A kill is left to the caller."""
        sessions = self.sessions
        if fault == "stop_after":
            cell = sessions.run(notebook, f"{RESUME} stop_after={steps * 0.015 / 3600:.9f}", runs_above)
            assert cell.status == "ok", cell.text[-2000:]
            return "partial" in cell.text
        cell = sessions.start(notebook, RESUME, runs_above)
        if not sessions.wait_for_steps(cell, steps):
            assert cell.finish().status == "ok", cell.text[-2000:]
            return False
        time.sleep(chance.random() / 50)
        if fault == "Stop":
            sessions.kernel.interrupt()
            return cell.finish().status != "ok"
        return True
