"""What a template is asked for. The core's side is `templates/template_order.hpp`."""

from __future__ import annotations

import os
import socket
from dataclasses import dataclass

_CHUNK = 1 << 18


@dataclass
class Order:
    """A request to a template: to fork a rank, or only to prepare for one by importing."""

    entries: dict[bytes, bytes]
    descriptors: list[int]
    """A rank's descriptors 1 to 4, and then the link for its keeper. None come with an order that only prepares."""

    def words(self, name: str) -> list[str]:
        return os.fsdecode(self.entries.get(name.encode(), b"")).split()

    @property
    def is_for_rank(self) -> bool:
        return bool(self.descriptors)

    @property
    def variables(self) -> dict[bytes, bytes]:
        return {name: value for name, value in self.entries.items() if name.isupper()}

    def pass_on(self, channel: socket.socket) -> None:
        entries = b"".join(b"%s=%s\0" % entry for entry in self.entries.items())
        socket.send_fds(channel, [b"\0" + entries + b"\0"], self.descriptors, socket.MSG_NOSIGNAL)

    def close(self) -> None:
        while self.descriptors:
            os.close(self.descriptors.pop())


def receive(source: socket.socket) -> Order | None:
    """Returns None if the sender has gone."""
    order, data = Order({}, []), b""
    while not data.endswith(b"\0\0"):
        try:
            chunk, descriptors, *_ = socket.recv_fds(source, _CHUNK, 5)
        except ConnectionError:
            chunk, descriptors = b"", []
        order.descriptors += descriptors
        if not chunk:
            order.close()
            return None
        data += chunk
    for descriptor in order.descriptors:
        os.set_inheritable(descriptor, False)
    for entry in data.strip(b"\0").split(b"\0"):
        name, _, order.entries[name] = entry.partition(b"=")
    return order
