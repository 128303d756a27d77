"""Sweeps and maps run only what they have not finished."""

import shutil
import subprocess

import pytest

from .notebooks import MODEL, SPLIT, Notebook
from .sessions import RESUME

pytestmark = pytest.mark.recovery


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
