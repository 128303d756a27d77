"""One end of the connection between the notebook and a helper."""

from __future__ import annotations

import os
import pickle
import select
import socket
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..errors import HelperLost
from . import memory
from .memory import Form
from .nccl import NcclPair

_HEADER_BYTES = 8
_POLL_MILLISECONDS = 100
_SPIN_SECONDS = 0.003
_MOST_CHUNKS = 512
_BUCKET_BYTES = {False: 1 << 20, True: 16 << 20}
"""By whether the tensors are on a GPU. A bucket for the CPU stays in the cache until it has been added up."""


class _Chunk(NamedTuple):
    tensor: int
    start: int
    end: int


class Link:
    """Messages in one order, each with its tensors. The two ends take turns, so no transfer needs a tag or a buffer.

    Every wait can be interrupted, and asks `check_peer` whether to go on. A method returns with its transfers done.
    """

    def __init__(self, connection: socket.socket, check_peer: Callable[[], None]) -> None:
        connection.setblocking(False)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _BUCKET_BYTES[False])
        self._socket, self._check_peer = connection, check_peer
        self.nccl: NcclPair | None = None
        """While this is None, a GPU's tensors go through the host."""
        self.coming: list[Form | None] = []
        """The tensors of the last message, which have to be taken before the next."""

    def close(self) -> None:
        self._socket.close()
        if self.nccl is not None:
            self.nccl.abort()

    def send(self, message: Any, tensors: Sequence[Tensor | None] = ()) -> None:
        forms = [None if tensor is None else memory.form_of(tensor) for tensor in tensors]
        data = pickle.dumps((message, forms), protocol=5)
        self._write([memoryview(len(data).to_bytes(_HEADER_BYTES) + data)])
        flat = {index: memory.bytes_of(tensor) for index, tensor in enumerate(tensors) if tensor is not None}
        for bucket in _buckets(forms):
            parts = [flat[index][start:end] for index, start, end in bucket]
            if parts[0].is_cuda and self.nccl is not None:
                self.nccl.send(torch.cat(parts), self._check_peer)
                continue
            parts = [torch.cat(parts).to("cpu")] if parts[0].is_cuda else parts
            self._write([memory.buffer_of(part) for part in parts])

    def receive(self) -> Any:
        self._read([memoryview(header := bytearray(_HEADER_BYTES))])
        self._read([memoryview(data := bytearray(int.from_bytes(header)))])
        message, self.coming = pickle.loads(data)
        return message

    def take(self, places: Sequence[Tensor | None] | None = None) -> list[Any]:
        """The last message's tensors. Each is written into its place, where it has one."""
        places = [None] * len(self.coming) if places is None else places
        return self._take(places, adds=False)

    def add_to(self, totals: Sequence[Tensor | None]) -> list[Any]:
        """Adds the last message's tensors to the totals, a bucket at a time, and returns the new totals."""
        return self._take(totals, adds=True)

    def _take(self, places: Sequence[Tensor | None], adds: bool) -> list[Any]:
        forms, self.coming = self.coming, []
        taken, flat = list(places), {}
        for index, (form, place) in enumerate(zip(forms, places, strict=True)):
            if form is not None:
                if place is not None and (place.shape, place.dtype) != (form.shape, form.dtype):
                    raise HelperLost("it sent a tensor of an unexpected shape")
                taken[index] = tensor = form.new_tensor() if place is None else memory.dense(place, form.order)
                flat[index] = memory.bytes_of(tensor, form.order)
        for bucket in _buckets(forms):
            parts = [flat[index][start:end] for index, start, end in bucket]
            are_added = [adds and places[chunk.tensor] is not None for chunk in bucket]
            arriving = [torch.empty_like(part) if added else part for part, added in zip(parts, are_added, strict=True)]
            self._fill(arriving)
            for chunk, part, arrived in zip(bucket, parts, arriving, strict=True):
                if arrived is not part and (form := forms[chunk.tensor]) is not None:
                    part.view(form.dtype).add_(arrived.view(form.dtype))
        return taken

    def _fill(self, parts: list[Tensor]) -> None:
        if not parts[0].is_cuda:
            self._read([memory.buffer_of(part) for part in parts])
            return
        sizes, device = [len(part) for part in parts], memory.device_of(parts[0])
        if self.nccl is not None:
            self.nccl.receive(joined := torch.empty(sum(sizes), dtype=torch.uint8, device=device), self._check_peer)
        else:
            self._read([memory.buffer_of(joined := torch.empty(sum(sizes), dtype=torch.uint8, device="cpu"))])
            joined = joined.to(device)
        for part, arrived in zip(parts, joined.split(sizes), strict=True):
            part.copy_(arrived)

    def _write(self, buffers: list[memoryview]) -> None:
        self._move(buffers, lambda: self._socket.sendmsg(buffers, (), socket.MSG_NOSIGNAL), select.POLLOUT)

    def _read(self, buffers: list[memoryview]) -> None:
        self._move(buffers, lambda: self._socket.recvmsg_into(buffers)[0], select.POLLIN)

    def _move(self, buffers: list[memoryview], move_some: Callable[[], int], event: int) -> None:
        while buffers:
            try:
                count = move_some()
            except BlockingIOError:
                self._wait_for(event)
                continue
            except ConnectionError:
                count = 0
            if not count:
                raise HelperLost(HelperLost.ENDED)
            while buffers and count >= len(buffers[0]):
                count -= len(buffers.pop(0))
            if count:
                buffers[0] = buffers[0][count:]

    def _wait_for(self, event: int) -> None:
        poller, sleep_at = select.poll(), time.monotonic() + _SPIN_SECONDS
        poller.register(self._socket, event)
        # Most waits are short, and waking a core that has gone to sleep takes longer than they do.
        while time.monotonic() < sleep_at and not poller.poll(0):
            os.sched_yield()
        while not poller.poll(_POLL_MILLISECONDS):
            self._check_peer()


def _buckets(forms: Sequence[Form | None]) -> Iterator[list[_Chunk]]:
    """Small tensors go together, and a large one in parts. Both ends work the same buckets out."""
    for is_on_gpu, limit in _BUCKET_BYTES.items():
        bucket, filled = list[_Chunk](), 0
        for index, form in enumerate(forms):
            if form is None or (form.device.type == "cuda") != is_on_gpu:
                continue
            size = torch.Size(form.shape).numel() * form.dtype.itemsize
            for start in range(0, size, limit):
                end = min(size, start + limit)
                if filled + end - start > limit or len(bucket) == _MOST_CHUNKS:
                    yield bucket
                    bucket, filled = [], 0
                bucket.append(_Chunk(index, start, end))
                filled += end - start
        if bucket:
            yield bucket
