"""Texts that give themselves away as secrets. This is the last guard, where a text would otherwise be stored."""

from __future__ import annotations

import re

_SECRET_NAME = re.compile(
    r"(^|_)(token|key|apikey|secret|password|passwd|passphrase|pass|pwd|credentials|auth)(_|$)", re.I
)
_LIKE_A_KEY = re.compile(r"[A-Za-z0-9_+=-]{24,}|://[^/ ]*@")


def is_name_of_secret(name: str) -> bool:
    return _SECRET_NAME.search(name) is not None


def has_form_of_secret(text: str) -> bool:
    return _LIKE_A_KEY.search(text) is not None
