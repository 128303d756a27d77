"""Learns of every step of a torch optimizer."""

from __future__ import annotations

import functools
import inspect
import sys
import threading
import traceback
import warnings
from collections.abc import Callable
from types import FrameType
from typing import Any

from ...common.import_hooks import when_imported
from .. import gpu_work
from . import load, loaded_collectives, queued_updates


def call_after_steps(after_step: Callable[[Callable[[], bool]], None]) -> None:
    """`after_step` gets a function that tells whether the step is inside another optimizer's unfinished step."""
    # torch may still be being imported.
    torch = sys.modules["torch"]

    def hook(*_: Any) -> None:
        # The compiler would trace the count, and compile the step anew each time.
        if not torch.compiler.is_compiling():
            after_step(is_nested)

    def is_nested() -> bool:
        codes = [frame.f_code for frame, _ in traceback.walk_stack(inspect.currentframe())]
        return codes.count(codes[codes.index(hook.__code__) + 1]) > 1

    sys.modules["torch.optim.optimizer"].register_optimizer_step_post_hook(hook)


def watch_updates(clock: Any, trained: Any, hand_updates: Any) -> None:
    """Tells a `StepClock`, a `Trained` and a `HandUpdates` when each update begins and ends."""
    torch, hooks = sys.modules["torch"], sys.modules["torch.optim.optimizer"]
    traffic = load("lone_training").traffic

    def before(optimizer: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
        if torch.compiler.is_compiling():
            return None
        gpu_work.note_stream_of_step()
        if not any(map(callable, (options.get("closure"), *arguments[1:2]))):
            _before_update(optimizer)
        frame = sys._getframe(1)
        if not clock.before_update(frame, lambda: trained.before_step(optimizer, frame)):
            return None
        return with_wrapped_closure(arguments, options, functools.partial(watched, optimizer))

    def watched(optimizer: Any, closure: Callable[..., Any]) -> Any:
        def call(*arguments: Any, **options: Any) -> Any:
            result = closure(*arguments, **options)
            _before_update(optimizer)
            return result

        return clock.computing(call)

    def after(optimizer: Any, *_: Any) -> None:
        if not torch.compiler.is_compiling():
            frame = sys._getframe(1)
            clock.after_update(optimizer, frame, lambda: note_step(frame))

    def note_step(frame: FrameType) -> None:
        queued_updates.after_update()
        trained.after_step(frame)
        hand_updates.after_optimizer_step(clock.count + 1)
        traffic.after_step()

    hooks.register_optimizer_step_pre_hook(before)
    hooks.register_optimizer_step_post_hook(after)
    when_imported("deepspeed.runtime.engine", lambda engine: load("deepspeed").watch_updates(engine, before, after))


def with_wrapped_closure(arguments: tuple[Any, ...], options: dict[str, Any], wrap: Callable[[Any], Any]) -> Any:
    """What a hook before a step returns to replace the step's closure. None if it has none."""
    if callable(options.get("closure")):
        return arguments, {**options, "closure": wrap(options["closure"])}
    if len(arguments) > 1 and callable(arguments[1]):
        return (arguments[0], wrap(arguments[1]), *arguments[2:]), options
    return None


def watch_backward(hand_updates: Any) -> None:
    """Tells a `HandUpdates` of each backward pass. torch has no hook for that."""
    torch = sys.modules["torch"]
    original = torch.autograd.backward

    @functools.wraps(original)
    def backward(tensors: Any, *arguments: Any, **options: Any) -> Any:
        if torch.compiler.is_compiling() or not hand_updates.wants_next_pass():
            return original(tensors, *arguments, **options)
        hand_updates.before_backward(tensors if isinstance(tensors, list | tuple) else [tensors], sys._getframe(1))
        with hand_updates.counting():
            return original(tensors, *arguments, **options)

    torch.autograd.backward = backward


def _before_update(optimizer: Any) -> None:
    if (collectives := loaded_collectives()) is not None:
        collectives.before_update(optimizer)


def call_before_training_pass(act: Callable[[], None]) -> Callable[[], None]:
    """Calls `act` before each forward pass of the main thread that records gradients. Returns what ends that."""
    torch = sys.modules["torch"]

    def hook(*_: Any) -> None:
        is_training = not torch.compiler.is_compiling() and torch.is_grad_enabled()
        if is_training and threading.current_thread() is threading.main_thread():
            act()

    def stop() -> None:
        handle.remove()
        warnings.filters[:] = [entry for entry in warnings.filters if entry is not own_filter]  # type: ignore[index]

    # A compiled model warns that such a hook runs once more for its wrapper, which does this one no harm.
    warnings.filterwarnings("ignore", r"Using `torch.compile\(module\)` when there are global hooks")
    own_filter, handle = warnings.filters[0], torch.nn.modules.module.register_module_forward_pre_hook(hook)
    return stop


def call_when_memory_is_wanted(act: Callable[[], None]) -> None:
    """Calls `act` whenever a module registers a parameter, as a new model does, or the GPU's cache is emptied."""
    torch = sys.modules["torch"]
    empty_cache = torch.cuda.empty_cache

    @functools.wraps(empty_cache)
    def release_and_empty_cache() -> None:
        act()
        empty_cache()

    torch.cuda.empty_cache = release_and_empty_cache
    torch.nn.modules.module.register_module_parameter_registration_hook(lambda *_: act())
