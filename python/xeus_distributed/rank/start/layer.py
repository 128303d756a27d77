"""One process of a template. It forks a rank if it has all that the cell imports, and otherwise hands the order on.

The cell's further imports run in a child layer. So a cell with other imports costs only that child, and an import that
makes forks unsafe spoils only the child, which then becomes one rank itself.
"""

from __future__ import annotations

import contextlib
import gc
import itertools
import json
import os
import select
import socket
import sys
import tempfile
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, NoReturn

from ...common import import_entries
from ...common.import_entries import packages_of
from ...transfer.frameworks import in_use
from .. import ending, frameworks, link
from . import careful_import, forking, orders, random_streams
from .careful_import import Harm, Obstacle
from .imported_files import ImportedFiles
from .orders import Order
from .replaced_names import ReplacedNames


class _Child(NamedTuple):
    """A child layer: the socket to it, the packages that it imports, and the modules that it was forked with."""

    channel: socket.socket
    packages: list[str]
    modules_of_parent: frozenset[str]


class Layer:
    """One process of a template, with the imports that it has run. It serves an order by a fork or through a child."""

    def __init__(self, state_file: str, source: socket.socket) -> None:
        self.source = source
        """Where this layer's orders come from."""
        self.files = ImportedFiles()
        self.obstacles: dict[str, Obstacle] = {}
        self._state_file = state_file
        self._done: set[str] = set()
        self._printed: list[tuple[int, bytes]] = []
        self._replaced = ReplacedNames()
        self._child: _Child | None = None
        self._import_in_child = ""
        self._keeper: socket.socket | None = None
        self._checked_run: bytes | None = None
        self._is_settled = False
        self._state = ""

    def wait_for_order(self, seconds: float | None) -> bool:
        waiting = select.poll()
        waiting.register(self.source, select.POLLIN)
        has_order = bool(waiting.poll(None if seconds is None else 1000 * seconds))
        with contextlib.suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
        return has_order

    def is_stale(self, order: Order) -> bool:
        """A sweep checks once, so its trials all run the same code."""
        run, checked = order.entries.get(b"TORCHELASTIC_RUN_ID"), self._checked_run
        self._checked_run = run
        return (run is None or run != checked) and self.files.have_changed()

    def lacks(self, entry: str) -> bool:
        return entry not in self._done and not import_entries.is_loaded(entry)

    def load(self, entry: str, order: Order) -> Obstacle | None:
        self._write_state("importing")
        self._done.add(entry)
        self._is_settled = False
        with self.files.noting_reads(entry):
            obstacle = careful_import.run(entry, order.words("of_one_run"))
        self.files.note_new_modules()
        return obstacle

    def serve(self, order: Order) -> None:
        self._settle()
        self._hear_from_child()
        outlives_kernel = bool(order.entries[b"outlives_kernel"])
        if missing := self._for_child(order, outlives_kernel):
            self._hand_on(order, missing)
        else:
            if order.is_for_rank and (keeper := forking.fork_under_keeper(outlives_kernel)):
                self._close_sockets()
                forking.become_rank(order, keeper, self._printed, is_copy=True)
            self._write_state("ready")
        order.close()

    def _for_child(self, order: Order, outlives_kernel: bool) -> list[str]:
        """The next imports to run in a child. Those before a known obstacle get a layer that can be forked."""
        unbearable = Harm.USELESS if order.is_for_rank else Harm.HOLDS_DEVICE
        if outlives_kernel:
            # A layer that becomes a rank stays among the kernel's descendants.
            unbearable = Harm.NO_FORKS
        missing = list(filter(self.lacks, order.words("wanted")))
        # A child whose first import forbids forks has nothing more to lose by the next ones.
        limit = unbearable if missing and missing[0] in self.obstacles else Harm.NO_FORKS
        return list(
            itertools.takewhile(
                lambda entry: entry not in self.obstacles or self.obstacles[entry].harm < limit, missing
            )
        )

    def _hand_on(self, order: Order, missing: list[str]) -> None:
        wanted = packages_of(order.words("wanted"))
        if (child := self._child) is not None:
            # A package that this layer has imported since the fork would come too late in the child.
            is_behind = any(package in sys.modules and package not in child.modules_of_parent for package in wanted)
            if not is_behind and packages_of(missing)[: len(child.packages)] == child.packages:
                with contextlib.suppress(OSError):
                    return order.pass_on(child.channel)
            child.channel.close()
        self._write_state("importing")
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._child, self._import_in_child = _Child(ours, packages_of(missing), frozenset(sys.modules)), ""
        if keeper := forking.fork_under_keeper(outlives_kernel=False):
            self._close_sockets()
            self.source, self._keeper, self._child = theirs, keeper, None
            self._live_as_child(order, missing)
        theirs.close()
        self._state = ""

    def _hear_from_child(self) -> None:
        while self._child is not None:
            try:
                message = self._child.channel.recv(1 << 16, socket.MSG_DONTWAIT)
            except BlockingIOError:
                return
            except ConnectionError:
                # The first read reports the orders that the child left unread. Its last words are still there.
                continue
            if message:
                self._note_childs_report(*json.loads(message))
            else:
                if self._import_in_child:
                    self._note_childs_report(self._import_in_child, Harm.USELESS, "ends its process")
                self._child.channel.close()
                self._child = None

    def _note_childs_report(self, entry: str, harm: int | None, reason: str) -> None:
        """A `harm` of None says that the child has begun the import, and 0 that the import did no harm."""
        self._import_in_child = entry if harm is None else ""
        if harm is not None:
            self.obstacles.pop(entry, None)
        if harm:
            self.obstacles[entry] = Obstacle(entry, Harm(harm), reason)

    def _live_as_child(self, first: Order, entries: list[str]) -> NoReturn:
        """Runs the imports and serves orders. An exit drops the orders in hand, which their agents then send again."""
        link.speak_for_this_process()
        random_streams.renew()
        self.files.leave_to_parent()
        harm = self._load_for_cell(entries, first)
        order: Order | None = first
        while order is not None and harm < Harm.USELESS and not self.is_stale(order):
            if obstacle := self._replaced.obstacle_to(order.words("wanted")):
                self._report_to_parent(obstacle)
                break
            if not harm:
                self.serve(order)
            elif order.entries[b"outlives_kernel"] or (harm == Harm.HOLDS_DEVICE and not order.is_for_rank):
                break
            else:
                self._settle()
                self._write_state("ready")
                if order.is_for_rank and self._keeper is not None:
                    self.source.close()
                    forking.become_rank(order, self._keeper, self._printed, is_copy=False)
            self.wait_for_order(None)
            order = orders.receive(self.source)
        self._write_state("ready")
        os._exit(0)

    def _load_for_cell(self, entries: list[str], order: Order) -> int:
        """Returns the worst harm that an import has done, or 0."""
        worst = 0
        with self._output_kept():
            for entry in filter(self.lacks, entries):
                # An import can end the process without a word, so the parent hears of it beforehand.
                self._report_to_parent((entry, None, ""))
                with self._replaced.watching(entry):
                    obstacle = self.load(entry, order)
                is_news = obstacle is not None and obstacle.harm > worst
                self._report_to_parent(obstacle if obstacle is not None and is_news else (entry, 0, ""))
                if obstacle is not None and is_news:
                    self.obstacles[entry], worst = obstacle, obstacle.harm
                if worst == Harm.USELESS:
                    break
        return worst

    def _report_to_parent(self, finding: tuple[str, int | None, str]) -> None:
        with contextlib.suppress(OSError):
            self.source.send(json.dumps(finding).encode(), socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)

    @contextlib.contextmanager
    def _output_kept(self) -> Iterator[None]:
        for descriptor in (1, 2):
            with tempfile.TemporaryFile(dir=os.path.dirname(self._state_file)) as file:
                os.dup2(file.fileno(), descriptor)
        yield
        ending.flush_streams()
        for descriptor in (1, 2):
            self._printed.append((descriptor, os.pread(descriptor, os.fstat(descriptor).st_size, 0)))
            os.dup2(0, descriptor)

    def _settle(self) -> None:
        """Does once what each rank would otherwise do after these imports."""
        if self._is_settled:
            return
        self._is_settled = True
        in_use()
        from ...state import generators, loggers, settings, warning_filters  # noqa: F401
        from ..receiving import module_edits  # noqa: F401

        objects = gc.get_objects()
        random_streams.note_generators_among(objects)
        finalizers = [candidate for candidate in objects if type(candidate) is weakref.finalize]
        for finalizer in finalizers:
            # A folder of generated modules must outlast the first of the ranks that share it.
            if (waiting := finalizer.peek()) and careful_import.is_folder_of_code(waiting[0]):
                finalizer.detach()
        del objects
        frameworks.shorten_exit(finalizers)
        ending.freeze()
        self.files.note_new_modules()

    def _close_sockets(self) -> None:
        for connection in (self.source, self._keeper, self._child and self._child.channel):
            if connection is not None:
                connection.close()

    def _write_state(self, word: str) -> None:
        """Writes what `%distributed status` shows."""
        state = f"{word}\n{next(reversed(self.obstacles.values())).describe() if self.obstacles else ''}"
        if state != self._state or self._child is not None:
            self._state = state
            with contextlib.suppress(OSError):
                # The file is replaced whole, since an empty one reads as a template that is still starting.
                draft = Path(f"{self._state_file}.{os.getpid()}")
                draft.write_text(state, errors="replace")
                draft.replace(self._state_file)
