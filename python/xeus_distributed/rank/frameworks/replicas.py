"""Describes a pulled model, so that the supervisor can tell whether the ranks trained the same one."""

from __future__ import annotations

import array
import hashlib
import math
import sys
from collections.abc import Iterable, Mapping
from typing import Any

from ...common.kinds import has_class_named, instance_of
from ...common.private_names import relied_on
from .. import link, messages
from . import loaded_collectives

_SAMPLES = 1024
_NOT_COMPARED = "nothing says if the ranks' copies of a pulled model differ"
_layouts_as_sent: dict[str, str] = {}
_versions_as_sent: dict[int, int] = {}
"""Each parameter's version on arrival, by id. Loading a parameter already counts as a change."""


def _layout_of(model: Any) -> str:
    shapes = [(name, tuple(parameter.shape)) for name, parameter in model.named_parameters() if _is_plain(parameter)]
    return hashlib.sha256(repr(shapes).encode()).hexdigest()[:16]


def _is_plain(parameter: Any) -> bool:
    return type(parameter) is sys.modules["torch"].nn.Parameter and not hasattr(parameter, "ds_id")


@relied_on("torch", _NOT_COMPARED)
def note_arrival(values: Mapping[str, Any], names: Iterable[str]) -> None:
    for name in names:
        if instance_of(values[name], "torch.nn", "Module"):
            _layouts_as_sent[name] = _layout_of(values[name])
            _versions_as_sent.update({id(parameter): parameter._version for parameter in values[name].parameters()})


def _changes_to(parameter: Any) -> int:
    return abs(parameter._version - _versions_as_sent.get(id(parameter), 0))


@relied_on("torch", _NOT_COMPARED)
def report(cell: int, values: Mapping[str, Any], names: list[str], world_size: int) -> bool:
    """Returns whether any of the names is a model that is compared."""
    is_any_compared = False
    for name in names:
        if not instance_of(values.get(name), "torch.nn", "Module"):
            continue
        model = values[name]
        wrappers = [value for value in values.values() if _wraps(value, model)]
        if _is_sharded(model) or any(wrapper.process_group.size() != world_size for wrapper in wrappers):
            continue
        if wrappers or _layouts_as_sent.get(name) == _layout_of(model) or _has_trained_in_silence(model):
            ignored_by_ddp = {
                id(parameter)
                for wrapper in wrappers
                for key, parameter in wrapper.module.named_parameters()
                if key in wrapper.parameters_to_ignore
            }
            sums = array.array(
                "d",
                (
                    math.nan if id(parameter) in ignored_by_ddp else _sum_if_trained(parameter)
                    for parameter in model.parameters()
                ),
            )
            link.send(messages.Replica(cell, name, _layout_of(model), sums.tobytes()))
            is_any_compared = True
    return is_any_compared


def _wraps(wrapper: Any, model: Any) -> bool:
    is_ddp = instance_of(wrapper, "torch.nn.parallel", "DistributedDataParallel")
    return is_ddp and any(part is model for part in wrapper.modules())


def _is_sharded(model: Any) -> bool:
    is_flat = any(has_class_named(part, "FullyShardedDataParallel") for part in model.modules())
    return is_flat or not all(map(_is_plain, model.parameters()))


def _has_trained_in_silence(model: Any) -> bool:
    """Whether the model changed far more often than ranks communicated. A split model communicates at each step."""
    collectives = loaded_collectives()
    if collectives is None or not collectives.has_peers():
        return False
    changes = max(map(_changes_to, model.parameters()), default=0)
    return changes > 4 * (1 + sum(collectives.calls_so_far().values()))


def _sum_if_trained(parameter: Any) -> float:
    is_trained = parameter.requires_grad and (_changes_to(parameter) or parameter.grad is not None)
    return sum_of_sample(parameter) if is_trained else math.nan


def sum_of_sample(parameter: Any) -> float:
    is_own = type(parameter) is sys.modules["torch"].Tensor or _is_plain(parameter)
    if not is_own or parameter.is_meta or parameter.is_sparse or not parameter.is_floating_point():
        return math.nan
    flat = parameter.detach().reshape(-1)
    return float(flat[:: len(flat) // _SAMPLES + 1].cpu().double().abs().sum())
