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
OWN = "<own>"
"""In a cell with `into=`, the prefix that stands before each name that is bound for the cell alone."""
_CALLS_THAT_TAKE_A_FILE = ("open", "copy", "save", "log_artifact", "upload", "add_file")


def keep_last_value(tree: ast.Module) -> None:
    if isinstance(last := tree.body[-1], ast.Expr):
        target = ast.copy_location(ast.Name(VALUE, ast.Store()), last)
        tree.body[-1] = ast.copy_location(ast.Assign([target], last.value), last)


def mark_assignments(block: list[ast.stmt]) -> None:
    """Makes the code note each assignment, since identity cannot show one of the same object or the same address."""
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


def mark_own_targets(node: ast.AST, own: frozenset[str] = frozenset()) -> None:
    """Marks loop, `with`, `except`, `case` and import targets, and assignments to them in the block that binds them."""
    if isinstance(node, Definition | ast.Lambda | ast.comprehension):
        return
    match node:
        case ast.Name(ctx=ast.Store()) if node.id in own:
            node.id = OWN + node.id
        case ast.For() | ast.AsyncFor():
            own = own.union(_stored_in([node.target]))
        case ast.With() | ast.AsyncWith():
            own = own.union(_stored_in([item.optional_vars for item in node.items]))
        case ast.ExceptHandler(name=str(name)) | ast.MatchAs(name=str(name)) | ast.MatchStar(name=str(name)):
            own, node.name = own | {name}, OWN + name
        case ast.MatchMapping(rest=str(name)):
            node.rest = OWN + name
        case ast.Import():
            node.names = [marked for alias in node.names for marked in _own_aliases(alias)]
        case ast.ImportFrom(module=module) if module != "__future__" and node.names[0].name != "*":
            node.names = [marked for alias in node.names for marked in _own_aliases(alias)]
    for _, block in ast.iter_fields(node):
        if not isinstance(block, list):
            continue
        for position, statement in enumerate(block):
            if isinstance(statement, ast.ImportFrom) and statement.names[0].name == "*":
                block[position] = _own_star_import(statement)
    for child in ast.iter_child_nodes(node):
        mark_own_targets(child, own)


def _own_aliases(alias: ast.alias) -> list[ast.alias]:
    """The aliases that bind an import under `OWN`. `import a.b` needs two, since it loads `a.b` and binds `a`."""
    bound = alias.name if alias.asname else alias.name.partition(".")[0]
    names = dict.fromkeys([alias.name, bound])
    return [ast.copy_location(ast.alias(name, OWN + (alias.asname or bound)), alias) for name in names]


def _own_star_import(statement: ast.ImportFrom) -> ast.stmt:
    """Turns the import into a call of `OWN`, which alone names a function that runs a text among the cell's names."""
    call = ast.Call(ast.Name(OWN, ast.Load()), [ast.Constant(ast.unparse(statement))], [])
    return ast.fix_missing_locations(ast.copy_location(ast.Expr(call), statement))


def let_it_read_its_own_file(tree: ast.Module, path: str) -> None:
    """`__file__` is beside the notebook, where nothing is written. Code that opens, copies or runs it gets `path`."""
    for node in ast.walk(tree):
        called = getattr(node, "func", None)
        name = getattr(called, "attr", getattr(called, "id", ""))
        if isinstance(node, ast.List):
            _replace_file(node.elts, path)
        elif isinstance(node, ast.Call) and name.startswith(_CALLS_THAT_TAKE_A_FILE):
            _replace_file(node.args, path)
        if isinstance(called, ast.Attribute) and name in ("read_text", "read_bytes", "open"):
            _replace_file([called.value], path)


def _replace_file(arguments: list[ast.expr], path: str) -> None:
    """Replaces `__file__` with `path`, also inside calls that give the same file, as in `Path(__file__).resolve()`."""
    for position, argument in enumerate(arguments):
        match argument:
            case ast.Name(id="__file__"):
                arguments[position] = ast.copy_location(ast.Constant(path), argument)
            case ast.Call(func=ast.Attribute(attr="resolve" | "absolute", value=inner)):
                _replace_file([inner], path)
            case ast.Call(func=ast.Name(id="Path" | "str") | ast.Attribute(attr="Path" | "abspath" | "realpath")):
                _replace_file(argument.args, path)
