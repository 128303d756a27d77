"""The pickle beside an exported script. It has gaps for secrets, which the script fills from its environment."""

from __future__ import annotations

import io
import pickle
from collections.abc import Mapping
from typing import Any

_READER_OF_GAPS = """
class {name}(pickle.Unpickler):
    def persistent_load(self, gap):
        secret = [{secrets}][gap[0]]
        return (secret if isinstance(gap[1][0], str) else secret.encode()).join(gap[1])

"""


class DataFile(pickle.Pickler):
    """One pickler takes all the data, so that objects shared between names stay shared."""

    def __init__(self, secrets: Mapping[str, str]) -> None:
        self.stream = io.BytesIO()
        super().__init__(self.stream, protocol=5)
        self._secrets = secrets
        self._has_gaps = False

    def persistent_id(self, value: Any) -> Any:
        for index, secret in enumerate(self._secrets if type(value) in (str, bytes) else ()):
            if (found := secret if type(value) is str else secret.encode()) in value:
                self._has_gaps = True
                return index, value.split(found)
        return None

    def opening(self, reader: str, file_name: str) -> str:
        """The script's lines that bind `reader` to an unpickler of this file."""
        stream = f"io.BytesIO(pathlib.Path(__file__).with_name({file_name!r}).read_bytes())"
        if not self._has_gaps:
            return f"{reader} = pickle.Unpickler({stream})"
        definition = _READER_OF_GAPS.format(name=reader, secrets=", ".join(self._secrets.values()))
        return f"{definition}\n{reader} = {reader}({stream})"
