"""What a cell that runs on other machines needs of them, and takes along."""

from __future__ import annotations

import json
import os
import platform
import site
import sys
from collections.abc import Mapping

from ... import _core
from ...common.installed import PACKAGE_FOLDER
from ...node.manifest import NOTEBOOK, Manifest, NotebookPlace
from ..environment import carried_variables
from ..sending import snapshots
from ..text.body import Body
from . import imports
from .own_files import OwnFiles


def add_installation(request: _core.Request, options: _core.Options) -> None:
    place: NotebookPlace = {
        "directory": os.getcwd(),
        "prefixes": [sys.prefix, sys.base_prefix, site.getuserbase()],
        "given_variables": list(options.env),
    }
    carried = {**carried_variables(), os.fsencode(NOTEBOOK): json.dumps(place).encode()}
    request.set_installation(os.fsencode(sys.executable), os.fsencode(PACKAGE_FOLDER), _core.Environment(carried))


def add_needs(request: _core.Request, imported: Mapping[str, bool], options: _core.Options, body: Body) -> None:
    """`imported` has the modules that the cell may import, and whether it is certain to."""
    packages, own_modules = imports.follow(imported)
    files = OwnFiles()
    manifest: Manifest = {
        "python": platform.python_version(),
        "version": _core.VERSION,
        "directory": os.getcwd(),
        "path": [os.fspath(entry) for entry in sys.path],
        "packages": packages,
        "modules": [files.add(name, location) for name, location in own_modules.items()],
        "snapshot": None if options.into else files.add_snapshot(snapshots.take(options, body)),
    }
    command = [sys.executable, "-P", os.path.join(PACKAGE_FOLDER, "node", "boot.py"), "survey"]
    request.set_needs([os.fsencode(word) for word in command], json.dumps(manifest) + "\n", bytes(files.pieces))
