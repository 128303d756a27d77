"""Names in, results out."""

import pytest


def test_imports_functions_classes_and_data_arrive_with_current_values(kernel):
    kernel.ok("""
        import threading, xml.dom.minidom
        import statistics as stats
        from math import floor
        SCALE, lock = 2, threading.Lock()
        def helper(values):
            return floor(stats.mean(values) * SCALE), xml.dom.minidom.parseString("<a/>").firstChild.tagName
    """)
    cell = "%%distributed nprocs=1\nprint(helper([1, 2]))"
    assert kernel.ok(cell).out == "[rank 0] (3, 'a')\n"
    kernel.ok("SCALE = 4")
    assert kernel.ok(cell).out == "[rank 0] (6, 'a')\n"
    kernel.fails("%%distributed nprocs=1\nopen('ran', 'w'); lock.acquire()", "UsageError", "cannot send `lock`")
    assert not (kernel.folder / "ran").exists()


UNSENDABLE = (
    "import threading\n"
    "x = threading.Lock()\n"
    "def read_x():\n"
    "    return x\n"
    "class Reader:\n"
    "    def read(self):\n"
    "        return x\n"
)


@pytest.mark.parametrize(
    "body",
    [
        "x = 1\nassert x == 1",
        "x = 1\nassert read_x() == Reader().read() == 1",
        "def f():\n    return x\nx = 1\nassert f() == 1",
        "reader = Reader()\nx = 1\nassert reader.read() == 1",
        "assert [x for x in range(2)] == [0, 1] and (lambda x: x)(1)",
        "def f(x):\n    def g():\n        return x\n    return g()\nassert f(1) == 1",
        "class C:\n    x = 1\n    y = x\nassert C.y == C().x",
        "for x in range(2):\n    assert x < 2",
        "if rank == 0:\n    x = 1\nif rank == 0:\n    assert x == 1",
        "import math as x\nassert x.pi",
        "match [1]:\n    case [x]:\n        assert x == 1",
        "try:\n    1 / 0\nexcept Exception as x:\n    assert x.args",
        "assert (x := 1) and x == 1 and dict(x=1)['x']",
    ],
)
def test_a_name_that_the_cell_does_not_need_cannot_fail(xkernel, body):
    xkernel.ok(UNSENDABLE)
    xkernel.ok(f"%%distributed nprocs=1\n{body}")


@pytest.mark.parametrize(
    "body",
    [
        "x = x + 1\nassert x == 6",
        "x += 1\nassert x == 6",
        "if rank == 9:\n    x = 0\nassert x == 5",
        "for x in []:\n    pass\nassert x == 5",
        "assert [x for _ in range(1)] == [x for x in [x]]",
        "def f(a=x):\n    return a\nx = 0\nassert f() == 5",
        "def f():\n    return x\nassert f() == 5\nx = 0",
        "class C:\n    x = x\nassert C.x == 5",
        "@(lambda f: x)\ndef f(): pass\nassert f == 5",
        "y: x = 1\nassert f'{x}' == '5'",
        "import typing\ndef f(a: 'Kind'): pass\nassert typing.get_type_hints(f) == {'a': Kind} or x",
        "try:\n    1 / 0\n    x = 0\nexcept ZeroDivisionError:\n    pass\nassert x == 5",
        "del x",
    ],
)
def test_a_name_that_is_read_before_it_is_assigned_arrives(xkernel, body):
    xkernel.ok("x = 5\nclass Kind: pass")
    xkernel.ok(f"%%distributed nprocs=1\n{body}")


def test_code_that_runs_while_a_value_is_rebuilt_has_the_globals_that_the_cell_assigns_later(xkernel):
    xkernel.ok(
        "import math\n"
        "class Root:\n"
        "    def __setstate__(self, state):\n"
        "        self.value = math.sqrt(state['of'])\n"
        "root = Root(); root.of = 9"
    )
    xkernel.ok("%%distributed nprocs=1\nimport math\nassert root.value == 3")


def test_push_sends_a_name_that_only_a_library_looks_up(kernel):
    kernel.ok("import timeit\nhidden, name = 7, 'hidden'")
    cell = "%%distributed nprocs=1 {}\ntimeit.timeit(f'print({{name}})', number=1, globals=(lambda: 0).__globals__);"
    kernel.fails(cell.format(""), "RankError", "NameError", "push=hidden")
    assert kernel.ok(cell.format("push=hidden")).out == "[rank 0] 7\n"


def test_the_culprit_is_named_by_its_path(kernel):
    kernel.ok("""
        import threading, types
        cfg = types.SimpleNamespace(name="run", logger=types.SimpleNamespace(level=1, lock=threading.Lock()))
        cfg.logger.owner = cfg
        jobs = {"a": [1, (n for n in [])]}
        def report():
            return cfg.name
    """)
    kernel.fails("%%distributed nprocs=1\nreport()", "UsageError", "`cfg.logger.lock`", "which `report` uses")
    kernel.fails("%%distributed nprocs=1\njobs", "UsageError", "`jobs['a'][1]`", "generator")


DEFINITIONS = """
    import abc, collections, dataclasses, enum, functools, typing
    import pandas as pd
    class Colour(enum.Enum):
        RED = 1, "warm"
        def __init__(self, _number, mood):
            self.mood = mood
    Point = collections.namedtuple("Point", "x y")
    class Span(typing.NamedTuple):
        start: int
        end: int = 9
    @dataclasses.dataclass(frozen=True)
    class Config:
        colour: Colour
        points: list = dataclasses.field(default_factory=list)
    class Base(abc.ABC):
        made = 0
        def greet(self):
            return "base"
    class Child(Base):
        __slots__ = ("value",)
        def greet(self):
            return "child of " + super().greet()
    @functools.lru_cache
    def fibonacci(n):
        return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)
    def counter():
        count = 0
        def add():
            nonlocal count
            count += 1
        return add, lambda: count
    add, total = counter()
    config, frame = Config(Colour.RED, [Point(1, 2), Span(1)]), pd.DataFrame({"a": range(300_000), "b": "text"})
    alias = config.points
"""


def test_classes_keep_their_identity_both_ways(kernel):
    kernel.ok(DEFINITIONS)
    kernel.ok("greet = Child.greet")
    kernel.ok("""
        %%distributed nprocs=2 gather=result
        import inspect, pickle
        assert pickle.loads(pickle.dumps(config)) == config and alias is config.points and config.colour.mood == "warm"
        assert "super().greet()" in inspect.getsource(Child) and "RED" in inspect.getsource(Colour)
        add(); Base.made = 99
        result = dataclasses.replace(config), Child(), fibonacci(20), total(), frame[frame.a % 2 == rank]
    """)
    kernel.ok("""
        for index, (copy, child, number, count, rows) in enumerate(result):
            assert copy == config and copy.colour is Colour.RED and type(copy.points[0]) is Point
            assert type(child) is Child and child.greet() == "child of base" and (number, count) == (6765, 1)
            assert rows.equals(frame[frame.a % 2 == index])
        assert Base.made == 0 and Child.greet is greet and total() == 0
    """)


def test_what_the_cell_defines_pickles_there_and_works_after_the_ranks_are_gone(kernel):
    kernel.ok("""
        %%distributed nprocs=2 gather=score pull=summary,array
        import dataclasses, functools, math, pickle
        import numpy as np
        def traced(function):
            return functools.wraps(function)(lambda *a: function(*a))
        @traced
        def root(x):
            return math.sqrt(x)
        @dataclasses.dataclass
        class Score:
            value: int
            def root(self):
                return root(self.value)
        score = pickle.loads(pickle.dumps(Score(9)))
        summary, array = {"rank": rank}, np.arange(2_500_000.0)
    """)
    assert kernel.value("summary, score[0] == score[1], score[1].root()") == ({"rank": 0}, True, 3.0)
    kernel.ok("array[0] = 1; assert array.sum() == 1 + 2_499_999 * 1_250_000")


def test_results_bind_all_or_nothing(kernel):
    kernel.ok("a = b = 'old'")
    kernel.fails(
        "%%distributed nprocs=2 pull=a gather=b\na = 1\nif rank == 0:\n    b = 1",
        "RankError",
        "rank 1",
        "`b`",
        "no such name",
    )
    kernel.fails(
        "%%distributed nprocs=2 pull=a,b\nimport threading\na, b = 1, {'k': threading.Lock()}", "RankError", "`b['k']`"
    )
    kernel.fails(
        """
        %%distributed nprocs=1 pull=a,b
        class Breaks:
            def __reduce__(self):
                return int, ("not a number",)
        class Helper: pass
        a, b = Helper(), Breaks()
    """,
        "RankError",
        "`b` could not be rebuilt",
    )
    assert kernel.value("a, b, 'Helper' in dir()") == ("old", "old", False)


def test_a_value_that_cannot_be_rebuilt_in_a_rank_is_named(kernel):
    kernel.ok("class Breaks:\n    def __reduce__(self):\n        return int, ('x',)\nfine, broken = [1], Breaks()")
    kernel.fails("%%distributed nprocs=1\nfine, broken", "RankError", "`broken` could not be rebuilt")


def test_large_arrays_are_one_shared_copy_that_each_rank_can_write(kernel):
    kernel.ok(
        "import numpy as np; data = np.ones(4_000_000); columns = np.asfortranarray(data.reshape(2000, -1).cumsum(0))"
    )
    kernel.ok("""
        %%distributed nprocs=2 gather=seen
        address = data.ctypes.data
        regions = map(str.split, open("/proc/self/maps"))
        mapped = next(one for one in regions if int(one[0].split("-")[1], 16) > address)
        data[rank] = 100
        seen = data[:2].tolist(), mapped[1], mapped[4], mapped[5], float(columns[-1, 0])
    """)
    first, second = kernel.value("seen")
    assert (first[0], second[0]) == ([100, 1], [1, 100])
    assert first[1:] == second[1:] and (first[1], first[3], first[4]) == ("rw-p", "/memfd:xeus-distributed", 2000)
    assert kernel.value("float(data.sum())") == 4_000_000


@pytest.mark.slow
def test_data_past_four_gibibytes_goes_both_ways(xkernel):
    xkernel.ok("import numpy as np; data = np.zeros(2**32 + 4096, 'u1'); data[-1] = 7")
    xkernel.ok("%%distributed nprocs=1 pull=data\ndata[-2] = data[-1] + 1")
    assert xkernel.value("data.size, data[-3:].tolist()") == (2**32 + 4096, [0, 8, 7])


def test_a_slow_transfer_shows_its_progress(xkernel):
    xkernel.ok(
        "import time\n"
        "class Slow:\n"
        "    def __reduce__(self):\n"
        "        time.sleep(2.05)\n"
        "        return int, ()\n"
        "slow = Slow()"
    )
    cell = xkernel.ok("%%distributed nprocs=1\nslow")
    assert any("sending data" in panel["text/plain"] for panel in cell.panels) and "sending" not in cell.saved_text


def test_a_name_from_an_earlier_distributed_cell_gets_a_hint(kernel):
    kernel.ok("%%distributed nprocs=1\nonly_there = 1")
    kernel.fails("only_there", "NameError", "pull=only_there", "group=")
    kernel.fails("%%distributed nprocs=1\nonly_there", "RankError", "pull=only_there")
    assert "pull=" not in kernel.fails("never_anywhere", "NameError").text


def test_an_edited_cell_brings_back_its_new_helpers_and_a_clash_is_said(kernel):
    cell = (
        "%%distributed nprocs=1 pull=made\n"
        "SCALE = {}\n"
        "class Made:\n"
        "    def get(self):\n"
        "        return SCALE\n"
        "made = Made()"
    )
    for scale in (1, 2):
        assert kernel.ok(cell.format(scale)).err == ""
        assert kernel.value("made.get(), type(made) is Made") == (scale, True)
    kernel.ok("SCALE = 'mine'")
    assert "reads `SCALE`" in kernel.ok(cell.format(3)).err and kernel.value("SCALE") == "mine"


def test_the_standard_librarys_odd_corners(xkernel):
    xkernel.ok("""
        import dataclasses, enum, functools, random
        import numpy as np, pandas as pd
        from os import environ
        from random import random as draw
        from sys import argv
        @dataclasses.dataclass
        class Base:
            lr: float = 0.1
        Twins, registry, limit = enum.Enum("Twins", {"A": 1, "B": 1}), {}, 1
        class Plugin:
            def __init_subclass__(cls, key):
                registry[key] = cls
        class First(Plugin, key="first"): pass
        type Numbers = list[int]
        @functools.singledispatch
        def kind(value: Numbers): return "other"
        kind.register(int, lambda value: "int")
        on_disk, frame = np.lib.format.open_memmap("out.npy", "w+", float, (4,)), pd.DataFrame({"x": [1, 2]})
    """)
    xkernel.ok("""
        %%distributed nprocs=1 args=-v
        @dataclasses.dataclass
        class More(Base):
            steps: int = 3
        assert More().lr == 0.1 and Twins.B is Twins["B"] is Twins.A and registry["first"] is First
        assert environ["RANK"] == "0" and argv[1:] == ["-v"] and (kind(1), kind("")) == ("int", "other")
        random.seed(0)
        assert draw() == random.Random(0).random() and len(frame.query("x > @limit")) == 1
        on_disk[0] = 7
    """)
    assert xkernel.value("np.load('out.npy').tolist()") == [7, 0, 0, 0]
