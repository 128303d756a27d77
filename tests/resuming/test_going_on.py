"""What a cell with resume=on goes on from, after each way to lose a session."""

import json
import os
import shutil
import subprocess
import textwrap
from pathlib import Path

import pytest

from ..soak import resuming
from ..soak.playing import play_all
from ..support.kernel import KERNELS, wait_until
from .notebooks import LANGUAGE, LOOP, MODEL, NOTEBOOKS, PLAIN, SPLIT, Notebook
from .sessions import AT_ONCE, RESUME, Sessions, assert_goes_on

pytestmark = pytest.mark.recovery


LEFT_TO_A_RELEASE = ("trainer on ranks", "lightning on ranks", "ddp on three", "phases", "wide")


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name in LEFT_TO_A_RELEASE)) for name in NOTEBOOKS]
)
def test_a_sample_of_the_soak(name):
    number = list(NOTEBOOKS).index(name)
    ((_, ending),) = play_all("resuming", [(name, resuming.FAULTS[number % len(resuming.FAULTS)], number)])
    assert not ending.startswith("BROKEN"), ending


@pytest.mark.parametrize("name", KERNELS)
def test_run_all_after_a_lost_session_on_default_settings(name):
    notebook = PLAIN._replace(cell=LOOP.replace("40", "800"))
    with Sessions(name) as sessions:
        cell = sessions.start(notebook, "resume=on")
        assert "no earlier run" in cell.until_shown("resume=on").text
        wait_until(sessions.has_point)
        sessions.lose()
        last = sessions.run(notebook, "resume=on")
        assert "going on from step" in last.text and last.steps < 800
        assert last.outcome == sessions.run(notebook._replace(above=MODEL + "tick = lambda: None")).outcome
        again = sessions.run(notebook._replace(above=MODEL + "tick = lambda: None"), "resume=on")
        assert "trains again" in again.text


@pytest.mark.parametrize("options", [SPLIT, "nprocs=1 pull=model,outcome"])
def test_the_stopped_cell_runs_again_in_its_own_kernel(sessions, options):
    cell = "marks.append('begun')\n" + LOOP.replace("step()", "step(); marks.append(turn)").replace(
        "=model", "=model, m=marks"
    )
    notebook = Notebook(options, MODEL + "marks = []", cell)
    unbroken = sessions.run(notebook)
    sessions.run(notebook, AT_ONCE)
    assert "partial" in sessions.run(notebook, AT_ONCE, runs_above=False).text
    last = sessions.run(notebook, RESUME, runs_above=False)
    assert (last.outcome, last.steps) == (unbroken.outcome, 38), last.text


@pytest.mark.slow
def test_a_later_phase_may_read_lightnings_checkpoint_callback(sessions):
    second = Notebook(SPLIT, "", f"path = best.best_model_path\n{MODEL}{LOOP}")
    for options, steps in ((AT_ONCE, 2), (RESUME, 39)):
        sessions.lose()
        assert sessions.run(NOTEBOOKS["lightning"], RESUME).status == "ok"
        cell = sessions.run(second, options, runs_above=False)
        assert (cell.status, cell.steps) == ("ok", steps), cell.text


def test_lightning_goes_on_with_its_own_bar_and_logger(sessions):
    cell = """
        lit, trainer = Lit(), lightning.Trainer(max_epochs=8, log_every_n_steps=1)
        trainer.fit(lit, DataLoader(Noisy(), 12, shuffle=True), DataLoader(Noisy(), 48))
        best = os.path.relpath(trainer.checkpoint_callback.best_model_path)
        rows = open(trainer.logger.log_dir + "/metrics.csv").readlines()
        outcome = digests(model=lit), len(rows), best
    """
    notebook = NOTEBOOKS["lightning"]._replace(cell=cell)
    unbroken = sessions.run(notebook)
    sessions.clear()
    assert sessions.run(notebook, "stop_after=1e-9").steps == 1
    sessions.clear()
    sessions.lose_after(notebook, 40)
    last = sessions.run(notebook, RESUME)
    assert last.outcome == unbroken.outcome and last.steps < unbroken.steps, last.text


def test_a_cell_that_passes_its_finished_loop_by_says_so_and_keeps_its_points(sessions):
    notebook = PLAIN._replace(
        cell=f"outcome = 0\nif not os.path.exists('.probe/skip'):\n{textwrap.indent(LOOP, '    ')}"
    )
    first = sessions.run(notebook, RESUME)
    sessions.forget()
    (sessions.folder / ".probe" / "skip").touch()
    assert "has passed its training by" in sessions.run(notebook, RESUME).text
    sessions.forget()
    (sessions.folder / ".probe" / "skip").unlink()
    assert sessions.run(notebook, RESUME).outcome == first.outcome and sessions.steps == 40


def test_a_cell_that_was_stopped_before_any_point_starts_from_where_it_did(sessions):
    notebook = PLAIN._replace(cell=LOOP.replace("step()", "step(); assert turn < 5 or os.path.exists('.probe/go')"))
    sessions.run(notebook, "resume=on")
    (sessions.folder / ".probe" / "go").touch()
    last = sessions.run(notebook, "resume=on", runs_above=False)
    assert "left no resume point" in last.text and last.outcome == sessions.run(notebook).outcome


def test_forgetting_done_runs_takes_overtaken_ones_and_leaves_what_undoes_a_file(sessions):
    cell = """
        import os
        for turn in range(6):
            assert not os.path.exists(f"{turn}.txt")
            step()
            open(f"{turn}.txt", "w").close()
            1 / (str(turn) != open(".probe/fail_at").read())
        outcome = turn
    """
    notebook, listed = Notebook("nprocs=1 pull=outcome,model", MODEL, cell), []
    for options, fail_at in [(AT_ONCE, ""), ("resume=on autosave=off", "1"), ("resume=on", "3"), (RESUME, "")]:
        sessions.forget()
        (sessions.folder / ".probe" / "fail_at").write_text(fail_at)
        last = sessions.run(notebook, options)
        assert "AssertionError" not in last.text
        listed.append(sessions.kernel.ok("%distributed forget --done\n%distributed runs").saved_text)
    assert "files that resume=on puts back" in listed[1]
    assert last.outcome == 5 and last.steps == 5 and "Forgot 3 of 4" in listed[3]


def test_finished_work_goes_last_for_room_and_is_then_named(sessions):
    def train(width, options="resume=on"):
        cell = f"net = nn.Linear({width}, 1000)\nfor turn in range(3):\n    step()\noutcome = turn\n"
        ran = sessions.run(PLAIN._replace(cell=cell), f"{options} store_limit=4MB autosave=0.0001")
        assert ran.status == "ok", ran.text
        return ran

    train(400)
    for _ in range(2):
        train(401, options="")
    sessions.forget()
    assert train(400).steps == 0
    for width in (402, 403):
        train(width)
    sessions.forget()
    assert "deleted for room" in sessions.kernel.ok("%distributed runs").saved_text
    assert "deleted the cell's results for room" in train(400).text


def test_a_point_that_cannot_be_committed_fails_no_training_and_later_ones_count(sessions):
    fails_once = """
        import unittest.mock, xeus_distributed.resuming.points as points
        def fail(self, *_):
            patch.stop()
            self.problem = "the disk is full"
        (patch := unittest.mock.patch.object(points.Points, "commit", fail)).start()
    """
    unbroken = sessions.run(PLAIN)
    sessions.kernel.ok(fails_once)
    first = sessions.run(PLAIN, RESUME)
    assert "the disk is full" in first.text and "cannot be resumed" not in first.text and first.status == "ok"
    sessions.forget()
    again = sessions.run(PLAIN, RESUME)
    assert (again.outcome, again.steps) == (unbroken.outcome, 0)


def test_ranks_that_start_again_after_a_stop_draw_as_they_did(sessions):
    loop = "import gzip\nlog = gzip.open('log.gz', 'wt')\nfor turn in range(4):\n    step()\n    print(turn, file=log)"
    notebook = Notebook("nprocs=1 gather=outcome", MODEL, f"outcome = torch.rand(1).item()\n{loop}")
    stopped = sessions.run(notebook, AT_ONCE)
    again = sessions.run(notebook, RESUME, runs_above=False)
    assert "has left no resume point" in again.text and again.outcome == stopped.outcome, stopped.text + again.text


def test_a_cell_that_passes_its_unfinished_loop_by_is_not_finished(sessions):
    notebook = PLAIN._replace(cell=f"if not os.path.exists('.probe/skip'):\n{textwrap.indent(LOOP, '    ')}")
    sessions.run(notebook, AT_ONCE)
    sessions.forget()
    (sessions.folder / ".probe" / "skip").touch()
    assert "without coming to the loop" in sessions.run(notebook, RESUME).text


@pytest.mark.parametrize("options", [SPLIT, "nprocs=1 pull=model,outcome"])
def test_a_resumed_runs_save_counts_the_skipped_steps(sessions, options):
    fails = "assert turn < 39 or not os.path.exists('.probe/fails')"
    notebook = Notebook(options, MODEL, LOOP.replace("step()", f"step(); {fails}"))
    for _ in range(3):
        sessions.forget()
        sessions.run(notebook, AT_ONCE)
    (sessions.folder / ".probe" / "fails").touch()
    sessions.forget()
    assert (last := sessions.run(notebook, RESUME)).status == "error" and last.steps < 40
    assert "at step 40" in sessions.kernel.ok("%distributed recover model").out


def test_folds_with_a_subclass_of_trainer_can_be_resumed(sessions):
    above = """
        import transformers
        class Net(nn.Linear):
            def forward(self, x, labels):
                return {"loss": nn.functional.mse_loss(super().forward(x), labels)}
        class Own(transformers.Trainer):
            def _evaluate(self, *arguments, **options): ...
        arguments = transformers.TrainingArguments("out", max_steps=3, report_to=[], use_cpu=True, save_strategy="no")
        rows = [dict(x=row, labels=row) for row in torch.randn(16, 2)]
    """
    cell = """
        outcome = []
        for fold in range(2):
            outcome.append(Own(Net(2, 2), arguments, train_dataset=rows).train().training_loss)
    """
    notebook = Notebook(SPLIT, MODEL + textwrap.dedent(above), cell)
    unbroken, stopped = sessions.run(notebook), sessions.run(notebook, AT_ONCE)
    sessions.forget()
    last = sessions.run(notebook, RESUME)
    assert "cannot be resumed" not in stopped.text + last.text and "going on" in last.text, stopped.text + last.text
    assert last.outcome == unbroken.outcome


def test_a_notebook_without_a_seed_goes_on(sessions):
    above = MODEL.replace("\nmodel =", "\ntorch.seed(); np.random.seed()\nmodel =")
    cell = """
        rows = np.random.permutation(96)[:50]
        for turn in range(5):
            step(X[rows], Y[rows])
        outcome = rows.tolist()
    """
    first = sessions.run(Notebook(SPLIT, above, cell), AT_ONCE)
    sessions.forget()
    last = sessions.run(Notebook(SPLIT, above, cell), RESUME)
    assert (last.outcome, last.steps) == (first.outcome, 4), last.text


@pytest.mark.slow
def test_three_ranks_keep_their_buckets_layout_over_many_sessions(sessions):
    assert_goes_on(sessions, NOTEBOOKS["ddp on three"], stops=10)


@pytest.mark.parametrize("notebook", [PLAIN, NOTEBOOKS["ddp"]], ids=["split", "ranks"])
def test_a_damaged_point_falls_back_to_the_one_before(sessions, notebook):
    unbroken = sessions.run(notebook)
    for _ in range(3):
        sessions.run(notebook, AT_ONCE)
    latest = sessions.points()[-1]
    (latest["file"].parent / "blobs" / latest["index"]).write_bytes(b"torn")
    sessions.forget()
    last = sessions.run(notebook, RESUME)
    assert last.outcome == unbroken.outcome and last.steps < unbroken.steps and "passed over" in last.text, last.text


def test_a_read_only_copy_of_the_output_is_gone_on_from_in_another_session(tmp_path):
    notebook = NOTEBOOKS["folds"]
    with Sessions() as first:
        unbroken = first.run(notebook)
        first.clear()
        cell = first.start(notebook, f"{RESUME} store=runs")
        first.wait_for_steps(cell, 45)
        first.lose()
        shutil.copytree(first.folder, tmp_path / "input", ignore=shutil.ignore_patterns(".*"))
    before = subprocess.getoutput(f"ls -lR --full-time {tmp_path}")
    mount = f'mount --bind {tmp_path} {tmp_path} && mount -o remount,ro,bind {tmp_path} && exec "$@"'
    with Sessions(prefix=["unshare", "--map-root-user", "--mount", "sh", "-c", mount, "sh"]) as second:
        last = second.run(notebook, f"{RESUME} store={tmp_path}/input/runs")
        assert last.outcome == unbroken.outcome and last.steps <= 40, last.text
        assert "read-only" in last.text and list((second.folder / "runs").glob("*/saves/save.*"))
        second.forget()
        second.kernel.ok(f"%distributed config store={tmp_path}/input/runs")
        assert "lost" in second.kernel.ok("%distributed runs").saved_text
    assert subprocess.getoutput(f"ls -lR --full-time {tmp_path}") == before


def test_a_restart_goes_on_from_the_attempt_before(sessions):
    dies = (
        "tick()\n        if epoch == 7 and rank == 1 and os.environ['TORCHELASTIC_RESTART_COUNT'] == '0': os._exit(3)"
    )
    notebook = NOTEBOOKS["ddp"]
    unbroken = sessions.run(notebook)
    restarted = sessions.run(notebook._replace(cell=notebook.cell.replace("tick()", dies)), f"{RESUME} restarts=1")
    assert restarted.outcome == unbroken.outcome and restarted.steps < unbroken.steps + 30, restarted.text


def test_a_background_job_goes_on_when_its_cell_runs_again(sessions):
    notebook = NOTEBOOKS["ddp"]
    unbroken = sessions.run(notebook)
    sessions.start(notebook, f"{RESUME} background=long").finish()
    wait_until(lambda: {point["task"] for point in sessions.points()} == {0, 1})
    sessions.lose()
    before = sessions.steps
    assert sessions.start(notebook, f"{RESUME} background=long").finish().status == "ok"
    sessions.kernel.ok("%distributed attach long")
    assert sessions.kernel.value("outcome") == unbroken.outcome and sessions.steps - before < unbroken.steps


def test_no_secret_is_stored(sessions):
    secret = os.urandom(12).hex()
    (sessions.folder / ".probe" / "secret").write_text(secret)
    above = MODEL + "settings = {'hub_token': open('.probe/secret').read(), 'turn': 0}"
    above += "\nlogin = settings['hub_token']"
    cell = LOOP.replace(
        "step()", "step(); settings['turn'] = turn; own = {**settings}; url = f'/{login}/'; torch.save(own, 'own.pt')"
    )
    sessions.run(Notebook(SPLIT, above, cell), AT_ONCE)
    assert sessions.has_point()
    assert not [path for path in sessions.store.rglob("*") if path.is_file() and secret.encode() in path.read_bytes()]
    sessions.forget()
    assert sessions.run(Notebook(SPLIT, above, cell), RESUME).steps == 39
    assert secret.encode() in (sessions.folder / "own.pt").read_bytes()


def test_the_kaggle_example_survives_the_end_of_its_session():
    cells = json.loads((Path(__file__).parents[2] / "notebooks" / "kaggle.ipynb").read_text())["cells"]
    *above, training, check = ["".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"]
    with Sessions("ipykernel") as sessions:
        kernel, weights = sessions.kernel, "[weight.sum().item() for weight in model.parameters()]"

        def run_all(training):
            for text in above:
                kernel.ok(text)
            return kernel.ok(training)

        run_all(training.replace("resume=on", ""))
        unbroken = kernel.value(weights)
        assert "partial" in run_all(training.replace("stop_after=11.5", "stop_after=1e-9")).text
        sessions.lose()
        assert "going on from step 1" in run_all(training).text
        assert kernel.value(weights) == unbroken and kernel.ok(check)


@pytest.mark.parametrize("name", KERNELS)
def test_a_stop_that_the_cell_catches_leaves_its_work_unfinished(name):
    cell = """
        outcome = []
        for fold in range(3):
            try:
                for turn in range(20):
                    step()
                    while (fold, turn) == (1, 0) and not os.path.exists(".probe/go"):
                        tick()
                outcome.append(digests(model=model))
            except:
                continue
    """
    notebook = PLAIN._replace(cell=cell)
    with Sessions(name) as sessions:
        running = sessions.start(notebook, RESUME)
        sessions.wait_for_steps(running, 23)
        sessions.kernel.interrupt()
        assert "a Stop has cut the training short" in running.finish().text
        (sessions.folder / ".probe" / "go").touch()
        last = sessions.run(notebook, RESUME, runs_above=False)
        assert last.steps < 60 and last.outcome == sessions.run(notebook).outcome, last.text


@pytest.mark.parametrize("rows", ["rows.to_iterable_dataset(4).shuffle(seed=1, buffer_size=9)", "rows"])
def test_a_trainer_goes_on_after_epochs_that_ended_early(sessions, rows):
    above = f"""{LANGUAGE}
class Short(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        control.should_epoch_stop |= state.global_step == 1

rows = rows.select(range(16)).map(lambda row: dict(labels=row["input_ids"]))
trainer = transformers.Trainer(
    transformers.LlamaForCausalLM(config), transformers.TrainingArguments(**settings, max_steps=9),
    train_dataset={rows}, callbacks=[Counting(), Short()],
)
"""
    cell = "trainer.train()\noutcome = digests(model=trainer.model), trainer.state.epoch, trainer.state.global_step"
    assert_goes_on(sessions, Notebook(SPLIT, above, cell))
