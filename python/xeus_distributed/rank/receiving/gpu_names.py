"""Makes a text such as "cuda:0" in a value from the notebook name the rank's own GPU."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Callable, Iterator
from types import FunctionType, ModuleType
from typing import Any

from ...common import gpu_placement, place

_NUMBERED = re.compile(r"cuda:(\d+)")
_LONGEST_SEARCHED = 1000


def with_own_gpu(value: Any) -> Any:
    """Rewrites "cuda:0" in a value that has arrived. Pickle shows no text to a reducer, so the value is searched.

    A value that names several GPUs chooses among them itself, and is left alone.
    """
    count = int(os.environ["XEUS_DISTRIBUTED_GPUS"])
    if count == 0:
        return value
    if "CUDA_VISIBLE_DEVICES" in os.environ:
        count = os.environ["CUDA_VISIBLE_DEVICES"].count(",") + 1
    holder = {"device": value}
    found = [(setting, replace) for setting, replace in _settings(holder) if _gpu_in(setting) is not None]
    named = {_gpu_in(setting) for setting, _ in found}
    if len(named) == 1 and not (gpu_placement.keeps_placement() and max(filter(None, named), default=0) < count):
        own = place.local_rank % count
        for setting, replace in found:
            replace(own if type(setting) is int else f"cuda:{own}")
    return holder["device"]


def _gpu_in(setting: Any) -> int | None:
    if type(setting) is str and (match := _NUMBERED.fullmatch(setting)):
        return int(match[1])
    return setting if type(setting) is int else None


def _settings(top: dict[str, Any]) -> Iterator[tuple[Any, Callable[[Any], object]]]:
    """The texts under keys that mention a device, and the numbers in device maps, each with a way to replace it."""
    pending: list[Any] = [top]
    seen = set()
    for value in pending:
        if id(value) in seen:
            continue
        seen.add(id(value))
        for key, part, replace in _parts(value):
            # A key can be a tensor, whose text would wait for its GPU.
            key = key if isinstance(key, str) else ""
            if type(part) is str and "device" in key.lower():
                yield part, replace
            elif key == "hf_device_map":
                # A model's own map has been placed together with its weights.
                continue
            elif type(part) is dict and "device_map" in key:
                yield from ((gpu, replace_gpu) for _, gpu, replace_gpu in _parts(part))
            elif not isinstance(part, str | int | float | None):
                pending.append(part)


def _parts(value: Any) -> Iterator[tuple[Any, Any, Callable[[Any], object]]]:
    """Each part with its key and a function that replaces it. That is `id`, which does nothing, if there is no key."""
    kind = type(value)
    if issubclass(kind, dict) and len(value) <= _LONGEST_SEARCHED:
        yield from ((key, part, functools.partial(value.__setitem__, key)) for key, part in list(dict.items(value)))
    elif kind in (list, tuple) and len(value) <= _LONGEST_SEARCHED:
        yield from (("", part, id) for part in value)
    elif kind is functools.partial:
        yield "", value.keywords, id
    elif kind is FunctionType and value.__module__ == "__main__":
        yield "", value.__kwdefaults__, id
        names = value.__code__.co_varnames[: value.__code__.co_argcount]
        for back, (name, part) in enumerate(zip(names[::-1], (value.__defaults__ or ())[::-1], strict=False), 1):
            yield name, part, functools.partial(_replace_default, value, -back)
    elif issubclass(kind, type) and value.__module__ == "__main__":
        yield from ((key, part, functools.partial(setattr, value, key)) for key, part in list(vars(value).items()))
    elif kind.__dictoffset__ and not issubclass(kind, type | FunctionType | ModuleType):
        yield "", vars(value), id


def _replace_default(function: FunctionType, position: int, value: Any) -> None:
    defaults = list(function.__defaults__ or ())
    defaults[position] = value
    function.__defaults__ = tuple(defaults)
