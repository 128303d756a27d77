"""Options that stand below the `%%distributed` line, where Python would take them for code."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterable

from IPython.core.error import UsageError

from ... import _core
from ...common import notices

_FIRST_CODE = re.compile(r"# %%distributed\n(?:[ \t]*(?:#.*)?\n)*(?P<line>.*)")
_HARDLY_VARIABLES = {"pull", "gather", "push"}


def refuse_in_place_of(error: SyntaxError, text: str) -> None:
    if (first := _FIRST_CODE.match(text)) and "never closed" not in error.msg:
        number, line = text.count("\n", 0, first.end()) + 1, first["line"].rstrip()
        if error.lineno in (number, number + line.endswith("\\")) and _are_options(line.removesuffix("\\")):
            raise UsageError(_advice(number)) from None


def check(options: _core.Options, text: str, tree: ast.Module, read_elsewhere: Iterable[str]) -> None:
    """Refuses options among the cell's first assignments. An assignment that is used, or spaced as code, is code."""
    for statement in tree.body:
        if not isinstance(statement, ast.Assign) or not isinstance(target := statement.targets[0], ast.Name):
            return
        if target.id not in _core.option_names() or not _FIRST_CODE.match(text):
            continue
        name, line = target.id, text.split("\n")[statement.lineno - 1]
        has_call = any(isinstance(node, ast.Call) for node in ast.walk(statement))
        signs = line.startswith(f"{name}=") + (name in _HARDLY_VARIABLES)
        if has_call or not signs or not _are_options(line):
            continue
        read_elsewhere = {*read_elsewhere, *options.pull, *options.gather}
        if name in read_elsewhere or _is_read(name, tree):
            continue
        # Later cells of a group, and a job's own code, may use the variable.
        if signs == 1 and (options.group or options.into):
            notices.say(f"line {statement.lineno} sets the variable `{name}`; the option belongs on the first line")
        else:
            raise UsageError(f"{_advice(statement.lineno)}. As code, it sets a variable `{name}` that nothing uses")


def _are_options(line: str) -> bool:
    return _core.reads_as_options(line.encode(errors="replace"))


def _is_read(name: str, tree: ast.Module) -> bool:
    """Whether the cell reads the name, even from a text, as in `!sleep $timeout` or `globals()["timeout"]`."""
    in_text = re.compile(rf"^{name}$|[{{$@]{name}\b")
    return any(
        (isinstance(node, ast.Name) and node.id == name and not isinstance(node.ctx, ast.Store))
        or (isinstance(node, ast.AugAssign) and ast.unparse(node.target) == name)
        or (isinstance(node, ast.Constant) and isinstance(node.value, str) and in_text.search(node.value))
        for node in ast.walk(tree)
    )


def _advice(number: int) -> str:
    return f"line {number} looks like options. Put them on the %%distributed line, or end the line above with \\"
