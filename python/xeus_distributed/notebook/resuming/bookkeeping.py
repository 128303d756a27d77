"""What libraries keep inside their objects that differs between two processes, and is no part of the user's work."""

from __future__ import annotations

from collections.abc import Mapping
from types import FunctionType
from typing import Any

from ...common.installed import is_users_module
from ...common.kinds import instance_of


def is_registry(mapping: Mapping[Any, Any]) -> bool:
    """Whether each key is only its item's address or token, as in matplotlib's transforms and fsspec's instances."""
    return all(_is_mark_of(key, item) for key, item in mapping.items())


def _is_mark_of(key: Any, item: Any) -> bool:
    if type(key) is int:
        return key == id(item)
    if type(key) is not str or is_users_module(type(item).__module__):
        return False
    attributes = getattr(item, "__dict__", {}).items()
    return any(name.startswith("_") and type(part) is str and part == key for name, part in attributes)


def in_lasting_order(owner: Any, name: Any, part: Any) -> Any:
    """Sorts a library's private table, which may be filled from a set. A model's layers do run in their order."""
    if type(part) is not dict or not str(name).startswith("_") or instance_of(owner, "torch.nn", "Module"):
        return part
    if any(type(key) is not str for key in part) or _is_users_attribute(type(owner), name):
        return part
    return dict(sorted(part.items()))


def _is_users_attribute(cls: type, name: str) -> bool:
    is_users = [is_users_module(base.__module__) for base in cls.__mro__[:-1]]
    members = (
        member for base, own in zip(cls.__mro__, is_users, strict=False) if own for member in vars(base).values()
    )
    return all(is_users) or any(type(member) is FunctionType and name in member.__code__.co_names for member in members)
