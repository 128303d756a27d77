"""The calls and assignments in some statements, and whether each is certain to have run."""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterable, Iterator
from typing import Literal, NamedTuple

from .lookup import IMPORTED, Chain

Decide = Callable[[ast.expr], bool | None]
"""Gives the outcome of an `if` statement's test, or None if that is no longer known."""


class Use(NamedTuple):
    """One call or assignment in the source, with the chain of names that it calls or assigns."""

    kind: Literal["call", "assign", "change", "bind"]
    """`change` assigns an item, and `bind` a variable."""
    chain: Chain
    is_certain: bool
    line: int
    call: ast.Call | None = None
    decorates: str = ""


def uses_in(statements: Iterable[ast.AST], decide: Decide) -> Iterator[Use]:
    """The bodies of functions are left out. A chain that starts at an import's name starts at its module."""
    imports: dict[str, Chain] = {}
    for use in _uses(statements, decide, True):
        if use.kind == "bind":
            imports[use.chain[0]] = use.chain[1:] or use.chain
            yield use
        else:
            yield use._replace(chain=imports.get(use.chain[0], use.chain[:1]) + use.chain[1:])


def _uses(nodes: Iterable[ast.AST], decide: Decide, is_certain: bool) -> Iterator[Use]:
    for node in nodes:
        yield from _own_uses(node, is_certain)
        if isinstance(node, ast.If) and (outcome := decide(node.test)) is not None:
            yield from _uses(node.body if outcome else node.orelse, decide, is_certain)
        elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda | ast.ClassDef):
            if isinstance(node, ast.ClassDef):
                yield from _uses(node.body, decide, False)
        else:
            is_straight = not (hasattr(node, "orelse") or hasattr(node, "generators"))
            is_straight &= not isinstance(node, ast.BoolOp | ast.Match)
            yield from _uses(ast.iter_child_nodes(node), decide, is_certain and is_straight)
        # What follows a return that may have been taken is no longer certain.
        is_certain &= not (hasattr(node, "orelse") and any(isinstance(inner, ast.Return) for inner in ast.walk(node)))


def _own_uses(node: ast.AST, is_certain: bool) -> Iterator[Use]:
    line = getattr(node, "lineno", 0)
    match node:
        case ast.Import(names=names):
            for alias in names:
                module = alias.name if alias.asname else alias.name.partition(".")[0]
                yield Use("bind", (alias.asname or module, IMPORTED, module), is_certain, line)
        case ast.ImportFrom(module=str(module), names=names, level=0):
            for alias in names:
                yield Use("bind", (alias.asname or alias.name, IMPORTED, module, alias.name), is_certain, line)
        case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
            for decorator in node.decorator_list:
                call = decorator if isinstance(decorator, ast.Call) else None
                if chain := _chain_of(decorator if call is None else call.func):
                    yield Use("call", chain, is_certain, line, call, node.name)
            yield Use("bind", (node.name,), is_certain, line)
        case ast.Name(id=name, ctx=ast.Store() | ast.Del()):
            yield Use("bind", (name,), is_certain, line)
        case ast.Attribute(ctx=ast.Store() | ast.Del()) if chain := _chain_of(node):
            yield Use("assign", chain, is_certain, line)
        case ast.Subscript(value=owner, ctx=ast.Store() | ast.Del()) if chain := _chain_of(owner):
            yield Use("change", chain, is_certain, line)
        case ast.Call(func=ast.Name(id="setattr"), args=[owner, ast.Constant(value=str(name)), _]):
            if chain := _chain_of(owner):
                yield Use("assign", (*chain, name), is_certain, line)
        case ast.Call(func=function) if chain := _chain_of(function):
            yield Use("call", chain, is_certain, line, node)


def _chain_of(node: ast.expr) -> Chain:
    if isinstance(node, ast.Attribute):
        return (*start, node.attr) if (start := _chain_of(node.value)) else ()
    return (node.id,) if isinstance(node, ast.Name) else ()
