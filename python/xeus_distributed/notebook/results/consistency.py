"""Leaves the notebook consistent once `recover` has replaced some of its variables."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from ...common import notices
from ...transfer import paths, weights
from ...transfer.graph import Graph, classes_named, module_classes, optimizer_classes, tensor_classes
from ...transfer.header import Path

Places = Mapping[Path, Mapping[str, Any]]
"""Saved weights, by the way to their model inside a variable that was not saved, such as a split cell's trainer."""


def restore(
    replaced: Mapping[str, Any],
    bound: Mapping[str, Any],
    variables: Mapping[str, Any],
    places: Places,
) -> Iterator[str]:
    """Points optimizers at the recovered weights if no model still has their old ones. Yields the lines to show.

    `replaced` has the earlier values of the `bound` names, and `variables` are the notebook's as they are now.
    """
    # The old weights are held to the end, since filling in may free them and their ids are still in use.
    old_weights = {name: _weights_in(old) for name, old in replaced.items()}
    successors = {
        id(old): (name, new)
        for name in replaced
        for old, new in _pairs_of_weights(old_weights[name], _weights_in(bound[name]))
    }
    others = {name: value for name, value in variables.items() if name not in bound and not name.startswith("_")}
    yield from _fill_in(places, bound, others)
    if not successors:
        return
    graph = Graph(others)
    yield from _pass_on_optimizers(replaced, bound, graph, others)
    graph = Graph(others)
    holding = _handles_of_hooks(replaced, graph)
    still_held = set()
    for holder in graph.instances((*module_classes(), *tensor_classes())):
        held = [id(weight) for weight in _weights_of(holder).values() if id(weight) in successors]
        still_held.update(held)
        for name in {successors[address][0] for address in held}:
            holding.setdefault(name, []).append(holder)
    moved = []
    for optimizer in graph.instances(optimizer_classes()):
        stepped = {id(weight) for group in optimizer.param_groups for weight in group["params"]} & successors.keys()
        if orphans := stepped - still_held:
            _replace_weights(optimizer, {address: successors[address][1] for address in orphans})
            moved.append(optimizer)
        for name in {successors[address][0] for address in stepped & still_held}:
            holding[name].append(optimizer)
    if names := _names_holding(moved, graph, others):
        verb = "steps" if len(names) == 1 else "step"
        yield f"{notices.quoted(names)} now {verb} the recovered weights, from the state that the notebook had."
    for name, holders in holding.items():
        names = _names_holding(holders, graph, others)
        verb, them = ("holds", "it") if len(names) == 1 else ("hold", "them")
        yield f"{notices.quoted(names)} still {verb} the `{name}` from before; create {them} again."


def _fill_in(places: Places, bound: Mapping[str, Any], others: Mapping[str, Any]) -> Iterator[str]:
    """Loads recovered weights into the models inside variables that were not saved.

    A model that a further variable holds may be newer work, as a later fold's is, so it is only reported.
    """
    recovered = {id(weight) for value in bound.values() for weight in _weights_in(value).values()} if places else set()
    for path, tensors in places.items():
        try:
            model, place = paths.follow(others, path), paths.text_of(path)
        except LookupError:
            continue
        if not isinstance(model, module_classes()) or recovered.isdisjoint(map(id, tensors.values())):
            continue
        if further := [name for name in _names_holding([model], Graph(others), others) if name != path[0]]:
            yield f"`{place}` does not get the recovered weights, since it is in {notices.quoted(further)} too."
        elif weights.put_into(model, tensors):
            yield f"`{place}` has the recovered weights too."
        else:
            yield f"`{place}` is another model than the one that was trained, and stays."


def _pass_on_optimizers(
    replaced: Mapping[str, Any], bound: Mapping[str, Any], graph: Graph, others: Mapping[str, Any]
) -> Iterator[str]:
    """Gives the recovered optimizers to the objects that hold the replaced ones.

    A scheduler that the cell never used is not in the save, and would go on setting the old optimizer's rate.
    """
    successors = {}
    for name, old in replaced.items():
        new = {steps: found for found, steps in Graph({"": bound[name]}).paths_in(bound[name], optimizer_classes())}
        for optimizer, steps in Graph({"": old}).paths_in(old, optimizer_classes()):
            if new.get(steps, optimizer) is not optimizer:
                successors[id(optimizer)] = new[steps]
    of_models = graph.holders_of(graph.instances(module_classes()))
    of_optimizers = graph.holders_of(found for found in graph.instances(optimizer_classes()) if id(found) in successors)
    holders = of_optimizers - of_models - successors.keys()
    changed = []
    if holders:
        for holder in graph.instances((object,)):
            if id(holder) not in holders:
                continue
            attributes = getattr(holder, "__dict__", {})
            for key in [key for key, value in attributes.items() if id(value) in successors]:
                attributes[key] = successors[id(attributes[key])]
                changed.append(holder)
    if names := _names_holding(changed, graph, others):
        yield f"{notices.quoted(names)} now {'has' if len(names) == 1 else 'have'} the recovered optimizer."


def _handles_of_hooks(replaced: Mapping[str, Any], graph: Graph) -> dict[str, list[Any]]:
    """The handles of hooks on each replaced value. Removing one would leave the hook on the recovered model."""
    handles = graph.instances(classes_named("torch.utils.hooks.RemovableHandle"))
    insides = {name: Graph({name: old}, leaves=tensor_classes()) for name, old in replaced.items()} if handles else {}
    found = {
        name: [handle for handle in handles if (table := handle.hooks_dict_ref()) and table in inside]
        for name, inside in insides.items()
    }
    return {name: its_handles for name, its_handles in found.items() if its_handles}


def _weights_of(holder: Any) -> dict[str, Any]:
    if isinstance(holder, module_classes()):
        return dict(holder.named_parameters(remove_duplicate=False))  # type: ignore[attr-defined]
    return {"": holder} if holder.requires_grad and holder.is_leaf else {}


def _weights_in(value: Any) -> dict[Any, Any]:
    """The weights inside a value, by their places in it."""
    holders = Graph({"": value}).paths_in(value, (*module_classes(), *tensor_classes()))
    return {(steps, name): weight for holder, steps in holders for name, weight in _weights_of(holder).items()}


def _pairs_of_weights(old: dict[Any, Any], new: dict[Any, Any]) -> Iterator[tuple[Any, Any]]:
    """An old weight whose place has nothing of its shape now is paired with None."""
    kept = set(map(id, new.values()))
    for place, weight in old.items():
        if id(weight) not in kept:
            successor = new.get(place)
            yield weight, successor if successor is not None and successor.shape == weight.shape else None


def _replace_weights(optimizer: Any, successors: Mapping[int, Any]) -> None:
    for group in optimizer.param_groups:
        for position, weight in enumerate(group["params"]):
            if (successor := successors.get(id(weight))) is not None:
                group["params"][position] = successor
                if weight in optimizer.state:
                    optimizer.state[successor] = optimizer.state.pop(weight)


def _names_holding(parts: list[Any], graph: Graph, variables: Mapping[str, Any]) -> list[str]:
    holders = graph.holders_of(parts)
    return [name for name, value in variables.items() if id(value) in holders]
