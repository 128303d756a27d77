"""Faults in training. What another kernel recovers must be an untouched run's state at the step that it names."""

import contextlib
import os
import random
import shutil
import time

import psutil

from ..support import training
from ..support.kernel import Kernel, wait_until

# At "save", a first fault has set the ranks saving, and the round's fault is the second.
MOMENTS = ("step", "autosave", "save")
FAULTS = training.FAULTS
PAIRS = [(moment, fault) for moment in MOMENTS for fault in FAULTS if (moment, fault) != ("save", "error")]


class Table:
    """One kernel trains and is harmed. The other shares its store, and only recovers."""

    def __init__(self, frameworks):
        self._frameworks = frameworks
        self._parts = contextlib.ExitStack()
        self.kernel = self._parts.enter_context(Kernel())
        self.other = self._parts.enter_context(Kernel(environment={"XDG_STATE_HOME": str(self.kernel.state)}))
        self.other.ok(f"import os\nos.chdir({str(self.kernel.folder)!r})")
        self.store = self.kernel.state / "xeus-distributed"

    def play(self, moment, fault, seed):
        chance, kernel = random.Random(f"round {seed}"), self.kernel
        framework = chance.choice(self._frameworks)
        digests = training.digests_of(framework)
        needs_autosave = moment != "step" or fault == "kill all" or (framework, fault) == ("fsdp", "kill rank")
        cell = training.start(kernel, framework, "standby=off autosave=0.002" if needs_autosave else "standby=off")
        if needs_autosave:
            training.wait_for_an_autosave(kernel)
        time.sleep(chance.uniform(0, 0.1))
        if moment == "save":
            training.strike(kernel, chance.choice(("error", "stop")))
        if moment != "step":
            self._wait_for_a_new_blob()
            time.sleep(chance.uniform(0, 0.003))
        # The ranks may end with their first fault's save before the second fault comes.
        with contextlib.suppress(*((KeyError, psutil.NoSuchProcess) if moment == "save" else ())):
            training.strike(kernel, fault, chance.randrange(2))
        if fault in ("error", "stop", "kill rank"):
            cell.finish(90)
        else:
            kernel.restart()
        wait_until(lambda: not training.processes_left(kernel), 60, f"{framework}'s ranks to end")
        said = training.recover_and_check(self.other, digests)
        assert needs_autosave or "autosaved" not in said, said
        shutil.rmtree(self.store)
        return "from an autosave" if "autosaved" in said else "recovered"

    def _wait_for_a_new_blob(self):
        (blobs,) = self.store.glob("*/saves/blobs")
        before, deadline = set(os.listdir(blobs)), time.monotonic() + 10
        # A save takes a few milliseconds, and `wait_until` would sleep through it.
        while set(os.listdir(blobs)) <= before and time.monotonic() < deadline:
            time.sleep(0.0002)

    def close(self):
        self._parts.close()


class Kind:
    """Rounds without torch are ten times quicker, so they are a kind of their own."""

    MOMENTS, FAULTS, PAIRS = MOMENTS, FAULTS, PAIRS

    def __init__(self, rounds, *frameworks):
        self.ROUNDS = rounds
        self.Table = lambda: Table(frameworks)
