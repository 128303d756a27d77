"""What lets a notebook open a run's results and saves, though it may not be the one that started the run."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from types import FunctionType
from typing import Any

from ..common import notices
from . import rebuild, sources
from .pickler import Findings, lookup
from .references import SCALARS
from .scan import TransferError

PYTHON = "{}.{}".format(*sys.version_info)


def describe(findings: Iterable[Findings]) -> dict[str, Any]:
    """The entries of a parcel's header that describe its code: the Python version and the classes."""
    findings = list(findings)
    classes = {cls for one in findings for cls in one.classes}
    return {
        "python": PYTHON if any(one.has_bytecode for one in findings) else None,
        "classes": {rebuild.tokens[cls]: (cls.__qualname__, sources.definition_of(cls)) for cls in classes},
        "constants": {rebuild.tokens[cls]: _constants_of(cls) for cls in classes},
    }


def prepare_for(header: dict[str, Any]) -> None:
    """A class that the notebook defines in the same words stands for the stored one, so that `isinstance` holds."""
    if header.get("python") not in (None, PYTHON):
        raise TransferError(f"its results hold code for Python {header['python']}, and this kernel runs {PYTHON}")
    for token, (name, definition) in header.get("classes", {}).items():
        if header.get("is_for_its_notebook") and token in rebuild.classes:
            continue
        own = lookup(sys.modules["__main__"], name)
        if definition and isinstance(own, type) and sources.definition_of(own) == definition:
            rebuild.stand_for(own, token)
            stored = header.get("constants", {}).get(token, {})
            if changed := [part for part, text in _constants_of(own).items() if stored.get(part, text) != text]:
                notices.say(
                    f"results of the class `{name}` have the notebook's {notices.quoted(changed)} here, not the job's; "
                    f"for those, run `del {name}` and fetch the results again"
                )


def _constants_of(cls: type) -> dict[str, str]:
    """A class's plain attributes and defaults, which can differ under the same text if they come from a global."""

    def is_plain(value: Any) -> bool:
        if type(value) in (list, tuple, dict):
            return all(map(is_plain, value.items() if type(value) is dict else value))
        return type(value) in SCALARS

    members = {
        name: (one.__defaults__, one.__kwdefaults__) if type(one) is FunctionType else one
        for name, one in vars(cls).items()
        if type(one) is FunctionType or not name.startswith("__")
    }
    return {f"{cls.__name__}.{name}": repr(one) for name, one in members.items() if is_plain(one)}
