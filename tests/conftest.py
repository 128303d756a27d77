import os
import re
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


# `./run release` runs these, and `./run test` does not.
SLOW = re.compile(
    "|".join(
        [
            # A quicker test does the same with another launcher, framework, fault, kernel or way of starting.
            r"(two_nodes_of_two_ranks|groups_failures_and_stacks|a_call_maps_over).*\[(Slurm|Ray)",
            r"(a_lost_node_is_named|a_background_job_outlives_the_kernel|an_interrupt_and_a_killed_kernel).*\[Ray",
            r"when_the_kernel_is_killed\[(Ssh|Ray)|ray_gives_the_gpus",
            r"recovered_exactly\[(ddp-(error|kill|terminate)|fsdp|trainer|lightning)",
            r"lora_in_bf16_comes_back_trained\[cpu|test_case\[.*standby=off",
            r"tests/(results|sending|magics|mapping)/.*\[.*ipykernel|test_plain_cells.*the_debugger_stops.*ipykernel",
            # CI's run on the oldest torch has these.
            r"lightning_is_one_job_twice|launchers_for_notebooks_run",
            # These mostly wait, or take 20 s for one rare case.
            r"goes_on_after_its_link_was_down|a_long_wait_in_a_collective|the_time_limit_is_named",
            r"data_past_four_gibibytes|a_model_with_its_own_code|the_exported_quickstart|the_notebooks_mlflow_run",
            r"a_cut_link_is_named|when_a_link_between_nodes_breaks|survives_a_restart_and_a_reload|a_slow_rank_is_named",
        ]
    )
)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """The longest files go first, so that the workers finish together."""
    for item in items:
        if SLOW.search(item.nodeid):
            item.add_marker("slow")
    items.sort(key=lambda item: item.path.name not in ("test_clusters.py", "test_notebooks.py", "test_torch.py"))


def pytest_terminal_summary(terminalreporter):
    # A run of chosen files has left nothing out.
    for file in collect_ignore if terminalreporter.config.args == ["tests"] else ():
        terminalreporter.write_line(f"Left out tests/{file}: it needs {', '.join(_lacks(file))}.", yellow=True)
