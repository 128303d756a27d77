"""The steps of one map, which every rank goes through together."""

from __future__ import annotations

import array
import ast
import contextlib
import contextvars
import hashlib
import inspect
import linecache
import operator
import re
from collections.abc import Callable
from types import FrameType
from typing import Any

from .. import _core
from ..common import notices
from . import bar, outcome, resuming
from .alone import Alone
from .items import Items
from .journal import Journal
from .team import Team, of_rank
from .working import Worker, batches_of

_is_inside_a_map = contextvars.ContextVar("is_inside_a_map", default=False)


def run(function: Any, items: Any, batch_size: Any, resume: bool, errors: str, caller: FrameType | None) -> Any:
    if not callable(function):
        raise TypeError(f"map takes the function first, and then the items; it got a {type(function).__name__} first")
    if errors not in ("raise", "keep"):
        raise ValueError(f'errors= is "raise" or "keep", not {errors!r}')
    if batch_size is not None and (batch_size := operator.index(batch_size)) < 1:
        raise ValueError(f"batch_size= is at least 1, not {batch_size}")
    label = _label_of(function, caller)
    team = (None if _is_inside_a_map.get() else of_rank()) or Alone(label)
    token = _is_inside_a_map.set(True)
    try:
        with contextlib.closing(_Map(team, label, function, Items(items), batch_size)) as shared:
            return shared.run(bool(resume), errors == "keep")
    finally:
        _is_inside_a_map.reset(token)


def _label_of(function: Callable[..., Any], caller: FrameType | None) -> str:
    """The function as the call spells it, which tells `first.encode` from `second.encode` in any later kernel too."""
    with contextlib.suppress(Exception):
        assert caller is not None
        place = inspect.getframeinfo(caller, 0).positions
        assert place is not None and place.lineno is not None
        lines = [
            one.encode() for one in linecache.getlines(caller.f_code.co_filename)[place.lineno - 1 : place.end_lineno]
        ]
        lines[-1] = lines[-1][: place.end_col_offset]
        call: Any = ast.parse(b"".join(lines)[place.col_offset :], mode="eval").body
        spelt = call.args[0] if call.args else next(one.value for one in call.keywords if one.arg == "function")
        return f"{ast.unparse(spelt)} {getattr(function, '__qualname__', '')}"
    return getattr(function, "__qualname__", type(function).__qualname__)


class _Map:
    def __init__(
        self, team: Team, label: str, function: Callable[..., Any], items: Items, batch_size: int | None
    ) -> None:
        self._team, self._function, self._items, self._batch_size = team, function, items, batch_size
        self._key = hashlib.blake2b(
            ascii([team.scope(), label, batch_size is None]).encode(), digest_size=8
        ).hexdigest()
        self._digest_of_function = ""
        self._occurrence = team.calls[self._key]
        team.calls[self._key] += 1
        self._journal = Journal(team, self._key, self._occurrence)
        team.on_received = self._journal.add_from

    def close(self) -> None:
        self._team.on_received = lambda sender, content: None
        self._journal.close()

    def run(self, resume: bool, keeps_errors: bool) -> Any:
        team, count, digests = self._team, self._items.count, self._items.digests()
        options = f"batch_size={self._batch_size}, resume={resume}, errors={'keep' if keeps_errors else 'raise'}"
        own = {"node": team.node, "count": count, "digest": _core.hash_bytes(digests), "options": options}
        everyone = team.meet(own, is_opening=True)
        _check_that_they_agree(everyone)
        if not count:
            return []
        leaders = {facts["node"]: rank for rank, facts in sorted(everyone.items(), reverse=True)}
        neighbours = [rank for rank, facts in everyone.items() if facts["node"] == team.node]
        self._journal.other_nodes = [rank for node, rank in leaders.items() if node != team.node]
        is_first, is_leader = team.rank == min(everyone), team.rank == leaders[team.node]
        if is_first and team.may_restart:
            self._digest_of_function = resuming.digest_of(self._function)
            self._journal.note_function(self._digest_of_function)
        missing = self._take_over(digests, is_first, is_leader, resume) if resume or team.attempt else [[0, count]]
        taken_over = count - sum(stop - start for start, stop in missing)
        worker = Worker(self._function, self._items, digests, self._batch_size, self._journal)
        with bar.shown(team, count, taken_over) if is_first else contextlib.nullcontext():
            worker.work(team, batches_of(missing, self._batch_size or 1), len(everyone), may_give_up=not taken_over)
            written = team.meet({"paths": self._journal.paths(), "is_stored": self._journal.is_stored})
        # What other nodes passed on has all come by now, and may be in files that were opened during the wait.
        paths = [*self._journal.paths(), *(one for rank in neighbours[1:] for one in written[rank]["paths"])]
        is_stored = all(facts["is_stored"] for facts in written.values())
        file = outcome.write(paths, count, keeps_errors, is_stored) if is_leader else None
        path = team.meet({"path": file and file.path})[leaders[team.node]]["path"]
        try:
            result = outcome.read(path)
        finally:
            team.meet({})
        if is_leader:
            self._journal.mark_finished()
            team.when_delivered(self._journal.drop)
        return result

    def _take_over(self, digests: array.array[int], is_first: bool, is_leader: bool, resume: bool) -> list[list[int]]:
        """Returns where each stretch of items without a result starts and stops."""
        team, found = self._team, dict[str, Any]()
        if is_first:
            has_result, is_used_up = bytearray(len(digests)), False
            if (
                folder := resuming.find(team, self._key, self._occurrence, not resume, self._digest_of_function)
            ) is not None:
                has_result, is_used_up = resuming.take_over(folder, digests, self._journal)
                notices.say(
                    f"map took over {sum(has_result)} of its {len(digests)} results from {folder.parents[1].name}"
                )
            missing = [one.span() for one in re.finditer(b"\0+", has_result)]
            found = {"missing": missing, "used_up": resuming.name_of(folder) if folder and is_used_up else ""}
        everyone = team.meet(found)
        found = everyone[min(everyone)]
        if found["used_up"] and is_leader:
            resuming.drop(team, found["used_up"])
        return found["missing"]


def _check_that_they_agree(everyone: dict[int, dict[str, Any]]) -> None:
    first, expected = min(everyone.items())
    for rank, facts in everyone.items():
        if facts["options"] != expected["options"]:
            raise ValueError(
                f"rank {first} called map with {expected['options']}, and rank {rank} with {facts['options']}"
            )
    if others := [rank for rank, facts in everyone.items() if facts["digest"] != expected["digest"]]:
        count = everyone[others[0]]["count"]
        how = "others, or in another order" if count == expected["count"] else count
        raise ValueError(
            f"rank {first} called map with {expected['count']} items, and rank {', '.join(map(str, others[:10]))} with "
            f"{how}. Every rank has to pass all the items; map shares them out itself"
        )
