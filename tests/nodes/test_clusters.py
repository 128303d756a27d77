"""One suite for Slurm, ssh and Ray. The two nodes share no folder with the notebook."""

import contextlib
import os
import re
import signal
import time

import psutil
import pytest

from ..support import jobs, training
from ..support.clusters import Ray, Slurm, Ssh
from ..support.kernel import is_gone, is_rank, wait_until
from ..support.network import Network

TRAINING = """
import torch
from .settings import RATE
def train(net, rows):
    optimizer = torch.optim.SGD(net.parameters(), lr=RATE)
    for _ in range(5):
        optimizer.zero_grad(), net(rows).square().mean().backward(), optimizer.step()
    return net
class Net(torch.nn.Linear):
    pass
"""


def quick_only_on(kind):
    kinds = [pytest.param(one, marks=[] if one is kind else [pytest.mark.slow]) for one in (Slurm, Ssh, Ray)]
    return pytest.mark.parametrize("cluster", kinds, indirect=True)


on_ray = pytest.mark.parametrize("cluster", [Ray], indirect=True)


@pytest.fixture(scope="module", params=[Slurm, Ssh, pytest.param(Ray, marks=pytest.mark.slow)])
def cluster(request):
    with Network() as network:
        yield request.param(network)


@pytest.fixture
def kernel(cluster):
    with cluster.kernel() as kernel:
        kernel.ok(f"%distributed config {cluster.options} nprocs=1 gpus=none\nimport os, socket, time")
        yield kernel
        wait_until(lambda: not cluster.network.leftovers() and not kernel.leftovers(), 30, "everything to be gone")
        wait_until(cluster.is_idle, 30, "the cluster to be free")


def start_waiting(kernel):
    """Returns the cell, and the rank that is on beta."""
    cell = kernel.start("%%distributed\nprint('ready', socket.gethostname(), os.getpid())\ntime.sleep(600)")
    return cell, psutil.Process(int(re.search(r"ready beta (\d+)", cell.until_shown("ready", 2).out)[1]))


@quick_only_on(Ssh)
def test_two_nodes_of_two_ranks_train_from_a_local_module_and_the_model_comes_back(kernel):
    (package := kernel.folder / "project").mkdir()
    for name, text in {"__init__.py": "", "training.py": TRAINING, "settings.py": "RATE = 0.1"}.items():
        (package / name).write_text(text)
    kernel.ok("""
        import torch
        from project.training import Net, train
        torch.manual_seed(0)
        model, inputs, ballast = Net(4, 1), torch.randn(16, 4), torch.arange(3e6)
        os.environ["FROM_NOTEBOOK"] = "yes"
    """)
    cell = kernel.ok("""
        %%distributed nprocs=2 init=auto pull=trained,ballast gather=place
        trained = train(torch.nn.parallel.DistributedDataParallel(model), inputs[rank::4])
        shared = next(line.split()[4] for line in open("/proc/self/maps") if "memfd:xeus" in line)
        place = socket.gethostname(), shared, local_rank, os.environ["FROM_NOTEBOOK"], torch.get_num_threads()
        ballast += 1
        print("trained")
    """)
    assert [line for line in cell.lines if "Gloo" not in line] == [f"[rank {rank}] trained" for rank in range(4)]
    assert f"the notebook's directory, {kernel.folder}, is not there" in cell.err
    kernel.ok("torch.testing.assert_close(trained.state_dict(), train(model, inputs).state_dict())")
    assert kernel.value("type(trained) is Net and ballast.equal(torch.arange(3e6) + 1)")
    place = kernel.value("place")
    assert [one[2:] for one in place] == [(0, "yes", 1), (1, "yes", 1)] * 2
    # One copy of the data on each node.
    assert place[0][:2] == place[1][:2] != place[2][:2] == place[3][:2]


@quick_only_on(Ssh)
def test_groups_failures_and_stacks_work_across_nodes(kernel):
    kernel.ok("step = 1")
    kernel.ok("%%distributed group=g\nkept = rank + step")
    kernel.ok("%distributed config reset group=g")
    assert re.search(r"rank \d +pid \d+ on beta", kernel.ok("%distributed status").out)
    kernel.fails("%%distributed\n1 / (1 - rank)\ntime.sleep(600)", "RankError", "rank 1 failed: ZeroDivisionError")
    kernel.fails("%%distributed timeout=1\ntime.sleep(600)", "RankError", "ranks 0-1: line 2")
    (kernel.folder / "later.py").write_text("MORE = 10")
    kernel.ok("%%distributed gather=kept\nimport later\nkept += later.MORE")
    assert kernel.value("kept") == [11, 12]
    crash = "%%distributed\nif rank:\n    os.abort()"
    kernel.fails(crash, "RankError", "rank 1 died of SIGABRT", "line 3", "variables are gone")


@quick_only_on(Ssh)
def test_a_call_maps_over_the_nodes_and_a_restart_keeps_what_was_finished(kernel):
    """The function reads the restart's number as bytes, since a variable named as text would count as a change."""
    cell = kernel.ok("""
        import xeus_distributed as xd
        def work(item):
            time.sleep(0.05)
            if item == 17 and os.getenvb(b"TORCHELASTIC_RESTART_COUNT") == b"0":
                os.kill(os.getpid(), 9)
            return item * 2, socket.gethostname()
        @xd.distributed(restarts=1, gather=True)
        def double(count):
            return xd.map(work, range(count))
        results = double(20)
    """)
    first, second = kernel.value("results")
    assert first == second and [one for one, _ in first] == list(range(0, 40, 2))
    assert {host for _, host in first} == {"alpha", "beta"} and "took over" in cell.err


def test_a_sweep_spreads_over_the_nodes(kernel, cluster):
    cell = kernel.run(f"""
        %%distributed {cluster.options} each=range(5) as=item per_trial=2 gather=seen
        seen = socket.gethostname(), world_size, os.environ["MASTER_ADDR"], 6 // (3 - item)
    """)
    assert cell.ename == "RankError" and "trial 3" in cell.reply["evalue"], cell.text
    hosts, *rest = zip(*kernel.value("seen[:3] + seen[4:]"), strict=True)
    assert set(hosts) == {"alpha", "beta"} and rest == [(2,) * 4, ("127.0.0.1",) * 4, (2, 3, 6, -6)]


def test_a_background_job_outlives_the_kernel_takes_inner_cells_and_restarts(kernel):
    kernel.ok("data = bytearray(3 << 20)")
    kernel.ok("""
        %%distributed background=train restarts=1 gather=total
        import xeus_distributed
        data[rank] += 1
        order = None
        while order != "finish":
            assert order != "fail", "planted"
            time.sleep(0.01), xeus_distributed.report()
        total = sum(data), os.environ["TORCHELASTIC_RESTART_COUNT"]
    """)
    kernel.restart()
    (kernel.folder / "orders.py").write_text("FIRST = 'fail'")
    kernel.ok("%%distributed into=train gather=host\nimport orders, socket\nhost = socket.gethostname(), orders.FIRST")
    assert sorted(kernel.value("host")) == [("alpha", "fail"), ("beta", "fail")]
    kernel.run("%%distributed into=train\norder = orders.FIRST")
    finish = "%%distributed into=train\nassert os.environ['TORCHELASTIC_RESTART_COUNT'] == '1'\norder = 'finish'"
    wait_until(lambda: kernel.run(finish).status == "ok", 60)
    assert "planted" in kernel.ok("%distributed attach train").err and kernel.value("total") == [(1, "1")] * 2
    jobs.end_all_jobs(kernel)


@pytest.mark.parametrize("cluster", [Ssh], indirect=True)
def test_a_stop_between_two_attempts_starts_no_other(kernel):
    cell = kernel.start("""
        %%distributed restarts=1 standby=off
        print("ready", rank, os.getppid(), os.getpid())
        time.sleep(600 * rank)
    """).until_shown("ready", 2)
    agent = psutil.Process(int(re.search(r"ready 0 (\d+)", cell.out)[1]))
    cell.until_shown("1 done")
    wait_until(lambda: not agent.children())
    # The next attempt needs new ports from this agent, so it cannot begin while the agent is paused.
    agent.suspend()
    try:
        os.kill(int(re.search(r"ready 1 \d+ (\d+)", cell.out)[1]), signal.SIGKILL)
        cell.until_shown("1 failed")
        kernel.interrupt()
        cell.finish(30)
    finally:
        # The agent's guard may have woken it and seen it out.
        with contextlib.suppress(psutil.NoSuchProcess):
            agent.resume()
    assert "rank 1 died of SIGKILL" in cell.reply["evalue"], cell.text
    assert "again" not in cell.text and "lost" not in cell.text


def test_a_refusal_and_a_wrong_python_are_named(kernel, cluster):
    options, cause = cluster.refused
    cell = kernel.start(f"%%distributed {options}\npass").finish(30)
    assert cell.ename == "RankError" and cause in cell.reply["evalue"], cell.text
    kernel.fails("%%distributed python=/no/python\npass", "RankError", "/no/python", "with python=")


def start_training(kernel, cluster, framework="plain", options=""):
    """Returns the cell, and the rank that is on beta."""
    cell = training.start(kernel, framework, options, ranks="", marks=cluster.network.root)
    (rank,) = (one for one in cluster.network.nodes[1].processes() if is_rank(one))
    return cell, rank


def recover_in_a_new_kernel(kernel, cluster, framework="plain"):
    wait_until(lambda: not cluster.network.leftovers(), 60, "the ranks to end")
    kernel.restart()
    said = training.recover_and_check(kernel, training.digests_of(framework))
    assert "Fetching" in said and "autosaved" not in said
    kernel.fails("%distributed logs", "UsageError", "no distributed cell has run yet")


def test_a_lost_node_is_named_and_the_other_saves(kernel, cluster):
    cell, rank = start_training(kernel, cluster)
    rank.parent().kill()
    assert cell.finish(60).ename == "RankError" and "beta" in cell.reply["evalue"], cell.text
    recover_in_a_new_kernel(kernel, cluster)


@pytest.mark.slow
def test_a_cut_link_is_named_and_the_nodes_save_and_clean_up(kernel, cluster):
    framework = "ddp" if isinstance(cluster, Ssh) else "plain"
    cell, rank = start_training(kernel, cluster, framework)
    beta = cluster.network.nodes[1]
    # Slurm's own daemons stay in touch, or it would keep the node out of use for minutes.
    rest = "tcp sport != 6817-6818 tcp dport != 6817-6818"
    with beta.dropping(rest), cluster.network.notebook.dropping(f"ip saddr {beta.address} {rest}"):
        assert cell.finish(90).ename == "RankError" and "node beta was lost" in cell.reply["evalue"], cell.text
        wait_until(lambda: is_gone(rank.pid) and not cluster.network.leftovers(), 60)
    recover_in_a_new_kernel(kernel, cluster, framework)


@quick_only_on(Slurm)
def test_ranks_save_on_their_nodes_when_the_kernel_is_killed(kernel, cluster):
    framework = "fsdp" if isinstance(cluster, Ssh) and training.HAS_FSDP else "plain"
    start_training(kernel, cluster, framework)
    os.kill(kernel.pid, signal.SIGKILL)
    recover_in_a_new_kernel(kernel, cluster, framework)


@pytest.mark.slow
@pytest.mark.parametrize("cluster", [Ssh], indirect=True)
def test_a_background_job_goes_on_after_its_link_was_down(kernel, cluster):
    kernel.ok("""
        %%distributed background=patient gather=done
        start = time.monotonic()
        while time.monotonic() < start + 22:
            time.sleep(0.1)
        done = True
    """)
    beta = cluster.network.nodes[1]
    (rank,) = (one for one in beta.processes() if is_rank(one))
    with beta.dropping("ip protocol tcp"):
        # This is longer than a foreground cell and its agents would wait.
        wait_until(lambda: time.time() > rank.create_time() + 20, 30)
    kernel.ok("%distributed attach patient\nassert done == [True, True]")


@pytest.mark.parametrize("cluster", [Ssh], indirect=True)
def test_what_a_sent_module_writes_beside_itself_is_kept_and_named(kernel, cluster):
    (kernel.folder / "writer.py").write_text("def save():\n    open(__file__ + '.ckpt', 'w').write('weights')")
    cell = kernel.ok("%%distributed hosts=alpha\nimport writer\nwriter.save()")
    place = cluster.network.nodes[0].path(re.search(r"is kept in (\S+)", cell.err)[1])
    wait_until(lambda: [one.read_text() for one in place.rglob("*.ckpt")] == ["weights"])


def test_an_interrupt_and_a_killed_kernel_leave_nothing(kernel):
    cell, _ = start_waiting(kernel)
    kernel.interrupt()
    assert cell.finish().ename == "KeyboardInterrupt" and re.search(r"1: line [23]", cell.text)
    start_waiting(kernel)
    os.kill(kernel.pid, signal.SIGKILL)
    wait_until(lambda: not list(kernel.temp.glob("xdist-*")), 30)


@pytest.mark.slow
@on_ray
def test_ray_gives_the_gpus_says_why_it_waits_and_takes_all_back(kernel):
    kernel.ok("%distributed config gpus=all")
    kernel.ok("%%distributed group=g gather=given\ngiven = os.environ['CUDA_VISIBLE_DEVICES']")
    assert set(kernel.value("given")) <= {"0", "1"}
    for options, why in {
        "nprocs=2": "2 CPU and 2 GPU each: the cluster has 2 CPU",
        "nodes=3": "has 2 so large",
    }.items():
        cell = kernel.start(f"%%distributed {options}\npass").until_shown(why)
        kernel.interrupt()
        assert cell.finish().ename == "KeyboardInterrupt"
    kernel.ok("%distributed stop")


@pytest.mark.parametrize("cluster", [Slurm, Ssh], indirect=True)
def test_a_node_with_another_version_at_the_same_path_runs_the_notebooks(kernel, cluster):
    for version, folder in enumerate([kernel.folder, *(node.path(kernel.folder) for node in cluster.network.nodes)]):
        (folder / "project").mkdir(parents=True)
        (folder / "mine.py").write_text(f"VALUE = {version}")
        (folder / "project" / "__init__.py").write_text("")
        (folder / "project" / "table.txt").write_text(str(version))
    cell = kernel.ok("""
        %%distributed gather=seen
        import mine, project
        seen = mine.VALUE, open(project.__path__[0] + "/table.txt").read()
    """)
    assert kernel.value("seen") == [(0, "0")] * 2 and cell.err == ""


def test_a_secret_is_on_no_command_line_and_a_tilde_is_the_ranks_home(kernel):
    kernel.ok("token = 'made-up-' + str(os.getpid())")
    kernel.ok("""
        %%distributed group=g env=A={token} env=B=~/b args=~/c gather=seen
        import sys
        home = os.environ["HOME"]
        seen = os.environ["A"] == token, [os.environ["B"], *sys.argv[1:]] == [home + "/b", home + "/c"]
    """)
    assert kernel.value("seen") == [(True, True)] * 2
    commands = [one.info["cmdline"] for one in psutil.process_iter(["cmdline"])]
    assert f"made-up-{kernel.pid}" not in repr(commands)
    kernel.ok("%distributed stop")
