"""Background jobs, as a test sees them from outside the kernel."""

import contextlib
import os
import subprocess
import sys

import psutil

from .kernel import wait_until

# Cells wait for a file, so that a test decides when they go on.
WAIT_FOR = """
import os, time
def wait_for(name):
    while not os.path.exists(name):
        time.sleep(0.01)
"""
# No rank of the run passes this line before all have come to it.
MEET = f"""{WAIT_FOR}
met = f"met-{{os.environ['TORCHELASTIC_RUN_ID']}}-{{os.environ['TORCHELASTIC_RESTART_COUNT']}}-"
open(met + str(rank), "w").close()
for other in range(world_size):
    wait_for(met + str(other))
"""
# The other ranks pass this line only once rank 0 has handed over its results, which comes before its exit handlers.
AFTER_RANK_0 = f"""{WAIT_FOR}
ended = f"ended-{{os.environ['TORCHELASTIC_RUN_ID']}}"
wait_for(ended) if rank else __import__("atexit").register(open, ended, "w")
"""


def terminal(state, *arguments):
    command = [sys.executable, "-m", "xeus_distributed", *arguments]
    variables = {**os.environ, "XDG_STATE_HOME": str(state)}
    return subprocess.run(command, env=variables, capture_output=True, text=True, timeout=120)


def rows_in(table):
    return {line.split()[0]: line for line in table.splitlines()[1:]}


def rows(kernel):
    return rows_in(kernel.ok("%distributed jobs").out)


def wait_for_state(kernel, name, state, seconds=60):
    wait_until(lambda: rows(kernel)[name].split()[1] == state, seconds, f"the job {name} to be {state}")
    return rows(kernel)[name]


def folder_of(kernel, name):
    return kernel.state / "xeus-distributed" / name


def supervisors(kernel):
    found = []
    for process in kernel.processes():
        with contextlib.suppress(psutil.Error):
            found += [process] if "xdistributed-background" in "".join(process.cmdline()[:1]) else []
    return found


def wait_until_nothing_is_left(kernel):
    try:
        wait_until(lambda: not kernel.leftovers(), 30, "the jobs' processes to end")
    except AssertionError as error:
        raise AssertionError(f"{error}: {kernel.leftovers()}") from None


def end_all_jobs(kernel):
    if not (kernel.state / "xeus-distributed").exists():
        return
    names = rows(kernel)
    for name in names:
        kernel.ok(f"%distributed stop background={name}")
    kernel.stop_groups()
    wait_until_nothing_is_left(kernel)
    for name in names:
        kernel.ok(f"%distributed forget {name}")
