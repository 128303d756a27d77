"""The places inside values that a plain cell has certainly written to.

Comparing values misses a write that changes nothing in the notebook, such as `model.train()` on a model in that mode.
The write still has to reach a group's ranks, which may hold another value by then.
"""

from __future__ import annotations

import ast
import contextlib
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

from ...changes.edits import Step, attributes_of
from ...changes.plain_cells import PlainCell
from ...common.kinds import instance_of
from ...transfer.names import analyse, moved_by

Write = tuple[int, Step]
"""The id of an object, and the step to the written part. The step `contents` stands for the whole object."""


def effects_of(cell: PlainCell, variables: Mapping[str, Any]) -> tuple[set[str], set[Write]]:
    """The names that a plain cell certainly gave a new value, and the places inside values that it wrote to."""
    # Running the imports again changes nothing.
    statements = [
        statement
        for statement in cell.statements
        if not (isinstance(statement, ast.Import | ast.ImportFrom) or moved_by(statement))
    ]
    with contextlib.suppress(SyntaxError, RecursionError), warnings.catch_warnings(action="ignore"):
        return analyse(ast.Module(statements, [])).assigned, set(made_by(statements, variables))
    return set(), set()


def made_by(statements: list[ast.stmt], variables: Mapping[str, Any]) -> Iterator[Write]:
    for statement in statements:
        # The cell may have deleted a name since.
        with contextlib.suppress(LookupError, AttributeError, TypeError):
            yield from _made_by(statement, variables)


def _made_by(statement: ast.stmt, variables: Mapping[str, Any]) -> Iterator[Write]:
    match statement:
        case ast.Assign(targets=[ast.Attribute(value=owner, attr=name)]):
            found = _value_of(owner, variables)
            yield id(found), Step("attribute" if name in (attributes_of(found) or ()) else "property", name)
        case ast.Assign(targets=[ast.Subscript(value=owner, slice=key)]):
            yield id(_value_of(owner, variables)), Step("item", _value_of(key, variables))
        case ast.For(target=ast.Name(id=name), iter=items, body=body):
            found = _value_of(items, variables)
            if type(found) in (list, tuple):
                for item in found:
                    yield from made_by(body, {**variables, name: item})
        case ast.Expr(value=ast.Call(func=ast.Attribute(value=owner, attr=method), keywords=keywords)):
            found = _value_of(owner, variables)
            if method in ("train", "eval") and instance_of(found, "torch.nn", "Module"):
                yield from ((id(module), Step("attribute", "training")) for module in found.modules())
            elif method == "update" and isinstance(found, dict):
                yield from ((id(found), Step("item", keyword.arg)) for keyword in keywords)
            elif method == "clear":
                yield id(found), Step("contents")


def _value_of(node: ast.expr, variables: Mapping[str, Any]) -> Any:
    """The value of a simple expression, found without calling a function or indexing anything but containers."""
    match node:
        case ast.Constant(value=value):
            return value
        case ast.Name(id=name):
            return variables[name]
        case ast.Attribute(value=owner, attr=name):
            attributes = attributes_of(_value_of(owner, variables)) or {}
            return {**attributes.get("_modules", {}), **attributes}[name]
        case ast.Subscript(value=owner, slice=key) if type(found := _value_of(owner, variables)) in (list, tuple, dict):
            return found[_value_of(key, variables)]
    raise LookupError
