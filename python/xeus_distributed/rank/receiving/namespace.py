"""A rank's `__main__`: the names that arrive from the notebook, and which of them the rank has made its own."""

from __future__ import annotations

import builtins
import contextlib
import io
import pickle
import sys
from collections.abc import Iterable
from types import FunctionType, ModuleType
from typing import Any

from ... import _core
from ...common import notices, place
from ...common.cell_format import ITEMS, MERGES, PREDEFINED, SETUPS, Description, is_edit
from ...common.environment_variables import set_variables
from ...node import node_paths
from ...transfer import fingerprints, parcel, references, sent_objects
from ...transfer.garbage import collection_paused, without_collection
from ...transfer.holders import still_holding
from ...transfer.loans import borrowing
from ...transfer.rebuild import main_namespace
from .. import frameworks, link, rewrite
from ..results.copies import ReceivedCopies, digest_of
from ..results.saving import Saver
from ..start import first_imports
from . import setup_cells, variables
from .gpu_names import with_own_gpu


class Namespace:
    """Loads the notebook's names into `__main__`, and tracks which of them a group's cells have assigned or changed."""

    def __init__(self) -> None:
        self.values = main_namespace()
        self.values.update({name: getattr(place, name) for name in PREDEFINED}, __builtins__=builtins, __cached__=None)
        self.assigned: set[str] = set()
        """The names that this rank's cells have assigned, which only a later assignment in the notebook replaces."""
        self.received: set[str] = set()
        """The names that have come from the notebook."""
        self._marked: dict[str, None] = {}
        self._before: dict[str, tuple[int, Any]] = {}
        self._digests: dict[str, int | None] = {}
        """The digest of each value when the rank's and the notebook's copies were last the same."""
        self._editor: Any = None
        self._given_variables: dict[str, str | None] = {}
        self.copies = ReceivedCopies()
        vars(builtins)[rewrite.ASSIGNED] = self._marked

    def expect_module_changes(self, description: Description) -> None:
        """Prepares for the cell's edits to modules and to the environment. Call it before the cell's first import."""
        self._given_variables = variables.as_given(description["overridden_variables"])
        if description["import_conditions"] or "xeus_distributed.state.import_conditions" in sys.modules:
            from ...state import import_conditions

            import_conditions.expect(description["import_conditions"])
        if (changes := description["module_changes"]) is not None:
            # A rank whose notebook has changed no module starts sooner without this import.
            from .module_edits import ModuleEditor

            self._editor = self._editor or ModuleEditor()
            self._editor.begin_cell(changes)

    def names(self) -> list[str]:
        """The names of the rank's variables, and of the edits that the rank holds."""
        own = [name for name in self.values if isinstance(name, str) and name.isidentifier()]
        return own + (self._editor.names() if self._editor else [])

    def apply_changes(self, changes: dict[str, Any]) -> None:
        """Applies what the notebook changed since the group's last cell."""
        changed = changes.get("environment", {})
        set_variables({name: value for name, value in changed.items() if not node_paths.keeps_own_value(name)})
        if "directory" in changes:
            node_paths.enter(changes["directory"])
        if "path" in changes:
            node_paths.use_path(changes["path"])
        sys.argv[1:] = changes.get("args", sys.argv[1:])
        if changes.get("reloaded"):
            _reload(changes["reloaded"])

    def receive(self, description: Description, data_path: str, trial: int | None, saver: Saver) -> None:
        replaced: dict[str, Any] = {}
        arrived = []
        newer = {*description["push"], *(description["group"]["newer"] if description["group"] else ())}
        as_before = self._editor.as_before if self._editor else contextlib.nullcontext

        def bind(name: str, value: Any) -> None:
            if name == sent_objects.NAME:
                sent_objects.hold(description["serial"], value)
            elif name == SETUPS:
                setup_cells.run(description["setups"], self.values, as_before)
            elif name == ITEMS:
                assert trial is not None
                self.values[description["item_name"]] = with_own_gpu(_own_item(value, trial))
            elif name == MERGES:
                self._merge(value)
            elif is_edit(name):
                self._editor.take(name, value)
            elif name not in self.assigned or name in newer:
                if name in description["shared_with"]:
                    value = setup_cells.merged(setup_cells.own_copy(description["shared_with"][name]), value)
                if self.values.get(name, value) is not value:
                    replaced[name] = self.values[name]
                self.values[name] = with_own_gpu(value)
                arrived.append(name)
                self.received.add(name)

        parcel.import_submodules(description["imports"] + description["leading_imports"])
        set_variables(self._given_variables)
        if data_path or description["setups"]:
            first_imports.note_users_objects()
        if not data_path:
            return setup_cells.run(description["setups"], self.values, as_before)
        try:
            sent = parcel.Parcel(mapping := _core.Mapping(data_path))
            borrowing.expect(mapping, data_path)
            # Set-ups run in the middle of the loading, and are the user's code.
            with contextlib.nullcontext() if description["setups"] else collection_paused():
                sent.load(bind, _load_with_sent_objects if sent.header.has_known_containers else None)
        finally:
            borrowing.expect(None)
            if description["group"]:
                self._save_changed(replaced, saver)
                self.assigned.difference_update(arrived)
                self._digests.update(
                    (name, digest_of(self.values[name])) for name in arrived if _may_hold_work(self.values[name])
                )
        self.copies.note_arrival(
            self.values,
            {name: self._digests.get(name) for name in arrived if description["group"] or name in description["pull"]},
        )
        if place.world_size > 1 and "torch.nn" in sys.modules:
            frameworks.load("replicas").note_arrival(self.values, arrived)
        if replaced and (group := description["group"]):
            self._warn_of_holders(replaced, {*description["assigned"], *group["rebound"]})

    def _merge(self, merges: list[tuple[Any, ...]]) -> None:
        from .merging import merge

        for name, *changes in merges:
            was_as_sent = digest_of(value := self.values[name]) == self._digests.get(name)
            merge(name, value, *changes)
            self._digests[name] = digest_of(value) if was_as_sent else None

    @without_collection
    def note_as_pulled(self, serial: int, names: Iterable[str]) -> None:
        """Notes that the notebook has the same values, and that its later values may point at objects in them."""
        for name in names:
            found = fingerprints.with_objects(self.values[name], to_notebook=True)
            self._digests[name] = found.digest if found else None
            sent_objects.hold_pulled(serial, name, found.objects.values() if found else ())

    def _save_changed(self, replaced: dict[str, Any], saver: Saver) -> None:
        changed = [
            name
            for name, old in replaced.items()
            if _may_hold_work(old) and (digest_of(old) or False) != self._digests.get(name)
        ]
        if changed:
            saver.save_replaced({**self.values, **replaced}, changed)

    def _warn_of_holders(self, replaced: dict[str, Any], renewed: set[str]) -> None:
        """The `renewed` names get a new value from this cell, or from the notebook when they are next used."""
        skipped = {*replaced, *renewed, "__builtins__"}
        kept = {name: value for name, value in self.values.items() if name not in skipped}
        for name, old in replaced.items():
            if holders := still_holding(old, self.values[name], kept):
                verb, them = ("refers", "it") if len(holders) == 1 else ("refer", "them")
                link.notice(
                    f"the ranks' {notices.quoted(holders)} still {verb} to the `{name}` that was just "
                    f"replaced; create {them} again"
                )

    def mark(self) -> None:
        """Notes each name's object, to find assignments that the top level does not show, such as through `global`."""
        self._marked.clear()
        # A number is kept, so that the next number cannot get its address.
        self._before = {
            name: (id(value), value if type(value) in (int, float) else None) for name, value in self.values.items()
        }

    def note_assignments(self, moved: list[str]) -> set[str]:
        """Returns the names that this cell assigned. The `moved` names only changed their device."""
        rebound = {name for name, value in self.values.items() if self._before.get(name, (0,))[0] != id(value)}
        assigned_now = (rebound.difference(moved) | self._marked.keys()) & self.values.keys()
        self.assigned = (self.assigned | assigned_now) & self.values.keys()
        return assigned_now

    def assign(self, values: dict[str, Any]) -> None:
        self.values.update(values)
        self._marked.update(dict.fromkeys(values))

    def plain_names(self) -> list[str]:
        """The names whose values certainly hold no code."""
        return [name for name, value in self.values.items() if isinstance(name, str) and _is_plain(value)]


def _own_item(items: list[Any] | None, trial: int) -> Any:
    if items is not None:
        return items[trial]
    sent, found = parcel.being_loaded(), []
    stream, *buffers = map(sent.extra, range(*sent.header.items[trial : trial + 2]))
    parcel.load_named(stream, buffers, ["the trial's item"], lambda _, item: found.append(item))
    return found[0]


def _load_with_sent_objects(stream: Any, buffers: Iterable[Any]) -> None:
    class Unpickler(pickle.Unpickler):
        def persistent_load(self, key: Any) -> Any:
            return sent_objects.recall(key)

    Unpickler(io.BytesIO(stream), buffers=buffers).load()


def _reload(modules: list[str]) -> None:
    """Reloads as `%autoreload` does, so that existing functions and instances get the new code."""
    import importlib

    from IPython.extensions.autoreload import superreload

    importlib.invalidate_caches()
    for name in filter(sys.modules.__contains__, modules):
        node_paths.prefer_copy_of(name)
        superreload(sys.modules[name], importlib.reload, {})


def _may_hold_work(value: Any) -> bool:
    return type(value) not in references.SCALARS and not issubclass(type(value), type | FunctionType | ModuleType)


def _is_plain(value: Any) -> bool:
    kind = type(value)
    if kind in (list, tuple, dict):
        parts = value.values() if kind is dict else value
        return len(value) <= 1000 and references.SCALARS.issuperset(map(type, parts))
    is_array = (kind.__module__, kind.__name__) == ("numpy", "ndarray") and not value.dtype.hasobject
    return kind in references.SCALARS or is_array or (kind.__module__, kind.__name__) == ("torch", "Tensor")
