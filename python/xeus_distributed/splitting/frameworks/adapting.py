"""What an adapter may use of the cell."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol

from ..gate import Gate
from ..relay import Relay
from ..sharing import Sharer


class AdaptedCell(Protocol):
    """The running split cell, as a framework's adapter sees it."""

    gate: Gate
    relay: Relay
    sharer: Sharer

    def replace(self, owner: Any, name: str, wrap: Callable[[Any], Any]) -> None:
        """Puts what `wrap` makes of the owner's attribute in its place, except while helpers start."""

    def set_until_the_end(self, owner: Any, name: str, value: Any) -> None: ...
