import os
import re
import signal

import psutil
import pytest

from .support import jobs
from .support.kernel import Kernel, is_gone, wait_until
from .support.slurm import Slurm

WAITING = "%%distributed nodes=2 nprocs=1\nimport os, time\nprint('ready', os.getpid())\ntime.sleep(600)"


@pytest.fixture(scope="module")
def slurm():
    cluster = Slurm()
    try:
        cluster.start()
        yield cluster
    finally:
        cluster.stop()


@pytest.fixture
def kernel(slurm):
    with Kernel(
        environment=slurm.environment | {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}, prefix=slurm.prefix
    ) as kernel:
        yield kernel
        slurm.wait_until_idle()
        wait_until(lambda: kernel.leftovers() == [], 20)
        assert len(list(kernel.temp.glob("xdist-*"))) <= 1


def start_waiting(kernel):
    cell = kernel.start(WAITING).until_shown("ready", 2)
    return cell, psutil.Process(int(re.search(r"\[rank 1\] ready (\d+)", cell.out)[1]))


def test_two_nodes_of_two_ranks_train_and_the_model_comes_back(kernel):
    kernel.ok("""
        import os, torch
        torch.manual_seed(0)
        model, inputs, ballast = torch.nn.Linear(4, 1), torch.randn(16, 4), torch.arange(3e6)
        def train(net, rows):
            optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
            for _ in range(5):
                optimizer.zero_grad(), net(rows).square().mean().backward(), optimizer.step()
            return net
    """)
    cell = kernel.ok("""
        %%distributed nodes=2 nprocs=2 init=auto slurm="--partition=all" pull=trained,ballast gather=place
        trained = train(torch.nn.parallel.DistributedDataParallel(model), inputs[rank::4])
        import sys
        shared = next(line.split()[4] for line in open("/proc/self/maps") if "memfd:xeus" in line)
        place = os.environ["SLURMD_NODENAME"], local_rank, world_size, shared, os.path.dirname(sys.argv[0])
        ballast += 1
        print("trained")
    """)
    assert [line for line in cell.lines if "Gloo" not in line] == [f"[rank {rank}] trained" for rank in range(4)]
    kernel.ok(
        "torch.testing.assert_close(trained.state_dict(), train(model, inputs).state_dict()); "
        "assert ballast.equal(torch.arange(3e6) + 1)"
    )
    place = kernel.value("place")
    assert [one[:3] for one in place] == [("alpha", 0, 4), ("alpha", 1, 4), ("beta", 0, 4), ("beta", 1, 4)]
    # One copy of the data and one temp folder on each node.
    assert place[0][3:] == place[1][3:] and place[2][3:] == place[3][3:] and not set(place[0][3:]) & set(place[2][3:])


def test_groups_failures_and_stacks_work_across_nodes(kernel):
    kernel.ok("%distributed config group=g\nstep = 1")
    kernel.ok("%%distributed nodes=2 nprocs=1\nimport time\nkept = rank + step")
    assert re.search(r"rank 1 +pid \d+ on beta", kernel.ok("%distributed status").out)
    kernel.fails("%%distributed\n1 / (1 - rank)\ntime.sleep(600)", "RankError", "rank 1 failed: ZeroDivisionError")
    kernel.fails("%%distributed timeout=1\ntime.sleep(600)", "RankError", "ranks 0-1: line 2")
    kernel.ok("%%distributed gather=kept\npass")
    assert kernel.value("kept") == [1, 2]
    kernel.fails(
        "%%distributed\nif rank:\n    import os; os.abort()",
        "RankError",
        "rank 1 died of SIGABRT",
        "line 3",
        "variables are gone",
    )


def test_the_keys_are_on_no_command_line_and_a_peer_without_them_is_refused(kernel, slurm):
    cell, rank = start_waiting(kernel)
    command = rank.parent().cmdline()
    assert command[1] == "slurm" and len(command) == 3
    stranger = f"""
import zmq
peer = zmq.Context().socket(zmq.DEALER)
peer.linger, peer.routing_id = 0, b"0"
events = peer.get_monitor_socket(zmq.EVENT_DISCONNECTED)
peer.connect("tcp://127.0.0.1:{command[2]}")
peer.send_multipart([b'{{"type": "hello", "name": "stranger"}}', b""])
print(bool(events.poll(10_000)), bool(peer.poll(0)), flush=True)
import os; os._exit(0)
"""
    assert slurm.run("python", "-c", stranger).split() == ["True", "False"]
    kernel.interrupt()
    assert "ranks 0-1: line 4" in cell.finish().text


def test_a_queued_job_shows_why_and_an_interrupt_cancels_it(kernel, slurm):
    cell = kernel.start("%%distributed nodes=2 nprocs=1 slurm=--begin=now+600\npass").until_shown(
        "is queued: BeginTime"
    )
    assert len(slurm.jobs()) == 1
    kernel.interrupt()
    assert cell.finish(10).ename == "KeyboardInterrupt"


def test_it_runs_inside_an_allocation(kernel, slurm):
    slurm.run("salloc", "--nodes=2", "--no-shell")
    [job] = slurm.jobs()
    kernel.ok(f"import os; os.environ.update(SLURM_JOB_ID={job!r}, SLURM_NTASKS='1')")
    kernel.ok("%%distributed nodes=2 nprocs=1 gather=job\njob = os.environ['SLURM_JOB_ID']")
    assert kernel.value("job") == [job, job] and slurm.jobs() == [job]
    slurm.run("scancel", job)


def test_what_slurm_refuses_is_shown(kernel):
    kernel.fails("%%distributed nodes=2 nprocs=1 slurm=--partition=missing\npass", "RankError", "invalid partition")
    kernel.fails("%%distributed nodes=2\npass", "RankError", "on node", "nprocs=auto")
    kernel.ok("import os; os.environ['PATH'] = '/nowhere'")
    kernel.fails("%%distributed nodes=2 nprocs=1\npass", "UsageError", "srun", "not on PATH")


def test_a_lost_node_is_named(kernel):
    cell, rank = start_waiting(kernel)
    rank.parent().kill()
    assert cell.finish(30).ename == "RankError" and "beta" in cell.reply["evalue"], cell.text


def test_a_cut_link_is_named_and_the_node_cleans_up(kernel, slurm):
    cell, rank = start_waiting(kernel)
    port = re.search(rf":(\d+) +\S+ +users.*pid={rank.ppid()},", slurm.run("ss", "-tnp"))[1]
    slurm.run(
        "nft",
        (
            f"add table ip cut; add chain ip cut in {{ type filter hook input priority 0; }}; "
            f"add rule ip cut in tcp sport {port} drop; add rule ip cut in tcp dport {port} drop"
        ),
    )
    try:
        assert cell.finish(30).ename == "RankError" and "node beta was lost" in cell.reply["evalue"], cell.text
        wait_until(lambda: is_gone(rank.pid))
    finally:
        slurm.run("nft", "delete table ip cut")


def test_scancel_is_named(kernel, slurm):
    cell, _ = start_waiting(kernel)
    slurm.run("scancel", *slurm.jobs())
    assert cell.finish(30).ename == "RankError" and re.search("cancelled.*ON alpha", cell.reply["evalue"]), cell.text


def test_the_time_limit_is_named(kernel, slurm):
    cell, rank = start_waiting(kernel)
    slurm.run("scontrol", "update", f"JobId={slurm.jobs()[0]}", "EndTime=now+2")
    # Slurm looks at time limits every half minute.
    wait_until(lambda: is_gone(rank.pid), 90)
    assert cell.finish(30).ename == "RankError" and "time limit" in cell.reply["evalue"], cell.text


@pytest.mark.parametrize("queued", [False, True])
def test_a_killed_kernel_leaves_no_job(kernel, slurm, queued):
    if queued:
        kernel.start("%%distributed nodes=2 nprocs=1 slurm=--begin=now+600\npass").until_shown("is queued")
    else:
        start_waiting(kernel)
    os.kill(kernel.pid, signal.SIGKILL)
    wait_until(lambda: not slurm.jobs() and not kernel.processes() and not list(kernel.temp.glob("xdist-*")), 30)


def test_a_restart_reaches_every_node_with_the_same_data(kernel):
    kernel.ok("import os\ndata = bytearray(3 << 20)")
    cell = kernel.ok("""
        %%distributed nodes=2 nprocs=1 restarts=1 gather=seen
        data[rank] += 1
        seen = os.environ["TORCHELASTIC_RESTART_COUNT"], sum(data)
        assert rank == 0 or seen[0] == "1"
    """)
    assert "restart 1 of 1" in cell.err and kernel.value("seen") == [("1", 1)] * 2


def test_a_background_job_outlives_the_kernel_takes_inner_cells_and_restarts(kernel):
    kernel.ok("import torch\nmodel, ballast = torch.nn.Linear(4, 1), torch.arange(1e6)")
    kernel.ok("""
        %%distributed nodes=2 nprocs=1 init=gloo background=train restarts=1 pull=model gather=total
        import os
        wrapped, optimizer = torch.nn.parallel.DistributedDataParallel(model), torch.optim.SGD(model.parameters(), 0)
        step, last = 0, None
        while (step := step + 1) != last:
            assert step != -1 or rank == 0, "planted"
            wrapped(torch.ones(4)).sum().backward(), optimizer.step()
        total = int(ballast[-1]), os.environ["TORCHELASTIC_RESTART_COUNT"]
    """)
    kernel.restart()
    kernel.ok("import torch\nnew_bias = torch.tensor([7.0])")
    kernel.ok("""
        %%distributed into=train gather=at pull=model
        model.bias.data.copy_(new_bias)
        at = step, os.environ["SLURMD_NODENAME"]
    """)
    assert kernel.value("at[0][0] == at[1][0], at[1][1], model.bias.item()") == (True, "beta", 7)
    kernel.run("%%distributed into=train\nstep = -2")
    finish = """
        %%distributed into=train
        assert os.environ["TORCHELASTIC_RESTART_COUNT"] == "1"
        model.bias.data += 100
        last = step + 2
    """
    wait_until(lambda: kernel.run(finish).status == "ok", 60)
    assert "planted" in kernel.ok("%distributed attach train").err
    assert kernel.value("total, model.bias.item() > 99") == ([(999_999, "1")] * 2, True)


def test_a_queued_background_job_gives_the_notebook_back_and_a_killed_supervisor_frees_its_nodes(kernel, slurm):
    job = "%%distributed nodes=2 nprocs=1 slurm=--exclusive background={}\nimport time\ntime.sleep(600)"
    kernel.ok(job.format("first"))
    (supervisor,) = jobs.supervisors(kernel)
    assert "is queued" in kernel.ok(job.format("second")).panel
    assert "has stopped" in kernel.ok("%distributed stop second").out
    wait_until(lambda: len(slurm.jobs()) == 1)
    supervisor.kill()
    jobs.wait_for_state(kernel, "first", "lost")
