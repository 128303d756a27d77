"""A template's first layer, which follows the notebook's imports and starts again if one makes forks unsafe."""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import signal
import socket
import sys
import time
from pathlib import Path
from typing import NoReturn

from ...common.import_entries import package_of, packages_of
from ...node import node_paths
from .. import link
from ..receiving import variables
from . import forking, orders, random_streams
from .careful_import import Harm, Obstacle
from .layer import Layer
from .orders import Order

_LISTENER = 5
_BARRIER = "XEUS_DISTRIBUTED_TEMPLATE_BARRIER"
_LOOK_EVERY = 1.0


def serve(settings: str) -> None:
    """Returns only in a process that has become a rank."""
    with contextlib.suppress(forking.IsRank):
        _Template(settings).serve()


class _Template:
    """Accepts orders on the template's socket and gives them to the first layer, until it has been idle too long."""

    def __init__(self, settings: str) -> None:
        milliseconds, _, state_file = settings.partition(" ")
        self._socket_path = state_file.removesuffix(".state")
        self._idle_seconds = int(milliseconds) / 1000
        self._directory = os.getcwd()
        self._variables = Path("/proc/self/environ").read_bytes()
        os.set_inheritable(_LISTENER, False)
        self._layer = Layer(state_file, socket.socket(fileno=_LISTENER))
        self._followed: list[str] = []
        self._busy_folders: set[bytes] = set()
        self._barrier = ""
        """The first of the notebook's imports that this layer must not run."""
        if barrier := json.loads(os.environ.pop(_BARRIER, "null")):
            self._barrier = barrier[0]
            self._layer.obstacles[barrier[0]] = Obstacle(barrier[0], Harm(barrier[1]), barrier[2])
        forking.name_as_template()
        link.speak_for_this_process()
        node_paths.fill_in_home(())
        variables.note_as_given(os.environb)
        random_streams.install()

    def serve(self) -> NoReturn:
        layer, used_at = self._layer, time.monotonic()
        while time.monotonic() < used_at + self._idle_seconds:
            if layer.wait_for_order(_LOOK_EVERY):
                with layer.source.accept()[0] as connection:
                    order = orders.receive(connection)
                if order is not None:
                    self._take(order)
            # A template waits as long as its ranks' cell runs, so that the rerun finds it.
            elif not (busy := set(filter(os.path.isdir, self._busy_folders))):
                continue
            else:
                self._busy_folders = busy
            used_at = time.monotonic()
        os._exit(0)

    def _take(self, order: Order) -> None:
        if self._layer.is_stale(order):
            self._start_again(None, order)
        self._busy_folders.add(order.entries.get(b"XEUS_DISTRIBUTED_FOLDER", b""))
        if self._follow(order):
            # A layer that somebody has stopped would hold the order for ever. The layers share this process group.
            os.killpg(0, signal.SIGCONT)
            self._layer.serve(order)

    def _follow(self, order: Order) -> bool:
        """Returns False if a later order has made an order to prepare moot."""
        entries = list(itertools.takewhile(self._barrier.__ne__, order.words("followed")))
        done = set(self._followed)
        last_done = max((index for index, entry in enumerate(entries) if entry in done), default=0)
        if any(package_of(entry) not in sys.modules for entry in entries[:last_done]):
            self._start_again(self._layer.obstacles.get(self._barrier), order)
        if order.is_for_rank:
            # A cell that is waiting needs no more than the last of its own packages.
            wanted = packages_of(order.words("wanted"))
            while entries and package_of(entries[-1]) not in wanted:
                entries.pop()
        for entry in filter(self._layer.lacks, entries):
            if not order.is_for_rank and self._layer.wait_for_order(0):
                return False
            self._followed.append(entry)
            if (obstacle := self._layer.load(entry, order)) is not None:
                self._start_again(obstacle, order)
        return True

    def _start_again(self, barrier: Obstacle | None, order: Order) -> NoReturn:
        """An agent sends a dropped order again. An order to prepare is put back for the new process."""
        if not order.is_for_rank:
            self._put_back(order)
        environment = dict(variable.partition(b"=")[::2] for variable in self._variables.split(b"\0") if variable)
        environment[_BARRIER.encode()] = json.dumps(barrier).encode()
        os.chdir(self._directory)
        os.set_inheritable(_LISTENER, True)
        forking.close_descriptors_except(link.STACK_DESCRIPTOR, link.CONTROL_DESCRIPTOR, _LISTENER)
        os.execve(sys.orig_argv[0], sys.orig_argv, environment)

    def _put_back(self, order: Order) -> None:
        folder, name = os.path.split(self._socket_path)
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as connection:
            # A socket's address is short, and the folder's name may be long.
            os.chdir(folder)
            connection.connect(name)
            order.pass_on(connection)
