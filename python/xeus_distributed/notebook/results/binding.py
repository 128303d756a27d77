"""`pull=` and `gather=`: binds all of the results in the notebook, or none."""

from __future__ import annotations

import contextlib
import importlib
from collections.abc import Callable
from typing import Any

from ...common import notices
from ...errors import RankError, error_of
from ...transfer import carried_modules, fingerprints, parcel, salvage, stored_code
from ...transfer.garbage import collection_paused
from ...transfer.referred import Absent
from ...transfer.scan import TransferError
from ...transfer.stored_parcel import DamagedSave
from .unbound import Unbound

_ABSENT = object()
Loader = Callable[[Callable[[str, Any], None]], object]


class Binder:
    """Unpickles the ranks' results into the notebook's namespace.

    Code that a cell defined comes back with its helpers, the globals that it reads. A helper is bound only where the
    user has no such name.
    """

    def __init__(self, namespace: dict[str, Any], new_folder: Callable[[], str]) -> None:
        self._namespace, self._new_folder = namespace, new_folder
        self._helpers: dict[str, Any] = {}

    def replaceable(self) -> set[str]:
        """The helpers of earlier results that the user has not rebound. An edited cell's helpers replace them."""
        self._helpers = {
            name: value for name, value in self._helpers.items() if self._namespace.get(name, _ABSENT) is value
        }
        return set(self._helpers)

    def _is_users(self, name: str) -> bool:
        return name in self._namespace and name not in self.replaceable()

    def bind(self, unbound: Unbound) -> dict[int, RankError]:
        """Binds the results. Returns the errors that are gathered for trials whose results are missing or broken."""
        try:
            options, results = unbound.options, unbound.results()
        except TransferError as error:
            raise RankError(f"the ranks finished, but {error}; no result was bound") from None
        errors = {
            index: error_of(failure) for index, task in enumerate(unbound.outcome.tasks) if (failure := task.error)
        }
        before: dict[str, Any] = {}
        linked: list[str] = []
        bound: dict[str, Any] = {name: [] for name in options.gather}
        try:
            for index in range(len(unbound.outcome.tasks)):
                values: dict[str, Any] = {}
                if index in results and index not in errors:
                    linked += results[index].header.linked
                    wanted = {*options.pull, *options.gather, *linked}
                    try:
                        values = self._load(results[index], wanted, before, results[index].load)
                    except TransferError as error:
                        if not options.each:
                            raise RankError(
                                f"rank {index} finished, but {error}; no result was bound", rank=index
                            ) from None
                        errors[index] = RankError(f"trial {index} finished, but {error}", rank=index)
                        values, _ = self._load_what_it_can(results[index], wanted, before)
                if index in errors:
                    values = dict.fromkeys(options.gather, errors[index]) | values
                for name, value in values.items():
                    if name in options.gather:
                        bound[name].append(value)
                    else:
                        bound[name] = value
        except BaseException:
            self._namespace.update(before)
            for name, value in before.items():
                if value is _ABSENT:
                    del self._namespace[name]
            raise
        self._namespace.update(bound)
        unbound.run.bound, unbound.run.bound_tasks = bound, results.keys() - errors.keys()
        self._helpers.update((name, self._namespace[name]) for name in before)
        if linked:
            verb = "shares" if len(linked) == 1 else "share"
            notices.say(f"{notices.quoted(linked)} {verb} tensors with what was pulled, and came back too")
        return errors

    def unpack(self, sent: parcel.Parcel, wanted: set[str]) -> tuple[dict[str, Any], dict[str, str]]:
        """The values that can be rebuilt, and why each of the others cannot. Only their helpers are bound."""
        before: dict[str, Any] = {}
        try:
            return self._load(sent, wanted, before, sent.load), {}
        except DamagedSave:
            raise
        except TransferError:
            return self._load_what_it_can(sent, wanted, before)
        finally:
            self._helpers.update((name, self._namespace[name]) for name in before)

    def _load_what_it_can(
        self, sent: parcel.Parcel, wanted: set[str], before: dict[str, Any]
    ) -> tuple[dict[str, Any], dict[str, str]]:
        problems: dict[str, str] = {}
        try:
            values = self._load(sent, wanted, before, lambda take: problems.update(salvage.load(sent, take) or {}))
            return values, problems
        except TransferError as error:
            return {}, dict.fromkeys(wanted, str(error))

    def _load(self, sent: parcel.Parcel, wanted: set[str], before: dict[str, Any], load: Loader) -> dict[str, Any]:
        values = {}
        replaceable = self.replaceable()
        clashes = {name for name in sent.header.clashes if name not in before and self._is_users(name)}
        kept_out = {}

        def receive(name: str, value: Any) -> None:
            if name in wanted:
                values[name] = value
            elif type(value) is Absent:
                clashes.discard(name)
            elif name not in before and (name not in self._namespace or name in replaceable):
                # A helper is bound at once, since rebuilding the next value may run code that reads it.
                before[name] = self._namespace.get(name, _ABSENT)
                self._namespace[name] = value
            elif name in clashes:
                kept_out[name] = value

        stored_code.prepare_for(sent.header)
        with carried_modules.provided(sent.header.modules, self._new_folder):
            for module in sent.header.imports:
                # An import that only works in a rank costs just the values that need it, which are named next.
                with contextlib.suppress(Exception, SystemExit):
                    importlib.import_module(module)
            with collection_paused():
                load(receive)
        for name in sorted(clashes):
            lead = f"code that came back reads `{name}`, and here it sees the notebook's"
            if name not in kept_out:
                notices.say(f"{lead}, not the cell's; pull it too")
            elif not fingerprints.are_same(kept_out[name], self._namespace[name]):
                notices.say(f"{lead}, not the job's; for that one, run `del {name}` and fetch the results again")
        return values
