"""Where the values of a cell with `into=` come from, so that a rank can tell a copy of something that its job has."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from types import FrameType, ModuleType
from typing import Any

from ...common.installed import users_files
from ...common.kinds import instance_of, is_data, is_model_or_optimizer
from ...transfer.header import Header
from ...transfer.references import reachable

_OBJECTS_PER_VALUE = 100_000


def describe(sent: Mapping[str, Any], values: Mapping[str, Any]) -> Header:
    """Describes the sent values for the parcel's header. `values` are all of the notebook's variables."""
    data = {name: value for name, value in sent.items() if is_data(value)}
    modules = {name: vars(sys.modules[name]) for name in users_files()} if data else {}
    in_modules = {id(value): (module, name) for module, names in modules.items() for name, value in list(names.items())}
    trained = {name: _ids_that_identify(value) for name, value in values.items() if is_model_or_optimizer(value)}
    held = {name: _parts_of(value) for name, value in sent.items()} if trained else {}
    return Header(
        in_modules={name: in_modules[id(value)] for name, value in data.items() if id(value) in in_modules},
        holds={
            name: [other for other in trained if not parts.isdisjoint(trained[other])] for name, parts in held.items()
        },
    )


def _ids_that_identify(value: Any) -> set[int]:
    """The ids of a model or an optimizer and of a model's parameters. A value with any of these holds it."""
    return {id(value), *map(id, value.parameters() if instance_of(value, "torch.nn", "Module") else ())}


def _parts_of(value: Any) -> set[int]:
    """The ids of a value's parts, with a function's closure and defaults but not its globals, which go by name."""

    def is_followed(part: Any) -> bool:
        is_globals = type(part) is dict and ("__builtins__" in part or "__spec__" in part)
        return not is_globals and not issubclass(type(part), type | ModuleType | FrameType)

    return set(reachable(value, is_followed, _OBJECTS_PER_VALUE))
