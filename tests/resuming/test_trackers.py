"""A tracker begins a new run in each session, and its database ends with the metrics of all of them."""

import pytest

from .notebooks import DATA, FIT, LANGUAGE, LIGHTNING, MAKE_TRAINER, MODEL, SPLIT, Notebook
from .sessions import AT_ONCE, RESUME, Sessions

pytestmark = pytest.mark.recovery

MLFLOW = """
import os
os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
import mlflow
mlflow.set_tracking_uri("sqlite:///mlflow.db")
"""
LOGGED_STEPS = """
import contextlib, sqlite3
with contextlib.closing(sqlite3.connect("mlflow.db")) as database:
    logged = sorted({step for step, in database.execute("select step from metrics join runs using (run_uuid)")})
"""
LOOP = """
    for turn in range(4):
        step()
        mlflow.log_metric("loss", turn, step=turn)
    outcome = digests(model=model)
"""
IN_THE_CELL = Notebook(SPLIT, MLFLOW + MODEL, f"with mlflow.start_run():{LOOP}")
ABOVE = Notebook(SPLIT, f"{MLFLOW}{MODEL}mlflow.start_run();", LOOP)
TRAINER = Notebook(
    SPLIT,
    f"{MLFLOW}{LANGUAGE}settings.update(report_to='mlflow', logging_steps=1, max_steps=5){MAKE_TRAINER}",
    "trainer.train()\noutcome = digests(model=trainer.model)",
)
LOGGER = "logger=lightning.pytorch.loggers.MLFlowLogger(tracking_uri='sqlite:///mlflow.db')"
LIT = Notebook(
    SPLIT, f"{MLFLOW}import lightning{DATA}{LIGHTNING}", FIT.replace("logger=False", LOGGER).replace("=8", "=5")
)


def logged_steps(sessions):
    sessions.kernel.ok(LOGGED_STEPS)
    return sessions.kernel.value("logged")


@pytest.mark.parametrize(
    "notebook",
    [ABOVE, *(pytest.param(notebook, marks=pytest.mark.slow) for notebook in (IN_THE_CELL, TRAINER, LIT))],
    ids=["begun above", "begun in the cell", "Trainer", "Lightning"],
)
def test_a_training_that_logs_to_mlflow_goes_on(notebook):
    with Sessions() as sessions:
        unbroken, all_steps = sessions.run(notebook), logged_steps(sessions)
    with Sessions() as sessions:
        # Lightning has its first point after an epoch.
        stopped = sessions.lose_after(notebook, 20) if notebook is LIT else sessions.run(notebook, AT_ONCE)
        for steps in (range(1, unbroken.steps), [0]):
            sessions.lose()
            last = sessions.run(notebook, RESUME)
            assert last.outcome == unbroken.outcome and last.steps in steps, stopped.text + last.text
            assert set(logged_steps(sessions)) >= set(all_steps) and not list(sessions.folder.glob("*.edited*"))


@pytest.mark.parametrize("is_lost", [False, True], ids=["kept", "begun anew"])
def test_a_database_keeps_the_entry_of_each_session(sessions, is_lost):
    cell = """
        name, rows = uuid.uuid4().hex, sqlite3.connect("runs.db", isolation_level=None)
        rows.execute("create table if not exists runs(id primary key, size as (length(id)))")
        rows.execute("create table if not exists log(id, turn)")
        rows.execute("insert into runs values (?)", [name])
        for turn in range(4):
            step()
            rows.execute("insert into log values (?, ?)", [name, turn])
        outcome = [turn for turn, in rows.execute("select turn from log join runs using (id) order by turn")]
        rows.close()
    """
    notebook = Notebook(SPLIT, f"{MODEL}import sqlite3, uuid", cell)
    sessions.run(notebook, AT_ONCE)
    sessions.forget()
    if is_lost:
        (sessions.folder / "runs.db").unlink()
    last = sessions.run(notebook, RESUME.replace("=on", "=always") if is_lost else RESUME)
    assert last.outcome == ([0, 1, 2, 3] if is_lost else [0, 1, 1, 2, 3]) and "new ids" in last.err, last.text
