"""Texts that give themselves away as secrets. This is the last guard, where a text would otherwise be stored."""

from __future__ import annotations

import os
import re

_SECRET_NAME = re.compile(
    r"(^|_)(token|key|apikey|secret|password|passwd|passphrase|pass|pwd|credentials|auth)(_|$)", re.I
)
_LIKE_A_KEY = re.compile(r"[A-Za-z0-9_+=-]{24,}|://[^/ ]*@")


def is_name_of_secret(name: str) -> bool:
    return _SECRET_NAME.search(name) is not None


def has_form_of_secret(text: str) -> bool:
    return _LIKE_A_KEY.search(text) is not None


def is_key(text: str) -> bool:
    return _LIKE_A_KEY.fullmatch(text) is not None


def may_be_secret(name: str, text: str) -> bool:
    return 7 < len(text) < 1000 and (is_name_of_secret(name) or (has_form_of_secret(text) and " " not in text))


def secrets_of_environment() -> dict[str, str]:
    """The values of the environment variables that are named like secrets, each mapped to its variable's name."""
    return {text: name for name, text in os.environ.items() if may_be_secret(name, text)}
