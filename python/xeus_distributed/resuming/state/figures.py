"""pyplot's open figures, which a loop can draw into without holding them in a variable."""

from __future__ import annotations

import sys
from collections.abc import Iterator, MutableMapping
from typing import Any

_ORDER = "the order of the figures"


class OpenFigures(MutableMapping[str, Any]):
    """The figures as variables. The last variable has their order, whose end is pyplot's current figure."""

    def __init__(self) -> None:
        helpers = sys.modules.get("matplotlib._pylab_helpers")
        self._managers: Any = {} if helpers is None else helpers.Gcf.figs

    def __iter__(self) -> Iterator[str]:
        return iter([*(f"figure {number}" for number in sorted(self._managers)), _ORDER])

    def __len__(self) -> int:
        return len(self._managers) + 1

    def __getitem__(self, name: str) -> Any:
        return tuple(self._managers) if name == _ORDER else self._managers[_number_in(name)].canvas.figure

    def __setitem__(self, name: str, value: Any) -> None:
        if name == _ORDER:
            for number in filter(self._managers.__contains__, value):
                self._managers.move_to_end(number)
        elif (manager := value.canvas.manager) is not None and manager.num != (number := _number_in(name)):
            # An unpickled figure has opened itself under the next free number, which may be another's.
            other = self._managers.pop(number, None)
            self._managers[number] = self._managers.pop(manager.num)
            if other is not None:
                self._managers[manager.num], other.num = other, manager.num
            manager.num = number

    def __delitem__(self, name: str) -> None:
        sys.modules["matplotlib.pyplot"].close(self[name])


def _number_in(name: str) -> int:
    return int(name.removeprefix("figure "))
