"""Loops whose gradients go back across turns, as when losses or log-probabilities are summed for one step."""

import pytest

from .notebooks import MODEL, SPLIT, Notebook
from .sessions import AT_ONCE, RESUME

pytestmark = pytest.mark.recovery

SUMMING = """
total, logged = 0, 0
for turn in range(TURNS):
    loss = nn.functional.cross_entropy(model(X), Y)
    total, logged = total + loss, logged + loss
    if turn % 4 == 3:
        optimizer.zero_grad()
        total.backward()
        optimizer.step()
        tick()
        total = 0
    BELOW
"""
OUTCOME = "outcome = digests(model=model, logged=logged)"


def summing(turns, below="pass", after=""):
    return Notebook(SPLIT, MODEL, SUMMING.replace("TURNS", str(turns)).replace("BELOW", below) + after + OUTCOME)


def test_a_point_comes_where_no_graph_is_carried_on(sessions):
    # The slow turn makes a point due in the middle of a sum, and the fault comes after the next step.
    below = "time.sleep(0.5 * (turn == 5)); assert turn < 12 or os.path.exists('.probe/go')"
    notebook = summing(16, f"import time; {below}")
    assert sessions.run(notebook, "resume=on autosave=0.004").status == "error"
    (sessions.folder / ".probe" / "go").touch()
    sessions.forget()
    last = sessions.run(notebook, RESUME)
    assert last.steps == 2 and last.outcome == sessions.run(notebook).outcome, last.text


def test_a_loop_that_always_carries_one_says_so(sessions):
    notebook = summing(40, "total = total + model(X).sum()")
    assert "gradients go back into earlier turns" in sessions.run(notebook, AT_ONCE).text
    sessions.forget()
    last = sessions.run(notebook, RESUME)
    assert last.outcome == sessions.run(notebook).outcome, last.text


def test_a_gradient_for_a_skipped_loop_stops_the_run(sessions):
    notebook = summing(6, after="(total + model(X).sum()).backward()\n")
    assert sessions.run(notebook, RESUME).status == "ok"
    sessions.forget()
    assert "a tensor from a skipped turn" in sessions.run(notebook, RESUME).text
