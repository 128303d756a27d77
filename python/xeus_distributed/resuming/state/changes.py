"""What a loop has changed since it began, as edits that a later run makes to its own objects."""

from __future__ import annotations

import contextlib
import io
import itertools
import pickle
from collections.abc import Callable, Iterable, Set
from types import FunctionType
from typing import Any

from ... import _core
from ...common.kinds import is_model_or_optimizer
from ...common.secret_texts import is_key, is_name_of_secret
from ...transfer.graph import Graph, module_classes, tensor_classes
from ...transfer.stand_in import StandIn
from ..errors import SORT_THEM, CannotSave, ResumeError
from . import bulk, orders, pickling, slots
from .kinds import Kind
from .observation import Comparison, Observation
from .slots import Path, Slots, Step
from .views import Views
from .walk import FIGURES, GIVEN, LOCALS, Finder, Found, Scope, Walk

_UNCHANGED_WEIGHTS = 256 << 20
"""The bytes of weights that are stored although they have not changed. A notebook without a seed draws others."""
_LARGE_OUTPUT = 4 << 20
_MOST_ORDERS = 100

Edit = tuple[Any, Slots, list[Step], list[Step] | None]
"""An old object, and what `slots.assign` takes."""


class Changes:
    """The difference between an observation and a later walk. Nothing may change until it has been stored."""

    def __init__(
        self, scope: Scope, before: Observation, now: Walk, replayed: Set[int], is_trial: bool = False
    ) -> None:
        """A trial only finds out whether the changes can be pickled."""
        self._scope, self._before, self._now = scope, before, now
        self._comparison = comparison = Comparison(before, now, replayed)
        self._variables = {
            key: value
            for key, value in now.variables.items()
            if key in now.assigned or not comparison.is_as_before(value, before.variables.get(key))
            if key[0] != GIVEN
        }
        for (namespace, name), value in self._variables.items():
            if type(value) is str and name not in scope.reads and is_name_of_secret(name) and is_key(value):
                self._variables[namespace, name] = _stand_in_for(name)
        figures = (key for key in before.variables if key[0] == FIGURES)
        self._removed = [key for key in (*now.assigned, *figures) if key not in now.variables]
        self.lacks_a_result = False
        """Whether a variable that later code may want has a stand-in. No later turn reads it."""
        old = [found for found in now.found.values() if comparison.is_old(found.value)]
        self._views = Views(
            (found.value for found in now.found.values() if found.kind is Kind.BULK),
            {id(found.value) for found in old if before.seen[id(found.value)].is_needed},
        )
        edits = ((found, self._edit_of(found)) for found in old if found.kind is Kind.HOLDER)
        self._edits = [(found, edit) for found, edit in edits if edit is not None]
        self._refilled = [found.value for found in old if comparison.has_new_contents(found)]
        for wrapper in filter(now.sorter.is_wrapper, self._refilled):
            self._require_sole_holder(wrapper)
        unchanged = [found for found in old if found.kind is Kind.BULK and not comparison.has_new_contents(found)]
        inputs = (found for found in unchanged if id(found.value) not in before.bystanders)
        storages = (found.value for found in inputs if found.is_weight and bulk.is_storage(found.value))
        weights = {id(storage): storage for storage in bulk.smallest(storages, _UNCHANGED_WEIGHTS)}
        self._refilled += weights.values()
        if is_trial:
            self._refilled = []
        else:
            for address, rows in comparison.changed_rows().items():
                self._refilled += rows.all if before.seen[address].is_needed else ()
        self._checked = [
            (seen.path, found.digest.contents)
            for found in unchanged
            if (seen := before.seen[id(found.value)]).is_needed
            if found.digest is not None and found.digest.is_data and id(found.value) not in weights
        ]
        self._orders = [
            (before.seen[id(found.value)].path, order)
            for found in itertools.islice(filter(self._is_users_unchanged_container, old), _MOST_ORDERS)
            if (order := orders.of_container(found.value)) is not None
        ]

    def _require_sole_holder(self, wrapper: Any) -> None:
        """A wrapper is refilled with a new compiled part, and a PIL image's `Draw` would go on using the old one."""
        for part in vars(wrapper).values():
            if (seen := self._before.seen.get(id(part))) and seen.kind is Kind.FIXED and seen.cls is type(part):
                raise CannotSave(f"`{slots.text_of(seen.path)}` is part of a changing {type(wrapper).__name__}")

    def _is_users_unchanged_container(self, found: Found) -> bool:
        seen = self._before.seen[id(found.value)]
        if not (found.is_users and seen.is_needed and found.slots and seen.cls in (list, tuple, dict)):
            return False
        if self._comparison.has_changed(found):
            return False
        # An order also follows from what the rows hold.
        rows = (self._now.found.get(id(row)) for row in found.slots.values() if type(row) in (list, dict))
        return not any(row is not None and self._comparison.has_changed(row) for row in rows)

    def _edit_of(self, found: Found) -> Edit | None:
        seen = self._before.seen[id(found.value)]
        changed, removed = self._comparison.changed_slots(found), self._comparison.removed_slots(found)
        if seen.kind is Kind.FIXED or (changed and self._only_drives_output(found)):
            return None
        if ("memory", "version") in changed:
            raise CannotSave(f"`{slots.text_of(found.path)}` is a kind of tensor that cannot be put back")
        if type(found.value) is not seen.cls:
            # A lazy layer and its weights change their classes at the first call, and a parametrized layer does too.
            changed["field", "__class__"] = type(found.value)
        order = [step for step in found.slots if slots.is_content(step)]
        earlier = [step for step in seen.marks if slots.is_content(step)]
        is_in_order = order == [step for step in dict.fromkeys(earlier + order) if step in found.slots]
        is_sequence = any(step[0] == "at" for step in (*changed, *removed))
        if is_sequence and isinstance(found.value, set):
            changed = dict(found.slots)
        needs_order = is_sequence or not is_in_order or seen.kind is Kind.BULK
        if not (changed or removed or needs_order):
            return None
        places = {step: place for place, step in enumerate(seen.marks)} if removed else {}
        removed = [slots.in_path(step, places[step], len(places)) for step in removed if step not in changed]
        return found.value, changed, removed, order if needs_order else None

    def _only_drives_output(self, found: Found) -> bool:
        """A library's callback may keep its place in a bar. By its own account, it then has nothing worth saving."""
        state_dict = getattr(type(found.value), "state_dict", None)
        saves_nothing = type(state_dict) is FunctionType and not state_dict.__code__.co_names
        return saves_nothing and not found.is_users and any(map(self._now.sorter.is_machinery, found.slots.values()))

    def leave_out_activations(self) -> None:
        """For a point that another turn follows. A language model's last logits can take gigabytes of a GPU."""
        for name in self._scope.assigned - self._scope.reads:
            key = self._scope.namespace_of(name), name
            inside = Graph({name: self._variables.get(key)})
            outputs = [tensor for tensor in inside.instances(tensor_classes()) if tensor.grad_fn is not None]
            if sum(tensor.numel() for tensor in outputs) > _LARGE_OUTPUT and not inside.instances(module_classes()):
                self._variables[key] = _stand_in_for(name)

    def tensors_with_graphs(self) -> list[Any]:
        """Those that the loop has made, or has given their graphs."""
        tensors = (found for found in self._now.instances("torch", "Tensor") if slots.has_graph(found.slots))
        comparison = self._comparison
        return [found.value for found in tensors if not comparison.is_old(found.value) or comparison.has_changed(found)]

    def old_among(self, found: Iterable[Found]) -> list[Any]:
        return [candidate.value for candidate in found if self._comparison.is_old(candidate.value)]

    def pickled(self, extra: Any) -> pickling.Pickled:
        """`extra` may hold old objects too. Raises `CannotSave`."""
        try:
            return self._dump_all(extra)
        except Exception:
            # Pickling runs the objects' own code, which may raise anything. This finds the values at fault.
            self._leave_out_process_parts()
        try:
            return self._dump_all(extra)
        except Exception as error:
            raise CannotSave(f"its state cannot be pickled ({type(error).__name__}: {error})") from None

    def _dump_all(self, extra: Any) -> pickling.Pickled:
        refills = [(value, _contents_of(value)) for value in self._refilled]
        edits = [edit for _, edit in self._edits]
        checks = pickle.dumps((self._checked, self._orders))
        everything = self._variables, self._removed, edits, refills, checks, extra
        return pickling.dump(everything, self._before, self._comparison, self._views)

    def _pickling_error_of(self, value: Any) -> Exception | None:
        """Why the value cannot be pickled. Its own code may raise anything, and the caller decides what follows."""
        try:
            pickling.dump(value, self._before, self._comparison, self._views)
        except Exception as error:
            return error
        return None

    def _leave_out_process_parts(self) -> None:
        for (namespace, name), value in list(self._variables.items()):
            if (error := self._pickling_error_of(value)) is None:
                continue
            is_loops_own = name in self._scope.assigned and namespace == self._scope.namespace_of(name)
            if is_loops_own and name not in self._scope.reads:
                self.lacks_a_result |= not self._now.sorter.is_machinery(value) and not hasattr(type(value), "__next__")
                self._variables[namespace, name] = _stand_in_for(name)
            elif namespace == FIGURES or (self._is_output(value) and (namespace, name) in self._before.variables):
                del self._variables[namespace, name]
            else:
                raise _refusal((namespace, ("item", name)), value, error)
        for found, (_, changed, _, order) in self._edits:
            if not self._pickling_error_of(changed):
                continue
            marks = self._before.seen[id(found.value)].marks
            for step, part in list(changed.items()):
                if (error := self._pickling_error_of(part)) is None:
                    continue
                # What a library cannot pickle of its own is a cache or a connection, which it makes again.
                is_cache = not (is_model_or_optimizer(part) or issubclass(type(part), type))
                is_half_of_new_pair = isinstance(found.value, dict) and step[0] == "at" and step not in marks
                if is_half_of_new_pair or not (self._is_output(part) if found.is_users else is_cache):
                    raise _refusal((found.path, step), part, error)
                del changed[step]
                if order is not None and step in order and step not in marks:
                    order.remove(step)

    def _is_output(self, value: Any) -> bool:
        """Whether the value is a bar, a logger or the like, on which no result depends."""
        is_read = issubclass(type(value), io.IOBase) and not value.closed and not value.writable()
        return self._now.sorter.is_machinery(value) and not is_read


def _stand_in_for(name: str) -> StandIn:
    return StandIn(f"`{name}` is from a turn that resume=on has skipped")


def _refusal(path: Path, value: Any, error: Exception) -> CannotSave:
    if hasattr(type(value), "__next__"):
        return CannotSave(f"`{slots.text_of(path)}` is an iterator whose place cannot be saved")
    return CannotSave(f"`{slots.text_of(path)}` cannot be saved ({type(error).__name__}: {error})")


def _contents_of(value: Any) -> Any:
    return pickling.Contents(value) if bulk.is_storage(value) else bulk.copy_of(value)


class LoadedChanges:
    """An earlier run's `Changes`, which `apply` makes to this run's objects.

    Loading raises `ResumeError` if the objects that the changes build on are not as they were.
    """

    def __init__(self, scope: Scope, stored: tuple[Any, ...], get: Callable[[str], Any], checks_orders: bool) -> None:
        self._scope, finder = scope, Finder(scope)
        loaded, self._layouts_of_sets = pickling.load(stored, get, finder)
        self._variables, self._removed, self._edits, self._refills, checks, self.extra = loaded
        digests, first_orders = pickle.loads(checks)
        for path, order in first_orders if checks_orders else ():
            with contextlib.suppress(LookupError):
                if orders.of_container(finder.follow(path)) != order:
                    raise ResumeError(f"`{slots.text_of(path)}` has other items, or another order; {SORT_THEM}")
        for path, digest in digests:
            try:
                value = finder.follow(path)
            except LookupError:
                raise ResumeError(f"this run has no `{slots.text_of(path)}`") from None
            now = bulk.digest_again(value)
            if now is None or now.contents != digest:
                raise ResumeError(f"`{slots.text_of(path)}` holds other data")

    def apply(self) -> None:
        for value, contents in self._refills:
            if type(value) is not StandIn:
                bulk.refill(value, contents() if bulk.is_storage(value) else contents)
        for value, changed, removed, order in self._edits:
            if type(value) is not StandIn:
                slots.assign(value, changed, removed, order)
        for items, layout in self._layouts_of_sets:
            if type(items) is not StandIn:
                _core.lay_out_set(items, layout)
        for (namespace, name), value in self._variables.items():
            self._scope.variables(namespace)[name] = value
        for namespace, name in self._removed:
            if namespace != LOCALS:
                self._scope.variables(namespace).pop(name, None)
            elif name in (variables := self._scope.variables(namespace)):
                variables[name] = StandIn(f"`{name}` has been deleted")
