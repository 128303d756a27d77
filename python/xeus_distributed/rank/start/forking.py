"""Turns a fork of a template into a rank, under a keeper that reports the rank's pid and end to the agent."""

from __future__ import annotations

import contextlib
import importlib
import os
import socket
from pathlib import Path
from typing import NoReturn

from ... import _core
from ...common.installed import PACKAGE_FOLDER
from ..receiving import variables
from . import random_streams
from .orders import Order

_PROCESS_NAME_FILE = Path("/proc/self/comm")
_own_name = _PROCESS_NAME_FILE.read_bytes().strip()


class IsRank(BaseException):
    """Takes a process that has become a rank out of the template's loop."""


def name_as_template() -> None:
    _PROCESS_NAME_FILE.write_bytes(b"xdist-template")


def fork_under_keeper(outlives_kernel: bool) -> socket.socket | None:
    """Returns None in the caller. In the new process it returns what `become_rank` needs to reach the keeper."""
    if os.fork() != 0:
        return None
    try:
        if not outlives_kernel:
            _core.die_with_parent()
        # Some front ends end a kernel by killing all of its descendants.
        elif os.fork() != 0:
            os._exit(0)
        of_keeper, of_rank = socket.socketpair()
        if (rank := os.fork()) != 0:
            _become_keeper(rank, of_keeper)
    except BaseException:
        os._exit(1)
    of_keeper.close()
    _core.die_with_parent()
    return of_rank


def close_descriptors_except(*kept: int) -> None:
    """Leaves the standard streams open too. `os.closerange` may try every number up to the limit, one by one."""
    for descriptor in set(map(int, os.listdir("/proc/self/fd"))) - {0, 1, 2, *kept}:
        with contextlib.suppress(OSError):
            os.close(descriptor)


def _become_keeper(rank: int, channel: socket.socket) -> NoReturn:
    """Waits for the agent's link, which comes when the child becomes a rank."""
    close_descriptors_except(channel.fileno())
    if links := socket.recv_fds(channel, 1, 1)[1]:
        os.dup2(links[0], 0)
        program = os.path.join(PACKAGE_FOLDER, "xdistributed-agent")
        os.execv(program, [program, "keeper", str(rank)])
    os.waitpid(rank, 0)
    os._exit(0)


def become_rank(order: Order, keeper: socket.socket, printed: list[tuple[int, bytes]], is_copy: bool) -> NoReturn:
    """`printed` is what the cell's imports wrote to each descriptor. A copy shares its imports with other ranks."""
    os.setsid()
    *streams, link = order.descriptors
    for target, descriptor in enumerate(streams, 1):
        os.dup2(descriptor, target)
    os.environb.update(order.variables)
    variables.note_as_given(order.variables)
    _core.obey_termination_from(int(order.entries[b"sender"]))
    _PROCESS_NAME_FILE.write_bytes(_own_name)
    with keeper:
        socket.send_fds(keeper, [b"\0"], [link])
    order.close()
    if is_copy:
        random_streams.renew()
    importlib.invalidate_caches()
    for descriptor, data in printed:
        _core.write_whole(descriptor, data)
    raise IsRank
