"""A map takes over only its own results."""

import re
import shutil

import pytest

D = "%%distributed nprocs=2"
FOLDS = """
import os, xeus_distributed as xd
def predict(item):
    assert (weight, item) != (20, 3) or os.path.exists("mended")
    return weight * item
weights = [10, 20, 30]
"""


@pytest.fixture
def notebook(xkernel):
    shutil.rmtree(xkernel.state / "xeus-distributed", ignore_errors=True)
    xkernel.ok(FOLDS)
    yield xkernel
    (xkernel.folder / "mended").unlink(missing_ok=True)


def run_in(cell):
    return re.search(r'resume="([^"/]+)', cell.text)[1]


def taken(cell):
    return list(map(int, re.findall(r"took over (\d+)", cell.err)))


def folds(first_line, resume):
    return (
        f"{first_line}\nout = []\nfor weight in weights:\n    out.append(xd.map(predict, range(4), resume={resume!r}))"
    )


@pytest.mark.parametrize("first_line", [f"{D} pull=out", "pass"])
@pytest.mark.parametrize("is_function_changed", [False, True])
def test_no_fold_gets_anothers_rows(notebook, first_line, is_function_changed):
    run = run_in(failure := notebook.run(folds(first_line, True)))
    assert "1 of 4 items failed" in failure.text
    notebook.ok("open('mended', 'w').close()\nweights = [30, 20, 40]")
    if is_function_changed:
        notebook.ok("def predict(item): return item * weight")
    cell = notebook.ok(folds(first_line, run if is_function_changed else True))
    assert notebook.value("out") == [[weight * item for item in range(4)] for weight in (30, 20, 40)]
    assert taken(cell) == [3] and f"took nothing over from {run}" in cell.err


def test_a_fold_that_took_the_only_map_of_a_run_is_found_out_by_the_next(notebook):
    notebook.ok("weights = [20, 10, 30]")
    run = run_in(notebook.fails(folds(D, False), "RankError"))
    notebook.ok("del weights[0]")
    notebook.fails(folds(D, run), "RankError", "took that run's results for another `weight`")
    notebook.ok(folds(f"{D} pull=out", True))
    assert notebook.value("out") == [[0, 10, 20, 30], [0, 30, 60, 90]]


def test_a_named_run_is_refused_if_it_is_unknown_or_its_maps_cannot_be_told_apart(notebook):
    cell = f"{D} pull=out\nout = [xd.map(lambda x: x + 1, [1, 0]), xd.map(lambda x: 4 // x, [1, 0])]"
    run = run_in(notebook.fails(cell, "RankError"))
    mended = "xd.map(lambda x: x and 8 // x, [1, 0], resume={!r})"
    notebook.fails(f"{D}\n{mended.format('nightly')}", "RankError", "there is no such run")
    notebook.fails(mended.format(run), "ValueError", f'resume="{run}/1" (2 results) or resume="{run}/2" (1 results)')
    assert notebook.value(mended.format(f"{run}/2")) == [4, 0]


SET_UP = """
import functools, numpy, sys, torch, map_helper
model = torch.nn.Sequential(torch.nn.Linear(1, 5000), torch.nn.Dropout())
table, holder = {1: 1, 2: 2}, type("Holder", (), {"scale": 1, "__call__": lambda self, x: self.scale / x})()
arrays = [numpy.zeros(4, "i4") for _ in range(2000)]
def closure(scale): return lambda x: scale / x
def inner(x): return table[1] / x
def importing(x):
    import map_lazy
    return map_lazy.SCALE / x
"""
CHANGES = [
    ("lambda x: model and 1 / x", "model[0].weight.data[-1] += 1"),
    ("lambda x: model and 1 / x", "model.eval()"),
    ("lambda x: inner(x)", "table[1] = 5"),
    ("lambda x: inner(x)", "table[1] = table.pop(1)"),
    ("lambda x: arrays and 1 / x", "arrays[7] = arrays[7].view('f4')"),
    ("table.__getitem__", "table[2] = 7"),
    ("table.pop", "table.update({1: 8, 2: 9})"),
    ("holder", "type(holder).scale = 2"),
    ("closure(weights[0])", "weights[0] += 1"),
    ("lambda x, scale=weights[0]: scale / x", "weights[0] += 1"),
    ("functools.partial(divmod, weights[0])", "weights[0] += 1"),
    ("lambda x: map_helper.divide(x)", "map_helper._scale = 2"),
    ("importing", "open('map_lazy.py', 'w').write('SCALE = 22'); del sys.modules['map_lazy']"),
]


def test_any_change_to_what_the_function_reads_makes_it_another_function(notebook):
    (notebook.folder / "map_helper.py").write_text("_scale = 1\ndef divide(x): return _scale / x")
    (notebook.folder / "map_lazy.py").write_text("SCALE = 1")
    notebook.ok(SET_UP)
    for function, change in CHANGES:
        code = f"xd.map({function}, [1, 2, 0], resume=True, errors='keep');"
        notebook.ok(code)
        assert taken(notebook.ok(code)) == [2], function
        cell = notebook.ok(f"{change}\n{code}")
        assert not taken(cell) and 'resume="' in cell.err, change


@pytest.mark.parametrize("first_line", [f"{D} pull=got", f"{D} group=g pull=got", "pass"])
def test_what_use_changes_does_not_make_another_function(notebook, first_line):
    notebook.ok("""
        import random
        calls, generator, items = [], random.Random(0), [1, 2, 0, 4]
        def invert(item):
            calls.append(generator.random())
            return 4 // item
    """)
    cell = f"{first_line}\ngot = xd.map(invert, items, resume=True, errors='keep')"
    notebook.ok(cell)
    notebook.ok("items[2] = -1")
    assert taken(notebook.ok(cell)) == [3] and notebook.value("got") == [4, 2, -4, 1]


def test_what_cannot_be_read_is_not_taken_for_unchanged(notebook):
    notebook.ok("scales = (1 for _ in range(9))")
    cell = "xd.map(lambda x: next(scales) / x, [1, 0], resume=True, errors='keep');"
    notebook.ok(cell)
    assert "`scales` cannot be compared" in notebook.ok(cell).err


def test_equal_maps_and_trials_keep_their_own_rows(notebook):
    notebook.ok("def read(item): return {'a': 'aa', 'b': 'b'}[open('mended').read()][item]")
    code = """
        out = []
        for text in "ab":
            open("mended", "w").write(text)
            out.append(xd.map(read, [0, 1], resume=True))
    """
    for _ in range(2):
        notebook.fails(code, "MapError")
        assert notebook.value("out") == [["a", "a"]]
    sweep = f"{D} each=[1,1] as=n gather=got\ngot = xd.map(lambda x: os.getpid() // x, [1, 0], None, True, 'keep')[0]"
    notebook.ok(sweep)
    first = notebook.value("sorted(got)")
    notebook.ok(sweep)
    assert notebook.value("sorted(got)") == first and first[0] != first[1]


def test_items_count_by_their_contents(notebook):
    notebook.ok("""
        import numpy, pandas
        pandas.DataFrame({"words": [["a", "b"], ["c"]]}).to_parquet("words.parquet")
        def describe(item): return str(item.dtype), item.shape
    """)
    notebook.ok(f"{D}\nassert xd.map(lambda row: len(row.words), pandas.read_parquet('words.parquet')) == [2, 1]")
    notebook.fails("xd.map(describe, [numpy.zeros(4, 'i4'), None])", "MapError")
    assert notebook.value("xd.map(describe, [numpy.zeros((2, 2), 'f4')], resume=True)") == [("float32", (2, 2))]


def test_new_frames_get_the_items_index_also_where_items_have_moved(notebook):
    notebook.ok("""
        import pandas
        frame = pandas.DataFrame({"n": [1, 2, 0, 4, 8]}, index=list("vwxyz"))
        def invert(batch): return pandas.DataFrame({"inverse": [8 // n for n in batch.n]})
    """)
    notebook.fails("xd.map(invert, frame, 2)", "MapError")
    cell = notebook.ok("got = xd.map(invert, frame.loc[list('wzv')], 2, resume=True)")
    assert taken(cell) == [3] and notebook.value("list(got.inverse.items())") == [("w", 4), ("z", 1), ("v", 8)]
    assert notebook.value("list(xd.map(pandas.Series, [5, 6, 7], 2).index)") == [0, 1, 2]


def test_a_change_around_the_function_makes_it_another_function(notebook):
    notebook.ok("""
        import contextlib, pandas, sys, torch
        weight = torch.ones(1, requires_grad=True)
        def invert(item): return weight.grad, 4 // item
        def taken_by(items=(1, 2, 0)): xd.map(invert, items, resume=True, errors="keep")
        def under(context):
            with context: taken_by()
        @contextlib.contextmanager
        def setting(write, value, old):
            write(value); yield; write(old)
        taken_by()
    """)
    for change, words in {
        "under(torch.autocast('cpu'))": "autocast",
        "under(torch.no_grad())": "torch configuration",
        "under(setting(torch.set_default_dtype, torch.float64, torch.float32))": "torch configuration",
        "under(torch.nn.modules.module.register_module_forward_hook(print))": "forward hooks",
        "under(setting(lambda one: setattr(weight, 'grad', one), torch.ones(1), None))": "`.grad`",
    }.items():
        cell = notebook.ok(change)
        assert not taken(cell) and words in cell.err, change
    assert taken(notebook.ok(f"{D}\ntaken_by()")) == taken(notebook.ok("taken_by()")) == [2]
    notebook.ok("def invert(item): return 8 // int(item)\ntaken_by()")
    for options, code, expected in [
        ("", "taken_by()", [2]),
        ("args=3", "taken_by()", []),
        ("env=DATA=train", "taken_by()", []),
        ("env=DATA=test", "taken_by()", []),
        ("env=DATA=train", "taken_by()", [2]),
        ("", "os.chdir('..'); taken_by()", []),
    ]:
        assert taken(notebook.ok(f"%%distributed nprocs=1 {options}\n{code}")) == expected, options
    series = "taken_by(pandas.Series(pandas.Categorical([5, 0], categories={})))"
    assert [taken(notebook.ok(series.format(one))) for one in ([5, 0], [0, 5], [0, 5])] == [[], [], [1]]


def test_numbers_that_taken_results_drew_do_not_come_again(notebook):
    cell = notebook.ok("""%%distributed nprocs=2 restarts=1 pull=rows,untouched
import numpy, random
rng, own, unused = numpy.random.default_rng(rank), random.Random(rank), random.Random(0)
numpy.random.seed(rank), random.seed(9 + rank)
def draw(item):
    if item == 7 and not os.path.exists("mended"):
        open("mended", "w").close()
        os._exit(1)
    return unused and (rng.random(), own.random(), numpy.random.rand(), random.random())
rows = xd.map(draw, range(4)) + xd.map(draw, range(4, 8)) + xd.map(draw, range(8, 12))
untouched = unused.random() == random.Random(0).random()
""")
    assert taken(cell)[0] == 4 and len(taken(cell)) == 2
    assert notebook.value("untouched, [len(set(column)) for column in zip(*rows)]") == (True, [12] * 4)
    notebook.ok("import torch\ndef draw(item): return 1 / item and torch.rand(1).item()")
    for last in (0, 3):
        notebook.ok(f"torch.manual_seed(5)\nrows = xd.map(draw, [1, 2, {last}], resume=True, errors='keep')")
    assert notebook.value("len(set(rows)), torch.initial_seed(), torch.seed() > 0") == (3, 5, True)


@pytest.mark.parametrize("seeding, expected", [("pass", []), ("rng.seed(0)", [4, 3])])
def test_no_repeat_gets_the_draws_of_another(notebook, seeding, expected):
    notebook.ok("import random\nrng, last = random.Random(0), 0\ndef draw(item): return 1 / item and rng.random()")
    cell = "%%distributed nprocs=1 pull=out\nout = [xd.map(draw, [1, 2, 3, n], resume=True) for n in (4, last, 4)]"
    notebook.fails(cell, "RankError")
    notebook.ok(f"last = 4\n{seeding}")
    assert taken(notebook.ok(cell)) == expected
    assert notebook.value("len({number for row in out for number in row})") == 12


def test_the_address_of_an_objects_own_part_does_not_count(notebook):
    fit = """
        class Vectorizer:
            def __init__(self): self.words = ["the"]; self._words_id = id(self.words)
            def __call__(self, item): return 1 / item
        fitted = [*globals().get("fitted", ()), Vectorizer()]
        vectorizer = fitted[-1]
    """
    for first_line, expected in (("pass", []), ("%%distributed nprocs=1", [1]), ("pass", [1])):
        notebook.ok(fit)
        assert taken(notebook.ok(f"{first_line}\nxd.map(vectorizer, [1, 0], resume=True, errors='keep');")) == expected


def test_a_patch_to_a_library_makes_another_function(notebook):
    notebook.ok("import statistics\ndef scaled(item): return item * statistics.fmean([1, 3])")
    notebook.fails(f"{D}\nxd.map(scaled, [1, 2, None])", "RankError", "MapError")
    notebook.ok("fmean, statistics.fmean = statistics.fmean, max")
    notebook.ok(f"{D} pull=rows\nrows = xd.map(scaled, [1, 2], resume=True)")
    notebook.ok("statistics.fmean = fmean")
    assert notebook.value("rows") == [3, 6]
    assert "took over 2" in notebook.ok("xd.map(scaled, [1, 2], resume=True);").text
