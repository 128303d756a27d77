"""Functions that run on ranks with resume=on, and how their calls are told apart."""

import textwrap

import pytest

from .notebooks import MODEL, PLAIN

pytestmark = pytest.mark.recovery


def test_a_function_goes_on(sessions):
    above = MODEL + textwrap.dedent("""
        import xeus_distributed
        def train(turns):
            for turn in range(turns):
                step()
            return digests(model=model)
    """)
    call = "xeus_distributed.distributed(nprocs=1, {})(train)(5)"
    outcomes = []
    for options in ("", "resume=True, stop_after=1e-9", "resume=True"):
        sessions.forget()
        sessions.kernel.ok(f"{above}\noutcome = {call.format(options)}")
        outcomes.append(sessions.kernel.value("outcome"))
    assert outcomes[0] == outcomes[2] != outcomes[1] and sessions.steps == 5 + 2 + 4


def test_a_functions_arguments_tell_its_calls_apart(sessions):
    above = f"""{MODEL}
import xeus_distributed
@xeus_distributed.distributed(nprocs=1, resume=True)
def train(scale, turns=3):
    for turn in range(turns):
        step(X * scale)
    assert os.path.exists(".probe/go") or scale != 2
    return digests(model=model)["model"]
"""

    def run(calls):
        sessions.forget()
        sessions.kernel.ok(above)
        return sessions.kernel.run(f"outcome = {calls}")

    assert "AssertionError" in run("train(1), train(2)").text
    (sessions.folder / ".probe" / "go").touch()
    assert "there is no earlier run" in run("train(3)").text
    assert "`X`" in run("(X := X + 1), train(2)").text
    assert run("train(1), train(2), train(3)").status == "ok" and sessions.steps == 9
    outcome = sessions.kernel.value("outcome")
    assert run("train(3), train(2), train(1)").status == "ok" and sessions.steps == 9
    assert sessions.kernel.value("outcome") == outcome[::-1] and len(set(outcome)) == 3
    above = above.replace("scale != 2", "scale < 9")
    assert "has changed: the code of `train`" in run("train(1)").text
    above = above.replace("resume=True", "resume='always'")
    assert run("train(1), train(2), train(3), train(4)").status == "ok" and sessions.steps == 12
    assert sessions.kernel.value("outcome")[:3] == outcome


REPLICATE = f"""{MODEL}
import xeus_distributed
@xeus_distributed.distributed(nprocs=1, resume=True)
def replicate():
    for turn in range(2):
        step()
        drawn = os.urandom(4).hex()
    return drawn
"""


def test_equal_calls_of_one_cell_are_taken_over_in_their_order(sessions):
    cell = f"{REPLICATE}outcome = [replicate() for _ in range(3)]"
    outcomes = []
    for _ in range(2):
        sessions.forget()
        sessions.kernel.ok(cell)
        outcomes.append(sessions.kernel.value("outcome"))
    assert outcomes[0] == outcomes[1] and len(set(outcomes[0])) == 3 and sessions.steps == 6


def test_equal_calls_of_two_cells_each_take_their_own_work_over(sessions):
    outcomes = []
    for _ in range(2):
        sessions.forget()
        for cell in (REPLICATE, "first = replicate()", "second = replicate()"):
            sessions.kernel.ok(cell)
        outcomes.append(sessions.kernel.value("first, second"))
    assert outcomes[0] == outcomes[1] and len(set(outcomes[0])) == 2 and sessions.steps == 4
    assert "trains again" in sessions.kernel.ok("second = replicate()").text and sessions.steps == 6


def test_always_takes_the_work_that_fits_best(sessions):
    cell = PLAIN._replace(cell="for turn in range(turns):\n    step()\noutcome = turn, bool(run_name)")
    for session in "ab":
        sessions.forget()
        sessions.kernel.ok(f"{MODEL}run_name = {session!r}")
        for turns in (2, 3):
            sessions.kernel.ok(f"turns = {turns}")
            assert sessions.run(cell, "resume=always", runs_above=False).outcome == (turns - 1, True)
    assert sessions.steps == 5


def test_a_function_of_a_module_goes_on(sessions):
    module = f"""{MODEL}
import xeus_distributed
@xeus_distributed.distributed(nprocs=1, resume=True, stop_after=1e-9 if os.path.exists(".probe/stop") else 1)
def train():
    for turn in range(5):
        step()
    return turn
"""
    (sessions.folder / "phases.py").write_text(module)
    (sessions.folder / ".probe" / "stop").touch()
    for last_turn in (1, 4):
        sessions.forget()
        sessions.kernel.ok("import sys; sys.modules.pop('phases', None)\nimport phases\noutcome = phases.train()")
        (sessions.folder / ".probe" / "stop").unlink(missing_ok=True)
        assert sessions.kernel.value("outcome") == last_turn
    assert sessions.steps == 2 + 4
    (sessions.folder / "phases.py").write_text(module.replace("range(5)", "range(15)"))
    sessions.forget()
    assert "has changed" in sessions.kernel.run("import importlib, phases\nimportlib.reload(phases).train()").text
