"""What a plain script has in place of IPython's shell. A real shell would take over the script's `__main__`."""

from __future__ import annotations

import contextlib
import sys
from pathlib import Path
from types import SimpleNamespace
from typing import Any


def of_script() -> Any:
    """The script is one cell, which is still running."""
    values, cells = vars(sys.modules["__main__"]), []
    with contextlib.suppress(KeyError, OSError):
        cells.append(Path(values["__file__"]).read_text(errors="replace"))
    return SimpleNamespace(
        user_ns=values,
        user_ns_hidden={},
        ast_transformers=[],
        compile=SimpleNamespace(flags=0),
        events=SimpleNamespace(register=lambda event, callback: None),
        history_manager=SimpleNamespace(input_hist_parsed=cells),
        input_transformer_manager=SimpleNamespace(transform_cell=str),
        display_pub=SimpleNamespace(publish=_print_text, clear_output=lambda wait: None),
    )


def _print_text(data: dict[str, Any], *_: Any, **_options: Any) -> None:
    print(data.get("text/plain", ""))
