"""Why a call is not shared. Neither error ever reaches the user's code as an error."""

from __future__ import annotations


class Unshared(Exception):
    """The call has to run whole. The message finishes the sentence "it ran whole, since ..."."""

    def __init__(self, reason: str, may_pass: bool = False) -> None:
        super().__init__(reason, may_pass)
        self.reason = reason
        self.may_pass = may_pass
        """Whether the same kind of call may do better later, as one does that has built its layers by then."""


class HelperLost(Exception):
    """A helper has died, has frozen or is out of step with the notebook."""


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:200]}"
