"""Mismatched collectives, stragglers, replicas that differ, and profiles."""

import json

import pytest

from ..support.kernel import IMPORT_TORCH, Kernel

GROUP = "%%distributed nprocs=2 init=gloo gpus=none group=g"


@pytest.fixture(scope="module")
def kernel():
    with Kernel() as kernel:
        kernel.ok(f"{IMPORT_TORCH}\nimport time, torch.distributed as dist")
        kernel.ok("from torch.nn.parallel import DistributedDataParallel")
        yield kernel


@pytest.mark.parametrize(
    ("code", "first", "second"),
    [
        (
            "if rank:\n    dist.barrier()\nelse:\n    dist.all_reduce(torch.ones(3))",
            "all_reduce(Float [3]), at line 5",
            "barrier, at line 3",
        ),
        (
            "other = dist.new_group()\ndist.all_reduce(torch.ones(1), group=other if rank else None)",
            "in process group 0, at line 3",
            "in process group 1",
        ),
    ],
)
def test_ranks_in_different_collectives_are_named(kernel, code, first, second):
    cell = kernel.start(f"{GROUP}\n{code}").until_shown("will never meet")
    _, zero, one = cell.err.strip().splitlines()
    assert "rank 0: " in zero and first in zero and second in one
    kernel.interrupt()
    cell.finish()


@pytest.mark.slow
def test_a_slow_rank_is_named_in_the_panel_and_one_that_saves_raises_no_alarm(kernel):
    cell = kernel.start(f"""
        {GROUP}
        time.sleep(0 if rank else 7)
        dist.barrier()
        print("saved")
        while True:
            time.sleep(0.02 + 0.08 * rank)
            dist.all_reduce(torch.ones(1))
    """).until_shown("saved", 2)
    assert "slower" not in cell.panel
    assert cell.until_shown("rank 1 is slower than the others").err == ""
    kernel.interrupt()
    cell.finish()


def test_verify_names_the_difference_before_it_runs(xkernel):
    start = "%%distributed nprocs=2 init=gloo gpus=none verify=on group=v\nimport torch\nx = torch.ones(2)\n"
    xkernel.ok(start + "torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))(x).sum().backward()")
    for other, fragment in [
        ("all_reduce(x.double())", "float64"),
        ("all_reduce(x[:1])", "float32 [1]"),
        ("broadcast(x, 0)", "broadcast(torch.float32 [2], root 0)"),
    ]:
        code = f"if rank:\n    torch.distributed.{other}\nelse:\n    torch.distributed.all_reduce(x)"
        xkernel.fails(start + code, "RankError", "mismatch between collectives", fragment, "line 5", "line 7")
    xkernel.fails(start + "1 / rank\ntorch.distributed.barrier()", "RankError", "ZeroDivisionError")
    xkernel.fails(start + "if rank:\n    torch.distributed.barrier()", "RankError", "rank 0 has left the cell")
    xkernel.ok(
        start + "from torch.distributed._functional_collectives import all_gather_tensor\n"
        "assert all_gather_tensor(x, 0, torch.distributed.group.WORLD).sum() == 4"
    )


def test_a_groups_rank_that_waits_for_one_which_has_finished_fails(kernel):
    kernel.fails(f"{GROUP}\nif rank == 0:\n    dist.barrier()", "RankError", "waited in barrier, which rank 1 finished")
    kernel.ok(f"{GROUP}\ndist.barrier()")


TRAIN = """
optimizer = torch.optim.SGD(net.parameters(), 0.01)
for _ in range(40):
    optimizer.zero_grad()
    net(torch.randn(2, 2) + rank).square().mean().backward()
    optimizer.step()
    {}
"""


@pytest.mark.parametrize(
    ("start", "each_step", "differs"),
    [
        ("net = DistributedDataParallel(model)", "pass", False),
        ("net = model", "pass", True),
        ("wrapped, net = DistributedDataParallel(model), model", "pass", True),
        ("model = net = torch.nn.Linear(2, 2)", "pass", True),
        ("net = model[rank]", "pass", False),
        (
            "model = net = model[rank]",
            "dist.send(torch.ones(1), 1) if rank == 0 else dist.recv(torch.ones(1), 0)",
            False,
        ),
        ("model = net = torch.nn.Linear(2, 1)", "dist.all_reduce(torch.ones(1))", False),
    ],
    ids=["ddp", "no-wrapper", "wrapper-unused", "built-in-the-cell", "own-stage", "pipeline", "sharded-by-hand"],
)
def test_only_replicas_that_differ_get_a_notice(kernel, start, each_step, differs):
    kernel.ok("model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))")
    cell = kernel.ok(f"%%distributed nprocs=2 init=gloo gpus=none pull=model\n{start}{TRAIN.format(each_step)}")
    assert ("did not train together" in cell.err) == differs, cell.err


def test_a_profile_has_a_lane_for_each_rank_and_tells_where_the_time_went(kernel):
    kernel.fails(f"{GROUP} profile=missing/trace.json\npass", "UsageError", "cannot be written")
    cell = kernel.fails(
        f"""
        {GROUP} profile=trace.json
        class Slow(list):
            def __getitem__(self, index):
                time.sleep(0.1 * rank)
                return torch.ones(64, 64)
        for batch in torch.utils.data.DataLoader(Slow(range(5))):
            dist.all_reduce(batch @ batch)
        raise ValueError
        """,
        "RankError",
    )
    zero, one = (
        [float(word) for word in line.split()[2::2]] for line in cell.out.splitlines() if line.startswith("rank")
    )
    assert zero[1] > 0.3 > zero[2] and one[2] >= 0.5 > one[0] > 0
    events = json.loads((kernel.folder / "trace.json").read_text())["traceEvents"]
    lanes = {one["args"]["name"]: one["pid"] for one in events if one["name"] == "process_name"}
    assert {one["pid"] for one in events if one["name"] == "gloo:all_reduce"} == {lanes["rank 0"], lanes["rank 1"]}
