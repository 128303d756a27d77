"""A seeded property: a cell computes in a rank what it computes in the notebook."""

import random

import pytest

NAMES = "abcde"
SETUP = """
import contextlib
a, b, c, d, e = 2, 3, 5, 7, 11
def first(): return a + second()
def second(): return b * 2
class Box:
    def get(self): return c
box = Box()
"""
EXPRESSIONS = [
    "{n}", "{n}", "({x} + {y})", "first()", "box.get()", "(lambda {n}: {x})({y})", "(lambda v={x}: v + {n})()",
    "sum([{x} for {n} in range(2)])", "sum({n} for _ in [{x}])", "({x} if {n} % 2 else {y})", "len(f'{{{n}}}')",
]  # fmt: skip
STATEMENTS = [
    "{n} = {x}", "{n} += {x}", "{n}: int = {x}", "seen.append({x})", "seen.append({x})", "{m} % 2 and ({n} := {x})",
    "if {x} % 2:\n{body}", "if {x} % 2:\n{body}\nelse:\n{other}", "for {n} in range({x} % 2):\n{body}",
    "try:\n    1 // ({x} % 2)\n{body}\nexcept ZeroDivisionError:\n{other}",
    "with contextlib.suppress(ZeroDivisionError):\n    1 // ({x} % 2)\n{body}",
    "def second():\n    return {n}", "def local({m}=1):\n    return {n} + {m}\nseen.append(local())",
    "def change():\n    global {n}\n    {n} = {x}\nchange()",
    "class Local:\n    {n} = {x}\n    got = {m}\nseen.append(Local.got)",
    "class Local:\n    if {x} % 2:\n        {n} = 0\n    got = {n}\nseen.append(Local.got)",
    "match {x} % 3:\n    case 0:\n        {n} = 1\n    case 1 as {m}:\n        pass",
]  # fmt: skip


def expression(draw, depth=2):
    form = draw.choice(EXPRESSIONS) if depth else "{n}"
    return form.format(n=draw.choice(NAMES), **{part: expression(draw, depth - 1) for part in "xy" if depth})


def statements(draw, count, depth=2):
    made = []
    for _ in range(count):
        form = draw.choice([one for one in STATEMENTS if depth or "{body}" not in one])
        blocks = {
            part: "    " + statements(draw, 2, depth - 1).replace("\n", "\n    ")
            for part in ("body", "other")
            if "{body}" in form
        }
        made.append(
            form.format(n=draw.choice(NAMES), m=draw.choice(NAMES), x=expression(draw, draw.randint(0, 2)), **blocks)
        )
    return "\n".join(made)


@pytest.mark.parametrize("seed", range(60))
def test_a_rank_computes_what_a_plain_cell_computes(xkernel, seed):
    draw = random.Random(seed)
    body = f"seen = []\n{statements(draw, 3)}\nseen.append({expression(draw)})"
    xkernel.ok(SETUP)
    xkernel.ok(f"%%distributed nprocs=1 gather=in_rank\n{body}\nin_rank = seen")
    xkernel.ok(body)
    assert xkernel.value("in_rank[0]") == xkernel.value("seen"), body
