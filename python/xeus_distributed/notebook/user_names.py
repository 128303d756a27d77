"""The notebook's variables, without those that IPython put there."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Set
from typing import Any

_MODULE_OWN = {
    "__name__", "__doc__", "__package__", "__loader__", "__spec__", "__file__", "__builtin__", "__builtins__",
}  # fmt: skip
# IPython hides these too, but they are the user's results.
_RESULT = re.compile(r"_{1,3}|_\d+")
_ABSENT = object()


class UserNames(Mapping[str, Any]):
    """A view, since IPython adds a name for each cell that is run. A name keeps the value that it first gave."""

    def __init__(self, shell: Any) -> None:
        self._namespace, self._hidden = shell.user_ns, shell.user_ns_hidden
        self._taken: dict[str, Any] = {}
        self._left_out: Set[str] = _MODULE_OWN

    def add(self, name: str, value: Any) -> None:
        """Only to this view, and to those that share its values."""
        self._taken[name] = value

    def without(self, names: Set[str]) -> UserNames:
        fewer = object.__new__(UserNames)
        vars(fewer).update(vars(self), _left_out=self._left_out | names)
        return fewer

    def __contains__(self, name: object) -> bool:
        if name in self._left_out or not isinstance(name, str):
            return False
        if name not in self._taken:
            value = self._namespace.get(name, _ABSENT)
            if value is _ABSENT or (self._hidden.get(name, _ABSENT) is value and not _RESULT.fullmatch(name)):
                return False
            self._taken[name] = value
        return True

    def __getitem__(self, name: str) -> Any:
        if name not in self:
            raise KeyError(name)
        return self._taken[name]

    def __iter__(self) -> Iterator[str]:
        return filter(self.__contains__, {**self._namespace, **self._taken})

    def __len__(self) -> int:
        return sum(1 for _ in self)
