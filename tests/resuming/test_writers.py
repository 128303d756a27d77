"""Files that stay open from turn to turn. Each ends whole, or the loop says that it cannot be resumed."""

import pytest

from .notebooks import MODEL, SPLIT, Notebook
from .sessions import AT_ONCE, RESUME, assert_goes_on

pytestmark = pytest.mark.recovery

ABOVE = f"{MODEL}import codecs, contextlib, io, logging, sqlite3, zipfile, pyarrow as pa, pyarrow.parquet as pq\n"
TABLE = "; rows.execute('drop table if exists x'); rows.execute('create table x(v)')"
INSERT = "rows.execute('insert into x values (?)', [turn])"
SELECT = "rows.commit(); outcome = [value for value, in rows.execute('select * from x')]; rows.close()"
LINES = "outcome = list(map(int, open('rows')))"


def notebook_of(make, write, read):
    return Notebook(SPLIT, ABOVE, f"{make}\nfor turn in range(4):\n    step()\n    {write}\n{read}")


@pytest.mark.parametrize(
    ("make", "write", "read", "cause"),
    [
        (f"rows = sqlite3.connect('rows'){TABLE}", INSERT, SELECT, "the database rows is in a transaction"),
        (
            f"rows = sqlite3.connect('rows'); rows.execute('pragma journal_mode=wal'){TABLE}",
            f"{INSERT}; rows.commit()",
            SELECT,
            "has a write-ahead log",
        ),
        (f"rows = sqlite3.connect(':memory:'){TABLE}", INSERT, SELECT, "`rows` writes to memory"),
        (
            "rows = zipfile.ZipFile(io.BytesIO(), 'w')",
            "rows.writestr(str(turn), '')",
            "outcome = list(map(int, rows.namelist()))",
            "`rows` writes to memory",
        ),
        (
            "rows = None",
            "table = pa.table({'v': [turn]}); rows = rows or pq.ParquetWriter('rows', table.schema); rows.write(table)",
            "rows.close(); outcome = pq.read_table('rows')['v'].to_pylist()",
            "the file rows stays open",
        ),
        (
            "from matplotlib.backends.backend_pdf import Figure, PdfPages\nrows = PdfPages('rows')",
            "rows.savefig(Figure())",
            "outcome = list(range(rows.get_pagecount())); rows.close()",
            "`rows` keeps its file open",
        ),
    ],
    ids=["transaction", "write-ahead log", "database in memory", "archive in memory", "Parquet", "PDF"],
)
def test_a_writer_with_a_state_of_its_own_is_named_and_loses_no_row(sessions, make, write, read, cause):
    notebook = notebook_of(make, write, read)
    first = sessions.run(notebook, AT_ONCE)
    assert first.status == "ok" and cause in first.err, first.text
    sessions.forget()
    last = sessions.run(notebook, RESUME)
    assert last.outcome == [0, 1, 2, 3], last.text


@pytest.mark.parametrize(
    ("make", "write", "read"),
    [
        (
            "stack = contextlib.ExitStack()\nstack.enter_context(contextlib.redirect_stdout(open('rows', 'w')))",
            "print(turn)",
            f"stack.close(); {LINES}",
        ),
        ("rows = codecs.open('rows', 'w', 'utf-8')", "rows.write(f'{turn}\\n')", f"rows.close(); {LINES}"),
        (
            "rows = open('rows', 'wb')",
            "rows.write(bytes([turn]))",
            "rows.close(); outcome = list(open('rows', 'rb').read())",
        ),
        (
            "left = open('left', 'wb'); left.write(bytes(9)); left.flush()\n"
            "rows = logging.Logger(''); rows.addHandler(logging.FileHandler('rows', 'w'))",
            "rows.warning(turn)",
            LINES,
        ),
        (
            "outcome, rows = [], sqlite3.connect('rows')\n"
            "rows.executescript('pragma journal_mode=wal; create table if not exists x as select 0')",
            "outcome.append(turn + rows.execute('select * from x').fetchone()[0])",
            "rows.close()",
        ),
    ],
    ids=["redirected", "codecs", "bytes", "left open", "only read"],
)
def test_a_plain_stream_goes_on(sessions, make, write, read):
    notebook = notebook_of(make, write, read)
    sessions.run(notebook, AT_ONCE)
    sessions.forget()
    last = sessions.run(notebook, RESUME)
    assert (last.outcome, last.steps) == ([0, 1, 2, 3], 3), last.text


def test_an_array_that_a_cell_above_makes_anew_leaves_no_spare_copy(sessions):
    above = f"{MODEL}rows = np.lib.format.open_memmap('rows.npy', 'w+', shape=(4,))"
    notebook = Notebook(SPLIT, above, "for turn in range(4):\n    step()\n    rows[turn] += 1\noutcome = rows.tolist()")
    for options in (AT_ONCE, RESUME, RESUME):
        sessions.forget()
        last = sessions.run(notebook, options)
    assert (last.outcome, last.steps) == ([1] * 4, 0) and not list(sessions.folder.glob("*.edited*")), last.text


def test_a_database_that_a_cell_above_has_opened_goes_on_more_than_once(sessions):
    cell = f"for turn in range(6):\n    step()\n    {INSERT}; rows.commit()\n{SELECT}"
    assert_goes_on(sessions, Notebook(SPLIT, f"{ABOVE}rows = sqlite3.connect('rows'){TABLE}", cell))


@pytest.mark.parametrize("options", [SPLIT, "nprocs=1 pull=outcome"])
def test_a_database_that_the_first_lines_begin_has_their_rows_once(sessions, options):
    cell = """
        import contextlib, sqlite3
        def sql(text):
            with contextlib.closing(sqlite3.connect("study.db")) as database, database:
                return database.execute(text).fetchall()
        sql("create table trials (rate)")
        sql("insert into trials values (0.1)")
        for turn in range(6):
            step()
            if turn == 2:
                sql("insert into trials values (0.2)")
        outcome = digests(model=model), sql("select * from trials")
    """
    assert_goes_on(sessions, Notebook(options, MODEL, cell), stops=4)
