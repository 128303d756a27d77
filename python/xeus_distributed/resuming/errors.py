"""Why a cell cannot go on."""

SORT_THEM = "what comes from a set or a folder needs sorted(), and what is shuffled needs a seed"


class ResumeError(RuntimeError):
    """The cell does not do what it did in the run that it goes on from."""


class CannotSave(Exception):
    """Some of a loop's state cannot be stored. The message says which."""


class GraphIsGone(ResumeError):
    """The earlier run was lost between a point and the backward pass that would have taken it back."""
