"""A training that ends in time, and what becomes of its partial results."""

import textwrap

import pytest

from .notebooks import LOOP, MODEL, NOTEBOOKS, PLAIN, SPLIT, Notebook
from .sessions import AT_ONCE, RESUME, Sessions

pytestmark = pytest.mark.recovery


def test_a_stop_comes_in_time_when_steps_become_slow(sessions):
    cell = """
        import time
        for outcome in range(5000):
            model(X).sum().backward()
            time.sleep(0.2 if outcome > 300 else 0)
    """
    assert sessions.run(PLAIN._replace(cell=cell), f"stop_after={2 / 3600}").outcome < 330


def test_the_step_of_a_wrapped_optimizer_counts_once(sessions):
    wrapper = """
class Wrapper(torch.optim.Optimizer):
    def step(self):
        inner.step()

inner, optimizer = optimizer, Wrapper(model.parameters(), {})
"""
    stopped = sessions.run(PLAIN._replace(above=MODEL + wrapper), AT_ONCE)
    assert f"ended the training at step {stopped.steps}," in stopped.text, stopped.text


def test_a_cell_below_a_partial_one_does_not_keep_its_files(sessions):
    cell = """
        if not os.path.exists("tuned.pt"):
            for more in range(3):
                step()
            torch.save(model.state_dict(), "tuned.pt")
        outcome = digests(model=torch.load("tuned.pt"))
    """

    def run_all(options):
        sessions.forget()
        sessions.run(PLAIN, options)
        return sessions.run(PLAIN._replace(cell=cell), RESUME, runs_above=False).outcome

    unbroken = run_all(RESUME)
    sessions.clear()
    assert run_all(AT_ONCE) != unbroken == run_all(RESUME)


def test_a_log_below_two_partial_sessions_has_only_the_whole_trainings_line(sessions):
    below = PLAIN._replace(cell="for _ in range(2):\n    step()\noutcome = print(turn, file=open('log', 'a'))")
    for options in (AT_ONCE, AT_ONCE, RESUME):
        sessions.forget()
        sessions.run(PLAIN, options)
        assert sessions.run(below, RESUME, runs_above=False).status == "ok"
    assert (sessions.folder / "log").read_text() == "39\n"


def test_a_checkpoint_of_partial_results_stays_aside(sessions):
    save = "import os\nos.makedirs(f'checkpoint-{turn}', exist_ok=True)\ntorch.save(0, f'checkpoint-{turn}/model.pt')"
    for options in (AT_ONCE, RESUME, RESUME):
        sessions.forget()
        assert sessions.run(PLAIN._replace(cell=f"{LOOP}\n{save}"), options).status == "ok"
    assert [path.name for path in sessions.folder.glob("checkpoint-*")] == ["checkpoint-39"]
    assert (sessions.folder / ".superseded/checkpoint-1/model.pt").exists()


@pytest.mark.parametrize(
    "cell",
    [
        "trainer.train()",
        "for turn in range(3):\n    step()\ntrainer.train()",
    ],
)
def test_a_stop_leaves_the_bar_of_a_trainer_whole(sessions, cell):
    above = """
        import transformers
        class Net(nn.Linear):
            def forward(self, x, labels):
                return {"loss": nn.functional.cross_entropy(super().forward(x), labels)}
        arguments = transformers.TrainingArguments("out", max_steps=9, report_to=[], use_cpu=True, disable_tqdm=False)
        rows = [{"x": x, "labels": y} for x, y in zip(X, Y)]
        trainer = transformers.Trainer(Net(12, 2), arguments, train_dataset=rows)
        outcome = [type(callback).__name__ for callback in trainer.callback_handler.callbacks]
    """
    stopped = sessions.run(Notebook(SPLIT, MODEL + textwrap.dedent(above), cell), AT_ONCE)
    assert "partial" in stopped.text and "NotebookProgressCallback" in stopped.outcome, stopped.text


def test_a_stop_starts_no_further_training_and_no_point_holds_partial_results(sessions):
    phases = PLAIN._replace(cell=LOOP.replace("\noutcome", "\nfor later in range(5):\n    step()\noutcome"))
    stopped = sessions.run(phases, AT_ONCE)
    assert (stopped.status, stopped.steps) == ("ok", 2)
    points = sessions.points()
    more = PLAIN._replace(cell="for more in range(30):\n    step()\nopen('report', 'w').close()")
    below = sessions.run(more, "resume=on", runs_above=False)
    assert "takes no resume points" in below.text and sessions.points() == points
    assert sessions.kernel.value("[run.state for run in __import__('xeus_distributed').runs()]") == ["done", "done"]


@pytest.mark.parametrize("options", [SPLIT, "nprocs=1 pull=model,optimizer,outcome"])
def test_a_later_cell_with_the_same_code_waits_for_a_partial_one(sessions, options):
    notebook = PLAIN._replace(options=options, cell=LOOP.replace("40", "3"))

    def run_all(resuming):
        sessions.forget()
        sessions.run(notebook, resuming)
        sessions.kernel.ok("optimizer = torch.optim.SGD(model.parameters(), 0.5)")
        return sessions.run(notebook, resuming, runs_above=False)

    unbroken = run_all("")
    waiting = run_all(AT_ONCE)
    assert (waiting.status, waiting.steps) == ("ok", 0) and "changed: `optimizer`" in waiting.text, waiting.text
    assert [run_all(AT_ONCE).status for _ in range(3)] == ["ok"] * 3
    assert run_all(RESUME).outcome == unbroken.outcome


def test_stop_after_needs_no_resuming(sessions):
    stopped = sessions.run(NOTEBOOKS["ddp"], "stop_after=1e-9")
    assert stopped.steps == 1 and "partial" in stopped.text and not sessions.has_point()
    assert stopped.outcome[0]["optimizer"] == stopped.outcome[1]["optimizer"]


def test_partial_results_leave_a_log_that_all_ranks_write(sessions):
    cell = """
        wrapped = nn.parallel.DistributedDataParallel(model)
        for turn in range(9):
            wrapped(X).sum().backward(); optimizer.step(); tick()
        with open("results.log", "a") as log: print(turn, file=log)
        outcome = None
    """
    notebook = Notebook("nprocs=2 init=gloo gather=outcome", MODEL, cell)
    assert "partial" in sessions.run(notebook, AT_ONCE).text
    sessions.forget()
    assert sessions.run(notebook, RESUME).status == "ok"
    assert (sessions.folder / "results.log").read_text().splitlines() == ["8", "8"]


def test_a_partial_cell_counts_no_more_once_the_notebook_is_run_from_its_top():
    edited = PLAIN._replace(cell=LOOP.replace("40", "4"))
    with Sessions() as sessions:
        sessions.run(PLAIN, "stop_after=1e-9")
        assert "takes no resume points" in sessions.run(edited, RESUME, runs_above=False).text
        sessions.kernel.ok(sessions.kernel.value("get_ipython().history_manager.input_hist_raw[1]"))
        assert "no earlier run" in sessions.run(edited, RESUME).text and sessions.has_point()
