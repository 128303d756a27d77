"""`pull=` and `gather=`: binds all of the results in the notebook, or none."""

from __future__ import annotations

from typing import Any

from .. import _core
from ..errors import RankError
from ..transfer import parcel
from ..transfer.survey import TransferError


def bind(namespace: dict[str, Any], options: _core.Options, members: list[dict[str, Any]]) -> dict[str, Any]:
    """Returns what it bound. A trial whose results are missing or broken gets a RankError in their place."""
    wanted = {*options.pull, *options.gather}
    helpers: list[str] = []
    bound: dict[str, Any] = {name: [] for name in options.gather}

    def load(member: dict[str, Any]) -> dict[str, Any]:
        values: dict[str, Any] = {}

        def receive(name: str, value: Any) -> None:
            if name in wanted:
                values[name] = value
            elif name not in namespace:
                # At once, since rebuilding the next value may run code that reads it.
                helpers.append(name)
                namespace[name] = value

        sent = parcel.Parcel(member["results"])
        parcel.import_submodules(sent.header["imports"])
        sent.load(receive)
        return values

    try:
        for index, member in enumerate(members):
            if member["results"] is not None and member["error"] is None:
                try:
                    values = load(member)
                except TransferError as error:
                    if not options.each:
                        raise RankError(
                            f"rank {index} finished, but {error}; no result was bound", rank=index
                        ) from None
                    member["error"] = {"headline": f"trial {index} finished, but {error}", "rank": index}
            elif member["error"] is None:
                continue
            if member["error"] is not None:
                values = dict.fromkeys(options.gather, RankError(**member["error"]))
            for name, value in values.items():
                if name in options.gather:
                    bound[name].append(value)
                else:
                    bound[name] = value
    except BaseException:
        for name in helpers:
            del namespace[name]
        raise
    namespace.update(bound)
    return bound
