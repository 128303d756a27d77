"""Which places in modules the user's code can have changed, itself or through the setters that it called."""

from __future__ import annotations

import ast
import contextlib
import inspect
import re
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from types import FunctionType, ModuleType
from typing import Any, Literal, NamedTuple

from ..common.installed import is_users_module
from . import native, uses
from .baseline import Baseline
from .edits import Edit, Path, Step, attributes_of
from .lookup import Found, Scope, resolve
from .ownership import drives_a_device, is_left_alone, is_users_code
from .uses import RECEIVER, RESULT, Certainty, Reading, Use

_SETTER = re.compile(
    r"(^|_)((re|un)?set(?!up|default$|attr|item)|(un|de)?register|enable|disable|configure|(un|monkey)?patch|add|use(_|$))"
)
# What functions with these names leave behind is a connection or a runtime, which a rank has to start for itself.
_STARTER = re.compile(r"(^|_)(init|initialize|start|connect|open|launch|login)(_|$)", re.IGNORECASE)
_DEEPEST = 5


class Assignment(NamedTuple):
    serial: int
    is_certain: bool
    is_early: bool
    is_sure: bool


@dataclass
class _Effects:
    """What one call of a library's function does in compiled code."""

    settings: list[tuple[str, Path]] = field(default_factory=list)
    has_unseen: bool = False


@dataclass(frozen=True)
class _Walk:
    scope: Scope
    reading: Reading
    role: Literal["user", "setter", "helper"]
    """A `setter` is a library's function that is named as one. Of any other function, only plain writes count."""
    certainty: Certainty
    is_sure: bool = True
    effects: _Effects | None = None
    depth: int = 0
    line: int = 0
    """The line of the statement in the cell that led here."""


class Evidence:
    def __init__(self, baseline: Baseline) -> None:
        self._baseline = baseline
        self.assigned: dict[tuple[int, str], bool] = {}
        """The assigned attributes, by owner's id and name. Here and in `reached`, the value is `Edit.is_sure`."""
        self.reached: dict[int, bool] = {}
        """By id, the containers and objects that may have changed anywhere inside."""
        self.on_demand: set[tuple[int, str]] = set()
        """Globals that a getter fills at its first call. A rank's own first call does the same."""
        self.opened: set[int] = set()
        self.names: set[str] = set()
        """Attributes that were assigned on objects which could not be found."""
        self.patchers: set[str] = set()
        """The packages that the user's code has called for an effect, which may have been to patch another."""
        self.module_names: set[str] = set()
        """The texts in code that has changed `sys.modules`."""
        self.assignments: dict[tuple[str, Path], Assignment] = {}
        self.early_containers: dict[tuple[str, Path], Found] = {}
        """The containers that were changed before the extension was loaded, and so before any baseline."""
        self.calls: dict[str, Edit] = {}
        self.lost_calls: dict[str, Edit] = {}
        """Calls with an effect in compiled code that cannot be repeated. Their values say why."""
        self._serial, self._is_early = 0, False
        self._is_rebound: Callable[[str, int], bool] = lambda name, line: False
        self._followed: set[Any] = set()

    def add(
        self, reading: Reading, scope: Scope, serial: int, is_early: bool, is_rebound: Callable[[str, int], bool]
    ) -> None:
        """Adds evidence from code that has run. `is_rebound` tells if a variable was assigned after a line of it."""
        self._serial, self._is_early, self._is_rebound, self._followed = serial, is_early, is_rebound, set()
        self._walk(_Walk(scope, reading, "user", Certainty.CERTAIN))

    def withdraw(self, repeated: Evidence) -> None:
        """Forgets the assignments and calls that ranks make themselves, by running the code behind `repeated`."""
        for place in (place for place, one in repeated.assignments.items() if one.is_certain):
            self.assignments.pop(place, None)
        setters = {one.place for one in repeated.lost_calls.values()} | {one.place for one in repeated.calls.values()}
        self.lost_calls = {text: one for text, one in self.lost_calls.items() if one.place not in setters}
        for text in (*repeated.calls, *repeated.lost_calls):
            self.calls.pop(text, None)

    def _walk(self, walk: _Walk) -> None:
        for use in walk.reading.uses:
            use = use._replace(certainty=min(use.certainty, walk.certainty))
            # Looking at a stranger's objects can raise anything, and one such object must not cost the cell.
            with contextlib.suppress(Exception):
                self._take(use, replace(walk, line=use.line) if walk.reading.locals is None else walk)

    def _take(self, use: Use, walk: _Walk) -> None:
        chain = use.chain[:-1] if use.kind == "assign" else use.chain
        is_setter = use.kind == "call" and _is_named_setter(chain[-1])
        may_run_code = use.certainty > Certainty.DEFINED and (use.kind in ("assign", "change") or is_setter)
        found = resolve(chain, walk.scope, may_run_code)
        is_whole = len(found) == len(chain)
        if found and not found[0].module and (node := self._baseline.node_of(found[0].value)):
            start = Found(found[0].value, node.module, node.path)
            found = resolve((RECEIVER, *chain[1:]), Scope({}, receiver=start), may_run_code)
        # A variable of the notebook's may have stood for other modules and classes too, as in a loop.
        is_vague = (
            not is_whole
            or uses.EACH in chain
            or (chain[0].isidentifier() and len(chain) == 1 and bool(found[0].module))
        )
        if use.kind == "assign" and is_vague and walk.role == "user" and chain[0] != RECEIVER:
            self.names.add(use.chain[-1])
        if use.kind == "change" and is_whole and found[-1].value is sys.modules and walk.role == "user":
            self.module_names |= walk.reading.texts
        if not found or (found[-1].module and is_left_alone(found[-1].place)):
            return
        if use.kind in ("assign", "change") and not self._fills_a_cache(use, walk):
            self._take_write(use, walk, found[-1], is_whole or chain[len(found)])
        elif use.kind == "call" and is_whole:
            self._take_call(use, walk, found)
        elif is_whole and walk.role == "user":
            self._take_mention(use, walk, found[-1])
        for one in found if walk.role == "setter" else ():
            self._reach(one, is_sure=False)

    @staticmethod
    def _fills_a_cache(use: Use, walk: _Walk) -> bool:
        if walk.role != "helper":
            return False
        chain = use.chain[1:] if use.chain[0] == uses.GLOBALS else use.chain
        is_tested = any(chain[: len(one)] == one or one[: len(chain)] == chain for one in walk.reading.tested)
        return is_tested and (walk.reading.returns_a_value or use.kind == "assign")

    def _take_write(self, use: Use, walk: _Walk, last: Found, whole_or_next: bool | str) -> None:
        if whole_or_next == RESULT:
            # As in `get_registry()["name"] = value`: the function's globals are what it can have returned.
            self._follow(last, replace(walk, role="setter", certainty=Certainty.DEFINED, effects=None))
        elif use.kind == "change" or whole_or_next is not True:
            self._reach(last, walk.is_sure)
        elif last.module and not is_left_alone(f"{last.place}.{use.chain[-1]}"):
            is_on_demand = use.chain[0] == uses.GLOBALS and use.chain[1:] in walk.reading.tested
            key, is_sure = (id(last.value), use.chain[-1]), walk.is_sure and not is_on_demand
            if is_on_demand and walk.reading.returns_a_value and not walk.reading.has_parameters:
                return self.on_demand.add(key)
            self.assigned[key] = self.assigned.get(key, False) or is_sure
            if use.certainty > Certainty.DEFINED:
                is_raw = use.chain[-1] in (attributes_of(last.value) or {}) or issubclass(type(last.value), type)
                path = (*last.path, Step("attribute" if is_raw else "property", use.chain[-1]))
                self._note_assignment(last.module, path, use.certainty is Certainty.CERTAIN, is_sure)

    def _note_assignment(self, module: str, path: Path, is_certain: bool, is_sure: bool) -> None:
        before = self.assignments.get((module, path))
        if before is None or is_certain:
            is_early = self._is_early or (before is not None and before.is_early)
            self.assignments[module, path] = Assignment(self._serial, is_certain, is_early, is_sure)

    def _reach(self, found: Found, is_sure: bool) -> None:
        is_data = not issubclass(type(found.value), type | ModuleType | FunctionType | str | int | float | None)
        if is_data and (found.module or self._baseline.node_of(found.value)):
            self.reached[id(found.value)] = self.reached.get(id(found.value), False) or is_sure
            if self._is_early and found.module:
                self.early_containers[found.module, found.path] = found

    def _take_mention(self, use: Use, walk: _Walk, found: Found) -> None:
        """Code that is given a module or a container can change it under any name."""
        if use.kind == "open" or issubclass(type(found.value), ModuleType):
            self.opened.add(id(found.value))
        for name in attributes_of(found.value) or () if use.kind == "open" and self._is_early and found.module else ():
            if not name.startswith("_") and is_users_module(found.module):
                self._note_assignment(found.module, (*found.path, Step("attribute", name)), False, False)
        if is_users_code(found.value):
            self._follow(found, replace(walk, certainty=Certainty.DEFINED))
        elif not self._is_early:
            self._reach(found, is_sure=False)

    def _take_call(self, use: Use, walk: _Walk, found: list[Found]) -> None:
        called, name = found[-1], use.chain[-1]
        function = called.value
        home = f"{getattr(function, '__module__', '')}.{getattr(function, '__qualname__', '')}"
        if is_users_code(function):
            return self._follow(called, replace(walk, role="user", certainty=use.certainty))
        if not called.module or is_left_alone(home) or drives_a_device(home) or drives_a_device(called.place):
            return
        is_setter = _is_named_setter(name)
        effects = _Effects() if walk.role == "user" and is_setter else walk.effects
        if native.is_setter(called, name):
            effects = effects or (_Effects() if walk.role == "user" else None)
            if effects is not None and use.certainty > Certainty.DEFINED:
                _take_native(use, called, found, effects)
        elif is_setter or self._may_write(use, walk):
            is_sure = walk.role == "user" and (is_setter or use.is_statement)
            self.patchers.update([called.module.partition(".")[0]] if is_sure else [])
            role: Any = "setter" if is_setter else "helper"
            certainty = min(use.certainty, Certainty.POSSIBLE)
            self._follow(called, replace(walk, role=role, certainty=certainty, is_sure=is_sure, effects=effects))
        if walk.role == "user" and effects is not None:
            self._keep(use, walk, called, effects)

    @staticmethod
    def _may_write(use: Use, walk: _Walk) -> bool:
        """Whether to follow a call for its writes. A helper that a setter gives nothing only sets up on demand."""
        has_arguments = use.call is None or bool(use.call.args or use.call.keywords)
        is_followed = walk.role == "user" or (has_arguments and walk.effects is not None)
        return is_followed and not _STARTER.search(use.chain[-1])

    def _follow(self, called: Found, walk: _Walk) -> None:
        for function, receiver in _functions_of(called) if walk.depth < _DEEPEST else ():
            key = function, id(receiver and receiver.value), walk.role, walk.certainty, id(walk.effects)
            if key not in self._followed:
                self._followed.add(key)
                scope = Scope.of(function, receiver)
                reading = uses.of_function(function.__code__, scope.module, receiver is not None)
                # The user's own calls are followed however deep they go.
                depth = walk.depth + (walk.role != "user")
                is_other_method = function is not called.value and function.__name__ not in ("__init__", "__call__")
                certainty = Certainty.DEFINED if is_other_method and inspect.isclass(called.value) else walk.certainty
                self._walk(replace(walk, scope=scope, reading=reading, depth=depth, certainty=certainty))

    def _keep(self, use: Use, walk: _Walk, called: Found, effects: _Effects) -> None:
        if not effects.has_unseen:
            for module, path in effects.settings:
                self._note_assignment(module, path, use.certainty is Certainty.CERTAIN, False)
            return
        local = walk.reading.locals or ()
        given = native.arguments_of(use, walk.scope, lambda name: name in local or self._is_rebound(name, walk.line))
        text = f"@{called.place} {use.decorates}" if use.call is None else ast.unparse(use.call)
        # The same text is another call once a class or a name in it has another value.
        key = f"{text} {[one if type(one) in (str, int) else id(one) for one in given[0]] if given else ''}"
        edit = Edit(called.module, (*called.path[:-1], Step("call", (called.path[-1].key, key))), given)
        if given is not None and use.certainty is Certainty.CERTAIN:
            self.calls[text] = edit
            self.lost_calls.pop(text, None)
        elif text not in self.calls:
            self.lost_calls[text] = edit._replace(value="compiled code keeps what it set, and offers no way to read it")


def _take_native(use: Use, called: Found, found: list[Found], effects: _Effects) -> None:
    name = use.chain[-1]
    owner = found[-2] if len(found) > 1 else resolve((uses.IMPORTED, *called.module.split(".")), Scope({}), False)[-1]
    if (path := native.setting_of(owner, called.path[-1].key)) is not None:
        effects.settings.append((owner.module, path))
    elif "register" in name or (use.is_statement and name != "set" and not use.decorates):
        effects.has_unseen = True


def _is_named_setter(name: str) -> bool:
    return _SETTER.search(re.sub(r"(?<=[a-z])[A-Z]", r"_\g<0>", name).lower()) is not None


def _functions_of(called: Found) -> Iterator[tuple[FunctionType, Found | None]]:
    """The functions that a call may run first. For a class of the user's, all of its methods."""
    value, receiver = called.value, called.receiver
    if inspect.isclass(value):
        members = vars(value).values() if is_users_code(value) else [vars(value).get("__init__")]
        functions = (getattr(one, "__func__", one) for one in members)
        yield from ((one, Found(object())) for one in functions if type(one) is FunctionType)
        return
    if type(value) is not FunctionType and type(method := inspect.getattr_static(value, "__call__", 0)) is FunctionType:
        yield method, called
    for _ in range(_DEEPEST):
        if type(value) is FunctionType:
            yield value, receiver
        value = (attributes_of(value) or {}).get("__wrapped__")
