"""Other data, code or settings, and loops that cannot be saved, are refused by name."""

import pytest

from .notebooks import LOOP, MODEL, NOTEBOOKS, PLAIN, SPLIT, Notebook
from .sessions import AT_ONCE, RESUME

pytestmark = pytest.mark.recovery

SAY = "import sys\noutcome, say = 0, lambda: print('stepped', file=sys.stderr)\n"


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


def test_always_goes_on_despite_a_change(sessions):
    notebook = Notebook(SPLIT, MODEL + "name = os.urandom(3).hex()", f"name\n{LOOP}")
    unbroken = sessions.run(notebook)
    sessions.run(notebook, AT_ONCE)
    sessions.forget()
    assert "write resume=always" in sessions.run(notebook, RESUME).text
    last = sessions.run(notebook, "resume=always")
    assert (last.outcome, last.steps) == (unbroken.outcome, 39) and "`name`" in last.text


def test_another_setting_of_the_optimizer_stops_the_run(sessions):
    first_line = "optimizer.param_groups[0]['weight_decay'] = 1e-9 * os.path.getsize('.probe/steps')\n"
    notebook = PLAIN._replace(cell=first_line + LOOP)
    sessions.run(notebook, AT_ONCE)
    sessions.forget()
    assert "the optimizer's weight_decay is 2e-09, and was 0" in sessions.run(notebook, RESUME).text


def test_an_item_that_has_gone_already_is_not_taken_for_its_neighbour(sessions):
    cell = "for fold in range(5):\n    step()\n    pending.pop(fold, None)\noutcome = list(pending)"
    notebook = Notebook(SPLIT, MODEL + "pending = dict.fromkeys([0, 7, 8])", cell)
    sessions.run(notebook, AT_ONCE)
    sessions.forget()
    last = sessions.run(notebook._replace(above=notebook.above.replace("[0, 7", "[7")), "resume=always")
    assert (last.outcome, last.steps) == ([7, 8], 4), last.text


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
        (
            "from PIL import Image, ImageDraw\npen = ImageDraw.Draw(Image.new('L', (4, 1)))",
            "for turn in range(4):\n    pen.point((turn, 0), 9)\n    step()\n    say()",
            "`pen.im` is part of a changing Image",
        ),
        (
            "import weakref\nturns = weakref.WeakKeyDictionary()",
            "for turn in range(4):\n    turns[model] = turn\n    step()\n    say()",
            "`turns.data[0]` cannot be saved",
        ),
        ("", "list(map(lambda _: (step(), say()), range(4)))", "outside any loop"),
    ],
)
def test_what_cannot_be_resumed_says_so_at_its_first_step(sessions, above, cell, cause):
    first = sessions.run(Notebook(SPLIT, f"{MODEL}{SAY}{above}", cell), RESUME)
    assert first.steps == 4 and cause in first.err.partition("stepped")[0], first.text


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


def test_other_numbers_of_ranks_are_refused_and_a_split_cell_may_have_them(sessions):
    sessions.run(NOTEBOOKS["ddp"], AT_ONCE)
    refused = sessions.run(NOTEBOOKS["ddp"]._replace(options="nprocs=1 init=gloo gather=outcome"), RESUME)
    assert refused.status == "error" and "had 2 ranks, and this one has 1" in refused.text
    sessions.clear()
    sessions.forget()
    sessions.run(PLAIN._replace(options="split=always nprocs=2"), AT_ONCE)
    assert sessions.run(PLAIN._replace(options="split=always nprocs=3"), RESUME).steps == 39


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


# Each has the cells above, with a 1 that becomes a 2, what a turn does first, and words of the refusal.
INDIRECT = [
    ("np.random.seed({})", "pass", "the seed of numpy.random"),
    ("random.seed({})", "pass", "the seed of random"),
    ("draws = np.random.default_rng({})", "draws.random()", "the seed in `draws`"),
    ("draws = np.random.RandomState({})", "draws.rand()", "the seed in `draws`"),
    ("draws = random.Random({})", "draws.random()", "the seed in `draws`"),
    ("rows = DataLoader(X, 48, True, generator=torch.Generator().manual_seed({}))", "list(rows)", "the seed in `rows`"),
    ("model[1].train({} == 1)", "pass", "are in eval mode"),
    ("model[0].weight.register_hook(lambda gradient: gradient * {});", "pass", "the code of `<lambda>`"),
    ("def scale(): return {}\nname = 'scale'", "globals()[name]()", "the code of `scale`"),
    ("class Scale:\n    by = {}\nname = 'Scale()'", "eval(name)", "the code of `Scale`"),
    (
        "import functools, statistics\nvars(statistics).pop('extra', None)\n"
        "if {} == 2: statistics.extra = functools.partial(int)",
        "hasattr(statistics, 'extra') and statistics.extra()",
        "functions are replaced",
    ),
    ("import statistics; statistics.extra = lambda: {}", "statistics.extra()", "the code of `<lambda>`"),
]


@pytest.mark.parametrize(("above", "turn", "named"), INDIRECT)
def test_a_change_that_no_variable_shows_is_refused(sessions, above, turn, named):
    def run(number, options):
        sessions.forget()
        cell = f"for turn in range(3):\n    {turn}\n    step()\noutcome = None"
        return sessions.run(Notebook(SPLIT, MODEL + above.format(number), cell), options)

    assert "partial" in run(1, AT_ONCE).text
    assert named in (refused := run(2, RESUME)).text and refused.steps == 0, refused.text
    assert "going on from" in (last := run(1, RESUME)).text and last.status == "ok", last.text


def test_the_mode_that_a_failed_attempt_has_left_is_no_change(sessions):
    notebook = Notebook(SPLIT, MODEL, "model.eval()\nfor turn in range(3):\n    step()\noutcome = None")
    assert sessions.run(notebook._replace(cell="model.eval(); stap()"), RESUME).ename == "NameError"
    assert "partial" in sessions.run(notebook, AT_ONCE, runs_above=False).text
    sessions.forget()
    assert "going on from" in (last := sessions.run(notebook, RESUME)).text and last.status == "ok", last.text
