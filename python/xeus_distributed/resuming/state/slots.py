"""Reads and assigns what an object holds directly, without running its code."""

from __future__ import annotations

import collections
import contextlib
import functools
import gc
import itertools
import re
import sys
import threading
from collections.abc import Iterator
from types import BuiltinFunctionType, CellType, FunctionType, MemberDescriptorType, MethodType
from typing import Any

from ...common.kinds import CachedFunction, instance_of
from ...transfer import paths
from ..patches import without_patches
from .kinds import is_dtensor, is_users_class

Step = tuple[str, Any]
"""How a slot is reached, and its name or number.

The ways are "attribute", "field", "item", "at", "memory", and "script" for the parts of a TorchScript module.
In a path, an item is reached by "key", which has the item's place and the number of the holder's slots too.
"""
Slots = dict[Step, Any]
Path = tuple[Any, Step] | str
"""The path of the holder with the step from there, or else the name of a namespace."""

_STORAGE, _LAYOUT = ("memory", "storage"), ("memory", "layout")
DROPPED = ("memory", "dropped")
"""Ends the path of an object that is no longer at its place."""
OF_LEAVES = ("requires_grad", "grad", "_backward_hooks", "_post_accumulate_grad_hooks")
_OF_DDP = ("training", "_modules", "require_forward_param_sync", "_comm_hooks")
"""All that DDP's wrapper has besides the state of its reducer, which belongs to the process."""
_FIELDS: dict[type, tuple[str, ...]] = {
    collections.defaultdict: ("default_factory",),
    CellType: ("cell_contents",),
    FunctionType: ("__closure__", "__defaults__", "__kwdefaults__"),
    MethodType: ("__self__", "__func__"),
    BuiltinFunctionType: ("__self__",),
    functools.partial: ("func", "args", "keywords"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget", "fset"),
    CachedFunction: ("__wrapped__",),
}


def text_of(path: Path) -> str:
    if isinstance(path, str):
        return "" if path.startswith(("<", "__main__")) else f"{path}."
    holder, (how, key) = path
    how, key = ("item", key[0]) if how == "key" else (how, key)
    if isinstance(holder, str):
        return f"{text_of(holder)}{key}"
    return text_of(holder) + ("" if how == "memory" else f"[{key!r}]" if how in ("item", "at") else f".{key}")


def namespace_of(path: Path) -> str:
    return path if isinstance(path, str) else namespace_of(path[0])


def in_path(step: Step, place: int, count: int) -> Step:
    return ("key", (step[1], place, count)) if step[0] == "item" else step


def among(slots: Slots, step: Step) -> Step:
    """The slot that a step of an earlier run's path stands for. Raises `LookupError`."""
    if step[0] != "key":
        return step
    key, place, count = step[1]
    if ("item", key) in slots:
        return "item", key
    # Keras and torch number their keys in the order in which the whole process has made layers and hooks.
    if len(slots) != count or _without_numbers((other := list(slots)[place])[1]) != _without_numbers(key):
        raise KeyError(key)
    return other


def _without_numbers(key: Any) -> str:
    return re.sub(r"_?\d+", "", str(key))


def of(value: Any) -> Slots:
    cls: Any = type(value)
    if cls in (dict, collections.OrderedDict, list, tuple):
        return _contents_of(value)
    if issubclass(cls, type):
        members = without_patches(value).items()
        named = (
            (name, member) for name, member in members if type(member) is FunctionType or not _is_internal_name(name)
        )
        return {("attribute", name): member for name, member in named} | {("field", "__bases__"): value.__bases__}
    slots = _contents_of(value)
    for name in _fields_of(cls):
        # A cell or a slot may be empty.
        with contextlib.suppress(AttributeError, ValueError):
            slots["field", name] = object.__getattribute__(value, name)
    attributes = {} if cls is MethodType else dict(paths.attributes_of(value))
    if instance_of(value, "torch", "Tensor"):
        slots = _of_tensor(value)
    elif instance_of(value, "torch.nn.parallel", "DistributedDataParallel"):
        attributes = {name: attributes[name] for name in _OF_DDP if name in attributes}
    elif instance_of(value, "torch.jit", "RecursiveScriptModule"):
        parts = *value.named_parameters(recurse=False), *value.named_buffers(recurse=False)
        slots.update((("script", name), part) for name, part in (*parts, ("training", value.training)))
    elif instance_of(value, "torch.utils.data", "DataLoader"):
        attributes.pop("_iterator", None)
    elif instance_of(value, "numpy.random", "Generator"):
        slots["field", "bit_generator"] = value.bit_generator
    elif issubclass(cls, threading.local):
        slots["field", "__dict__"] = threading.local.__getattribute__(value, "__dict__")
    elif cls is CachedFunction and value.cache_info().maxsize is None:
        # A cached function may draw. A bounded cache keeps its results in links that only compiled code can make.
        caches = (part for part in gc.get_referents(value) if type(part) is dict and part is not vars(value))
        slots["field", "results"] = next(caches, None)
    slots.update((("attribute", name), part) for name, part in attributes.items())
    return slots


def _is_internal_name(name: str) -> bool:
    return name.startswith(("__", "_abc_"))


@functools.lru_cache(maxsize=256)
def _fields_of(cls: type) -> tuple[str, ...]:
    if cls in _FIELDS:
        return _FIELDS[cls]
    members = (member for base in cls.__mro__ if "__slots__" in vars(base) for member in vars(base).items())
    names = tuple(name for name, member in members if type(member) is MemberDescriptorType)
    return (*names, "__class__") if is_users_class(cls) else names


def _base_of(container: Any) -> Any:
    bases = collections.OrderedDict, dict, list, tuple, collections.deque, set
    return next((base for base in bases if issubclass(type(container), base)), None)


def _contents_of(value: Any) -> Slots:
    """A dictionary whose keys are objects, as an optimizer's state is, counts as a sequence of keys and values."""
    if (base := _base_of(value)) is None:
        return {}
    if issubclass(base, dict):
        pairs = list(base.items(value))
        if all(type(key) in (str, int) for key, _ in pairs):
            return {("item", key): item for key, item in pairs}
    items = itertools.chain.from_iterable(pairs) if issubclass(base, dict) else list(base.__iter__(value))
    return {("at", index): item for index, item in enumerate(items)}


def has_own_memory(tensor: Any) -> bool:
    torch = sys.modules["torch"]
    is_wrapper = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    return tensor.layout is torch.strided and not (
        is_wrapper or tensor.is_meta or tensor.is_quantized or tensor.is_nested
    )


def layout_of(tensor: Any) -> tuple[Any, ...]:
    return tensor.dtype, tensor.storage_offset(), tuple(tensor.size()), tensor.stride()


def tensor_on(storage: Any, layout: tuple[Any, ...]) -> Any:
    return sys.modules["torch"].empty(0, dtype=layout[0], device=storage.device).set_(storage, *layout[1:])


def _of_tensor(tensor: Any) -> Slots:
    # A subclass may refuse to be looked at, as a lazy layer's weight does.
    with sys.modules["torch"]._C.DisableTorchFunctionSubclass():
        return _of_plain_tensor(tensor)


def _of_plain_tensor(tensor: Any) -> Slots:
    slots: Slots = {}
    try:
        if has_own_memory(tensor):
            tensor.untyped_storage().data_ptr()
    except RuntimeError:
        # A CUDA graph has taken the memory of its earlier output back.
        return slots
    if is_dtensor(tensor):
        slots = {("field", name): getattr(tensor, name) for name in ("_local_tensor", "device_mesh")}
    elif has_own_memory(tensor):
        slots = {_STORAGE: tensor.untyped_storage(), _LAYOUT: layout_of(tensor)}
    elif not tensor.is_inference():
        slots = {("memory", "version"): tensor._version}
    if tensor.is_leaf:
        slots.update((("field", name), getattr(tensor, name)) for name in OF_LEAVES)
    return slots


def has_graph(of_tensor: Slots) -> bool:
    return bool(of_tensor) and ("field", "requires_grad") not in of_tensor


def is_content(step: Step) -> bool:
    return step[0] in ("item", "at")


def assign(value: Any, changed: Slots, removed: list[Step], order: list[Step] | None) -> None:
    """`order` has all the steps of a container's contents, unless assigning and removing items is enough."""
    if _STORAGE in changed or _LAYOUT in changed:
        memory = _of_tensor(value) | changed
        value.data = tensor_on(memory[_STORAGE], memory[_LAYOUT])
    base, is_class = _base_of(value), issubclass(type(value), type)
    removed = list(_all_among(of(value), removed)) if removed else []
    if order is not None:
        contents = _contents_of(value) | changed
        _fill(value, base, [(step, contents[step]) for step in order if step in contents])
    for how, key in removed:
        with contextlib.suppress(KeyError, AttributeError, ValueError):
            if how == "attribute" and not is_class:
                del object.__getattribute__(value, "__dict__")[key]
            elif how in ("attribute", "field"):
                (type if is_class else object).__delattr__(value, key)
            elif order is None and how == "item":
                base.__delitem__(value, key)
    for (how, key), part in changed.items():
        if how == "attribute" and not is_class:
            object.__getattribute__(value, "__dict__")[key] = part
        elif how in ("attribute", "field"):
            (type if is_class else object).__setattr__(value, key, part)
        elif how == "script":
            setattr(value, key, part)
        elif order is None and how == "item":
            base.__setitem__(value, key, part)


def _all_among(slots: Slots, steps: list[Step]) -> Iterator[Step]:
    for step in steps:
        with contextlib.suppress(LookupError):
            yield among(slots, step)


def _fill(container: Any, base: Any, contents: list[tuple[Step, Any]]) -> None:
    items = [item for _, item in contents]
    base.clear(container)
    if not issubclass(base, dict):
        (set.update if base is set else base.extend)(container, items)
        return
    is_flat = bool(contents) and contents[0][0][0] == "at"
    pairs = zip(items[::2], items[1::2], strict=True) if is_flat else ((key, item) for (_, key), item in contents)
    for key, item in pairs:
        base.__setitem__(container, key, item)
