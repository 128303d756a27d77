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

from ..transfer.references import SCALARS
from .edits import Step
from .lookup import IMPORTED, CodeScope, Resolved, resolve
from .uses import Use

# Nothing shows what a compiled function keeps, so its name is the only sign that it keeps anything.
_SETTER = re.compile(r"^_*(set(?!attr|default$|item|diff|xor|up|state|flags|$)|enable|disable)|register(?!ed)|_limit$")


def is_named_as_setter(name: str) -> bool:
    return _SETTER.search(name) is not None


def is_compiled_setter(found: Resolved) -> bool:
    is_compiled = type(found.value) is not FunctionType and inspect.isroutine(found.value)
    return is_compiled and bool(found.module and found.path) and is_named_as_setter(found.path[-1].key)


def setting_of(found: list[Resolved]) -> tuple[Resolved, Step] | None:
    """The owner and the setting that go with the setter at the end of a chain, if the owner has a getter for it."""
    setter = found[-1].path[-1].key
    owner = found[-2] if len(found) > 1 else resolve((IMPORTED, found[-1].module), CodeScope({}), False)[-1]
    prefix, _, rest = setter.partition("set")
    getters = [f"{prefix}get{rest}", f"{prefix}is{rest}", rest.lstrip("_"), rest[:1].lower() + rest[1:]]
    if prefix.strip("_"):
        # A function such as `csv.field_size_limit` is its own getter.
        getters = [setter] if setter.endswith("_limit") else []
    for getter in getters:
        # The getter's name is a guess, so it may be missing, need arguments, or raise anything.
        with contextlib.suppress(Exception):
            if type(getattr(owner.value, getter)()) is not tuple:
                return owner, Step("setting", (setter, getter))
    return None


def outcome_of(test: ast.expr, scope: CodeScope, is_lost: Callable[[str], bool]) -> bool | None:
    """Evaluates the test of an `if` again, where it has only constants and variables that still hold plain values."""
    names = [part.id for part in ast.walk(test) if isinstance(part, ast.Name)]
    is_simple = not any(isinstance(part, ast.Call | ast.NamedExpr | ast.Attribute) for part in ast.walk(test))
    if is_simple and all(not is_lost(name) and type(scope.variables.get(name, ...)) in SCALARS for name in names):
        # The user's expression can raise anything, and its outcome is then unknown.
        with contextlib.suppress(Exception):
            return bool(eval(compile(ast.Expression(test), "<test>", "eval"), {}, scope.variables))
    return None


def arguments_of(use: Use, scope: CodeScope, is_lost: Callable[[str], bool]) -> tuple[Any, Any] | None:
    """Evaluates the call's arguments again, unless that could give another value or run anyone's code."""
    call = use.call or ast.Call(ast.Name(""), [ast.Name(use.decorates, ast.Load())], [])
    nodes = [*call.args, *(keyword.value for keyword in call.keywords)]
    names = {part.id for node in nodes for part in _evaluated(node) if isinstance(part, ast.Name)}
    has_calls = any(isinstance(part, ast.Call | ast.NamedExpr) for node in nodes for part in _evaluated(node))
    if has_calls or (use.call and use.decorates) or any(map(is_lost, names)):
        return None
    collect = ast.Call(ast.Name("<collect>", ast.Load()), call.args, call.keywords)
    code = compile(ast.fix_missing_locations(ast.Expression(collect)), "<arguments>", "eval")
    # The user's expressions can raise anything by now, and the call then counts as one that cannot be repeated.
    with contextlib.suppress(Exception):
        return eval(code, scope.variables, {**scope.closure, "<collect>": _collect})  # type: ignore[arg-type]
    return None


def _collect(*arguments: Any, **options: Any) -> tuple[Any, Any]:
    return arguments, tuple(options.items())


def _evaluated(node: ast.AST) -> list[ast.AST]:
    parts = [node.args] if isinstance(node, ast.Lambda) else ast.iter_child_nodes(node)
    return [node, *(inner for part in parts for inner in _evaluated(part))]
