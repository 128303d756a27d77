"""Keeps one rank's part of a model or an optimizer from being offered as the whole."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from ...common import notices
from ...common.kinds import has_class_named, instance_of
from ...transfer import partial_state, scan
from ...transfer.partial_state import PartialStateError


def refuse_pulls(values: Mapping[str, Any], names: Iterable[str]) -> None:
    """At an optimizer's first step, so that a pull which cannot be met does not cost the whole training."""
    if not partial_state.is_anything_noted():
        return
    for name in names:
        if name in values and (error := _refusal_of(values[name])) is not None:
            raise scan.TransferError(f"cannot bring back `{name}`: {error}")


def lacks_whole_state_dict(value: Any) -> bool:
    """Whether `value.state_dict()` would give only this rank's part, or wait in a collective for a dead peer."""
    if instance_of(value, "torch.nn", "Module"):
        from ...transfer.frameworks import flat_parameters, zero_weights

        is_split = any(map(flat_parameters.has_pieces, value.modules()))
        if is_split or any(map(zero_weights.is_partitioned, value.parameters())):
            return True
        if any(has_class_named(part, "FullyShardedDataParallel") for part in value.modules()):
            return True
    elif instance_of(value, "torch.optim", "Optimizer"):
        from ...transfer.frameworks import sharded_optimizers

        if sharded_optimizers.is_sharded(value):
            return True
    return _refusal_of(value) is not None


def _refusal_of(value: Any) -> PartialStateError | None:
    try:
        with notices.discarded():
            scan.scan(value, to_notebook=True)
    except PartialStateError as error:
        return error
    except Exception:
        # Whoever pickles the value in earnest reports any other failure, which may have passed by then.
        return None
    return None
