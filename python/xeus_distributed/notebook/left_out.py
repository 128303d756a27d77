"""A refusal that does not end Run All."""

from IPython.core.error import UsageError


class LeftOut(UsageError):  # type: ignore[misc]
    """The cell has not run, and the cells below it may. A call, which owes a result, raises this as any refusal."""
