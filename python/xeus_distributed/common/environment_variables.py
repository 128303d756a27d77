"""Sets and removes environment variables."""

from __future__ import annotations

import os
from collections.abc import Mapping


def set_variables(values: Mapping[str, str | None]) -> None:
    for name, value in values.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
