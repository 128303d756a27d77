"""Digests for a job's notes, without which no job starts."""

from __future__ import annotations

from IPython.core.error import UsageError

from ...common import digest_key


def keyed_digest(data: bytes) -> str:
    try:
        return digest_key.keyed_digest(data)
    except OSError as error:
        folder = digest_key.folder_of_key()
        raise UsageError(f"cannot keep a key in {folder}: {error.strerror} (XDG_STATE_HOME sets the place)") from None
