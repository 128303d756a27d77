"""What lets a notebook open a run's results and saves, though it may not be the one that started the run."""

from __future__ import annotations

import sys
import zlib
from collections.abc import Iterable
from types import FunctionType
from typing import Any

from ..common import notices
from . import rebuild, sources
from .header import Header
from .pickler import Findings, lookup
from .references import SCALARS
from .scan import TransferError

PYTHON = "{}.{}".format(*sys.version_info)


def describe(header: Header, findings: Iterable[Findings]) -> Header:
    """Adds the Python version and the classes. Definitions and constants may hold secrets, so they go as digests."""
    findings = list(findings)
    classes = {cls for found in findings for cls in found.classes}
    return header._replace(
        python=PYTHON if any(found.has_bytecode for found in findings) else None,
        classes={rebuild.tokens[cls]: (cls.__qualname__, _digest_of_definition(cls)) for cls in classes},
        constants={
            rebuild.tokens[cls]: {name: _digest_of(text) for name, text in _constants_of(cls).items()}
            for cls in classes
        },
        has_digests_of_code=True,
    )


def prepare_for(header: Header) -> None:
    """A class that the notebook defines in the same words stands for the stored one, so that `isinstance` holds."""
    if header.python not in (None, PYTHON):
        raise TransferError(f"its results hold code for Python {header.python}, and this kernel runs {PYTHON}")
    as_digest = str if header.has_digests_of_code else _digest_of
    for token, (name, definition) in header.classes.items():
        if header.is_for_its_notebook and token in rebuild.classes:
            continue
        own = lookup(sys.modules["__main__"], name)
        if definition and isinstance(own, type) and _digest_of_definition(own) == as_digest(definition):
            rebuild.stand_for(own, token)
            stored = header.constants.get(token, {})
            changed = [
                part
                for part, text in _constants_of(own).items()
                if part in stored and as_digest(stored[part]) != _digest_of(text)
            ]
            if changed:
                notices.say(
                    f"results of the class `{name}` have the notebook's {notices.quoted(changed)} here, not the job's; "
                    f"for those, run `del {name}` and fetch the results again"
                )


def _digest_of_definition(cls: type) -> str | None:
    definition = sources.definition_of(cls)
    return definition and _digest_of(definition)


def _digest_of(text: str) -> str:
    return f"{zlib.crc32(text.encode(errors='replace')):08x}"


def _constants_of(cls: type) -> dict[str, str]:
    """A class's plain attributes and defaults, which can differ under the same text if they come from a global."""

    def is_plain(value: Any) -> bool:
        if type(value) in (list, tuple, dict):
            return all(map(is_plain, value.items() if type(value) is dict else value))
        return type(value) in SCALARS

    members = {
        name: (member.__defaults__, member.__kwdefaults__) if type(member) is FunctionType else member
        for name, member in vars(cls).items()
        if type(member) is FunctionType or not name.startswith("__")
    }
    return {f"{cls.__name__}.{name}": repr(member) for name, member in members.items() if is_plain(member)}
