"""Digests that are stored. A plain digest would give a short password away to anyone who tries candidates."""

from __future__ import annotations

import contextlib
import functools
import hmac
import os
import tempfile


def keyed_digest(data: bytes) -> str:
    """Raises `OSError` if no key can be kept."""
    return hmac.new(_key_in(folder_of_key()), data, "sha256").hexdigest()[:32]


def folder_of_key() -> str:
    state = os.environ.get("XDG_STATE_HOME", "")
    return state if os.path.isabs(state) else os.path.expanduser("~/.local/state")


@functools.cache
def _key_in(folder: str) -> bytes:
    """The key lies beside the store, so that a copy of a job, or of all jobs, does not hold the key."""
    path = os.path.join(folder, "xeus-distributed.key")
    if not os.path.exists(path):
        os.makedirs(folder, exist_ok=True)
        # A link appears whole or not at all, and fails if another kernel was first.
        with tempfile.NamedTemporaryFile(dir=folder, buffering=0) as draft, contextlib.suppress(FileExistsError):
            draft.write(os.urandom(32))
            os.link(draft.name, path)
    with open(path, "rb") as file:
        return file.read()
