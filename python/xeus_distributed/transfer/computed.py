"""Finds code that looks a global up by a name which only exists at run time."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator

LOOKING_UP = frozenset({"globals", "eval", "exec", "modules", "__main__"})
"""A function that uses none of these names cannot look a global up by a computed name."""
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)


def computed_names(node: ast.AST, is_top_level: bool = True) -> Iterator[str]:
    """The start of each computed name, as far as the text shows. A name that is written out is left out."""
    parts = list(ast.iter_child_nodes(node))
    match node:
        case ast.Subscript(value=table, slice=key) if _is_namespace(table, is_top_level):
            if not isinstance(node.ctx, ast.Store):
                yield from _start_of(key)
            parts = [key]
        case (
            ast.Call(func=ast.Attribute(value=table, attr="get" | "pop" | "setdefault"), args=[key, *rest])
            | ast.Call(func=ast.Name(id="getattr" | "hasattr"), args=[table, key, *rest])
        ) if _is_namespace(table, is_top_level):
            yield from _start_of(key)
            parts = [key, *rest]
        case ast.Compare(left=key, ops=[ast.In() | ast.NotIn()], comparators=[table]) if _is_namespace(
            table, is_top_level
        ):
            yield from _start_of(key)
            parts = [key]
        case ast.Call(func=ast.Attribute(value=table, attr="update")) if _is_namespace(table, is_top_level):
            parts = parts[1:]
        case ast.Call(func=ast.Name(id="eval" | "exec"), args=[text, *tables]):
            if not isinstance(text, ast.Constant) and (not tables or _is_namespace(tables[0], is_top_level)):
                yield ""
            parts = [text, *(argument for argument in tables if not _is_namespace(argument, is_top_level))]
        case _ if _is_namespace(node, is_top_level):
            yield ""
    for part in parts:
        yield from computed_names(part, is_top_level and not isinstance(node, _SCOPES))


def _is_namespace(node: ast.AST, is_top_level: bool) -> bool:
    match node:
        case ast.Call(func=ast.Name(id=name), args=[]):
            return name == "globals" or (is_top_level and name in ("vars", "locals", "dir"))
        case ast.Subscript(
            value=ast.Attribute(attr="modules"), slice=ast.Name(id="__name__") | ast.Constant("__main__")
        ):
            return True
    return isinstance(node, ast.Name) and node.id == "__main__"


def _start_of(key: ast.expr) -> Iterator[str]:
    """Yields the constant start of a computed name, which may be empty, and nothing for a name that is written out."""
    first = key
    while True:
        match first:
            case ast.BinOp(left=first, op=ast.Add() | ast.Mod()) | ast.JoinedStr(values=[first, *_]):
                pass
            case ast.Constant(value=str(text)):
                if first is not key:
                    yield from re.findall(r"^\w*", text)
                return
            case _:
                yield ""
                return
