"""What lets a notebook open a background job's results, though it may not be the one that started the job."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from typing import Any

from . import rebuild, sources
from .pickler import Findings, lookup
from .scan import TransferError

PYTHON = "{}.{}".format(*sys.version_info)


def describe(findings: Iterable[Findings]) -> dict[str, Any]:
    """For a parcel's header."""
    findings = list(findings)
    classes = {cls for one in findings for cls in one.classes}
    return {
        "python": PYTHON if any(one.has_bytecode for one in findings) else None,
        "classes": {rebuild.tokens[cls]: (cls.__qualname__, sources.definition_of(cls)) for cls in classes},
    }


def prepare_for(header: dict[str, Any]) -> None:
    """A class that the notebook defines in the same words stands for the stored one, so that `isinstance` holds."""
    if header.get("python") not in (None, PYTHON):
        raise TransferError(f"its results hold code for Python {header['python']}, and this kernel runs {PYTHON}")
    for token, (name, definition) in header.get("classes", {}).items():
        own = lookup(sys.modules["__main__"], name)
        if definition and isinstance(own, type) and sources.definition_of(own) == definition:
            rebuild.classes[token] = own
