"""What the rounds on ordinary cells and on background jobs share."""

import contextlib

import psutil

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


def find(kernel, words):
    found = []
    for process in kernel.processes():
        with contextlib.suppress(psutil.Error):
            found += [process] if words in " ".join(process.cmdline()) else []
    return found


def send_to_one(victims, number, chance):
    """Returns whether it hit."""
    with contextlib.suppress(psutil.Error, IndexError):
        chance.choice(victims).send_signal(number)
        return True
    return False


def ranks_of(processes):
    ranks = set()
    for process in processes:
        with contextlib.suppress(psutil.Error, KeyError):
            ranks.add(int(process.environ()["RANK"]))
    return ranks
