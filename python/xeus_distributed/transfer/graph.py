"""What some variables hold, however deep and in whatever container."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Mapping
from typing import Any

from .. import _core
from . import paths
from .header import Path, Step
from .rebuild import main_namespace


def classes_named(*places: str) -> tuple[type, ...]:
    """The classes, such as "torch.nn.Module", whose modules have been imported."""
    found = (getattr(sys.modules.get(place.rpartition(".")[0]), place.rpartition(".")[2], None) for place in places)
    return tuple(cls for cls in found if isinstance(cls, type))


def module_classes() -> tuple[type, ...]:
    return classes_named("torch.nn.Module")


def optimizer_classes() -> tuple[type, ...]:
    return classes_named("torch.optim.Optimizer")


def tensor_classes() -> tuple[type, ...]:
    return classes_named("torch.Tensor")


class Graph:
    """The objects that some variables hold at one moment. It keeps them all alive, and runs none of their code.

    By default it ends at models, optimizers and tensors, so the models in it are the outermost ones.
    """

    def __init__(
        self, variables: Mapping[str, Any], leaves: tuple[type, ...] | None = None, left_out: Iterable[Any] = ()
    ) -> None:
        leaves = (*module_classes(), *optimizer_classes(), *tensor_classes()) if leaves is None else leaves
        self._variables = variables
        self._names = {id(value): name for name, value in reversed(list(variables.items()))}
        self._steps: dict[int, dict[Any, Step]] = {}
        self._graph = _core.ObjectGraph(list(variables.values()), leaves, [main_namespace(), *left_out])

    def __contains__(self, value: Any) -> bool:
        return value in self._graph

    def instances(self, kinds: tuple[type, ...], among: Iterable[Any] | None = None) -> list[Any]:
        """The objects of those classes that the values `among` hold, or else that any variable does."""
        return self._graph.instances(kinds, None if among is None else list(among))

    def holders_of(self, targets: Iterable[Any]) -> set[int]:
        """The ids of the targets that are in the graph, and of everything that holds one."""
        return self._graph.holders(list(targets))

    def is_larger(self, value: Any, limit: int) -> bool:
        """Whether a pickle of the value would exceed `limit` bytes, roughly and without models and optimizers."""
        if value not in self._graph:
            return isinstance(value, str) and len(value) > limit
        return self._graph.is_larger([value], limit, _size_of)

    def root_of(self, value: Any) -> Any:
        """The value of the first variable that holds the value, or None."""
        return self._graph.root_of(value)

    def texts(self, wanted: set[str] | None = None) -> dict[str, Any]:
        """Each text with the first object that holds it, which is None for a variable's own value."""
        return self._graph.texts(wanted)

    def hashes_of_texts(self) -> memoryview[int]:
        """The `hash()` of each text in the graph, sorted."""
        return memoryview(self._graph.hashes_of_texts()).cast("q")

    def path_to(self, value: Any) -> Path | None:
        """The path from the first variable that holds the value. None if some step on the way has no name."""
        way = self._graph.way_to(value)
        if not way:
            return None
        steps, holder = [], way[0]
        for part in way[1:]:
            # An object's `__dict__` and a closure's cells are on the way, and are no steps of their own.
            if (step := self._steps_from(holder).get(id(part))) is not None:
                steps.append(step)
                holder = part
        return (self._names[id(way[0])], tuple(steps)) if holder is value else None

    def paths_in(self, value: Any, kinds: tuple[type, ...]) -> list[tuple[Any, tuple[Step, ...]]]:
        """The objects of those classes that have a path from the value, each with its steps."""
        if isinstance(value, kinds):
            return [(value, ())]
        found = self.instances(kinds, [value])
        own = Graph({"": value}) if found else self
        return [(part, path[1]) for part in found if (path := own.path_to(part)) is not None]

    def path_to_text(self, text: str, holder: Any) -> Path | None:
        """`holder` is what `texts` gave for the text."""
        if holder is None:
            return next((name, ()) for name, value in self._variables.items() if type(value) is str and value == text)
        for owner in reversed(self._graph.way_to(holder)[-3:]):
            if (step := self._steps_from(owner).get(text)) is not None and (path := self.path_to(owner)) is not None:
                return path[0], (*path[1], step)
        return None

    def _steps_from(self, holder: Any) -> dict[Any, Step]:
        """The step to each of the holder's parts, by the part's id, or by the part itself if that is a text."""
        if id(holder) not in self._steps:
            parts = reversed(list(paths.parts_of(holder)))
            self._steps[id(holder)] = {part if type(part) is str else id(part): step for step, part in parts}
        return self._steps[id(holder)]


def _size_of(value: Any) -> int:
    kind = type(value)
    if issubclass(kind, tensor_classes()):
        is_plain = type(value.data) in tensor_classes() and not value.is_sparse
        try:
            # A view is pickled with all of the memory that it lies in.
            return int(value.untyped_storage().nbytes() if is_plain else value.numel() * value.element_size())
        except RuntimeError:
            return int(value.numel() * value.element_size())
    if issubclass(kind, classes_named("numpy.ndarray")):
        return int(value.nbytes)
    return 0 if issubclass(kind, (*module_classes(), *optimizer_classes())) else sys.getsizeof(value, 0)
