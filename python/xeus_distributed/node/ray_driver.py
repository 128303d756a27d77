"""Holds a placement group, and runs an agent in each of its bundles. It is a process of its own, beside the kernel.

The core gives it a line of JSON, and reads its news from lines of JSON.
"""

from __future__ import annotations

import contextlib
import json
import logging
import os
import signal
import socket
import sys
import threading
from collections.abc import Callable
from typing import Any, NoReturn, TypedDict

_TIME_TO_CONNECT = 20


class _Wanted(TypedDict):
    """What the core asks of the driver. `src/launchers/ray.cpp` writes it."""

    cluster: str
    nodes: int
    ranks: int
    """The ranks on each node, or 0 if the cell has not said."""
    gpus: int | None
    """The GPUs on each node. None means all of them."""
    needs_gpus: bool
    python: str
    code: str
    """The Python code that starts an agent."""
    address: str
    port: int
    credentials: str


def _tell(**news: Any) -> None:
    print(f"\n{json.dumps({'news': news})}", flush=True)


def _end_with(problem: str) -> NoReturn:
    _tell(problem=problem)
    os._exit(1)


def _connect(cluster: str) -> Any:
    # Ray itself would go on trying for minutes.
    watchdog = threading.Timer(_TIME_TO_CONNECT, _end_with, [f"cannot reach Ray at {cluster}: it does not answer"])
    # Under `uv run jupyter`, Ray would upload the notebook's folder and start its workers in another environment.
    os.environ.setdefault("RAY_ENABLE_UV_RUN_RUNTIME_ENV", "0")
    try:
        import ray
    except ImportError:
        _end_with("ray= needs the package ray in the notebook's Python, in the cluster's version")
    watchdog.start()
    try:
        if cluster != "auto":
            host, _, port = cluster.removeprefix("ray://").rpartition(":")
            socket.create_connection((host, int(port))).close()
        ray.init(cluster, log_to_driver=False, logging_level=logging.ERROR)
    except Exception as error:
        # Ray fails to connect with many kinds of error, and the core shows each as the cell's problem.
        _end_with(f"cannot reach Ray at {cluster}: {error}")
    watchdog.cancel()
    return ray


def _living_nodes(ray: Any) -> list[dict[str, Any]]:
    return [node for node in ray.nodes() if node["Alive"]]


def _bundle_for(wanted: _Wanted, nodes: list[dict[str, Any]]) -> dict[str, float]:
    counts = sorted((int(node["Resources"]["GPU"]) for node in nodes if node["Resources"].get("GPU")), reverse=True)
    gpus = min(counts[: wanted["nodes"]], default=0) if wanted["gpus"] is None else wanted["gpus"]
    gpus = gpus if counts or wanted["needs_gpus"] else 0
    return {"CPU": wanted["ranks"] or gpus or 1} | ({"GPU": gpus} if gpus else {})


def _why_pending(ray: Any, bundle: dict[str, float], count: int) -> str:
    large_enough = sum(
        all(node["Resources"].get(name, 0) >= bundle[name] for name in bundle) for node in _living_nodes(ray)
    )
    free = ray.available_resources()
    asked, has = (" and ".join(f"{amounts.get(name, 0):g} {name}" for name in bundle) for amounts in (bundle, free))
    why = (
        f"the cluster has {has} free"
        if large_enough >= count
        else f"the cluster has {large_enough} so large, unless it grows"
    )
    return f"waiting for Ray to give {count} node{'s' * (count > 1)} with {asked} each: {why}"


def _own_address_towards(host: str) -> str:
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        # Connecting a datagram socket only chooses a route, and sends nothing.
        probe.connect((host, 9))
        return str(probe.getsockname()[0])


def _agent_task() -> Callable[..., dict[str, Any]]:
    """An inner function goes to the node as code, so it runs even where our package is missing, and can say so."""

    def run_agent(wanted: _Wanted, arguments: list[str], has_gpus: bool) -> dict[str, Any]:
        import os
        import subprocess
        import sys

        python = os.path.expanduser(wanted["python"] or sys.executable)
        variables = {**os.environ, **({} if has_gpus else {"CUDA_VISIBLE_DEVICES": ""})}
        if wanted["ranks"] != 1:
            # Ray has set this variable to the CPUs of the whole bundle, which the ranks share.
            variables.pop("OMP_NUM_THREADS", None)
        try:
            # The agent has its own session, since Ray kills a worker's group, and the agent must clean up after that.
            agent = subprocess.run(
                [python, "-c", wanted["code"], *arguments],
                input=wanted["credentials"].encode(),
                stderr=subprocess.PIPE,
                env=variables,
                start_new_session=True,
            )
        except OSError as error:
            return {"python": python, "code": 127, "errors": error.strerror}
        code = agent.returncode if agent.returncode >= 0 else 128 - agent.returncode
        return {"python": python, "code": code, "errors": agent.stderr[-2000:].decode(errors="replace")}

    return run_agent


def _run_agents(ray: Any, group: Any, bundle: dict[str, float], wanted: _Wanted) -> None:
    nodes = {node["NodeID"]: node for node in ray.nodes()}
    task = ray.remote(num_cpus=bundle["CPU"], num_gpus=bundle.get("GPU", 0), max_retries=0)(_agent_task())
    hosts_by_task = {}
    for index, node_id in ray.util.placement_group_table(group)["bundles_to_node_id"].items():
        address = nodes[node_id]["NodeManagerAddress"]
        endpoint = f"tcp://{wanted['address'] or _own_address_towards(address)}:{wanted['port']}"
        place = ray.util.scheduling_strategies.PlacementGroupSchedulingStrategy(group, index)
        arguments = ["ray", endpoint, str(index), address]
        running = task.options(scheduling_strategy=place).remote(wanted, arguments, "GPU" in bundle)
        hosts_by_task[running] = nodes[node_id]["NodeManagerHostname"]
    while hosts_by_task:
        for ended in ray.wait(list(hosts_by_task), timeout=1)[0]:
            name = hosts_by_task.pop(ended)
            try:
                ending = ray.get(ended)
            except ray.exceptions.RayError as error:
                _tell(problem=f"node {name} was lost: Ray says: {(str(error).strip() or repr(error)).splitlines()[0]}")
                return
            if ending["code"] != 0:
                _tell(node=name, **ending)
                return


def main() -> None:
    wanted: _Wanted = json.loads(sys.stdin.readline())
    ray = _connect(wanted["cluster"])
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    bundle = _bundle_for(wanted, _living_nodes(ray))
    # `%distributed recover` asks for the very node that has a save.
    if name := os.environ.get("XEUS_DISTRIBUTED_RAY_NODE"):
        addresses = [node["NodeManagerAddress"] for node in _living_nodes(ray) if node["NodeManagerHostname"] == name]
        if not addresses:
            _end_with(f"Ray has no node {name} now")
        bundle[f"node:{addresses[0]}"] = 0.001
    # Ray also takes the group back if this process is killed.
    group = ray.util.placement_group([bundle] * wanted["nodes"], "STRICT_SPREAD")
    try:
        with contextlib.suppress(KeyboardInterrupt):
            while not group.wait(1):
                _tell(pending=_why_pending(ray, bundle, wanted["nodes"]))
            _tell()
            _run_agents(ray, group, bundle, wanted)
    finally:
        ray.util.remove_placement_group(group)
    # The cell waits for this process, and Ray's own farewell takes seconds.
    os._exit(0)
