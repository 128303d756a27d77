"""`%distributed stop` and `forget`."""

from __future__ import annotations

from IPython.core.error import UsageError

from ... import _core
from ...terminal import stopping_jobs
from ...terminal.job_commands import printable
from ..environment import environment


def stop(session: _core.Session, name: str, prefix: str) -> str:
    """A name means a group if there is one, unless it comes as `background=NAME`. No name never stops a job."""
    if not name or prefix == "group=" or (not prefix and session.has_group(name)):
        return session.stop(name)
    store = _core.JobStore(environment())
    if not prefix and store.find(name) is None:
        try:
            return session.stop(name)
        except _core.Refusal as error:
            jobs = store.names()
            listed = f"; the background jobs are {', '.join(jobs)}" if jobs else ""
            raise UsageError(printable(f"{error}{listed}")) from None
    return stopping_jobs.stop(store.open(name))


def forget(words: list[str]) -> None:
    store = _core.JobStore(environment())
    for name in (name for word in words for name in word.split(",") if name):
        store.forget(name)
        print(printable(f"Forgot the job '{name}'."))
