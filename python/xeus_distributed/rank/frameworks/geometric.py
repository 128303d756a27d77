"""torch_geometric: a cell's `MessagePassing` class behaves as in a plain cell."""

from __future__ import annotations

import functools
from typing import Any


def patch_inspector(inspector: Any) -> None:
    """Hides the source of the cells' classes, which a rank has and a plain cell lacks.

    With the source, torch_geometric generates a `propagate` that takes only the keywords of the first call that it
    finds there, and gives that function to every later class of the same name.
    """
    original = inspector.Inspector.get_source

    @functools.wraps(original)
    def get_source(self: Any, cls: type | None = None) -> Any:
        if (cls or self._cls).__module__ == "__main__":
            raise OSError("source code not available")
        return original(self, cls)

    inspector.Inspector.get_source = get_source
