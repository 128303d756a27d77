"""Reads Colab's secrets for ranks."""

from __future__ import annotations

import contextlib
import sys
from importlib import import_module
from typing import Any


def for_cell(shell: Any, is_background: bool) -> dict[str, str] | None:
    """None outside Colab. A background job cannot ask later, so it gets the token that Hugging Face would ask for."""
    if not type(shell).__module__.startswith("google.colab"):
        return None
    # Colab raises errors of its own if the secret is missing or access is denied, and the job may not need it.
    with contextlib.suppress(Exception):
        if is_background and "huggingface_hub" in sys.modules:
            return {"HF_TOKEN": import_module("google.colab.userdata").get("HF_TOKEN")}
    return {}


def read(key: str) -> Any:
    return import_module("google.colab.userdata").get(key)
