"""Keeps a rank's imports from setting an environment variable again that the notebook has changed after them."""

from __future__ import annotations

import os
from collections.abc import Iterable

_before_template: dict[str, str] = {}


def note_before_template_imports() -> None:
    _before_template.update(os.environ)


def as_given(names: Iterable[str]) -> dict[str, str | None]:
    """The values before the cell's imports. For a rank's first cell, those include the template's."""
    given = {name: (_before_template or os.environ).get(name) for name in names}
    _before_template.clear()
    return given


def set_all(values: dict[str, str | None]) -> None:
    for name, value in values.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
