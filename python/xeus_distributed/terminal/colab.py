"""A Jupyter server that Colab's "Connect to a local runtime" accepts."""

from __future__ import annotations

import os
import secrets
import tempfile
from pathlib import Path

from . import kernelspec

ORIGIN = "https://colab.research.google.com"


def serve(port: int) -> None:
    try:
        from jupyter_server.serverapp import ServerApp
        from traitlets.config import Config
    except ImportError:
        raise RuntimeError("this needs jupyter_server; install it in this environment") from None

    token = secrets.token_hex(24)
    config = Config()
    config.ServerApp.update(
        ip="127.0.0.1", port=port, port_retries=0, open_browser=False, allow_root=True, log_level="WARN"
    )
    config.ServerApp.update(allow_origin=ORIGIN, allow_origin_pat="", allow_credentials=True, disable_check_xsrf=False)
    config.IdentityProvider.token = token
    # Jupyter's own provider lets a request with the token come from any origin.
    config.ServerApp.identity_provider_class = _origin_checking_provider()
    with tempfile.TemporaryDirectory(prefix="xeus-distributed-") as folder:
        # Colab asks for `python3`, whatever the notebook says.
        for name in ("python3", kernelspec.NAME):
            kernelspec.write(Path(folder, "kernels", name))
        os.environ["JUPYTER_PATH"] = os.pathsep.join(filter(None, [folder, os.environ.get("JUPYTER_PATH")]))
        server = ServerApp.instance(config=config)
        server.cli_config = config
        server.initialize([], find_extensions=False)
        server.io_loop.add_callback(_announce, port, token)
        server.start()


def _origin_checking_provider() -> type:
    from jupyter_server.auth.identity import IdentityProvider

    class OriginCheckingProvider(IdentityProvider):
        def should_check_origin(self, handler: object) -> bool:
            return True

    return OriginCheckingProvider


def _announce(port: int, token: str) -> None:
    print(
        'In Colab choose Connect, then "Connect to a local runtime", and paste:\n\n'
        f"    http://localhost:{port}/?token={token}\n\n"
        f"If your browser is on another machine, first run there: ssh -N -L {port}:127.0.0.1:{port} THIS_MACHINE",
        flush=True,
    )
