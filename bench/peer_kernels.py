"""The peers, set up as their users run them: on ipykernel, without our extension."""

from __future__ import annotations

import contextlib
import functools
import os
import socket
import subprocess
import sys
import venv
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tests.support.kernel import Kernel

from .measure import VARIABLES

# Some peers listen on every interface.
LOOPBACK_ONLY = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
_FROM_PYPI = ("torchmonarch==0.7.*", "jupyter-distributed==0.1.*", "ray[data,tune]", "opentelemetry-api>=1.23")
_MONARCH = """
from monarch.actor import Actor, endpoint, this_host

class Worker(Actor):
    @endpoint
    def nothing(self): pass
    @endpoint
    def total(self, data): return float(data.sum())
    @endpoint
    def keep(self, value): self.value = value
    @endpoint
    def give(self): return self.value

workers = this_host().spawn_procs(per_host={"gpus": count}).spawn("workers", Worker)
workers.nothing.call().get();
"""


@functools.cache
def _python_with_peers() -> str:
    """They stay out of the project's environment, since no test needs them."""
    folder = Path(__file__).parents[1] / "build" / "peers"
    venv.create(folder, system_site_packages=True, symlinks=True)
    subprocess.run([python := str(folder / "bin" / "python"), "-m", "pip", "install", "-q", *_FROM_PYPI], check=True)
    return python


def ipykernel() -> Any:
    return Kernel("ipykernel", VARIABLES, command=_command(sys.executable))


def with_peers(module: str = "ipykernel_launcher", **variables: str) -> Any:
    command = _command(_python_with_peers(), module)
    return Kernel("ipykernel", VARIABLES | variables, prefix=LOOPBACK_ONLY, command=command)


def for_ray() -> Any:
    # Ray's sockets need a shorter path than the kernel's temp folder. Without a token, it would store one in ~/.ray.
    return with_peers(RAY_USAGE_STATS_ENABLED="0", RAY_TMPDIR="/tmp", RAY_AUTH_TOKEN=os.urandom(32).hex())


def _command(python: str, module: str = "ipykernel_launcher") -> list[str]:
    return [python, "-m", module, "-f", "{connection_file}"]


def jupyter_distributed() -> Any:
    return with_peers("jupyter_distributed.kernel", JUPYTER_DISTRIBUTED_WORLD_SIZE="2")


@contextlib.contextmanager
def monarch(count: int) -> Iterator[Any]:
    with with_peers() as kernel:
        kernel.ok(f"count = {count}{_MONARCH}")
        yield kernel


@contextlib.contextmanager
def ipyparallel() -> Iterator[Any]:
    with ipykernel() as kernel:
        kernel.ok(
            "import ipyparallel; cluster = ipyparallel.Cluster(n=2); "
            "client = cluster.start_and_connect_sync(); client.activate().block = True"
        )
        try:
            yield kernel
        finally:
            kernel.ok("cluster.stop_cluster_sync()")


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


def torchrun(kernel: Any, script: str) -> str:
    """The line that runs the script."""
    (kernel.folder / "job.py").write_text(script)
    return f"!torchrun --nproc-per-node=2 --master-addr=127.0.0.1 --master-port={free_port()} job.py"
