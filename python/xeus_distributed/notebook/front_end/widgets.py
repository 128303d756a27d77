"""The notebook's copy of each of the ranks' widgets. A copy answers a reloaded page, and outlives its rank."""

from __future__ import annotations

import json
import pickle
import re
import weakref
from collections.abc import Callable
from typing import Any

from ipywidgets import Widget

from ...common.json_values import as_json
from ...common.private_names import relied_on

_copies: weakref.WeakValueDictionary[str, RankWidget] = weakref.WeakValueDictionary()
_other_id: dict[str, str] = {}
"""Maps a widget's id in its rank to its copy's id, and back. The ids differ, since xeus-python picks comms' ids."""


def with_other_ids(value: Any) -> Any:
    """Swaps each widget id in the value, at any depth, between the rank's id and that of the notebook's copy."""
    text = json.dumps(value, default=as_json)
    return json.loads(re.sub("[0-9a-f]{32}", lambda found: _other_id.get(found[0], found[0]), text))


class RankWidget(Widget):  # type: ignore[misc]
    """The notebook's copy of a rank's widget. It keeps the state, and passes the front end's events to the rank."""

    def __init__(self, state: dict[str, Any], reply: Callable[[str, bytes], None]) -> None:
        self.state, self._reply = state, reply
        super().__init__()
        with relied_on("ipywidgets", "a rank's widgets do not come back after a reload of the page"):
            for name in ("_model_name", "_model_module", "_model_module_version"):
                self._trait_values[name] = state[name]
        self.comm.on_msg(lambda message: self.take_event(message["content"]["data"], message["buffers"]))

    def get_state(self, key: Any = None, drop_defaults: bool = False) -> dict[str, Any]:
        return dict(self.state) if key is None else {name: self.state[name] for name in key}

    def take_event(self, data: dict[str, Any], buffers: list[Any]) -> None:
        if data.get("method") == "request_state":
            return self.send_state()
        copied = [bytes(buffer) for buffer in buffers or ()]
        self._reply("widget", pickle.dumps((*with_other_ids([self.model_id, data]), copied)))
        if data.get("method") == "update":
            self.state.update(_state_in(data, copied))


def _state_in(data: dict[str, Any], buffers: list[bytes]) -> dict[str, Any]:
    state = data.get("state", {})
    for (*way, last), buffer in zip(data.get("buffer_paths", ()), buffers, strict=False):
        holder = state
        for key in way:
            holder = holder[key]
        holder[last] = buffer
    return state


def take_message(reply: Callable[[str, bytes], None], content: bytes) -> None:
    kind, comm_id, data, buffers = pickle.loads(content)
    data = with_other_ids(data)
    if kind == "comm_open":
        opened = RankWidget(_state_in(data, buffers), reply)
        _copies[opened.model_id] = opened
        _other_id.update({comm_id: opened.model_id, opened.model_id: comm_id})
    elif (copy := _copies.get(_other_id.get(comm_id, ""))) is None or copy.comm is None:
        return
    elif kind == "comm_close":
        del _other_id[_other_id.pop(comm_id)]
        copy.close()
    elif data["method"] == "update":
        copy.state.update(changes := _state_in(data, buffers))
        copy.send_state(list(changes))
    elif data["method"] == "custom":
        copy.send(data["content"], buffers)


def take_event(content: str, buffers: list[bytes]) -> bool:
    """Gives an event to the copy of a rank's widget, and returns whether the event was for one."""
    message = json.loads(content)
    copy = _copies.get(str(message.get("comm_id"))) if isinstance(message, dict) else None
    if copy is None or copy.comm is None or not isinstance(message.get("data"), dict):
        return False
    copy.take_event(message["data"], buffers)
    return True
