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
    """The names that one code object reads and assigns, and a few facts about its control flow."""

    chains: set[Chain] = field(default_factory=set)
    """The globals, imports and receiver that the code reads, each with the attributes that it reads after them."""
    assigned: set[Chain] = field(default_factory=set)
    texts: set[str] = field(default_factory=set)
    loaded: set[str] = field(default_factory=set)
    stored: set[str] = field(default_factory=set)
    """The globals, attributes and closure variables that the code assigns. `loaded` has those that it reads."""
    tested: set[str] = field(default_factory=set)
    """The names that the code first reads or has as a text, and then assigns after a branch."""
    stored_constants: set[str] = field(default_factory=set)
    has_branch: bool = False
    has_loop: bool = False
    stores_items: bool = False
    returns_a_value: bool = False


@functools.lru_cache(maxsize=8192)
def mentions_of(code: CodeType) -> Mentions:
    mentions = Mentions()
    chains_of_locals: dict[str, Chain] = dict.fromkeys(code.co_varnames[: min(code.co_argcount, 1)], (RECEIVER,))
    chain: Chain = ()
    module: Chain = ()
    before_branch: set[str] = set()
    last_opname, opname_before_chain, import_level = "", "", 0
    for instruction in dis.get_instructions(code):
        opname, value = instruction.opname, instruction.argval
        # Later Pythons join two loads, or a store and a load, into one instruction.
        if type(value) is tuple and "FAST" in opname:
            value = value[-1]
        if opname == "EXTENDED_ARG":
            continue
        if opname in ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF", "LOAD_ATTR", "LOAD_METHOD"):
            mentions.loaded.add(value)
        elif opname in ("STORE_GLOBAL", "STORE_DEREF", "STORE_ATTR"):
            mentions.stored.add(value)
            mentions.tested |= before_branch & {value}
            if opname_before_chain in ("LOAD_CONST", "LOAD_SMALL_INT"):
                mentions.stored_constants.add(value)
            if opname == "STORE_ATTR" and chain:
                mentions.assigned.add((*chain, value))
        elif opname == "LOAD_CONST" and type(value) is str:
            mentions.texts.add(value)
        elif "JUMP_" in opname and "IF" in opname or opname == "PUSH_EXC_INFO":
            mentions.has_branch, before_branch = True, mentions.loaded | mentions.texts
        mentions.returns_a_value |= opname == "RETURN_VALUE" and last_opname != "LOAD_CONST"
        # An import's level is the last number that is loaded before it.
        if opname in ("LOAD_CONST", "LOAD_SMALL_INT") and type(value) is int:
            import_level = value
        mentions.has_loop |= opname == "FOR_ITER"
        mentions.stores_items |= opname == "STORE_SUBSCR" or value == "setdefault"
        if opname in ("LOAD_ATTR", "LOAD_METHOD") and chain:
            chain += (value,)
            continue
        if opname in ("GET_ITER", "FOR_ITER") and chain:
            if opname == "FOR_ITER":
                chain += (EACH,)
            last_opname = opname
            continue
        if chain:
            mentions.chains.add(chain)
        if opname == "IMPORT_NAME":
            module = (IMPORTED, "." * import_level + value)
        elif opname.startswith("STORE_FAST") and last_opname in ("IMPORT_NAME", "IMPORT_FROM", "FOR_ITER"):
            chains_of_locals[value] = chain
        if opname in ("IMPORT_NAME", "IMPORT_FROM"):
            chain = (*module, value) if opname == "IMPORT_FROM" else (IMPORTED, value.partition(".")[0])
        elif opname in ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF") or "LOAD_FAST" in opname:
            chain = chains_of_locals.get(value, () if "FAST" in opname else (value,))
        else:
            chain = ()
        last_opname, opname_before_chain = opname, last_opname if chain else opname
    return mentions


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
        text = Path(spec.origin).read_bytes()
        if any(name.encode() in text for name in wanted):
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
