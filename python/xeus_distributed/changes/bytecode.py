"""What a function's compiled code mentions. No source is read, and nothing is run."""

from __future__ import annotations

import contextlib
import dis
import functools
import inspect
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

from .edits import attributes_of
from .lookup import EACH, IMPORTED, RECEIVER, Chain

_MOST_WRAPPERS = 5


@dataclass
class Mentions:
    chains: set[Chain] = field(default_factory=set)
    """The globals, imports and receiver that the code reads, each with the attributes that it reads after them."""
    assigned: set[Chain] = field(default_factory=set)
    texts: set[str] = field(default_factory=set)
    loaded: set[str] = field(default_factory=set)
    stored: set[str] = field(default_factory=set)
    """The globals, attributes and closure variables that the code assigns. `loaded` has those that it reads."""
    tested: set[str] = field(default_factory=set)
    """The names that the code reads, or has as a text, before a branch that comes before it assigns them."""
    stored_constants: set[str] = field(default_factory=set)
    has_branch: bool = False
    has_loop: bool = False
    stores_items: bool = False
    returns_a_value: bool = False


@functools.lru_cache(maxsize=8192)
def mentions_of(code: CodeType) -> Mentions:
    found = Mentions()
    starts: dict[str, Chain] = dict.fromkeys(code.co_varnames[: min(code.co_argcount, 1)], (RECEIVER,))
    chain: Chain = ()
    module: Chain = ()
    before_branch: set[str] = set()
    last, before_chain, level = "", "", 0
    for instruction in dis.get_instructions(code):
        name, value = instruction.opname, instruction.argval
        # Later Pythons join two loads, or a store and a load, into one instruction.
        value = value[-1] if type(value) is tuple and "FAST" in name else value
        if name == "EXTENDED_ARG":
            continue
        if name in ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF", "LOAD_ATTR", "LOAD_METHOD"):
            found.loaded.add(value)
        elif name in ("STORE_GLOBAL", "STORE_DEREF", "STORE_ATTR"):
            found.stored.add(value)
            found.tested |= before_branch & {value}
            found.stored_constants.update([value] if before_chain in ("LOAD_CONST", "LOAD_SMALL_INT") else ())
            found.assigned.update([(*chain, value)] if name == "STORE_ATTR" and chain else ())
        elif name == "LOAD_CONST" and type(value) is str:
            found.texts.add(value)
        elif "JUMP_" in name and "IF" in name or name == "PUSH_EXC_INFO":
            found.has_branch, before_branch = True, found.loaded | found.texts
        found.returns_a_value |= name == "RETURN_VALUE" and last != "LOAD_CONST"
        # An import's level is the last number that is loaded before it.
        level = value if name in ("LOAD_CONST", "LOAD_SMALL_INT") and type(value) is int else level
        found.has_loop |= name == "FOR_ITER"
        found.stores_items |= name == "STORE_SUBSCR" or value == "setdefault"
        if name in ("LOAD_ATTR", "LOAD_METHOD") and chain:
            chain += (value,)
            continue
        if name in ("GET_ITER", "FOR_ITER") and chain:
            chain += (EACH,) * (name == "FOR_ITER")
            last = name
            continue
        found.chains.update([chain] if chain else ())
        if name == "IMPORT_NAME":
            module = (IMPORTED, "." * level + value)
        elif name.startswith("STORE_FAST") and last in ("IMPORT_NAME", "IMPORT_FROM", "FOR_ITER"):
            starts[value] = chain
        if name in ("IMPORT_NAME", "IMPORT_FROM"):
            chain = (*module, value) if name == "IMPORT_FROM" else (IMPORTED, value.partition(".")[0])
        elif name in ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF") or "LOAD_FAST" in name:
            chain = starts.get(value, () if "FAST" in name else (value,))
        else:
            chain = ()
        last, before_chain = name, last if chain else name
    return found


def codes_in(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if type(constant) is CodeType:
            yield from codes_in(constant)


def top_level_names(module: Any, wanted: set[str]) -> set[str]:
    """Those of the wanted names that a module's top level or class bodies mention."""
    with contextlib.suppress(OSError, AttributeError, TypeError, ImportError):
        spec = module.__spec__
        # Searching the file is far quicker than loading its code.
        if any(name.encode() in text for text in [Path(spec.origin).read_bytes()] for name in wanted):
            codes = codes_in(spec.loader.get_code(spec.name))
            return {
                name for code in codes if not code.co_flags & inspect.CO_NEWLOCALS for name in code.co_names
            } & wanted
    return set()


def functions_behind(value: Any) -> Iterator[FunctionType]:
    """The function itself, or those that a method, a property or a decorator wraps."""
    if type(value) is property:
        yield from (part for part in (value.fget, value.fset) if type(part) is FunctionType)
    for _ in range(_MOST_WRAPPERS):
        if type(value) is FunctionType:
            yield value
        elif type(value) not in (classmethod, staticmethod) and not callable(value):
            return
        is_method = type(value) in (classmethod, staticmethod)
        value = value.__func__ if is_method else dict.get(attributes_of(value) or {}, "__wrapped__")
