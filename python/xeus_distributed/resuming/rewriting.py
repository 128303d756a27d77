"""Makes copies of the user's code whose loops and calls go through hooks. The user's own functions never change.

    for x in items:              with site:
        train(x)                     for x in site.turns(items):
                                         hooks.callee(train)(x)
                                     site.ended()

`callee` gives such a copy of each of the user's functions. So the copies reach as far as direct calls do, and never
into what a library calls, such as a model's `forward`, a data set, or a function that is compiled.
"""

from __future__ import annotations
import __future__

import ast
import dis
import functools
import inspect
import linecache
import operator
import warnings
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any

from ..transfer.sources import first_line
from .liveness import Liveness

NewSite = Callable[[str, int, Liveness], Any]
"""Makes the hook of one loop from its name, its line and its variables."""
_PLACEHOLDER = "<hook of resume=on %d>"
_FUTURE_FLAGS = functools.reduce(
    operator.or_,
    (getattr(__future__, name).compiler_flag for name in __future__.all_feature_names if name != "nested_scopes"),
)
_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


class Rewriter(ast.NodeTransformer):
    """Puts hooks around the loops and calls of one cell or function. They become constants, and so need no names."""

    def __init__(self, owner: str, hooks: Any, new_site: NewSite) -> None:
        self._owner, self._new_site = owner, new_site
        self._constants: dict[str, Any] = {}
        self._hooks = self._constant(hooks)
        self._outermost: ast.expr | None = None

    def _constant(self, value: Any) -> ast.expr:
        self._constants[name := _PLACEHOLDER % len(self._constants)] = value
        return ast.Constant(name)

    def rewrite(self, statements: list[ast.stmt]) -> list[ast.stmt]:
        return [ast.fix_missing_locations(self.visit(statement)) for statement in statements]

    def with_hooks(self, code: CodeType) -> CodeType:
        """Puts the hooks in place of their placeholders, in the code that the rewritten statements were compiled to."""
        constants = list(code.co_consts)
        for index, constant in enumerate(code.co_consts):
            if type(constant) is CodeType:
                constants[index] = self.with_hooks(constant)
            elif type(constant) is str:
                constants[index] = self._constants.get(constant, constant)
        return code.replace(co_consts=tuple(constants))

    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef | ast.Lambda | ast.GeneratorExp):
            return node
        # An annotation may be kept as text.
        if isinstance(node, ast.AnnAssign):
            node.value = node.value and self.visit(node.value)
            return node
        return self._loop(node) if isinstance(node, ast.For | ast.While) else super().visit(node)

    def visit_Call(self, node: ast.Call) -> ast.Call:
        self.generic_visit(node)
        # Python compiles `super()` by its name.
        if not (isinstance(node.func, ast.Name) and node.func.id == "super"):
            node.func = ast.copy_location(_call(self._hooks, "callee", node.func), node.func)
        return node

    def visit_comprehension(self, node: ast.comprehension) -> ast.comprehension:
        self.generic_visit(node)
        if not node.is_async:
            node.iter = ast.copy_location(_call(self._hooks, "comprehend", node.iter), node.iter)
        return node

    def visit_Return(self, node: ast.Return) -> ast.Return:
        self.generic_visit(node)
        if self._outermost is not None:
            node.value = _call(self._outermost, "returning", node.value or ast.Constant(None))
        return node

    def _loop(self, loop: ast.For | ast.While) -> ast.stmt:
        inner = [node for statement in loop.body for node in ast.walk(statement)]
        if not any(isinstance(node, ast.Call) for node in inner) or any(isinstance(node, ast.Await) for node in inner):
            return self.generic_visit(loop)  # type: ignore[return-value]
        site = self._constant(self._new_site(f"{self._owner} {len(self._constants)}", loop.lineno, Liveness(loop)))
        returns = self._outermost is None and any(map(_has_return, loop.body))
        if returns:
            self._outermost = site
        self.generic_visit(loop)
        if returns:
            self._outermost = None
        if isinstance(loop, ast.For):
            loop.iter = ast.copy_location(_call(site, "turns", loop.iter), loop.iter)
        else:
            loop.test = ast.copy_location(ast.BoolOp(ast.And(), [_call(site, "turn"), loop.test]), loop.test)
        if loop.orelse:
            loop.orelse = [ast.copy_location(ast.If(_call(site, "ran_out"), loop.orelse, []), loop.orelse[0])]
        ended = _call(site, "ended")
        end = ast.If(ended, [ast.Return(_call(site, "result"))], []) if returns else ast.Expr(ended)
        return ast.copy_location(ast.With([ast.withitem(site)], [loop, ast.copy_location(end, loop)]), loop)


def _call(owner: ast.expr, method: str, *arguments: ast.expr) -> ast.Call:
    return ast.Call(ast.Attribute(ast.Constant(owner.value), method, ast.Load()), list(arguments), [])  # type: ignore[attr-defined]


def _has_return(node: ast.AST) -> bool:
    is_own_scope = isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)
    return isinstance(node, ast.Return) or (not is_own_scope and any(map(_has_return, ast.iter_child_nodes(node))))


def rewritten_function(code: CodeType, home: dict[str, Any], hooks: Any, new_site: NewSite) -> CodeType | None:
    """None for a generator, and for code whose source is unknown or has been edited since it was compiled."""
    if code.co_flags & _SUSPENDS or code.co_name == "<lambda>":
        return None
    flags = code.co_flags & _FUTURE_FLAGS | ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
    text = "".join(linecache.getlines(code.co_filename, home))
    rewriter = Rewriter(f"{home.get('__name__')}.{code.co_qualname}", hooks, new_site)
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(text)
            plain = _counterpart(code, compile(tree, code.co_filename, "exec", flags, dont_inherit=True))
            if plain is None or _outline(plain) != _outline(code):
                return None
            for node in ast.walk(tree):
                if isinstance(node, ast.FunctionDef) and (node.name, first_line(node)) == _place(code):
                    node.body = rewriter.rewrite(node.body)
            copy = _counterpart(code, compile(tree, code.co_filename, "exec", flags, dont_inherit=True))
    except (SyntaxError, RecursionError):
        return None
    return None if copy is None else rewriter.with_hooks(copy)


def _place(code: CodeType) -> tuple[str, int]:
    return code.co_name, code.co_firstlineno


def _nested_codes(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from _nested_codes(constant)


def _counterpart(code: CodeType, module: CodeType) -> CodeType | None:
    return next((inner for inner in _nested_codes(module) if _place(inner) == _place(code)), None)


def _outline(code: CodeType) -> list[Any]:
    """What does not depend on whether a file was compiled whole, or one statement at a time as IPython does."""

    skipped = ("PUSH_NULL", "EXTENDED_ARG", "NOP", "PRECALL")
    steps = [
        (
            instruction.opname.replace("METHOD", "ATTR"),
            None if isinstance(instruction.argval, CodeType) else repr(instruction.argval),
        )
        for instruction in dis.get_instructions(code)
        if instruction.opname not in skipped
        and instruction.opcode not in dis.hasjrel
        and not isinstance(instruction.argval, frozenset)
    ]
    return [code.co_freevars, code.co_varnames, steps]
