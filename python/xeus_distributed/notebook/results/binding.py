"""`pull=` and `gather=`: binds all of the results in the notebook, or none."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ... import _core
from ...common import notices
from ...errors import RankError
from ...transfer import fingerprints, parcel, stored_code
from ...transfer.garbage import collection_paused
from ...transfer.scan import TransferError

_ABSENT = object()
Loader = Callable[[Callable[[str, Any], None]], object]


class Binder:
    """Code that a cell defined comes back with its helpers, which are bound where the user has no such name."""

    def __init__(self, namespace: dict[str, Any]) -> None:
        self._namespace = namespace
        self._helpers: dict[str, Any] = {}

    def replaceable(self) -> set[str]:
        """The helpers of earlier results that the user has not rebound. An edited cell's take their place."""
        self._helpers = {
            name: value for name, value in self._helpers.items() if self._namespace.get(name, _ABSENT) is value
        }
        return set(self._helpers)

    def _is_users(self, name: str) -> bool:
        return name in self._namespace and name not in self.replaceable()

    def bind(self, options: _core.Options, tasks: list[dict[str, Any]]) -> dict[str, Any]:
        """Returns what it bound. A trial whose results are missing or broken gets a RankError in their place."""
        before: dict[str, Any] = {}
        linked: list[str] = []
        bound: dict[str, Any] = {name: [] for name in options.gather}
        try:
            for index, task in enumerate(tasks):
                values = {}
                try:
                    if task["results"] is not None and task["error"] is None:
                        sent = parcel.Parcel(task["results"])
                        linked += sent.header["linked"]
                        values = self._load(sent, {*options.pull, *options.gather, *linked}, before, sent.load)
                except TransferError as error:
                    if not options.each:
                        raise RankError(
                            f"rank {index} finished, but {error}; no result was bound", rank=index
                        ) from None
                    task["error"] = {"headline": f"trial {index} finished, but {error}", "rank": index}
                if task["error"] is not None:
                    values = dict.fromkeys(options.gather, RankError(**task["error"]))
                for name, value in values.items():
                    if name in options.gather:
                        bound[name].append(value)
                    else:
                        bound[name] = value
        except BaseException:
            self._namespace.update(before)
            for name in (name for name, value in before.items() if value is _ABSENT):
                del self._namespace[name]
            raise
        self._namespace.update(bound)
        self._helpers.update((name, self._namespace[name]) for name in before)
        if linked:
            verb = "shares" if len(linked) == 1 else "share"
            notices.say(f"{notices.quoted(linked)} {verb} tensors with what was pulled, and came back too")
        return bound

    def unpack(self, sent: parcel.Parcel, wanted: set[str], load: Loader) -> dict[str, Any]:
        """Binds only the helpers."""
        before: dict[str, Any] = {}
        try:
            return self._load(sent, wanted, before, load)
        finally:
            self._helpers.update((name, self._namespace[name]) for name in before)

    def _load(self, sent: parcel.Parcel, wanted: set[str], before: dict[str, Any], load: Loader) -> dict[str, Any]:
        values = {}
        replaceable = self.replaceable()
        clashes = {name for name in sent.header["clashes"] if name not in before and self._is_users(name)}
        unbound = {}

        def receive(name: str, value: Any) -> None:
            if name in wanted:
                values[name] = value
            elif name not in before and (name not in self._namespace or name in replaceable):
                # A helper is bound at once, since rebuilding the next value may run code that reads it.
                before[name] = self._namespace.get(name, _ABSENT)
                self._namespace[name] = value
            elif name in clashes:
                unbound[name] = value

        stored_code.prepare_for(sent.header)
        parcel.import_submodules(sent.header["imports"])
        with collection_paused():
            load(receive)
        for name in sorted(clashes):
            lead = f"code that came back reads `{name}`, and here it sees the notebook's"
            if name not in unbound:
                notices.say(f"{lead}, not the cell's; pull it too")
            elif not fingerprints.are_same(unbound[name], self._namespace[name]):
                notices.say(f"{lead}, not the job's; for that one, run `del {name}` and fetch the results again")
        return values
