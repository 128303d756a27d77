"""The notebook's variables, without those that IPython put there."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

_MODULE_OWN = {
    "__name__", "__doc__", "__package__", "__loader__", "__spec__", "__file__", "__builtin__", "__builtins__",
}  # fmt: skip
# IPython hides names such as `_` and `_3` too, but they are the user's results.
_RESULT = re.compile(r"_{1,3}|_\d+")
_ABSENT = object()


def is_result(name: str) -> bool:
    """Whether IPython keeps a cell's displayed value under this name."""
    return _RESULT.fullmatch(name) is not None


class UserNames(Mapping[str, Any]):
    """A lazy view of the user's variables. Copying them would get slower as IPython adds names for each cell.

    A name keeps the value that it had when it was first looked up.
    """

    def __init__(self, shell: Any) -> None:
        self._namespace, self._hidden = shell.user_ns, shell.user_ns_hidden
        self._taken: dict[str, Any] = {}
        self._is_left_out: Callable[[str], bool] = lambda name: False

    def add(self, name: str, value: Any) -> None:
        """Adds a name to this view and to the views that share its values, and not to the notebook."""
        self._taken[name] = value

    def without(self, is_left_out: Callable[[str], bool]) -> UserNames:
        fewer = object.__new__(UserNames)
        vars(fewer).update(vars(self), _is_left_out=is_left_out)
        return fewer

    def __contains__(self, name: object) -> bool:
        if name in _MODULE_OWN or not isinstance(name, str):
            return False
        if name not in self._taken:
            value = self._namespace.get(name, _ABSENT)
            if value is _ABSENT or (self._hidden.get(name, _ABSENT) is value and not is_result(name)):
                return False
            self._taken[name] = value
        return not self._is_left_out(name)

    def __getitem__(self, name: str) -> Any:
        if name not in self:
            raise KeyError(name)
        return self._taken[name]

    @property
    def order(self) -> Iterable[str]:
        """Every name, without asking whether it is left out, which can take a scan."""
        return {**self._namespace, **self._taken}

    def __iter__(self) -> Iterator[str]:
        return filter(self.__contains__, self.order)

    def __len__(self) -> int:
        return sum(1 for _ in self)
