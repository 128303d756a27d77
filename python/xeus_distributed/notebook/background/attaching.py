"""`%distributed attach`."""

from __future__ import annotations

from ... import _core
from ...common import notices
from ...common.cell_format import PARTIAL
from ...errors import RankError
from .. import supervise
from ..environment import environment
from ..front_end.view import View
from ..notebook import Notebook
from ..results import outcomes
from ..results.kept_run import KeptRun, notes_of
from ..results.unbound import Unbound
from ..user_names import UserNames


def attach(notebook: Notebook, job: _core.Job, view: View) -> BaseException | None:
    """Shows the job in this cell, binds its results, and returns its error."""
    session, options = notebook.session, job.options()

    def hold(outcome: _core.Outcome, _: _core.Job | None) -> Unbound:
        return notebook.recovery.hold(Unbound(outcome, options, KeptRun(notes_of(job), job), is_from_store=True))

    def bind(unbound: Unbound) -> dict[int, RankError]:
        # A foreground cell has bound its results itself, and `recover` has what is left of them.
        if not job.is_background():
            return {}
        before = UserNames(notebook.shell)
        replaced = [name for name in options.pull if name in before]
        errors = notebook.binder.bind(unbound)
        outcomes.note_holders(replaced, before, unbound.run.bound)
        return errors

    with notices.sent_to(view.notice):
        unbound = supervise.show(
            session, lambda: session.attach(job, environment(), view.notices, view.has_front_end), view, hold
        )
        is_partial = bool(job.words_in(PARTIAL))
        if job.is_background() and (is_partial or (options.resume and unbound.outcome.error is None)):
            notebook.works.note_attached(job, is_partial)
        return outcomes.take(unbound, notebook.recovery, bind)
