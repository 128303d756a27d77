"""Discovery, planning and the self-test, against stand-ins for NVIDIA's libraries. No real GPU is used."""

import shutil
from pathlib import Path

import pytest

from ..support.kernel import MOCKS, Kernel


@pytest.fixture(scope="module")
def mocked():
    # Preloaded, since the environment's own CUDA libraries come first in our programs' search path.
    libraries = ("libnvidia-ml.so.1", "libcudart.so.13", "libnccl.so.2")
    with Kernel(environment={"LD_PRELOAD": ":".join(str(MOCKS / name) for name in libraries)}) as kernel:
        yield kernel


def machine(kernel, gpus, **variables):
    kernel.reset()
    kernel.ok("import os\nfor name in ('CUDA_VISIBLE_DEVICES', 'CUDA_DEVICE_ORDER'):\n    os.environ.pop(name, None)")
    kernel.ok(f"os.environ.update(MOCK_GPUS={gpus!r}, **{variables!r})")
    return kernel


@pytest.mark.parametrize(
    ("gpus", "variables", "options", "masks"),
    [
        ("a", {}, "", [None]),
        ("a" * 8, {}, "", [None] * 8),
        ("axa", {}, "", [None] * 2),
        ("a" * 8, {}, "gpus=5,2", ["5,2"] * 2),
        ("a" * 8, {"CUDA_VISIBLE_DEVICES": "7,3,1"}, "", ["7,3,1"] * 3),
        ("a" * 8, {"CUDA_VISIBLE_DEVICES": "7,GPU-3,1"}, "gpus=1,2", ["GPU-3abc,1"] * 2),
        ("a" * 8, {}, "env=CUDA_VISIBLE_DEVICES=4", ["4"]),
        ("ab", {}, "gpus=1", ["1"]),
        ("aa", {}, "nprocs=2 gpus=none", [""] * 2),
        ("m", {}, "", ["MIG-00", "MIG-01"]),
        ("mm", {"CUDA_VISIBLE_DEVICES": "MIG-11"}, "", ["MIG-11"]),
    ],
)
def test_ranks_get_the_right_gpus(mocked, gpus, variables, options, masks):
    machine(mocked, gpus, **variables).ok(
        f"%%distributed {options} gather=mask\nmask = os.environ.get('CUDA_VISIBLE_DEVICES')"
    )
    assert mocked.value("mask") == masks


@pytest.mark.parametrize(
    ("gpus", "variables", "options", "fragment"),
    [
        ("", {}, "", "the NVIDIA driver lists none"),
        ("broken", {}, "", "Driver/library version mismatch"),
        ("x", {}, "", "Insufficient Permissions"),
        ("aa", {"CUDA_VISIBLE_DEVICES": ""}, "", "CUDA_VISIBLE_DEVICES is ''"),
        ("aa", {}, "gpus=2", "0 to 1"),
        ("aa", {}, "nprocs=2 gpus=1", "more than the 1 GPU in gpus="),
        ("aa", {}, "nprocs=3 init=nccl", "NCCL needs one for each rank"),
        ("", {}, "nprocs=1 init=nccl", "needs a GPU"),
    ],
)
def test_what_the_gpus_cannot_give_is_refused(mocked, gpus, variables, options, fragment):
    machine(mocked, gpus, **variables).fails(f"%%distributed {options}\npass", "UsageError", fragment)


def test_sharing_a_gpu_and_one_that_the_notebook_holds_get_a_notice(mocked):
    assert "share them" in machine(mocked, "a").ok("%%distributed nprocs=2\npass").err
    assert (
        "notebook itself holds 8.0 GiB of the 16.0 GiB on GPU 1" in machine(mocked, "ah").ok("%%distributed\npass").err
    )
    assert mocked.ok("%%distributed gpus=0\npass").err == ""


def test_each_trial_sees_only_a_gpu_that_is_free(mocked):
    machine(mocked, "aaaa").ok("items = range(6)")
    mocked.ok("""
        %%distributed gpus=3,1 each=items as=item gather=mask
        import fcntl, time
        mask = os.environ["CUDA_VISIBLE_DEVICES"]
        fcntl.flock(held := open(f"gpu{mask}", "w"), fcntl.LOCK_EX | fcntl.LOCK_NB)
        time.sleep(0.1 * item)
    """)
    assert set(mocked.value("mask")) == {"3", "1"}


def test_names_and_memory_show_where_the_order_is_certain(mocked):
    cell = (
        machine(mocked, "aa").start("%%distributed group=g\nimport time; time.sleep(600)").until_shown("GPU 1.0 GiB", 2)
    )
    assert "GPU 1 (Mock A)" in cell.panel
    mocked.interrupt()
    cell.finish()
    assert "GPU 1: Mock A, 1.0 GiB of 16.0 GiB in use" in mocked.ok("%distributed status").out
    assert "Mock" not in machine(mocked, "ab").ok("%distributed status").out
    assert "GPU 1: Mock B" in machine(mocked, "ab", CUDA_DEVICE_ORDER="PCI_BUS_ID").ok("%distributed status").out


def test_the_self_test_reports_the_machine(mocked):
    shown = machine(mocked, "aa").ok("%distributed check").out
    for fact in (
        "driver 999.1",
        "CUDA runtime 13.0",
        "NCCL 2.29.3",
        "GPU 0 has peer access to GPU 1",
        "/dev/shm",
        "2 GPUs: correct, bus bandwidth",
    ):
        assert fact in shown


def test_without_a_gpu_the_self_test_checks_the_cpu_path(mocked):
    shown = machine(mocked, "").ok("%distributed check").out
    assert "No GPU" in shown and "TCP all-reduce on 2 ranks: correct" in shown and "NCCL all-reduce" not in shown


@pytest.mark.parametrize(
    ("fault", "fragments"),
    [
        ("hang", ["hung for 1 s", "NCCL_P2P_DISABLE"]),
        ("wrong", ["the all-reduce gave", "NCCL_P2P_DISABLE"]),
        ("duplicate", ["share a GPU"]),
        ("driver", ["driver is older"]),
    ],
)
def test_a_failing_self_test_names_the_likely_cause(mocked, fault, fragments):
    limit = 1 if fault == "hang" else 30
    machine(mocked, "aa").fails(
        f"%distributed check env=MOCK_FAULT={fault} env=XEUS_DISTRIBUTED_CHECK_SECONDS={limit}", "RankError", *fragments
    )


def test_the_self_test_loads_the_libraries_that_pip_installed_for_torch(tmp_path):
    packages = {
        "torch": ("nvidia-nccl-cu13\nRequires-Dist: cuda-toolkit[cudart]", None),
        "cuda_toolkit": ("nvidia-cuda-runtime", None),
        "nvidia_cuda_runtime": ("", "nvidia/cu13/lib/libcudart.so.13"),
        "nvidia_nccl_cu13": ("", "nvidia/nccl/lib/libnccl.so.2"),
        "nvidia_cuda_runtime_cu12": ("", "nvidia/cuda_runtime/lib/libcudart.so.12"),
    }
    for name, (requires, file) in packages.items():
        (information := tmp_path / f"{name}-1.dist-info").mkdir()
        (information / "METADATA").write_text(f"Name: {name}\nVersion: 1\nRequires-Dist: {requires}\n")
        if file:
            (information / "RECORD").write_text(f"{file},,\n")
            (tmp_path / file).parent.mkdir(parents=True)
            shutil.copy(MOCKS / Path(file).name.replace("12", "13"), tmp_path / file)
    environment = {"LD_PRELOAD": str(MOCKS / "libnvidia-ml.so.1"), "PYTHONPATH": str(tmp_path)}
    with Kernel(environment=environment) as kernel:
        shown = machine(kernel, "aa").ok("%distributed check").out
    assert f"Using {tmp_path}/nvidia/cu13/lib/libcudart.so.13 and {tmp_path}/nvidia/nccl/lib/libnccl.so.2" in shown


def test_each_trial_sees_its_own_gpus():
    with Kernel(environment={"LD_PRELOAD": str(MOCKS / "libnvidia-ml.so.1"), "MOCK_GPUS": "a" * 5}) as kernel:
        kernel.ok("import os\nos.environ.pop('CUDA_VISIBLE_DEVICES', None)")
        cell = kernel.ok(
            "%%distributed per_trial=2 each=[0,1] as=item\nprint(os.environ['CUDA_VISIBLE_DEVICES'], local_rank)"
        )
        assert [line.partition("] ")[2] for line in cell.lines] == ["0,1 0", "0,1 1", "2,3 0", "2,3 1"]
        kernel.fails("%%distributed per_trial=6 each=[0] as=item\n1", "UsageError", "more than the 5 GPUs")
