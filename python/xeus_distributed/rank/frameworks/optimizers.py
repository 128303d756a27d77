"""Learns of every step of a torch optimizer."""

from __future__ import annotations

import inspect
import sys
import traceback
from collections.abc import Callable
from typing import Any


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
