"""Which global names a piece of code reads before it assigns them."""

from __future__ import annotations

import ast
import contextlib
import dis
import functools
import inspect
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence, Set
from dataclasses import dataclass, field
from types import CodeType

from .computed import computed_names

_LOADS = {"LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS", "DELETE_GLOBAL"}


# pandas reads globals by name, as in frame.query("x > @limit").
_QUERIES = {"query", "eval"}
_AT_NAME = re.compile(r"(?<!\w)@([^\W\d]\w*)")


# These functions reach globals by a name that is in a text.
_BY_TEXT = {"eval", "exec", "globals", "vars", "locals", "dir", "get_ipython"}
_WORD = re.compile(r"(?<![\w.])[^\W\d]\w*")
_FIELD = re.compile(r"\{[^{}]*\}|\$\w+")
_MAGICS_THAT_RUN_CODE = {"time", "timeit", "prun", "capture", "debug", "lprun", "memit", "pinfo", "pinfo2"}
# Any other context manager may swallow an error, and so skip the rest of its block.
_NEVER_SWALLOW = {"open", "no_grad", "inference_mode", "enable_grad", "autocast"}
_MOVES = {"to", "cuda", "cpu"}


@dataclass(frozen=True)
class CodeNames:
    """The names and texts in a code object, and in all the code that is nested in it."""

    now: tuple[str, ...]
    """Globals read when the code runs, in class bodies and comprehensions too."""
    later: tuple[str, ...]
    """Globals read by the functions that the code defines."""
    attributes: frozenset[str]
    mentioned: frozenset[str]
    """The words in the texts of code that can look a global up by its name."""
    stores: frozenset[str]
    """The globals that the code assigns through `global`."""
    imports: frozenset[str]
    texts: frozenset[str]


@functools.lru_cache(maxsize=1024)
def names_in(code: CodeType) -> CodeNames:
    now: list[str] = []
    later: list[str] = []
    attributes = set(code.co_names)
    own: set[str] = set()
    stores: set[str] = set()
    imports: set[str] = set()
    for instruction in dis.get_instructions(code):
        # Past a jump target or in a handler, a class body may have skipped an assignment, and then reads the global.
        if instruction.is_jump_target or instruction.opname in ("PUSH_EXC_INFO", "DELETE_NAME"):
            own.clear()
        if instruction.opname == "STORE_NAME":
            own.add(instruction.argval)
        elif instruction.opname == "STORE_GLOBAL":
            stores.add(instruction.argval)
        elif instruction.opname == "IMPORT_NAME":
            imports.add(instruction.argval)
        elif instruction.opname in _LOADS and instruction.argval not in own:
            now.append(instruction.argval)
    mentioned = set(_words_in(code.co_consts)) if _BY_TEXT.intersection(now) else set()
    texts = {constant for constant in code.co_consts if isinstance(constant, str)}
    for inner in code.co_consts:
        if isinstance(inner, str) and _QUERIES.intersection(code.co_names):
            now += [name for name in _AT_NAME.findall(inner) if name not in code.co_varnames]
        if isinstance(inner, CodeType):
            found = names_in(inner)
            is_function = inner.co_flags & inspect.CO_OPTIMIZED and not inner.co_name.endswith(("comp>", "<genexpr>"))
            (later if is_function else now).extend(found.now)
            later.extend(found.later)
            attributes |= found.attributes
            mentioned |= found.mentioned
            stores |= found.stores
            imports |= found.imports
            texts |= found.texts
    unique = tuple(dict.fromkeys(now)), tuple(dict.fromkeys(later))
    return CodeNames(*unique, *map(frozenset, (attributes, mentioned, stores, imports, texts)))


def _words_in(constants: Iterable[object]) -> Iterator[str]:
    for constant in constants:
        if isinstance(constant, str):
            yield from _WORD.findall(constant)
        elif isinstance(constant, tuple | frozenset):
            yield from _words_in(constant)


def moved_by(statement: ast.AST) -> set[str]:
    """The names that only change their device in this statement, as in `x, y = x.to(device), y.cuda()`."""
    if not isinstance(statement, ast.Assign) or len(statement.targets) != 1:
        return set()
    target, value = statement.targets[0], statement.value
    both_are_tuples = isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple)
    moved = set()
    pairs = zip(vars(target)["elts"], vars(value)["elts"], strict=False) if both_are_tuples else [(target, value)]
    for name, source in pairs:
        methods = []
        while isinstance(source, ast.Call) and isinstance(source.func, ast.Attribute):
            methods.append(source.func.attr)
            source = source.func.value
        is_same = isinstance(name, ast.Name) and isinstance(source, ast.Name) and name.id == source.id
        if is_same and _MOVES.intersection(methods) and _MOVES | {"train", "eval"} >= set(methods):
            moved.add(ast.unparse(name))
    return moved


def names_of_node(node: ast.stmt | ast.expr, flags: int = 0) -> CodeNames:
    """The names in one statement or expression. Python's compiler settles the scopes, so their rules are not copied."""
    statement = node if isinstance(node, ast.stmt) else ast.copy_location(ast.Expr(node), node)
    with warnings.catch_warnings(action="ignore"):
        flags |= ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
        return names_in(compile(ast.Module([statement], []), "<names>", "exec", flags, dont_inherit=True))


def annotation_names(tree: ast.AST) -> Iterator[str]:
    """Annotations may never be evaluated, yet TorchScript and `get_type_hints` look their names up."""
    for node in ast.walk(tree):
        annotation = getattr(node, "annotation", None) or getattr(node, "returns", None)
        if annotation is not None:
            yield from _WORD.findall(ast.unparse(annotation))


@dataclass
class Usage:
    """What a cell's text does with global names: which it reads, assigns and deletes."""

    reads: dict[str, set[str]] = field(default_factory=dict)
    """Each name that may be read before it is assigned, with the names that are certainly assigned by then."""
    required: set[str] = field(default_factory=set)
    """The names in `reads` that the cell cannot have assigned in time."""
    assigned: set[str] = field(default_factory=set)
    """The names that are certainly assigned once the cell has run."""
    stored: set[str] = field(default_factory=set)
    """The names that are assigned anywhere at the top level."""
    of_functions: set[str] = field(default_factory=set)
    """The globals read by the functions and classes that the cell defines."""
    moved: set[str] = field(default_factory=set)
    """The names that are moved to another device somewhere at the top level."""
    imported_as: dict[str, str] = field(default_factory=dict)
    """The module behind each name that the cell's imports bind."""
    deleted: set[str] = field(default_factory=set)
    stored_by_functions: set[str] = field(default_factory=set)
    stores_unseen: bool = False
    """Whether the cell can assign names that its text does not show, as `exec` and `import *` do."""
    computed: set[str] = field(default_factory=set)
    """The start of each name that the cell may look up by a computed text. The empty text stands for any name."""
    annotations: set[str] = field(default_factory=set)
    attributes: set[str] = field(default_factory=set)
    texts: set[str] = field(default_factory=set)


def analyse(tree: ast.Module, flags: int = 0, called_from_outside: Set[str] = frozenset()) -> Usage:
    """`called_from_outside` are names that other code may call, whichever function the cell has given them."""
    flow = _Flow(flags, called_from_outside)
    flow.visit_all(tree.body)
    return flow.finish(tree)


class _Flow(ast.NodeVisitor):
    """Follows the top level in the order that it runs. A function's globals count as read where its name is."""

    def __init__(self, flags: int, called_from_outside: Set[str]) -> None:
        self._flags, self._called_from_outside = flags, called_from_outside
        self._usage = Usage()
        self._read_by_functions: set[str] = set()
        self._globals_of: dict[str, list[str]] = {}
        self._followed: set[str] = set()
        """The names read earlier on this path, when no more was assigned. Reading them again tells nothing new."""
        self._texts: list[str] = []
        self._reads_by_text = False
        self._mentioned: set[str] = set()

    def finish(self, tree: ast.Module) -> Usage:
        usage = self._usage
        usage.required |= self._read_by_functions - usage.stored
        if self._reads_by_text:
            usage.stores_unseen = True
            usage.reads.update((word, set()) for word in _words_in(self._texts))
        usage.reads.update((word, set()) for word in self._mentioned)
        # A function that this cell never calls may be called by the group's next one.
        for name in self._globals_of:
            self._read(name, directly=False)
        usage.texts.update(self._texts)
        usage.computed = set(computed_names(tree))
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
        pending = [name]
        for current in pending:
            if current in self._followed:
                continue
            self._followed.add(current)
            if current not in usage.assigned:
                if current in usage.reads:
                    usage.reads[current] &= usage.assigned
                else:
                    usage.reads[current] = set(usage.assigned)
                self._read_by_functions.add(current)
            pending += self._globals_of.get(current, ())

    def _store(self, name: str | None) -> None:
        if name is not None:
            self._usage.assigned.add(name)
            self._usage.stored.add(name)

    def _visit_branches(self, *branches: Sequence[ast.AST | None]) -> None:
        """Visits alternative branches. A name is then certain only if every branch that can end has assigned it."""
        before = self._usage.assigned
        outcomes = []
        for branch in branches:
            self._usage.assigned = set(before)
            self._followed = set()
            self.visit_all(branch)
            if not (branch and isinstance(branch[-1], ast.Raise)):
                outcomes.append(self._usage.assigned)
        self._usage.assigned = set.intersection(*outcomes) if outcomes else before
        self._followed = set()

    def _visit_scope(self, node: ast.stmt | ast.expr, defines: str | None = None) -> None:
        found = names_of_node(node, self._flags)
        self._usage.attributes |= found.attributes
        self._usage.of_functions.update(found.later)
        self._usage.stored_by_functions |= found.stores
        self._usage.stores_unseen |= not (_BY_TEXT - {"dir", "eval"}).isdisjoint(found.now + found.later)
        self._usage.texts |= found.texts
        self._mentioned |= found.mentioned
        for name in found.now:
            self._read(name)
        # A decorator may call what it is given, a base class or a metaclass may keep it, and so may whatever
        # receives a lambda.
        has_own_base = any(isinstance(base, ast.Name) for base in getattr(node, "bases", ()))
        is_handed_on = getattr(node, "decorator_list", None) or getattr(node, "keywords", None) or has_own_base
        if defines is not None:
            if defines in self._followed:
                self._followed = set()
            self._globals_of.setdefault(defines, []).extend(found.later)
            self._store(defines)
        # A redefined function may be called through the earlier one's callers, or in a loop's next round.
        if defines is None or is_handed_on or defines in self._usage.reads or defines in self._called_from_outside:
            for name in found.later:
                self._read(name, directly=False)

    def _visit_definition(self, node: ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef) -> None:
        self._visit_scope(node, node.name)

    def _visit_inner_scope(self, node: ast.expr) -> None:
        self._visit_scope(node)

    visit_FunctionDef = visit_AsyncFunctionDef = visit_ClassDef = _visit_definition
    visit_Lambda = visit_ListComp = visit_SetComp = visit_DictComp = visit_GeneratorExp = _visit_inner_scope

    def visit_Name(self, node: ast.Name) -> None:
        if not isinstance(node.ctx, ast.Store):
            self._reads_by_text |= node.id in _BY_TEXT - {"get_ipython"}
            self._read(node.id)
        if isinstance(node.ctx, ast.Del):
            self._usage.deleted.add(node.id)
        if not isinstance(node.ctx, ast.Load):
            self._store(node.id)

    def visit_Attribute(self, node: ast.Attribute) -> None:
        self._usage.attributes.add(node.attr)
        self.visit(node.value)

    def visit_Constant(self, node: ast.Constant) -> None:
        if isinstance(node.value, str):
            self._texts.append(node.value)
            self._mentioned.update(re.findall(r"__main__\.(\w+)", node.value))

    def visit_Compare(self, node: ast.Compare) -> None:
        self.visit_all([node.left, node.comparators[0]])
        if len(node.comparators) > 1:
            self._visit_branches(node.comparators[1:], [])

    def visit_Assert(self, node: ast.Assert) -> None:
        self.visit(node.test)
        if node.msg is not None:
            self._visit_branches([node.msg], [])

    def visit_Dict(self, node: ast.Dict) -> None:
        self.visit_all(part for pair in zip(node.keys, node.values, strict=True) for part in pair)

    def visit_Call(self, node: ast.Call) -> None:
        self.generic_visit(node)
        if isinstance(node.func, ast.Attribute) and node.func.attr in _QUERIES and node.args:
            for name in _AT_NAME.findall(ast.unparse(node.args[0])):
                self._read(name)
        match node.func:
            case ast.Attribute(value=ast.Call(func=ast.Name(id="get_ipython"))):
                self._visit_magic([str(argument.value) for argument in node.args if isinstance(argument, ast.Constant)])

    def _visit_magic(self, texts: list[str]) -> None:
        """`texts` is a magic's name, line and body, or a shell command."""
        runs_code = bool(texts) and texts[0] in _MAGICS_THAT_RUN_CODE
        self._usage.stores_unseen |= runs_code
        for word in _words_in(texts[1:] if runs_code else _FIELD.findall(" ".join(texts))):
            needed = set(self._read_by_functions)
            self._read(word, directly=False)
            # A word in a text need not be meant as a name.
            self._read_by_functions -= {word} - needed
        self._usage.attributes.update(re.findall(r"\.(\w+)", " ".join(texts)))
        if runs_code:
            for text in texts[1:]:
                with contextlib.suppress(SyntaxError):
                    self._usage.stored |= analyse(ast.parse(text)).stored

    def _visit_import(self, node: ast.Import | ast.ImportFrom) -> None:
        for alias in node.names:
            self._usage.stores_unseen |= alias.name == "*"
            self._store(name := alias.asname or alias.name.partition(".")[0])
            self._usage.imported_as[name] = ".".join(filter(None, [getattr(node, "module", ""), alias.name]))

    visit_Import = visit_ImportFrom = _visit_import

    def visit_Assign(self, node: ast.Assign) -> None:
        self._usage.moved |= moved_by(node)
        self.visit_all([node.value, *node.targets])

    def visit_NamedExpr(self, node: ast.NamedExpr) -> None:
        self.visit_all([node.value, node.target])

    def visit_AugAssign(self, node: ast.AugAssign) -> None:
        if isinstance(node.target, ast.Name):
            self._read(node.target.id)
            self.visit_all([node.value, node.target])
        else:
            self.visit_all([node.target, node.value])

    def visit_AnnAssign(self, node: ast.AnnAssign) -> None:
        self.visit_all([node.value])
        if node.value is not None or not isinstance(node.target, ast.Name):
            self.visit(node.target)
        self.visit(node.annotation)

    def _visit_with(self, node: ast.With | ast.AsyncWith) -> None:
        makers = [getattr(item.context_expr, "func", None) for item in node.items]
        self.visit(node.items[0])
        if all(getattr(maker, "attr", getattr(maker, "id", "")) in _NEVER_SWALLOW for maker in makers):
            self.visit_all([*node.items[1:], *node.body])
        else:
            self._visit_branches([*node.items[1:], *node.body], [])

    visit_With = visit_AsyncWith = _visit_with

    def visit_If(self, node: ast.If) -> None:
        self.visit(node.test)
        self._visit_branches(node.body, node.orelse)

    def visit_IfExp(self, node: ast.IfExp) -> None:
        self.visit(node.test)
        self._visit_branches([node.body], [node.orelse])

    def visit_BoolOp(self, node: ast.BoolOp) -> None:
        self.visit(node.values[0])
        self._visit_branches(node.values[1:], [])

    def visit_While(self, node: ast.While) -> None:
        self.visit(node.test)
        self._visit_branches(node.body, node.orelse, [])

    def _visit_for(self, node: ast.For | ast.AsyncFor) -> None:
        self.visit(node.iter)
        self._visit_branches([node.target, *node.body], node.orelse, [])

    visit_For = visit_AsyncFor = _visit_for

    def _visit_try(self, node: ast.Try | ast.TryStar) -> None:
        before = set(self._usage.assigned)
        self._visit_branches([*node.body, *node.orelse], *([handler] for handler in node.handlers))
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
        self._visit_branches(*([case] for case in node.cases), [])

    def _visit_capture(self, node: ast.MatchAs | ast.MatchStar | ast.MatchMapping) -> None:
        self.generic_visit(node)
        self._store(node.rest if isinstance(node, ast.MatchMapping) else node.name)

    visit_MatchAs = visit_MatchStar = visit_MatchMapping = _visit_capture
