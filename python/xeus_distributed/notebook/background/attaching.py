"""`%distributed attach`."""

from __future__ import annotations

from typing import Any

from ... import _core
from ...common import notices
from ...errors import RankError
from .. import supervise
from ..environment import environment
from ..front_end.view import View
from ..notebook import Notebook
from ..results import outcomes
from ..user_names import UserNames


def attach(notebook: Notebook, job: _core.Job, view: View) -> BaseException | None:
    """Returns the job's error."""
    session, options = notebook.session, job.options()
    has_lost_nothing = True

    def bind(tasks: list[dict[str, Any]]) -> dict[str, Any]:
        nonlocal has_lost_nothing
        failed_before = [one["error"] for one in tasks]
        before = UserNames(notebook.shell)
        replaced = [name for name in options.pull if name in before]
        try:
            bound = notebook.binder.bind(options, tasks)
        except RankError:
            has_lost_nothing = False
            raise
        has_lost_nothing = failed_before == [one["error"] for one in tasks]
        outcomes.note_holders(replaced, before, bound)
        return bound

    with notices.sent_to(view.notice):
        outcome = supervise.show(
            session, lambda: session.attach(job, environment(), view.notices, view.has_front_end), view
        )
        error = outcomes.take(outcome, options, f"the job '{job.name}'", notebook.recovery, bind)
    # Results that did not get here, as for want of a module or of memory, stay protected for another try.
    if outcome["tasks"] and outcome["is_whole"] and has_lost_nothing:
        job.mark_collected()
    return error
