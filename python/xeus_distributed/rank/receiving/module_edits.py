"""Makes the notebook's edits to this rank's modules, each once the rank has imported its module."""

from __future__ import annotations

import base64
import contextlib
import pickle
import sys
import threading
from collections.abc import Iterator
from importlib import import_module
from importlib.machinery import ModuleSpec
from typing import Any

from ...changes import edits
from ...changes.edits import Edit, Undo
from ...changes.packed import PackedEdit, unpack
from ...common.cell_format import BOOKKEEPING, ModuleChanges
from ...common.import_entries import package_of
from ...common.import_hooks import around_loads, bind_in_package
from ...common.installed import is_users_spec
from ...transfer.scan import TransferError
from .. import link

_OURS_OR_STANDARD = sys.stdlib_module_names | {"xeus_distributed"}
Wanted = dict[str, Edit | PackedEdit]


class _ImportsUnderWay(threading.local):
    def __init__(self) -> None:
        self.contexts: list[contextlib.ExitStack] = []
        self.libraries = 0
        """How many installed modules are being imported. Unpickling an edit meanwhile could find one half made."""


class ModuleEditor:
    """Keeps this rank's modules as the notebook's edits want them.

    It makes each edit once its module has been imported, and undoes those that are no longer wanted.
    """

    def __init__(self) -> None:
        self._wanted: Wanted = {}
        self._made: dict[str, tuple[Edit | PackedEdit, Undo | None]] = {}
        self._called: set[str] = set()
        self._earlier: dict[str, str] = {}
        self._in_effect: str | None = None
        self._plugins: dict[str, list[str]] = {}
        self._loading = _ImportsUnderWay()
        self._settling = threading.Lock()
        around_loads(self._before_load, self._after_load)

    def begin_cell(self, changes: ModuleChanges) -> None:
        self._earlier = {code: packed for codes, packed in changes["earlier"] for code in codes}
        self._plugins = {name: changed for name, changed in changes["plugins"].items() if name not in sys.modules}
        for name in changes["undone"]:
            self._wanted.pop(name, None)
        self._settle()

    def take(self, name: str, edit: Edit | PackedEdit) -> None:
        self._wanted[name] = edit
        self._settle()

    def names(self) -> list[str]:
        return list(self._wanted)

    @contextlib.contextmanager
    def as_before(self, code: str) -> Iterator[None]:
        """In the block, modules are as the notebook had them when it ran that module of the user's, or that set-up."""
        if (packed := self._earlier.get(code)) is None or packed is self._in_effect:
            yield
            return
        outer = self._wanted, self._in_effect
        bookkeeping = {name: edit for name, edit in self._wanted.items() if name.endswith(BOOKKEEPING)}
        self._wanted, self._in_effect = bookkeeping | pickle.loads(base64.b64decode(packed)), packed
        try:
            self._settle()
            yield
        finally:
            self._wanted, self._in_effect = outer
            self._settle()

    def _before_load(self, spec: ModuleSpec) -> None:
        context = contextlib.ExitStack()
        if is_users_spec(spec):
            # A reload is about to wipe out the edits to the module.
            self._made = {name: made for name, made in self._made.items() if made[0].root != spec.name}
            context.enter_context(self.as_before(spec.name))
        else:
            self._loading.libraries += 1
        self._loading.contexts.append(context)

    def _after_load(self, spec: ModuleSpec) -> None:
        self._loading.libraries -= not is_users_spec(spec)
        if not self._loading.libraries:
            bind_in_package(spec.name)
        self._loading.contexts.pop().close()
        # Our own threads import too, and a plugin that one of them began could meet the cell's import half-way.
        is_ours_or_standard = package_of(spec.name) in _OURS_OR_STANDARD
        if not is_ours_or_standard or threading.get_ident() == threading.main_thread().ident:
            self._settle()

    def _settle(self) -> None:
        """Brings the modules that have been imported into the wanted state."""
        if self._loading.libraries or self._settling.locked():
            return
        while not self._loading.contexts and (plugin := self._due_plugin()):
            del self._plugins[plugin]
            try:
                import_module(plugin)
            except ModuleNotFoundError as error:
                link.notice(f"the notebook's `import {plugin}`, which changed other modules, fails here ({error})")
        with self._settling:
            for name, (edit, undo) in reversed(list(self._made.items())):
                if self._wanted.get(name) is not edit:
                    del self._made[name]
                    if undo is not None:
                        undo()
            # An edit's value can import the module that another edit is for.
            while due := self._due_edits():
                for name, edit in due.items():
                    self._make(name, edit)

    def _due_plugin(self) -> str:
        return next((plugin for plugin, packages in self._plugins.items() if any(map(_is_imported, packages))), "")

    def _due_edits(self) -> Wanted:
        return {name: edit for name, edit in self._wanted.items() if name not in self._made and _is_imported(edit.root)}

    def _make(self, name: str, sent: Edit | PackedEdit) -> None:
        self._made[name] = sent, None
        if name in self._called:
            return
        try:
            edit = unpack(sent) if isinstance(sent, PackedEdit) else sent
            self._made[name] = sent, _make_in_module(edit)
        except Exception as error:
            problem = (
                f"the notebook's change to `{name[1:].partition('. ')[0]}` could not be made in this rank "
                f"({type(error).__name__}: {error}). Make it in a cell that starts with %%distributed setup=NAME"
            )
            if sent.is_sure:
                raise TransferError(problem) from None
            if not isinstance(error, LookupError):
                link.notice(problem)
        else:
            if edit.path[-1].kind == "call":
                self._called.add(name)


def _is_imported(name: str) -> bool:
    module: Any = sys.modules.get(name)
    return module is not None and not getattr(
        (edits.attributes_of(module) or {}).get("__spec__"), "_initializing", False
    )


def _make_in_module(edit: Edit) -> Undo | None:
    module = sys.modules[edit.root]
    before = edits.read(edits.follow(module, edit.path[:-1]), edit.path[-1])
    undo = edits.make(module, edit.path, edit.value)
    edits.note_displaced(edit, before)
    return undo
