"""multiprocessing with code from cells, in ranks and in plain cells."""

import pytest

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
