import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

QUICKSTART = Path(__file__).parents[2] / "notebooks" / "quickstart.ipynb"


def run_script(kernel, *launcher, **variables):
    """With this package made unimportable."""
    (kernel.folder / "xeus_distributed.py").write_text("raise ImportError('a script must not need this')")
    try:
        result = subprocess.run(
            [sys.executable, *launcher], cwd=kernel.folder, capture_output=True, text=True, env=os.environ | variables
        )
    finally:
        (kernel.folder / "xeus_distributed.py").unlink()
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.slow
def test_the_exported_quickstart_gets_the_same_weights_under_torchrun(xkernel):
    for cell in json.loads(QUICKSTART.read_text())["cells"]:
        if cell["cell_type"] == "code":
            xkernel.ok("".join(cell["source"]))
    assert "torchrun --standalone --nproc-per-node=2 train.py" in xkernel.ok("%distributed export train.py").out
    script = xkernel.folder / "train.py"
    assert (
        "class Classifier(nn.Module):" in script.read_text()
        and "from torch.utils.data import DataLoader" in script.read_text()
    )
    script.write_text(script.read_text() + "if rank == 0:\n    torch.save(trained.cpu().state_dict(), 'weights.pt')\n")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    run_script(
        xkernel,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
        "train.py",
        GLOO_SOCKET_IFNAME="lo",
    )
    xkernel.ok("torch.testing.assert_close(torch.load('weights.pt'), trained.state_dict())")


def test_definitions_go_as_source_in_an_order_that_runs(kernel):
    kernel.ok("""
        import dataclasses, functools, xml.dom.minidom
        from math import sqrt as root
        def report():
            tag = xml.dom.minidom.parseString("<a/>").firstChild.tagName
            return root(shape.side), same is shape, double(2), tag, cached()
        SIDE, unused = 9, object()
        @dataclasses.dataclass
        class Square:
            side: int = SIDE  # kept as written
        double = lambda x: 2 * x
        @functools.cache
        def cached():
            return {"a": [1.5, None]}
        shape = same = Square()
    """)
    expected = kernel.ok("%%distributed nprocs=1 env=MODE=x\nimport os\nprint(report(), rank, os.environ['MODE'])").out
    kernel.ok("%distributed export -f 'my script.py'")
    text = (kernel.folder / "my script.py").read_text()
    assert "SIDE = 9" in text and "# kept as written" in text and "unused" not in text
    assert "[rank 0] " + run_script(kernel, "my script.py", RANK="0", LOCAL_RANK="0", WORLD_SIZE="1") == expected


def test_nothing_is_overwritten_unasked_and_what_cannot_go_is_named(own_kernel):
    kernel = own_kernel
    kernel.fails("%distributed export a.py", "UsageError", "no distributed cell")
    kernel.ok("def make():\n    return lambda: 1\nclosure, x = make(), 1")
    kernel.ok("%%distributed nprocs=1\nclosure()")
    kernel.fails("%distributed export a.py", "UsageError", "`closure`")
    assert not list(kernel.folder.iterdir())
    kernel.ok("%%distributed nprocs=1 pull=x\nx += 1")
    (kernel.folder / "a.py").write_text("mine")
    kernel.fails("%distributed export a.py", "UsageError", "add -f")
    kernel.fails("%distributed export missing/a.py", "UsageError", "cannot write")
    assert (kernel.folder / "a.py").read_text() == "mine"
    assert "`x` is exported as it is now" in kernel.ok("%distributed export a.py -f").err


def test_what_changed_after_a_definition_is_exported_as_it_is_now(xkernel):
    xkernel.ok("""
        import collections
        class Settings:
            lr = 1
        Settings.lr, shared = 5, [1]
        holder = {"list": shared}
        Pair = collections.namedtuple("Pair", "a b")
        import random as generator
        from os import environ
        from random import random
        from sys import argv
        N, _data = 1, [collections.deque()]
        class Table:
            _limit = N
            weights = None
        def doubled(function):
            return lambda: 2 * function()
        @doubled
        def two():
            return 1
        def counter():
            return counter.calls
        N, Table.weights, counter.calls = 5, collections.deque([1]), 3
    """)
    expected = xkernel.ok("""
        %%distributed nprocs=1 args=-v
        shared.append(Settings.lr)
        generator.seed(0)
        print(holder, Pair(1, 2), random(), argv[1:], environ["RANK"], _data, Table._limit, Table.weights)
        print(two(), counter())
    """).out.replace("\n[rank 0] ", "\n")
    xkernel.ok("%distributed export -f now.py")
    assert "[rank 0] " + run_script(xkernel, "now.py", "-v", RANK="0", LOCAL_RANK="0", WORLD_SIZE="1") == expected


@pytest.mark.parametrize(
    ("setup", "reason"),
    [
        ("n = 1\ndef it(x=n): pass\nn = 2", "default `n` has changed"),
        ("c = {'n': 1}\ndef it(x=c['n'] * 2): pass\nc['n'] = 2", "default `c['n'] * 2` has changed"),
        ("n = 1\nclass it:\n    def f(self, x=n): pass\nn = 2", "default `n` has changed"),
        ("import functools\ndef it(): pass\nit = functools.cache(it)", "wrapped after its definition"),
        ("if True:\n    def it(): pass", "at the top of a cell"),
        ("n = 1\ndef it(x=n): pass\ndel n", "no longer has"),
        ("class A: pass\nclass it(A): pass\nclass A: pass", "base `A` has been redefined"),
        ("class it: pass\nit.f = lambda self: 1", "method `f` was assigned"),
        (
            "known = []\ndef keep(f):\n    known.append(f)\n    return f\n@keep\ndef it(): return known",
            "decorator `keep`",
        ),
    ],
)
def test_source_that_would_give_something_else_is_refused(xkernel, setup, reason):
    xkernel.ok(setup)
    xkernel.ok("%%distributed nprocs=1\nit;")
    xkernel.fails("%distributed export -f other.py", "UsageError", "`it`", reason)


def test_a_groups_earlier_options_are_exported_and_what_may_differ_is_named(xkernel):
    xkernel.ok("lr, names = 1, []\ndef note(f):\n    names.append(f.__name__)\n    return f\n@note\ndef f(): pass")
    xkernel.ok("%%distributed nprocs=1 group=g env=A=1 args='--lr 3'\nlr = 2")
    xkernel.ok("%%distributed group=g\nf(), lr;")
    cell = xkernel.ok("%distributed export -f group.py")
    assert "--nproc-per-node=1 group.py --lr 3" in cell.out
    assert "os.environ['A'] = '1'" in (xkernel.folder / "group.py").read_text()
    assert "`lr` is exported as the notebook has it" in cell.err and "`note` runs again" in cell.err


def test_an_unchanged_class_is_exported_as_it_was_written(xkernel):
    xkernel.ok("""
        import json, math
        device = "cpu"
        square = lambda x: x * x
        class Plain:
            tools = {"json": json, "square": [square]}
            worst = -math.inf
            def __init__(self, device=device):
                self.name = device
            @property
            def device(self):
                return self.name
    """)
    xkernel.ok("%%distributed nprocs=1\nprint(Plain().device, Plain.tools['square'][0](3))")
    assert ".pkl" not in xkernel.ok("%distributed export -f plain.py").out
    assert run_script(xkernel, "plain.py", RANK="0", LOCAL_RANK="0", WORLD_SIZE="1") == "cpu 9\n"
