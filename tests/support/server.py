"""A real Jupyter server on loopback."""

import contextlib
import os
import socket
import subprocess

from .kernel import wait_until


@contextlib.contextmanager
def server(folder, make_command):
    """Yields the port and the process. It keeps all its files in `folder`."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    own = {
        name: str(folder / f".{name}")
        for name in ("JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR", "XDG_STATE_HOME")
    }
    process = subprocess.Popen(make_command(port), cwd=folder, env=os.environ | own, stdout=subprocess.PIPE, text=True)

    def is_listening():
        assert process.poll() is None
        with socket.socket() as client:
            return client.connect_ex(("127.0.0.1", port)) == 0

    try:
        wait_until(is_listening, 60)
        yield port, process
    finally:
        process.terminate()
        process.communicate(timeout=30)
