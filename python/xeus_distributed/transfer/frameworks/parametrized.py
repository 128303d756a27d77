"""Layers with a parametrization such as `weight_norm`. torch makes a class for each, and refuses to pickle them."""

from __future__ import annotations

from typing import Any

from torch.nn.utils import parametrize

from .. import rebuild


def is_class_of_layer(cls: type) -> bool:
    return cls.__module__ == parametrize.__name__ and "__getstate__" in vars(cls)


def reduce_class(cls: type) -> Any:
    return _make_class, (cls.__base__, [name for name, member in vars(cls).items() if type(member) is property])


def reduce_layer(layer: Any) -> Any:
    return rebuild.blank, (type(layer),), type(layer).__bases__[0].__getstate__(layer)  # type: ignore[call-arg]


def _make_class(base: type, names: list[str]) -> type:
    layer = rebuild.blank(base)
    parametrize._inject_new_class(layer)
    for name in names:
        parametrize._inject_property(layer, name)
    return type(layer)
