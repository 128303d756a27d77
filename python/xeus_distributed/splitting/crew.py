"""The notebook's end of its helpers: it connects to them, keeps them up to date, and notices their loss."""

from __future__ import annotations

import contextlib
import functools
import os
import select
import signal
import socket
import struct
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor

from .. import _core
from . import exchanges
from .errors import HelperLost, Unshared
from .state.snapshots import Snapshot
from .state.weights import SentWeights
from .transport import messages
from .transport.link import Link
from .transport.nccl import NcclPair

_FROZEN_SECONDS = 4
_REPORT_SECONDS = 1
_START_SECONDS = 300
_STUCK_SECONDS = 1800
_PROCESSOR_TIMES = slice(11, 13)


class Job(Protocol):
    """The ranks that serve as helpers. A GPU is an index among the visible ones, and None is the CPU."""

    def plan(self, gpu: int | None) -> tuple[int, bool]:
        """How many helpers there would be, and whether each would have a GPU to itself."""

    def start(self, gpu: int | None, address: str) -> None: ...

    def why_ended(self) -> str:
        """Empty while the ranks run. Call it now and then, or ranks that print would block."""

    def new_folder(self) -> str: ...

    def stop(self) -> None:
        """Returns once every process is gone."""


def _status_of(pid: int) -> list[bytes]:
    """The fields after the process's name, of which the first is its state. A process that has gone has none."""
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    return []


def _stopped_descendants() -> Iterator[int]:
    """The suspended processes below this one.

    A helper that has not connected sends no beats, and may wait long for a slow disk, so only its state shows a freeze.
    """
    statuses = {int(name): _status_of(int(name)) for name in os.listdir("/proc") if name.isdecimal()}
    for pid in (pid for pid, status in statuses.items() if status[:1] == [b"T"]):
        ancestor = pid
        while ancestor != os.getpid() and statuses.get(ancestor):
            ancestor = int(statuses[ancestor][1])
        if ancestor == os.getpid():
            yield pid


class _Process:
    """One helper's process, which is frozen if it neither beats nor uses the processor."""

    def __init__(self, pid: int, beats: socket.socket, job: Job) -> None:
        self.pid, self._beats, self._job = pid, beats, job
        self._processor_times: Any = None
        self._seen_at = self._asked_at = self._waiting_since = 0.0
        beats.setblocking(False)

    def check(self) -> None:
        """Raises `HelperLost` if the helper is frozen, stuck or gone.

        It is called repeatedly during a wait, so a gap between two calls means that a new wait has begun.
        """
        now = time.monotonic()
        if now > self._asked_at + 1:
            self._seen_at = self._waiting_since = now
        self._asked_at = now
        with contextlib.suppress(BlockingIOError):
            if self._read_beats():
                self._seen_at = now
        if (times := _status_of(self.pid)[_PROCESSOR_TIMES]) != self._processor_times:
            self._processor_times, self._seen_at = times, now
        if now > self._seen_at + _FROZEN_SECONDS:
            raise HelperLost(f"it stood still for {_FROZEN_SECONDS} s")
        if now > self._waiting_since + _STUCK_SECONDS:
            raise HelperLost(f"it gave no answer in {_STUCK_SECONDS // 60} minutes")
        if why := self._job.why_ended():
            raise HelperLost(why)

    def note_answer(self) -> None:
        self._asked_at = 0

    def _read_beats(self) -> bytes:
        with contextlib.suppress(ConnectionError):
            if beats := self._beats.recv(1 << 16):
                return beats
        raise HelperLost(HelperLost.ENDED)

    def kill(self) -> None:
        """Signals the helper only if its connection is open, since its pid may otherwise be another process's."""
        with contextlib.suppress(HelperLost, ProcessLookupError):
            with contextlib.suppress(BlockingIOError):
                while True:
                    self._read_beats()
            os.kill(self.pid, signal.SIGKILL)
        self._beats.close()


class Crew:
    """The helpers of one cell. After a `HelperLost` or an interrupt in any method, all that is left is `close`."""

    def __init__(self, job: Job, device: torch.device) -> None:
        self._job, self.device = job, device
        self.links: list[Link] = []
        self.pids: list[int] = []
        self._processes: dict[Link, _Process] = {}
        self.weights = SentWeights()
        self._models: dict[tuple[Link, int], messages.Model] = {}
        self.ended_models: list[int] = []
        self.ended_calls: list[int] = []

    def start(self) -> None:
        count, have_own_gpus = self._job.plan(self.device.index)
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind("\0" + (address := f"xeus-distributed-{os.urandom(16).hex()}"))
            listener.listen(2 * count)
            stopped_before = set(_stopped_descendants())
            self._job.start(self.device.index, address)
            connections = self._accept(listener, 2 * count, stopped_before)
        for rank in range(count):
            (orders, pid), (beats, _) = connections[bytes([rank, 0])], connections[bytes([rank, 1])]
            process = _Process(pid, beats, self._job)
            self.links.append(link := Link(orders, process.check))
            self._processes[link] = process
            self.pids.append(pid)
        folder = self._job.new_folder() if have_own_gpus and hasattr(torch.distributed, "ProcessGroupNCCL") else ""
        files = [folder and os.path.join(folder, str(rank)) for rank in range(count)]
        for link, file in zip(self.links, files, strict=True):
            link.send(messages.Connect(self.device, file))
        if folder:
            for link, file in zip(self.links, files, strict=False):
                link.nccl = NcclPair(file, True, self.device, self._processes[link].check)

    def _accept(
        self, listener: socket.socket, count: int, stopped_before: set[int]
    ) -> dict[bytes, tuple[socket.socket, int]]:
        connections: dict[bytes, tuple[socket.socket, int]] = {}
        deadline, poller = time.monotonic() + _START_SECONDS, select.poll()
        poller.register(listener, select.POLLIN)
        look_at = time.monotonic() + _FROZEN_SECONDS
        while len(connections) < count:
            if why := self._job.why_ended():
                raise HelperLost(why)
            if time.monotonic() > deadline:
                raise HelperLost(f"it did not start in {_START_SECONDS} s")
            if time.monotonic() > look_at:
                look_at = time.monotonic() + _FROZEN_SECONDS
                if set(_stopped_descendants()) - stopped_before:
                    raise HelperLost("it was suspended as it started")
            if poller.poll(50):
                connection = listener.accept()[0]
                pid, user, _ = struct.unpack("3i", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
                # Any user of the machine can see the address.
                if user != os.geteuid():
                    connection.close()
                    continue
                connection.settimeout(_FROZEN_SECONDS)
                with contextlib.suppress(OSError):
                    connections[connection.recv(2)] = connection, pid
        return connections

    def explain(self, why: str) -> str:
        """Replaces `why` with the job's own report, which comes a moment after a helper's connection has closed."""
        deadline = time.monotonic() + _REPORT_SECONDS
        while why == HelperLost.ENDED and not self._job.why_ended() and time.monotonic() < deadline:
            time.sleep(0.01)
        return self._job.why_ended() or why

    def close(self) -> None:
        links, self.links = self.links, []
        try:
            for link in links:
                self._processes[link].kill()
            for link in links:
                link.close()
        finally:
            self._job.stop()

    def send_weights(self, tensors: Sequence[Tensor], links: Sequence[Link]) -> list[int]:
        """Returns the tensors' checksums, as `send_model` does."""
        ended_keys = (self.weights.ended, self.ended_models, self.ended_calls)
        # A finalizer may append at any moment.
        ended = messages.Forget(*([keys.pop() for _ in range(len(keys))] for keys in ended_keys))
        for link in self.links:
            self._processes[link].note_answer()
            if any(ended):
                link.send(ended)
            for model in ended.models:
                self._models.pop((link, model), None)
        return self.weights.send_changes(tensors, links)

    def send_model(self, serial: int, snapshot: Snapshot, links: Sequence[Link]) -> list[int]:
        sums = self.send_weights(snapshot.tensors, links)
        model = messages.Model(serial, snapshot.layout, self.weights.keys_of(snapshot.tensors))
        for link in links:
            if self._models.get((link, serial)) != model:
                link.send(model)
                self._models[link, serial] = model
        return sums


class Round(exchanges.Exchange):
    """One forward or backward pass of all shares, from the notebook's side. It passes BatchNorm's statistics on."""

    def __init__(self, links: Sequence[Link], paths: _core.CodePaths) -> None:
        super().__init__()
        self._links, self._paths = links, paths
        self._answers: dict[Link, Any] = {}
        self._is_in_step = True
        self.has_failed = False

    def gather(self, part: exchanges.Part) -> Tensor:
        self.log.append(self._paths.unseen(functools.partial(self._swap, part())))
        return self.log[-1]

    def _swap(self, own: Tensor) -> Tensor:
        self._check_is_in_step()
        self._is_in_step = False
        asking = {link: part for link in self._links if (part := self._next_part(link)) is not None}
        self.has_failed |= [part.shape for part in asking.values()] != [own.shape] * len(self._links)
        matrix = [] if self.has_failed else [torch.stack([own, *asking.values()])]
        for link in asking:
            link.send(messages.Statistics(), matrix)
        self._is_in_step = True
        if not matrix:
            raise Unshared("its shares took different paths", may_pass=True)
        return matrix[0]

    def _next_part(self, link: Link) -> Tensor | None:
        if link not in self._answers:
            if isinstance(message := link.receive(), messages.Statistics):
                return link.take()[0]
            self._answers[link] = message
        return None

    def _check_is_in_step(self) -> None:
        """Raises again for a transfer that was broken off, since the model's code may have caught the first error."""
        if not self._is_in_step:
            raise HelperLost("a transfer was broken off")

    def answers(self) -> list[Any]:
        """Waits for every helper's last message. The caller has to take the tensors that come with each."""
        self._check_is_in_step()
        for link in self._links:
            while self._next_part(link) is not None:
                self.has_failed = True
                link.send(messages.Statistics())
        return [self._answers[link] for link in self._links]
