"""`xeus-distributed colab`, spoken to as Colab's front end speaks."""

import json
import re
import subprocess
import uuid

import psutil
import pytest
import requests
import websocket

from ..support.server import server

COLAB = "https://colab.research.google.com"


@pytest.fixture(scope="module")
def runtime(tmp_path_factory):
    with server(tmp_path_factory.mktemp("colab"), lambda port: ["xeus-distributed", "colab", f"--port={port}"]) as (
        port,
        process,
    ):
        token = next(
            found[1] for line in process.stdout if (found := re.search(rf"http://localhost:{port}/\?token=(\w+)", line))
        )
        started = requests.post(
            f"http://localhost:{port}/api/kernels?token={token}", json={"name": "python3"}, headers={"Origin": COLAB}
        )
        assert (
            started.headers["Access-Control-Allow-Origin"],
            started.headers["Access-Control-Allow-Credentials"],
        ) == (COLAB, "true")
        yield f"localhost:{port}/api/kernels/{started.json()['id']}", token, process


def execute(runtime, code):
    address, token, _ = runtime
    connection = websocket.create_connection(f"ws://{address}/channels?token={token}", origin=COLAB, timeout=60)
    header = {
        "msg_id": uuid.uuid4().hex,
        "msg_type": "execute_request",
        "session": "test",
        "username": "",
        "version": "5.3",
    }
    connection.send(
        json.dumps(
            {
                "channel": "shell",
                "header": header,
                "parent_header": {},
                "metadata": {},
                "content": {"code": code, "silent": False},
            }
        )
    )
    text = ""
    while True:
        message = json.loads(connection.recv())
        text += message["content"].get("text", "")
        # xeus-zmq greets each new subscriber with a message whose parent is null, and the server may pass that on.
        parent = message["parent_header"] or {}
        if parent.get("msg_id") == header["msg_id"] and message["content"].get("execution_state") == "idle":
            connection.close()
            return text


def test_python3_is_our_kernel(runtime):
    assert sorted(execute(runtime, "%%distributed nprocs=2\nprint(rank)").splitlines()) == ["[rank 0] 0", "[rank 1] 1"]
    assert execute(runtime, "import os; print(os.readlink('/proc/self/exe'))").endswith("/xdistributed\n")


def test_a_million_lines_get_no_rate_limit_warning(runtime):
    text = execute(runtime, "%%distributed nprocs=2\nfor n in range(500_000):\n    print('line', n, 'é' * 10)")
    assert "rate exceeded" not in text and all(
        f"[rank {rank}] line {n} " in text for rank in (0, 1) for n in (0, 499_999)
    )


def test_it_listens_on_loopback_only(runtime):
    assert {one.laddr.ip for one in psutil.Process(runtime[2].pid).net_connections() if one.status == "LISTEN"} == {
        "127.0.0.1"
    }


@pytest.mark.parametrize(("origin", "has_token"), [("https://other.example", True), (COLAB, False)])
def test_another_origin_and_a_missing_token_are_refused(runtime, origin, has_token):
    address, token, _ = runtime
    query = f"?token={token}" if has_token else ""
    assert requests.get(f"http://{address}{query}", headers={"Origin": origin}).status_code in (403, 404)
    with pytest.raises(websocket.WebSocketBadStatusException, match="403"):
        websocket.create_connection(f"ws://{address}/channels{query}", origin=origin)


def test_a_port_in_use_is_an_error(runtime):
    port = runtime[0].split("/")[0].split(":")[1]
    result = subprocess.run(["xeus-distributed", "colab", f"--port={port}"], capture_output=True, text=True, timeout=60)
    assert result.returncode != 0 and port in result.stderr and "token=" not in result.stdout
