"""`background=`, `attach`, `stop`, `forget` and the terminal's commands."""

import json
import os
import signal

import pytest

from ..support import jobs
from ..support.jobs import WAIT_FOR, rows, terminal, wait_for_state
from ..support.kernel import MOCKS, Kernel, is_gone, wait_until

JOB = """
    %%distributed nprocs=2 background=train gather=answer
    print("begun")
    wait_for("go")
    print("ended")
    answer = base + rank
"""


@pytest.fixture(autouse=True)
def closed_gate(request):
    """Kernels are shared, and so are their folders."""
    for name in {"kernel", "xkernel", "own_kernel"}.intersection(request.fixturenames):
        kernel = request.getfixturevalue(name)
        (kernel.folder / "go").unlink(missing_ok=True)
        kernel.ok(WAIT_FOR + "base = 10")


def panels_since(kernel, cell, seen):
    """A panel's updates have whichever parent the kernel gives them, so they are found by their id."""
    (panel_id,) = {one["transient"]["display_id"] for one in cell.of_type("display_data")}
    kernel.pump()
    return [one["data"]["text/plain"] for one in kernel.updates[seen:] if one["transient"]["display_id"] == panel_id]


def test_the_cell_returns_and_its_panel_goes_on_in_place_while_other_cells_run(kernel):
    seen = len(kernel.updates)
    cell = kernel.ok("""
        %%distributed nprocs=2 background=train
        print("<b>begun</b>")
        wait_for("go")
        print("50%|#####", end="\\r")
        wait_for("stay")
    """)
    assert "Background job 'train'" in cell.panel and cell.out == ""
    other = kernel.start("%%distributed nprocs=1\nopen('go', 'w').close()\nwait_for('stay')\nprint('other')")
    wait_until(lambda: "[rank 1] 50%|#####" in "".join(panels_since(kernel, cell, seen)), 30)
    (kernel.folder / "stay").touch()
    assert other.finish().text == "[rank 0] other\n" and "train" not in other.saved_text
    wait_until(lambda: "'train' is done" in "".join(panels_since(kernel, cell, seen)), 30)
    assert "[rank 0] <b>begun</b>" in panels_since(kernel, cell, seen)[-1]
    assert "&lt;b&gt;begun" in str(kernel.updates[seen:])
    (kernel.folder / "stay").unlink()


def test_a_job_outlives_a_restart_and_a_kill_and_is_bound_only_by_attach(own_kernel):
    kernel = own_kernel
    kernel.ok(JOB)
    kernel.manager.restart_kernel(now=False)
    kernel.restart()
    assert " running " in rows(kernel)["train"]
    attached = kernel.start("%distributed attach train").until_shown("begun", 2)
    kernel.interrupt()
    assert attached.finish().ename == "KeyboardInterrupt" and "detached" in attached.traceback
    (kernel.folder / "go").touch()
    assert "results wait for attach" in wait_for_state(kernel, "train", "done")
    jobs.wait_until_nothing_is_left(kernel)
    kernel.fails("answer", "NameError")
    cell = kernel.ok("%distributed attach train")
    assert cell.lines == ["[rank 0] begun", "[rank 0] ended", "[rank 1] begun", "[rank 1] ended"]
    assert kernel.value("answer") == [10, 11] and "2 ranks: 2 done" in cell.panel
    assert "ended" in kernel.ok("%distributed logs 1").out
    assert "results collected" in rows(kernel)["train"]
    assert list(kernel.temp.glob("xdist-*/socket")) == []


def test_two_kernels_attach_at_once(xkernel):
    xkernel.ok(JOB)
    with Kernel("ipykernel", environment={"XDG_STATE_HOME": str(xkernel.state)}) as other:
        cells = [one.start("%distributed attach train").until_shown("begun", 2) for one in (xkernel, other)]
        (xkernel.folder / "go").touch()
        assert [cell.finish().out.count("ended") for cell in cells] == [2, 2]
        assert xkernel.value("answer") == other.value("answer") == [10, 11]


def test_the_same_cell_attaches_and_another_is_refused(kernel):
    kernel.ok(JOB)
    kernel.fails(JOB.replace("base +", "base -"), "UsageError", "another cell's job is running as 'train'")
    kernel.ok("base = 20")
    kernel.fails(JOB, "UsageError", "other values of `base`", "%distributed attach train", "%distributed stop train")
    kernel.ok("del base")
    again = kernel.start(JOB).until_shown("begun", 2).until_shown("so it attaches")
    assert "so it attaches" in again.err and len(jobs.supervisors(kernel)) == 1
    (kernel.folder / "go").touch()
    assert again.finish().status == "ok" and kernel.value("answer") == [10, 11]


INPUTS = """
    import argparse, dataclasses, functools, os, time, numpy, pandas, torch, settings
    @dataclasses.dataclass
    class Config:
        rate: float
        secret: str = dataclasses.field(repr=False, default="a")
    class Opaque:
        limit = 1
    def scaled(value, factor=2):
        return value * factor
    config, opaque, arguments = Config(0.1), Opaque(), argparse.Namespace(rate=0.1, activation=lambda one: one)
    opaque.rate, opaque.itself, table = 0.1, opaque, {"words": {"a", "b", "c"}, "inner": {"rate": 0.1}}
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Dropout(0.1))
    optimizer = torch.optim.Adam(model.parameters(), 0.1)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 5)
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(torch.arange(5000.0)), 8, shuffle=True)
    array, frame = numpy.arange(5000.0), pandas.DataFrame({"a": [1, 2], "b": ["x", "y"]})
    bound, items, flag, token = functools.partial(scaled, 1), [1, 2], "a", "hunter2"
    os.environ["MODE"], settings.RATE = "a", 0.1
"""
WITH_INPUTS = """
    %%distributed nprocs=1 background=train each=items as=item args={flag} env=TOKEN={token}
    print("begun", os.environ["MODE"])
    while not os.path.exists("never"):
        time.sleep(0.1)
    config, opaque, arguments, table, model, optimizer, scheduler, loader, array, frame, bound, scaled, settings, token
"""


@pytest.mark.slow
def test_the_same_cell_attaches_after_run_all_and_is_refused_with_any_other_input():
    def attaches():
        cell = kernel.start(WITH_INPUTS).until_shown("begun")
        kernel.interrupt()
        assert "detached" in cell.finish().traceback
        return cell

    with Kernel() as kernel:
        (kernel.folder / "settings.py").write_text("RATE = 0.1")
        kernel.ok(INPUTS)
        kernel.ok(WITH_INPUTS)
        kernel.restart()
        kernel.ok(INPUTS)
        assert "other weights in `model`" in attaches().err
        for change, named in [
            ("config.secret = 'b'", "`config`"),
            ("opaque.rate = 0.2", "`opaque`"),
            ("Opaque.limit = 2", "`Opaque`, `opaque`"),
            ("arguments.rate = 0.2", "`arguments`"),
            ("arguments.activation = lambda one: -one", "`arguments`"),
            ("table['inner']['rate'] = 0.2", "`table`"),
            ("optimizer.param_groups[0]['lr'] = 0.2", "`optimizer`, `scheduler`"),
            ("model[1].p = 0.2", "`model`"),
            ("loader.dataset.tensors[0][2500] = 0", "`loader`"),
            ("array[2500] = 0", "`array`"),
            ("frame.loc[1, 'b'] = 'z'", "`frame`"),
            ("def scaled(value, factor=2):\n    return value + factor", "`scaled`"),
            ("scaled.__defaults__ = (3,)", "`scaled`, `bound`"),
            ("settings.RATE = 0.2", "`settings`, the setting `settings.RATE`"),
            ("items[1] = 3", "the sweep's items"),
            ("flag = 'b'", "args="),
            ("token = 'other'", "`token`, env="),
            ("os.environ['MODE'] = 'b'", "the environment"),
        ]:
            kernel.ok(change)
            kernel.fails(WITH_INPUTS, "UsageError", f"other values of {named}. ")
            kernel.ok(INPUTS)
        attaches()
        kernel.ok("%distributed stop train\n%distributed forget train\ntorch.manual_seed(1)")
        kernel.ok(WITH_INPUTS)
        kernel.ok("torch.manual_seed(2)")
        kernel.fails(WITH_INPUTS, "UsageError", "other values of torch's seed. ")
        jobs.end_all_jobs(kernel)


def test_a_jobs_digests_cannot_be_matched_without_the_users_key(xkernel):
    def digests(kernel):
        kernel.ok(f"import os\nos.chdir({str(xkernel.folder)!r})\npin = '1234'")
        kernel.ok("%%distributed nprocs=1 background=train env=PIN={pin}\npin")
        notes = json.loads(json.loads((jobs.folder_of(kernel, "train") / "job.json").read_text())["job"]["notes"])
        return {notes["cell"], notes["inputs"]["`pin`"], notes["options"]["env="]}

    with Kernel() as stranger:
        assert digests(xkernel).isdisjoint(digests(stranger))
        jobs.end_all_jobs(stranger)
    assert (xkernel.state / "xeus-distributed.key").stat().st_mode & 0o777 == 0o600


def test_results_that_nobody_has_collected_are_not_overwritten(kernel):
    (kernel.folder / "go").touch()
    kernel.ok(JOB)
    wait_for_state(kernel, "train", "done")
    kernel.fails("answer", "NameError", "%distributed attach train")
    kernel.ok("base = 20")
    kernel.ok(JOB)
    kernel.ok("%distributed attach train.1\nassert answer == [10, 11]\n%distributed forget train.1")
    kernel.ok("%distributed attach background=train")
    assert kernel.value("answer") == [20, 21]
    kernel.ok("%distributed forget train")
    assert kernel.ok("%distributed jobs").out == f"No background jobs in {kernel.state}/xeus-distributed.\n"
    assert [one.name for one in (kernel.state / "xeus-distributed").iterdir()] == [".lock"]


DEFINITIONS = """
    SCALE = 3
    def scaled(value):
        return value * SCALE
    class Base:
        def twice(self):
            return 2 * scaled(self.value)
    class Net(Base):
        def __init__(self, value):
            super().__init__()
            self.value = value
"""


def test_results_load_whether_or_not_the_kernel_has_their_classes(xkernel):
    xkernel.ok(DEFINITIONS)
    xkernel.ok("%%distributed nprocs=1 background=net pull=net\nnet = Net(7)")
    xkernel.ok("%distributed attach net\nassert type(net) is Net")
    with Kernel(environment={"XDG_STATE_HOME": str(xkernel.state)}) as new:
        new.ok("%distributed attach net\nassert net.twice() == 42")
        new.ok(DEFINITIONS + "    # A comment changes nothing.")
        new.ok("%distributed attach net\nimport pickle\nassert type(pickle.loads(pickle.dumps(net))) is Net")
    with Kernel(environment={"XDG_STATE_HOME": str(xkernel.state)}) as new:
        new.ok(DEFINITIONS.replace("2 * scaled", "5 * scaled"))
        new.ok("%distributed attach net\nassert net.twice() == 42 and Net(7).twice() == 105")


def test_attach_says_where_the_results_code_sees_another_value_than_in_the_job(xkernel):
    code = """
        from math import floor as rounded
        SCALE, LIMIT, OPTIONS = 2, 5, {"sizes": [1], "kind": object()}
        class Net:
            def __call__(self, limit=LIMIT):
                return rounded(SCALE * OPTIONS["sizes"][0])
    """
    xkernel.ok(code)
    xkernel.ok("%%distributed nprocs=1 background=net pull=net\nnet = Net()")
    with Kernel(environment={"XDG_STATE_HOME": str(xkernel.state)}) as new:
        new.ok(code)
        assert new.ok("%distributed attach net").err == ""
        for old, changed, named in [
            ("= 2,", "= 3,", "reads `SCALE`"),
            ("[1]", "[4]", "reads `OPTIONS`"),
            ("floor", "ceil", "reads `rounded`"),
            ("5", "6", "the notebook's `Net.__call__`"),
        ]:
            new.ok(code.replace(old, changed))
            (line,) = new.ok("%distributed attach net").err.splitlines()
            assert named in line
        new.ok("SCALE = 3\ndel SCALE, Net\n%distributed attach net\nassert net() == 2")


def test_results_that_cannot_load_here_stay_protected(xkernel):
    (xkernel.folder / "own_module.py").write_text("class Thing: pass")
    start = "%%distributed nprocs=1 background=thing pull=thing\nimport own_module\nthing = own_module.Thing()"
    xkernel.ok(start)
    with Kernel(environment={"XDG_STATE_HOME": str(xkernel.state)}) as elsewhere:
        elsewhere.fails("%distributed attach thing", "RankError", "own_module")
    assert "results wait" in rows(xkernel)["thing"]


def test_attach_raises_the_jobs_error_and_keeps_what_was_saved(kernel):
    kernel.ok(
        "%%distributed nprocs=2 background=bad pull=work\nwork = [1]\nwait_for('go')\n1 / (1 - rank)\nwait_for('never')"
    )
    (kernel.folder / "go").touch()
    assert "rank 1 failed: ZeroDivisionError" in wait_for_state(kernel, "bad", "failed")
    kernel.fails("%distributed attach bad", "RankError", "1 / (1 - rank)", "%distributed recover")
    assert kernel.value("__import__('sys').last_value.rank") == 1
    kernel.ok("%distributed recover\nassert work == [1]")


def test_a_job_that_cannot_begin_fails_its_own_cell(xkernel):
    xkernel.ok("class Fragile:\n    def __reduce__(self):\n        return int, ('x',)\nfragile = Fragile()")
    xkernel.fails("%%distributed nprocs=2 background=bad\nfragile", "RankError", "`fragile` could not be rebuilt")
    xkernel.fails("%%distributed nprocs=1 background=other logs=/proc/none\n1", "UsageError", "cannot keep logs")
    xkernel.ok("%%distributed nprocs=1 background=bad\ninput()")
    xkernel.fails("%distributed attach bad", "RankError", "takes no input")
    assert list(rows(xkernel)) == ["bad", "bad.1"]


def test_stop_gives_the_ranks_their_grace_and_a_bare_stop_spares_jobs(kernel):
    kernel.ok("""
        %%distributed nprocs=2 background=train pull=steps logs=kept
        steps = 0
        try:
            print("ready")
            wait_for("never")
        except KeyboardInterrupt:
            steps = 5
    """)
    wait_until(lambda: terminal(kernel.state, "logs", "train").stdout.count("ready") == 2)
    kernel.ok("%%distributed nprocs=1 group=train\n1")
    assert "group 'train'" in kernel.ok("%distributed stop train").out
    kernel.ok("%distributed stop")
    kernel.fails("%distributed forget train", "UsageError", "is running")
    assert kernel.ok("%distributed stop train").out == "The job 'train' has stopped: results wait for attach.\n"
    kernel.fails("%distributed attach train", "KeyboardInterrupt", "was stopped", "results are bound")
    assert kernel.value("steps") == 5 and (kernel.folder / "kept" / "rank-1.stdout").read_text() == "ready\n"


def test_logs_hold_the_last_lines_of_a_job_that_ends_while_they_are_written(tmp_path):
    (hold := tmp_path / "hold").touch()
    with Kernel(environment={"LD_PRELOAD": str(MOCKS / "libslow_disk.so"), "MOCK_HOLD": str(hold)}) as kernel:
        kernel.ok(WAIT_FOR)
        kernel.ok("""
            %%distributed nprocs=1 background=train logs=kept
            wait_for("begin")
            os.write(1, b"slow\\n")
            wait_for("go")
            print("last")
        """)
        # Only now, since the cell returns when the job's start has been written.
        (kernel.folder / "begin").touch()
        log = kernel.folder / "kept" / "rank-0.stdout"
        wait_until(lambda: log.read_text() == "slow\n")
        (kernel.folder / "go").touch()
        wait_until(lambda: not any(one.children() for one in jobs.supervisors(kernel)))
        assert log.read_text() == "slow\n"
        hold.unlink()
        jobs.wait_until_nothing_is_left(kernel)
        assert log.read_text() == "slow\nlast\n"


def test_an_interrupt_during_stop_cuts_the_grace_short(xkernel):
    xkernel.ok("""
        %%distributed nprocs=1 background=slow grace=600
        try:
            print("ready")
            wait_for("never")
        finally:
            wait_for("never")
    """)
    wait_until(lambda: "ready" in terminal(xkernel.state, "logs", "slow").stdout)
    stopping = xkernel.start("%distributed stop slow").until_shown("Interrupt this to hurry")
    xkernel.interrupt()
    assert "has stopped" in stopping.finish(30).out


def test_the_terminal_lists_prints_and_stops(xkernel):
    xkernel.ok("""
        %%distributed nprocs=2 background=train show=0 pull=base
        print("begun", end="")
        display(base)
        wait_for('never')
    """)
    assert " running " in terminal(xkernel.state, "jobs").stdout
    expected = ["[rank 0] 10", "[rank 0] begun", "[rank 1] 10", "[rank 1] begun"]
    wait_until(lambda: sorted(terminal(xkernel.state, "logs", "train").stdout.splitlines()) == expected)
    assert "has stopped" in terminal(xkernel.state, "stop", "train").stdout
    assert "wait_for('never')" in terminal(xkernel.state, "logs", "--follow", "train").stderr
    missing = terminal(xkernel.state, "logs", "trian")
    assert missing.returncode == 1 and "did you mean train?" in missing.stderr
    assert terminal(xkernel.state, "forget", "train").returncode == 0 and rows(xkernel) == {}


def test_a_shutdown_of_the_machine_is_a_stop(xkernel):
    xkernel.ok(
        "%%distributed nprocs=1 background=train pull=base\nbase += 1\nopen('go', 'w').close()\nwait_for('never')"
    )
    wait_until((xkernel.folder / "go").exists)
    jobs.supervisors(xkernel)[0].terminate()
    xkernel.fails("%distributed attach train", "KeyboardInterrupt", "was stopped")
    xkernel.ok("%distributed recover\nassert base == 11")


def test_a_sweep_whose_supervisor_is_killed_is_lost_but_keeps_its_finished_trials(kernel):
    kernel.ok("""
        %%distributed nprocs=1 background=sweep each=range(4) as=item gather=square
        print(os.getpid())
        wait_for("go" if item == 2 else ".")
        square = item * item
    """)
    wait_until(lambda: len(list(jobs.folder_of(kernel, "sweep").glob("saves/save.*"))) == 2, 30)
    pid = int(wait_until(lambda: terminal(kernel.state, "logs", "sweep").stdout.partition("[trial 2] ")[2]))
    attached = kernel.start("%distributed attach sweep").until_shown("[trial 2]")
    os.kill(jobs.supervisors(kernel)[0].pid, signal.SIGKILL)
    assert attached.finish().ename == "RankError" and "is lost" in attached.traceback
    assert kernel.value("square[:2], [type(one).__name__ for one in square[2:]]") == ([0, 1], ["RankError"] * 2)
    wait_until(lambda: is_gone(pid))
    assert "lost" in wait_for_state(kernel, "sweep", "lost") and "is lost" in kernel.ok("%distributed stop sweep").out


def test_restarts_work_after_the_kernel_is_gone(xkernel):
    # The job gets the TMPDIR of the kernel that stays, and so is not ended with the other.
    with Kernel(environment={"XDG_STATE_HOME": str(xkernel.state), "TMPDIR": str(xkernel.temp)}) as first:
        first.ok(WAIT_FOR + f"data = list(range(1000))\nos.chdir({str(xkernel.folder)!r})")
        first.ok("""
            %%distributed nprocs=2 background=train restarts=1 gather=total
            wait_for("go")
            assert rank == 0 or os.environ["TORCHELASTIC_RESTART_COUNT"] == "1", "first try"
            total = sum(data)
        """)
    (xkernel.folder / "go").touch()
    assert "first try" in xkernel.ok("%distributed attach train").err
    assert xkernel.value("total") == [499500] * 2


@pytest.mark.parametrize(
    ("code", "problem"),
    [
        *(
            (f"%%distributed background={name}\n1", "expected a name")
            for name in ("../x", "a/b", ".x", "-x", "x" * 65, "'a b'")
        ),
        ("%%distributed background=x group=g\n1", "cannot go with group="),
        ("%%distributed background=x setup=s\n1", "cannot go with setup="),
        ("%%distributed background=x into=y\n1", "cannot go with into="),
        ("%%distributed into=y nprocs=2\n1", "nprocs= cannot go with into="),
        ("%%distributed into=y\n1", "there is no job 'y'"),
        ("%distributed config background=x", "cannot be a default"),
        ("%distributed attach", "needs a job's name"),
        ("%distributed attach ..", "there is no job '..'"),
        ("%distributed forget ../xeus-distributed", "there is no job"),
        ("%distributed stop nobody", "there is no group 'nobody'"),
    ],
)
def test_bad_input_is_refused_and_starts_nothing(xkernel, code, problem):
    xkernel.fails(code, "UsageError", problem)
    assert rows(xkernel) == {}


def test_defaults_for_other_cells_do_not_get_in_the_way(xkernel):
    xkernel.ok("%distributed config nprocs=2 group=g ranks=0 restarts=1 env=SECRET=hunter2")
    xkernel.ok("%%distributed background=läuft-0.1 gather=secret\nsecret = os.environ['SECRET']")
    xkernel.ok("%distributed attach läuft-0.1\nassert secret == ['hunter2'] * 2")
    assert "hunter2" not in (jobs.folder_of(xkernel, "läuft-0.1") / "job.json").read_text()


def test_a_cell_that_shares_a_gpu_with_a_job_is_told():
    with Kernel(environment={"LD_PRELOAD": str(MOCKS / "libnvidia-ml.so.1"), "MOCK_GPUS": "aaa"}) as kernel:
        kernel.ok(WAIT_FOR + "os.environ.pop('CUDA_VISIBLE_DEVICES', None)")
        kernel.ok("%%distributed background=train gpus=1\nwait_for('go')")
        assert "shares GPU 1 with the background job 'train'" in kernel.ok("%%distributed\npass").err
        assert kernel.ok("%%distributed gpus=0,2\npass").err == ""
        (kernel.folder / "go").touch()
        kernel.ok("%distributed attach train")
        assert kernel.ok("%%distributed\npass").err == ""
