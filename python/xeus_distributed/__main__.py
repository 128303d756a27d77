"""The `xeus-distributed` command."""

from __future__ import annotations

import argparse
import os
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
    parser.set_defaults(name="", follow=False, done=False)
    jobs = commands.add_parser("jobs", help="list your background jobs")
    runs = commands.add_parser("runs", help="list the kept runs, and what can be recovered from each")
    logs = commands.add_parser("logs", help="print a background job's output")
    logs.add_argument("-f", "--follow", action="store_true", help="go on until the job ends")
    stop = commands.add_parser("stop", help="stop a background job, as the notebook's Stop would")
    forget = commands.add_parser("forget", help="delete a finished job or run, with its output and saves")
    for command in (logs, stop):
        command.add_argument("name")
    runs.add_argument("count", nargs="?", type=int, default=20, help="how many of the latest")
    forgotten = forget.add_mutually_exclusive_group(required=True)
    forgotten.add_argument("name", nargs="?", default="")
    forgotten.add_argument("--done", action="store_true", help="every run that has nothing to recover")
    parser.add_argument("--store", default="", help="the folder of store=")
    for command in (jobs, runs, logs, stop, forget):
        command.add_argument("--store", default=argparse.SUPPRESS, help="the folder of store=")
    arguments = parser.parse_args()
    try:
        if arguments.command == "register":
            print(f"Registered the kernel in {kernelspec.register(arguments.prefix)}")
        elif arguments.command == "colab":
            colab.serve(arguments.port)
        elif arguments.command == "runs" or arguments.done:
            from .notebook.runs import forgetting, listing

            store = _core.JobStore(_core.Environment(dict(os.environb)), os.fsencode(arguments.store))
            print(
                forgetting.forget_done(store, {})
                if arguments.done
                else listing.describe(store, {}, max(0, arguments.count))[0]
            )
        else:
            # As for any filter, a reader such as `head` may leave early.
            signal.signal(signal.SIGPIPE, signal.SIG_DFL)
            return job_commands.run(arguments.command, arguments.name, arguments.follow, arguments.store)
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except (OSError, RuntimeError, _core.Refusal) as error:
        print(_core.printable(f"xeus-distributed: {error}"), file=sys.stderr)
        return 1
    return 0


def _port(text: str) -> int:
    if not text.isdecimal() or not 0 < int(text) < 65536:
        raise argparse.ArgumentTypeError(f"'{text}' is not a port from 1 to 65535")
    return int(text)


if __name__ == "__main__":
    sys.exit(main())
