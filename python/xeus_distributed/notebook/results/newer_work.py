"""Knows what the notebook has done to a name since a save of it was made, so that `recover` destroys none of that."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from ...common.free_names import free_name
from ...transfer import fingerprints
from ...transfer.graph import Graph, module_classes, optimizer_classes, tensor_classes
from ...transfer.references import SCALARS
from . import advice
from .kept_run import KeptRun

_ASIDE = "before_recover"
_MOST_READ = 4 << 20


class NewerWork:
    """Tells whether a notebook's value is newer than its save. It holds only labels and digests, and no values."""

    def __init__(self) -> None:
        self._pulled_by: dict[str, tuple[float, str]] = {}
        self._digests: dict[str, object] = {}
        """Of the notebook's values, when a run last left a save of the name or `recover` bound it."""

    def note_pulled(self, run: KeptRun) -> None:
        self._pulled_by.update(dict.fromkeys(run.trained & run.bound.keys(), (run.started_at, run.label)))

    def pulled_after(self, run: KeptRun, variables: Mapping[str, Any]) -> dict[str, str]:
        """The names that a later run has trained and pulled, each with that run's label."""
        return {
            name: label
            for name, (pulled_at, label) in self._pulled_by.items()
            if pulled_at > run.started_at and name in variables
        }

    def note_state(self, names: Iterable[str], variables: Mapping[str, Any]) -> None:
        self._digests.update((name, _digest_of(variables.get(name))) for name in names)

    def has_changed(self, name: str, value: Any) -> bool:
        return name in self._digests and self._digests[name] != _digest_of(value)

    def put_aside(
        self, replaced: Mapping[str, Any], doubtful: list[str], variables: Mapping[str, Any], namespace: dict[str, Any]
    ) -> Iterator[str]:
        """Keeps the `replaced` values under one name, if one is `doubtful` or has been worked on. Yields a line."""
        values = {name: value for name, value in replaced.items() if type(value) not in SCALARS}
        changed = [name for name, value in values.items() if self.has_changed(name, value)]
        trained = _trained_among({name: values[name] for name in values if name not in self._digests}, variables)
        if changed:
            why = f"The notebook had changed {advice.listed(changed)} since"
        elif trained:
            why = f"This kernel had trained {advice.listed(trained)}"
        elif doubtful:
            why = f"{advice.listed(doubtful)} may be only one rank's share"
        else:
            return
        namespace[target := free_name(_ASIDE, namespace)] = dict(replaced)
        yield f"{why}. What was replaced is in `{target}`."


def _trained_among(values: Mapping[str, Any], variables: Mapping[str, Any]) -> list[str]:
    """The names whose models have gradients or optimizer state, for a new kernel with no digest to compare."""
    graph = Graph(values)
    if not (models := graph.instances(module_classes())):
        return []
    stepped = {
        id(weight) for optimizer in Graph(variables).instances(optimizer_classes()) for weight in optimizer.state
    }
    holders = graph.holders_of(
        model
        for model in models
        if any(weight.grad is not None or id(weight) in stepped for _, weight in model.named_parameters())
    )
    return [name for name, value in values.items() if id(value) in holders]


def _digest_of(value: Any) -> object:
    """A cheap digest: weights are sampled, and of a large value only the models and optimizers are read."""
    graph = Graph({"": value})
    if graph.is_larger(value, _MOST_READ):
        value = graph.instances((*module_classes(), *optimizer_classes())) or len(graph.instances(tensor_classes()))
    return fingerprints.of(value, samples_weights=True, with_traces_of_use=False)
