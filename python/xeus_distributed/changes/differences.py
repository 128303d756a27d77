"""Finds who is behind each difference in a module, and leaves out what a rank gets in another way."""

from __future__ import annotations

import enum
import functools
import gc
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import PurePath
from types import BuiltinMethodType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from ..common.import_entries import package_of
from ..common.installed import is_users_module
from ..common.kinds import has_only_attributes, instance_of, is_model_or_optimizer
from ..common.unseeded import is_unseeded
from ..transfer import standard
from ..transfer.references import SCALARS
from .edits import Edit, Kept, Mark, Original, Step, attributes_of, is_same, place_of, read
from .evidence import Evidence
from .habits import Habits
from .imports import Imports
from .ledger import Holder
from .ownership import home_of, homes_of, is_of_one_process, is_set_up_apart, is_users_code, nearest_parts

_MANY_ENTRIES = 200
_LARGE_CACHE_ENTRIES, _LARGE_CACHE_BYTES = 5000, 16 << 20
_DEEPEST_SETTING = 5


@dataclass(frozen=True)
class Difference:
    """One place that holds something else than after its module's import, with the signs of who is behind that."""

    holder: Holder
    step: Step
    before: Any
    now: Any
    is_written: bool = False
    """Whether the notebook's own code assigns this place."""
    holds_notebooks: bool = False
    """Whether the new value holds the user's code, or the value of one of the notebook's variables."""
    is_reached: bool = False
    """Whether a function that the notebook has called assigns this place, or mentions this table."""
    is_spelt: bool = False
    """Whether the place's key is a text in the notebook's code."""

    @functools.cached_property
    def habits(self) -> Habits:
        return Habits(self.holder, self.step)

    @property
    def is_own(self) -> bool:
        return self.is_written or self.holds_notebooks or self.is_reached or is_users_module(self.holder.root)

    @property
    def is_asked_for(self) -> bool:
        """Whether the notebook has put the value there, so that a cell is refused if it cannot travel."""
        is_given = self.holds_notebooks and self.is_reached and self.step.kind != "cached"
        return self.is_written or (is_given and not self.habits.is_filled_on_demand())

    def as_edit(self) -> Edit:
        is_setting = self.is_own and type(self.now) in SCALARS and self.before is not Mark.ABSENT
        is_sure = self.is_asked_for or (is_setting and not self.habits.is_filled_on_demand())
        return Edit(self.holder.root, (*self.holder.path, self.step), self.now, 0, is_sure, self.holds_notebooks)


class DifferenceFinder:
    """Lists the differences in changed holders that may become edits.

    One instance serves one pass, during which none of the user's code runs.
    """

    def __init__(self, evidence: Evidence, imports: Imports) -> None:
        self._evidence, self._imports, self._is_library = evidence, imports, functools.cache(imports.is_library)
        self._is_hidden = functools.cache(imports.is_part_of_compiled_library)
        default_generator = (attributes_of(sys.modules.get("torch")) or {}).get("default_generator", self)
        self._of_each_process = {*standard.of_each_process(), id(default_generator)}
        main = vars(sys.modules["__main__"])
        self._variables = {id(value) for name, value in list(main.items()) if _is_data(value) and name[:1] != "_"}

    def differences_in(self, holder: Holder) -> Iterator[Difference]:
        if any(id(part) in self._of_each_process for part in holder.line):
            return
        holder = self._as_a_whole(holder)
        is_partial = self._is_hidden(package_of(holder.root)) or self._can_travel_only_in_part(holder)
        is_hidden = is_partial and (holder.is_early or self._is_hidden(package_of(holder.root)))
        if is_partial and len(holder.path) > _DEEPEST_SETTING:
            return
        if self._is_a_cache(holder):
            yield from _outdated_in(holder)
            return
        place = place_of(holder.root, holder.path)
        for step, before, now in _in_bulk(holder):
            if step.kind == "cached" and not self._may_have_been_changed(holder, step, now):
                yield from _outdated_in(holder._replace(before={step: before}))
                continue
            own_place = f"{place}.{step.key}" if step.kind in ("attribute", "slot", "property") else place
            if is_of_one_process(own_place) or (before is Mark.UNKNOWN and self._is_each_process_own(now)):
                continue
            difference = self._with_signs(Difference(holder, step, before, now))
            is_patch = step.kind == "attribute" and (
                difference.is_written or (difference.holds_notebooks and callable(now))
            )
            if (is_set_up_apart(own_place) and not is_patch) or (
                _is_from_an_import(difference) and not difference.is_written
            ):
                continue
            is_setting = not is_partial or ((difference.is_reached or not is_hidden) and self._is_a_setting(difference))
            if difference.is_written or difference.holds_notebooks or is_setting:
                yield replace(difference, now=Original.of(now)) if _takes_a_patch_back(difference) else difference
            elif step.kind == "item":
                yield from _outdated_in(holder._replace(before={step: before}))

    def _may_have_been_changed(self, holder: Holder, step: Step, result: Any) -> bool:
        """Whether a result of `functools.cache` is more than a cache, as the one object behind `get_settings()` is."""
        is_mutable = type(result) in (dict, list, set) or (has_only_attributes(type(result)) and not callable(result))
        is_users = not self._is_library(package_of(holder.root))
        return is_mutable and (is_users or self._evidence.texts.issuperset(step.key) or id(result) in self._variables)

    def _with_signs(self, difference: Difference) -> Difference:
        """Fills in the fields that say whether the notebook is behind the difference."""
        holder, step = difference.holder, difference.step
        evidence, package = self._evidence, package_of(holder.root)
        name = step.key if step.kind in ("attribute", "slot", "property") else None
        is_spelt = step.kind == "item" and type(step.key) is str and step.key in evidence.texts
        is_written = (id(holder.owner), name) in evidence.written or (is_spelt and not self._is_library(package))
        values = difference.now if step.kind == "contents" else [difference.now]
        parts = nearest_parts(step.key, *values[-_MANY_ENTRIES:])
        homes = (home for home in homes_of(parts) if package_of(home) != package)
        return replace(
            difference,
            is_written=is_written,
            holds_notebooks=any(map(is_users_module, homes)) or not self._variables.isdisjoint(map(id, parts)),
            is_reached=not evidence.reached.isdisjoint([(id(holder.owner), name), (id(holder.owner), None)]),
            is_spelt=is_spelt,
        )

    def _is_each_process_own(self, value: Any) -> bool:
        """Whether the value is a global or an unseeded generator, or a method or default argument that holds one."""
        parts = gc.get_referents(value) if type(value) in (tuple, MethodType, BuiltinMethodType) else [value]
        parts += [part.bit_generator for part in parts if instance_of(part, "numpy.random", "Generator")]
        return any(id(part) in self._of_each_process or is_unseeded(part) for part in parts)

    def _foreign_objects(self, holder: Holder) -> list[int]:
        """The positions, on the way to the holder, of the instances of another library's classes."""
        exempt = {package_of(holder.root), *sys.stdlib_module_names, "__main__"}
        packages = (package_of(str(type(part).__module__)) for part in holder.line)
        return [at for at, package in enumerate(packages) if at and package not in exempt and self._is_library(package)]

    def _as_a_whole(self, holder: Holder) -> Holder:
        """A library's object in a module of the user's, such as a data frame, goes as its class pickles it."""
        if self._is_library(package_of(holder.root)):
            return holder
        for at in self._foreign_objects(holder):
            if _has_own_pickling(type(part := holder.line[at])) and not is_model_or_optimizer(part):
                return Holder(holder.root, holder.path[: at - 1], holder.line[:at], {holder.path[at - 1]: Mark.UNKNOWN})
        return holder

    def _can_travel_only_in_part(self, holder: Holder) -> bool:
        """Whether the holder may go with state that cannot be sent, in compiled code or another library's objects."""
        package, foreign = package_of(holder.root), self._foreign_objects(holder)
        if self._is_library(package):
            return bool(foreign) or self._imports.is_compiled_library(package)
        return any(issubclass(type(holder.line[at]), type) for at in foreign)

    def _is_a_setting(self, difference: Difference) -> bool:
        """Whether the difference is a setting, and not working state that a package has made for itself.

        A rank makes working state again. A copied flag or table would tell it that this is done already.
        """
        step, now, package = difference.step, difference.now, package_of(difference.holder.root)
        function = now.__func__ if type(now) in (classmethod, staticmethod) else now
        if type(function) is FunctionType and step.kind == "attribute":
            home = package_of(home_of(function))
            is_named = "<" not in function.__code__.co_qualname and difference.before is not Mark.ABSENT
            is_of_code = issubclass(type(difference.holder.owner), type | ModuleType)
            return is_of_code and (is_named if home == package else home in sys.modules)
        if difference.is_spelt:
            return difference.is_reached or is_plain(now) or package not in sys.stdlib_module_names
        if step.kind == "order":
            return difference.is_reached
        if step.kind == "cached" or (step.kind in ("item", "member") and type(step.key) is tuple):
            return False
        if difference.is_reached:
            return step.kind != "entries" or not difference.habits.is_filled_on_demand()
        is_flag = step.kind != "item" and (type(now) is bool or now is None)
        replaces = difference.before is not Mark.ABSENT and step.kind not in ("contents", "entries") and is_plain(now)
        return replaces and not is_flag and (step.kind == "item" or not difference.habits.is_filled_on_demand())

    def _is_a_cache(self, holder: Holder) -> bool:
        """Whether the holder only keeps a function's results, and sending those would be slow or could go wrong.

        A library's objects were never meant to be pickled, and a copy of one may differ in ways that nothing shows.
        """
        if not holder.path or (id(holder.owner), None) in self._evidence.written or not holder.before:
            return False
        first_step, is_library = next(iter(holder.before)), self._is_library(package_of(holder.root))
        if first_step.kind not in ("item", "contents") or holder.path[0].kind != "attribute":
            return False
        values = _values_in(holder)
        is_large = len(values) > _LARGE_CACHE_ENTRIES or sum(map(_rough_size, values)) > _LARGE_CACHE_BYTES
        if is_library:
            is_spelt = any(step.key in self._evidence.texts for step in holder.before if type(step.key) is str)
            has_objects = type(holder.line[1]) is not dict or not is_spelt and not all(map(is_plain, values))
            has_users_code = not is_large and any(map(is_users_code, (*values, *(step.key for step in holder.before))))
            may_stay = (is_large or has_objects) and not has_users_code and self._variables.isdisjoint(map(id, values))
        else:
            may_stay = is_large and SCALARS.issuperset(map(type, values))
        of_global = Holder(holder.root, holder.path[:1], holder.line[:2], {})
        return may_stay and (Habits(holder, first_step).is_a_memo() or Habits(of_global, Step("item")).is_a_memo())


def _outdated_in(cache: Holder) -> Iterator[Difference]:
    """Differences that remove the entries which a cache had after the import, and has dropped or renewed since."""
    if package_of(cache.root) in sys.stdlib_module_names:
        return
    for step, before in cache.before.items():
        is_known = step.kind == "cached" or (step.kind == "item" and type(step.key) is tuple and is_plain(step.key))
        if is_known and before is not Mark.ABSENT and not is_same(before, read(cache.owner, step)):
            yield Difference(cache, step, before, Mark.ABSENT)


def _values_in(holder: Holder) -> list[Any]:
    if type(holder.owner) is dict and len(holder.before) > _LARGE_CACHE_ENTRIES:
        return list(holder.owner.values())
    return [read(holder.owner, step) for step in holder.before]


def _in_bulk(holder: Holder) -> list[tuple[Step, Any, Any]]:
    """The holder's changes, with very many new entries of a table as one."""
    changes = list(holder.changes())
    entries = [(step.key, now) for step, _, now in changes if step.kind == "item" and now is not Mark.ABSENT]
    if len(entries) <= _MANY_ENTRIES or not issubclass(type(holder.owner), dict):
        return changes
    others = [(step, before, now) for step, before, now in changes if step.kind != "item" or now is Mark.ABSENT]
    return [*others, (Step("entries"), Mark.ABSENT, tuple(zip(*entries, strict=True)))]


def _has_own_pickling(kind: type) -> bool:
    names = ("__getstate__", "__reduce__", "__reduce_ex__")
    return any(type(vars(base).get(name)) is FunctionType for base in kind.__mro__ for name in names)


def _is_data(value: Any) -> bool:
    return type(value) not in (*SCALARS, tuple) and not issubclass(type(value), ModuleType | type | FunctionType)


def _rough_size(value: Any) -> int:
    is_array = instance_of(value, "numpy", "ndarray") or instance_of(value, "torch", "Tensor")
    return value.nbytes if is_array else sys.getsizeof(value) if type(value) in (*SCALARS, list, bytearray) else 0


def is_plain(value: Any) -> bool:
    if type(value) in (list, tuple, set, dict):
        return all(map(is_plain, value.items() if type(value) is dict else value))
    return type(value) in (*SCALARS, Kept) or issubclass(type(value), type | enum.Enum | PurePath)


def _takes_a_patch_back(difference: Difference) -> bool:
    """Whether the place has its own function again, where another package's import had put one of its own."""
    if type(difference.before) is not FunctionType or (original := Original.of(difference.now)) is None:
        return False
    place = place_of(difference.holder.root, (*difference.holder.path, difference.step))
    is_at_home = place == f"{getattr(difference.now, '__module__', '')}.{original.name}"
    return is_at_home and package_of(original.module) == package_of(place) != package_of(home_of(difference.before))


def _is_from_an_import(difference: Difference) -> bool:
    """Whether the value is a submodule, a name that a package loads on demand, reloaded code, or a wrapper of ours."""
    value, root = difference.now, difference.holder.root
    if type(value) is CodeType:
        return value.co_filename == getattr(difference.before, "co_filename", None)
    if type(value) is FunctionType and package_of(home_of(value)) == "xeus_distributed":
        return True
    if difference.before is not Mark.ABSENT or difference.step.kind != "attribute":
        return False
    if issubclass(type(value), ModuleType):
        return sys.modules.get(f"{root}.{difference.step.key}") is value
    is_code = issubclass(type(value), type | FunctionType)
    return is_code and value.__name__ == difference.step.key and package_of(home_of(value)) == package_of(root)
