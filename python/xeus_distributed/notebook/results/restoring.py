"""Binds the names of one kept run, each from the best entry that can be loaded."""

from __future__ import annotations

import contextlib
import copy
import importlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from ... import _core
from ...common.free_names import RECOVERED, free_name
from ...state import generators
from ...transfer import paths, references, referred, weights
from ...transfer.frameworks import keras_weights
from ...transfer.graph import Graph, classes_named, module_classes, tensor_classes
from ...transfer.header import WEIGHTS, Header
from ...transfer.loans import frozen
from ...transfer.stored_parcel import DamagedSave
from . import advice, consistency
from .binding import Binder
from .contents import Way
from .kept_run import KeptRun, LoadedEntry
from .newer_work import NewerWork


class Wish(NamedTuple):
    """Which of a run's entries may be used."""

    attempt: int | None = None
    rank: int | None = None
    step: int | None = None
    with_everything: bool = False


class Destination(NamedTuple):
    """The notebook that `recover` binds into, with its records of what was bound and changed before."""

    namespace: dict[str, Any]
    variables: Mapping[str, Any]
    """The user's own among the `namespace`, as they are at each use."""
    binder: Binder
    recovered: dict[str, tuple[str, references.Reference]]
    """The functions' variables that `recover` has bound, each with its run's id."""
    newer_work: NewerWork


class _Found(NamedTuple):
    """Where a name was found: the way to it, and that entry's loaded values."""

    way: Way
    loaded: LoadedEntry

    @property
    def header(self) -> Header:
        return self.loaded.parcel.header


class Restoring:
    """One `recover` from one run. It changes the notebook only once all the values have been loaded."""

    def __init__(self, destination: Destination, run: KeptRun, wish: Wish) -> None:
        self._destination, self._run, self._wish = destination, run, wish
        self._notebook = dict(destination.variables)
        self._contents = run.contents()
        self._problems: dict[str, dict[str, str]] = {}
        """For each entry that this command has loaded: why some of its names could not be."""
        self._damage = dict.fromkeys(self._contents.damage)
        self._used: dict[str, _Found] = {}
        self._values: dict[str, Any] = {}
        self._recovered: dict[str, list[str]] = {}
        self._unbound: set[str] = set()
        self._doubtful: list[str] = []
        """Names that may hold one rank's share, where no other rank's save is left to tell."""
        is_chosen = wish != Wish()
        self._newer = {} if is_chosen else destination.newer_work.pulled_after(run, self._notebook)

    def bind(self, names: list[str], is_whole_save: bool) -> list[str]:
        """Binds the names, and returns the lines to show.

        Values that share tensors with a name are bound with it. A whole save also brings its small variables.
        """
        self._unload(names)
        found = self._find_with_ties(names)
        lines = list(self._damage)
        small = [name for name, ways in found.items() if ways and _is_small(name, next(iter(ways.values())))]
        # Models come first, since an optimizer is bound only with its model.
        order = sorted(found.keys() - small, key=lambda name: not self._holds_model(name, found[name]))
        line_of = {name: self._bind(name, found[name]) for name in order}
        lines += [line_of[name] for name in found if name in line_of]
        first = next(iter(self._used.values()), None)
        if is_whole_save and first is not None and self._values:
            of_attempt = (entry for entry in self._contents.entries if entry.attempt == first.way.entry.attempt)
            changed = [] if self._run.notes["trials"] else [name for entry in of_attempt for name in entry.changed]
            small += [name for name in dict.fromkeys([*first.way.entry.small_names, *changed]) if name not in found]
            generators.move_on(first.header.generators)
        lines += self._bind_small(small)
        lines += self._on_absent_values()
        if is_whole_save and first is not None and "split" in self._run.notes["options"]:
            # Other cells show a save's remarks as they end. A split cell does not, since its notebook lacks nothing.
            lines += first.way.entry.remarks
        namespace = self._destination.namespace
        replaced = {
            name: old for name, new in self._values.items() if (old := self._notebook.get(name, new)) is not new
        }
        aside = list(self._destination.newer_work.put_aside(replaced, self._doubtful, self._notebook, namespace))
        namespace.update(self._values)
        self._destination.newer_work.note_state(self._values, namespace)
        self._run.note_bound(self._recovered)
        # Loading weights into the old models would change what was put aside.
        places = {} if aside else self._places_in_unsaved_holders()
        return [*lines, *aside, *consistency.restore(replaced, self._values, self._notebook, places)]

    def _places_in_unsaved_holders(self) -> consistency.Places:
        return {
            path: tensors
            for found in self._used.values()
            for path, tensors in found.loaded.values.get(WEIGHTS, {}).items()
            if path[0] not in found.way.entry.names
        }

    def _unload(self, names: list[str]) -> None:
        for entry_id, loaded in list(self._run.loaded.items()):
            header = loaded.parcel.header
            # A companion, such as an optimizer, is of no use apart from the model that was loaded with it.
            if any(not _is_companion(name, loaded, header) for name in loaded.bound.intersection(names)):
                self._run.unload(entry_id)
        self._contents = self._run.contents()

    def _find_with_ties(self, names: list[str]) -> dict[str, dict[int | None, _Found]]:
        """For each name, where it is found. A list has one place for each task."""
        found: dict[str, dict[int | None, _Found]] = {}
        pending = list(names)
        for name in pending:
            if name in found:
                continue
            by_task: dict[int | None, list[Way]] = {}
            for way in self._ways(name):
                by_task.setdefault(way.entry.task if self._is_list(name) else None, []).append(way)
            candidates = (
                (task, self._find(name, by_task[task])) for task in sorted(by_task, key=lambda task: task or 0)
            )
            found[name] = {task: place for task, place in candidates if place is not None}
            if found[name]:
                first = next(iter(found[name].values()))
                pending += [tied for tied in _tied_to(name, first.header) if tied not in found]
        return found

    def _is_list(self, name: str) -> bool:
        return self._run.is_list(name) and self._wish.rank is None

    def _ways(self, name: str) -> list[Way]:
        wish = self._wish
        ways = self._contents.ways(name, wish.with_everything)
        ways = [way for way in ways if wish.rank in (None, way.entry.task) and wish.step in (None, way.entry.step)]
        attempt = ways[0].entry.attempt if ways and wish.attempt is None else wish.attempt
        # A single value may fall back on another attempt's entry, as after damage. A list never mixes attempts.
        own = [way for way in ways if way.entry.attempt == attempt]
        if self._is_list(name) or wish.attempt is not None:
            ways = own
        return [way for way in ways if all(map(self._run.can_open, (way.entry, *way.peers)))]

    def _find(self, name: str, ways: list[Way]) -> _Found | None:
        """The first of the ways that loads and has the name.

        An entry that other names come from is preferred to one of the same step, so that the values stay linked.
        """
        in_use = [way for way in ways if way.entry.id in self._used and _is_as_good(way.entry, ways[0].entry, name)]
        for way in (*in_use, *ways):
            if (loaded := self._load(way, name)) is None:
                continue
            if name in loaded.values or any(path[0] == name for path in loaded.values.get(WEIGHTS, ())):
                self._used.setdefault(way.entry.id, _Found(way, loaded))
                return _Found(way, loaded)
        return None

    def _load(self, way: Way, name: str) -> LoadedEntry | None:
        entry, loaded = way.entry, self._run.loaded.get(way.entry.id)
        # A value that could not be rebuilt is tried again by each command, since the cause may have been mended.
        if (loaded is not None and name in loaded.values) or entry.id in self._problems:
            return loaded
        importlib.invalidate_caches()
        try:
            parcel = self._run.open(entry)
            header = parcel.header
            parcel.siblings = [self._run.open(peer) for peer in way.peers]
            parcel.referred = [referred.find(reference, self._notebook) for reference in header.references]
            wanted = {*header.wanted, *header.linked, WEIGHTS}
            values, self._problems[entry.id] = self._destination.binder.unpack(parcel, wanted)
        except DamagedSave as error:
            self._problems[entry.id] = dict.fromkeys(entry.names, "its save is damaged")
            self._damage[str(error)] = None
            return loaded
        # Values of two loads share nothing, so the earlier ones stay only where nothing is tied.
        is_linked = loaded is not None and not header.ties
        loaded = (
            LoadedEntry(parcel, values | loaded.values, loaded.bound)
            if loaded and is_linked
            else LoadedEntry(parcel, values)
        )
        self._run.loaded[entry.id] = loaded
        return loaded

    def _holds_model(self, name: str, found: dict[int | None, _Found]) -> bool:
        place = next(iter(found.values()), None)
        return place is None or name not in place.loaded.values or not _is_companion(name, place.loaded, place.header)

    def _bind(self, name: str, found: dict[int | None, _Found]) -> str:
        if not found:
            return self._refuse(name, self._why_not(name))
        first = next(iter(found.values()))
        if name in self._newer and not _is_of_function(name, first.header) and self._run.job is not None:
            why = (
                f"{self._newer[name]} has trained and pulled it since. For the older one, add run={self._run.job.name}"
            )
            return self._refuse(name, why)
        if name in first.loaded.bound and self._notebook.get(name) is first.loaded.values[name]:
            return f"`{name}` is bound already. To have it as it was saved, recover its model."
        if self._is_list(name):
            return self._bind_list(name, {task: place for task, place in found.items() if name in place.loaded.values})
        if name not in first.loaded.values:
            return self._bind_weights(name, first)
        if not self._holds_model(name, found) and (lost := self._unbound.intersection(_tied_to(name, first.header))):
            return self._refuse(name, f"it would step weights of `{min(lost)}`, which is not bound")
        return self._bind_one(name, first)

    def _refuse(self, name: str, why: str) -> str:
        self._unbound.add(name)
        return f"`{name}` is not bound: {why}"

    def _why_not(self, name: str) -> str:
        steps = sorted({way.entry.step for way in self._contents.ways(name, self._wish.with_everything)})
        if self._wish.step not in (None, *steps):
            return f"it has no save at step {self._wish.step}, only at {', '.join(map(str, steps))}"
        reasons = (problems[name] for problems in self._problems.values() if name in problems)
        rank = self._wish.rank
        return next(reasons, "no save that has it can be reached" if rank is None else f"rank {rank} did not save it")

    def _bind_list(self, name: str, found: dict[int | None, _Found]) -> str:
        if not found:
            return self._refuse(name, self._why_not(name))
        run, first = self._run, next(iter(found.values()))
        for place in found.values():
            if why := self._fill_in_frozen(name, place):
                return self._refuse(name, why)
        last_task = max(task or 0 for task in found)
        count = max(run.task_count, 1 + last_task, 0 if run.notes["trials"] else first.way.entry.ranks)
        places = run.bound.get(name) or [None] * count
        values = [found[task].loaded.values[name] if task in found else value for task, value in enumerate(places)]
        target = self._assign(name, values, list(found.values()))
        line = f"Bound `{target}`, {self._origin(first)}"
        if lacking := [str(task) for task, value in enumerate(places) if value is None and task not in found]:
            line += f", with None for {'trial' if run.notes['trials'] else 'rank'} {', '.join(lacking[:20])}"
        reasons = [problems[name] for problems in self._problems.values() if name in problems]
        if lacking and reasons:
            line += f" ({reasons[0]})"
        return f"{line}.{self._reservations(name, first)}"

    def _bind_one(self, name: str, found: _Found) -> str:
        value, own = found.loaded.values[name], self._notebook.get(name)
        if why := self._fill_in_frozen(name, found):
            return self._refuse(name, why)
        is_state_dict = name in found.header.state_dicts
        bare = found.loaded.values.get(WEIGHTS, {}).get((name, ()), {})
        may_take_over = keras_weights.is_layer(own) and not self._destination.newer_work.has_changed(name, own)
        if not _is_of_function(name, found.header) and (
            _load_state_dict(own, value) if is_state_dict else may_take_over and _take_over(own, value, bare)
        ):
            self._assign(name, own, [found])
            return f"Loaded the weights into the notebook's `{name}`, {self._origin_and_step(found)}"
        target = self._assign(name, value, [found], may_differ=is_state_dict)
        stays = f" The notebook's `{name}` is another {type(own).__name__}, and stays." if target != name else ""
        return f"Bound `{target}`, {self._origin_and_step(found)}{stays}{self._reservations(name, found)}"

    def _bind_weights(self, name: str, found: _Found) -> str:
        """Recovers only the weights of a value that cannot be rebuilt.

        The entry does not count as recovered, since it holds more than those.
        """
        why, bare = self._why_not(name), {}
        for path, tensors in found.loaded.values[WEIGHTS].items():
            model = None
            with contextlib.suppress(LookupError):
                model = None if _is_of_function(name, found.header) else paths.follow(self._notebook, path)
            if path[0] == name and not (isinstance(model, module_classes()) and weights.put_into(model, tensors)):
                bare[paths.text_of(path)] = {key: tensor for key, tensor in tensors.items() if not tensor.is_meta}
        if not bare:
            loaded = f"Loaded the weights into the notebook's `{name}`, {self._origin_and_step(found)}"
            return f"{loaded} Its other attributes stay as they were, since {why}."
        self._unbound.add(name)
        target = self._bind_apart(RECOVERED + name, bare.get(name, bare))
        what = "its state dict" if name in bare else "its models' state dicts"
        return f"`{name}` is not bound: {why}. Bound `{target}` to {what}, {self._origin_and_step(found)}"

    def _bind_small(self, names: list[str]) -> Iterator[str]:
        if self._run.notes["trials"] and self._wish.rank is None:
            return
        targets: dict[str, list[str]] = {}
        differing: dict[str, int] = {}
        shares: list[str] = []
        first = next(iter(self._used.values()), None)
        for name in names:
            if name in self._newer:
                continue
            found = self._find_small(name)
            if first is None or found is None or type(value := found.loaded.values[name]) is referred.Absent:
                continue
            entry = found.way.entry
            is_along = entry.step == first.way.entry.step
            if not (is_along or entry.round) and _is_of_function(name, found.header):
                continue
            if name in found.header.rebound and name in self._notebook and entry.ranks > 1 and self._wish.rank is None:
                if found.way.other_parts:
                    shares.append(name)
                    continue
                if sum(way.entry.step == entry.step for way in self._ways(name)) == 1:
                    self._doubtful.append(name)
            when = "as of that step" if is_along else self._origin_and_step(found).removesuffix(".")
            targets.setdefault(when, []).append(target := self._assign(name, value, [found]))
            # A loss differs between ranks, and is no state.
            if found.way.other_parts and _has_many_numbers(value):
                differing[target] = found.way.other_parts[0]
        yield from (f"Also bound, {when}: {advice.listed(bound)}." for when, bound in targets.items())
        if shares:
            yield f"Each rank had its own {advice.listed(shares)}, so the notebook's stay. For one rank's, add rank=0."
        if differing and self._wish.rank is None:
            rank = next(iter(differing.values()))
            yield f"Rank {rank} had other numbers in {advice.listed(list(differing))}; for those, add rank={rank}."

    def _find_small(self, name: str) -> _Found | None:
        """Finds a small variable in the models' entry, unless only another rank ever changed the value."""
        ways = self._ways(name)
        changers = {way.entry.task for way in ways if name in (*way.entry.changed, *way.entry.trained)}
        for used in self._used.values():
            if name in used.loaded.values and (not changers or used.way.entry.task in changers):
                return _Found(next((way for way in ways if way.entry.id == used.way.entry.id), used.way), used.loaded)
        # A rank whose entry lacks the name had deleted it by then.
        return self._find(name, ways) if changers - {used.way.entry.task for used in self._used.values()} else None

    def _assign(self, name: str, value: Any, places: list[_Found], may_differ: bool = False) -> str:
        may_differ |= _is_of_function(name, places[0].header)
        target = self._bind_apart(name, value, _is_small(name, places[0])) if may_differ else name
        self._values[target] = value
        self._note_recovered(name, places)
        return target

    def _note_recovered(self, name: str, places: list[_Found]) -> None:
        for place in places:
            place.loaded.bound.add(name)
            for entry in (place.way.entry, *place.way.peers):
                self._recovered.setdefault(entry.id, []).append(name)

    def _bind_apart(self, name: str, value: Any, is_small: bool = False) -> str:
        """Takes a name that is unused, or that an earlier `recover` gave to a counter or to this same run's value."""
        recovered, run_id = self._destination.recovered, self._run.notes["id"]
        taken = {other for other, held in self._notebook.items() if held is not None}
        for other, (its_run, reference) in recovered.items():
            if reference() is self._notebook.get(other) and its_run in (run_id, "" if is_small else run_id):
                taken.discard(other)
        taken |= self._values.keys()
        target = name if name not in taken else free_name(RECOVERED + name.removeprefix(RECOVERED), taken)
        self._values[target] = value
        recovered[target] = "" if is_small else run_id, references.to(value)
        return target

    def _fill_in_frozen(self, name: str, found: _Found) -> str:
        """Gives a value the frozen weights that its save left out. Returns why it cannot, or an empty text."""
        if name not in found.header.lacks_frozen:
            return ""
        own = Graph({"": self._notebook.get(name), **self._notebook}).instances(module_classes())
        for model in Graph({name: found.loaded.values[name]}).instances(module_classes()):
            if lacking := frozen.fill_in(model, found.header.lacks_frozen[name], own):
                why = f"it was saved without its frozen weights, and no model here has the same `{lacking}`"
                return f"{why}. Load the model that it started from, and recover again"
        return ""

    def _origin(self, found: _Found) -> str:
        entry, run = found.way.entry, self._run
        is_last = entry.attempt >= max(run.last_attempt, *(other.attempt for other in self._contents.entries))
        origin = f"replaced in {run.label}" if entry.kind == _core.Kind.REPLACED else f"from {run.label}"
        return origin + ("" if is_last else " before a restart")

    def _origin_and_step(self, found: _Found) -> str:
        entry = found.way.entry
        who = (
            "the ranks"
            if found.way.peers and not found.way.other_parts
            else f"{'trial' if self._run.notes['trials'] else 'rank'} {entry.task}"
        )
        when = f" at step {entry.step}" if entry.step else ""
        return f"{self._origin(found)}, as {who} {'autosaved' if entry.round else 'had'} it{when}."

    def _reservations(self, name: str, found: _Found) -> str:
        way, remarks = found.way, ""
        if name in found.header.state_dicts:
            remarks += " It could not be pickled, so this is its state dict: give it to a new model's load_state_dict."
        if any(entry.is_mid_step for entry in (way.entry, *way.peers)):
            remarks += " It is from the middle of the next step, which some values may have had, wholly or in part."
        if steps := sorted({peer.step for peer in way.peers} - {way.entry.step}):
            remarks += f" No step has every rank's shard, so some are of step {steps[0]}."
        partial = (other.entry for other in self._ways(name) if not other.is_whole)
        latest = max((entry.step for entry in partial if entry.attempt == way.entry.attempt), default=0)
        if latest > way.entry.step and way.is_whole and not self._is_list(name):
            remarks += f" Its save at step {latest} is not whole; for that one, add step={latest}."
        if way.other_parts and not self._run.notes["trials"] and not _is_companion(name, found.loaded, found.header):
            ranks = ", ".join(map(str, way.other_parts[:20]))
            remarks += f" It lacks what rank {ranks} trained; for that, add rank={way.other_parts[0]}."
        known = {*way.entry.names, *way.entry.small_names, WEIGHTS}
        if helpers := [other for other in self._problems.get(way.entry.id, ()) if other not in known]:
            remarks += (
                f" Its code reads `{helpers[0]}`, which is not bound: {self._problems[way.entry.id][helpers[0]]}."
            )
        return remarks

    def _on_absent_values(self) -> Iterator[str]:
        labels = dict.fromkeys(
            reference[0]
            for found in self._used.values()
            for reference, value in zip(found.header.references, found.loaded.parcel.referred, strict=True)
            if type(value) is referred.Absent
        )
        if labels and self._values:
            yield (
                f"A save holds no data set or text that the training did not change, and the notebook lacks "
                f"{advice.listed(list(labels))}. Run the cells that made them and recover again, or assign them."
            )


def _is_as_good(entry: _core.Entry, best: _core.Entry, name: str) -> bool:
    is_changed = [name in (*compared.trained, *compared.changed) for compared in (entry, best)]
    return (entry.attempt, entry.step) == (best.attempt, best.step) and is_changed[0] >= is_changed[1]


def _has_many_numbers(value: Any) -> bool:
    parts = Graph({"": value}).instances((*tensor_classes(), *classes_named("numpy.ndarray")))
    return any(part.ndim for part in parts)


def _is_small(name: str, found: _Found) -> bool:
    return name in found.way.entry.small_names


def _is_of_function(name: str, header: Header) -> bool:
    """Whether the name was a function's local variable. In format 2, any name that training found may be one."""
    return name in header.of_functions or name in header.paths


def _tied_to(name: str, header: Header) -> list[str]:
    if header.ties is None:
        return header.linked
    return next((group for group in header.ties if name in group), [])


def _is_companion(name: str, loaded: LoadedEntry, header: Header) -> bool:
    """Whether the value holds no model, and shares tensors with a value that does."""
    if header.ties is None:
        return name in header.linked

    def holds_model(other: str) -> bool:
        return other not in loaded.values or bool(Graph({other: loaded.values[other]}).instances(module_classes()))

    return not holds_model(name) and any(map(holds_model, _tied_to(name, header)))


def _take_over(own: Any, saved: Any, bare: Mapping[str, Any]) -> bool:
    try:
        return keras_weights.take_over(own, saved, bare)
    except (TypeError, ValueError, NotImplementedError):
        # Keras raises these for a layer or a setting that it cannot describe. The rebuilt model is bound then.
        return False


def _load_state_dict(own: Any, state: Any) -> bool:
    """Loads all of the state into the notebook's own object, or none of it. Returns whether it did."""
    if isinstance(own, module_classes()):
        return weights.put_into(own, state)
    if not hasattr(own, "load_state_dict"):
        return False
    before = copy.deepcopy(own.state_dict())
    try:
        own.load_state_dict(state)
    except Exception:
        # The object may refuse the state with any error. The caller then binds the state dict under another name.
        own.load_state_dict(before)
        return False
    return True
