"""`restarts=`. notebooks/restarts.ipynb resumes from a checkpoint, and test_slurm.py restarts across nodes."""

import pytest

from ..support.jobs import AFTER_RANK_0

D = "%%distributed nprocs=2"
SETUP = """
    import os, time
    data = [1]
    def attempt():
        return int(os.environ["TORCHELASTIC_RESTART_COUNT"])
"""


@pytest.mark.parametrize(
    ("fault", "cause"), [("1 / 0", "ZeroDivisionError"), ("os.kill(os.getpid(), 9)", "died of SIGKILL")]
)
def test_all_ranks_start_again_with_the_same_names_and_a_new_rendezvous(kernel, fault, cause):
    kernel.ok(SETUP)
    cell = kernel.ok(f"""
        {D} restarts=3 gather=seen
        data.append(2)
        print("port", os.environ["MASTER_PORT"])
        if attempt() < 2 and rank == 1: {fault}
        if attempt() < 2: time.sleep(600)
        seen = data, attempt(), os.environ["TORCHELASTIC_MAX_RESTARTS"]
    """)
    assert kernel.value("seen") == [([1, 2], 2, "3")] * 2
    first, second, _ = cell.err.split("Starting all the ranks again")
    assert cause in first and cause in second and "(restart 2 of 3)" in cell.err
    assert len({line for line in cell.lines if line.startswith("[rank 1]")}) == 3
    assert "rank 1] port" in kernel.ok("%distributed logs").out
    kernel.fails("%distributed recover", "UsageError", "nothing has been saved")


def test_the_last_failure_is_the_error_and_an_earlier_value_is_not_shown(xkernel):
    xkernel.ok(SETUP)
    cell = xkernel.fails(f"{D} restarts=1\nraise ValueError(attempt())", "RankError")
    assert "ValueError: 0" in cell.err and "ValueError: 1" in cell.traceback
    code = f"{AFTER_RANK_0}if rank and not attempt(): 1 / 0\nNone if attempt() else 'stale'"
    assert "stale'" not in xkernel.ok(f"{D} restarts=1\n{code}").saved_text


def test_a_stop_or_a_timeout_is_never_followed_by_a_restart(xkernel):
    xkernel.ok(SETUP)
    cell = xkernel.start(f"{D} restarts=5\nprint('ready'); time.sleep(600)").until_shown("ready", 2)
    xkernel.interrupt()
    assert cell.finish().ename == "KeyboardInterrupt" and "again" not in cell.text
    assert "again" not in xkernel.fails(f"{D} restarts=5 timeout=1\ntime.sleep(600)", "RankError", "timed out").text


@pytest.mark.parametrize(("ending", "command"), [("1 / 0", "recover --earlier"), ("os.abort()", "recover")])
def test_a_short_last_attempt_does_not_cost_what_a_long_one_saved(xkernel, ending, command):
    xkernel.ok(SETUP)
    code = f"model = [attempt()]\nif attempt(): {ending}\ntime.sleep(2.5)\n1 / 0"
    xkernel.fails(f"{D} restarts=2 pull=model\n{code}", "RankError", f"%distributed {command}")
    assert "before a restart" in xkernel.ok(f"%distributed {command} model").out
    assert xkernel.value("model") == [0]
    xkernel.ok("%distributed recover --discard")


def test_ranks_of_one_template_each_get_their_cells_limit(xkernel):
    for limit in (1, 2, 2):
        check = f"assert os.environ['TORCHELASTIC_MAX_RESTARTS'] == '{limit}'"
        cell = xkernel.ok(f"{D} standby=on restarts={limit}\nimport psutil, os\n{check}")
        assert cell.err == ""


def test_what_cannot_be_restarted_is_refused_unless_it_is_only_a_default(xkernel):
    xkernel.ok("items = [1]")
    for options, fragment in (
        ("restarts=1 group=g", "group's variables"),
        ("restarts=1 each=items as=item", "cannot go with each="),
        ("restarts=-1", "from 1 to 1000, or 0"),
        ("--max-restarts 3", "did you mean restarts="),
    ):
        xkernel.fails(f"{D} {options}\npass", "UsageError", fragment)
    xkernel.ok("%distributed config restarts=2")
    for options in ("group=g", "each=items as=item", "restarts=0"):
        assert "again" not in xkernel.fails(f"{D} {options}\n1 / 0", "RankError").text
    xkernel.ok(f"{D}\npass")
    assert "--max-restarts=2" in xkernel.ok("%distributed export -f again.py").out
