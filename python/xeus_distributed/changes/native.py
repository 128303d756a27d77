"""Settings that compiled code keeps, where no comparison can see them.

Such a setting is read back through its getter. Without one, the call is repeated, if what it was given is still known.
"""

from __future__ import annotations

import ast
import contextlib
import inspect
import re
from collections.abc import Callable
from types import FunctionType
from typing import Any

from .edits import Path, Step
from .lookup import Found, Scope
from .uses import Use

_SETS = re.compile(r"^_*(set(?!attr|default$|item|diff|xor|up|state|flags)|enable|disable)|(^|_)register(?!ed)|_limit$")


def is_setter(found: Found, name: str) -> bool:
    is_compiled = type(found.value) is not FunctionType and inspect.isroutine(found.value)
    return is_compiled and bool(found.module) and _SETS.search(name) is not None


def setting_of(owner: Found, setter: str) -> Path | None:
    """The path of the setting that goes with a setter, if the owner has a getter for it."""
    rest = setter.lstrip("_").removeprefix("set")
    lead = setter[: len(setter) - len(setter.lstrip("_"))]
    names = [f"{lead}get{rest}", f"{lead}is{rest}", rest.lstrip("_")] if setter.startswith(f"{lead}set") else []
    for getter in filter(None, [setter] if setter.endswith("_limit") and not names else names):
        with contextlib.suppress(Exception):
            if type(getattr(owner.value, getter)()) is not tuple:
                return (*owner.path, Step("setting", (setter, getter)))
    return None


def arguments_of(use: Use, scope: Scope, is_lost: Callable[[str], bool]) -> tuple[Any, Any] | None:
    """Evaluates the call's arguments again, unless that could give another value or run anyone's code."""
    call = use.call or ast.Call(ast.Name(""), [ast.Name(use.decorates, ast.Load())], [])
    nodes = [*call.args, *(one.value for one in call.keywords)]
    names = {part.id for node in nodes for part in _evaluated(node) if isinstance(part, ast.Name)}
    has_calls = any(isinstance(part, ast.Call | ast.NamedExpr) for node in nodes for part in _evaluated(node))
    if has_calls or (use.call and use.decorates) or any(map(is_lost, names)):
        return None
    collect = ast.Call(ast.Name("<collect>", ast.Load()), call.args, call.keywords)
    code = compile(ast.fix_missing_locations(ast.Expression(collect)), "<arguments>", "eval")
    with contextlib.suppress(Exception):
        return eval(code, scope.variables, {**scope.closure, "<collect>": _collect})  # type: ignore[arg-type]
    return None


def _collect(*arguments: Any, **options: Any) -> tuple[Any, Any]:
    return arguments, tuple(options.items())


def _evaluated(node: ast.AST) -> list[ast.AST]:
    parts = [node.args] if isinstance(node, ast.Lambda) else ast.iter_child_nodes(node)
    return [node, *(inner for part in parts for inner in _evaluated(part))]
