"""The files and folders that a training writes end as an unbroken run leaves them."""

import os
import textwrap

import pytest

from .notebooks import LOOP, MODEL, NOTEBOOKS, PLAIN, SPLIT, Notebook
from .sessions import AT_ONCE, RESUME, assert_goes_on

pytestmark = pytest.mark.recovery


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


@pytest.mark.parametrize("key", ["getctime", "getmtime"])
def test_checkpoints_return_in_the_order_of_their_times(sessions, key):
    cell = f"""
        import glob, time
        def save(name):
            os.makedirs(f"ck{{name}}", exist_ok=True)
            torch.save(model.state_dict(), f"ck{{name}}/model.pt"); time.sleep(0.02)
        save("untrained")
        for turn in range(8):
            step(); save(5 * turn % 8)
        outcome = [sorted(glob.glob(pattern), key=os.path.{key}) for pattern in ("ck*/model.pt", "ck*")]
    """
    assert_goes_on(sessions, Notebook(SPLIT, MODEL, cell), stops=5)


def test_a_folder_that_the_cell_moves_is_not_there_before(sessions):
    cell = """
        import glob, shutil
        for fold in range(3):
            os.makedirs("latest/inner")
            for turn in range(3):
                step()
            torch.save(model.state_dict(), "latest/inner/model.pt")
            shutil.move("latest", f"fold{fold}")
        outcome = sorted(glob.glob("fold*/**", recursive=True))
    """
    assert_goes_on(sessions, Notebook(SPLIT, MODEL, cell), stops=4)


@pytest.mark.parametrize("clearing", ["shutil.rmtree('out')", "os.remove('out/new/model.pt'); os.rmdir('out/new')"])
def test_a_folder_that_turns_empty_stays(sessions, clearing):
    cell = f"""
        for fold in range(3):
            for turn in range(2):
                step()
                torch.save(model.state_dict(), "out/new/model.pt")
            {clearing}
            os.makedirs("out/new")
        outcome = digests(model=model), os.listdir("out/new")
    """
    above = f"{MODEL}import shutil; os.makedirs('out/new', exist_ok=True)"
    assert_goes_on(sessions, Notebook(SPLIT, above, cell), stops=4)


ADD_ROW = """
import pandas, polars
def rows():
    return {0}.read_csv("rows.csv")["row"].to_list() if os.path.exists("rows.csv") else []
def add(row):
    {0}.DataFrame(dict(row=[*rows(), row])).{1}("rows.csv")
"""


@pytest.mark.parametrize("library", ["pandas to_csv", "polars write_csv"])
@pytest.mark.parametrize("first", ["", "rows() or add(-1)"])
def test_a_table_that_the_loop_and_the_last_lines_rewrite_has_each_row_once(sessions, library, first):
    cell = "for epoch in range(3):\n    for turn in range(3): step()\n    add(epoch)\nadd(9); outcome = rows()"
    notebook = Notebook(SPLIT, MODEL + ADD_ROW.format(*library.split()) + first, cell)
    for options in [AT_ONCE] * 4 + [RESUME] * 3:
        sessions.forget()
        last = sessions.run(notebook, options)
        assert last.status == "ok", last.text
    assert sessions.kernel.value("rows()") == [-1] * bool(first) + [0, 1, 2, 9]


@pytest.mark.parametrize(
    "save",
    [
        "polars.DataFrame({'row': [turn]}).write_parquet(name)",
        "safetensors.torch.save_file({'row': torch.tensor(turn)}, name)",
        "pyarrow.parquet.write_table(pyarrow.table({'row': [turn]}), name)",
    ],
)
def test_compiled_codes_file_of_a_partial_fold_does_not_pass_for_a_finished_one(sessions, save):
    cell = f"""
        for name in "ab":
            if not os.path.exists(name):
                for turn in range(4):
                    step()
                {save}
        outcome = digests(model=model)
    """
    assert_goes_on(sessions, Notebook(SPLIT, f"import polars, pyarrow.parquet, safetensors.torch{MODEL}", cell))
