"""Knows a cell that only calls a `@distributed` function, and so runs none of the user's code in the notebook."""

from __future__ import annotations

import ast
import re
from collections.abc import Mapping
from types import FunctionType
from typing import Any

from ...changes.plain_cells import parse

_START = re.compile(r"\s*(?:\w+\s*=\s*)?(\w+)\(")


def is_bare_call(text: str, values: Mapping[str, Any]) -> bool:
    called = values.get(start[1]) if (start := _START.match(text)) else None
    if type(called) is not FunctionType or called.__globals__.get("__name__") != "xeus_distributed.decorator":
        return False
    try:
        statements = parse(text).body
    except (SyntaxError, ValueError):
        return False
    match statements:
        case [ast.Expr(value=call) | ast.Assign(targets=[ast.Name()], value=call)] if isinstance(call, ast.Call):
            parts = [call.func, *call.args, *(keyword.arg and keyword.value for keyword in call.keywords)]
            return all(isinstance(part, ast.Name | ast.Constant) for part in parts)
    return False
