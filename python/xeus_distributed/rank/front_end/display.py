"""display() in a rank, with IPython's formatter and handles for the values that need them.

IPython's own `display` only prints unless a shell exists. A shell would take half a second to make, and libraries that
found it would stop behaving as they do under torchrun.
"""

from __future__ import annotations

import builtins
import functools
import io
import json
import os
import sys
from typing import Any

from ... import _core
from ...common.import_hooks import when_imported
from ...common.json_values import as_json
from ...common.kinds import instance_of
from .. import link, messages

Bundle = dict[str, Any]

_LINE_LENGTH = 79
_FIGURE_BACKEND = "module://xeus_distributed.rank.front_end.figures"


def install() -> None:
    vars(builtins)["display"] = display
    when_imported("IPython.core.display_functions", _replace_ipythons_functions)
    # The notebook's backends need its kernel.
    if any(name in os.environ.get("MPLBACKEND", "inline") for name in ("inline", "ipympl", "widget")):
        os.environ["MPLBACKEND"] = _FIGURE_BACKEND


def _replace_ipythons_functions(functions: Any) -> None:
    functions.display, functions.clear_output, functions.publish_display_data = (
        display,
        clear_output,
        publish_display_data,
    )


def show_open_figures() -> None:
    if (figures := sys.modules.get(_FIGURE_BACKEND.removeprefix("module://"))) is not None:
        figures.show()


def format_value(value: Any) -> tuple[Bundle, Bundle]:
    if instance_of(value, "matplotlib.figure", "Figure"):
        image = io.BytesIO()
        value.savefig(image, format="png", bbox_inches="tight")
        return {"text/plain": repr(value), "image/png": image.getvalue()}, {}
    kind = type(value)
    is_rich = any(name.startswith("_repr_") for cls in kind.__mro__ for name in vars(cls))
    if not is_rich and (len(text := repr(value)) <= _LINE_LENGTH or kind not in (list, dict, tuple, set)):
        return {"text/plain": text}, {}
    return _formatter().format(value)


@functools.cache
def _formatter() -> Any:
    from IPython.core.formatters import DisplayFormatter

    return DisplayFormatter()


def encode(data: Bundle, metadata: Bundle | None, display_id: str | None = None, update: bool = False) -> bytes:
    if not link.cell().has_widgets:
        data = {
            mime: content for mime, content in data.items() if not mime.startswith("application/vnd.jupyter.widget")
        }
    text = json.dumps({"data": data, "metadata": metadata or {}, "id": display_id, "update": update}, default=as_json)
    if len(text) > _core.MESSAGE_LIMIT // 2:
        refusal = (
            f"<a display of {_core.format_bytes(len(text))}, over the limit of "
            f"{_core.format_bytes(_core.MESSAGE_LIMIT // 2)}>"
        )
        return encode({"text/plain": refusal}, None, display_id, update)
    return text.encode()


def publish_display_data(
    data: Bundle, metadata: Bundle | None = None, *, transient: Bundle | None = None, update: bool = False, **_: Any
) -> None:
    # IPython's own publisher also refuses anything but dictionaries.
    for name, value in (("data", data), ("metadata", metadata or {})):
        if not isinstance(value, dict):
            raise TypeError(f"{name} must be a dict, got: {value!r}")
    display_id = (transient or {}).get("display_id")
    if link.is_rank():
        cell, bundle = link.cell(), encode(data, metadata, display_id, update)
        cell.show(messages.Display(cell.number, str(display_id) if update else "", bundle))
    else:
        print(data.get("text/plain", ""))


def display(
    *values: Any,
    raw: bool = False,
    display_id: str | bool | None = None,
    update: bool = False,
    clear: bool = False,
    metadata: Bundle | None = None,
    **_: Any,
) -> Any:
    name = os.urandom(16).hex() if display_id is True else display_id or None
    if update and name is None:
        raise TypeError("display_id is required for an update")
    if clear:
        clear_output()
    for value in values:
        if not raw and hasattr(type(value), "_ipython_display_"):
            value._ipython_display_()
            continue
        data, own_metadata = (value, {}) if raw else format_value(value)
        publish_display_data(data, {**own_metadata, **(metadata or {})}, transient={"display_id": name}, update=update)
    if name is None:
        return None
    from IPython.core.display_functions import DisplayHandle

    return DisplayHandle(name)


def clear_output(wait: bool = False) -> None:
    if link.is_rank():
        cell = link.cell()
        cell.show(messages.ClearOutput(cell.number))
