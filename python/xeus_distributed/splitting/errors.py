"""Why a call is not shared. None of these errors ever reaches the user's code as an error."""

from __future__ import annotations


class Unshared(Exception):
    """The call has to run whole. The message finishes the sentence "it ran whole, since ..."."""

    def __init__(self, reason: str, may_pass: bool = False) -> None:
        super().__init__(reason, may_pass)
        self.reason = reason
        self.may_pass = may_pass
        """Whether the same kind of call may do better later, as one does that has built its layers by then."""


class Strayed(Unshared):
    """A share came to something that no check has seen, so the call has to be checked before it is shared."""

    def __init__(self) -> None:
        super().__init__("it took a path that no check had seen", may_pass=True)


class WithChildren(Unshared):
    """The reason holds for the module's children too, so they are not tried."""


class OwnTurn(WithChildren):
    """The call is the notebook's part of a step whose micro-batches are shared out."""

    def __init__(self) -> None:
        super().__init__("it was the notebook's turn")


class HelperLost(Exception):
    """A helper has died, has frozen or is out of step with the notebook."""

    ENDED = "its process ended"


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:200]}"
