"""The `xeus-distributed` command."""

from __future__ import annotations

import argparse
import signal
import sys
from pathlib import Path

from . import _core
from .terminal import colab, job_commands, kernelspec


def main() -> int:
    parser = argparse.ArgumentParser(prog="xeus-distributed")
    parser.add_argument("--version", action="version", version=_core.VERSION)
    commands = parser.add_subparsers(dest="command", required=True)
    register = commands.add_parser("register", help="show this environment's kernel to a Jupyter that lives in another")
    register.add_argument(
        "--prefix", type=Path, help="that Jupyter's environment (default: your own Jupyter folder, which all see)"
    )
    serve = commands.add_parser("colab", help='start a runtime for Colab\'s "Connect to a local runtime"')
    serve.add_argument("--port", type=_port, default=8888)
    parser.set_defaults(name="", follow=False)
    commands.add_parser("jobs", help="list your background jobs")
    logs = commands.add_parser("logs", help="print a background job's output")
    logs.add_argument("-f", "--follow", action="store_true", help="go on until the job ends")
    stop = commands.add_parser("stop", help="stop a background job, as the notebook's Stop would")
    forget = commands.add_parser("forget", help="delete a finished job's output and results")
    for command in (logs, stop, forget):
        command.add_argument("name")
    arguments = parser.parse_args()
    try:
        if arguments.command == "register":
            print(f"Registered the kernel in {kernelspec.register(arguments.prefix)}")
        elif arguments.command == "colab":
            colab.serve(arguments.port)
        else:
            # As for any filter, a reader such as `head` may leave early.
            signal.signal(signal.SIGPIPE, signal.SIG_DFL)
            return job_commands.run(arguments.command, arguments.name, arguments.follow)
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except (OSError, RuntimeError, _core.Refusal) as error:
        print(job_commands.printable(f"xeus-distributed: {error}"), file=sys.stderr)
        return 1
    return 0


def _port(text: str) -> int:
    if not text.isdecimal() or not 0 < int(text) < 65536:
        raise argparse.ArgumentTypeError(f"'{text}' is not a port from 1 to 65535")
    return int(text)


if __name__ == "__main__":
    sys.exit(main())
