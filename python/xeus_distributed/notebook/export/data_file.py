"""The pickle beside an exported script. It has gaps for secrets, which the script fills from its environment."""

from __future__ import annotations

import contextlib
import io
import pickle
from collections.abc import Mapping
from types import BuiltinFunctionType, FunctionType
from typing import Any

from ..runs.own_text import OwnText
from .variables import is_long_enough_for_a_secret

_READER_OF_GAPS = """
class {name}(pickle.Unpickler):
    def persistent_load(self, gap):
        secret = [{secrets}][gap[0]]
        return (secret if isinstance(gap[1][0], str) else secret.encode()).join(gap[1])

"""


class DataFile(pickle.Pickler):
    """Pickles an exported script's values. One pickler takes them all, so that shared objects stay shared."""

    def __init__(self, secrets: Mapping[str, str], own_text: OwnText) -> None:
        self.stream = io.BytesIO()
        super().__init__(self.stream, protocol=5)
        self._secrets = secrets
        self._has_gaps = False
        self._own_text = own_text
        self._names_in_code: set[str] = set()
        self.has_foreign_text = False
        """Whether the last value had a text that no cell spells out."""

    def dump(self, value: Any) -> None:
        self.has_foreign_text = False
        super().dump(value)

    def reducer_override(self, value: Any) -> Any:
        """The names of modules, classes, functions and attributes are pickled as texts too, and are no data."""
        if issubclass(type(value), type | FunctionType | BuiltinFunctionType):
            self._names_in_code.update((value.__module__, value.__qualname__))
        elif not self.has_foreign_text:
            with contextlib.suppress(AttributeError):
                self._names_in_code.update(object.__getattribute__(value, "__dict__"))
        return NotImplemented

    def persistent_id(self, value: Any) -> Any:
        if type(value) in (str, bytes):
            for index, secret in enumerate(self._secrets):
                if (found := secret if type(value) is str else secret.encode()) in value:
                    self._has_gaps = True
                    return index, value.split(found)
        if not self.has_foreign_text and issubclass(type(value), str | bytes):
            self.has_foreign_text = self._is_foreign(value)
        return None

    def _is_foreign(self, value: str | bytes) -> bool:
        if isinstance(value, bytes) and not (value.isascii() and value.decode().strip().isprintable()):
            return False
        text = value.decode() if isinstance(value, bytes) else str.__str__(value)
        return is_long_enough_for_a_secret(text) and text not in self._names_in_code and not self._own_text.has(text)

    def opening(self, reader: str, file_name: str) -> str:
        """The script's lines that bind `reader` to an unpickler of this file."""
        stream = f"io.BytesIO(pathlib.Path(__file__).with_name({file_name!r}).read_bytes())"
        if not self._has_gaps:
            return f"{reader} = pickle.Unpickler({stream})"
        definition = _READER_OF_GAPS.format(name=reader, secrets=", ".join(self._secrets.values()))
        return f"{definition}\n{reader} = {reader}({stream})"
