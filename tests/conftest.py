import os
import shutil

import pytest

from .support.jobs import end_all_jobs
from .support.kernel import KERNELS, Kernel


@pytest.fixture(scope="module", params=KERNELS)
def shared_kernel(request):
    with Kernel(request.param) as kernel:
        yield kernel


@pytest.fixture(scope="module")
def shared_xdistributed():
    with Kernel() as kernel:
        yield kernel


def _lend(kernel):
    yield kernel
    try:
        end_all_jobs(kernel)
        kernel.reset()
    except AssertionError:
        # Or every later test of the file would wait for this kernel too.
        kernel.restart()
        raise
    assert kernel.leftovers() == []


@pytest.fixture
def kernel(shared_kernel):
    """Each kernel in turn, with no variables. Afterwards nothing may be left running."""
    yield from _lend(shared_kernel)


@pytest.fixture
def xkernel(shared_xdistributed):
    """Only xdistributed, for what is slow and does not depend on the kernel."""
    yield from _lend(shared_xdistributed)


@pytest.fixture(params=KERNELS)
def own_kernel(request):
    """For tests that change a kernel for good, or end it."""
    with Kernel(request.param) as kernel:
        yield kernel


# These need programs that conda does not provide. CI installs them, and there they must run.
NEEDS = {
    "nodes/test_clusters.py": ("slurmd", "slurmctld", "munged", "sshd", "nft", "ip"),
    "nodes/test_slurm.py": ("slurmd", "slurmctld", "munged", "nft", "ip"),
    "nodes/test_ssh.py": ("sshd", "nft", "ip"),
    "front_end/test_lab.py": ("chromium",),
    "background/test_other_users.py": ("setpriv",),
}
NEEDS_ROOT = NEEDS.keys() - {"front_end/test_lab.py"}


def _lacks(file):
    missing = [program for program in NEEDS[file] if shutil.which(program) is None]
    return missing + (["root"] if file in NEEDS_ROOT and os.geteuid() != 0 else [])


collect_ignore = [] if os.environ.get("CI") else [file for file in NEEDS if _lacks(file)]


def pytest_addoption(parser):
    parser.addoption("--third", type=int, choices=range(3), help="run every third test, from this one on")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """The longest files go first, so that the workers finish together."""
    if (first := config.getoption("third")) is not None:
        config.hook.pytest_deselected(items=[item for place, item in enumerate(items) if place % 3 != first])
        items[:] = items[first::3]
    longest = ("clusters", "notebooks", "torch", "templates", "trained", "faults", "module_state", "cases")
    longest += ("queued_work", "map", "diagnosis", "looks", "lab", "cut_short", "nothing_lost", "ssh", "slurm")
    items.sort(key=lambda item: item.path.stem.removeprefix("test_") not in longest)


def pytest_terminal_summary(terminalreporter):
    # A run of chosen files has left nothing out.
    for file in collect_ignore if terminalreporter.config.args == ["tests"] else ():
        terminalreporter.write_line(f"Left out tests/{file}: it needs {', '.join(_lacks(file))}.", yellow=True)
