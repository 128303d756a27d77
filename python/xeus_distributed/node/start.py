"""Turns a node's Python into that installation's agent."""

from __future__ import annotations

import os
import sys
from typing import NoReturn

from ..common.installed import PACKAGE_FOLDER
from .manifest import NODE_PYTHON


def main() -> NoReturn:
    os.environ[NODE_PYTHON] = sys.executable
    # A login through ssh activates no environment, and the environment's programs are looked for on PATH.
    os.environ["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), os.environ.get("PATH", os.defpath)])
    agent = os.path.join(PACKAGE_FOLDER, "xdistributed-agent")
    os.execv(agent, [agent, *sys.argv[1:]])
