"""Brings a job's messages to the notebook's widgets and its debugger."""

from __future__ import annotations

import json
import pickle
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from IPython import get_ipython

from ... import _core
from . import colab_secrets, threads

_delivering = threading.Lock()
_watched: set[_core.FrontEndQueue] = set()


@dataclass(frozen=True)
class Sender:
    """One process of one job."""

    queue: _core.FrontEndQueue
    process: int

    def reply(self, topic: str, content: bytes) -> None:
        self.queue.send(self.process, topic, content)


def deliver(queue: _core.FrontEndQueue) -> None:
    """Delivers the queued messages. Call it before showing output, since a widget has to exist before its display."""
    with _delivering:
        messages = queue.take()
        for process, topic, content in messages:
            _hand_over(Sender(queue, process), topic, content)
        if messages and queue not in _watched:
            _watched.add(queue)
            threads.start("relay", lambda: _keep_delivering(queue))


def _keep_delivering(queue: _core.FrontEndQueue) -> None:
    while queue.wait(0.2) and not threads.kernel_is_ending.is_set():
        deliver(queue)
    _watched.discard(queue)


def _hand_over(sender: Sender, topic: str, content: bytes) -> None:
    if topic == "widget":
        from . import widgets

        widgets.take_message(sender.reply, content)
    elif topic == "secret":
        _answer(sender, colab_secrets.read, content)
    elif topic == "trial":
        from ...transfer.frameworks import optuna

        _answer(sender, optuna.record_in_notebook, content)
    elif (debugger := getattr(get_ipython(), "rank_debugger", None)) is not None:
        if topic:
            debugger.take_message(sender.reply, sender, *json.loads(content))
        else:
            debugger.forget(sender)


def _answer(sender: Sender, find: Callable[..., Any], content: bytes) -> None:
    """Replies with what `find` returns. An error goes to the rank as its name and text, to be raised there."""
    request, question = pickle.loads(content)
    try:
        outcome = "", find(*question)
    except Exception as error:
        outcome = type(error).__name__, str(error)
    sender.reply("answer", json.dumps([request, outcome]).encode())


def pass_on_widget_events(shell: Any) -> bool:
    """Asks the kernel for widget events, which it otherwise holds during a cell. Returns whether there may be any."""
    widgets = sys.modules.get(f"{__package__}.widgets")
    can_ask = (
        widgets is not None
        and hasattr(shell, "take_widget_events")
        and threading.current_thread() is threading.main_thread()
    )
    if can_ask and widgets is not None:
        shell.take_widget_events(widgets.take_event)
    return can_ask
