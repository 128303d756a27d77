"""`env=` in an exported script, which never holds a value that may be a secret."""

from __future__ import annotations

import ast
import os
import re
from collections.abc import Mapping
from typing import Any

from ..settings import Settings
from ..text.expansion import Field, pieces

# The names that a script's expression may use, with their imports. Reading a variable or a file gives every rank the
# same value, which other calls, as for the time, may not.
_IMPORTS = {
    "os": "import os",
    "environ": "from os import environ",
    "getenv": "from os import getenv",
    "pathlib": "import pathlib",
    "Path": "from pathlib import Path",
    "open": "",
    "str": "",
}


class ScriptVariables:
    """The `lines` that set `env=` in a script. A possible secret is computed there, or has to be set outside."""

    def __init__(self, settings: Settings, namespace: Mapping[str, Any]) -> None:
        self.from_outside: list[str] = []
        """The variables that the script has to be started with."""
        self.secrets: dict[str, str] = {}
        """Each text that must be in no file, and the script's expression for it."""
        self.of_names: dict[str, tuple[str, str]] = {}
        """For each notebook name that was filled in: its text, however short, and the script's expression for it."""
        self._imports: dict[str, None] = {}
        self._computed: list[str] = []
        plain = {name: value for name, value in os.environ.items() if name == "KERAS_BACKEND"} | settings.env
        for name, stand_in in settings.env_stand_ins.items():
            parts = list(pieces(stand_in.removeprefix(f"{name}="), namespace)) if stand_in else []
            if parts == ["…"] or (stand_in and not stand_in.startswith(f"{name}=")):
                parts = [Field("", "")]
            if any(isinstance(part, Field) for part in parts):
                self._add_secret(name, plain.pop(name), parts)
        checks = [
            f"if {name!r} not in os.environ:\n    raise SystemExit({f'set {name} in the environment first'!r})"
            for name in self.from_outside
        ]
        imports = [line for line in self._imports if line not in ("", "import os")]
        self.lines = [
            *imports,
            *checks,
            *self._computed,
            *(f"os.environ[{name!r}] = {value!r}" for name, value in plain.items()),
        ]

    def _add_secret(self, name: str, value: str, parts: list[str | Field]) -> None:
        fields, read = [part for part in parts if isinstance(part, Field)], f"os.environ[{name!r}]"
        pattern = "(?s)" + "".join("(.*)" if isinstance(part, Field) else re.escape(part) for part in parts)
        filled = [(fields[0].code if len(parts) == 1 else "", value, read)]
        if len(parts) > 1 and (found := re.fullmatch(pattern, value)):
            match = f"__import__('re').fullmatch({pattern!r}, {read})"
            filled += [(field.code, found[number], f"{match}[{number}]") for number, field in enumerate(fields, 1)]
        self.of_names.update((code, (text, expression)) for code, text, expression in filled)
        self.secrets.update((text, expression) for _, text, expression in filled if is_long_enough_for_a_secret(text))
        codes = [_for_script(field.code) for field in fields]
        if not all(codes) or any(secret in code for secret in self.secrets for code in codes):
            self.from_outside.append(name)
            return
        self._imports.update((_IMPORTS[used], None) for code in codes for used in _names_in(code))
        template = "".join("{}" if isinstance(part, Field) else part * (1 + (part in "{}")) for part in parts)
        text = f"str({codes[0]})" if len(parts) == 1 else f"{template!r}.format({', '.join(codes)})"
        self._computed.append(f"{read} = os.path.expanduser({text})" if parts[0] == "~" else f"{read} = {text}")


def is_long_enough_for_a_secret(text: str) -> bool:
    """A word such as "training" is no token, and is also the name of an attribute of every model."""
    return len(text) >= (16 if text.isalpha() else 8)


def _for_script(code: str) -> str:
    """The expression as the script can run it, or an empty text if it needs the notebook."""
    code = code.strip().replace("__import__('os')", "os")
    return code if (names := _names_in(code)) and names <= _IMPORTS.keys() else ""


def _names_in(code: str) -> set[str]:
    try:
        return {node.id for node in ast.walk(ast.parse(code, mode="eval")) if isinstance(node, ast.Name)}
    except SyntaxError:
        return set()
