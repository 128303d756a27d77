"""What a cell with resume=on goes on from, what it refuses, and what it says."""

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
from .notebooks import LOOP, MODEL, NOTEBOOKS, PLAIN, SPLIT, Notebook
from .sessions import AT_ONCE, RESUME, Sessions, assert_goes_on

pytestmark = pytest.mark.recovery

SAY = "import sys\noutcome, say = 0, lambda: print('stepped', file=sys.stderr)\n"


LEFT_TO_A_RELEASE = ("lightning on ranks", "ddp on three", "wide")


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name in LEFT_TO_A_RELEASE)) for name in NOTEBOOKS]
)
def test_a_sample_of_the_soak(name):
    number = list(NOTEBOOKS).index(name)
    ((_, ending),) = play_all("resuming", [(name, resuming.FAULTS[number % len(resuming.FAULTS)], number)])
    assert not ending.startswith("BROKEN"), ending


ODD_STATE = {
    "closure, default and attribute": (
        """
        def counter():
            count = 0
            def add(seen=[]):
                nonlocal count
                count += 1
                seen.append(count)
                add.calls = getattr(add, "calls", 0) + 1
                return count, list(seen), add.calls
            return add
        add = counter()
        """,
        "for turn in range(9):\n    step()\n    add()\noutcome = digests(model=model, counts=add())",
    ),
    "globals by name": (
        "def note(turn):\n    global total\n    total = globals().get('total', 0) + turn",
        """
        total = 0
        for turn in range(9):
            step()
            note(turn)
            globals()[f"score{turn}"] = random.random()
        outcome = digests(total=total, scores=[globals().get(f"score{turn}") for turn in range(9)])
        """,
    ),
    "frames, sets, slots and counters": (
        """
        import collections, itertools, pandas
        class Slotted:
            __slots__ = "value", "other"
        frame, slotted = pandas.DataFrame({"a": range(9), "b": 0.0}), Slotted()
        recent, seen, numbers, long = collections.deque(maxlen=3), set(), itertools.count(), list(range(5000))
        """,
        """
        for turn in range(9):
            step()
            frame.loc[turn, "b"] = slotted.value = random.random()
            recent.append(next(numbers)), seen.add(f"turn {turn}"), long.pop(turn)
        outcome = digests(b=frame.b.values, slot=slotted.value, rest=[list(recent), sorted(seen), long, next(numbers)])
        """,
    ),
    "aliases and views": (
        "table = np.zeros((9, 2))\nfirst, second = [], []",
        """
        column = live = None
        for turn in range(9):
            step()
            column, live = table[:, 1] if column is None else column, live or model.state_dict()
            column[turn] = live["0.weight"].sum()
            first, second = second, first
            first.append(turn)
        outcome = digests(table=table, first=first, second=second, live=live)
        """,
    ),
    "a model that changes": (
        "",
        """
        model[0].requires_grad_(False)
        for turn in range(9):
            if turn == 1:
                model[0].requires_grad_(True)
                model.append(nn.Linear(2, 2))
                optimizer.add_param_group({"params": model[-1].parameters(), "lr": 0.1})
                model[4].register_forward_hook(lambda layer, x, y: y * 2)
            step()
        outcome = digests(model=model, optimizer=optimizer)
        """,
    ),
    "while, break and else": (
        "",
        """
        turn, notes = 0, []
        while True:
            step()
            if (turn := turn + 1) == 5:
                break
        for later in [3, 4]:
            step()
        else:
            notes.append("ran out")
        outcome = digests(model=model, notes=notes, turns=(turn, later))
        """,
    ),
    "folds in a comprehension": (
        "def fit(seed):\n    for turn in range(4):\n        step()\n    return model[0].weight.sum().item()",
        "outcome = digests(scores=[fit(seed) for seed in range(3)])",
    ),
    "bars, logs and a decorator": (
        """
        import functools, logging, tqdm.auto
        def logged(function):
            @functools.wraps(function)
            def call(*arguments):
                logging.getLogger("training").info("begins")
                return function(*arguments)
            return call
        class Fitter:
            @logged
            def __call__(self, loader):
                for epoch in tqdm.auto.trange(3):
                    self.bar = tqdm.auto.tqdm(enumerate(loader))
                    for number, (x, y) in self.bar:
                        step(x, y)
                    with open("history.csv", "a") as file:
                        print(epoch, model[0].weight.sum().item(), file=file)
        """,
        "Fitter()(DataLoader(Noisy(), 32, True))\noutcome = digests(model=model, log=open('history.csv').read())",
    ),
    "accelerate": (
        """
        import accelerate
        accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2)
        model, optimizer, loader = accelerator.prepare(model, optimizer, DataLoader(Noisy(), 12, shuffle=True))
        """,
        """
        for epoch in range(2):
            for x, y in loader:
                with accelerator.accumulate(model):
                    accelerator.backward(nn.functional.cross_entropy(model(x), y))
                    optimizer.step()
                    optimizer.zero_grad()
                    tick()
        outcome = digests(model=model)
        """,
    ),
    "persistent workers that do not draw": (
        "loader = DataLoader(list(zip(X, Y)), 48, shuffle=True, num_workers=1, persistent_workers=True)",
        "for epoch in range(4):\n    for x, y in loader:\n        step(x, y)\noutcome = digests(model=model)",
    ),
    "buffers, hooks and switches": (
        "import io\nbest, notes = io.BytesIO(), io.StringIO()",
        """
        torch.set_float32_matmul_precision("highest")
        for turn in range(9):
            if turn == 0:
                torch.save(model[0].weight, best)
                model[0].weight.register_hook(lambda gradient: gradient * 0)
                torch.set_float32_matmul_precision("high")
            step()
            print(turn, file=notes)
        precision = torch.get_float32_matmul_precision()
        torch.set_float32_matmul_precision("highest")
        outcome = digests(model=model, best=len(best.getvalue()), notes=notes.getvalue(), precision=precision)
        """,
    ),
    "a folder that each session names anew": (
        "import csv, tempfile, time\nbegan_at, name = time.time(), time.strftime('%Y%m%d-%H%M%S')",
        """
        with tempfile.TemporaryDirectory() as folder, open(f"{name}.csv", "w") as file:
            best, rows = os.path.join(folder, "best.pt"), csv.writer(file)
            torch.save(model.state_dict(), best)
            for turn in range(9):
                step()
                rows.writerow([turn, time.time() > began_at])
                turn or torch.save(model.state_dict(), best)
            kept = torch.load(f"{folder}/best.pt")
        outcome = digests(best=kept, rows=open(f"{name}.csv").read())
        """,
    ),
    "folds that are skipped if their file exists": (
        "scores = []",
        """
        for fold in range(2):
            if os.path.exists(f"fold{fold}.pt"):
                continue
            for turn in range(6):
                step()
                torch.save(model.state_dict(), f"fold{fold}.pt")
            scores.append(fold)
        outcome = digests(model=model, scores=scores, files=sorted(name for name in os.listdir() if "fold" in name))
        """,
    ),
    "rows that are shuffled in place": (
        "rows = list(zip(X.split(24), Y.split(24)))",
        """
        for epoch in range(3):
            random.shuffle(rows)
            for x, y in rows:
                step(x, y)
        outcome = digests(model=model)
        """,
    ),
    "endless loaders": (
        """
        import itertools
        loader = DataLoader(Noisy(), 48, shuffle=True)
        def endless():
            while True:
                yield from loader
        """,
        """
        for turn, cached, fresh in zip(range(9), itertools.cycle(loader), endless()):
            step(torch.cat([cached[0], fresh[0]]), torch.cat([cached[1], fresh[1]]))
        outcome = digests(model=model)
        """,
    ),
    "a loop around Keras": (
        """
        os.environ["KERAS_BACKEND"] = "torch"
        import keras
        keras.utils.set_random_seed(1)
        layers = keras.Sequential([keras.Input((12,)), keras.layers.Dropout(0.2), keras.layers.Dense(1)])
        layers.compile("adam", "mse")
        ticking, losses = keras.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: tick()), []
        """,
        """
        for epoch in range(8):
            losses += layers.fit(X.numpy(), Y.numpy(), 48, verbose=0, callbacks=[ticking]).history["loss"]
        outcome = digests(weights=layers.get_weights(), losses=losses)
        """,
    ),
    "pyplot's figures": (
        "import matplotlib.pyplot as plt",
        """
        plt.figure(1), plt.figure(2)
        for turn in range(9):
            step()
            plt.close(1)
            for number in (2, 7 if turn else 5):
                plt.figure(number)
                plt.plot([turn, random.random()])
        outcome = {n: [(one.get_ydata()[1], one.get_color()) for one in plt.figure(n).gca().lines] for n in (2, 5, 7)}
        outcome = digests(lines=outcome, figures=plt.get_fignums())
        plt.close("all")
        """,
    ),
    "a training that is skipped if its result exists": (
        "",
        """
        if not os.path.exists("model.pt"):
            for turn in range(9):
                step()
            torch.save(model.state_dict(), "model.pt")
        outcome = digests(model=torch.load("model.pt"))["model"]
        """,
    ),
    "checkpoints that are deleted": (
        "os.makedirs('saves', exist_ok=True)\nos.path.exists('saves/last.pt') or torch.save(0, 'saves/last.pt')",
        """
        for turn in range(9):
            step()
            torch.save(model.state_dict(), f"saves/turn{turn}.pt"), torch.save(turn, "saves/last.pt")
            turn and os.remove(f"saves/turn{turn - 1}.pt")
        outcome = digests(files={name: torch.load(f"saves/{name}") for name in sorted(os.listdir("saves"))})
        """,
    ),
    "a log whose header a cell above writes": (
        "open('log.csv', 'w').write('turn')",
        """
        for turn in range(9):
            step()
            with open("log.csv", "a") as log:
                log.write(f" {turn}")
        outcome = digests(log=open("log.csv").read())
        """,
    ),
    "links": (
        "import pathlib\npathlib.Path('first.txt').write_text('first')",
        """
        def point_at(name):
            for link, make in (("soft.txt", os.symlink), ("hard.txt", os.link)):
                pathlib.Path(link).unlink(missing_ok=True), make(name, link)
        point_at("first.txt")
        for turn in range(9):
            step()
            turn or (pathlib.Path("best.txt").write_text("the best"), point_at("best.txt"))
        outcome = digests(texts=[open(f"{name}.txt").read() for name in ("first", "soft", "hard", "best")])
        """,
    ),
    "a cache that draws, and the environment": (
        "import functools\nnoise = functools.cache(lambda number: torch.randn(12))",
        """
        os.environ["BEST"] = "none"
        for turn in range(9):
            step(X + noise(turn % 2))
            turn or os.environ.update(BEST=str(random.random()))
        outcome = digests(model=model, best=os.environ.pop("BEST"))
        """,
    ),
    "a study, a temporary folder and a mapped array": (
        """
        import optuna, tempfile
        study, folder = optuna.create_study(sampler=optuna.samplers.RandomSampler(1)), tempfile.mkdtemp()
        mapped = np.lib.format.open_memmap("mapped.npy", "w+", "f8", (9,))
        """,
        """
        for turn in range(9):
            step()
            mapped[turn] = (trial := study.ask()).suggest_float("x", 0, 1)
            study.tell(trial, mapped[turn])
            turn or torch.save(model.state_dict(), f"{folder}/first.pt")
        mapped.flush()
        outcome = digests(values=[trial.value for trial in study.trials], mapped=np.load("mapped.npy"))
        outcome |= digests(first=torch.load(f"{folder}/first.pt"))
        """,
    ),
    "updates by hand": (
        "weight = torch.zeros(12, requires_grad=True)",
        """
        for turn in range(20):
            ((X @ weight - Y) ** 2 * torch.rand(96)).mean().backward()
            with torch.no_grad():
                weight -= 0.1 * weight.grad
                weight.grad = None
            tick()
        outcome = digests(weight=weight)
        """,
    ),
}


@pytest.mark.parametrize("name", ODD_STATE)
def test_state_in_odd_places(sessions, name):
    above, cell = ODD_STATE[name]
    assert_goes_on(sessions, Notebook(SPLIT, MODEL + textwrap.dedent(above), cell))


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


@pytest.mark.parametrize("options", [pytest.param(RESUME, marks=pytest.mark.slow), "resume=on"])
def test_lightnings_folds_end_in_the_folders_of_an_unbroken_run(sessions, options):
    cell = """
        for fold in range(3):
            trainer = lightning.Trainer(max_epochs=3, log_every_n_steps=1, enable_progress_bar=False)
            trainer.fit(Lit(), DataLoader(Noisy(), 12), DataLoader(Noisy(), 48))
        outcome = sorted(glob.glob("lightning_logs/**", recursive=True))
    """
    notebook = NOTEBOOKS["lightning"]._replace(above=f"import glob\n{NOTEBOOKS['lightning'].above}", cell=cell)
    unbroken = sessions.run(notebook)
    sessions.clear()
    sessions.lose_after(notebook, unbroken.steps // 2, options)
    assert sessions.run(notebook, options).outcome == unbroken.outcome


def test_folders_return_with_their_point_and_a_download_stays(sessions):
    cell = """
        import os
        if not os.path.exists("work"):
            os.makedirs("work/checkpoints")
            open("work/data", "wb").write(bytes(2 << 20)), open(".probe/downloads", "a").write("x")
        for turn in range(6):
            os.mkdir(f"turn{turn}")
            step()
            open(f"work/checkpoints/{turn}", "w").close()
        outcome = sorted(name for name in os.listdir() if name.startswith("turn"))
    """
    assert_goes_on(sessions, PLAIN._replace(cell=cell))
    assert (sessions.folder / ".probe" / "downloads").read_text() == "x"


@pytest.mark.parametrize("options", [SPLIT, "nprocs=1 pull=outcome"])
@pytest.mark.parametrize("first", ["pass", "shutil.rmtree('out', ignore_errors=True)"])
def test_finished_work_is_taken_over_by_lines_that_find_no_file_of_it(sessions, options, first):
    cell = f"""
        {first}
        if not os.path.exists("final.pt"):
            os.mkdir("out")
            for turn in range(3):
                step()
                open(f"out/{{turn}}", "wb").truncate(130 << 20 if {first != "pass"} else 9)
                print(turn, file=open("out/log", "a"))
            torch.save(0, "final.pt"), print(time.time(), file=open("out/log", "a"))
            open(f"at{{time.time()}}", "w").close()
        outcome = digests(model=model)
    """
    notebook, seen = Notebook(options, f"{MODEL}import shutil, time", cell), []
    for session in range(1, 4):
        sessions.forget()
        last = sessions.run(notebook, "resume=on")
        assert last.status == "ok" and len(list(sessions.folder.glob("at*"))) == session, last.text
        seen.append(
            (last.outcome, sorted(os.listdir(sessions.folder / "out")), (sessions.folder / "out/log").read_text())
        )
        sessions.kernel.ok("%distributed forget --done")
    assert seen == [seen[0]] * 3 and sessions.steps == 3 and not (sessions.folder / ".superseded").exists()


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


@pytest.mark.parametrize("options", [SPLIT, "nprocs=1 pull=outcome"])
@pytest.mark.parametrize("first", ["", "open('rows', 'w').write('0')"])
def test_cells_that_add_to_one_table_add_their_rows_once(sessions, options, first):
    cell = """
        for turn in range(TURNS):
            step()
        rows = open("rows").read() if os.path.exists("rows") else "0"
        outcome = open("rows", "w").write(rows + "TURNS")
    """
    for counts in ("23", "234", "234"):
        sessions.forget()
        sessions.kernel.ok(MODEL + first)
        for turns in counts:
            assert sessions.run(Notebook(options, "", cell.replace("TURNS", turns)), RESUME, False).status == "ok"
        assert (sessions.folder / "rows").read_text() == f"0{counts}"
    assert sessions.steps == 9 and not (sessions.folder / ".superseded").exists()


@pytest.mark.parametrize("rename", ["", "os.replace('first', 'state')"])
def test_each_phase_leaves_its_own_checkpoint_where_it_loaded_the_last(sessions, rename):
    first = f"for turn in range(2):\n    outcome = step(), open({'first' if rename else 'state'!r}, 'w').write('1')"
    later = "open('state').read()\nfor turn in range({}):\n    step()\noutcome = open('state', 'w').write({!r})"
    phases = {"1": f"{first}\n{rename}", "22": later.format(3, "22"), "33": later.format(4, "33")}
    for _ in range(3):
        sessions.forget()
        for state, cell in phases.items():
            ran = sessions.run(PLAIN._replace(cell=cell), RESUME, runs_above=state == "1")
            assert ran.status == "ok" and (sessions.folder / "state").read_text() == state, ran.text
    assert sessions.steps == 9


def test_a_takeover_brings_back_no_file_of_a_run_that_left_no_point(sessions):
    cell = """
        for turn in range(4):
            outcome = step(), open(f"last{turn}", "w").close(), turn and os.remove(f"last{turn - 1}")
            assert os.path.exists(".probe/go")
    """
    assert "AssertionError" in sessions.run(PLAIN._replace(cell=cell), "resume=on").text
    (sessions.folder / ".probe" / "go").touch()
    for _ in range(2):
        sessions.forget()
        assert sessions.run(PLAIN._replace(cell=cell), "resume=on").status == "ok"
        assert [path.name for path in sessions.folder.glob("last*")] == ["last3"]


def test_what_a_later_phases_skipped_turns_deleted_stays_deleted(sessions):
    save = (
        "for turn in range(2):\n    step()\n    os.mkdir(f'old{turn}'), torch.save(0, f'old{turn}/model')\noutcome = 0"
    )
    rotate = "import shutil\nfor later in range(3):\n    step()\n    later or shutil.rmtree('old0')"
    for _ in range(3):
        sessions.forget()
        assert sessions.run(PLAIN._replace(cell=save), RESUME).status == "ok"
        assert (sessions.folder / "old0" / "model").exists()
        assert sessions.run(PLAIN._replace(cell=rotate), RESUME, runs_above=False).status == "ok"
        assert [path.name for path in sessions.folder.glob("old*")] == ["old1"]


def test_a_file_that_another_rank_has_deleted_does_not_return(sessions):
    cell = """
        for turn in range(4):
            step()
            dist.barrier()
        for name in ("old", "new"):
            os.makedirs(name, exist_ok=True)
            open(f"{name}/{rank}", "w").close()
        dist.barrier()
        outcome = 1 / os.path.exists(".probe/go") and rank == 0 and shutil.rmtree("old")
        dist.barrier()
    """
    notebook = Notebook("nprocs=2 init=gloo pull=outcome", f"{MODEL}import shutil, torch.distributed as dist", cell)
    assert "ZeroDivisionError" in sessions.run(notebook, RESUME).text
    (sessions.folder / ".probe" / "go").touch()
    assert sessions.run(notebook, RESUME, runs_above=False).status == "ok"
    assert not (sessions.folder / "old").exists() and len(list(sessions.folder.glob("new/*"))) == 2


def test_a_file_that_is_closed_while_a_point_looks_at_it_costs_no_point(sessions):
    above = """
        from xeus_distributed.resuming import files
        def closing_each(listing=(listing := files.open_for_writing)):
            with open("of_a_thread", "w+") as file:
                found = list(listing())
            return found
        files.open_for_writing = closing_each
    """
    sessions.kernel.ok(textwrap.dedent(above))
    last = sessions.run(PLAIN, RESUME)
    sessions.kernel.ok("files.open_for_writing = listing")
    assert last.status == "ok" and "cannot be resumed" not in last.text and sessions.has_point(), last.text


def test_a_cell_that_was_stopped_before_any_point_starts_from_where_it_did(sessions):
    notebook = PLAIN._replace(cell=LOOP.replace("step()", "step(); assert turn < 5 or os.path.exists('.probe/go')"))
    sessions.run(notebook, "resume=on")
    (sessions.folder / ".probe" / "go").touch()
    last = sessions.run(notebook, "resume=on", runs_above=False)
    assert "left no resume point" in last.text and last.outcome == sessions.run(notebook).outcome


@pytest.mark.parametrize("before", ["", "older\n"])
def test_each_line_of_a_log_is_there_once(sessions, before):
    cell = """
        for fold in range(2):
            with open("log.txt", "a") as log:
                print(fold, file=log)
            for turn in range(3):
                step()
        with open("log.txt", "a") as log:
            outcome = print("end", file=log)
    """
    if before:
        (sessions.folder / "log.txt").write_text(before)
    for options in [AT_ONCE] * 4 + [RESUME] * 3:
        sessions.forget()
        assert sessions.run(PLAIN._replace(cell=cell), options).status == "ok"
    assert [path.read_text() for path in sessions.folder.glob("log*")] == [f"{before}0\n1\nend\n"]
    assert not (sessions.folder / ".superseded").exists()


def test_what_the_user_writes_between_sessions_is_not_lost(sessions):
    cell = """
        for turn in range(6):
            step()
            with open("log.txt", "a") as log, open("best.txt", "w") as best:
                outcome = print(turn, file=log), print(turn, file=best)
    """
    for session, options in enumerate([AT_ONCE] * 3 + [RESUME]):
        sessions.forget()
        assert sessions.run(PLAIN._replace(cell=cell), options).status == "ok"
        if session < 2:
            sessions.kernel.ok(
                f"open('log.txt', 'a').write('mine{session}'), open('best.txt', 'w').write('mine{session}')"
            )
    assert (sessions.folder / "log.txt").read_text().count("mine") == 2
    assert sorted(path.read_text() for path in sessions.folder.glob("best.txt.edited*")) == ["mine0", "mine1"]


@pytest.mark.parametrize("has_points", [True, False])
def test_a_file_that_the_cell_reads_and_then_overwrites_is_undone(sessions, has_points):
    cell = """
        total = float(open("total.txt").read())
        for turn in range(3):
            step()
        outcome = open("total.txt", "w").write(str(total + 1))
    """
    (sessions.folder / "total.txt").write_text("10")
    cell = cell.replace("range(3)", "range(9)" if has_points else "map(lambda _: step(), range(9))")
    for options in (AT_ONCE, AT_ONCE, RESUME):
        sessions.forget()
        sessions.run(PLAIN._replace(cell=cell), options)
    assert (sessions.folder / "total.txt").read_text() == "11.0"


@pytest.mark.parametrize("options", [SPLIT, "nprocs=2 pull=outcome"])
def test_the_latest_run_alone_is_enough_to_put_files_back(sessions, options):
    cell = """
        import os
        seen = [open("total.txt").read()]
        for fold in range(2):
            seen.append(os.path.exists(f"{fold}.txt"))
            for turn in range(4):
                step()
                if (fold, turn, globals().get("rank", 0)) == (0, 0, 0):
                    open("total.txt", "w").write("changed"), open("0.txt", "w").close(), open("old.txt", "w").close()
                if (fold, turn, globals().get("rank", 0)) == (0, 1, 0):
                    os.remove("old.txt")
        outcome = seen + sorted(name for name in os.listdir() if name.endswith(".txt"))
    """
    (sessions.folder / "total.txt").write_text("first")
    for stop in [AT_ONCE] * 6 + [RESUME]:
        sessions.forget()
        last = sessions.run(Notebook(options, MODEL, cell), stop)
        assert last.status == "ok", last.text
        for name in sessions.kernel.value("[run.name for run in __import__('xeus_distributed').runs()[1:]]"):
            sessions.kernel.ok(f"%distributed forget {name}")
    assert last.outcome == ["first", False, False, "0.txt", "total.txt"] and last.steps <= 4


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


def test_two_cells_and_two_ranks_lose_no_line_of_a_shared_log(sessions):
    cell = """
        for turn in range(5):
            step()
            with open("log.txt", "a") as log:
                outcome = log.write(f"NAME{rank}{turn} ")
    """
    for options in (AT_ONCE, AT_ONCE, RESUME):
        sessions.forget()
        for name in "AB":
            notebook = Notebook(
                "nprocs=2 gather=outcome", MODEL, cell.replace("NAME", name) + f"\n        {name!r};" * 9
            )
            assert sessions.run(notebook, options, runs_above=name == "A").status == "ok"
    lines = {f"{name}{rank}{turn}" for name in "AB" for rank in range(2) for turn in range(5)}
    assert set((sessions.folder / "log.txt").read_text().split()) == lines


def test_a_stop_comes_in_time_when_steps_become_slow(sessions):
    cell = """
        import time
        for outcome in range(5000):
            model(X).sum().backward()
            time.sleep(0.2 if outcome > 300 else 0)
    """
    assert sessions.run(PLAIN._replace(cell=cell), f"stop_after={2 / 3600}").outcome < 330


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


@pytest.mark.parametrize(
    "cell",
    [
        "%%distributed nprocs=1 resume=on each=trials as=trial\ntrial",
        "%%distributed split=on resume=on\ntrials",
        "xeus_distributed.distributed(nprocs=1, resume=True)(lambda trial: 0)(trials[0])",
    ],
)
def test_optunas_trials_are_refused(sessions, cell):
    sessions.kernel.ok("import optuna, xeus_distributed\ntrials = [optuna.create_study().ask()]")
    assert "cannot go on with Optuna's trials" in sessions.kernel.run(cell).text


def test_ranks_that_start_again_after_a_stop_draw_as_they_did(sessions):
    loop = "import gzip\nlog = gzip.open('log.gz', 'wt')\nfor turn in range(4):\n    step()\n    print(turn, file=log)"
    notebook = Notebook("nprocs=1 gather=outcome", MODEL, f"outcome = torch.rand(1).item()\n{loop}")
    stopped = sessions.run(notebook, AT_ONCE)
    again = sessions.run(notebook, RESUME, runs_above=False)
    assert "has left no resume point" in again.text and again.outcome == stopped.outcome, stopped.text + again.text


def test_a_checkpoint_of_partial_results_stays_aside(sessions):
    save = "import os\nos.makedirs(f'checkpoint-{turn}', exist_ok=True)\ntorch.save(0, f'checkpoint-{turn}/model.pt')"
    for options in (AT_ONCE, RESUME, RESUME):
        sessions.forget()
        assert sessions.run(PLAIN._replace(cell=f"{LOOP}\n{save}"), options).status == "ok"
    assert [path.name for path in sessions.folder.glob("checkpoint-*")] == ["checkpoint-39"]
    assert (sessions.folder / ".superseded/checkpoint-1/model.pt").exists()


def test_a_cell_that_passes_its_unfinished_loop_by_is_not_finished(sessions):
    notebook = PLAIN._replace(cell=f"if not os.path.exists('.probe/skip'):\n{textwrap.indent(LOOP, '    ')}")
    sessions.run(notebook, AT_ONCE)
    sessions.forget()
    (sessions.folder / ".probe" / "skip").touch()
    assert "without coming to the loop" in sessions.run(notebook, RESUME).text


def test_always_goes_on_despite_a_change(sessions):
    notebook = Notebook(SPLIT, MODEL + "name = os.urandom(3).hex()", f"name\n{LOOP}")
    unbroken = sessions.run(notebook)
    sessions.run(notebook, AT_ONCE)
    sessions.forget()
    assert "write resume=always" in sessions.run(notebook, RESUME).text
    last = sessions.run(notebook, "resume=always")
    assert (last.outcome, last.steps) == (unbroken.outcome, 39) and "`name`" in last.text


@pytest.mark.parametrize(
    ("turn", "epochs", "cause"),
    [("for turn in range(4): step()", 9, "is at 2, and was at 0"), ("step()", 3, "has fewer items")],
    ids=["another epoch", "no epoch is left"],
)
def test_a_first_epoch_from_the_runs_own_checkpoint_drops_no_epoch(sessions, turn, epochs, cause):
    above = f"{MODEL}outcome, first = None, 0"
    loading = f"{above}\nif os.path.exists('last.pt'): first = 2"
    cell = f"for epoch in range(first, {epochs}):\n    {turn}\n    torch.save(epoch, 'last.pt')"
    notebook = Notebook(SPLIT, above, cell)
    for _ in range(3 if epochs == 9 else 1):
        sessions.forget()
        assert "partial" in sessions.run(notebook, AT_ONCE).text
    sessions.forget()
    assert "loads what that run wrote (last.pt)" in sessions.run(notebook._replace(above=loading), RESUME).text
    sessions.forget()
    forced = sessions.run(notebook._replace(above=loading), "resume=always")
    assert forced.status == "error" and cause in forced.text + forced.traceback, forced.text
    sessions.forget()
    assert sessions.run(notebook, RESUME).status == "ok"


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


def test_a_tensor_that_a_point_holds_can_still_grow(sessions):
    cell = "for turn in range(9):\n    step()\n    torch.arange(turn * 99.0, out=grown)\noutcome = len(grown)"
    notebook = Notebook(SPLIT, f"{MODEL}grown = torch.zeros(1)", cell)
    assert sessions.run(notebook, AT_ONCE).status == "ok"
    sessions.forget()
    assert (last := sessions.run(notebook, RESUME)).outcome == 8 * 99, last.text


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


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        ("Y = (", "X[95, 0] += 1\nY = (", "`X`|the function's defaults|`step`"),
        ("0.01)", "0.02)", "`optimizer`"),
        ("Dropout(0.2)", "Dropout(0.3)", "`model`"),
        ("    tick()", "    tick(1)", "the code of `step`"),
        (
            "\ndef step",
            "\nmodel[0].weight.data.mul_(1.01)\ndef step",
            "the weights in `model`|the weights in `optimizer`",
        ),
        ("range(40)", "range(41)", "the cell's code"),
    ],
)
def test_other_work_is_refused_by_name(sessions, old, new, named):
    sessions.run(PLAIN, AT_ONCE)
    sessions.forget()
    changed = Notebook(SPLIT, MODEL.replace(old, new), LOOP.replace(old, new))
    refused = sessions.run(changed, RESUME)
    assert (refused.ename, refused.steps) == ("UsageError", 0) and any(one in refused.text for one in named.split("|"))
    sessions.kernel.ok(refused.text[refused.text.index("%distributed forget") :])
    assert sessions.run(changed, RESUME).steps >= 40


def test_comments_and_layout_are_no_change(sessions):
    sessions.run(PLAIN, AT_ONCE)
    sessions.forget()
    edited = Notebook(SPLIT, "# Data\n\n" + MODEL, "# Train\n" + LOOP.replace("range(40)", "range( 40 )"))
    assert sessions.run(edited, RESUME).steps == 39


@pytest.mark.parametrize(
    ("cell", "cause"),
    [
        ("rows = torch.load('rows.pt')\nfor turn in range(5):\n    step(rows)", "`rows` holds other data"),
        ("for turn in range(5):\n    step(torch.load('rows.pt'))", "the model's input differs from the first run's"),
    ],
)
def test_other_data_in_a_file_stops_the_run_before_a_step(sessions, cell, cause):
    notebook = Notebook(SPLIT, MODEL + "outcome = 0", cell)
    sessions.kernel.ok("import torch; torch.save(torch.rand(96, 12), 'rows.pt')")
    sessions.run(notebook, AT_ONCE)
    sessions.forget()
    sessions.kernel.ok("import torch; torch.save(torch.rand(96, 12) + 1, 'rows.pt')")
    stopped = sessions.run(notebook, "resume=always")
    assert (stopped.ename, stopped.steps) == ("UsageError", 0) and cause in stopped.text, stopped.text


@pytest.mark.parametrize(
    ("above", "cell", "cause"),
    [
        (
            "loader = DataLoader(Noisy(), 48, num_workers=1, persistent_workers=True)",
            "for epoch in range(2):\n    for x, y in loader:\n        step(x, y)\n        say()",
            "the persistent workers of `loader` draw",
        ),
        (
            "batches = iter(DataLoader(Noisy(), 8))",
            "for turn in range(4):\n    step(*next(batches))\n    say()",
            "`batches` is an iterator whose place cannot be saved",
        ),
        (
            "import gzip\nlog = gzip.open('log.gz', 'wt')",
            "for turn in range(4):\n    step()\n    print(turn, file=log)\n    say()",
            "`log` keeps its file open",
        ),
        (
            "import h5py\nlog = h5py.File('log.h5', 'w')",
            "for turn in range(4):\n    step()\n    log[str(turn)] = turn\n    say()\nlog.close()",
            "the file log.h5 stays open for writing",
        ),
        ("", "list(map(lambda _: (step(), say()), range(4)))", "outside any loop"),
    ],
)
def test_what_cannot_be_resumed_says_so_at_its_first_step(sessions, above, cell, cause):
    first = sessions.run(Notebook(SPLIT, f"{MODEL}{SAY}{above}", cell), RESUME)
    assert first.steps == 4 and cause in first.err.partition("stepped")[0], first.text


def test_a_missing_file_is_refused_by_its_name(sessions):
    for _ in range(6):
        sessions.forget()
        sessions.run(NOTEBOOKS["folds"], AT_ONCE)
    (sessions.folder / "fold0.pt").unlink()
    sessions.forget()
    refused = sessions.run(NOTEBOOKS["folds"], RESUME)
    assert refused.ename == "UsageError" and "fold0.pt is missing" in refused.text
    sessions.forget()
    assert sessions.run(NOTEBOOKS["folds"], "resume=always").status == "ok" and (sessions.folder / "fold0.pt").exists()


ROWS_IN_FILES = """
for row in range(8):
    torch.save(X[row] * SIGN, f"{row}.pt")

class Rows(torch.utils.data.Dataset):
    def __len__(self): return 8
    def __getitem__(self, row): return torch.load(f"{row}.pt"), Y[row]

loader = torch.utils.data.DataLoader(Rows(), 4, num_workers=WORKERS)
"""


@pytest.mark.parametrize(("workers", "first"), [(0, RESUME), (1, RESUME), (0, AT_ONCE)])
def test_a_changed_data_file_is_refused_and_a_rewritten_one_is_not(sessions, workers, first):
    def notebook(sign):
        above = MODEL + ROWS_IN_FILES.replace("SIGN", sign).replace("WORKERS", str(workers))
        return Notebook(SPLIT, above, LOOP.replace("40", "3").replace("step()", "for x, y in loader: step(x, y)"))

    assert sessions.run(notebook("1"), first).status == "ok"
    sessions.forget()
    refused = sessions.run(notebook("-1"), RESUME)
    assert refused.ename == "UsageError" and "the file 0.pt has changed" in refused.text, refused.text
    sessions.forget()
    again = sessions.run(notebook("1"), RESUME)
    assert again.status == "ok" and again.steps < 6, again.text
    sessions.forget()
    assert sessions.run(notebook("-1"), "resume=always").status == "ok"


@pytest.mark.parametrize(
    ("data", "loop"),
    [
        (
            "frame = pd.DataFrame({'x': np.arange(6.0), 'y': np.arange(6) % 2})",
            "for _, rows in StratifiedKFold(3).split(frame, frame.y):\n    frame.loc[rows, 'score'] = fit()",
        ),
        ("frame = np.zeros((3, 2))", "for at, _ in enumerate(frame):\n    frame[at] = fit()"),
    ],
    ids=["frame", "array"],
)
def test_a_loop_may_write_to_the_data_that_it_goes_over(sessions, data, loop):
    imports = "import numpy as np, pandas as pd\nfrom sklearn.model_selection import StratifiedKFold\n"
    fit = "def fit():\n    for _ in range(2): step()\n    return model(X).sum().item()\n"
    notebook = Notebook(SPLIT, MODEL + imports + fit + data, f"{loop}\noutcome = pd.DataFrame(frame).to_csv()")
    unbroken = sessions.run(notebook)
    for _ in range(4):
        sessions.forget()
        assert sessions.run(notebook, AT_ONCE).status == "ok"
    sessions.forget()
    last = sessions.run(notebook, RESUME)
    assert last.outcome == unbroken.outcome and last.steps < 4, last.text


@pytest.mark.parametrize("removal", ["os.remove('first/model.pt')", "shutil.rmtree('first')"])
def test_a_later_phase_may_delete_an_earlier_ones_checkpoint(sessions, removal):
    above = f"{MODEL}import os, shutil\nos.makedirs('first', exist_ok=True)"
    first = Notebook(
        SPLIT, above, "for turn in range(3):\n    step()\n    torch.save(turn, 'first/model.pt')\noutcome = 0"
    )
    second = Notebook(SPLIT, "", LOOP.replace("step()", f"step()\n    if turn == 1: {removal}"))
    outcomes = []
    for _ in range(2):
        sessions.forget()
        assert (cell := sessions.run(first, RESUME)).status == "ok", cell.text
        outcomes.append(sessions.run(second, RESUME, runs_above=False).outcome)
    assert cell.steps == 0 and outcomes[0] == outcomes[1] is not None


@pytest.mark.parametrize(
    ("read", "change", "named"),
    [
        ("[open(path).read() for path in glob.glob('data/*.csv')]", "os.remove('data/b.csv')", "the folder data"),
        (
            "[open(path).read() for path in glob.glob('data/*.csv')]",
            "open('data/c.csv', 'w').close()",
            "the folder data",
        ),
        ("load_file('base.safetensors')", "save_file({'w': X + 1}, 'base.safetensors')", "the file base.safetensors"),
    ],
)
def test_other_files_in_a_folder_and_other_base_weights_are_refused(sessions, read, change, named):
    sessions.kernel.ok(f"""{MODEL}
import glob, os, pathlib
from safetensors.torch import load_file, save_file
os.mkdir("data")
pathlib.Path("data/a.csv").write_text("1"), pathlib.Path("data/b.csv").write_text("2")
save_file({{"w": X}}, "base.safetensors")
""")
    above = f"{MODEL}import glob, os\nfrom safetensors.torch import load_file, save_file\n"
    notebook = Notebook(SPLIT, above, f"for turn in range(3):\n    {read}\n    step()\noutcome = 0")
    for steps in (3, 0):
        sessions.forget()
        cell = sessions.run(notebook, RESUME)
        assert (cell.status, cell.steps) == ("ok", steps), cell.text
    sessions.forget()
    refused = sessions.run(notebook._replace(above=above + change), RESUME)
    assert refused.ename == "UsageError" and f"{named} has changed" in refused.text, refused.text


@pytest.mark.parametrize("options", [SPLIT, "nprocs=1"])
@pytest.mark.parametrize(
    "read",
    [
        "import torchvision\n    torchvision.io.read_file('data/4999.csv')",
        "import polars\n    polars.read_csv('data/4999.csv')",
        "list(ThreadPoolExecutor(2).map(Path.read_bytes, sorted(Path('data').iterdir())))",
    ],
    ids=["C++", "Rust", "threads"],
)
def test_a_change_to_one_of_many_files_is_refused_whatever_code_reads_it(sessions, options, read):
    (data := sessions.folder / "data").mkdir()
    for row in range(5000):
        (data / f"{row:04}.csv").write_text("x\n1\n")
    above = f"{MODEL}from concurrent.futures import ThreadPoolExecutor\nfrom pathlib import Path\noutcome = 0"
    notebook = Notebook(options, above, f"for turn in range(2):\n    {read}\n    step()")
    for steps in (2, 0):
        (data / "4999.csv").touch()
        cell = sessions.run(notebook, RESUME)
        assert (cell.status, cell.steps) == ("ok", steps), cell.text
        sessions.forget()
    (data / "4999.csv").write_text("x\n2\n")
    assert "the file data/4999.csv has changed" in sessions.run(notebook, RESUME).text


@pytest.mark.parametrize(
    ("prepare", "read"),
    [
        ("np.savez('rows.npz', x=[VALUE]); rows = np.load('rows.npz')", "rows['x']"),
        (
            "import h5py\npathlib.Path('rows.h5').unlink(True)\n"
            "with h5py.File('rows.h5', 'w') as file: file['x'] = [VALUE]\nrows = h5py.File('rows.h5')['x']",
            "rows[0]",
        ),
        ("np.full(4, VALUE).tofile('rows.bin')", "np.memmap('rows.bin')[0]"),
        (
            "pathlib.Path('rows.db').unlink(True); sql(f'create table rows as select {VALUE}')",
            "sql('select * from rows')",
        ),
        ("np.save('rows.npy', VALUE)", "list(DataLoader(X, 48, num_workers=1)), np.load('rows.npy')"),
    ],
    ids=["opened above", "a handle", "mapped for writing", "a database", "after a loader's workers"],
)
def test_data_is_compared_however_it_was_opened(sessions, prepare, read):
    above = f"{MODEL}import numpy as np, pathlib, sqlite3\n"
    above += "sql = lambda text: sqlite3.connect('rows.db').execute(text)\n"
    loop = LOOP.replace("40", "4").replace("step()", f"{read}; step()")

    def run(value, options):
        sessions.forget()
        return sessions.run(Notebook(SPLIT, f"{above}VALUE = {value}\n{prepare}", loop), options)

    cells = [run(1, AT_ONCE), run(1, AT_ONCE), run(2, RESUME), run(1, RESUME)]
    assert "the file rows." in cells[2].text and cells[2].ename == "UsageError", cells[2].text
    assert [cell.steps for cell in cells] == [2, 2, 0, 2], "".join(cell.text for cell in cells)
    assert not list(sessions.folder.glob("*.edited"))


@pytest.mark.parametrize(
    ("make", "write", "read"),
    [
        (
            "import h5py\nwith h5py.File('rows', 'w') as file: file['x'] = np.zeros(4)",
            "with h5py.File('rows', 'a') as file: file['x'][turn] = turn + 1",
            "h5py.File('rows')['x'][:].tolist()",
        ),
        (
            "rows = sqlite3.connect('rows')\nrows.execute('create table if not exists x(v)')",
            "rows.execute('insert into x values (?)', [turn + 1]); rows.commit()",
            "[value for value, in rows.execute('select * from x')]; rows.close()",
        ),
        (
            "np.memmap('rows', mode='w+', shape=(300 << 20,)).flush()",
            "if turn == 0: np.memmap('rows')[:4] = 1, 2, 3, 4",
            "np.memmap('rows')[:4].tolist()",
        ),
        ("!echo 1 2 3 4 > rows", "pass", "%sx cat rows\noutcome = list(map(int, outcome[0].split()))"),
    ],
    ids=["HDF5", "SQLite", "too large for a copy", "shell"],
)
def test_a_file_that_the_cell_makes_and_fills_ends_whole(sessions, make, write, read):
    cell = f"{make}\nfor turn in range(4):\n    step()\n    {write}\noutcome = {read}"
    notebook = Notebook(SPLIT, f"{MODEL}import numpy as np, sqlite3", cell)
    assert sessions.run(notebook, AT_ONCE).status == "ok"
    sessions.lose()
    last = sessions.run(notebook, RESUME)
    assert (last.outcome, last.steps) == ([1, 2, 3, 4], 3), last.text


def test_a_log_that_is_named_after_an_open_database_has_each_line_once(sessions):
    cell = """
        database = sqlite3.connect("log.db")
        database.executescript("pragma journal_mode=wal; create table if not exists x(v)")
        for turn in range(4):
            step()
            with open("log.db.csv", "a") as log: print(turn, file=log)
        outcome = open("log.db.csv").read().split()
    """
    notebook = Notebook(SPLIT, f"{MODEL}import sqlite3", cell)
    assert sessions.run(notebook, AT_ONCE).status == "ok"
    sessions.lose()
    last = sessions.run(notebook, RESUME)
    assert (last.outcome, last.steps) == (["0", "1", "2", "3"], 3), last.text


def test_an_earlier_phases_file_may_get_other_bytes_until_that_phase_is_trained_anew(sessions):
    above = f"{MODEL}import pathlib, time\nsummary = pathlib.Path('summary')"
    first = Notebook(SPLIT, above, "for turn in range(3): step()\noutcome = summary.write_text(str(time.time()))")
    second = Notebook(SPLIT, "", "for later in range(2):\n    outcome = bool(summary.read_text())\n    step()")
    for steps in (2, 0):
        sessions.forget()
        sessions.run(first, RESUME)
        cell = sessions.run(second, RESUME, runs_above=False)
        assert (cell.status, cell.steps) == ("ok", steps), cell.text
    sessions.forget()
    assert sessions.run(first._replace(cell=f"anew = True\n{first.cell}"), RESUME).steps == 3
    assert "the file summary has changed" in sessions.run(second, "resume=on", runs_above=False).text


@pytest.mark.slow
def test_three_ranks_keep_their_buckets_layout_over_many_sessions(sessions):
    assert_goes_on(sessions, NOTEBOOKS["ddp on three"], stops=10)


def test_a_rank_may_delete_a_folder_with_another_ranks_file_after_the_last_point(sessions):
    cell = """
        os.makedirs("old", exist_ok=True)
        for turn in range(3):
            step()
            open(f"old/{rank}", "w").write("state")
        dist.barrier()
        if rank == 0:
            shutil.rmtree("old")
        outcome = 0
    """
    for steps in (3, 0):
        sessions.forget()
        last = sessions.run(
            Notebook("nprocs=2 init=gloo pull=outcome", f"{MODEL}import shutil, torch.distributed as dist", cell),
            RESUME,
        )
        assert (last.status, last.steps) == ("ok", steps), last.text


def test_an_empty_file_comes_back_with_its_point(sessions):
    notebook = PLAIN._replace(cell=LOOP.replace("step()", "step()\n    open('done', 'w').close()"))
    for _ in range(2):
        sessions.forget()
        cell = sessions.run(notebook, RESUME)
    assert (cell.status, cell.steps) == ("ok", 0) and (sessions.folder / "done").read_text() == "", cell.text


def test_taking_finished_work_over_leaves_no_other_versions(sessions):
    notebook = PLAIN._replace(cell=f"{LOOP}\ntorch.save(model.state_dict(), 'final.pt')")
    for _ in range(2):
        sessions.forget()
        assert (cell := sessions.run(notebook, RESUME)).status == "ok", cell.text
    assert cell.steps == 0 and not (sessions.folder / ".superseded").exists()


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


def test_a_stop_starts_no_further_training_and_no_point_holds_partial_results(sessions):
    phases = PLAIN._replace(cell=LOOP.replace("\noutcome", "\nfor later in range(5):\n    step()\noutcome"))
    stopped = sessions.run(phases, AT_ONCE)
    assert (stopped.status, stopped.steps) == ("ok", 2)
    points = sessions.points()
    more = PLAIN._replace(cell="for more in range(30):\n    step()\nopen('report', 'w').close()")
    below = sessions.run(more, "resume=on", runs_above=False)
    assert "takes no resume points" in below.text and sessions.points() == points
    assert sessions.kernel.value("[run.state for run in __import__('xeus_distributed').runs()]") == ["done", "done"]


def test_stop_after_needs_no_resuming(sessions):
    stopped = sessions.run(NOTEBOOKS["ddp"], "stop_after=1e-9")
    assert stopped.steps == 1 and "partial" in stopped.text and not sessions.has_point()
    assert stopped.outcome[0]["optimizer"] == stopped.outcome[1]["optimizer"]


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


def test_other_numbers_of_ranks_are_refused_and_a_split_cell_may_have_them(sessions):
    sessions.run(NOTEBOOKS["ddp"], AT_ONCE)
    refused = sessions.run(NOTEBOOKS["ddp"]._replace(options="nprocs=1 init=gloo gather=outcome"), RESUME)
    assert refused.status == "error" and "had 2 ranks, and this one has 1" in refused.text
    sessions.clear()
    sessions.forget()
    sessions.run(PLAIN._replace(options="split=always nprocs=2"), AT_ONCE)
    assert sessions.run(PLAIN._replace(options="split=always nprocs=3"), RESUME).steps == 39


def test_a_sweep_runs_only_its_unfinished_trials(sessions):
    cell = """
        open(".probe/trials", "a").write(f"{rate} ")
        optimizer.param_groups[0]["lr"] = rate
        for turn in range(30):
            step()
            assert not (rate == 0.2 and turn == 25 and os.path.exists(".probe/fails"))
        outcome = digests(model=model)
    """
    notebook = Notebook("nprocs=1 each=[0.1,0.2,0.3] as=rate gather=outcome", MODEL, cell)
    unbroken = sessions.run(notebook)
    (sessions.folder / ".probe" / "fails").touch()
    assert sessions.run(notebook, RESUME).ename == "RankError"
    for name in ("fails", "trials"):
        (sessions.folder / ".probe" / name).unlink()
    sessions.forget()
    last = sessions.run(notebook, RESUME)
    assert last.outcome == unbroken.outcome and last.steps < 30, last.text
    assert (sessions.folder / ".probe" / "trials").read_text() == "0.2 "


def files_of(sessions):
    paths = (path for path in sessions.folder.iterdir() if path.suffix in (".log", ".pt"))
    return {path.name: sorted(path.read_text().splitlines()) for path in paths}


@pytest.mark.parametrize(("ending", "last_turn"), [("stop_after", 25), ("error", 25), ("error", 0)])
def test_a_sweeps_files_end_as_an_unbroken_runs(sessions, ending, last_turn):
    cell = f"""
        import pathlib, time
        torch.manual_seed(fold)
        model.apply(lambda layer: getattr(layer, "reset_parameters", int)())
        with open(f"own{{fold}}.log", "a") as log: print("header", file=log)
        if not os.path.exists(f"best{{fold}}.pt"):
            for turn in range(40):
                step()
                pathlib.Path(f"best{{fold}}.pt").write_text(str(turn))
                with open(f"own{{fold}}.log", "a") as log: print(turn, file=log)
                if turn == {last_turn} and fold > 0 and os.path.exists(".probe/breaks"):
                    assert {ending == "stop_after"}
                    time.monotonic = lambda now=time.monotonic: now() + 7200
            pathlib.Path(f"last{{fold}}-{{turn}}.pt").touch()
        with open("results.log", "a") as log: print(fold, turn, file=log)
        outcome = digests(model=model)
    """
    notebook = Notebook("nprocs=2 each=range(4) as=fold gather=outcome", MODEL, cell)
    unbroken, files = sessions.run(notebook), files_of(sessions)
    sessions.clear()
    (sessions.folder / ".probe" / "breaks").touch()
    broken = sessions.run(notebook, f"{RESUME} stop_after=1")
    assert "partial" in broken.text or broken.ename == "RankError"
    (sessions.folder / ".probe" / "breaks").unlink()
    sessions.forget()
    last = sessions.run(notebook, RESUME)
    assert (last.outcome, files_of(sessions)) == (unbroken.outcome, files) and last.steps <= 120, last.text


@pytest.mark.parametrize("is_moved", [False, True], ids=["begun anew above", "in another session"])
def test_files_that_all_trials_write_keep_every_finished_trials_rows(sessions, tmp_path, is_moved):
    above = f"{MODEL}import pathlib\ntable = pathlib.Path('table.pt')\n"
    above += "" if is_moved else "pathlib.Path('results.log').write_text('header\\n'); table.write_text('')"
    cell = """
        for turn in range(3): step()
        assert fold < 3 or not os.path.exists(".probe/fails")
        with open("results.log", "a") as log: print(fold, file=log)
        outcome = table.write_text(f"{table.read_text() if table.exists() else ''}{fold}\\n")
    """
    notebook = Notebook("nprocs=1 each=range(4) as=fold gather=outcome", above, cell)
    (sessions.folder / ".probe" / "fails").touch()
    assert sessions.run(notebook, f"{RESUME} store=runs").ename == "RankError"
    (sessions.folder / ".probe" / "fails").unlink()
    if is_moved:
        shutil.copytree(sessions.folder, tmp_path / "input")
        subprocess.run(["chmod", "-R", "a-w", tmp_path / "input"], check=True)
        sessions.clear()
    sessions.forget()
    last = sessions.run(notebook, f"{RESUME} store={tmp_path / 'input/runs' if is_moved else 'runs'}")
    rows = ["0", "1", "2", "3"]
    assert files_of(sessions) == {"results.log": rows if is_moved else [*rows, "header"], "table.pt": rows}, last.text
    assert last.steps <= 3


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
    assert sessions.run(notebook, RESUME).status == "ok" and files_of(sessions) == {"results.log": ["8", "8"]}


@pytest.mark.parametrize("options", [SPLIT, "nprocs=2 pull=outcome"])
def test_a_map_takes_its_batches_over_without_the_earlier_sessions_key(sessions, options):
    above = """
        import os, xeus_distributed
        def square(number):
            assert number < 15 or not os.path.exists(".probe/fails")
            open(".probe/steps", "a").write(".")
            return number**2
    """
    notebook = Notebook(
        options, above, "outcome = xeus_distributed.map(square, range(20))\nprint(0, file=open('log', 'a'))"
    )
    (sessions.folder / ".probe" / "fails").touch()
    assert sessions.run(notebook, "resume=on").status == "error"
    (sessions.folder / ".probe" / "fails").unlink()
    (sessions.store.parent / "xeus-distributed.key").unlink(missing_ok=True)
    for most in (8, 0):
        sessions.lose()
        last = sessions.run(notebook, "resume=on")
        assert last.outcome == [number**2 for number in range(20)] and last.steps <= most, last.text
        assert (sessions.folder / "log").read_text() == "0\n" * (1 if options == SPLIT else 2)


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


def test_the_models_of_earlier_folds_are_freed(sessions):
    cell = """
        import gc, weakref
        living = []
        for fold in range(3):
            model = make_model()
            optimizer = torch.optim.Adam(model.parameters())
            for turn in range(15):
                step()
            gc.collect()
            living.append(sum(type(one) is nn.Sequential for one in gc.get_objects()))
        outcome = living
    """
    # An earlier test's model may be freed on the way.
    living = sessions.run(Notebook(SPLIT, MODEL, cell), RESUME).outcome
    assert living == sorted(living, reverse=True)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("resume=on group=g", "resume= cannot go with group="),
        ("stop_after=11h", "expected a number of hours"),
        ("stop_after=0", "expected a number of hours"),
        ("resume=perhaps", "expected on or off"),
    ],
)
def test_bad_options(sessions, line, message):
    sessions.kernel.fails(f"%%distributed {line}\npass", "UsageError", message)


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


def test_a_partial_cell_counts_no_more_once_the_notebook_is_run_from_its_top():
    edited = PLAIN._replace(cell=LOOP.replace("40", "4"))
    with Sessions() as sessions:
        sessions.run(PLAIN, "stop_after=1e-9")
        assert "takes no resume points" in sessions.run(edited, RESUME, runs_above=False).text
        sessions.kernel.ok(sessions.kernel.value("get_ipython().history_manager.input_hist_raw[1]"))
        assert "no earlier run" in sessions.run(edited, RESUME).text and sessions.has_point()
