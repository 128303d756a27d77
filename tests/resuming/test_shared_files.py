"""Files that a cell with resume=on shares with the notebook's other cells."""

import os
import textwrap

import pytest

from ..support.kernel import wait_until
from .notebooks import MODEL, PLAIN, SPLIT, Notebook
from .sessions import AT_ONCE, RESUME

pytestmark = pytest.mark.recovery

ABOVE = f"""{MODEL}
import pathlib, shutil, time
def log(*words):
    with open("log", "a") as file:
        file.write(" ".join(map(str, words)) + "\\n")
def rows():
    return open("log").read().splitlines()
"""
FIRST = """
    os.path.exists("log") or log("header")
    for turn in range(4):
        step()
        EACH_TURN
    log("first ended at", turn)
    outcome = rows()
"""
SECOND = "for later in range(3):\n    step()\n    log('second', later, 'after', turn)\noutcome = rows()"


def run_all(sessions, *cells, above=ABOVE):
    """Takes plain cells as text, and others as a notebook with options. Returns the outcomes of those."""
    sessions.forget()
    sessions.kernel.ok(above)
    outcomes = []
    for cell in cells:
        if isinstance(cell, str):
            sessions.kernel.ok(cell)
        else:
            ran = sessions.run(*cell, runs_above=False)
            assert ran.status == "ok", ran.text
            outcomes.append(ran.outcome)
    return outcomes


def rows_of(sessions):
    return (sessions.folder / "log").read_text().splitlines()


def assert_no_other_versions(sessions):
    assert not [*sessions.folder.glob(".superseded/*"), *sessions.folder.glob("*.edited*")]


@pytest.mark.parametrize("options", [SPLIT, "nprocs=1 pull=outcome,turn"])
@pytest.mark.parametrize("each_turn", ["pass", "log('first', turn)"])
def test_two_cells_leave_and_read_the_log_of_an_unbroken_run(sessions, options, each_turn):
    first, second = Notebook(options, "", FIRST.replace("EACH_TURN", each_turn)), Notebook(options, "", SECOND)
    unbroken = run_all(sessions, (first, ""), (second, ""))
    sessions.clear()
    run_all(sessions, (first, AT_ONCE), (second, RESUME))
    run_all(sessions, (first, RESUME), (second, AT_ONCE))
    for _ in range(2):
        assert run_all(sessions, (first, RESUME), (second, RESUME)) == unbroken and rows_of(sessions) == unbroken[1]
    assert run_all(sessions, (first, RESUME)) == unbroken[:1] and rows_of(sessions) == unbroken[1]
    assert_no_other_versions(sessions)


@pytest.mark.parametrize(
    "options", [SPLIT, "nprocs=2 init=gloo pull=outcome", "nprocs=1 each=range(2) as=trial gather=outcome"]
)
def test_a_plain_cells_rows_stay_and_partial_ones_go(sessions, options):
    cell = """
        trained = nn.parallel.DistributedDataParallel(model) if torch.distributed.is_initialized() else model
        for turn in range(6):
            trained(X).sum().backward(); optimizer.step()
            log("turn", turn)
        outcome = log("ended at", turn)
    """
    notebook = Notebook(options, "", cell)
    run_all(sessions, (notebook, ""), "log('plain', 0); log('plain', 1); log('plain', 2)")
    unbroken = sorted(rows_of(sessions))
    sessions.clear()
    stop = f"{RESUME} stop_after=1" if "each" in options else AT_ONCE
    hurry = "if (trial, turn) == (1, 2) and os.path.exists('.probe/late'): "
    hurry += "time.monotonic = lambda now=time.monotonic: now() + 7200"
    if "each" in options:
        notebook = notebook._replace(cell=cell.replace('log("turn", turn)', f'log("turn", turn)\n            {hurry}'))
    (sessions.folder / ".probe" / "late").touch()
    for session, resuming in enumerate([stop, stop, RESUME]):
        run_all(sessions, (notebook, resuming), f"log('plain', {session})")
        (sessions.folder / ".probe" / "late").unlink(missing_ok=True)
    assert sorted(rows_of(sessions)) == unbroken


def test_a_logger_that_a_cell_above_has_opened_gets_each_line_once(sessions):
    above = f"""{ABOVE}
import logging
logger = logging.Logger("training")
logger.addHandler(logging.FileHandler("log"))
logger.warning("session %s", os.urandom(4).hex())
"""
    cell = """
        logger.warning("began")
        for turn in range(4):
            step()
            logger.warning("turn %s", turn)
            while turn == 2 and not os.path.exists(".probe/go"):
                tick()
        outcome = logger.warning("ended")
    """
    notebook = Notebook(SPLIT, above, cell)
    run_all(sessions, (notebook, AT_ONCE), above=above)
    sessions.forget()
    running = sessions.start(notebook, "resume=on")
    sessions.wait_for_steps(running, 3)
    size = (sessions.folder / "log").stat().st_size
    wait_until(lambda: any(path.read_text().split()[:1] == [str(size)] for path in sessions.store.glob("*/log_end.*")))
    sessions.lose()
    (sessions.folder / ".probe" / "go").touch()
    for _ in range(2):
        run_all(sessions, (notebook, RESUME), above=above)
    own = [row for row in rows_of(sessions) if not row.startswith("session")]
    assert own == ["began", "turn 0", "turn 1", "turn 2", "turn 3", "ended"] and len(rows_of(sessions)) == 6 + 4
    assert_no_other_versions(sessions)


@pytest.mark.parametrize("add", ["log('row')", "pathlib.Path('log').write_text(open('log').read() + 'row\\n')"])
def test_a_takeover_that_is_lost_costs_no_row(sessions, add):
    cell = f"""
        for turn in range(2):
            step()
        before = rows()
        while os.path.exists(".probe/wait"):
            tick()
        {add}
        outcome = before, rows()
    """
    notebook, expected = Notebook(SPLIT, ABOVE, cell), [(["old"], ["old", "row"])]
    assert run_all(sessions, "log('old')", (notebook, RESUME)) == expected
    (sessions.folder / ".probe" / "wait").touch()
    sessions.forget()
    sessions.lose_after(notebook, 1)
    (sessions.folder / ".probe" / "wait").unlink()
    assert run_all(sessions, (notebook, RESUME)) == expected and rows_of(sessions) == ["old", "row"]
    assert_no_other_versions(sessions)


def test_a_row_that_another_program_adds_during_a_takeover_stays(sessions):
    cell = """
        for turn in range(2):
            step()
        log("took", time.time())
        outcome = os.path.exists(".probe/other") and os.system("echo other >> log")
    """
    run_all(sessions, "log('old')", (notebook := PLAIN._replace(cell=cell), RESUME))
    first = rows_of(sessions)
    run_all(sessions, (notebook, RESUME))
    assert rows_of(sessions) == first
    (sessions.folder / ".probe" / "other").touch()
    run_all(sessions, (notebook, RESUME))
    assert {*first, "other"} <= set(rows_of(sessions))


def test_jobs_that_ran_side_by_side_cut_none_of_each_others_rows(sessions):
    cell = """
        log("NAME began")
        while not {"A began", "B began"} <= set(rows()):
            tick()
        for turn in range(5):
            step()
            log("NAME", turn)
    """
    cells = {name: textwrap.dedent(cell).replace("NAME", name) + f"{name!r};" * 30 for name in "AB"}
    cells = {name: text + f"\n{name!r}" * 60 for name, text in cells.items()}
    line = "%%distributed nprocs=1"
    jobs = (f"{line} {AT_ONCE} background={name}\n{text}" for name, text in cells.items())
    run_all(sessions, *jobs, "%distributed attach A", "%distributed attach B")
    before = set(rows_of(sessions))
    run_all(sessions, f"{line} {RESUME}\n{cells['A']}")
    assert set(rows_of(sessions)) == before | {f"A {turn}" for turn in range(5)} and "B 1" in before


def test_phases_that_write_one_checkpoint_leave_no_spare_copies(sessions):
    cell = "for turn in range(TURNS):\n    step()\n    outcome = open('best', 'w').write(f'TURNS {turn}')"
    first, second = (PLAIN._replace(cell=cell.replace("TURNS", turns) + f"\n{turns}" * 30) for turns in "45")
    run_all(sessions, (first, AT_ONCE), (second, RESUME))
    for last in (AT_ONCE, RESUME, RESUME):
        run_all(sessions, (first, RESUME), "assert open('best').read() == '4 3'", (second, last))
    assert (sessions.folder / "best").read_text() == "5 4"
    assert_no_other_versions(sessions)


def test_a_folder_that_one_rank_deleted_does_not_return_with_anothers_point(sessions):
    cell = """
        wrapped = nn.parallel.DistributedDataParallel(model)
        for turn in range(2):
            wrapped(X).sum().backward(); optimizer.step()
            os.makedirs(f"checkpoint{turn}", exist_ok=True)
            open(f"checkpoint{turn}/{rank}", "w").write("state")
            if (rank, turn) == (0, 1):
                while not os.path.exists(".probe/passed"):
                    tick()
                shutil.rmtree("checkpoint0")
        outcome = open(".probe/passed", "w").close()
    """
    for _ in range(2):
        run_all(sessions, (Notebook("nprocs=2 init=gloo pull=outcome", "", cell), RESUME))
        assert [path.name for path in sessions.folder.glob("checkpoint*")] == ["checkpoint1"]


def test_a_log_that_a_turn_begins_with_its_header_has_each_row_once(sessions):
    cell = """
        for turn in range(6):
            step()
            if turn == 0:
                open("table", "w").write("header\\n")
            outcome = open("table", "a").write(f"{turn}\\n")
    """
    for number, options in enumerate((AT_ONCE, AT_ONCE, RESUME)):
        run_all(sessions, (PLAIN._replace(cell=cell), options), f"open('table', 'a').write('below{number}\\n')")
    rows = (sessions.folder / "table").read_text().split()
    assert sorted(rows) == [*"012345", "below0", "below1", "below2", "header"]
    assert_no_other_versions(sessions)


def test_a_file_that_a_cell_above_makes_again_is_no_edit(sessions):
    cell = PLAIN._replace(cell="for turn in range(3):\n    outcome = step(), open('best', 'w').write(str(turn))")
    for options in (AT_ONCE, RESUME, RESUME):
        run_all(sessions, "open('best', 'w').write('none')", (cell, options))
    assert (sessions.folder / "best").read_text() == "2"
    assert_no_other_versions(sessions)


@pytest.mark.parametrize("write", ["log(turn)", "print(turn, file=held, flush=True)"])
def test_a_row_that_another_program_adds_during_the_training_stays(sessions, write):
    cell = f"""
        held = open("log", "a") if {"held" in write} else None
        for turn in range(3):
            step()
            {write}
            while turn == 1 and not os.path.exists(".probe/go"):
                tick()
        outcome = turn
    """
    running = sessions.start(notebook := Notebook(SPLIT, ABOVE, cell), "resume=on")
    sessions.wait_for_steps(running, 3)

    def is_noticed():
        with open(sessions.folder / "log", "a") as log:
            log.write("other\n")
        return any("grew unseen" in path.read_text() for path in sessions.store.glob("*/files"))

    wait_until(is_noticed)
    sessions.lose()
    added = rows_of(sessions).count("other")
    (sessions.folder / ".probe" / "go").touch()
    run_all(sessions, (notebook, RESUME))
    assert rows_of(sessions).count("other") == added and rows_of(sessions)[-1] == "2"


RECORD = """
    for turn in range(TURNS):
        step()
        pathlib.Path("best").write_text(f"TURNS {turn}")
    table = pathlib.Path("log")
    outcome = table.write_text(f"{table.read_text() if table.exists() else ''}TURNS ended at {turn}\\n")
"""


def phases(*options):
    cells = (textwrap.dedent(RECORD).replace("TURNS", turns) + f"{turns}\n" * 60 for turns in "456")
    return [Notebook(of_cell, "", cell) for of_cell, cell in zip(options, cells, strict=False)]


@pytest.mark.parametrize("stopped", range(3))
def test_a_table_of_three_phases_keeps_no_partial_row(sessions, stopped):
    cells = phases(SPLIT, SPLIT, SPLIT)
    run_all(sessions, *((cell, AT_ONCE if number == stopped else RESUME) for number, cell in enumerate(cells)))
    for _ in range(2):
        run_all(sessions, *((cell, RESUME) for cell in cells))
        assert rows_of(sessions) == ["4 ended at 3", "5 ended at 4", "6 ended at 5"]
    assert (sessions.folder / "best").read_text() == "6 5" and not list(sessions.folder.glob("*.edited*"))


def test_a_table_that_a_sweep_shares_with_other_cells_stays_as_it_is(sessions):
    cells = phases(SPLIT, "nprocs=1 each=range(2) as=trial gather=outcome", SPLIT)
    for _ in range(2):
        run_all(sessions, *((cell, RESUME) for cell in cells))
        assert rows_of(sessions) == ["4 ended at 3", "5 ended at 4", "5 ended at 4", "6 ended at 5"]
    assert not list(sessions.folder.glob("*.edited*"))


def test_a_background_job_sees_what_has_changed_since_its_last_run(sessions):
    cells = []
    for name, phase in zip("AB", phases("", ""), strict=True):
        cells += [f"%%distributed nprocs=1 resume=on background={name}\n{phase.cell}", f"%distributed attach {name}"]
    for _ in range(2):
        run_all(sessions, *cells)
        assert rows_of(sessions) == ["4 ended at 3", "5 ended at 4"]
    run_all(sessions, "open('best', 'w').write('mine')", *cells)
    assert (sessions.folder / "best.edited").read_text() == "mine"


@pytest.mark.parametrize("target", ["best", "tuned"])
@pytest.mark.parametrize("is_plain", [True, False])
def test_a_changed_file_is_refused_even_if_the_cell_overwrites_it(sessions, target, is_plain):
    first, more = (phase._replace(cell=phase.cell.replace('"log"', '".probe/log"')) for phase in phases(SPLIT, SPLIT))
    tuning = (
        f"start = open('best').read()\nfor later in range(3):\n    outcome = step(), open({target!r}, 'w').write('')"
    )
    fresh, tuning = f"{MODEL}\ndel turn", PLAIN._replace(cell=tuning)
    for options in (AT_ONCE, RESUME):
        run_all(sessions, (first, RESUME), fresh, (tuning, options))
    for _ in range(2):
        run_all(sessions, (first, RESUME), "open('best', 'w').write('more')" if is_plain else (more, RESUME), fresh)
        for _ in range(2):
            assert "the file best has changed" in sessions.run(tuning, RESUME, runs_above=False).text


@pytest.mark.parametrize(
    ("add", "between"),
    [
        ("log(ROW)", ""),
        ("log(ROW)", "log('plain')"),
        ("pathlib.Path('log').write_text(open('log').read() + f'{ROW}\\n')", ""),
    ],
)
def test_a_cell_between_two_trainings_reads_no_row_of_the_unfinished_one(sessions, add, between):
    first, second = (
        PLAIN._replace(cell=f"for {name} in range({turns}):\n    step()\n    {add.replace('ROW', row)}\noutcome = 0")
        for name, turns, row in [("turn", 2, "turn"), ("later", 6, "10 + later")]
    )
    look = f"assert [row for row in rows() if row != 'plain'] == ['header', '0', '1'], rows()\n{between}"
    run_all(sessions, "log('header')")
    run_all(sessions, (first, RESUME), look, (second, AT_ONCE))
    run_all(sessions, (first, RESUME))
    assert any("\n11\n" in path.read_text() for path in sessions.folder.glob(".superseded/*"))
    for options in (AT_ONCE, RESUME):
        run_all(sessions, (first, RESUME), look, (second, options))
    assert [row for row in rows_of(sessions) if row != "plain"] == ["header", "0", "1", *map(str, range(10, 16))]
    assert_no_other_versions(sessions)


def test_a_log_that_the_cell_has_yet_to_write_to_is_none_of_its_data(sessions):
    above = f"{ABOVE}held = open('log', 'a'); print('session', time.time(), file=held, flush=True)"
    for options in (AT_ONCE, RESUME):
        run_all(sessions, (PLAIN, options), above=above)
    assert len(rows_of(sessions)) == 2


ADD_TO_TABLE = "pathlib.Path('log').write_text(open('log').read() + f'{ROW}\\n')"


def fail_and_train_the_first_again(sessions, add, options):
    """Returns the two cells."""
    first, second = (
        PLAIN._replace(cell=f"for {name} in range({turns}):\n    step()\n    {add.replace('ROW', row)}\noutcome = 0")
        for name, turns, row in [("turn", 2, "turn"), ("later", 4, "10 + later")]
    )
    stopped = "\n    assert later < 2 or os.path.exists('.probe/go')\noutcome"
    second = second._replace(cell=second.cell.replace("\noutcome", stopped))
    run_all(sessions, "log('header')", (first, RESUME))
    assert sessions.run(second, options, runs_above=False).ename == "AssertionError"
    (sessions.folder / ".probe" / "go").touch()
    assert "trains again" in sessions.run(first._replace(above=ABOVE), RESUME).text
    return first, second


# On default settings, three quick steps leave no point. The test after this one has the table with a point.
@pytest.mark.parametrize(("add", "options"), [("log(ROW)", RESUME), (ADD_TO_TABLE, "resume=on")], ids=["log", "table"])
def test_run_all_in_the_stopped_kernel_and_then_in_another_loses_no_row(sessions, add, options):
    first, second = fail_and_train_the_first_again(sessions, add, options)
    assert sessions.run(second, RESUME, runs_above=False).status == "ok"
    rows = rows_of(sessions)
    assert [row for row in rows if len(row) == 2] == ["10", "11", "12", "13"]
    run_all(sessions, (first, RESUME), (second, RESUME))
    assert rows_of(sessions) == rows


def test_a_point_is_refused_if_a_cell_above_has_trained_again_and_changed_its_table(sessions):
    # Each turn outlasts the gap between two points.
    _, second = fail_and_train_the_first_again(sessions, f"time.sleep(0.3); {ADD_TO_TABLE}", RESUME)
    assert "the file log has changed" in sessions.run(second, RESUME, runs_above=False).text
    assert any(path.read_text().endswith("10\n11\n12\n") for path in sessions.folder.glob(".superseded/*"))


def test_a_takeover_keeps_the_lines_of_a_log_that_has_become_shorter(sessions):
    cell = PLAIN._replace(cell="for turn in range(3):\n    outcome = step(), log('turn', turn)")
    run_all(sessions, (cell, RESUME))
    run_all(sessions, "pathlib.Path('log').write_text('mine\\nturn 1\\n')", (cell, RESUME))
    assert sorted(rows_of(sessions)) == ["mine", "turn 0", "turn 1", "turn 2"]


def test_a_cell_below_a_partial_job_takes_no_points(sessions):
    job = "%%distributed nprocs=1 background=job pull=turn {}\nfor turn in range(4):\n    step()"
    below = PLAIN._replace(cell="for _ in range(2):\n    outcome = step(), log('after', turn)")
    for options in (AT_ONCE, RESUME):
        run_all(sessions, job.format(options), "%distributed attach job", (below, RESUME))
    assert rows_of(sessions) == ["after 3"] * 2


def test_a_log_that_is_moved_between_two_trainings_has_each_ones_lines_alone(sessions):
    first, second = (
        PLAIN._replace(cell=f"for {name} in range({turns}):\n    outcome = step(), log({name!r}, {name})")
        for name, turns in [("turn", 2), ("later", 4)]
    )
    for options in (AT_ONCE, RESUME, RESUME):
        run_all(sessions, (first, RESUME), "os.replace('log', 'first')", (second, options))
        assert (sessions.folder / "first").read_text() == "turn 0\nturn 1\n"
    assert rows_of(sessions) == [f"later {turn}" for turn in range(4)]
    assert_no_other_versions(sessions)


def test_a_cell_between_two_trainings_finds_no_checkpoint_of_the_unfinished_one(sessions):
    first, second = (
        PLAIN._replace(cell=f"for {name} in range{turns}:\n    outcome = step(), torch.save(0, f'{{{name}}}.pt')")
        for name, turns in [("turn", (0, 2)), ("later", (2, 7))]
    )
    look = "assert sorted(map(str, pathlib.Path().glob('*.pt'))) == ['0.pt', '1.pt']"
    for options in (AT_ONCE, AT_ONCE, RESUME):
        run_all(sessions, (first, RESUME), look, (second, options))
    assert len(list(sessions.folder.glob("*.pt"))) == 7
    assert_no_other_versions(sessions)


def test_a_takeover_adds_nothing_to_a_log_whose_lines_were_shortened(sessions):
    cell = PLAIN._replace(cell="for turn in range(3):\n    outcome = step(), log('turn', turn)")
    run_all(sessions, (cell, RESUME), "pathlib.Path('log').write_text('0\\n1\\n2\\n')")
    run_all(sessions, (cell, RESUME))
    assert rows_of(sessions) == ["0", "1", "2"]


def test_a_row_from_the_tick_in_which_the_cell_ended_stays(sessions):
    cell = PLAIN._replace(cell="for turn in range(3):\n    outcome = step(), log('turn', turn)")
    run_all(sessions, (cell, AT_ONCE), "log('plain')")
    signs = (path for name in ("files", "job.json", "lock", "outcome") for path in sessions.store.glob(f"*/{name}"))
    ended_at = max(path.stat().st_mtime_ns for path in signs)
    os.utime(sessions.folder / "log", ns=(ended_at, ended_at))
    run_all(sessions, (cell, RESUME))
    assert sorted(rows_of(sessions)) == ["plain", "turn 0", "turn 1", "turn 2"]
