"""What stands in a display bundle for a value that JSON does not have."""

from __future__ import annotations

import base64
from typing import Any


def as_json(value: Any) -> Any:
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return value.tolist() if hasattr(value, "tolist") else str(value)
