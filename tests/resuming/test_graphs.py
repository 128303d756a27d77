"""Loops whose gradients go back across turns, as when losses or log-probabilities are summed for one step."""

import pytest

from .notebooks import MODEL, SPLIT, Notebook
from .sessions import AT_ONCE, RESUME, assert_goes_on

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
    # A point is due after every step, and the other optimizer makes one in the middle of the second sum.
    other = "turn == 5 and torch.optim.SGD([torch.ones(1)]).step()"
    notebook = summing(16, f"import time; time.sleep(0.05); {other}; assert turn < 8 or os.path.exists('.probe/go')")
    assert sessions.run(notebook, "resume=on autosave=0.0001").ename == "AssertionError"
    (sessions.folder / ".probe" / "go").touch()
    sessions.forget()
    last = sessions.run(notebook, RESUME)
    assert last.steps == 3 and last.outcome == sessions.run(notebook).outcome, last.text


def test_a_loop_that_always_carries_one_says_so(sessions):
    notebook = summing(40, "total = total + model(X).sum()")
    assert "gradients go back into earlier turns" in sessions.run(notebook, AT_ONCE).text
    sessions.forget()
    last = sessions.run(notebook, RESUME)
    assert last.outcome == sessions.run(notebook).outcome, last.text


@pytest.mark.parametrize("is_lost", [False, True])
def test_a_sum_that_is_left_over_after_the_loop_gets_its_gradients(sessions, is_lost):
    notebook = summing(6, after="assert not os.path.exists('.probe/lost')\ntotal.backward()\noptimizer.step()\n")
    unbroken = sessions.run(notebook)
    if is_lost:
        (sessions.folder / ".probe" / "lost").touch()
        assert sessions.run(notebook, RESUME).ename == "AssertionError"
        (sessions.folder / ".probe" / "lost").unlink()
    sessions.forget()
    assert ("from an earlier point" in sessions.run(notebook, RESUME).text) == is_lost
    sessions.forget()
    assert sessions.run(notebook, RESUME).outcome == unbroken.outcome


def test_a_generator_learns_from_the_last_fake_of_its_critics_loop(sessions):
    cell = """
        maker = nn.Linear(12, 12)
        of_maker = torch.optim.SGD(maker.parameters(), 0.1)
        for batch in range(5):
            for _ in range(2):
                fake = maker(torch.randn(96, 12))
                step(fake.detach())
            model(fake).square().mean().backward()
            of_maker.step()
        outcome = digests(model=model, maker=maker)
    """
    assert_goes_on(sessions, Notebook(SPLIT, MODEL, cell), stops=4)
