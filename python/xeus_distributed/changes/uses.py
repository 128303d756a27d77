"""Reads a piece of code for what it assigns, changes and calls. Nothing is looked up or run here."""

from __future__ import annotations

import ast
import contextlib
import enum
import functools
import inspect
import linecache
import re
import shlex
import sys
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import CodeType
from typing import Any, Literal, NamedTuple

Chain = tuple[str, ...]
"""A name and the attributes after it. A chain may also hold the marks below."""
IMPORTED, GLOBALS, RECEIVER, UNKNOWN = "<imported>", "<globals>", "<receiver>", "<unknown>"
RESULT, ITEM, EACH = "()", "[]", "<each>"

_CHANGING_METHODS = {
    "append", "appendleft", "extend", "insert", "add", "update", "setdefault", "pop", "remove", "discard", "clear",
    "sort", "reverse", "__setitem__",
}  # fmt: skip
_MAGICS_THAT_RUN_CODE = {"time", "timeit", "capture", "prun"}
_TAKE_A_NAME = {"setattr", "delattr", "patch", "object"}


class Certainty(enum.IntEnum):
    DEFINED = 0
    """The use is in the body of a function, which nothing may have called."""
    POSSIBLE = 1
    CERTAIN = 2


class Use(NamedTuple):
    kind: Literal["read", "call", "assign", "change", "open"]
    """`open` is for an object whose attributes are set by computed names."""
    chain: Chain
    certainty: Certainty
    line: int
    call: ast.Call | None = None
    is_statement: bool = False
    """Whether the call is there for its effect: its result is dropped, or it decorates."""
    decorates: str = ""


class Reading:
    """The uses in a piece of code. `aliases` is kept up to date with the names, such as imports, that mean a chain."""

    def __init__(self, aliases: dict[str, Chain], package: str = "") -> None:
        self.uses: list[Use] = []
        self.tested: set[Chain] = set()
        """What the code looks at before it decides, as a function does with its cache."""
        self.texts: set[str] = set()
        self.returns_a_value = self.has_parameters = False
        self.stored_at: dict[str, int] = {}
        """The last line that assigns each variable outside functions."""
        self.locals: set[str] | None = None
        """The local variables, if the code is the body of a function."""
        self.aliases, self._package = aliases, package
        self._certainty, self._line = Certainty.CERTAIN, 0
        self._globals: set[str] | None = None
        """The names that the function being read declares `global`. None outside functions."""
        self._is_in_test = False

    def read_all(self, nodes: Iterable[Any]) -> Reading:
        for node in nodes:
            if isinstance(node, ast.AST):
                self._read(node)
        return self

    def read_function(self, node: Any, first: Chain) -> Reading:
        """Reads a function's body. `first` is what its first parameter stands for."""
        outer, self._globals = (self.aliases, self._globals), set()
        parameters = [one.arg for one in ast.walk(node.args) if isinstance(one, ast.arg)]
        self.aliases = self.aliases | dict.fromkeys(parameters, (UNKNOWN,)) | dict.fromkeys(parameters[:1], first)
        self.read_all(node.body if isinstance(node.body, list) else [node.body])
        self.aliases, self._globals = outer
        return self

    @contextlib.contextmanager
    def _at_most(self, certainty: Certainty) -> Iterator[None]:
        outer, self._certainty = self._certainty, min(self._certainty, certainty)
        yield
        self._certainty = min(outer, self._certainty) if certainty is Certainty.CERTAIN else outer

    def _note(self, kind: Any, chain: Chain, **more: Any) -> None:
        self.uses.append(Use(kind, chain, self._certainty, self._line, **more))
        if self._is_in_test:
            self.tested.add(chain)

    def _chain_of(self, node: Any) -> Chain:
        """The chain that an expression stands for. The calls and subscripts on the way are read too."""
        match node:
            case ast.Name(id=name):
                return self.aliases.get(name, (name,))
            case ast.Attribute(value=owner, attr="__dict__") | ast.Call(func=ast.Name(id="vars"), args=[owner]):
                self._note("open", chain := self._chain_of(owner))
                return (*chain, "__dict__")
            case (
                ast.Attribute(value=owner, attr=name)
                | ast.Call(func=ast.Name(id="getattr"), args=[owner, ast.Constant(value=str(name)), *_])
            ):
                return (*self._chain_of(owner), name)
            case ast.Subscript(value=owner, slice=key):
                self._read(key)
                if isinstance(node.ctx, ast.Load):
                    self.tested.add(chain := self._chain_of(owner))
                    return (*chain, ITEM)
                return (*self._chain_of(owner), ITEM)
            case ast.Call():
                return (*self._read_call(node), RESULT)
        self._read(node)
        return (UNKNOWN,)

    def _read(self, node: ast.AST) -> None:
        self._line = getattr(node, "lineno", self._line) if isinstance(node, ast.stmt) else self._line
        match node:
            case ast.Import() | ast.ImportFrom():
                self._read_import(node)
            case ast.Global(names=names):
                self._globals = None if self._globals is None else self._globals | set(names)
            case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.Lambda() | ast.ClassDef():
                self._read_definition(node)
            case ast.Constant(value=str(text)):
                self.texts.add(text)
            case ast.Expr(value=ast.Call() as call):
                self._read_call(call, is_statement=True)
            case ast.Assign(targets=[ast.Name(id=name)], value=value) if self._globals is not None:
                self._note("read", chain := self._chain_of(value))
                self._store(name, chain)
            case ast.For(target=ast.Name(id=name)) if self._globals is not None:
                self._note("read", chain := self._chain_of(node.iter))
                self._store(name, (*chain, EACH))
                with self._at_most(Certainty.POSSIBLE):
                    self.read_all([*node.body, *node.orelse])
            case ast.Assign(targets=targets, value=value):
                self.read_all([value, *targets])
            case ast.AugAssign(target=target, value=value):
                self._note("change", self._chain_of(target))
                self.read_all([value, target])
            case ast.Name(id=name, ctx=ast.Store() | ast.Del()):
                self._store(name, (UNKNOWN,))
            case ast.Attribute(ctx=ast.Store() | ast.Del()):
                self._note("assign", self._chain_of(node))
            case ast.Subscript(ctx=ast.Store() | ast.Del()):
                self._note("change", self._chain_of(node)[:-1])
            case ast.Name() | ast.Attribute() | ast.Subscript() | ast.Call():
                self._note("read", self._chain_of(node))
            case _:
                self._read_other(node)

    def _read_other(self, node: ast.AST) -> None:
        self.returns_a_value |= isinstance(node, ast.Return) and node.value is not None and self._certainty > 0
        if isinstance(node, ast.If | ast.IfExp | ast.BoolOp):
            outer, self._is_in_test = self._is_in_test, True
            self._read(node.values[0] if isinstance(node, ast.BoolOp) else node.test)
            self._is_in_test = outer
        branches = ast.If | ast.IfExp | ast.For | ast.While | ast.Try | ast.Match | ast.BoolOp | ast.comprehension
        repeats = ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp
        with self._at_most(Certainty.POSSIBLE if isinstance(node, branches | repeats) else Certainty.CERTAIN):
            self.read_all(part for part in ast.iter_child_nodes(node) if not isinstance(part, ast.expr_context))
        # What follows a return that may be taken is no longer certain to run.
        if isinstance(node, ast.stmt) and self._globals is not None and _may_return(node):
            self._certainty = min(self._certainty, Certainty.POSSIBLE)

    def _store(self, name: str, chain: Chain) -> None:
        if self._globals is None:
            self.stored_at[name] = self._line
            self.aliases.pop(name, None)
        elif name in self._globals:
            self._note("assign", (GLOBALS, name))
        else:
            self.aliases[name] = chain

    def _read_import(self, node: ast.Import | ast.ImportFrom) -> None:
        base: list[str] = []
        if isinstance(node, ast.ImportFrom):
            parents = self._package.split(".")
            base = [*(parents[: len(parents) - node.level + 1] if node.level else ()), *(node.module or "").split(".")]
        for one in node.names:
            names = one.name.split(".") if one.asname else one.name.split(".")[:1]
            self.aliases[one.asname or names[0]] = (IMPORTED, *filter(None, base), *names)

    def _read_definition(self, node: Any) -> None:
        if isinstance(node, ast.ClassDef):
            outer, self.aliases = self.aliases, dict(self.aliases)
            with self._at_most(Certainty.POSSIBLE):
                self.read_all([*node.bases, *node.body])
            self.aliases = outer
        else:
            is_method = node.args.args and node.args.args[0].arg in ("self", "cls")
            with self._at_most(Certainty.DEFINED):
                self.read_function(node, (RECEIVER, UNKNOWN) if is_method else (UNKNOWN,))
        self._line = getattr(node, "lineno", self._line)
        for decorator in getattr(node, "decorator_list", ()):
            if isinstance(decorator, ast.Call):
                self._read_call(decorator, is_statement=True, decorates=node.name)
            else:
                self._note("call", self._chain_of(decorator), is_statement=True, decorates=node.name)
        if not isinstance(node, ast.Lambda):
            self._store(node.name, (UNKNOWN,))

    def _read_call(self, node: ast.Call, **role: Any) -> Chain:
        chain = self._chain_of(node.func)
        self.read_all([*node.args, *(one.value for one in node.keywords)])
        texts = [one.value for one in node.args if isinstance(one, ast.Constant) and isinstance(one.value, str)]
        if chain in (("setattr",), ("delattr",)) and len(node.args) > 1:
            owner, is_named = self._chain_of(node.args[0]), isinstance(node.args[1], ast.Constant)
            self._note(*(("assign", (*owner, *texts[:1])) if is_named else ("open", owner)))
        elif chain[-1] in _TAKE_A_NAME and texts:
            self._note("assign", (UNKNOWN, texts[0].rpartition(".")[2]))
        elif chain[-1] in ("exec", "run_cell_magic", "run_line_magic") and texts:
            self._read_text(chain[-1], texts)
        elif chain[-1] in _CHANGING_METHODS:
            self._note("change", chain[:-1])
        if chain[-1] in ("get", "setdefault"):
            self.tested.add(chain[:-1])
        self._note("call", chain, call=node, **role)
        return chain

    def _read_text(self, function: str, texts: list[str]) -> None:
        """Reads code that is given as a text, or as a file to `%run`."""
        line = self._line
        with contextlib.suppress(SyntaxError, ValueError, OSError, StopIteration):
            if function == "run_line_magic" and texts[0] == "run":
                script = next(word for word in shlex.split(texts[-1]) if not word.startswith("-"))
                tree = parse(Path(script if script.endswith(".py") else f"{script}.py").read_bytes())
            elif function == "exec" or texts[0] in _MAGICS_THAT_RUN_CODE:
                tree = parse(re.sub(r"(?m)^(\s*)[%!].*", r"\1pass", texts[-1]))
            else:
                return
            for node in ast.walk(tree):
                vars(node)["lineno"] = line
            self.read_all(tree.body)


def _may_return(statement: ast.stmt) -> bool:
    return any(isinstance(node, ast.Return) for node in ast.walk(statement))


def parse(text: str | bytes) -> ast.Module:
    with warnings.catch_warnings(action="ignore"):
        return ast.parse(text)


@functools.lru_cache(maxsize=2048)
def of_function(code: CodeType, module: str, is_method: bool) -> Reading:
    """The reading of a function's body, which is empty if its source is not to be had."""
    globals_ = getattr(sys.modules.get(module), "__dict__", {})
    reading = Reading({}, globals_.get("__package__") or "")
    file = globals_.get("__file__", "") if code.co_filename.startswith("<frozen ") else code.co_filename
    lines = linecache.getlines(file, globals_)[code.co_firstlineno - 1 :]
    # Parsing the whole of a library's file for one function would take a hundred times as long.
    with contextlib.suppress(Exception):
        text = "".join(inspect.getblock(lines))
        tree = parse(f"if True:\n{text}" if text[0].isspace() else text)
        node = next(one for one in ast.walk(tree) if isinstance(one, ast.FunctionDef | ast.Lambda))
        reading.has_parameters = code.co_argcount + code.co_kwonlyargcount > is_method
        reading.locals = set(code.co_varnames + code.co_cellvars)
        reading.read_function(node, (RECEIVER,) if is_method else (UNKNOWN,))
    return reading
