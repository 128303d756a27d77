"""Lightning and Keras are shared as any loop is. What they log becomes the cell's curves."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

from ...rank.frameworks import training_logs
from .adapting import AdaptedCell


def adapt_lightning(cell: AdaptedCell, module: Any) -> None:
    cell.replace(module._LoggerConnector, "log_metrics", training_logs.recording_lightning_logs)


def adapt_keras(cell: AdaptedCell, module: Any) -> None:
    cell.replace(module.CallbackList, "on_train_batch_end", training_logs.recording_keras_batches)
    cell.replace(module.CallbackList, "on_epoch_end", training_logs.recording_keras_epochs)


@contextlib.contextmanager
def outside_any_call() -> Iterator[None]:
    """Helpers start inside a layer's call. Keras's note of that call holds the model, and would go to them with it."""
    module = sys.modules.get("keras.src.backend.common.global_state")
    state = getattr(getattr(module, "GLOBAL_STATE_TRACKER", None), "__dict__", {})
    of_the_call = {name: state.pop(name) for name in ("name_scope_stack", "current_call_ctx") if name in state}
    try:
        # A layer takes another path inside a scope than outside any.
        if of_the_call.get("name_scope_stack"):
            state["name_scope_stack"] = [sys.modules["keras"].name_scope("helper")]
        yield
    finally:
        state.update(of_the_call)
