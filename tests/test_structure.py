"""What docs/architecture.md says of the source: layers run one way, and both languages have one protocol."""

import ast
import contextlib
import graphlib
import importlib
import operator
import os
import re
import typing
from pathlib import Path

import pytest

from xeus_distributed import _core
from xeus_distributed.notebook.magics import commands
from xeus_distributed.rank import messages
from xeus_distributed.transfer import stored_names

ROOT = Path(__file__).parent.parent
PACKAGE = ROOT / "python" / "xeus_distributed"
RANK_MESSAGES = (ROOT / "src" / "messages" / "rank_messages.hpp").read_text()


def imports_by_module():
    """Those inside functions count too."""
    paths = {
        path.relative_to(PACKAGE).with_suffix("").parts[: -1 if path.stem == "__init__" else None]: path
        for path in PACKAGE.rglob("*.py")
    }
    found = {module: set() for module in paths}
    for module, path in paths.items():
        folder = path.relative_to(PACKAGE).parts[:-1]
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.level and node.module != "_core":
                base = (*folder[: len(folder) - node.level + 1], *(node.module or "").replace(".", " ").split())
                names = (alias.name for alias in node.names if alias.name != "_core")
                found[module] |= {(*base, name) if (*base, name) in paths else base for name in names}
    return found


def order_of(graph):
    """Raises CycleError, which names the cycle."""
    return list(graphlib.TopologicalSorter({one: uses - {one} for one, uses in graph.items()}).static_order())


def test_python_has_no_cycles_and_pickling_knows_nothing_of_ranks():
    modules, packages = imports_by_module(), {}
    for module, uses in modules.items():
        packages.setdefault(module[:1], set()).update(one[:1] for one in uses)
    assert len(order_of(modules)) == len(modules) and len(order_of(packages)) == len(packages)
    assert ("transfer",) in packages["rank",] and ("rank",) not in packages["notebook",]


def test_no_module_assigns_anothers_globals():
    assigned = []
    for path in PACKAGE.rglob("*.py"):
        nodes = list(ast.walk(ast.parse(path.read_text())))
        ours = {one.name for node in nodes if isinstance(node, ast.ImportFrom) and node.level for one in node.names}
        for node in nodes:
            if isinstance(node, ast.Attribute | ast.Subscript) and not isinstance(node.ctx, ast.Load):
                owner, dot, _ = ast.unparse(node).partition(".")
                assigned += [f"{path.name}: {ast.unparse(node)}"] if dot and owner in ours else []
    assert assigned == []


def test_the_magic_has_each_command_that_the_core_parses():
    assert sorted(commands.COMMANDS) == sorted(_core.command_names())


def test_every_stored_name_is_found_and_every_function_that_a_result_calls_has_one():
    assert all(callable(stored_names.find(name)) for name in stored_names.PLACES)
    called = set()
    for path in (PACKAGE / "transfer").rglob("*.py"):
        module = importlib.import_module(".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts))
        for node in ast.walk(ast.parse(path.read_text())):
            # A reducer returns a function, its arguments, and in sixth place one that fills the value in.
            if isinstance(node, ast.Return) and isinstance(node.value, ast.Tuple):
                for part in node.value.elts[::5]:
                    with contextlib.suppress(Exception):
                        if isinstance(part, ast.Name | ast.Attribute):
                            called.add(operator.attrgetter(ast.unparse(part))(module))
    ours = {one for one in called if getattr(one, "__module__", "").startswith("xeus_distributed.transfer")}
    lacking = {one.__name__ for one in ours if stored_names.reduce(one) is NotImplemented}
    # These only go to a group's ranks or to a child, and are never stored.
    assert len(ours) > 30 and lacking == {
        "channel",
        "recall",
        "_with_boxed",
        "borrow",
        "_arrive",
        "_aim_at_own_gpu",
        "_own_device_map",
    }


def test_the_cores_folders_include_one_way_and_the_supervisor_draws_nothing():
    folders = {}
    for path in ROOT.glob("src/*/**/*.[ch]pp"):
        folders.setdefault(path.relative_to(ROOT).parts[1], set()).update(
            re.findall(r'#include "(\w+)/', path.read_text())
        )
    assert len(order_of(folders)) == len(folders)
    assert {"view", "output"}.isdisjoint(folders["supervisor"] | folders["job"])
    assert {"supervisor", "job"}.isdisjoint(folders["view"])


@pytest.mark.parametrize(("direction", "kinds"), [("to_rank", messages.Order), ("from_rank", messages.Report)])
def test_python_has_the_cores_messages(direction, kinds):
    section = RANK_MESSAGES.split(f"namespace xdist::{direction}")[1]
    of_core = {
        name: tuple(re.findall(r"\w+", rest)) for name, rest in re.findall(r'MESSAGE\("(\w+)"([^)]*)\)', section)
    }
    assert {messages.TYPE_NAMES[kind]: tuple(kind.__annotations__) for kind in typing.get_args(kinds)} == of_core
    assert f"protocol_version = {messages.VERSION};" in (ROOT / "src" / "messages" / "raw_message.hpp").read_text()


@pytest.mark.parametrize(
    ("sent", "problem"),
    [
        (b"garbage\n", "not a JSON object"),
        (b"[1]\n", "not a JSON object"),
        (b'{"type": []}\n', "not a JSON object"),
        (b'{"type": "dance"}\n', "unknown type 'dance'"),
        (b'{"type": "answer", "request": 1}\n', "no valid 'text'"),
        (b'{"type": "save", "cell": true}\n', "no valid 'cell'"),
        (b'2 {"type": "save", "cell": 1}\n\n\n', "too many frames"),
    ],
)
def test_a_rank_reports_a_message_that_it_cannot_read_and_reads_on(sent, problem):
    reading, writing = os.pipe()
    os.write(writing, sent + b'{"type": "caught_up", "request": 7}\n')
    os.close(writing)
    bad, good = messages.read(reading)
    os.close(reading)
    assert type(bad) is messages.BadMessage and problem in bad.problem
    assert (type(good), good.request) == (messages.CaughtUp, 7)


def test_a_bad_message_is_the_cells_error_in_either_direction(kernel):
    cell = "%%distributed nprocs=1\nimport os, time\n{}\ntime.sleep(600)"
    kernel.fails(cell.format("""os.write(4, b'{"type": "dance"}\\n')"""), "RankError", "unknown type 'dance'")
    kernel.fails(cell.format("""os.write(4, b'{"type": "hello", "version": 0}\\n')"""), "RankError", "another build")
    forget = "from xeus_distributed.rank import messages\ndel messages._ORDERS['caught_up']\ndisplay(1)"
    kernel.fails(cell.format(forget), "RankError", "a rank could not read a message", "unknown type 'caught_up'")


@pytest.mark.parametrize(("code", "reported"), [("True", 1), ("2**40", 2**31 - 1)])
def test_any_exit_code_fits_in_a_report(xkernel, code, reported):
    xkernel.fails(f"%%distributed nprocs=1\nraise SystemExit({code})", "RankError", "SystemExit")
    assert xkernel.value("__import__('sys').last_value.exit_code") == reported
