"""`into=`: a cell inside a running job."""

import os
import signal

import pytest

from ..support import jobs
from ..support.jobs import WAIT_FOR, terminal
from ..support.kernel import Kernel, wait_until

LOOP = """
    %%distributed nprocs=2 background=loop gather=seen
    from xeus_distributed import report
    step, seen, is_done = 0, [], False
    while not is_done:
        step += 1
        seen.append(rate)
        time.sleep(0.001 * (1 + rank))
        report(step)
    print("left the loop")
"""

TRAINING = """
    %%distributed nprocs=2 init=gloo background=ddp pull=weights
    import torch
    import torch.distributed as dist
    from xeus_distributed import report
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4))
    wrapped = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    step, last = 0, None
    while step != last:
        optimizer.zero_grad()
        wrapped(torch.randn(8, 4) + rank).square().mean().backward()
        step += 1
        optimizer.step()
        if rank == 0:
            report(step)
    weights = [None, None]
    dist.all_gather_object(weights, model[0].weight.tolist())
"""


@pytest.fixture
def loop(kernel):
    kernel.ok(WAIT_FOR + "rate = 1")
    kernel.ok(LOOP)
    return kernel


@pytest.fixture(scope="module")
def training():
    """The tests share one job, and at the end it must have come to no harm."""
    with Kernel() as kernel:
        kernel.ok(TRAINING)
        yield kernel
        kernel.ok("%%distributed into=ddp\nlast = step + 5")
        assert all("pull" in line for line in kernel.ok("%distributed attach ddp").err.splitlines())
        assert kernel.value("weights[0] == weights[1]")


def test_it_changes_every_rank_at_the_same_step_and_its_output_is_its_own(loop):
    loop.ok("new_rate = 2")
    cell = loop.ok("%%distributed into=loop gather=step\nrate = new_rate\nprint('inside')\nrate")
    assert cell.lines == ["[rank 0] inside", "[rank 1] inside"] and "[ranks 0-1] 2" in cell.saved_text
    first, second = loop.value("step")
    loop.ok("new_rate = 3")
    loop.ok("%%distributed into=loop\nrate = new_rate")
    loop.ok("%%distributed into=loop\nis_done = True")
    assert loop.ok("%distributed attach loop").lines == ["[rank 0] left the loop", "[rank 1] left the loop"]
    zero, one = loop.value("seen")
    assert zero == one and zero.index(2) == first == second and zero[-1] == 3
    loop.fails("%%distributed into=loop\n1", "UsageError", "The job 'loop' is done")


def test_the_job_keeps_its_own_names_unless_they_are_pushed(loop):
    loop.ok("rate = 5")
    cell = loop.ok("%%distributed into=loop ranks=-1\nprint(rate)")
    assert cell.lines == ["[rank 1] 1"] and "push=rate" in cell.err
    assert loop.ok("%%distributed into=loop push=rate\nprint(rate)").lines == ["[rank 0] 5", "[rank 1] 5"]
    loop.ok("%%distributed into=loop\nmade_inside = rank")
    loop.fails("made_inside", "NameError", "into=loop pull=made_inside")
    loop.ok("made_inside = 'the notebook'")
    loop.ok("%%distributed into=loop ranks=1 pull=made_inside\npass")
    assert loop.value("made_inside") == 1


def test_no_error_harms_the_job(loop):
    for code, problem in [
        ("1 / rank", "ZeroDivisionError"),
        ("raise SystemExit(3)", "SystemExit"),
        ("raise KeyboardInterrupt", "KeyboardInterrupt"),
        ("nothing_of_the_kind", "NameError"),
    ]:
        loop.fails(f"%%distributed into=loop\n{code}", "RankError", problem)
    loop.fails("%%distributed into=loop pull=sene\npass", "RankError", "the nearest is `seen`")
    loop.fails("%%distributed into=loop ranks=2\npass", "RankError", "the last is 1")
    loop.fails("%%distributed into=loop timeout=0.5\nwait_for('never')", "RankError", "timed out")
    stuck = loop.start("%%distributed into=loop\nprint('stuck')\nwait_for('never')").until_shown("stuck", 2)
    loop.interrupt()
    assert stuck.finish().ename == "KeyboardInterrupt" and "wait_for('never')" in stuck.traceback
    asking = loop.start("%%distributed into=loop ranks=0\nprint(input('why'))", allow_stdin=True)
    assert loop.prompt()["prompt"] == "[rank 0] why"
    loop.client.input("because")
    assert asking.finish().out == "[rank 0] because\n"
    loop.ok("%%distributed into=loop\nis_done = True\nraise SystemExit")
    assert loop.ok("%distributed attach loop").err == ""


def test_a_job_without_steps_leaves_it_waiting_and_says_so(xkernel):
    xkernel.ok(WAIT_FOR)
    xkernel.ok("%%distributed nprocs=2 background=idle\nwait_for('end')")
    waiting = xkernel.start("%%distributed into=idle\nprint('ran')").until_shown("waiting for the next optimizer step")
    xkernel.interrupt()
    assert waiting.finish().ename == "KeyboardInterrupt" and "had not begun" in waiting.traceback
    waiting = xkernel.start("%%distributed into=idle\nprint('ran')").until_shown("waiting for the next optimizer step")
    (xkernel.folder / "end").touch()
    assert "did not run" in waiting.finish().traceback and waiting.out == ""
    xkernel.ok("%%distributed nprocs=1 background=sweep each=[1] as=item\nwait_for('never')")
    xkernel.fails("%%distributed into=sweep\n1", "UsageError", "is a sweep")


def test_it_reads_the_variables_of_the_training_function(xkernel):
    xkernel.ok("model, rate = 'the notebook', 1")
    xkernel.ok("""
        %%distributed nprocs=1 background=function
        import time, xeus_distributed
        def train():
            model, rate = ["trained"], 0.1
            while model:
                time.sleep(0.001)
                xeus_distributed.report()
        train()
    """)
    cell = xkernel.ok("%%distributed into=function pull=model\nrate = 2\nprint([one for one in 'a' if model])")
    assert xkernel.value("model") == ["trained"] and "changed the job's `rate` in `train`" in cell.err
    xkernel.ok("%%distributed into=function\nassert rate == 2\nmodel.clear()")
    xkernel.ok("%distributed attach function")


def test_a_killed_kernel_and_a_stop_of_the_job_end_it(xkernel):
    xkernel.ok(WAIT_FOR + "rate = 1")
    xkernel.ok(LOOP)
    stuck = "%%distributed into=loop\nprint('stuck')\nwait_for('never')"
    with Kernel(environment={"XDG_STATE_HOME": str(xkernel.state)}) as other:
        other.ok(WAIT_FOR)
        other.start(stuck).until_shown("stuck", 2)
        xkernel.fails("%%distributed into=loop\n1", "UsageError", "another into= cell")
        os.kill(other.pid, signal.SIGKILL)
        wait_until(lambda: xkernel.run("%%distributed into=loop\n1").status == "ok")
    cell = xkernel.start(stuck).until_shown("stuck", 2)
    assert "has stopped" in terminal(xkernel.state, "stop", "loop").stdout
    assert "ended while this cell ran" in cell.finish().traceback
    xkernel.fails("%distributed attach loop", "KeyboardInterrupt", "saved `seen`")


def test_a_killed_supervisor_ends_it(loop):
    cell = loop.start("%%distributed into=loop\nprint('stuck')\nwait_for('never')").until_shown("stuck", 2)
    jobs.supervisors(loop)[0].kill()
    assert "went away" in cell.finish().traceback


def test_ddp_is_met_at_one_step_though_only_rank_0_reports(training):
    for _ in range(20):
        training.ok("%%distributed into=ddp gather=at\nat = step, model[0].weight.tolist()")
        assert training.value("at[0] == at[1]")
    training.ok(
        "%%distributed into=ddp pull=model\noptimizer.param_groups[0]['lr'] = 0\nstill = model[0].weight.clone()"
    )
    training.ok(
        "%%distributed into=ddp\nassert torch.equal(still, model[0].weight)\noptimizer.param_groups[0]['lr'] = 0.01"
    )
    assert training.value("type(model).__name__") == "Sequential"


def test_collectives_work_and_one_that_not_all_reach_is_refused(training):
    reduce = "total = torch.ones(1)\ndist.all_reduce(total)\ndist.barrier()\nprint(total.item())"
    assert training.ok(f"%%distributed into=ddp\n{reduce}").lines == ["[rank 0] 2.0", "[rank 1] 2.0"]
    for options, code, problem in [
        ("", f"1 / rank\n{reduce}", "rank 0 has left this cell"),
        ("ranks=0", reduce, "ranks= leaves out rank 1"),
        ("ranks=0", "wrapped(torch.ones(2, 4))", "ranks= leaves out rank 1"),
        ("", "dist.all_reduce(torch.ones(1 + rank))", "where rank 1 calls allreduce(torch.float32 [2])"),
        ("", "dist.send(torch.ones(1), 1 - rank)", "only collectives"),
        ("timeout=1", f"import time\ntime.sleep(60 * rank)\n{reduce}", "timed out"),
    ]:
        training.fails(f"%%distributed into=ddp {options}\n{code}", "RankError", problem)


def test_ranks_meet_when_one_begins_to_report_only_after_the_cell_has_come(xkernel):
    xkernel.ok("""
        %%distributed nprocs=2 background=late
        import os, time, xeus_distributed
        while True:
            time.sleep(0.01)
            if rank == 0 or os.path.exists("begin"):
                xeus_distributed.report()
    """)
    cell = xkernel.start("%%distributed into=late\nprint('met')").until_shown("waiting for the next")
    (xkernel.folder / "begin").touch()
    assert cell.finish(60).lines == ["[rank 0] met", "[rank 1] met"]
