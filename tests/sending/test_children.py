"""multiprocessing with code from cells, in ranks and in plain cells."""

import pytest

from ..support.kernel import wait_until

METHODS = ("fork", "spawn", "forkserver")
SETUP = """
    import concurrent.futures, dataclasses, functools, multiprocessing, threading
    import statistics as stats
    OFFSET, state = 10, threading.Lock()
    @dataclasses.dataclass
    class Item:
        value: int
        @property
        def shifted(self):
            return shift(self.value)
    def shift(value):
        return stats.mean([value]) + OFFSET
    def set_up(value):
        global state
        state = value
    def work(item):
        print("working on", item.value)
        return Item(item.shifted + state)
    def scaler(factor):
        return lambda x: x * factor + OFFSET
    def use(method):
        context = multiprocessing.get_context(method)
        with context.Pool(2, set_up, (100,)) as pool:
            assert pool.map(work, [Item(1), Item(2)]) == [Item(111), Item(112)]
        with concurrent.futures.ProcessPoolExecutor(1, context) as pool:
            assert pool.submit(functools.partial(scaler(2), 3)).result() == 16
        queue = context.Queue()
        process = context.Process(target=lambda: queue.put(Item(shift(0))))
        process.start()
        assert queue.get(timeout=60) == Item(10)
        process.join()
"""


@pytest.mark.parametrize("method", METHODS)
def test_in_a_plain_cell(kernel, method):
    kernel.ok(SETUP)
    cell = kernel.start(f"use({method!r})").finish()
    assert cell.status == "ok", cell.text
    if kernel.name == "xdistributed":
        assert cell.lines == ["working on 1", "working on 2"]


@pytest.mark.parametrize("method", METHODS)
def test_in_a_rank_without_running_the_body_again(kernel, method):
    kernel.ok(SETUP)
    cell = kernel.ok(f"%%distributed nprocs=1\nprint('body')\nstate = None\nuse({method!r})")
    assert cell.lines == ["[rank 0] body", "[rank 0] working on 1", "[rank 0] working on 2"]


def test_a_fork_keeps_using_its_own_copy_of_the_globals(kernel):
    kernel.ok("""
        import multiprocessing, threading
        lock = threading.Lock()
        def held(_):
            return lock.locked()
        with multiprocessing.get_context("fork").Pool(1) as pool:
            assert pool.map(held, [0]) == [False]
    """)


def test_ordinary_pickle_is_unchanged(kernel):
    kernel.ok("import multiprocessing.reduction, pickle\ndef f(): pass\nassert len(pickle.dumps(f)) < 40")
    assert "pickle" in kernel.run("pickle.dumps(lambda: 1)").text and kernel.cells.popitem()[1].status == "error"


@pytest.mark.parametrize(
    "message", ["Cannot re-initialize CUDA in forked subprocess.", "CUDA error: initialization error"]
)
def test_cuda_in_a_fork_gets_one_line_of_advice(kernel, message):
    kernel.ok(f"import multiprocessing\ndef child(_):\n    raise RuntimeError({message!r})")
    cell = kernel.fails(
        "with multiprocessing.get_context('fork').Pool(1) as pool:\n    pool.map(child, [0])", "RuntimeError"
    )
    assert len(cell.err.splitlines()) == 1 and "%%distributed" in cell.err


def test_a_spawned_process_can_use_a_global_queue_and_value(kernel):
    cell = kernel.ok("""
        import multiprocessing
        context = multiprocessing.get_context("spawn")
        queue, counter = context.Queue(), context.Value("i", 1)
        def child(same):
            counter.value += 1
            queue.put(same is queue)
        process = context.Process(target=child, args=(queue,))
        process.start(), process.join()
        assert (process.exitcode, counter.value) == (0, 2) and queue.get()
    """)
    assert cell.err == ""


LARGE_GLOBAL = """
    import multiprocessing, os
    class Table:
        pickled = 0
        def __init__(self, first):
            self.rows = bytes([first]) * (2 << 20)
        def __getstate__(self):
            Table.pickled += 1
            return vars(self)
    def look_up(index):
        return table.rows[index] + later()
    def kept_files():
        return sum("memfd" in os.path.realpath(f"/proc/self/fd/{name}") for name in os.listdir("/proc/self/fd"))
    table, context = Table(1), multiprocessing.get_context("spawn")
"""


def test_a_pool_gets_a_large_global_once_and_a_new_pool_gets_its_new_value(xkernel):
    xkernel.ok(LARGE_GLOBAL)
    xkernel.ok("""
        later = int
        for first in (1, 2):
            table = Table(first)
            with context.Pool(3) as pool:
                assert set(pool.imap(look_up, range(60))) == {first}
    """)
    assert xkernel.value("Table.pickled") <= 4
    wait_until(lambda: xkernel.value("kept_files()") == 0)


def test_a_large_global_reaches_replaced_workers_and_each_pool_gets_its_current_value(xkernel):
    xkernel.ok(LARGE_GLOBAL)
    xkernel.ok("""
        from concurrent.futures import ProcessPoolExecutor
        later = int
        with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as executor:
            assert list(executor.map(look_up, range(4))) == [1] * 4 and Table.pickled <= 2
        with context.Pool(1, maxtasksperchild=1) as first, context.Pool(1) as second:
            assert list(first.imap(look_up, range(3))) == [1] * 3
            table = Table(2)
            assert first.apply(look_up, [0]) == second.apply(look_up, [0]) == 2
    """)


def test_a_kept_pool_gets_a_helper_that_was_defined_after_its_first_task(xkernel):
    xkernel.ok(LARGE_GLOBAL + "    def later():\n        return extra\n    pool = context.Pool(1)")
    xkernel.fails("list(pool.imap(look_up, range(3)))", "NameError", "extra")
    xkernel.ok("extra = 5\nwith pool:\n    assert list(pool.imap(look_up, range(3))) == [6, 6, 6]")


@pytest.mark.parametrize(("magic", "ename"), [("", "NameError"), ("%%distributed nprocs=1\n", "RankError")])
def test_a_global_that_a_child_could_not_be_sent_is_explained(xkernel, magic, ename):
    xkernel.fails(
        magic + "import multiprocessing, threading\n"
        "lock = threading.Lock()\n"
        "with multiprocessing.get_context('spawn').Pool(1) as pool:\n"
        "    pool.apply(lambda: lock.locked())",
        ename,
        "`lock` could not be sent to the child process: it is of type lock",
    )
