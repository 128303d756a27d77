"""Puts a save together: the names that were asked for, and every variable that belongs to the training."""

from __future__ import annotations

import builtins
import contextlib
import gc
import pickle
import sys
from collections.abc import Callable, Mapping
from typing import Any

from ... import _core
from ...common import notices
from ...common.cell_format import ForPacking
from ...common.free_names import RECOVERED, free_name
from ...common.kinds import instance_of
from ...transfer import fingerprints, weights
from ...transfer.fingerprints import samples
from ...transfer.frameworks import keras_weights
from ...transfer.graph import module_classes, optimizer_classes
from ...transfer.header import WEIGHTS
from ...transfer.loans import frozen
from ...transfer.partial_state import PartialStateError
from ...transfer.way_back import WayBack
from .. import frameworks, gpu_work
from ..training import parts, tensors
from ..training.trained import Trained
from ..training.variables import Variable, Variables
from . import plain_data
from .packing import Packing
from .references import References


class Savable:
    """The contents of one save: as much of a rank's work as can be pickled, in a form that any later kernel can open.

    It describes the values at one moment, so each save needs a new one.
    """

    def __init__(
        self,
        values: Mapping[str, Any],
        asked: list[str],
        cell: ForPacking,
        cell_text: str,
        still_working: Callable[[], None],
    ) -> None:
        way_back = WayBack(outlives_notebook=True)
        way_back.has_lost_gpu = bool(gpu_work.failure())
        self.packing = Packing(values, cell, way_back)
        self._asked, self._cell, self._still_working = asked, cell, still_working
        self._cell_text = cell_text
        self.names: list[str] = []
        self.small_names: list[str] = []
        self._of_functions: list[str] = []
        self._state_dicts: list[str] = []
        self._copies_of_weights: list[str] = []
        self._changed_small: list[str] = []
        self._remarks: list[str] = []
        self.unpulled: list[str] | None = None
        """In a cell that succeeded, the trained names that no pull covers."""
        self._has_partial_state = False
        self._changed: list[Any] = []
        self._trained: Trained | None = None
        self._variables: Variables | None = None
        self._references: References | None = None

    @property
    def has_training(self) -> bool:
        return self._trained is not None

    def add_asked(self) -> None:
        for name in self._asked:
            self._add(name)

    def add_training(self, trained: Trained, prefers_ended: bool = False) -> None:
        """Adds the names that were asked for too."""
        self._trained, self._variables = trained, (variables := trained.variables(prefers_ended))
        self.packing.way_back.drops_gradients = True
        shared = {name for name in self.packing.values if name in trained.of_notebook} - set(self._cell["assigned"])
        self._references = References(variables, trained.baseline, shared, self.packing.way_back)
        self._references.add_large_parts(self.packing.values[name] for name in self._asked)
        self.add_asked()
        for holder in self._unasked(variables.holders):
            self._add(self._name_for(holder))
        self._add_unreached(variables, trained)
        for candidate in self._unasked(variables.candidates):
            self._add_if_changed(candidate, variables, trained)
        for variable in self._unasked(trained.baseline.changed_large_values(variables, trained.of_notebook)):
            self._add_large(variable, variables)
        self._changed = [*variables.stepped, *trained.baseline.changed_weights(variables.models)]

    def _unasked(self, variables: list[Variable]) -> list[Variable]:
        return [variable for variable in variables if variable.code is not None or variable.name not in self._asked]

    def _name_for(self, variable: Variable, is_part: bool = False) -> str:
        values = self.packing.values
        if variable.code is None and not is_part:
            return variable.name
        is_free = values.get(variable.name) is None and variable.name not in (*self._asked, "self", *vars(builtins))
        is_free &= variable.name not in self.small_names
        name = variable.name if is_free else free_name(RECOVERED + variable.name, values)
        values[name] = variable.value
        self._of_functions.append(name)
        return name

    def _add(self, name: str, is_quiet: bool = False) -> None:
        packing = self.packing
        try:
            self._remarks += packing.leave_out_process_parts(name)
            packing.measure(packing.values[name])
            self.names.append(name)
        except Exception as error:
            # A reducer refuses what belongs to its process, or is only a piece. Its state dict would be no better.
            is_refused = isinstance(error, pickle.PicklingError)
            has_parts = not issubclass(type(packing.values[name]), (*module_classes(), *optimizer_classes()))
            if not is_refused and self._add_state_dict(name):
                return
            if isinstance(error, PartialStateError):
                self._has_partial_state, is_quiet = True, False
            if name in self._asked or not (is_quiet or (is_refused and has_parts)):
                self._remarks.append(f"`{name}` was not saved ({type(error).__name__}: {error})")
        finally:
            self._still_working()

    def _add_state_dict(self, name: str) -> bool:
        value = self.packing.values[name]
        try:
            if frameworks.load("partial_values").lacks_whole_state_dict(value):
                return False
            state = weights.of(value) if issubclass(type(value), module_classes()) else value.state_dict()
            self.packing.measure(state)
        except Exception:
            # The value has no state dict that can be pickled, and the caller deals with the value's own error.
            return False
        self.packing.values[name] = state
        self.names.append(name)
        self._state_dicts.append(name)
        return True

    def _add_unreached(self, variables: Variables, trained: Trained) -> None:
        """Adds the models and optimizers that the saved variables' pickles lack, as those of a trainer."""
        reached: set[int] = set()

        def note_reached(names: list[str]) -> None:
            for name in names:
                findings = self.packing.measure(self.packing.values[name]).findings
                reached.update(findings.modules_and_optimizers, findings.storages)

        def is_saved(part: Any) -> bool:
            if issubclass(type(part), module_classes()) and id(part) not in reached:
                return all(id(parameter) in in_models for parameter in tensors.parameters_of(part))
            return id(part) in reached or id(part) in by_name

        def add(name: str, part: Any, is_quiet: bool = False) -> None:
            count = len(self.names)
            self._add(self._name_for(Variable(name, part, None), is_part=True), is_quiet)
            note_reached(self.names[count:])
            reached.add(id(part))

        note_reached(self.names)
        by_name = {id(variable.value) for variable in (*variables.holders, *variables.candidates)}
        saved_models = [model for model in variables.models if id(model) in reached or id(model) in by_name]
        in_models = {id(parameter) for model in saved_models for parameter in tensors.parameters_of(model)}
        graph = variables.graph
        if unsaved := [
            part for part in graph.instances((*module_classes(), *optimizer_classes())) if not is_saved(part)
        ]:
            lacking = graph.holders_of(unsaved)
            values = [holder.value for holder in variables.holders if id(holder.value) in lacking]
            for name, part in parts.in_values(graph, values, is_saved):
                # Beside partial state, a model that this rank has not stepped may be another rank's stage.
                is_idle = self._has_partial_state and _is_unstepped_model(part, trained)
                if not (is_saved(part) or is_idle or self._is_wrapper_of_saved(part, reached)):
                    add(name, part)
        in_models.update(id(parameter) for model in variables.models for parameter in tensors.parameters_of(model))
        nameless = {id(tensor) for tensor in variables.stepped if id(tensor) not in in_models and tensor not in graph}
        for model in _models_with(nameless - reached):
            if id(model) not in reached:
                add("model", model)
        for optimizer in trained.stepped.optimizers():
            if not is_saved(optimizer):
                add("optimizer", optimizer, is_quiet=True)
        for tensor in variables.stepped:
            if tensor in graph and id(tensor) not in in_models and not tensors.is_among(tensor, reached):
                add("weights", tensor)

    def _is_wrapper_of_saved(self, part: Any, reached: set[int]) -> bool:
        """A framework's wrapper is pickled as what it wraps."""
        # A part that cannot be pickled counts as no wrapper, so the caller tries to add it and meets the error.
        with contextlib.suppress(Exception), notices.discarded():
            inner = self.packing.measure(part).findings.modules_and_optimizers - {id(part)}
            return issubclass(type(part), optimizer_classes()) and bool(inner) and inner <= reached
        return False

    def _add_if_changed(self, candidate: Variable, variables: Variables, trained: Trained) -> None:
        """Data that the cell set up counts as changed, or the notebook would keep an earlier run's `best_loss`."""
        name, value = candidate.name, candidate.value
        is_copy = variables.is_copy_of_weights(value)
        if is_copy and trained.baseline.is_loaded_checkpoint(candidate, variables):
            return
        has_changed = trained.baseline.has_changed(candidate)
        is_cells_own = candidate.code is None and name in self._cell["assigned"] and name not in trained.of_notebook
        is_functions_own = candidate.code is not None and name not in self.packing.values
        is_set_up = (is_cells_own or is_functions_own) and (is_copy or plain_data.is_numbers(value))
        is_set_up = is_set_up or (is_cells_own and plain_data.is_plain(value, self._cell_text))
        if has_changed or is_set_up or parts.has_state_dict(type(value)):
            self._add_along(candidate, is_copy, has_changed)
        elif type(value).__module__ == "__main__":
            self._remark_if_unpicklable(candidate)

    def _remark_if_unpicklable(self, variable: Variable) -> None:
        """Whether such an object has changed cannot be told, and a logger with an open file may hold the history."""
        try:
            with notices.discarded():
                self.packing.measure(variable.value)
        except Exception as error:
            self._remarks.append(f"`{variable.name}` was not saved ({type(error).__name__}: {error})")

    def _add_large(self, variable: Variable, variables: Variables) -> None:
        limit = max(samples.LARGE_STATE, sum(map(tensors.size_of, variables.stepped)))
        if variables.graph.is_larger(variable.value, limit):
            why = f"it is over {_core.format_bytes(limit)}; pull= gets it saved"
            self._remarks.append(f"`{variable.name}` was not saved, although the training changed it ({why})")
        else:
            self._add_along(variable, is_copy=False, has_changed=True)

    def _add_along(self, variable: Variable, is_copy: bool, has_changed: bool) -> None:
        try:
            with notices.discarded():
                is_sharded = bool(self.packing.measure(variable.value).findings.shards)
        except Exception:
            # Open files, bars and the like change at every step, and are no part of the training.
            return
        if is_copy or not is_sharded:
            names = self.names if is_copy else self.small_names
            changed_names = self._copies_of_weights if is_copy else self._changed_small
            name = self._name_for(variable)
            names.append(name)
            if has_changed:
                changed_names.append(name)

    def holding(self, changed: list[Any], pulled: set[int]) -> list[str]:
        """The names that hold one of those tensors, or a changed copy of weights, outside the `pulled` storages."""
        storages = [(tensor, tensors.storage_of(tensor)) for tensor in changed if not tensors.is_among(tensor, pulled)]
        keys = {id(part) for pair in storages for part in pair}
        found = []
        for name in self.names:
            held = self.packing.measure(self.packing.values[name]).findings.storages
            if not keys.isdisjoint(held) or (name in self._copies_of_weights and not (held and held <= pulled)):
                found.append(name)
        return found

    def has_changed_copy_of_weights(self) -> bool:
        """Whether some tensors follow the stepped ones without being stepped, as a moving average does."""
        stepped = set(map(id, self._variables.stepped if self._variables else ()))
        parameters = (tensor for tensor in self._changed if instance_of(tensor, "torch.nn", "Parameter"))
        return bool(self._copies_of_weights) or any(id(parameter) not in stepped for parameter in parameters)

    def storages_in(self, names: list[str]) -> set[int]:
        saved = (self.packing.values[name] for name in names if name in self.names)
        return set().union(*(self.packing.measure(value).findings.storages for value in saved))

    def without_optimizers(self, names: list[str]) -> list[str]:
        """For a message: an optimizer or a scheduler goes without saying beside its model."""
        assert self._variables is not None
        graph = self._variables.graph
        companions = graph.holders_of(graph.instances(optimizer_classes())) - graph.holders_of(self._variables.models)
        return [name for name in names if id(self.packing.values[name]) not in companions] or names

    def note_changes(self) -> None:
        """Records in `trained` what has changed, since a group's later saves have to include it too."""
        assert self._trained is not None
        self._trained.stepped.add_unsaved([tensor for tensor in self._changed if tensor not in self._trained.stepped])
        self._trained.baseline.keep_as_changed(set(self.small_names + self.names) - set(self._of_functions))

    def complete(self, entry: _core.Entry) -> None:
        """Chooses what goes into the parcel, and describes that in `entry`."""
        packing = self.packing
        packing.choose_for_save(self.names, self.small_names, self._variables)
        if self._references is not None and self._variables is not None:
            whole = {name for name in self._asked if name in self.names}
            whole = {name for name in whole if not self._variables.holds_training(packing.values[name])}
            self._references.add_texts(packing.chosen(), whole, packing.findings(), self._cell_text)
            packing.header = packing.header._replace(references=self._references.found)
            if not packing.is_sharded:
                packing.unscanned[WEIGHTS] = self._bare_weights(self._variables)
        generators = sys.modules.get("xeus_distributed.state.generators")
        packing.header = packing.header._replace(
            of_functions=self._of_functions,
            state_dicts=self._state_dicts,
            rebound=[name for name in self.small_names if self._may_be_a_share(name)],
            generators=generators.states_in_rank() if generators is not None and entry.step else {},
        )
        entry.names, entry.small_names, entry.remarks = self.names, self.small_names, self._remarks
        entry.asked = [name for name in self.names if name in self._asked]
        entry.gathered = (
            self.names if entry.is_of_trial else [name for name in self.names if name in self._cell["gather"]]
        )
        entry.is_sharded = packing.is_sharded
        if entry.is_sharded:
            entry.unsharded = [name for name in self.names if not packing.measure(packing.values[name]).findings.shards]
        trained = set(self.holding(self._changed, set()))
        for name in entry.asked:
            if entry.step and not packing.measure(packing.values[name]).findings.modules_and_optimizers:
                trained.add(name)
        entry.trained = [name for name in self.names if name in trained]
        if self.unpulled is not None:
            entry.trained, entry.asked = self.unpulled, []
        entry.changed = self._changed_small
        if self._trained is not None and not packing.is_sharded:
            entry.first_weights, entry.weights = self._trained.stepped.digests_of_weights()
        if self._variables is not None and entry.ranks > 1:
            entry.digests = self._digests(self._variables)

    def _digests(self, variables: Variables) -> dict[str, int]:
        """For what has changed without a step, and so may differ between ranks that train one model."""
        digests = {}
        for name in (*self._copies_of_weights, *self._changed_small):
            value = self.packing.values[name]
            # Two ranks' loaders differ only in their samplers' settings.
            if name in self._changed_small and self._may_be_a_share(name):
                digests[name] = _core.hash_bytes(fingerprints.of(value).contents)
            elif not self.packing.measure(value).findings.shards:
                digests[name] = samples.of_value(value, variables.graph)
        return digests

    def _may_be_a_share(self, name: str) -> bool:
        """Whether the value may belong to this rank alone, as a loader does."""
        return name in self._cell["assigned"] and not plain_data.is_history(self.packing.values[name])

    def _bare_weights(self, variables: Variables) -> dict[Any, dict[str, Any]]:
        """Each saved model's weights, by the name and the path that lead to the model.

        The pickle has the tensors anyway, so this adds only their names. Only Keras's go twice, since it archives them.
        """
        found = {}
        for name in self.names:
            findings = self.packing.measure(value := self.packing.values[name]).findings
            for model, steps in variables.graph.paths_in(value, module_classes()):
                bare = weights.of(model)
                is_stored = all(tensors.is_among(tensor, findings.storages) for tensor in bare.values())
                if (
                    bare
                    and id(model) in findings.modules_and_optimizers
                    and (is_stored or self.packing.way_back.absent_weights or keras_weights.is_layer(model))
                ):
                    found[name, steps] = bare
        return found

    def add_weights_of_unsaved_holders(self) -> None:
        """For the notebook's own variables: the places of the saved weights in what was not saved, as in a trainer."""
        assert self._variables is not None and self._trained is not None
        stored = self.storages_in(self.names)
        for name, value, code in self._variables.holders:
            if code is not None or name in self.names:
                continue
            for model, steps in self._variables.graph.paths_in(value, module_classes()):
                bare = weights.of(model)
                is_stored = all(tensors.is_among(tensor, stored) for tensor in bare.values())
                if is_stored and not _is_unstepped_model(model, self._trained):
                    self.packing.unscanned.get(WEIGHTS, {})[name, steps] = bare

    def size_of_frozen(self) -> int:
        models = self._variables.models if self._variables is not None else []
        parameters = {id(parameter): parameter for model in models for parameter in tensors.parameters_of(model)}
        return sum(tensors.size_of(parameter) for parameter in parameters.values() if not parameter.requires_grad)

    def leave_out_frozen(self) -> bool:
        """Returns False if that has been done, or if no frozen weight is as it was at the first step."""
        packing = self.packing
        if self._trained is None or self._variables is None or packing.way_back.absent_weights or packing.is_sharded:
            return False
        unchanged = self._trained.baseline.frozen_weights(self._variables.models)
        packing.way_back.absent_weights = {id(parameter): frozen.digest_of(parameter) for parameter in unchanged}
        lacking = self.holding(unchanged, set())
        packing.header = packing.header._replace(lacks_frozen={name: {} for name in lacking})
        return bool(lacking)

    def put_back_frozen(self) -> None:
        self.packing.way_back.absent_weights = {}
        self.packing.header = self.packing.header._replace(lacks_frozen={})

    def leave_out_largest(self, entry: _core.Entry, why: str) -> None:
        packing = self.packing
        largest = max(self.names, key=lambda name: packing.measure(packing.values[name]).findings.size)
        self.names.remove(largest)
        self._remarks.append(f"`{largest}` was not saved ({why})")
        packing.choose_for_save(self.names, self.small_names, self._variables)
        packing.unscanned.clear()
        entry.names, entry.remarks = self.names, self._remarks


def _is_unstepped_model(value: Any, trained: Trained) -> bool:
    is_model = issubclass(type(value), module_classes())
    return is_model and not any(parameter in trained.stepped for parameter in tensors.parameters_of(value))


def _models_with(addresses: set[int]) -> list[Any]:
    """Searches the whole process, for parameters that only a class or one of the user's modules holds."""
    if not addresses:
        return []
    # A model that nothing holds may only be waiting for the collector.
    gc.collect()
    modules = [found for found in gc.get_objects() if issubclass(type(found), module_classes())]
    built = [module for module in modules if "_modules" in vars(module)]
    return parts.outermost(model for model in built if not addresses.isdisjoint(map(id, tensors.parameters_of(model))))
