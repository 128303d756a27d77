"""The variables of the user's functions that train, while they run and after they have ended."""

from __future__ import annotations

import _thread
import contextlib
import inspect
import io
import itertools
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import CodeType, FrameType, TracebackType
from typing import Any, NamedTuple

from ...common.frame_locals import FrameLocals
from ...common.free_names import free_name
from ...common.installed import PACKAGE_FOLDER, is_installed_file
from ...common.private_names import relied_on
from ...transfer.graph import Graph, classes_named, module_classes, optimizer_classes, tensor_classes
from . import parts
from .stepped import Stepped

SMALL = 4 << 20
"""The bytes up to which a variable that has changed is saved, whatever it holds."""
_MONITORING_TOOL = 4
_SLOW_LOOK = 0.02
_monitoring: Any = getattr(sys, "monitoring", None)


class Scope(NamedTuple):
    """The variables of one call, or with no `code` the globals."""

    code: CodeType | None
    variables: dict[str, Any]
    trains: bool
    """Whether steps are made inside the call, so that its counters belong to the training."""


class Calls:
    """Gives a save the variables of the calls that train, both running and ended.

    A function's variables end with it, so those that hold training are kept from then until memory is wanted.
    """

    def __init__(self, namespace: Mapping[str, Any], stepped: Stepped, keeps_ended: bool) -> None:
        self._namespace, self._stepped, self._keeps_ended = namespace, stepped, keeps_ended
        self._thread = _thread.get_ident()
        self._training_code: set[CodeType] = set()
        self._watched: dict[int, CodeType] = {}
        """By the id of its frame, each running call inside which a step was made."""
        self._at_last_step: dict[int, Scope] = {}
        """Python 3.11 does not tell when a call ends, so there its variables are read at each step."""
        self._ended: list[Scope] = []
        self._unwound: list[FrameType] = []
        self._next_look_at = 0.0
        self._is_told_of_ends: bool | None = None

    def watch(self, frame: FrameType) -> None:
        """For the frame in which something is stepped for the first time."""
        self._thread = _thread.get_ident()
        for caller in _frames_with_variables(frame):
            self._training_code.add(caller.f_code)
            if self._keeps_ended and self._watched.get(id(caller)) is not caller.f_code:
                self._watched[id(caller)] = caller.f_code
                if self._listen():
                    _monitoring.set_local_events(_MONITORING_TOOL, caller.f_code, _monitoring.events.PY_RETURN)
                    _monitoring.set_events(_MONITORING_TOOL, _monitoring.events.PY_UNWIND)
                else:
                    self._at_last_step[id(caller)] = self._worth_keeping(caller)

    def after_step(self, frame: FrameType) -> None:
        if not self._at_last_step:
            return
        for caller, _ in traceback.walk_stack(frame):
            scope = self._at_last_step.get(id(caller))
            if scope is not None and scope.code is caller.f_code and _is_users(caller):
                now = _variables_of(caller)
                scope.variables.update((name, now.get(name)) for name in list(scope.variables))

    def note_failure(self, trace: TracebackType | None) -> None:
        for frame, _ in traceback.walk_tb(trace):
            if id(frame) in self._at_last_step:
                self._at_last_step[id(frame)] = self._worth_keeping(frame)

    @contextlib.contextmanager
    def as_before(self, trace: TracebackType | None) -> Iterator[None]:
        """In the block, the calls that an error has ended count as running. Its traceback still has their variables."""
        self._unwound = [frame for frame, _ in traceback.walk_tb(trace)][::-1]
        try:
            yield
        finally:
            self._unwound = []

    def running(self) -> list[Scope]:
        """The outermost first."""
        frames = reversed([*_with_variables(self._unwound), *_frames_with_variables(_frame_of(self._thread))])
        return [
            Scope(frame.f_code, _variables_of(frame), frame.f_code in self._training_code)
            for frame in frames
            if frame.f_code in self._training_code or _is_users(frame)
        ]

    def ended(self) -> list[Scope]:
        """The last to end first."""
        if self._at_last_step:
            running = {id(frame): frame.f_code for frame in _frames_with_variables(_frame_of(self._thread))}
            for address, scope in list(self._at_last_step.items()):
                if running.get(address) is not scope.code:
                    self._note_end(self._at_last_step.pop(address))
                    del self._watched[address]
        return [scope for scope in reversed(self._ended) if scope.variables]

    def _note_end(self, scope: Scope) -> None:
        """Only a function's last call is kept. A model that an earlier one had for itself has been released by now."""
        self._ended = [*(earlier for earlier in self._ended if earlier.code is not scope.code), scope]

    def release(self) -> None:
        self.ended()
        self._ended = []

    def _listen(self) -> bool:
        """Subscribes to the ends of calls, once. False if `sys.monitoring` is missing or our tool id is taken."""
        if self._is_told_of_ends is None:
            self._is_told_of_ends = _monitoring is not None and _monitoring.get_tool(_MONITORING_TOOL) is None
            if self._is_told_of_ends:
                _monitoring.use_tool_id(_MONITORING_TOOL, "xeus-distributed")
                for event in (_monitoring.events.PY_RETURN, _monitoring.events.PY_UNWIND):
                    _monitoring.register_callback(_MONITORING_TOOL, event, self._on_end)
        return self._is_told_of_ends

    def _on_end(self, code: CodeType, *_: Any) -> None:
        frame = sys._getframe(1)
        if self._watched.get(id(frame)) is not code:
            return
        del self._watched[id(frame)]
        if code not in self._watched.values():
            _monitoring.set_local_events(_MONITORING_TOOL, code, 0)
        if not self._watched:
            _monitoring.set_events(_MONITORING_TOOL, 0)
        # An error here would be raised in the user's function.
        with contextlib.suppress(Exception):
            self._note_end(self._worth_keeping(frame))

    def _worth_keeping(self, frame: FrameType) -> Scope:
        """The call's variables that hold training, and its plain data.

        Anything else has to end with the call, since its end may close a file or free a GPU's memory.
        """
        began_at = time.monotonic()
        outer = [self._namespace, *map(_variables_of, filter(_is_users, _frames_with_variables(frame.f_back)))]
        held_outside = {id(value) for variables in outer for value in list(variables.values())}
        variables = _variables_of(frame)
        if began_at < self._next_look_at:
            return Scope(frame.f_code, variables, True)
        graph = Graph(variables)
        stepped = [tensor for tensor in graph.instances(tensor_classes()) if tensor in self._stepped]
        holders = graph.holders_of([*graph.instances((*module_classes(), *optimizer_classes())), *stepped])
        holders -= held_outside
        kept = {name: value for name, value in variables.items() if id(value) in holders}
        for file in graph.instances((io.IOBase.__base__,), kept.values()):  # type: ignore[arg-type]
            # A file that is closed, or only for reading, refuses.
            with contextlib.suppress(ValueError, OSError):
                file.flush()
        if kept:
            is_data = _test_for_data(graph, self._stepped)
            kept = {name: value for name, value in variables.items() if name in kept or is_data(value)}
        if (took := time.monotonic() - began_at) > _SLOW_LOOK:
            self._next_look_at = began_at + 10 * took
        return Scope(frame.f_code, kept, True)


def _test_for_data(graph: Graph, stepped: Stepped) -> Callable[[Any], bool]:
    """The test passes counters, histories and copies of weights, and nothing that does something as it ends."""
    shapes = set().union(*stepped.shapes_of_sets.values())

    def is_data(value: Any) -> bool:
        held = graph.instances(tensor_classes(), [value])
        if graph.is_larger(value, SMALL) and not (held and all(tuple(tensor.shape) in shapes for tensor in held[:3])):
            return False
        kinds = {type(part) for part in graph.instances((object,), [value])}
        is_passive = all(_is_passive(kind) for kind in kinds) or parts.has_state_dict(type(value))
        return is_passive and all(tensor.grad_fn is None for tensor in held)

    return is_data


def _is_passive(kind: type) -> bool:
    is_of_numbers = issubclass(kind, classes_named("torch.Tensor", "torch.Generator", "random.Random"))
    is_plain = kind.__module__.partition(".")[0] in ("builtins", "collections", "types", "numpy", "__main__")
    return is_of_numbers or (is_plain and not hasattr(kind, "__del__"))


def _frame_of(thread: int) -> FrameType | None:
    with relied_on("Python", "the variables of running functions are not saved"):
        return sys._current_frames().get(thread)
    return None


def _is_users(frame: FrameType) -> bool:
    file = frame.f_code.co_filename
    return not is_installed_file(file) and not file.startswith("<frozen")


def _frames_with_variables(innermost: FrameType | None) -> Iterator[FrameType]:
    return _with_variables([] if innermost is None else [frame for frame, _ in traceback.walk_stack(innermost)])


def _with_variables(innermost_first: Sequence[FrameType]) -> Iterator[FrameType]:
    """The user's calls and scripts, and each library call that they made, which may be a trainer with no name."""
    for frame, caller in itertools.zip_longest(innermost_first, innermost_first[1:]):
        is_function = bool(frame.f_code.co_flags & inspect.CO_OPTIMIZED)
        if _is_users(frame):
            if is_function or frame.f_globals is not vars(sys.modules["__main__"]):
                yield frame
        elif is_function and caller is not None and _is_users(caller):
            is_ours = frame.f_code.co_filename.startswith(PACKAGE_FOLDER)
            # A magic's call holds the shell, from which everything in the kernel can be reached.
            if not is_ours and not frame.f_globals.get("__name__", "").startswith(("torch.", "IPython.")):
                yield frame


def _variables_of(frame: FrameType) -> dict[str, Any]:
    if not frame.f_code.co_flags & inspect.CO_OPTIMIZED:
        return {name: value for name, value in frame.f_globals.items() if not name.startswith("__")}
    variables = {name: value for name, value in FrameLocals(frame).copy().items() if name.isidentifier()}
    if _is_users(frame):
        return variables
    # A library's variables mean nothing to the user, and the models in them do.
    named: dict[str, Any] = {}
    for name, part in parts.in_values(Graph(variables), list(variables.values()), lambda _: False):
        named[free_name(name, named)] = part
    return named
