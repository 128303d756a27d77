"""Generated programs compute in a rank what they compute in one script.

XEUS_DISTRIBUTED_EXAMPLES sets how many each test draws. The same ones are drawn every time.
"""

import ast
import asyncio
import inspect
import os
import random
import sys
import textwrap
import warnings
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st

from ..support.kernel import CLEAR_RANK, Kernel
from . import DEFAULTS

EXAMPLES = int(os.environ.get("XEUS_DISTRIBUTED_EXAMPLES", 120))
OWN_MODULES = Path(__file__).parent / "modules" / "own"
NAMES = "abcde"
SETUP = """
import asyncio, contextlib
a, b, c, d, e = 2, 3, 5, 7, 11
def first(): return a + second()
def second(): return b * 2
class Box:
    def get(self): return c
box, table, seen = Box(), {0: 0, 1: 0}, []
async def count(end):
    for one in range(end): yield one
"""
EXPRESSIONS = [
    "{n}", "({x} + {y})", "first()", "second()", "box.get()", "(lambda {n}: {x})({y})", "(lambda v={x}: v + {n})()",
    "sum([{x} for {n} in range(2)])", "sum({n} for _ in [{x}])", "({x} if {n} % 2 else {y})", "len(f'{{{n}}}')",
    "({n} := {x})", "int({x} < {y} < ({n} := 1))", "({x} % 2 and {y})", "len({{1: {x}, {y}: 2}})", "eval('{n}')",
    "sum([({n} := 1) for _ in range({m} % 2)])", "globals()['{n}']",
]  # fmt: skip
STATEMENTS = [
    "{n} = {x}", "{n} += {x}", "{n}: int = {x}", "{n}: int", "{n}, *_ = {x}, {m}", "seen.append({x})", "pass",
    "table[{n} % 2] += {x}", "del {n}", "assert {x} % 7, ({n} := 0)", "from errno import EPERM as {n}", "import math",
    "if {x} % 5 == 0: raise KeyError", "type Alias = {n}\nseen.append(Alias.__value__)",
    "if {x} % 2:\n{body}", "if {x} % 2:\n{body}\nelse:\n{other}",
    "for {n} in range({x} % 3):\n{body}", "for _ in range(2):\n{body}\n    if {x} % 2: break\nelse:\n{other}",
    "for _ in range(2):\n    if {x} % 2: continue\n{body}", "while {x} % 2:\n{body}\n    break",
    "async for {n} in count({x} % 2):\n{body}", "async with contextlib.nullcontext({x}) as {n}:\n{body}",
    "try:\n    1 // ({x} % 2)\n{body}\nexcept (ZeroDivisionError, KeyError):\n{other}",
    "try:\n{body}\nexcept KeyError as {n}:\n    pass\nelse:\n{other}", "try:\n{body}\nfinally:\n{other}",
    "try:\n    1 // ({x} % 2)\n    {n} = 1\nexcept* ZeroDivisionError:\n    {m} = 2",
    "with contextlib.suppress(ZeroDivisionError, KeyError):\n    1 // ({x} % 2)\n{body}",
    "def second():\n    return {n}", "def local({m}=1):\n    return {n} + {m}\nseen.append(local())",
    "def first():\n    return second() + {n}", "second = lambda: {n}", "Box.get = lambda self: {n}",
    "def change():\n    global {n}\n    {n} = {x}\nchange()",
    "def outer({m}):\n    def inner():\n        nonlocal {m}\n        {m} += {n}\n        yield {m}\n"
    "    return next(inner())\nseen.append(outer(1))",
    "async def later():\n    return {n}\nseen.append(await later())",
    "class Local:\n    {n} = {x}\n    got = {m}\nseen.append(Local.got)",
    "class Local:\n    if {x} % 2:\n        {n} = 0\n    got = {n}\nseen.append(Local.got)",
    "class Local(Box):\n    def get(self): return {n}\nbox = Local()",
    "match {x} % 3:\n    case 0:\n        {n} = 1\n    case 1 as {m}:\n        pass",
    "match [{x}]:\n    case [{n}] if {m} % 2:\n{deeper}",
]  # fmt: skip


def expression(draw, depth):
    form = draw.choice(EXPRESSIONS) if depth else "{n}"
    parts = {part: expression(draw, depth - 1) for part in "xy" if f"{{{part}}}" in form}
    return form.format(n=draw.choice(NAMES), m=draw.choice(NAMES), **parts)


def statement(draw, depth):
    while True:
        form = draw.choice([one for one in STATEMENTS if depth or ("{body}" not in one and "{deeper}" not in one)])
        blocks = {
            part: textwrap.indent(f"{statement(draw, depth - 1)}\n{statement(draw, depth - 1)}", " " * indent)
            for part, indent in (("body", 4), ("other", 4), ("deeper", 8))
            if f"{{{part}}}" in form
        }
        text = form.format(n=draw.choice(NAMES), m=draw.choice(NAMES), x=expression(draw, draw.randint(0, 2)), **blocks)
        # Not every expression may stand everywhere.
        try:
            compiled(text)
        except SyntaxError:
            continue
        return text


def compiled(text):
    with warnings.catch_warnings(action="ignore"):
        return compile(text, "<script>", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)


def run_plainly(text, namespace):
    if inspect.iscoroutine(result := eval(compiled(text), namespace)):
        asyncio.run(result)


def test_the_programs_have_every_kind_of_statement():
    draw = random.Random(0)
    made = {type(node) for _ in range(500) for node in ast.walk(ast.parse(statement(draw, 2)))}
    assert set(ast.stmt.__subclasses__()) <= made


@pytest.fixture(scope="module")
def kernel():
    with Kernel(environment={"PYTHONPATH": str(OWN_MODULES)}) as kernel:
        kernel.ok(DEFAULTS)
        yield kernel


def start_again(kernel, code):
    kernel.cells.clear()
    # IPython keeps names for every cell, and a kernel with many thousands of them is slow.
    if kernel.ok(CLEAR_RANK).reply["execution_count"] > 1000:
        kernel.restart()
        kernel.ok(DEFAULTS)
    kernel.ok(code)


generated = settings(max_examples=EXAMPLES, deadline=None, database=None, suppress_health_check=list(HealthCheck))
statements = st.builds(lambda number: statement(random.Random(number), 2), st.integers(0, 2**32))


@pytest.mark.timeout(0)
@seed(1)
@generated
@given(st.lists(statements, min_size=1, max_size=4), st.sampled_from([*NAMES, "first()", "box.get()"]))
def test_a_rank_computes_what_one_script_computes(kernel, body, last):
    cell = "\n".join([*body, f"seen.append({last})"])
    try:
        run_plainly(SETUP + cell, script := {})
    except Exception:
        cell = f"try:\n{textwrap.indent(cell, '    ')}\nexcept Exception as error:\n    seen.append(type(error))"
        run_plainly(SETUP + cell, script := {})
    start_again(kernel, SETUP)
    shown = kernel.ok(f"%%distributed group=g\n{cell}\nprint(seen, table)")
    assert (shown.out, shown.err) == (f"[rank 0] {script['seen']} {script['table']}\n", ""), cell


SESSION = """
import random, sys
sys.modules.pop("project.config", None)
import project.config as config
random.seed(0)
rate, size, xs, ys = 1, 2, [], [0]
class Model:
    scale = 1
    def run(self): return rate * self.scale + len(self.steps)
class Wide(Model): scale = 1
model = Wide(); model.steps = []
box, hooks = {"xs": xs}, []
def helper(): return size
"""
LOOK = "[rate, size, xs, ys, box, model.run(), helper(), [hook() for hook in hooks], config.LR, config.OPTS['a']]"
EDITS = [
    "rate = {k}", "size = {k}", "rate = 1", "xs = []; box = {{'xs': xs}}", "ys = [0]", "ys = [{k}]", "ys.append({k})",
    "def helper(): return size + {k}", "def helper(): return rate", "Wide.scale = {k}", "Wide.scale = 1",
    "Model.scale = {k}", "model = Wide(); model.steps = []", "hooks = []",
    "if 'scale' in vars(Wide): del Wide.scale", "xs.append({k})", "model.steps.append({k})", "model.scale = {k}",
    "box['other'] = {k}", "config.LR = {k}", "config.set_lr({k})", "config.OPTS['a'] = {k}",
    "config.scaled = lambda x: x + size", "random.seed({k})", "random.random()",
]  # fmt: skip
IN_RANKS = [
    "xs.append({k})", "box['xs'].append({k})", "ys.append(rate)", "ys = ys + [{k}]", "rate = {k}", "size += 1",
    "for _ in range(2): rate = rate * 2", "model.steps.append({k})", "hooks.append(lambda: size + {k})",
    "if {k} % 2: size = 2", "def helper(): return -size", "model.scale = {k}", "print(rate)", "print(xs)",
    "print(box)", "print(model.run())", "print(helper())", "print([hook() for hook in hooks])",
    "config.LR = {k}", "print(config.scaled(1))", "print(random.random())",
]  # fmt: skip
numbers = st.integers(0, 5)
edits = st.builds(lambda form, k: ("edit", form.format(k=k)), st.sampled_from(EDITS), numbers)
cells = st.builds(
    lambda forms, k, fails, pull: (
        f"pull={pull}",
        "\n".join([*(one.format(k=k) for one in forms), *["1 / 0"] * fails]),
    ),
    st.lists(st.sampled_from(IN_RANKS), min_size=1, max_size=3),
    numbers,
    st.sampled_from([False, False, False, True]),
    st.sampled_from(["none", "none", "none", "rate", "xs", "ys", "model"]),
)


@pytest.mark.timeout(0)
@seed(1)
@settings(generated, max_examples=EXAMPLES // 6)
@given(st.lists(edits | cells, min_size=2, max_size=8))
def test_a_session_with_a_group_is_one_script(kernel, steps):
    printed = []
    script = {"print": lambda value: printed.append(f"[rank 0] {value}\n")}
    with mock.patch.object(sys, "path", [str(OWN_MODULES), *sys.path]):
        run_plainly(SESSION, script)
    kernel.ok("%distributed stop")
    start_again(kernel, SESSION)
    for option, code in [*steps, ("pull=none", f"print({LOOK})")]:
        printed.clear()
        if option == "edit":
            kernel.ok(code)
            run_plainly(code, script)
            continue
        cell = kernel.run(f"%%distributed group=g {option}\n{code}")
        if cell.ename == "UsageError":
            assert "neither assigns nor uses" in cell.text, cell.text
            continue
        run_plainly(code.removesuffix("1 / 0"), script)
        assert (cell.status == "error") == code.endswith("1 / 0"), cell.text
        assert cell.out == "".join(printed), cell.err
