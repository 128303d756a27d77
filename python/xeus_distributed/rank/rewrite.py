"""What is changed in a cell's tree before a rank runs it. Lines and the code of functions stay as they are."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from typing import Any

from ..transfer.names import moved_by
from ..transfer.sources import Definition

VALUE = "<value>"
ASSIGNED = "<assigned>"
"""A dictionary among the builtins, where a group's cell enters each name as it assigns it."""
_TAKE_A_FILE = ("open", "copy", "save", "log_artifact", "upload", "add_file")


def keep_last_value(tree: ast.Module) -> None:
    if isinstance(last := tree.body[-1], ast.Expr):
        target = ast.copy_location(ast.Name(VALUE, ast.Store()), last)
        tree.body[-1] = ast.copy_location(ast.Assign([target], last.value), last)


def mark_assignments(block: list[ast.stmt]) -> None:
    """Identity cannot show an assignment of the same object, or of a new one at the same address."""
    marked: list[ast.stmt] = []
    for statement in block:
        marked.append(statement)
        if isinstance(statement, Definition):
            marked += _marks({statement.name}, statement)
            continue
        if isinstance(statement, ast.Assign | ast.AugAssign | ast.AnnAssign) and statement.value is not None:
            targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
            marked += _marks(set(_stored_in(targets)) - moved_by(statement), statement)
        for owner in (statement, *getattr(statement, "handlers", ()), *getattr(statement, "cases", ())):
            for field in ("body", "orelse", "finalbody"):
                mark_assignments(getattr(owner, field, []))
        if isinstance(statement, ast.For | ast.AsyncFor):
            statement.body[:0] = _marks(set(_stored_in([statement.target])), statement)
    block[:] = marked


def _stored_in(targets: list[Any]) -> Iterator[str]:
    for target in targets:
        if isinstance(target, ast.Name):
            yield target.id
        elif isinstance(target, ast.Tuple | ast.List | ast.Starred):
            yield from _stored_in([target.value] if isinstance(target, ast.Starred) else target.elts)


def _marks(names: set[str], place: ast.stmt) -> list[ast.stmt]:
    targets: list[ast.expr] = [
        ast.Subscript(ast.Name(ASSIGNED, ast.Load()), ast.Constant(name), ast.Store()) for name in names
    ]
    return (
        [ast.fix_missing_locations(ast.copy_location(ast.Assign(targets, ast.Constant(None)), place))] if names else []
    )


def let_it_read_its_own_file(tree: ast.Module, path: str) -> None:
    """`__file__` is beside the notebook, where nothing is written. Code that opens, copies or runs it gets `path`."""
    for node in ast.walk(tree):
        called = getattr(node, "func", None)
        name = getattr(called, "attr", getattr(called, "id", ""))
        if isinstance(node, ast.List):
            _replace_file(node.elts, path)
        elif isinstance(node, ast.Call) and name.startswith(_TAKE_A_FILE):
            _replace_file(node.args, path)
        if isinstance(called, ast.Attribute) and name in ("read_text", "read_bytes", "open"):
            _replace_file([called.value], path)


def _replace_file(arguments: list[ast.expr], path: str) -> None:
    """Also inside calls that give the same file, as in `Path(__file__).resolve()`."""
    for position, argument in enumerate(arguments):
        match argument:
            case ast.Name(id="__file__"):
                arguments[position] = ast.copy_location(ast.Constant(path), argument)
            case ast.Call(func=ast.Attribute(attr="resolve" | "absolute", value=inner)):
                _replace_file([inner], path)
            case ast.Call(func=ast.Name(id="Path" | "str") | ast.Attribute(attr="Path" | "abspath" | "realpath")):
                _replace_file(argument.args, path)
