"""transformers' `TrainingArguments` and their subclasses, which a rank makes anew from what the notebook gave them.

Their constructors derive settings from the number of processes, and overwrite the arguments as they do.
"""

from __future__ import annotations

import copy
import functools
import weakref
from typing import Any, NamedTuple

from ...common.import_hooks import when_imported


class _Making(NamedTuple):
    """The arguments that one `TrainingArguments` was constructed with, and what the constructor made of them."""

    arguments: tuple[Any, ...]
    options: dict[str, Any]
    made: dict[str, str]
    """The text of each attribute as the constructor left it."""


_makings: dict[int, _Making | None] = {}
"""By id, how each `TrainingArguments` was made, or None if it has come back from ranks."""


def watch() -> None:
    when_imported("transformers.training_args", lambda module: _watch(module.TrainingArguments))


def _watch(base: Any) -> None:
    def new(cls: Any, *_: Any, **__: Any) -> Any:
        # A dataclass gets its constructor only after `__init_subclass__` has run.
        if not hasattr(cls.__init__, "records_its_arguments"):
            cls.__init__ = _recording(cls.__init__)
        return object.__new__(cls)

    base.__new__ = functools.wraps(base.__init__)(new)


def _recording(original: Any) -> Any:
    # A user's subclass gets `init` as a method, so its code and even its local names are part of stored digests.
    @functools.wraps(original)
    def init(self: Any, *arguments: Any, **options: Any) -> None:
        given = tuple(map(_copy_of, arguments)), {name: _copy_of(one) for name, one in options.items()}
        original(self, *arguments, **options)
        note(self, _Making(*given, {name: repr(one) for name, one in settings_of(self).items()}))

    vars(init)["records_its_arguments"] = True
    return init


def _copy_of(value: Any) -> Any:
    return copy.copy(value) if type(value) in (dict, list) else value


def note(arguments: Any, making: _Making | None) -> None:
    _makings[id(arguments)] = making
    weakref.finalize(arguments, _makings.pop, id(arguments), None)


def settings_of(arguments: Any) -> dict[str, Any]:
    """The attributes, apart from those that hold the process's devices."""
    own = vars(arguments).items()
    return {name: value for name, value in own if name != "distributed_state" and not name.endswith("_setup_devices")}


def reduce(value: Any) -> Any:
    """How a rank makes the arguments anew, or None where their settings can go as they are."""
    settings = settings_of(value)
    if (making := _makings.get(id(value))) is not None:
        changed = {name: setting for name, setting in settings.items() if making.made.get(name) != repr(setting)}
        return _make, (type(value), making.arguments, making.options, changed)
    # These arguments were copied, or made before the extension was loaded, so only `__post_init__` can run again.
    has_own_step = any("__post_init__" in vars(cls) for cls in type(value).__mro__[:-2])
    return (_finish, (type(value), settings)) if has_own_step and id(value) not in _makings else None


def _make(cls: Any, arguments: tuple[Any, ...], options: dict[str, Any], changed: dict[str, Any]) -> Any:
    made = cls(*arguments, **options)
    vars(made).update(changed)
    return made


def _finish(cls: Any, settings: dict[str, Any]) -> Any:
    made = object.__new__(cls)
    vars(made).update(settings)
    made.__post_init__()
    return made
