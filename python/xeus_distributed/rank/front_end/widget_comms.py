"""A rank's end of its widgets' comms. The notebook has a copy of each widget, which the front end talks to."""

from __future__ import annotations

import _thread
import pickle
import queue
import traceback
from typing import Any

from ... import _core
from ...common.import_hooks import when_imported
from .. import link, messages

_events: queue.SimpleQueue[bytes] = queue.SimpleQueue()


def install() -> None:
    when_imported("comm", _patch)


def take_event(content: bytes) -> None:
    _events.put(content)


def _patch(comm: Any) -> None:
    class RankComm(comm.BaseComm):  # type: ignore[misc]
        def publish_msg(self, kind: str, data: Any = None, metadata: Any = None, buffers: Any = None, **_: Any) -> None:
            if not link.cell().has_widgets or not link.is_rank() or self.target_name != "jupyter.widget":
                return
            content = pickle.dumps(
                (kind, self.comm_id, data, [memoryview(buffer).tobytes() for buffer in buffers or ()])
            )
            if len(content) > _core.MESSAGE_LIMIT // 2:
                return link.notice(
                    f"a widget's message is over {_core.format_bytes(_core.MESSAGE_LIMIT // 2)}, and is dropped"
                )
            link.send(messages.ForFrontEnd("widget", content))

    comm.create_comm = RankComm
    _thread.start_new_thread(_handle_events, (comm,))


def _handle_events(comm: Any) -> None:
    """Handles the front end's events on a thread of its own, since the main thread is busy with the cell."""
    while True:
        comm_id, data, buffers = pickle.loads(_events.get())
        try:
            if (target := comm.get_comm_manager().comms.get(comm_id)) is not None:
                target.handle_msg(
                    {
                        "content": {"comm_id": comm_id, "data": data},
                        "buffers": [memoryview(buffer) for buffer in buffers],
                    }
                )
        except Exception:
            # A handler is the user's code, and its error must not end the thread that serves every widget.
            traceback.print_exc()
