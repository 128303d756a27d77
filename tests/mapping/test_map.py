"""`map` gives what a plain loop would, whatever the ranks do."""

import pytest

D = "%%distributed nprocs=2"
IMPORTS = "import os, time, threading, xeus_distributed as xd"
# Each computed item leaves a line, so that work which is done twice shows.
NOTING = """
def noted(item):
    with open("computed", "a") as file:
        file.write(f"{item}\\n")
    return item * 2
"""


def computed(kernel):
    return sorted(map(int, (kernel.folder / "computed").read_text().split()))


@pytest.fixture
def notebook(xkernel):
    xkernel.ok(IMPORTS + NOTING)
    yield xkernel
    for name in ("computed", "go", "killed"):
        (xkernel.folder / name).unlink(missing_ok=True)


def test_every_rank_gets_all_results_in_order_and_each_item_is_computed_once(kernel):
    kernel.ok(IMPORTS + NOTING)
    cell = kernel.ok(
        f"{D} gather=results\nresults = xd.map(lambda x: (time.sleep(0.02), noted(x), rank)[1:], range(60))"
    )
    first, second = kernel.value("results")
    assert (
        first == second and [one for one, _ in first] == list(range(0, 120, 2)) and {who for _, who in first} == {0, 1}
    )
    assert computed(kernel) == list(range(60)) and cell.saved_text.count("60/60") == 1
    (kernel.folder / "computed").unlink()


KINDS = {
    "list": ("list(range(7))", "lambda x: [one + 1 for one in x]", "got == expected"),
    "array": ("numpy.arange(14.0).reshape(7, 2)", "lambda x: x * 2", "numpy.array_equal(got, expected)"),
    "tensor": (
        "torch.arange(7).bfloat16()",
        "lambda x: x[:, None] + 1",
        "got.dtype == expected.dtype and got.equal(expected)",
    ),
    "frame": (
        "pandas.DataFrame({'a': range(7)}, index=[3, 3, 1, 1, 0, 9, 9])",
        "lambda x: x.assign(b=x.a * 2)",
        "got.equals(expected)",
    ),
    "series": ("pandas.Series(list('abcdefg'), index=[1] * 7)", "lambda x: x.str.upper()", "got.equals(expected)"),
    "polars": ("polars.DataFrame({'a': range(7)})", "lambda x: x.with_columns(b=x['a'] * 2)", "got.equals(expected)"),
    "dict": (
        "numpy.arange(7)",
        "lambda x: {'n': x, 's': list(map(str, x))}",
        "got['s'] == expected['s'] and (got['n'] == expected['n']).all()",
    ),
    "fewer than ranks": ("[5]", "lambda x: x", "got == expected"),
    "empty": ("[]", "lambda x: x", "got == expected"),
}


def test_batches_are_joined_in_their_kind_in_ranks_and_outside(notebook):
    notebook.ok("import numpy, pandas, polars, torch")
    for items, function, is_same in KINDS.values():
        notebook.ok(f"items, function = {items}, {function}\nexpected = function(items)")
        for first_line in ("", f"{D} group=g pull=got\n"):
            notebook.ok(f"{first_line}got = xd.map(function, items, batch_size=3)")
            assert notebook.value(f"bool(type(got) is type(expected) and {is_same})"), (items, first_line)
    notebook.ok("import datasets\nitems = datasets.Dataset.from_dict({'a': range(7)})")
    notebook.ok(f"{D} group=g pull=got\ngot = xd.map(lambda x: x['a'], items, 3), xd.map(lambda x: x['a'], items)")
    assert notebook.value("got") == (list(range(7)),) * 2


def test_a_bad_item_costs_only_itself(notebook):
    notebook.ok("def invert(batch): return [1 / one for one in batch]\nitems = [*range(-5, 5), 0]")
    cell = notebook.fails(f"{D}\nxd.map(invert, items, batch_size=4)", "RankError", "2 of 11 items failed: 5, 10.")
    assert "ZeroDivisionError" in cell.text and "1 / one" in cell.text
    notebook.ok(f"{D} pull=got\ngot = xd.map(invert, items, batch_size=4, errors='keep')")
    assert notebook.value("got[4], got[6], type(got[5]).__name__") == (-1, 1, "ZeroDivisionError")
    notebook.ok(
        f"{D} pull=got\ngot = xd.map(lambda x: [one or threading.Lock() for one in x], items, 4, errors='keep')"
    )
    assert notebook.value("got[6], str(got[5])[:28]") == (1, "its result cannot be pickled")
    notebook.fails(f"{D}\nxd.map(lambda x: noted(x) / 0, range(100_000))", "RankError", "ended early")
    assert len(computed(notebook)) < 200


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("xd.map(str, range(5 + rank))", "rank 0 called map with 5 items, and rank 1 with 6"),
        ("xd.map(str, [rank, 1 - rank])", "in another order"),
        ("xd.map(list, range(5), batch_size=1 + rank)", "batch_size=2"),
        ("rank == 0 and xd.map(str, range(5))", "rank 1"),
        ("xd.map(lambda x: x[1:], [1] * 8, batch_size=4)", "returned 3 rows for the 4 items"),
        ("xd.map(str, iter(range(5)))", "make a list of it first"),
        ("xd.map(range(5), str)", "the function first"),
        ("xd.map(str, [1], batch_size=0)", "at least 1"),
    ],
)
@pytest.mark.parametrize("group", ["none", "g"])
def test_a_wrong_call_is_named_and_does_not_hang(notebook, code, words, group):
    notebook.fails(f"{D} group={group}\n{code}", "RankError", words)
    notebook.ok(f"{D} group={group}\nassert xd.map(str, [1, 2]) == ['1', '2']")


WAITS_AT_30 = """
def work(item):
    if item == 30 and not os.path.exists("go"):
        print("waiting")
        time.sleep(600)
    return noted(item)
"""
RESUMING = f"{D} pull=got\ngot = xd.map(work, items, resume=True)"


def start_and_wait(kernel):
    kernel.ok(f"{IMPORTS}{NOTING}{WAITS_AT_30}items = list(range(40))")
    return kernel.start(RESUMING).until_shown("waiting").until_shown("map: ")


def test_a_stopped_map_resumes_for_each_item_that_is_unchanged(notebook):
    cell = start_and_wait(notebook)
    notebook.interrupt()
    assert cell.finish().ename == "KeyboardInterrupt"
    before = computed(notebook)
    (notebook.folder / "go").touch()
    notebook.ok("items[0] = 100")
    assert f"took over {len(before) - 1} of its 40" in notebook.ok(RESUMING).err
    assert notebook.value("got == [one * 2 for one in items]") and computed(notebook) == [*range(40), 100]
    assert "took over" not in notebook.ok(RESUMING).err


def test_nothing_is_reused_unasked(notebook):
    notebook.fails(f"{D}\nxd.map(lambda x: noted(x) / x, range(9))", "RankError")
    notebook.fails(f"{D}\nxd.map(lambda x: noted(x) / x, range(9))", "RankError")
    assert computed(notebook) == sorted([*range(9)] * 2)


def test_a_map_resumes_in_a_new_kernel(own_kernel):
    start_and_wait(own_kernel)
    own_kernel.restart()
    (own_kernel.folder / "go").touch()
    own_kernel.ok(f"{IMPORTS}{NOTING}{WAITS_AT_30}items = list(range(40))")
    assert "took over" in own_kernel.ok(RESUMING).err
    assert own_kernel.value("got") == list(range(0, 80, 2)) and computed(own_kernel) == list(range(40))


def test_a_restart_computes_no_finished_batch_again(notebook):
    notebook.ok(f"""
        {D} restarts=1 pull=got
        def work(item):
            if item == 25 and not os.path.exists("killed"):
                open("killed", "w").close()
                os.kill(os.getpid(), 9)
            return noted(item)
        got = xd.map(work, range(40))
    """)
    assert notebook.value("got") == list(range(0, 80, 2)) and computed(notebook) == list(range(40))


def test_maps_in_trials_background_jobs_and_other_maps(notebook):
    notebook.ok("sizes = [2, 3]")
    notebook.ok(f"{D} each=sizes as=size gather=got\ngot = xd.map(lambda x: xd.map(str, range(x)), range(size))")
    assert notebook.value("got") == [[[], ["0"]], [[], ["0"], ["0", "1"]]]
    notebook.ok(f"{D} background=job pull=got\ngot = xd.map(str, range(3))")
    notebook.ok("%distributed attach job")
    assert notebook.value("got") == ["0", "1", "2"]


@pytest.mark.parametrize("scale", ["1 + 99 * again", "torch.nn.Parameter(torch.tensor(1.0 + 99 * again))"])
def test_a_restart_takes_nothing_from_a_function_that_read_other_values(notebook, scale):
    notebook.ok(f"""
        {D} restarts=1 pull=got
        {"import torch" * ("torch" in scale)}
        again = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
        scale = {scale}
        def predict(item):
            return int(item * scale)
        got = xd.map(predict, [1, 2, 3])
        assert again
    """)
    assert notebook.value("got") == [100, 200, 300]


def test_a_call_takes_nothing_from_a_call_with_other_settings(notebook):
    notebook.ok("""
        @xd.distributed(nprocs=1)
        def evaluate(scale, items):
            return xd.map(lambda x: scale // x, items, resume=True)
    """)
    notebook.fails("evaluate(1, [1, 0])", "RankError", "1 of 2 items failed")
    assert notebook.value("evaluate(100, [1, 2])") == [100, 50]
    assert "took over 1 of its 2" in notebook.ok("evaluate(1, [1, 2])").err


def test_a_batch_is_never_tried_again_as_a_failed_call_has_left_it(notebook):
    notebook.ok("""
        import numpy, pandas
        def halve(batch):
            for row in batch:
                row /= 2
            if len(batch) > 2:
                raise MemoryError
            return batch
        rows = numpy.full((4, 1), 2.0)
    """)
    assert notebook.value("xd.map(halve, rows, 4).tolist()") == [[1]] * 4
    notebook.fails("xd.map(halve, list(rows), 4)", "MapError", "4 of 4 items failed")
    notebook.fails("xd.map(lambda x: (x, x), rows, 2)", "ValueError", "a tuple of columns")
    assert notebook.value("xd.map(lambda row: row.id, pandas.DataFrame({'id': [2**60 + 1], 'x': 0.5}))") == [2**60 + 1]
