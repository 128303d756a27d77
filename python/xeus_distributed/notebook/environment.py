"""The notebook's environment variables, as the core takes them."""

from __future__ import annotations

import os


def environment() -> dict[bytes, bytes]:
    # Going through os.environ itself converts every entry twice, which is a fifth of an empty cell's time.
    return dict(vars(os.environ)["_data"])
