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
            r"test_clusters.*(\[Ray|ray_gives_the_gpus)|(two_nodes_of_two|groups_failures_and|a_call_maps).*\[Slurm",
            r"when_the_kernel_is_killed\[Ssh",
            r"recovered_exactly\[(ddp-(error|kill (kernel|all)|term)|fsdp-(?!kill rank)|fsdp1-error)",
            r"lora_in_bf16_comes_back_trained\[cpu|test_case\[.*standby=off|test_case\[(python|numpy).*group=none",
            r"tests/(results|sending|magics|mapping|groups|background)/.*\[.*ipykernel|the_debugger_stops.*ipykernel",
            r"every_moment_and_every_fault\[2|a_distributed_checkpoint\[20|attaches_after_run_all|own_gpu\[4",
            r"side_effects.py::test_(lightning|accelerates)|the_panel_of_64_ranks|trainer_lightning_and_keras_report",
            # CI has these in its run on the oldest torch, or in an example.
            r"test_frameworks.py::(?!test_jax)|test_torch.py::(?!test_two_rank_ddp)|test_models.py|test_4_bit_weights_keep",
            # These mostly wait, or take 10 s and more for one rare case.
            r"goes_on_after_its_link_was_down|the_time_limit_is_named|a_cut_link_is_named|when_a_link_between_nodes",
            r"data_past_four_gibibytes|a_model_with_its_own_code|the_exported_quickstart|the_notebooks_mlflow_run",
            r"a_long_wait_in_a_collective|survives_a_restart_and_a_reload|a_slow_rank_is_named|only_in_their_scales",
            r"built_for_one_process|a_store_without_room|test_caches_hit|test_case\[others|a_node_has_no_room_for",
            r"a_job_that_the_user_named|nodes_pass_data_on|an_abort_that_fails|a_groups_earlier_model|a_million_points",
        ]
    )
)
# CI runs these in a step of their own, since each starts kernels and imports frameworks.
RECOVERY = re.compile(r"tests/results/test_(cut_short|generated_setups|competing_saves|sharded)\.py|tests/resuming/")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """The longest files go first, so that the workers finish together."""
    for item in items:
        if SLOW.search(item.nodeid):
            item.add_marker("slow")
        elif RECOVERY.search(item.nodeid):
            item.add_marker("recovery")
        elif item.path.parent.name == "splitting" and not item.get_closest_marker("slow"):
            item.add_marker("splitting")
    longest = ("clusters", "notebooks", "torch", "templates", "trained", "faults", "module_state", "cases")
    longest += ("queued_work", "map", "diagnosis", "looks", "lab", "cut_short", "nothing_lost", "ssh", "slurm")
    items.sort(key=lambda item: item.path.stem.removeprefix("test_") not in longest)


def pytest_terminal_summary(terminalreporter):
    # A run of chosen files has left nothing out.
    for file in collect_ignore if terminalreporter.config.args == ["tests"] else ():
        terminalreporter.write_line(f"Left out tests/{file}: it needs {', '.join(_lacks(file))}.", yellow=True)
