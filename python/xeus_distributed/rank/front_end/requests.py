"""Questions that a rank puts to the notebook's Python, and waits for."""

from __future__ import annotations

import json
import pickle
from typing import Any

from ...common import place
from ...common.import_hooks import when_imported
from .. import link, messages


def can_ask() -> bool:
    """Nobody listens to a background job, or to a rank's child."""
    return link.is_rank() and link.cell().has_notebook


def ask(topic: str, *question: Any) -> tuple[str, Any]:
    """Returns the name of the notebook's error with its text, or else an empty name and the answer."""
    with link.new_request() as (request, answers):
        link.send(messages.ForFrontEnd(topic, pickle.dumps((request, question))))
        error, answer = json.loads(answers.get().text)
    return error, answer


def take_answer(content: bytes) -> None:
    request, answer = json.loads(content)
    link.deliver(messages.Answer(request, json.dumps(answer)))


def install() -> None:
    when_imported("optuna", _serve_trials)


def _serve_trials(_optuna: Any) -> None:
    from ...transfer.frameworks import optuna

    optuna.repeat_writes_with(_record_in_study)
    optuna.choose_ranks_with(_first_rank_at)


def _first_rank_at(topic: str) -> int:
    return link.decide(link.cell().number, topic, place.rank) if link.is_rank() else place.rank


def _record_in_study(*write: Any) -> None:
    """Repeats a trial's write to its copy of a study in the notebook's own."""
    if not can_ask():
        raise RuntimeError(
            "this trial's study is in the notebook's memory, which only a foreground cell's ranks can reach. "
            'Create the study with storage="sqlite:///study.db"'
        )
    error, text = ask("trial", *write)
    if error:
        raise RuntimeError(f"the notebook's study did not take this ({error}: {text})")
