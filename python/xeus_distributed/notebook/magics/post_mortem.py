"""`%distributed debug`, and `%debug` after a distributed cell."""

from __future__ import annotations

import functools
import json
import sys
from collections.abc import Callable
from typing import Any

from IPython.core.error import UsageError

from ... import _core


class PostMortem:
    """Remembers the group and rank of the last failed cell, so that `%debug` can open pdb there."""

    def __init__(self, session: _core.Session) -> None:
        self._session = session
        self._group = ""
        self._rank = 0
        self._mark: object | None = None
        """What the last error carries. Keeping the error itself would keep its traceback."""

    def note(self, options: _core.Options, error: BaseException) -> None:
        self._group, self._rank, self._mark = options.group, getattr(error, "rank", None) or 0, object()
        vars(error)["post_mortem_mark"] = self._mark

    def option_line(self, words: list[str]) -> str:
        """The option line of the cell that opens the prompt, which overrides any defaults."""
        if self._mark is None:
            raise UsageError("no distributed cell has failed")
        if not self._session.has_group(self._group):
            raise UsageError("the ranks of the cell that failed are gone. Run it with debug=on, or in a group")
        if words and not words[0].isdecimal():
            raise UsageError(f"debug takes the number of a rank, not '{words[0]}'")
        plain = "init=none push=none pull=none gather=none timeout=none profile=none show=all view=plain debug=off"
        return f"group={json.dumps(self._group, ensure_ascii=False)} ranks={words[0] if words else self._rank} {plain}"

    def in_place_of(self, debugger: Callable[..., None], open_prompt: Callable[[], None]) -> Callable[..., None]:
        @functools.wraps(debugger)
        def debug(force: bool = False, **options: Any) -> None:
            is_ours = force and getattr(getattr(sys, "last_value", None), "post_mortem_mark", False) is self._mark
            return open_prompt() if is_ours else debugger(force, **options)

        return debug
