"""One change at one place inside a module or an object, and how to make it and take it back."""

from __future__ import annotations

import collections
import contextlib
import enum
import gc
import inspect
import itertools
import operator
import threading
from collections.abc import Callable, Iterable
from types import FunctionType, MappingProxyType
from typing import Any, Literal, NamedTuple

from .. import _core
from ..common.installed import is_users_module
from ..common.kinds import CachedFunction
from ..transfer import standard
from ..transfer.references import SCALARS

Undo = Callable[[], None]
_MOST_PATCHES = 5
_MOST_RESULTS = 100


class Mark(enum.Enum):
    """Stands in for a value where there is none to give."""

    ABSENT = "the place holds nothing"
    UNKNOWN = "the place held data, which nothing has kept alive"


class Kept(NamedTuple):
    """In the new contents of a list: the item that the receiver's own list has at this position."""

    position: int


class Original(NamedTuple):
    """The function that an import's patch has replaced. Under its name, a rank would find the patch."""

    module: str
    name: str

    @classmethod
    def of(cls, value: Any) -> Original | None:
        """None unless the value is a function. Its module comes from its globals, which a wrapper cannot copy."""
        if not callable(value) or issubclass(type(value), type):
            return None
        module = value.__globals__.get("__name__") if type(value) is FunctionType else getattr(value, "__module__", "")
        return cls(str(module), str(getattr(value, "__qualname__", "")))

    def behind(self, patch: Any) -> Any:
        """Looks among what the patch holds, and then among what those functions hold, since patches stack."""
        level = [patch]
        for _ in range(_MOST_PATCHES):
            for candidate in level:
                if Original.of(candidate) == self:
                    return candidate
            level = [part for candidate in level if type(candidate) is FunctionType for part in _held_by(candidate)]
        raise LookupError("an import has patched it, and has not kept the original")


def _held_by(function: FunctionType) -> list[Any]:
    named = map(function.__globals__.get, function.__code__.co_names)
    defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    return [*gc.get_referents(*function.__closure__ or ()), *named, *defaults, *vars(function).values()]


class Step(NamedTuple):
    """The way from an object to one of its parts.

    `attribute`, `slot` and `item` go straight to where an object keeps the part, since the notebook has already run
    whatever code guards it. `property` runs that code. `context` is a context variable's value, `cached` a result of
    `functools.cache`, and `referent` a part of a compiled object.

    The other kinds only end a path. `member` is of a set, `contents` and `more` replace and extend a list, and
    `entries` adds keys and their values to a dictionary, whose keys `order` sorts. `setting` calls a setter, `call`
    repeats a call, and the value of `several` has pairs of a path and a value.
    """

    kind: Literal[
        "attribute", "slot", "item", "property", "context", "cached", "referent",
        "member", "contents", "more", "entries", "order", "setting", "call", "several",
    ]  # fmt: skip
    key: Any = None


Path = tuple[Step, ...]
BOOKKEEPING = (Step("several", "bookkeeping"),)
"""The path of the edit with the changes that no code of the notebook's is known to be behind."""
_REGISTRY = Step("attribute", "registry"), Step("referent", 0)


class Edit(NamedTuple):
    """One change for a rank to make: the place, as a root and a path, and the value that it gets."""

    root: str
    """The module, or the notebook's variable, that the path starts at."""
    path: Path
    value: Any
    serial: int = 0
    """A number that differs when the notebook has assigned the same value again."""
    is_sure: bool = True
    """False if the change may be a library's own bookkeeping. Such an edit refuses no cell."""
    holds_notebooks: bool = False
    """Whether the value has to stay one with code or objects of the notebook's."""

    @property
    def package(self) -> str:
        return self.root.partition(".")[0]

    @property
    def is_notebooks(self) -> bool:
        """Whether the change is known to be the notebook's doing, and no library's."""
        return self.is_sure or self.holds_notebooks or is_users_module(self.root)

    @property
    def is_bookkeeping(self) -> bool:
        return self.path == BOOKKEEPING

    @property
    def place(self) -> str:
        return place_of(self.root, self.path)


def place_of(root: str, path: Iterable[Step]) -> str:
    """The place as a user would write it, such as `config.LR`."""
    return root + "".join(map(_spell, path))


def _spell(step: Step) -> str:
    match step:
        case Step("attribute" | "property" | "slot", name) | Step("setting" | "call", (name, _)):
            return f".{name}"
        case Step("item" | "member", key):
            return f"[{key!r}]" if type(key) in (str, int) else f"[{getattr(key, '__name__', type(key).__name__)}]"
    return ""


def attributes_of(owner: Any) -> dict[Any, Any] | None:
    """The dictionary that holds an object's attributes, without asking the object, which may be a proxy."""
    if issubclass(type(owner), type):
        return entries_of(type.__dict__["__dict__"].__get__(owner))
    try:
        if issubclass(type(owner), threading.local):
            return threading.local.__getattribute__(owner, "__dict__")
        attributes = object.__getattribute__(owner, "__dict__") if type(owner).__dictoffset__ else None
    except (AttributeError, TypeError):
        return None
    return attributes if issubclass(type(attributes), dict) else None


def entries_of(mapping: Any) -> Any:
    return gc.get_referents(mapping)[0] if type(mapping) is MappingProxyType else mapping


def results_in_cache(function: Any) -> dict[tuple[Any, ...], Any]:
    """What a function of `functools.cache` remembers, for the calls that had only plain positional arguments."""
    if not 0 < (info := CachedFunction.cache_info(function)).currsize <= _MOST_RESULTS:
        return {}
    parts = _core.referents_of(function)
    cache = next(part for part in reversed(parts) if type(part) is dict)
    if info.maxsize is not None:
        # A bounded cache keeps its results in a linked list, which shows the collector each key before its result.
        result_of = {id(key): result for key, result in reversed(list(itertools.pairwise(parts)))}
        cache = {key: result_of[id(key)] for key in cache if id(key) in result_of}
    calls = ((key if type(key) is tuple else (key,), result) for key, result in cache.items())
    return {call: result for call, result in calls if SCALARS.issuperset(map(type, call))}


def read(owner: Any, step: Step) -> Any:
    match step:
        case Step("attribute", name):
            return dict.get(attributes_of(owner) or {}, name, Mark.ABSENT)
        case Step("item", key) if issubclass(type(table := entries_of(owner)), dict):
            return dict.get(table, key, Mark.ABSENT)
        case Step("item", key) if isinstance(owner, list | tuple | collections.deque):
            return owner[key] if key < len(owner) else Mark.ABSENT
        case Step("item", key):
            return owner.get(key, Mark.ABSENT)
        case Step("slot", name):
            with contextlib.suppress(AttributeError):
                return inspect.getattr_static(type(owner), name).__get__(owner)
        case Step("property", "cell_contents"):
            with contextlib.suppress(ValueError):
                return owner.cell_contents
        case Step("member", key):
            return key in owner or Mark.ABSENT
        case Step("setting", (_, getter)):
            return (getattr(owner, getter)(),)
        case Step("contents" | "order"):
            return tuple(owner)
        case Step("context"):
            return owner.get(Mark.ABSENT)
        case Step("cached", arguments):
            return results_in_cache(owner).get(arguments, Mark.ABSENT)
        case Step("referent", position):
            return _core.referents_of(owner)[position]
        case Step("property", name):
            return getattr(owner, name, Mark.ABSENT)
    return Mark.ABSENT


def follow(start: Any, path: Path) -> Any:
    for depth, step in enumerate(path, 1):
        if (start := read(start, step)) is Mark.ABSENT:
            raise LookupError(f"there is no `{place_of('', path[:depth]).lstrip('.')}` here")
    return start


def make(start: Any, path: Path, value: Any) -> Undo | None:
    """Makes the change, and returns its undo if its kind has one. The undo keeps a later change by others."""
    owner, step = follow(start, path[:-1]), path[-1]
    if step.kind == "several":
        return _make_several(owner, value)
    before = read(owner, step)
    _write(owner, step, value.behind(before) if type(value) is Original else value, before)
    after = read(owner, step)
    if path[-3:-1] == _REGISTRY and callable(value):
        # A function of `singledispatch` has to hear of the entry, since it remembers its earlier choices.
        getattr(follow(start, path[:-3]), "_clear_cache", int)()

    def undo() -> None:
        if is_same(now := read(owner, step), after):
            _write(owner, step, before, now)

    return None if step.kind in ("more", "entries", "call", "cached") else undo


def _make_several(start: Any, changes: Iterable[tuple[Path, Any]]) -> Undo:
    undos = []
    for path, value in changes:
        # A library may make a place's holder only on demand, so a rank may not have the holder yet.
        with contextlib.suppress(LookupError):
            undos.append(make(start, path, value))

    def undo() -> None:
        for undo_change in filter(None, reversed(undos)):
            undo_change()

    return undo


def _write(owner: Any, step: Step, value: Any, before: Any) -> None:
    # Setting the value that a switch already has is not always harmless: torch then counts its old flags as used.
    if is_same(before, value):
        return
    match step:
        case Step("attribute", name) if issubclass(type(owner), type):
            # A metaclass written in Python may refuse or act on the change, so the nearest compiled `__setattr__` is
            # called. Python does not let that one be skipped.
            setters = (
                base for base in type(owner).__mro__ if type(vars(base).get("__setattr__")) is type(type.__setattr__)
            )
            meta: Any = next(setters)
            if value is Mark.ABSENT:
                meta.__delattr__(owner, name)
            else:
                meta.__setattr__(owner, name, value)
        case Step("attribute", name):
            _write_item(attributes_of(owner), name, value)
        case Step("item", key):
            _write_item(entries_of(owner), key, value)
        case Step("slot", name):
            slot = inspect.getattr_static(type(owner), name)
            if value is Mark.ABSENT:
                slot.__delete__(owner)
            else:
                slot.__set__(owner, value)
        case Step("context") if value is not Mark.ABSENT:
            owner.set(value)
        case Step("cached") if value is Mark.ABSENT:
            owner.cache_clear()
        case Step("cached", arguments):
            _put_in_cache(owner, arguments, value)
        case Step("property", name):
            if value is Mark.ABSENT:
                delattr(owner, name)
            else:
                setattr(owner, name, value)
        case Step("member", key):
            if value is Mark.ABSENT:
                owner.discard(key)
            else:
                owner.add(key)
        case Step("contents"):
            present = (entry for entry in value if type(entry) is not Kept or entry.position < len(before))
            items = [before[entry.position] if type(entry) is Kept else entry for entry in present]
            _base_of_list(owner).clear(owner)
            _base_of_list(owner).extend(owner, items)
        case Step("entries"):
            for key, item in zip(*value, strict=True):
                _write_item(owner, key, item)
        case Step("order"):
            for key in (key for key in value if dict.__contains__(owner, key)):
                item = dict.__getitem__(owner, key)
                _write_item(owner, key, Mark.ABSENT)
                _write_item(owner, key, item)
        case Step("more"):
            _base_of_list(owner).extend(owner, value)
        case Step("setting" | "call", (name, _)):
            arguments, options = (value, ()) if step.kind == "setting" else value
            # A getter that gives a dictionary belongs to a setter that takes keywords.
            if step.kind == "setting" and type(value[0]) is dict:
                arguments, options = (), value[0]
            getattr(owner, name)(*arguments, **dict(options))


def _base_of_list(items: Any) -> Any:
    """A subclass's own methods have run in the notebook, and may refuse or convert the items if they run again."""
    return next(base for base in (list, collections.deque, type(items)) if isinstance(items, base))


def _write_item(container: Any, key: Any, value: Any) -> None:
    kind: Any = type(container)
    if kind is not dict:
        kind = next(base for base in (collections.OrderedDict, dict, kind) if isinstance(container, base))
    if value is Mark.ABSENT:
        kind.__delitem__(container, key)
    else:
        kind.__setitem__(container, key, value)


def _put_in_cache(cached: Any, arguments: tuple[Any, ...], result: Any) -> None:
    """Only a call can fill the cache, so the function is given code that returns the result for that one call."""
    function, stub = cached.__wrapped__, (lambda *_: ...).__code__
    if arguments in results_in_cache(cached):
        cached.cache_clear()
    code, constants = function.__code__, tuple(result if constant is ... else constant for constant in stub.co_consts)
    function.__code__ = stub.replace(co_consts=constants, co_freevars=code.co_freevars)
    try:
        cached(*arguments)
    finally:
        function.__code__ = code


def note_displaced(edit: Edit | None, before: Any) -> None:
    """Tells the pickler which function a patch has replaced.

    A patch often calls that function, which can no longer be found under its own name.
    """
    if edit is not None and all(step.kind == "attribute" for step in edit.path):
        standard.note_displaced(edit.root, ".".join(step.key for step in edit.path), before)


def is_same(one: Any, other: Any) -> bool:
    """Whether two values are one object, equal numbers or texts, or tuples of such. No library's `==` runs."""
    if one is other or type(one) is not type(other):
        return one is other
    if type(one) in (tuple, Step, Kept, Original):
        return len(one) == len(other) and all(map(is_same, one, other))
    # Floats are compared by `hex`, since 0.0 equals -0.0.
    return one.hex() == other.hex() if type(one) is float else type(one) in SCALARS and operator.eq(one, other)
