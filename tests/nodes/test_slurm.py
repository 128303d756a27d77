"""What is particular to Slurm. test_clusters.py has what all launchers share."""

import os
import re
import shutil
import signal

import psutil
import pytest

from ..resuming.notebooks import NOTEBOOKS, PROBE
from ..resuming.sessions import RESUME
from ..support import jobs, training
from ..support.clusters import Slurm
from ..support.kernel import wait_until
from ..support.network import Network

WAITING = "%%distributed nodes=2 nprocs=1\nimport os, time\nprint('ready', os.getpid())\ntime.sleep(600)"


@pytest.fixture(scope="module")
def slurm():
    with Network() as network:
        yield Slurm(network)


@pytest.fixture
def kernel(slurm):
    with slurm.kernel(shares_disk=True) as kernel:
        yield kernel
        wait_until(slurm.is_idle, 30)
        wait_until(lambda: kernel.leftovers() == [], 20)
        assert len(list(kernel.temp.glob("xdist-*"))) <= 1


def start_waiting(kernel):
    cell = kernel.start(WAITING).until_shown("ready", 2)
    return cell, psutil.Process(int(re.search(r"\[rank 1\] ready (\d+)", cell.out)[1]))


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
    assert cell.finish().ename == "KeyboardInterrupt"


def test_a_queued_job_shows_why_and_an_interrupt_cancels_it(kernel, slurm):
    cell = kernel.start("%%distributed nodes=2 nprocs=1 slurm=--begin=now+600\npass").until_shown(
        "is queued: BeginTime"
    )
    assert len(slurm.jobs()) == 1
    kernel.interrupt()
    assert cell.finish().ename == "KeyboardInterrupt"


def test_it_runs_inside_an_allocation(kernel, slurm):
    slurm.run("salloc", "--nodes=2", "--no-shell")
    [job] = slurm.jobs()
    kernel.ok(f"import os; os.environ.update(SLURM_JOB_ID={job!r}, SLURM_NTASKS='1')")
    kernel.ok("%%distributed nodes=2 nprocs=1 gather=job\njob = os.environ['SLURM_JOB_ID']")
    assert kernel.value("job") == [job, job] and slurm.jobs() == [job]
    slurm.run("scancel", job)


SEEN = """
    %%distributed {} nprocs=1 gather=seen
    import os
    seen = os.environ["SLURM_JOB_ID"], len(os.sched_getaffinity(0)), os.environ.get("CUDA_VISIBLE_DEVICES")
"""


@pytest.mark.parametrize("own_gpus", ["--gpus-per-task=1", "--ntasks-per-gpu=1"])
def test_a_kernel_in_a_small_step_gets_all_of_its_job(slurm, own_gpus):
    slurm.run("salloc", "--nodes=2", "--ntasks=4", "--gres=gpu:2", "--no-shell")
    [job] = slurm.jobs()
    # JupyterHub starts a notebook so.
    step = "srun", f"--jobid={job}", "--nodes=1", "--ntasks=1", "--cpus-per-task=1", "--cpu-bind=threads", "--overlap"
    name, value = own_gpus.removeprefix("--").split("=")
    variables = f"SLURM_{name.upper().replace('-', '_')}={value}", "SLURM_TRES_PER_TASK=cpu:1,gres:gpu:1"
    try:
        with slurm.kernel(shares_disk=True, prefix=[*step, "env", *variables]) as kernel:
            assert kernel.value("len(__import__('os').sched_getaffinity(0))") == 1
            kernel.ok(SEEN.format("nodes=2"))
            assert kernel.value("seen") == [(job, 2, "0,1")] * 2
    finally:
        slurm.run("scancel", job)
        wait_until(slurm.is_idle, 30)


def test_a_job_with_gpus_for_each_task_gives_our_one_task_all_of_them(kernel, slurm):
    slurm.run("salloc", "--nodes=2", "--ntasks-per-node=2", "--gpus-per-task=1", "--no-shell")
    [job] = slurm.jobs()
    try:
        kernel.ok(
            f"import os; os.environ.update(SLURM_JOB_ID={job!r}, SLURM_GPUS_PER_TASK='1', SLURM_GPUS_ON_NODE='2')"
        )
        kernel.ok(SEEN.format("nodes=2"))
        assert [gpus for _, _, gpus in kernel.value("seen")] == ["0,1"] * 2
    finally:
        slurm.run("scancel", job)


def test_a_kernel_in_a_one_node_job_can_ask_for_a_new_one(slurm):
    with slurm.kernel(shares_disk=True, prefix=["srun", "--ntasks=1", "--cpu-bind=threads"]) as kernel:
        [job] = slurm.jobs()
        kernel.fails(SEEN.format("nodes=2"), "UsageError", "more than the 1 node", "allocation=new")
        kernel.fails(SEEN.format("nodes=1 slurm=--exclusive"), "UsageError", "allocation=new")
        kernel.ok(SEEN.format("nodes=2 allocation=new slurm=--gres=gpu:2"))
        assert kernel.value("seen") == [(str(int(job) + 1), 1, "0,1")] * 2
    wait_until(slurm.is_idle, 30)


@pytest.mark.slow
def test_a_job_that_the_user_named_is_never_cancelled(kernel, slurm):
    slurm.run("salloc", "--nodes=2", "--no-shell")
    [job] = slurm.jobs()
    cell = kernel.start(WAITING.replace("nprocs=1", f"nprocs=1 slurm=--jobid={job}")).until_shown("ready", 2)
    rank = psutil.Process(int(re.search(r"ready (\d+)", cell.out)[1]))
    rank.parent().suspend()
    # Slurm will kill the frozen agent together with its guard, so neither can do this.
    shutil.rmtree(rank.environ()["XEUS_DISTRIBUTED_FOLDER"])
    kernel.interrupt(), kernel.interrupt()
    cell.finish()
    assert slurm.run("squeue", "--noheader", "--format=%T").split() == ["RUNNING"]
    slurm.run("scancel", job)


def test_what_slurm_refuses_is_shown(kernel):
    kernel.fails("%%distributed nodes=2 nprocs=1 slurm=--partition=missing\npass", "RankError", "invalid partition")
    kernel.fails("%%distributed nodes=2\npass", "RankError", "on node", "nprocs=auto")
    kernel.ok("import os; os.environ['PATH'] = '/nowhere'")
    kernel.fails("%%distributed nodes=2 nprocs=1\npass", "UsageError", "srun", "not on PATH")


def test_scancel_is_named(kernel, slurm):
    cell, _ = start_waiting(kernel)
    slurm.run("scancel", *slurm.jobs())
    assert cell.finish(30).ename == "RankError" and re.search("cancelled.*ON alpha", cell.reply["evalue"]), cell.text


@pytest.mark.slow
def test_the_time_limit_is_named_and_the_training_is_saved(kernel, slurm):
    cell = training.start(kernel, "ddp", ranks="nodes=2 nprocs=1")
    slurm.run("scontrol", "update", f"JobId={slurm.jobs()[0]}", "EndTime=now+2")
    # Slurm looks at time limits every half minute.
    assert cell.until(lambda cell: cell.idle, 120).finish().ename == "RankError", cell.text
    assert "time limit" in cell.reply["evalue"], cell.text
    kernel.restart()
    assert "autosaved" not in training.recover_and_check(kernel, training.digests_of("ddp"))


def test_a_warning_signal_reaches_the_ranks(kernel, slurm):
    cell = kernel.start("""
        %%distributed nodes=2 nprocs=1
        import signal, time
        got = []
        signal.signal(signal.SIGUSR1, lambda *_: got.append(1))
        print("ready")
        while not got:
            time.sleep(0.01)
        print("warned")
    """).until_shown("ready", 2)
    # This is what --signal=USR1@120 does when its time has come.
    slurm.run("scancel", "--signal=USR1", f"{slurm.jobs()[0]}.0")
    assert cell.finish(30).status == "ok" and cell.out.count("warned") == 2, cell.text


def test_a_killed_kernel_leaves_no_job_in_the_queue(kernel, slurm):
    kernel.start("%%distributed nodes=2 nprocs=1 slurm=--begin=now+600\npass").until_shown("is queued")
    os.kill(kernel.pid, signal.SIGKILL)
    wait_until(lambda: not slurm.jobs() and not kernel.processes() and not list(kernel.temp.glob("xdist-*")), 30)


def test_a_queued_background_job_gives_the_notebook_back_and_a_killed_supervisor_frees_its_nodes(kernel, slurm):
    job = "%%distributed nodes=2 nprocs=1 slurm=--exclusive background={}\nimport time\ntime.sleep(600)"
    kernel.ok(job.format("first"))
    (supervisor,) = jobs.supervisors(kernel)
    assert "is queued" in kernel.ok(job.format("second")).panel
    assert "has stopped" in kernel.ok("%distributed stop second").out
    wait_until(lambda: len(slurm.jobs()) == 1)
    supervisor.kill()
    jobs.wait_for_state(kernel, "first", "lost")


def test_a_queued_job_has_the_modules_of_its_start_at_their_own_paths(kernel, slurm):
    for name in ("mine", "late"):
        (kernel.folder / f"{name}.py").write_text("VALUE = 1")
    cell = kernel.start("""
        %%distributed nodes=2 nprocs=1 slurm=--begin=now+600 gather=seen
        import mine
        seen = mine.VALUE, __import__("la" + "te").VALUE, mine.__file__
    """).until_shown("is queued")
    for name in ("mine", "late"):
        (kernel.folder / f"{name}.py").write_text("VALUE = 22")
    slurm.run("scontrol", "update", f"JobId={slurm.jobs()[0]}", "StartTime=now")
    assert cell.finish().status == "ok", cell.text
    assert kernel.value("seen") == [(1, 1, str(kernel.folder / "mine.py"))] * 2


@pytest.mark.slow
def test_a_job_that_meets_its_time_limit_twice_ends_as_an_unbroken_one(kernel, slurm):
    # Slurm looks at time limits every half minute, so the ranks wait for it in the epoch that a file names.
    waits = "    sampler.set_epoch(epoch)\n    while os.path.exists(f'.probe/waits-{epoch}'):\n        time.sleep(0.1)"
    notebook, probe = NOTEBOOKS["ddp"], kernel.folder / ".probe"
    text = notebook.cell.replace("    sampler.set_epoch(epoch)", waits)
    cell = f"%%distributed nodes=2 nprocs=1 init=gloo gather=outcome OPTIONS\nimport time{text}"
    probe.mkdir()
    (kernel.folder / "probe.py").write_text(PROBE)
    kernel.ok(notebook.above)
    kernel.ok(cell.replace("OPTIONS", ""))
    unbroken, steps = kernel.value("outcome"), (probe / "steps").stat().st_size
    for epoch in (3, 7, None):
        kernel.restart()
        kernel.ok(notebook.above)
        (probe / f"waits-{epoch}").touch()
        kernel.ok(cell.replace("OPTIONS", f"{RESUME} background=long"))
        if epoch is not None:
            wait_until(lambda epoch=epoch: (probe / "steps").stat().st_size >= steps * (1 + epoch / 10))
            slurm.run("scontrol", "update", f"JobId={slurm.jobs()[0]}", "EndTime=now+2")
            assert "time limit" in kernel.run("%distributed attach long").text
            (probe / f"waits-{epoch}").unlink()
    assert "going on from step" in kernel.ok("%distributed attach long").text
    assert kernel.value("outcome") == unbroken and (probe / "steps").stat().st_size < 2.5 * steps
