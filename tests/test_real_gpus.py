"""These need an NVIDIA GPU and a CUDA build of torch."""

import shutil
import subprocess

import pytest


def query(field):
    return subprocess.run(
        ["nvidia-smi", field, "--format=csv,noheader,nounits"], capture_output=True, text=True
    ).stdout.split()


GPUS = len([one for one in query("--query-gpu=uuid") if one.startswith("GPU-")]) if shutil.which("nvidia-smi") else 0
pytestmark = pytest.mark.skipif(GPUS == 0, reason="no NVIDIA GPU")


def test_the_kernel_takes_no_cuda_context_and_a_cell_frees_its_memory(own_kernel):
    before = query("--query-compute-apps=pid"), query("--query-gpu=memory.used")
    own_kernel.ok("%%distributed init=nccl standby=off\nimport torch\nblock = torch.ones(2**28, device='cuda')")
    assert query("--query-compute-apps=pid") == before[0]
    assert all(
        int(now) < int(then) + 100 for now, then in zip(query("--query-gpu=memory.used"), before[1], strict=True)
    )


def test_tensors_go_in_and_out_of_a_notebook_that_has_initialised_cuda(xkernel):
    xkernel.ok("import torch; values = torch.arange(1e6, device='cuda'); view = values[:3]")
    xkernel.ok("""
        %%distributed init=nccl gather=view,index
        index = values.device.index
        torch.distributed.all_reduce(values)
    """)
    assert xkernel.value("index, [(one.device.type, one.tolist()) for one in view]") == (
        list(range(GPUS)),
        [("cpu", [0, GPUS, 2 * GPUS])] * GPUS,
    )


def test_each_trial_sees_one_gpu(xkernel):
    xkernel.ok("items = range(3)")
    xkernel.ok("%%distributed each=items as=item gather=count\nimport torch\ncount = torch.cuda.device_count()")
    assert xkernel.value("count") == [1, 1, 1]


def test_the_self_test_passes(xkernel):
    assert f"NCCL all-reduce on {GPUS} GPU" in xkernel.ok("%distributed check").out


@pytest.mark.skipif(GPUS < 2, reason="fewer than two GPUs")
def test_a_group_is_rescued_from_an_nccl_collective(xkernel):
    xkernel.ok("%%distributed nprocs=2 group=g init=nccl\nimport torch\nkept = torch.ones(1, device='cuda')")
    xkernel.fails(
        "%%distributed group=g\n1 / (1 - rank)\ntorch.distributed.barrier()", "RankError", "process group was lost"
    )
    xkernel.ok("%%distributed group=g init=nccl\ntorch.distributed.all_reduce(kept)\nassert kept.item() == 2")
