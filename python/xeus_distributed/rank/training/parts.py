"""The models and optimizers inside something that cannot be saved itself, such as a framework's trainer."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from ...transfer.graph import Graph, module_classes, optimizer_classes
from . import tensors


def has_state_dict(kind: type) -> bool:
    """torch's convention for what has training state."""
    return hasattr(kind, "state_dict") and hasattr(kind, "load_state_dict")


def in_values(graph: Graph, values: list[Any], is_saved: Callable[[Any], bool]) -> list[tuple[str, Any]]:
    """The parts that are not saved some other way, each with a name for it."""
    models = [model for model in graph.instances(module_classes(), values) if not is_saved(model)]
    optimizers = graph.instances(optimizer_classes(), values)
    of_models = graph.holders_of(graph.instances(module_classes(), values))
    # Schedulers and gradient scalers step, as optimizers do. A class of the user's own may be a callback with state.
    steppers = [
        part
        for part in graph.instances((object,), values)
        if has_state_dict(type(part)) and not isinstance(part, (*module_classes(), *optimizer_classes()))
        if (hasattr(type(part), "step") and id(part) not in of_models) or type(part).__module__ == "__main__"
    ]
    of_optimizers = graph.holders_of(optimizers)
    found = [(_name_of(graph, model, "model"), model) for model in outermost(_nearest_first(graph, models))]
    for part in (*_nearest_first(graph, optimizers), *_nearest_first(graph, steppers)):
        kind = "optimizer" if isinstance(part, optimizer_classes()) else "scheduler"
        if not hasattr(type(part), "step"):
            kind = type(part).__name__.lower()
        elif id(part) not in of_optimizers:
            kind = "scaler"
        if not is_saved(part):
            found.append((_name_of(graph, part, kind), part))
    return found


def outermost(models: Iterable[Any]) -> list[Any]:
    """As few of the models as have all of their parameters, and no mere wrappers."""
    sized = [(model, set(map(id, tensors.parameters_of(model)))) for model in models]
    sized.sort(key=lambda pair: (-len(pair[1]), sum(1 for _ in pair[0].named_modules())))
    chosen, covered = [], set[int]()
    for model, parameters in sized:
        if not parameters <= covered:
            chosen.append(model)
            covered |= parameters
    return chosen


def _nearest_first(graph: Graph, parts: list[Any]) -> list[Any]:
    return sorted(parts, key=lambda part: len(path[1]) if (path := graph.path_to(part)) else 1 << 30)


def _name_of(graph: Graph, part: Any, kind: str) -> str:
    path = graph.path_to(part)
    how, key = path[1][-1] if path and path[1] else ("", "")
    return key if how == "attribute" and key.isidentifier() and not key.startswith("_") else kind
