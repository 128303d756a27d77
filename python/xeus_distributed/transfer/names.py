"""Which global names a piece of code reads before it assigns them."""

from __future__ import annotations

import ast
import dis
import functools
import inspect
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from types import CodeType

_LOADS = {"LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS", "DELETE_GLOBAL"}


# pandas reads globals by name, as in frame.query("x > @limit").
_QUERIES = {"query", "eval"}
_AT_NAME = re.compile(r"(?<!\w)@([^\W\d]\w*)")


@dataclass(frozen=True)
class CodeNames:
    now: tuple[str, ...]
    """Globals read when the code runs, in class bodies and comprehensions too."""
    later: tuple[str, ...]
    """Globals that the functions which it defines read."""
    attributes: frozenset[str]


@functools.lru_cache(maxsize=1024)
def names_in(code: CodeType) -> CodeNames:
    now: list[str] = []
    later: list[str] = []
    attributes = set(code.co_names)
    own: set[str] = set()
    for instruction in dis.get_instructions(code):
        # Past a jump target a class body may have skipped an assignment, and then reads the global.
        if instruction.is_jump_target:
            own.clear()
        if instruction.opname == "STORE_NAME":
            own.add(instruction.argval)
        elif instruction.opname in _LOADS and instruction.argval not in own:
            now.append(instruction.argval)
    for inner in code.co_consts:
        if isinstance(inner, str) and _QUERIES.intersection(code.co_names):
            now += [name for name in _AT_NAME.findall(inner) if name not in code.co_varnames]
        if isinstance(inner, CodeType):
            found = names_in(inner)
            is_function = inner.co_flags & inspect.CO_OPTIMIZED and not inner.co_name.endswith(("comp>", "<genexpr>"))
            (later if is_function else now).extend(found.now)
            later.extend(found.later)
            attributes |= found.attributes
    return CodeNames(tuple(dict.fromkeys(now)), tuple(dict.fromkeys(later)), frozenset(attributes))


def names_of_node(node: ast.stmt | ast.expr, flags: int = 0) -> CodeNames:
    """Python's own compiler settles the scopes, so no rule of them is repeated here."""
    statement = node if isinstance(node, ast.stmt) else ast.copy_location(ast.Expr(node), node)
    with warnings.catch_warnings(action="ignore"):
        flags |= ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
        return names_in(compile(ast.Module([statement], []), "<names>", "exec", flags, dont_inherit=True))


def annotation_names(tree: ast.AST) -> Iterator[str]:
    """Annotations may never be evaluated, yet TorchScript and `get_type_hints` look their names up."""
    for node in ast.walk(tree):
        annotation = getattr(node, "annotation", None) or getattr(node, "returns", None)
        if annotation is not None:
            yield from re.findall(r"(?<![\w.])[^\W\d]\w*", ast.unparse(annotation))


@dataclass
class Usage:
    reads: dict[str, set[str]] = field(default_factory=dict)
    """Each name that may be read before it is assigned, with the names that are certainly assigned by then."""
    required: set[str] = field(default_factory=set)
    """Those of them that the cell cannot have assigned in time."""
    assigned: set[str] = field(default_factory=set)
    """Certainly assigned once the cell has run."""
    stored: set[str] = field(default_factory=set)
    """Assigned anywhere at the top level."""
    of_functions: set[str] = field(default_factory=set)
    """Read by the functions and classes that the cell defines."""
    annotations: set[str] = field(default_factory=set)
    attributes: set[str] = field(default_factory=set)


def analyse(tree: ast.Module, flags: int = 0) -> Usage:
    flow = _Flow(flags)
    flow.visit_all(tree.body)
    return flow.finish(tree)


class _Flow(ast.NodeVisitor):
    """Follows the top level in the order that it runs. A function's globals count as read where its name is."""

    def __init__(self, flags: int) -> None:
        self._flags = flags
        self._usage = Usage()
        self._read_by_functions: set[str] = set()
        self._globals_of: dict[str, list[str]] = {}

    def finish(self, tree: ast.Module) -> Usage:
        usage = self._usage
        usage.required |= self._read_by_functions - usage.stored
        # A function that this cell never calls may be called by the group's next one.
        for name in self._globals_of:
            self._read(name, directly=False)
        usage.annotations = set(annotation_names(tree)) - usage.stored
        return usage

    def visit_all(self, nodes: Iterable[ast.AST | None]) -> None:
        for node in nodes:
            if node is not None:
                self.visit(node)

    def _read(self, name: str, directly: bool = True) -> None:
        usage = self._usage
        if directly and name not in usage.stored:
            usage.required.add(name)
        pending, seen = [name], {name}
        for current in pending:
            if current not in usage.assigned:
                if current in usage.reads:
                    usage.reads[current] &= usage.assigned
                else:
                    usage.reads[current] = set(usage.assigned)
                self._read_by_functions.add(current)
            pending += [other for other in self._globals_of.get(current, ()) if other not in seen]
            seen.update(pending)

    def _store(self, name: str | None) -> None:
        if name is not None:
            self._usage.assigned.add(name)
            self._usage.stored.add(name)

    def _either(self, *branches: Sequence[ast.AST | None]) -> None:
        """Afterwards only what every branch that can end has assigned is certain."""
        before = self._usage.assigned
        outcomes = []
        for branch in branches:
            self._usage.assigned = set(before)
            self.visit_all(branch)
            if not (branch and isinstance(branch[-1], ast.Raise)):
                outcomes.append(self._usage.assigned)
        self._usage.assigned = set.intersection(*outcomes) if outcomes else before

    def _scope(self, node: ast.stmt | ast.expr, defines: str | None = None) -> None:
        found = names_of_node(node, self._flags)
        self._usage.attributes |= found.attributes
        self._usage.of_functions.update(found.later)
        for name in found.now:
            self._read(name)
        self._store(defines)
        # A decorator may call what it is given, and so may whatever receives a lambda.
        if defines is None or getattr(node, "decorator_list", None):
            for name in found.later:
                self._read(name, directly=False)
        else:
            self._globals_of.setdefault(defines, []).extend(found.later)

    def _visit_definition(self, node: ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef) -> None:
        self._scope(node, node.name)

    def _visit_inner_scope(self, node: ast.expr) -> None:
        self._scope(node)

    visit_FunctionDef = visit_AsyncFunctionDef = visit_ClassDef = _visit_definition
    visit_Lambda = visit_ListComp = visit_SetComp = visit_DictComp = visit_GeneratorExp = _visit_inner_scope

    def visit_Name(self, node: ast.Name) -> None:
        if not isinstance(node.ctx, ast.Store):
            self._read(node.id)
        if not isinstance(node.ctx, ast.Load):
            self._store(node.id)

    def visit_Attribute(self, node: ast.Attribute) -> None:
        self._usage.attributes.add(node.attr)
        self.visit(node.value)

    def visit_Call(self, node: ast.Call) -> None:
        self.generic_visit(node)
        if isinstance(node.func, ast.Attribute) and node.func.attr in _QUERIES and node.args:
            for name in _AT_NAME.findall(ast.unparse(node.args[0])):
                self._read(name)

    def visit_alias(self, node: ast.alias) -> None:
        self._store(node.asname or node.name.partition(".")[0])

    def visit_Assign(self, node: ast.Assign) -> None:
        self.visit_all([node.value, *node.targets])

    def visit_NamedExpr(self, node: ast.NamedExpr) -> None:
        self.visit_all([node.value, node.target])

    def visit_AugAssign(self, node: ast.AugAssign) -> None:
        if isinstance(node.target, ast.Name):
            self._read(node.target.id)
        self.visit_all([node.value, node.target])

    def visit_AnnAssign(self, node: ast.AnnAssign) -> None:
        self.visit_all([node.value, node.annotation])
        if node.value is not None or not isinstance(node.target, ast.Name):
            self.visit(node.target)

    def visit_If(self, node: ast.If) -> None:
        self.visit(node.test)
        self._either(node.body, node.orelse)

    def visit_IfExp(self, node: ast.IfExp) -> None:
        self.visit(node.test)
        self._either([node.body], [node.orelse])

    def visit_BoolOp(self, node: ast.BoolOp) -> None:
        self.visit(node.values[0])
        self._either(node.values[1:], [])

    def visit_While(self, node: ast.While) -> None:
        self.visit(node.test)
        self._either(node.body, node.orelse, [])

    def _visit_for(self, node: ast.For | ast.AsyncFor) -> None:
        self.visit(node.iter)
        self._either([node.target, *node.body], node.orelse, [])

    visit_For = visit_AsyncFor = _visit_for

    def _visit_try(self, node: ast.Try | ast.TryStar) -> None:
        before = set(self._usage.assigned)
        self._either([*node.body, *node.orelse], *([handler] for handler in node.handlers))
        after, self._usage.assigned = self._usage.assigned, before
        self.visit_all(node.finalbody)
        self._usage.assigned |= after

    visit_Try = visit_TryStar = _visit_try

    def visit_ExceptHandler(self, node: ast.ExceptHandler) -> None:
        self.visit_all([node.type])
        self._store(node.name)
        self.visit_all(node.body)

    def visit_Match(self, node: ast.Match) -> None:
        self.visit(node.subject)
        self._either(*([case] for case in node.cases), [])

    def _visit_capture(self, node: ast.MatchAs | ast.MatchStar | ast.MatchMapping) -> None:
        self.generic_visit(node)
        self._store(node.rest if isinstance(node, ast.MatchMapping) else node.name)

    visit_MatchAs = visit_MatchStar = visit_MatchMapping = _visit_capture
