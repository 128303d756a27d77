"""Optuna: a study in memory cannot be shared by sending copies of it."""

from __future__ import annotations

from collections.abc import Sequence, Set
from typing import Any

from ...common import notices


def check_sent(findings: Sequence[Any], attributes: Set[str]) -> None:
    classes = {cls.__name__ for one in findings for cls in one.library_classes}
    used = set(attributes).union(*(one.attributes for one in findings))
    if {"Trial", "InMemoryStorage"} <= classes and any(name.startswith("suggest_") for name in used):
        notices.say(
            "each process has its own copy of the Optuna study, so all draw the same values and the notebook's study "
            "learns nothing; call suggest_* in the notebook, and send the values"
        )
