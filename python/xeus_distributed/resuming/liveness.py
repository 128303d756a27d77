"""Which variables one turn of a loop takes over from the turn before."""

from __future__ import annotations

import ast
from collections.abc import Iterable

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


class Liveness:
    """The names that a loop's turn reads and assigns. In doubt a name counts as read, so that its value is saved."""

    def __init__(self, loop: ast.For | ast.While) -> None:
        self.reads: set[str] = set()
        """The names that may be read before the turn has assigned them."""
        self.assigned: set[str] = set()
        head = [loop.iter, loop.target] if isinstance(loop, ast.For) else [loop.test]
        self._follow(loop.orelse, set(known := self._follow(head, set())))
        self._follow(loop.body, known)

    def _follow(self, nodes: Iterable[ast.AST | None], known: set[str]) -> set[str]:
        """`known` has the names that are certainly assigned, and gains those that the nodes certainly assign."""
        for node in nodes:
            match node:
                case None:
                    pass
                case ast.Name(id=name, ctx=ast.Load()):
                    self.reads.update({name} - known)
                case ast.Name(id=name):
                    self._assign(name, known)
                case ast.Assign():
                    self._follow([node.value, *node.targets], known)
                case ast.AnnAssign() | ast.NamedExpr():
                    self._follow([node.value, node.target] if node.value else [], known)
                case ast.AugAssign():
                    if isinstance(node.target, ast.Name):
                        self.reads.update({node.target.id} - known)
                    self._follow([node.value, node.target], known)
                case ast.If():
                    self._follow([node.test], known)
                    known |= self._follow(node.body, set(known)) & self._follow(node.orelse, set(known))
                case ast.For():
                    # A loop whose variables are used below it is expected to make a turn.
                    self._follow([node.iter, node.target, *node.body], known)
                    self._follow(node.orelse, set(known))
                case ast.While() | ast.Try() | ast.Match():
                    inner = set(known)
                    for part in ast.iter_child_nodes(node):
                        is_branch = isinstance(part, ast.ExceptHandler | ast.match_case)
                        self._follow([part], set(known) if is_branch else inner)
                case ast.alias():
                    self._assign((node.asname or node.name).partition(".")[0], known)
                case _ if isinstance(node, _DEFINITIONS + _COMPREHENSIONS):
                    self._follow_own_scope(node, known)
                case _:
                    if isinstance(node, ast.ExceptHandler | ast.MatchAs | ast.MatchStar) and node.name:
                        self._assign(node.name, known)
                    self._follow(ast.iter_child_nodes(node), known)
        return known

    def _assign(self, name: str, known: set[str]) -> None:
        self.assigned.add(name)
        known.add(name)

    def _follow_own_scope(self, node: ast.AST, known: set[str]) -> None:
        inner = list(ast.walk(node))
        own = {part.arg for part in inner if isinstance(part, ast.arg)}
        targets = (part.target for part in inner if isinstance(part, ast.comprehension))
        own.update(leaf.id for target in targets for leaf in ast.walk(target) if isinstance(leaf, ast.Name))
        outer = [node.generators[0].iter] if isinstance(node, _COMPREHENSIONS) else []
        outer += (default for part in inner if isinstance(part, ast.arguments) for default in part.defaults)
        self._follow(outer, known)
        self.reads |= (
            {part.id for part in inner if isinstance(part, ast.Name) and type(part.ctx) is ast.Load} - own - known
        )
        self.assigned.update(
            name for part in inner if isinstance(part, ast.Global | ast.Nonlocal) for name in part.names
        )
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            self._assign(node.name, known)
