"""How a library's own code treats one of its places. It matters only for state that a rank cannot simply be given."""

from __future__ import annotations

import builtins
import functools
import sys
from collections.abc import Iterator
from types import CodeType, ModuleType
from typing import Any

from .bytecode import codes_in, functions_behind, mentions_of
from .edits import Step, attributes_of
from .ledger import Holder
from .lookup import RECEIVER, Chain
from .ownership import home_of

_SYSTEM_CALLS = {"open", "pipe", "dup", "read", "write", "close", "fstat", "fork", "kill", "waitpid"}


class Habits:
    """Tells how a library uses one place, such as whether it is a cache or a flag, from its functions' bytecode.

    It reads the functions that mention the last global, attribute or closure variable on the way to the place.
    """

    def __init__(self, holder: Holder, step: Step) -> None:
        path = (*holder.path, step)
        at = max((index for index, path_step in enumerate(path) if path_step.kind in ("attribute", "slot")), default=0)
        self.name = str(path[at].key)
        self._is_entry = at < len(path) - 1
        owners = [holder.line[0], holder.line[at]]
        if Step("property", "__closure__") in path[at:]:
            at = path.index(Step("property", "__closure__"), at)
            self.name = holder.line[at].__code__.co_freevars[path[at + 1].key]
            self._is_entry = at + 2 < len(path) - 1
            owners.append(holder.line[at])
        self._globals = attributes_of(holder.line[0]) or {}
        codes = (code for owner in owners for code in _codes_that_mention(self.name, owner))
        self._codes = list({id(code): code for code in codes}.values())

    def _writers(self) -> list[CodeType]:
        if self._is_entry:
            return [code for code in self._codes if mentions_of(code).stores_items]
        return [code for code in self._codes if self.name in mentions_of(code).stored]

    def is_filled_on_demand(self) -> bool:
        """Whether a function looks at the place first and then fills it, as it will in a rank that lacks the value."""
        writers = map(mentions_of, self._writers())
        return any(writer.has_branch if self._is_entry else self.name in writer.tested for writer in writers)

    def is_a_memo(self) -> bool:
        """Whether one function looks its argument up in the table, computes what is missing, and keeps nothing else."""
        users = [code for code in self._codes if mentions_of(code).stores_items or "clear" not in code.co_names]
        if len(users) != 1 or not self.is_filled_on_demand():
            return False
        lookup = mentions_of(users[0])
        # A table that numbers its keys, or is filled in a loop, holds what a rank could not work out from a key.
        return lookup.returns_a_value and not (lookup.has_loop or lookup.stored or {"len", "next"} & lookup.loaded)

    def is_a_note_of_work_done(self, changed: set[object]) -> bool:
        """Whether the place is a flag that keeps one function from running twice, and that nothing else reads.

        Such a function may have started a thread or loaded a driver, which the flag would keep a rank from doing. One
        that has filled one of the `changed` globals would fill that twice without the flag.
        """
        if self._is_entry or len(self._codes) != 1:
            return False
        guard = mentions_of(self._codes[0])
        starts = (self._globals.get(chain[0], chain[0]) for chain in guard.chains if _may_call_out(chain))
        calls_out = any(callable(start) or isinstance(start, ModuleType | str) for start in starts)
        return self.name in guard.tested & guard.stored_constants and calls_out and changed.isdisjoint(guard.loaded)

    def stored_beside(self) -> tuple[set[str], set[str]]:
        """The names that are assigned along with this one, and those of them that look like flags."""
        writers = [] if self._is_entry else list(map(mentions_of, self._writers()))
        stored = set().union(*(writer.stored for writer in writers))
        flags = set().union(*(writer.stored_constants | writer.tested for writer in writers))
        return stored, flags

    def is_given_to_the_system(self) -> bool:
        """Whether a function that mentions the place makes a system call for a descriptor or a process."""
        chains = (chain for code in self._codes for chain in mentions_of(code).chains)
        return any(
            chain[-1] == "getpid" or (chain[-2:-1] == ("os",) and chain[-1] in _SYSTEM_CALLS) for chain in chains
        )

    def writers_with_arguments(self) -> set[str]:
        """The functions that fill the place from what they are given, so that a rank cannot do so unasked."""
        return {code.co_name for code in self._writers() if set(_parameters_of(code)) - {"self", "cls"}}


def readers_of(module: str, name: str) -> set[str]:
    """The names of the module's functions that mention one of its globals."""
    return {code.co_name for code in _codes_by_name(_Identity(sys.modules.get(module))).get(name, ())}


def _may_call_out(chain: Chain) -> bool:
    return chain != (RECEIVER,) and not hasattr(builtins, chain[0])


def _parameters_of(code: CodeType) -> tuple[str, ...]:
    return code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]


def _codes_that_mention(name: str, owner: Any) -> Iterator[CodeType]:
    """The code that mentions the name, in a function, in an object's methods, or in a module and its classes."""
    holders = [owner]
    if not issubclass(type(owner), ModuleType):
        own = (code for function in functions_behind(owner) for code in codes_in(function.__code__))
        yield from (code for code in own if name in code.co_names + code.co_freevars)
        holders = [*type(owner).__mro__, *(owner.__mro__ if issubclass(type(owner), type) else ())]
    for holder in holders:
        yield from _codes_by_name(_Identity(holder)).get(name, ())


class _Identity:
    """A cache key that compares by identity, since a metaclass may compare and hash classes in its own way."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: Any) -> bool:
        return self.value is other.value


@functools.lru_cache(maxsize=1024)
def _codes_by_name(holder: _Identity) -> dict[str, list[CodeType]]:
    by_name: dict[str, list[CodeType]] = {}
    for code in _codes_in_members(holder.value):
        for name in code.co_names + code.co_freevars:
            by_name.setdefault(name, []).append(code)
    return by_name


def _codes_in_members(holder: Any) -> Iterator[CodeType]:
    for member in list((attributes_of(holder) or {}).values()):
        if not issubclass(type(member), type):
            yield from (code for function in functions_behind(member) for code in codes_in(function.__code__))
        elif issubclass(type(holder), ModuleType) and home_of(member) == holder.__name__:
            yield from _codes_in_members(member)
