"""Stands in every call of a `torch.nn.Module`, and passes the outermost ones to a `Sharer`."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any

import torch

from ..common import notices
from ..common.import_hooks import when_imported
from ..rank.training.tensors import parameters_of
from . import checkpoints, cuts, exchanges, graph, layouts, weighing
from .account import Account
from .calls import SharedCall
from .errors import OwnTurn, Unshared, WithChildren
from .following import FollowedModule
from .preparing import TOO_SMALL, CallRequest
from .relay import Relay
from .replays import CallWay, Replays
from .sharing import Sharer
from .state.cast_weights import CastWeights
from .weighing import Meter, Work

_TOO_SMALL = CallWay(1, TOO_SMALL)
_TINY_FLOPS = 1e7
_TINY_CALLS_IN_A_ROW = 100
_set_compiler = torch._C._dynamo.eval_frame.set_eval_frame


class Gate:
    """Takes each call of a module, has it shared or runs it whole, and keeps the account of both.

    While a module that was refused runs whole, the calls of its children come here in its place.
    """

    def __init__(self, sharer: Sharer, relay: Relay, before_call: Callable[[], None]) -> None:
        self._sharer, self._relay, self._before_call = sharer, relay, before_call
        self.only_loss_of: Any = None
        """A module of whose outputs the caller is about to read only the loss."""
        self.account, self._replays, self.cast_weights = Account(), Replays(), CastWeights()
        self._plain = torch.nn.Module.__call__
        self._thread, self._pid = threading.get_ident(), os.getpid()
        self._followed: dict[int, FollowedModule] = {}
        self._running: list[tuple[Any, FollowedModule]] = []
        """The modules that are running whole, the outermost first."""
        self._closed_for = ""
        """While this is set, it is why no call is tried."""
        self._meter: Meter | None = None
        self._is_in_tiny_call = False

    def in_place_of_call(self) -> Callable[..., Any]:
        plain, is_being_compiled = self._plain, torch.compiler.is_dynamo_compiling

        def call(module: Any, /, *arguments: Any, **keywords: Any) -> Any:
            __tracebackhide__ = True
            if is_being_compiled() or self._is_in_tiny_call:
                return plain(module, *arguments, **keywords)
            # Inside `torch.compile`, any function of ours that is called from here would be compiled.
            _set_compiler(compiler := _set_compiler(None))
            if compiler is not None or exchanges.is_in_piece() or self._is_idle():
                return plain(module, *arguments, **keywords)
            if keywords or not self._passes_as_tiny(module, arguments):
                return self._take(module, arguments, keywords)
            try:
                self._is_in_tiny_call = True
                return plain(module, *arguments)
            finally:
                self._is_in_tiny_call = False

        when_imported("torch._dynamo.eval_frame", functools.partial(_leave_uncompiled, call.__code__))
        return functools.update_wrapper(call, plain)

    def close(self) -> None:
        """Makes all later calls run whole. A module that was compiled in the cell keeps calling the gate."""
        self._closed_for = "the cell has ended"
        self._followed.clear()

    def _is_idle(self) -> bool:
        if self._closed_for and self._meter is None and not checkpoints.tapes:
            return True
        return (threading.get_ident() != self._thread and not exchanges.is_in_backward()) or os.getpid() != self._pid

    def _passes_as_tiny(self, module: Any, arguments: tuple[Any, ...]) -> bool:
        """Whether the call may skip `_take`, whose microseconds slow a tiny model. Now and then it may not."""
        followed = self._followed.get(id(module))
        if followed is None or followed.tiny_calls_left <= 0 or self._running or checkpoints.tapes:
            return False
        size = 0
        for argument in arguments:
            if type(argument) is not torch.Tensor or argument.is_nested:
                return False
            size += argument.numel()
        if size > followed.small_up_to[torch.is_grad_enabled()]:
            return False
        followed.tiny_calls_left -= 1
        return True

    def is_open(self) -> bool:
        """Whether an outermost call would be tried now."""
        return not (
            exchanges.is_in_piece()
            or self._is_idle()
            or self._running
            or self._is_in_tiny_call
            or torch.compiler.is_compiling()
        )

    def run_as_one(
        self, module: Any, work: Work, share: Callable[[CallRequest, Work], tuple[Any, int]], call: Callable[[], Any]
    ) -> Any:
        """For an adapter's function that calls the module many times. `share` gives the result and the pieces."""
        __tracebackhide__ = True
        if (followed := self._followed.get(id(module)) or self._follow(module)) is None:
            return call()
        self._before_call()
        self.account.total += work.flops
        try:
            if reason := self._why_none_is_tried():
                raise Unshared(reason)
            result, pieces = share(CallRequest(followed, module, layouts.take_apart(()), 1, None, lambda _: None), work)
        except Unshared as refusal:
            reason = refusal.reason
        else:
            self.account.add_shared(followed.name, work.flops, [1] * pieces)
            return result
        self.account.add_whole(followed.name, reason, work.flops)
        try:
            self._closed_for = reason
            return call()
        finally:
            self._closed_for = ""

    def histories(self, modules: list[Any]) -> list[tuple[Any, dict[str, Any]]]:
        return [(module, self._followed[id(module)].history()) for module in modules if id(module) in self._followed]

    def go_on_from(self, histories: list[tuple[Any, dict[str, Any]]]) -> None:
        for module, history in histories:
            if (followed := self._followed.get(id(module)) or self._follow(module)) is not None:
                followed.go_on_from(history)

    def take_next_calls(self) -> None:
        for followed in list(self._followed.values()):
            followed.tiny_calls_left = 0

    def drop_snapshots(self) -> None:
        for followed in list(self._followed.values()):
            followed.snapshot = None

    def _take(self, module: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        __tracebackhide__ = True
        if _is_compiler_at_work() or (followed := self._followed.get(id(module)) or self._follow(module)) is None:
            return self._plain(module, *arguments, **keywords)
        if not self._running:
            self._before_call()
        followed.calls += 1
        size = max(1, sum(tensor.numel() for tensor in weighing.tensors_in((*arguments, *keywords.values()))))
        call = functools.partial(self._plain, module, *arguments, **keywords)
        tape = checkpoints.tapes[-1] if checkpoints.tapes else None
        place = tape.place_of_next(module) if tape else (0, 0)
        if tape is not None and tape.is_repeating:
            if place not in tape.shared:
                return call()
            return self._repeat(followed, module, (arguments, keywords), size, tape.shared[place]())
        key = self._replays.key_for(followed.serial) if self._may_be_replayed(followed) else None
        earlier_way = self._replays.way_of(key)
        way = earlier_way or self._way_without_trying(followed, size)
        if way is None or way.pieces > 1:
            try:
                return self._share(followed, module, (arguments, keywords), size, tape and (tape, place), key)
            except OwnTurn:
                way = CallWay(1)
            except Unshared as error:
                way = CallWay(1, error.reason, not isinstance(error, WithChildren))
                if way.tries_children:
                    followed.note_outcome(error.reason)
        result = self._run_whole(followed, module, call, size, way)
        if way is _TOO_SMALL and self._is_tiny(followed) and not self._running and not followed.tiny_calls_left:
            self._let_pass(followed, size)
        if earlier_way is not None and earlier_way.pieces > 1 and key != self._replays.key_for(followed.serial):
            notices.say(
                f"`{followed.name}` was called again from the same state of the generators, and could not be shared as "
                f"before, since {way.reason}. Its draws may differ from the first call's"
            )
        self._replays.note(key, way)
        return result

    def _let_pass(self, followed: FollowedModule, size: int) -> None:
        """Counts a tiny module's next calls in advance, which makes at most a tenth too many."""
        followed.tiny_calls_left = min(_TINY_CALLS_IN_A_ROW, followed.calls // 10)
        followed.calls += followed.tiny_calls_left
        self.account.total += (flops := self._flops_of(followed, size) * followed.tiny_calls_left)
        self.account.add_whole(followed.name, TOO_SMALL, flops)

    def _is_tiny(self, followed: FollowedModule) -> bool:
        return followed.work is not None and followed.work.flops < _TINY_FLOPS and not self._sharer.is_always

    def _may_be_replayed(self, followed: FollowedModule) -> bool:
        """A tiny module is never shared, and must not pay for a look at the generators."""
        return not (
            self._is_tiny(followed) or checkpoints.may_run_again() or self._relay.is_busy() or _is_transformed()
        )

    def _follow(self, module: Any) -> FollowedModule | None:
        """None for a module without weights, such as a loss or an activation."""
        if next(parameters_of(module), None) is None:
            return None
        followed = self._followed[id(module)] = FollowedModule(self._name_of(module))
        followed.ending = weakref.ref(module, functools.partial(self._forget, id(module)))
        return followed

    def _name_of(self, module: Any) -> str:
        if self._running:
            parent, followed = self._running[-1]
            names = (f"{followed.name}.{name}" for name, child in parent.named_modules() if child is module)
        else:
            variables = list(vars(sys.modules["__main__"]).items())
            names = (name for name, value in variables if value is module and not name.startswith("_"))
        return next(names, type(module).__name__)

    def _forget(self, address: int, _reference: Any) -> None:
        if (followed := self._followed.pop(address, None)) is not None and self._sharer.crew is not None:
            self._sharer.crew.ended_models.append(followed.serial)

    def _way_without_trying(self, followed: FollowedModule, size: int) -> CallWay | None:
        if self._closed_for:
            return CallWay(1, self._closed_for)
        if size <= followed.small_up_to[torch.is_grad_enabled()]:
            return _TOO_SMALL
        if reason := self._why_none_is_tried():
            return CallWay(1, reason)
        if followed.work is None and not self._sharer.is_always:
            return CallWay(1, "a module's first call measures it")
        if followed.calls < followed.rests_until and not self._relay.is_busy():
            return CallWay(1, followed.reason, tries_children=True)
        return None

    def _why_none_is_tried(self) -> str:
        if _is_transformed():
            return "torch was tracing or transforming it"
        if self.cast_weights.are_stale():
            return "autocast still uses its weights from before the last step; open that block inside the loop"
        if _has_global_hooks():
            return "a global hook of modules has to see every call whole"
        return "hooks take what it saves for the backward pass" if checkpoints.has_other_hooks() else ""

    def _share(self, followed: FollowedModule, module: Any, given: Any, size: int, taped: Any, key: Any = None) -> Any:
        flops, sizes = [0.0], [1]

        def redone(reason: str) -> None:
            self.account.add_shared(followed.name, -flops[0], sizes)
            self.account.add_whole(followed.name, reason, flops[0])
            flops[0] = 0

        only_loss = module is self.only_loss_of and not self._running
        arguments, starts = layouts.take_apart(given), cuts.packed_starts(given[1].get("position_ids"))
        request = CallRequest(followed, module, arguments, size, _calling_place(), redone, only_loss, starts)
        if (earlier_way := self._replays.way_of(key)) is not None:
            request = request._replace(pieces=earlier_way.pieces)
        with self._unmetered(), checkpoints.hidden() if taped else contextlib.nullcontext():
            relayed = None if self._running or taped else self._relay.share(request, given)
            call, outputs = relayed or self._sharer.share(request)
        followed.note_outcome("")
        self._replays.note(key, CallWay(len(call.recipe.sizes)))
        if self._meter is not None:
            self._meter.flops += followed.work_for(size).flops
        if not exchanges.is_in_backward():
            flops[0] = self._flops_of(followed, size)
            sizes[:] = [1] * self._relay.processes() if relayed else call.recipe.sizes
            self.account.add_shared(followed.name, flops[0], sizes)
            if not self._running:
                self.account.total += flops[0]
        tensors, backward, recipe = outputs.tensors, call.backward, call.recipe
        if any(call.need_grad):
            if isinstance(taped, checkpoints.Deferred) and isinstance(call, SharedCall):
                taped.again = call
                checkpoints.save_marker()
            elif isinstance(taped, tuple) and isinstance(call, SharedCall):
                deferred = checkpoints.Deferred(call)
                taped[0].shared[taped[1]], backward = weakref.ref(deferred), deferred.backward
            elif taped:
                checkpoints.save_marker()
            tensors = graph.attach(
                backward, [*recipe.inputs, *recipe.trained], tensors, call.need_grad, recipe.verdict.upstream
            )
        return layouts.put_together(outputs.layout, tensors, outputs.code)

    def _repeat(
        self, followed: FollowedModule, module: Any, given: Any, size: int, first: checkpoints.Deferred | None
    ) -> Any:
        """A checkpoint's second run of a shared call."""
        with contextlib.suppress(Unshared):
            return self._share(followed, module, given, size, first or True)
        with checkpoints.hidden(), exchanges.exchanging(None):
            result = self._plain(module, *given[0], **given[1])
        checkpoints.save_marker()
        return result

    @contextlib.contextmanager
    def _unmetered(self) -> Iterator[None]:
        before = None if self._meter is None else self._meter.reading()
        try:
            yield
        finally:
            if self._meter is not None and before is not None:
                self._meter.set_back(before)

    def _flops_of(self, followed: FollowedModule, size: int) -> float:
        flops = 0 if followed.work is None else followed.work.flops * size / followed.size
        return flops * (weighing.WITH_BACKWARD if torch.is_grad_enabled() else 1)

    def _run_whole(
        self, followed: FollowedModule, module: Any, call: Callable[[], Any], size: int, way: CallWay
    ) -> Any:
        """Runs the call in the notebook. A `way` without a reason is the notebook's own part of a shared step."""
        __tracebackhide__ = True
        _, reason, tries_children = way
        account, closed_for = self.account, self._closed_for
        shared_before = account.shared
        self._running.append((module, followed))
        try:
            self._closed_for = "" if tries_children else reason or "it runs beside the helpers' micro-batches"
            is_due = self._meter is not None or followed.calls >= followed.measure_at
            result = self._measured(followed, call, size) if is_due and not _is_transformed() else call()
        finally:
            self._closed_for = closed_for
            self._running.pop()
        if not self._running and not exchanges.is_in_backward():
            shared_inside = account.shared - shared_before
            flops = max(self._flops_of(followed, size), shared_inside)
            account.total += flops
            if reason:
                account.add_whole(followed.name, reason, flops - shared_inside)
            else:
                account.add_shared(followed.name, flops)
        return result

    def _measured(self, followed: FollowedModule, call: Callable[[], Any], size: int) -> Any:
        __tracebackhide__ = True
        with contextlib.ExitStack() as stack:
            if (meter := self._meter) is None:
                stack.enter_context(weighing.uncompiled())
                stack.callback(setattr, self, "_meter", None)
                meter = self._meter = stack.enter_context(Meter())
            before: Work = meter.reading()
            result = call()
            output_bytes = sum(
                tensor.nbytes for tensor in weighing.tensors_in(result) if tensor.layout is torch.strided
            )
            followed.note_work(meter.reading().since(before)._replace(output_bytes=output_bytes), size)
        return result


def _leave_uncompiled(code: CodeType, compiler: Any) -> None:
    """Keeps the gate's code from being compiled, or all models would share its few places in the compiler's cache."""
    compiler.skip_code(code)


def _calling_place() -> tuple[Any, int]:
    frame = sys._getframe()
    while frame.f_code.co_filename == __file__ and frame.f_back is not None:
        frame = frame.f_back
    return frame.f_code, frame.f_lasti


def _is_compiler_at_work() -> bool:
    """Whether torch's compiler is tracing, for which it calls modules on tensors without numbers."""
    return torch._guards.TracingContext.try_get() is not None


def _has_global_hooks() -> bool:
    tables = vars(torch.nn.modules.module)
    return any(tables[f"_global_{when}_hooks"] for when in ("forward_pre", "forward", "backward_pre", "backward"))


def _is_transformed() -> bool:
    return bool(
        torch._C._are_functorch_transforms_active()
        or torch.autograd.forward_ad._current_level >= 0
        or torch.jit.is_tracing()
        or (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())
    )
