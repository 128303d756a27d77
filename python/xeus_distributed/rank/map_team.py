"""The ranks of a cell, as a `map` sees them. They talk through the supervisor, so they need no process group."""

from __future__ import annotations

import functools
import json
import numbers
import os
import threading
from collections.abc import Callable, Mapping
from typing import Any

from ..common import place
from ..common.cell_format import Description
from ..common.kinds import instance_of
from ..mapping import team as teams
from . import link, messages
from .results.run_folder import RunFolder, stores_for

_receiving: list[MapTeam] = []
_given_variables: set[str] = set()
"""The variables that `env=` has set in any cell so far, since in a group they stay set."""


def install() -> None:
    def find() -> teams.Team | None:
        """Only the main thread gets a team, since the ranks could not match up the maps of several threads."""
        is_cells_own = link.is_rank() and threading.current_thread() is threading.main_thread()
        return link.cell().team if is_cells_own else None

    teams.find_in_ranks_with(find)


def receive(order: messages.PassedOn) -> None:
    for team in _receiving:
        team.on_received(order.sender, order.content)


class MapTeam(teams.Team):
    """A `map`'s team in a rank: it meets the other ranks and claims items through the supervisor."""

    def __init__(self, number: int, cell: Description, folder: RunFolder | None, values: Mapping[str, Any]) -> None:
        self._number, self._cell, self._folder, self._values = number, cell, folder, values
        self.rank, self.node = place.rank, int(os.environ.get("GROUP_RANK", 0))
        self.attempt, self.trial = (0, 0) if folder is None else (folder.attempt, folder.trial)
        run = "" if cell["run"] is None else cell["run"]["notes"]["id"]
        super().__init__(run, teams.CellMaps(f"{run}.{self.attempt}"))
        self._drops: list[Callable[[], None]] = []
        _given_variables.update(cell["given_variables"])

    def meet(self, facts: dict[str, Any], is_opening: bool = False) -> dict[int, dict[str, Any]]:
        _receiving[:] = [self]
        with link.new_request() as (request, answers):
            link.send(messages.Meet(self._number, request, json.dumps([self.rank, facts]), is_opening))
            answer = answers.get()
        if answer.refusal:
            raise RuntimeError(answer.refusal)
        return dict(map(json.loads, answer.texts.splitlines()))

    def claim(self, count: int, done: int = 0, failed: int = 0) -> teams.Claim:
        with link.new_request() as (request, answers):
            link.send(messages.Claim(self._number, request, count, done, failed))
            answer = answers.get()
        return teams.Claim(answer.first, answer.done, answer.failed)

    def pass_on(self, ranks: list[int], content: bytes) -> None:
        link.send(messages.PassOn(self._number, ranks, content))

    def directory(self) -> str:
        return self._cell["directory"]

    def digest_of_edits(self) -> str:
        return self._cell["digest_of_edits"]

    def given_variables(self) -> set[str]:
        return _given_variables

    def settings(self, resume: bool | str) -> list[Any]:
        settings = [self._values.get(name)] if (name := self._cell["item_name"]) else []
        calls = [value for value in self._values.values() if self._cell["is_call"] and type(value) is functools.partial]
        for argument in (argument for call in calls for argument in (*call.args, *call.keywords.values())):
            if instance_of(argument, "torch.nn", "Module"):
                settings.append(list(argument.parameters()))
            # Other large arguments may be the items, whose bad rows the user has mended. A call may pass `resume` on.
            elif (
                _is_setting(argument)
                and type(argument) is not bool
                and not (type(resume) is str and argument == resume)
            ):
                settings.append(argument)
        return settings

    def stores(self) -> list[str]:
        return [] if self._cell["run"] is None else [store.folder for store in stores_for(self._cell["run"])]

    def run_folder(self) -> str:
        if self._folder is None:
            raise OSError("a cell with into= has no folder of its own")
        return self._folder.path()

    def when_delivered(self, drop_batches: Callable[[], None]) -> None:
        self._drops.append(drop_batches)

    def end_cell(self, has_succeeded: bool) -> None:
        """Drops the stored batches only after a success, so that a cell which fails after its map can resume it."""
        if has_succeeded:
            for drop in self._drops:
                drop()


def _is_setting(value: Any) -> bool:
    return all(
        isinstance(part, numbers.Number | str | None) for part in (value.values() if type(value) is dict else [value])
    )
