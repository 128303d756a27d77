"""A private NCCL group of the notebook and one helper, which can neither end nor hang the kernel."""

from __future__ import annotations

import concurrent.futures
import contextlib
import datetime
import os
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from ..errors import HelperLost, describe

_CONNECT_SECONDS = 60
_NEVER = datetime.timedelta(days=365)
_BUSY_SECONDS = 0.005
_WITHOUT_WATCHDOGS = {
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",
    "TORCH_NCCL_BLOCKING_WAIT": "0",
    "TORCH_NCCL_ENABLE_MONITORING": "0",
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
    "TORCH_NCCL_RETHROW_CUDA_ERRORS": "0",
    "NCCL_RUNTIME_CONNECT": "0",
}


class NcclPair:
    """Moves GPU tensors between the notebook and one helper.

    A transfer is polled until it has ended, and no stream waits for it before, so a lost peer blocks nothing.
    """

    def __init__(self, file: str, is_notebook: bool, device: torch.device, check_peer: Callable[[], None]) -> None:
        self._peer, self._device = int(is_notebook), device
        self._group: Any = None
        connected = concurrent.futures.Future[None]()
        deadline = time.monotonic() + _CONNECT_SECONDS
        # Connecting blocks inside NCCL, where no signal arrives, so a thread does it that can be left behind.
        with _with_environment(
            {**_WITHOUT_WATCHDOGS, "NCCL_SOCKET_IFNAME": os.environ.get("NCCL_SOCKET_IFNAME", "lo")}
        ):
            threading.Thread(target=self._connect, args=(file, connected), daemon=True).start()
            try:
                while not concurrent.futures.wait([connected], timeout=0.1).done:
                    check_peer()
                    if time.monotonic() > deadline:
                        raise HelperLost(f"NCCL did not connect in {_CONNECT_SECONDS} s")
                if (error := connected.exception()) is not None:
                    raise HelperLost(f"NCCL did not connect ({describe(error)})")
            except BaseException:
                self.abort()
                raise

    def _connect(self, file: str, connected: concurrent.futures.Future[None]) -> None:
        distributed: Any = torch.distributed
        try:
            torch.cuda.set_device(self._device)
            options = distributed.ProcessGroupNCCL.Options()
            options._timeout = _NEVER
            self._group = distributed.ProcessGroupNCCL(distributed.FileStore(file, 2), 1 - self._peer, 2, options)
            # NCCL connects each direction at its first use.
            for move in (self.send, self.receive) if self._peer else (self.receive, self.send):
                move(torch.empty(1, dtype=torch.uint8, device=self._device), lambda: None)
            connected.set_result(None)
        except Exception as error:
            # The thread that waits for the connection raises it as `HelperLost`.
            connected.set_exception(error)

    def send(self, data: Tensor, check_peer: Callable[[], None]) -> None:
        self._finish(lambda: self._group.send([data], self._peer, 0), check_peer)

    def receive(self, data: Tensor, check_peer: Callable[[], None]) -> None:
        self._finish(lambda: self._group.recv([data], self._peer, 0), check_peer)

    def _finish(self, start: Callable[[], Any], check_peer: Callable[[], None]) -> None:
        try:
            work, began_at = start(), time.monotonic()
            while not work.is_completed():
                if time.monotonic() > began_at + _BUSY_SECONDS:
                    check_peer()
                    time.sleep(0.0002)
            # A transfer that has failed counts as completed too, and this raises its error.
            work.wait()
        except RuntimeError as error:
            raise HelperLost(f"a transfer failed ({describe(error)})") from None

    def abort(self) -> None:
        """Ends a transfer that still occupies the GPU. Aborting can block, so the caller waits only for a while."""
        if (group := self._group) is not None:
            self._group = None
            # torch 2.6 gave `_shutdown` the name `abort`.
            aborting = threading.Thread(target=getattr(group, "abort", None) or group._shutdown, daemon=True)
            aborting.start()
            aborting.join(10)


@contextlib.contextmanager
def _with_environment(values: dict[str, str]) -> Iterator[None]:
    """Sets environment variables while torch makes our group. The user's own later groups must not see them."""
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name)
            else:
                os.environ[name] = value
