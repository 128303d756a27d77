"""What the notebook's code has named, and what it has done that no comparison can see.

Evidence never keeps a difference from travelling. It adds edits for compiled code and for a value that was assigned
again, and it tells the notebook's doing from a library's where not everything can travel.
"""

from __future__ import annotations

import ast
import contextlib
import functools
import inspect
import sys
import textwrap
from collections.abc import Callable, Iterator
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from ..common.import_entries import package_of
from ..transfer.references import SCALARS
from . import native
from .bytecode import Mentions, codes_in, functions_behind, mentions_of
from .edits import Edit, Path, Step, attributes_of
from .lookup import Chain, CodeScope, Resolved, resolve
from .ownership import home_of, is_of_one_process, is_set_up_apart, is_users_code
from .plain_cells import PlainCell, PlainCells, parse
from .uses import Use, uses_in

_DEEPEST = 3
"""How many calls deep a module's functions are followed. The notebook's own are followed to any depth."""


class Assignment(NamedTuple):
    """When the notebook assigned a place: the cell's serial, and whether that statement is certain to have run."""

    serial: int
    is_certain: bool


class _CodeContext(NamedTuple):
    """What is known about some statements of the user's that have run: their variables and their cell's serial."""

    scope: CodeScope
    serial: int
    is_lost: Callable[[str, int], bool]
    """Whether a variable may no longer have the value that it had at a line."""


class Evidence:
    """Records what the plain cells, and the functions that they call, have assigned, called and spelt out.

    It learns that by reading their code after it has run.
    """

    def __init__(self) -> None:
        self.assignments: dict[tuple[str, Path], Assignment] = {}
        self.written: set[tuple[int, str | None]] = set()
        """The attributes that the notebook assigns, as the owner's id and a name. None means a container's entries."""
        self.reached: set[tuple[int, str | None]] = set()
        """As `written`, for what the functions that the notebook has called assign, and the data that they mention."""
        self._packages: set[str] = set()
        self.packages_reached_early: set[str] = set()
        """The packages of the functions that were called before the extension was loaded."""
        self.texts: set[str] = set()
        self.calls: dict[str, Edit] = {}
        self.lost_calls: dict[str, Edit] = {}
        """Calls with an effect in compiled code that cannot be repeated. Their values say why."""
        self._cells_read = 0
        self._followed: dict[Any, bool] = {}

    def read_cells(self, cells: PlainCells) -> None:
        """Reads the cells that have run since the last time. The running cell is read again next time."""
        unread = cells.all[self._cells_read :]
        self._cells_read = len(cells.all) - (cells.running() is not None)
        uses = ((cell, use) for cell in unread for use in uses_in(_finished_part(cell), lambda test: None))
        last_bound = {use.chain[0]: (cell.serial, use.line) for cell, use in uses if use.kind == "bind"}

        def is_rebound(serial: int, name: str, line: int) -> bool:
            return last_bound.get(name, (0, 0)) > (serial, line)

        for cell in unread:
            code = _CodeContext(CodeScope(cells.namespace), cell.serial, functools.partial(is_rebound, cell.serial))
            self.read(cell.statements, code, cell.stopped_at)
            if cell.serial <= len(cells.early):
                self.packages_reached_early |= self._packages

    def read_setup(self, tree: ast.Module, namespace: dict[str, Any]) -> list[tuple[str, Path]]:
        """Forgets what ranks do themselves as they run the set-up, and returns the places that it assigns."""
        of_setup = Evidence()
        of_setup.read(tree.body, _CodeContext(CodeScope(namespace), 0, lambda name, line: False), 1 << 30)
        assigned = [place for place, assignment in of_setup.assignments.items() if assignment.is_certain]
        for place in assigned:
            self.assignments.pop(place, None)
        setters = {edit.place for edit in (*of_setup.calls.values(), *of_setup.lost_calls.values())}
        self.lost_calls = {text: edit for text, edit in self.lost_calls.items() if edit.place not in setters}
        self.calls = {
            text: edit for text, edit in self.calls.items() if text not in of_setup.calls | of_setup.lost_calls
        }
        return assigned

    def read(self, statements: list[ast.stmt], code: _CodeContext, end: int) -> None:
        self._followed = {}
        nodes = (node for statement in statements for node in ast.walk(statement))
        self.texts.update(node.value for node in nodes if isinstance(node, ast.Constant) and type(node.value) is str)
        self._read_uses(statements, code, end, True)

    def _read_uses(self, statements: list[ast.stmt], code: _CodeContext, end: int, is_certain: bool) -> None:
        def decide(test: ast.expr) -> bool | None:
            return native.outcome_of(test, code.scope, lambda name: code.is_lost(name, test.lineno))

        for use in uses_in(statements, decide):
            # Following a use reads other libraries' objects, which can raise anything. That must not fail the cell.
            with contextlib.suppress(Exception):
                if use.kind != "bind" and use.line <= end:
                    self._take(use._replace(is_certain=is_certain and use.is_certain and use.line < end), code)

    def _take(self, use: Use, code: _CodeContext) -> None:
        if use.kind == "assign":
            self._take_assignment(use.chain, code.scope, Assignment(code.serial, use.is_certain))
            return
        if len(found := resolve(use.chain, code.scope, may_run_code=True)) < len(use.chain):
            return
        if use.kind == "change":
            self.written.add((id(found[-1].value), None))
            return
        if len(found) > 1 and type(found[-2].value) in (list, dict, set):
            self.written.add((id(found[-2].value), None))
        if not self._has_unseen_effect(found, Assignment(code.serial, use.is_certain), 0):
            return
        if not is_users_code(called := found[-1].value):
            if found[-1].module and native.is_named_as_setter(use.chain[-1]):
                self._keep_call(use, found[-1], code)
            return
        if type(called) is FunctionType and called not in self._followed:
            self._followed[called] = True
            definition: Any = parse(textwrap.dedent(inspect.getsource(called))).body[0]
            local_names = {*called.__code__.co_varnames, *called.__code__.co_cellvars}
            inner = _CodeContext(
                CodeScope.of(called, None),
                code.serial,
                lambda name, _: name in local_names or code.is_lost(name, use.line),
            )
            self._read_uses(definition.body, inner, 1 << 30, use.is_certain)

    def _take_assignment(self, chain: Chain, scope: CodeScope, assignment: Assignment) -> None:
        if len(found := resolve(chain[:-1], scope, may_run_code=True)) == len(chain) - 1:
            owner, name = found[-1], chain[-1]
            self.written.add((id(owner.value), name))
            is_raw = name in (attributes_of(owner.value) or {}) or issubclass(type(owner.value), type)
            self._note(owner, Step("attribute" if is_raw else "property", name), assignment)

    def _note(self, owner: Resolved, step: Step, assignment: Assignment) -> None:
        key = owner.module, (*owner.path, step)
        if owner.module and (assignment.is_certain or key not in self.assignments):
            self.assignments[key] = assignment

    def _has_unseen_effect(self, found: list[Resolved], assignment: Assignment, depth: int) -> bool:
        """Follows a call. Returns whether it may reach a compiled setter whose effect cannot be read back."""
        called = found[-1]
        places = called.place, f"{home_of(called.value)}.{getattr(called.value, '__qualname__', '')}"
        if not is_users_code(called.value) and any(
            is_of_one_process(place) or is_set_up_apart(place) for place in places
        ):
            return False
        if native.is_compiled_setter(called):
            if (setting := native.setting_of(found)) is not None:
                self._note(*setting, assignment)
            return setting is None
        has_unseen = False
        for function, receiver in _functions_of(called):
            if depth < _DEEPEST or home_of(function) == "__main__":
                has_unseen |= self._follow(function, receiver, assignment._replace(is_certain=False), depth)
        return has_unseen

    def _follow(self, function: FunctionType, receiver: Resolved | None, assignment: Assignment, depth: int) -> bool:
        if (key := (function, id(receiver and receiver.value), depth)) in self._followed:
            return self._followed[key]
        self._followed[key], scope, is_users = False, CodeScope.of(function, receiver), is_users_code(function)
        # Libraries often call setters for their own ends. Such a call counts as the user's setting only where the
        # library's function is itself named like a setter.
        passes_on = is_users or native.is_named_as_setter(function.__name__)
        for mentions in map(mentions_of, codes_in(function.__code__)):
            if is_users:
                self.texts |= mentions.texts
            self._note_stores(function, mentions, scope)
            if is_users:
                for chain in mentions.assigned:
                    self._take_assignment(chain, scope, assignment)
            for chain in mentions.chains:
                found = resolve(chain, scope, may_run_code=False)
                self.reached.update((id(link.value), None) for link in found if not _is_code(link.value))
                if len(found) == len(chain) and (passes_on or not native.is_compiled_setter(found[-1])):
                    deeper = depth + (scope.module != "__main__")
                    is_asked = is_users_code(found[-1].value) or native.is_named_as_setter(chain[-1]) or not is_users
                    self._followed[key] |= self._has_unseen_effect(found, assignment, deeper) and passes_on and is_asked
        return self._followed[key]

    def _note_stores(self, function: FunctionType, mentions: Mentions, scope: CodeScope) -> None:
        self._packages.add(package_of(scope.module))
        self.reached.update((id(sys.modules.get(scope.module)), name) for name in mentions.stored)
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        self.reached.update((id(cell), "cell_contents") for name, cell in cells if name in mentions.stored)
        for chain in mentions.assigned:
            if len(found := resolve(chain[:-1], scope, may_run_code=False)) == len(chain) - 1:
                self.reached.add((id(found[-1].value), chain[-1]))

    def _keep_call(self, use: Use, called: Resolved, code: _CodeContext) -> None:
        arguments = native.arguments_of(use, code.scope, lambda name: code.is_lost(name, use.line))
        text = f"@{called.place} {use.decorates}" if use.call is None else ast.unparse(use.call)
        # The same text is another call once a class or a name in it has another value.
        tokens = [value if type(value) in (str, int) else id(value) for value in arguments[0]] if arguments else ""
        key = f"{text} {tokens}"
        edit = Edit(called.module, (*called.path[:-1], Step("call", (called.path[-1].key, key))), arguments)
        if arguments is not None and use.is_certain:
            self.calls[text] = edit
            self.lost_calls.pop(text, None)
        elif text not in self.calls:
            self.lost_calls[text] = edit._replace(value="compiled code keeps what it set, and offers no way to read it")


def _is_code(value: Any) -> bool:
    return issubclass(type(value), type | ModuleType | FunctionType) or type(value) in SCALARS


def _finished_part(cell: PlainCell) -> list[ast.stmt]:
    return [statement for statement in cell.statements if statement.lineno <= cell.stopped_at]


def _functions_of(called: Resolved) -> Iterator[tuple[FunctionType, Resolved | None]]:
    """The functions that a call may run first. For a class of the notebook's, all of its methods."""
    value = called.value
    if issubclass(type(value), type):
        members = attributes_of(value) or {}
        for member in list(members.values()) if home_of(value) == "__main__" else [members.get("__init__")]:
            yield from ((function, Resolved(object())) for function in functions_behind(member))
    elif callable(value) and not issubclass(type(value), ModuleType):
        if (
            type(value) is not FunctionType
            and type(method := inspect.getattr_static(value, "__call__")) is FunctionType
        ):
            yield method, called
        yield from ((function, called.receiver) for function in functions_behind(value))
