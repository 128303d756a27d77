"""Why a cell cannot go on."""


class ResumeError(RuntimeError):
    """The cell does not do what it did in the run that it goes on from."""


class CannotSave(Exception):
    """Some of a loop's state cannot be stored. The message says which."""
