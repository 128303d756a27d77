"""The user's variables at one moment, sorted by what they hold."""

from __future__ import annotations

import collections
import functools
import math
from collections.abc import Iterator
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from ...transfer import paths
from ...transfer.fingerprints import samples
from ...transfer.graph import Graph, classes_named, module_classes, optimizer_classes, tensor_classes
from ...transfer.regions import LARGE
from . import tensors
from .calls import SMALL, Scope
from .stepped import Shapes, Stepped

_MANY_PARTS = 1000


class Variable(NamedTuple):
    name: str
    value: Any
    code: CodeType | None
    """The function whose variable this is, or None for a global."""


class Variables:
    """Sorts variables into those that hold training, and the candidates, which are saved only if they have changed.

    A variable holds training if a model, an optimizer or a stepped tensor can be reached from it.
    """

    def __init__(self, scopes: list[Scope], stepped: Stepped) -> None:
        self._stepped = stepped
        self.stepped = stepped.tensors()
        roots, self._scope_of_root = {}, dict[int, int]()
        for number, scope in enumerate(scopes):
            for name, value in scope.variables.items():
                roots[name if scope.code is None else f"{name}@{number}"] = value
                self._scope_of_root.setdefault(id(value), number)
        self.graph = graph = Graph(roots)
        self.models = graph.instances(module_classes())
        self._holding = graph.holders_of([*self.models, *graph.instances(optimizer_classes()), *self._views()])
        self.holders: list[Variable] = []
        self.candidates: list[Variable] = []
        self.large: list[Variable] = []
        """What would be candidates but for their size."""
        for number, scope in enumerate(scopes):
            self._sort(number, scope)

    def _sort(self, number: int, scope: Scope) -> None:
        outer_models = self.graph.instances(module_classes(), (holder.value for holder in self.holders))
        outer_tensors = {id(tensor) for model in outer_models for tensor in _tensors_in(model)}
        for name, value in scope.variables.items():
            # A method has no state of its own.
            root = self.graph.root_of(value.__self__ if type(value) is MethodType and number else value)
            if issubclass(type(value), type | ModuleType) or (
                root is not None and self._scope_of_root[id(root)] < number
            ):
                continue
            if id(value) not in self._holding:
                if scope.trains and (type(value) is not FunctionType or _has_own_variables(value)):
                    kind = self.candidates if self._may_be_saved(value) else self.large
                    kind.append(Variable(name, value, scope.code))
            elif scope.code is None or not outer_tensors.issuperset(map(id, _tensors_in(value))):
                self.holders.append(Variable(name, value, scope.code))

    def sample_of(self, value: Any) -> int:
        """Without optimizers' state: a checkpoint that was loaded shares that, and so changes at every step."""
        return samples.of_value(value, self.graph, self._optimizers_state)

    def has_optimizers_state(self, value: Any) -> bool:
        return not self._optimizers_state.isdisjoint(map(id, self.graph.instances(tensor_classes(), [value])))

    @functools.cached_property
    def _optimizers_state(self) -> set[int]:
        states = [optimizer.state for optimizer in self._stepped.optimizers()]
        held = Graph({"": [list(state.values()) for state in states]}).instances(tensor_classes())
        memory = {id(storage): storage for storage in map(tensors.storage_of, held) if storage is not None}
        checkpoints = [found.value for found in self.candidates if self.is_copy_of_weights(found.value)]
        inside = self.graph.instances(tensor_classes(), checkpoints)
        return {id(tensor) for tensor in inside if id(tensors.storage_of(tensor)) in memory}

    def holds_training(self, value: Any) -> bool:
        return id(value) in self._holding

    @functools.cached_property
    def _shaped_like_weights(self) -> list[Any]:
        shapes = set().union(*self._stepped.shapes_of_sets.values()) | self._flat_shapes
        arrays = self.graph.instances(classes_named("numpy.ndarray"))
        return [array for array in arrays if array.shape in shapes] + [
            tensor
            for tensor in self.graph.instances(tensor_classes())
            if not tensor.is_nested and tensors.shape_of(tensor) in shapes and tensor.grad_fn is None
        ]

    @functools.cached_property
    def _flat_shapes(self) -> set[tuple[int, ...]]:
        """Weights are also kept as one long vector."""
        sets = self._stepped.shapes_of_sets.values()
        return {(sum(count * math.prod(shape) for shape, count in shapes.items()),) for shapes in sets}

    @functools.cached_property
    def _holding_weights(self) -> set[int]:
        return self.graph.holders_of(self._shaped_like_weights)

    def _views(self) -> Iterator[Any]:
        """The stepped tensors, and those that share their memory, as a state dict's do."""
        yield from self.stepped
        memory = {id(storage): storage for storage in map(tensors.storage_of, self.stepped) if storage is not None}
        for tensor in self._shaped_like_weights:
            if isinstance(tensor, tensor_classes()) and id(tensors.storage_of(tensor)) in memory:
                yield tensor

    def _shapes_in(self, value: Any) -> Shapes:
        if id(value) not in self._holding_weights:
            return Shapes()
        held = self.graph.instances((*tensor_classes(), *classes_named("numpy.ndarray")), [value])
        return Shapes(tuple(part.shape) for part in held if id(part) in self._holding_weights)

    def is_copy_of_weights(self, value: Any) -> bool:
        """Whether the value has a tensor for each one of some optimizer or model, as a moving average has."""
        shapes = self._shapes_in(value)
        if not shapes:
            return False
        # A batch or a bias could pass for a model of one tensor, and are far more common.
        is_flat = any(shape[0] > _MANY_PARTS for shape in self._flat_shapes & shapes.keys())
        return is_flat or any(wanted.total() > 1 and wanted <= shapes for wanted in self._sets_of_shapes)

    @functools.cached_property
    def _sets_of_shapes(self) -> list[Shapes]:
        of_models = (
            Shapes(tensors.shape_of(part) for part in tensors.parameters_of(model) if part in self._stepped)
            for model in self.models
        )
        return list({frozenset(shapes.items()): shapes for shapes in of_models}.values()) + list(
            self._stepped.shapes_of_sets.values()
        )

    def may_hold_weights(self, value: Any) -> bool:
        """Rows of a data set may have a weight's shape too, and there are far more of them."""
        return 0 < self._shapes_in(value).total() <= len(self.stepped) or self.is_copy_of_weights(value)

    def _may_be_saved(self, value: Any) -> bool:
        return not self.graph.is_larger(value, SMALL) or self.may_hold_weights(value)

    def large_parts(self) -> list[Any]:
        """The smallest large values inside the holders and outside their models, such as a trainer's data set."""
        found, seen = [], set[int]()
        pending = [holder.value for holder in self.holders]
        while pending:
            value = pending.pop()
            if id(value) in seen or isinstance(value, (*module_classes(), *optimizer_classes())):
                continue
            seen.add(id(value))
            inner = (
                [part for _, part in paths.parts_of(value) if part in self.graph]
                if self._is_pickled_as_parts(value)
                else []
            )
            inner = [part for part in inner if id(part) in self._holding or self.graph.is_larger(part, LARGE)]
            pending += inner
            if not inner and id(value) not in self._holding and not self.may_hold_weights(value):
                found.append(value)
        return found

    def _is_pickled_as_parts(self, value: Any) -> bool:
        """Whether the value is pickled as its parts, so that one of those can be left out."""
        kind = type(value)
        if id(value) in self._holding:
            return not issubclass(kind, tensor_classes())
        if kind in (list, tuple, dict, collections.OrderedDict):
            return len(value) < _MANY_PARTS
        methods = ("__reduce_ex__", "__reduce__", "__getstate__")
        return not issubclass(kind, list | tuple | dict) and all(
            getattr(kind, name) is getattr(object, name) for name in methods
        )


def _has_own_variables(function: FunctionType) -> bool:
    return function.__closure__ is not None and function.__globals__.get("__name__") == "__main__"


def _tensors_in(value: Any) -> list[Any]:
    """A model's parameters and buffers. Any other value stands for itself."""
    if not issubclass(type(value), module_classes()):
        return [value]
    return [*tensors.parameters_of(value), *(buffer for _, buffer in value.named_buffers())]
