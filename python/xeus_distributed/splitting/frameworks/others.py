"""Lightning and Keras need nothing to be shared. What they log becomes the cell's curves."""

from __future__ import annotations

from typing import Any

from ...rank.frameworks import training_logs
from .adapting import Cell


def adapt_lightning(cell: Cell, module: Any) -> None:
    cell.replace(module._LoggerConnector, "log_metrics", training_logs.recording_lightning_logs)


def adapt_keras(cell: Cell, module: Any) -> None:
    cell.replace(module.CallbackList, "on_train_batch_end", training_logs.recording_keras_batches)
    cell.replace(module.CallbackList, "on_epoch_end", training_logs.recording_keras_epochs)
