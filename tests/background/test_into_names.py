"""Whose names a cell with `into=` reads and assigns."""

import textwrap

import pytest

from ..support.jobs import WAIT_FOR
from ..support.kernel import wait_until

JOB = """
    %%distributed nprocs=1 background=job restarts=1 pull=view
    import itertools, os, time, xeus_distributed
    name = file = error = json = part = log = rate = gone = "job"
    count, is_done, hooks, batches = 0, False, [], itertools.count()
    def seen():
        return name, file, error, json, part, log, max(1, 2), globals().get("fresh")
    def current_rate():
        return rate
    while not is_done:
        time.sleep(0.001)
        for hook in hooks:
            hook()
        assert rate != "fail"
        xeus_distributed.report()
    view = seen()
"""
UNTOUCHED = ("job",) * 6 + (2, None)

TRAINING_FILE = """
import time, weakref, xeus_distributed, config
WARMUP = 1
class Batch: pass
def one_step(rate, rates):
    rates.append(rate)
    xeus_distributed.report()
def fit(rate):
    given = locals()
    optimizer, rates, is_done = {"lr": 1}, [], False
    while not is_done:
        batch = Batch()
        last = weakref.ref(batch)
        one_step(rate, rates)
        del batch
        assert last() is None, "a step's value was kept alive"
        time.sleep(0.001)
    one_step(rate, rates)
    return given, optimizer, rates[-1], WARMUP, config.OPTIONS
"""


def inside(kernel, code, options=""):
    return kernel.ok(f"%%distributed into=job {options}\n{textwrap.dedent(code)}")


@pytest.fixture
def job(xkernel):
    xkernel.ok(JOB)
    return xkernel


def test_targets_new_names_and_sent_names_are_the_cells_own(job):
    job.ok("from builtins import min as max\ndef from_notebook():\n    return name, fresh, rate, max(1, 2)")
    cell = inside(
        job,
        f"""
        import json.decoder, pickle
        from math import *
        for name, *_ in [("Cell",)]:
            name = name.lower()
        with open(os.devnull) as file:
            pass
        try:
            1 / 0
        except ZeroDivisionError as error:
            assert error.args
        match [5]:
            case [part]:
                pass
        fresh = 1
        class Local:
            values = name, fresh, rate, max(1, 2)
            def method(self):
                return name, fresh, rate, max(1, 2)
        own = [Local.values, Local().method(), from_notebook(), next((name, fresh, rate, max(1, 2)) for _ in "a")]
        assert set(own) == {{("cell", 1, "job", 1)}} and eval("name, rate") == ("cell", "job")
        assert type(pickle.loads(pickle.dumps(Local()))) is Local
        assert json.decoder and file.closed and part == 5 and log(1) == 0 and seen() == {UNTOUCHED}
        %timeit -q -n1 -r1 [name.upper() + rate for _ in range(fresh)]
        """,
        "pull=part,Local",
    )
    assert "changed" not in cell.err and job.value("part, Local.values[0]") == (5, "cell")
    inside(job, "assert (name, fresh) == ('job', 1)\nis_done = True")
    job.ok("%distributed attach job")
    assert job.value("view") == UNTOUCHED


def test_every_kind_of_assignment_counts_at_once_and_is_named(job):
    job.ok("def set_rate(value):\n    global rate\n    rate = value")
    for code, changed in [
        ("rate = 1\nassert current_rate() == 1", "`rate`"),
        ("rate += 1\nassert current_rate() == 2", "`rate`"),
        ("[rate := one for one in [3]]\nassert current_rate() == 3", "`rate`"),
        ("set_rate(4)\nassert current_rate() == 4", "`rate`"),
        ("for rate in [0]:\n    pass\nrate = 5\nassert current_rate() == 5", "`rate`"),
        ("globals()['rate'] = 6\nassert current_rate() == 6", "`rate`"),
        ("def name(): pass\nclass file: pass\nassert seen()[:2] == (name, file)", "`name`, `file`"),
        ("del gone\nassert 'gone' not in seen.__globals__", "`gone`"),
    ]:
        assert inside(job, code).err == f"[distributed] this cell changed the job's {changed}\n"
    job.fails("%%distributed into=job\ncount = 1\n1 / 0", "RankError", "changed the job's `count`")
    assert "`batches` is an iterator of the job" in inside(job, "next(batches)").err


def test_a_function_that_the_job_is_given_keeps_its_names_and_can_assign_the_jobs(job):
    job.ok("limit = 3")
    inside(
        job,
        """
        from math import log
        is_armed = False
        def stop():
            global is_done
            if log(limit) > 1 and is_armed:
                is_done = True
        hooks.append(stop)
        seen = lambda: lambda: limit
        """,
    )
    job.ok("limit = 1")
    inside(job, "assert limit == 1")
    inside(job, "is_armed = True")
    assert job.ok("%distributed attach job").err == "" and job.value("view()") == 3


def test_the_later_of_the_notebook_and_a_cell_gives_a_name_its_value(job):
    job.ok("score = 'old'")
    inside(job, "score = 'inside'")
    inside(job, "assert score == 'inside'", "gather=score")
    job.ok("score = 'new'")
    inside(job, "assert score == 'new'")


def test_a_restart_says_what_it_undoes(job):
    inside(job, "count = 5")
    inside(job, "rate = 'fail'")
    wait_until(lambda: job.run("%%distributed into=job\nassert count == 0\nis_done = True").status == "ok", 60)
    assert "undoes what into= cells changed: `count`, `rate`, and whatever" in job.ok("%distributed attach job").err


def test_a_function_in_a_file_has_its_variables_read_and_assigned_and_is_not_disturbed(xkernel):
    (xkernel.folder / "training.py").write_text(TRAINING_FILE)
    (xkernel.folder / "config.py").write_text("OPTIONS = {'a': 1}")
    xkernel.ok(WAIT_FOR + "from config import OPTIONS\noptimizer = {'lr': 'old'}")
    xkernel.ok("%%distributed nprocs=1 background=job pull=result\nfrom training import fit\nresult = fit(0.1)")
    inside(xkernel, "pass")
    cell = inside(xkernel, "optimizer['lr'] = OPTIONS['a'] = WARMUP = 2\nrate = 0.5\n(lambda: type(batch))()")
    assert "changed the job's `training.WARMUP`, `rate` in `one_step`, `rate` in `fit`\n" in cell.err
    xkernel.fails("%%distributed into=job\ndel rates", "RankError", "NameError")
    inside(xkernel, "is_done = True")
    xkernel.ok("%distributed attach job")
    assert xkernel.value("result") == ({"rate": 0.1}, {"lr": 2}, 0.5, 2, {"a": 2})


def test_changing_a_copy_never_looks_like_changing_the_job(xkernel):
    xkernel.ok("options, history, scale = {'lr': 1}, [], [2]")
    xkernel.ok("""
        %%distributed nprocs=1 background=job
        import time, types, xeus_distributed
        runner = types.SimpleNamespace(options={"lr": 1})
        while True:
            time.sleep(0.001)
            xeus_distributed.report()
    """)
    xkernel.fails("%%distributed into=job\noptions['lr'] = 2", "RankError", "only a copy", "is `runner.options`")
    assert "only a copy of the notebook's `history`" in inside(xkernel, "history.append(1)").err
    assert inside(xkernel, "history.append(scale[0])", "pull=history").err == "" and xkernel.value("history") == [2]
    assert inside(xkernel, "options['lr'] = 2\nrunner.options = options").err == ""
