"""Real torch on CPU ranks."""

import pytest

SETUP = """
    import os, time, torch
    import torch.distributed as dist
    from torch import nn
    from torch.nn.parallel import DistributedDataParallel
    torch.manual_seed(0)
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
        def forward(self, x: torch.Tensor) -> torch.Tensor:
            return self.layers(x)
    def train(net, rows, steps=5):
        for _ in range(steps):
            optimizer.zero_grad()
            nn.functional.mse_loss(net(inputs[rows]), targets[rows]).backward()
            optimizer.step()
    model, inputs, targets = Net(), torch.randn(16, 4), torch.randn(16, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
"""


@pytest.fixture
def kernel(xkernel):
    xkernel.ok(SETUP)
    xkernel.ok("%distributed config gpus=none")
    return xkernel


def test_two_rank_ddp_equals_one_process_on_the_whole_batch(kernel):
    kernel.ok("""
        %%distributed nprocs=2 init=auto gather=trained
        trained = DistributedDataParallel(model)
        train(trained, slice(rank, None, 2))
        if rank == 0:
            torch.save(model, "checkpoint.pt")
    """)
    kernel.ok("""
        untrained = model.layers[0].weight.clone()
        train(model, slice(None))
        assert not torch.allclose(untrained, model.layers[0].weight)
        for other in [*trained, torch.load("checkpoint.pt", weights_only=False)]:
            assert type(other) is Net
            torch.testing.assert_close(other.state_dict(), model.state_dict())
    """)


@pytest.mark.slow
def test_tensors_keep_their_views_and_source_can_be_compiled(kernel):
    kernel.ok("""
        from typing import List
        large, half, empty = torch.arange(1e6), torch.ones(3, dtype=torch.bfloat16), torch.empty(0)
        view, sparse = large[2:5], torch.eye(3).to_sparse()
        def total(x: torch.Tensor) -> torch.Tensor:
            parts: List[torch.Tensor] = [x, x]
            return torch.stack(parts).sum()
    """)
    kernel.ok("""
        %%distributed nprocs=1 pull=back
        view[0] = -1
        assert large[2] == -1 and half.resize_(9).dtype == torch.bfloat16 and empty.numel() == 0 and sparse.sum() == 3
        import inspect
        assert "parts: List[torch.Tensor]" in inspect.getsource(total) and "def forward" in inspect.getsource(Net)
        expected = model(inputs)
        if torch.__version__ < "2.16":
            assert torch.jit.script(total)(view) == 12
            torch.testing.assert_close(torch.jit.script(model)(inputs), expected)
        torch.testing.assert_close(torch.compile(model, backend="eager", fullgraph=True)(inputs), expected)
        back = large, view
    """)
    kernel.ok("back[1][1] = -2; assert back[0][2:4].tolist() == [-1, -2] and large[2] == 2")


@pytest.mark.slow
def test_loader_workers_print_under_their_rank_with_every_start_method(kernel):
    kernel.ok("""
        class Squares(torch.utils.data.Dataset):
            def __len__(self):
                return 2
            def __getitem__(self, index):
                print("item", index)
                return index**2
    """)
    cell = kernel.ok("""
        %%distributed nprocs=1
        for method in ("fork", "spawn", "forkserver"):
            loader = torch.utils.data.DataLoader(
                Squares(), num_workers=2, multiprocessing_context=method, collate_fn=lambda rows: torch.tensor(rows) + 1
            )
            assert [int(batch) for batch in loader] == [1, 2]
    """)
    assert cell.lines == ["[rank 0] item 0"] * 3 + ["[rank 0] item 1"] * 3


@pytest.mark.slow
def test_torch_spawn_from_a_plain_cell(kernel):
    cell = kernel.ok(
        "def worker(index, scale):\n"
        "    print(index, tuple(model(inputs * scale).shape))\n"
        "torch.multiprocessing.spawn(worker, (2,), nprocs=2)"
    )
    assert cell.lines == ["0 (16, 1)", "1 (16, 1)"]


@pytest.mark.slow
def test_a_pasted_torchrun_script_runs_again_and_listens_on_loopback_only(kernel):
    script = """
        %%distributed nprocs=2 gather=addresses
        import psutil
        import torch.distributed as dist
        def main():
            for _ in range(3):
                dist.init_process_group("gloo")
                value = torch.ones(1)
                dist.all_reduce(value)
                assert value == 2
                listening = {one.laddr.ip for one in psutil.Process().net_connections() if one.status == "LISTEN"}
                dist.destroy_process_group()
            return listening
        if __name__ == "__main__":
            addresses = main()
    """
    for _ in range(2):
        kernel.ok(script)
        assert kernel.value("addresses") == [{"127.0.0.1"}] * 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rank_1", "fragments"),
    [
        ("raise ValueError('mine')", ["RankError: rank 1 failed: ValueError: mine", "rank 0 only stopped"]),
        ("os.abort()", ["RankError: rank 1 died of SIGABRT", "rank 0 only stopped"]),
        ("pass", ["RankError: rank 0 failed", "line 5", "dist.barrier()", "rank 1 had already finished"]),
    ],
)
def test_a_rank_that_leaves_a_barrier_is_told_from_the_one_that_waits(kernel, rank_1, fragments):
    kernel.fails(
        f"%%distributed nprocs=2 init=gloo\nif rank == 1:\n    {rank_1}\nelse:\n    dist.barrier()",
        "RankError",
        *fragments,
    )


@pytest.mark.slow
def test_a_group_is_rescued_from_collectives_with_its_variables(kernel):
    kernel.ok("%distributed config nprocs=2 group=main grace=600")
    kernel.ok("%%distributed\ndist.init_process_group()\nmine = rank + 1")
    pids = kernel.rank_pids()
    recover = "%%distributed init=gloo gather=total\ntotal = torch.tensor(mine); dist.all_reduce(total)"
    for waits_in in ("dist.barrier()", "loss.backward()"):
        code = (
            "%%distributed\n"
            "net = DistributedDataParallel(model)\n"
            "loss = net(inputs).sum()\n"
            "if rank == 1:\n"
            "    while dist.distributed_c10d._get_default_store().add('near', 0) == 0: time.sleep(0.01)\n"
            "    typo\n"
            "dist.distributed_c10d._get_default_store().add('near', 1)\n"
            f"{waits_in}"
        )
        cell = kernel.start(code).finish()
        assert "rank 1 failed: NameError" in cell.text and "process group was lost" in cell.text, cell.text
        kernel.ok(recover)
        assert kernel.value("[int(one) for one in total]") == [3, 3]

    deadlock = kernel.start("%%distributed\nprint('ready')\ndist.recv(torch.zeros(1), 1 - rank)").until_shown(
        "2 running"
    )
    kernel.interrupt()
    assert "ranks 0-1: line 3, in `recv`" in deadlock.finish().text
    kernel.ok(recover)

    assert "lost" not in kernel.fails("%%distributed\ntypo", "RankError").text
    kernel.ok("%%distributed\ndel net, loss\ntrain(DistributedDataParallel(model), slice(None))")
    assert kernel.rank_pids() == pids


@pytest.mark.slow
def test_a_group_keeps_what_it_trained_and_links_a_later_optimizer_to_it(kernel):
    kernel.ok("%distributed config nprocs=1 group=main")
    kernel.ok("%%distributed\nwith torch.no_grad():\n    model.layers[0].bias.fill_(5)")
    kernel.ok(
        "%%distributed\n"
        "assert optimizer.param_groups[0]['params'][1] is model.layers[0].bias and model.layers[0].bias[0] "
        "== 5"
    )
    kernel.ok("optimizer.param_groups[0]['lr'] = 0.5")
    kernel.ok(
        "%%distributed\n"
        "assert optimizer.param_groups[0]['lr'] == 0.5 and optimizer.param_groups[0]['params'][1] is "
        "model.layers[0].bias"
    )
    kernel.ok("%%distributed push=model\nassert model.layers[0].bias[0] != 5")


@pytest.mark.slow
def test_an_optimizer_made_after_a_pull_trains_the_groups_model(kernel):
    kernel.ok("%%distributed nprocs=2 group=g pull=model\nmodel.layers[0].bias.data.fill_(rank)")
    kernel.ok("optimizer = torch.optim.SGD(model.parameters(), lr=0.1)")
    kernel.ok("""
        %%distributed group=g
        assert optimizer.param_groups[0]["params"][1] is model.layers[0].bias and model.layers[0].bias[0] == rank
    """)


@pytest.mark.slow
def test_rank_0_keeps_the_store_after_it_finishes_but_not_a_peer_waiting(kernel):
    cell = kernel.fails(
        """
        %%distributed nprocs=2 init=gloo
        if rank == 1:
            time.sleep(2.5)
            dist.distributed_c10d._get_default_store().set("key", "value")
            print("store answered")
            dist.barrier()
    """,
        "RankError",
        "rank 0 had already finished",
    )
    assert "store answered" in cell.out


@pytest.mark.slow
def test_a_long_wait_in_a_collective_is_pointed_out_and_not_stopped(kernel):
    cell = kernel.start("""
        %%distributed nprocs=2 init=gloo
        while rank == 0 and not os.path.exists("go"):
            time.sleep(0.05)
        dist.barrier()
    """).until_shown("rank 1 has waited in a collective for 30 s")
    assert "rank 1: line 4, in `barrier`" in cell.err and "rank 0: line" in cell.err
    (kernel.folder / "go").touch()
    assert cell.finish().status == "ok" and cell.err.count("has waited") == 1


@pytest.mark.slow
def test_destroying_a_gloo_group_straight_after_a_collective_does_not_hang(kernel):
    kernel.ok("""
        %%distributed nprocs=2 timeout=60
        for _ in range(50):
            dist.init_process_group("gloo")
            dist.all_gather([torch.empty(1), torch.empty(1)], torch.ones(1))
            dist.destroy_process_group()
    """)


def test_no_rank_leaves_init_process_group_before_all_are_connected(xkernel):
    xkernel.ok("""
        %%distributed nprocs=2
        import pathlib, time, torch.distributed as dist
        connected, finish = pathlib.Path("connected"), dist.distributed_c10d._update_default_pg
        def finish_late(group):
            time.sleep(0.5)
            connected.touch()
            finish(group)
        if rank == 1:
            dist.distributed_c10d._update_default_pg = finish_late
        dist.init_process_group("gloo")
        assert connected.exists()
    """)
