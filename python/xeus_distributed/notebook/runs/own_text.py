"""Keeps out of a run's record every text that the notebook's own code does not have, since it may be a secret."""

from __future__ import annotations

import contextlib
import re
import reprlib
from collections.abc import Iterable
from typing import Any

from IPython.core.error import UsageError

from ..background.digest_key import keyed_digest

HIDDEN = "…"
_LONGEST_LABEL = 120
_LONGEST_PART = 60
_PIECE = re.compile(r"""(?P<quote>['"]) (?P<quoted> (?: \\. | [^\\] )*? ) (?P=quote) | [^\s,:=()\[\]{}<>]+""", re.X)
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?j?|[-+]?inf|nan|None|True|False")


def stand_in(text: str) -> str:
    """What is stored for a text from elsewhere. Its keyed digest shows whether two runs had the same one."""
    with contextlib.suppress(UsageError):
        return HIDDEN + keyed_digest(text.encode(errors="replace"))[:6]
    return HIDDEN


class OwnText:
    """The text of the notebook's cells, against which a text is checked before it is stored."""

    def __init__(self, cells: list[str]) -> None:
        self._cells = cells
        self._answers: dict[str, bool] = {}

    def has(self, text: str) -> bool:
        if text not in self._answers:
            escaped = repr(text)[1:-1]
            self._answers[text] = not text or any(text in cell or escaped in cell for cell in reversed(self._cells))
        return self._answers[text]

    def has_words(self, line: str) -> bool:
        return all(self.has(word.strip("'\"")) for word in line.split(" "))

    def masked(self, text: str, own_words: Iterable[str] = ()) -> str:
        """Replaces each quoted text and each word that came from elsewhere. Numbers and the `own_words` stay."""
        allowed = set(own_words)

        def checked(piece: re.Match[str]) -> str:
            word = piece["quoted"] if piece["quote"] else piece[0]
            is_own = word in allowed or (not piece["quote"] and _NUMBER.fullmatch(word)) or self.has(word)
            return piece[0] if is_own else stand_in(word)

        return _PIECE.sub(checked, text)

    def masked_keys(self, place: str) -> str:
        """Masks only what stands in brackets, in a place such as `config.TABLE['key']`."""
        return re.sub(r"\[.*\]", lambda keys: self.masked(keys[0]), place)

    def label(self, name: str, item: Any) -> str:
        """A sweep's item in one short line."""
        text = " ".join(_MaskedRepr(self).repr(item).split())
        return f"{name}={text}"[:_LONGEST_LABEL].encode(errors="replace").decode()


class _MaskedRepr(reprlib.Repr):
    """A short repr in which each text that the notebook's code does not have is masked."""

    def __init__(self, own_text: OwnText) -> None:
        super().__init__()
        self._own_text = own_text
        self.maxdict = self.maxstring = _LONGEST_PART

    def repr_str(self, text: str, level: int) -> str:
        return super().repr_str(text, level) if self._own_text.has(text) else stand_in(text)

    def repr_instance(self, value: Any, level: int) -> str:
        kind = type(value)
        try:
            text = re.sub(r" at 0x[0-9a-f]+", "", repr(value))
        except Exception:
            # The user's `__repr__` may raise anything, and a label must not fail the sweep.
            return f"<{kind.__name__}>"
        shown = self._own_text.masked(text[: 10 * _LONGEST_PART], _words_of_code(value))
        return shown if len(shown) <= _LONGEST_PART else shown[: _LONGEST_PART - 3] + "..."


def _words_of_code(value: Any) -> list[str]:
    """The words of a repr that name code, and so are no data."""
    words = ["class", "function", "object", f"np.{type(value).__name__}"]
    words += getattr(type(value), "__dataclass_fields__", ())
    for code in (type(value), value) if callable(value) else (type(value),):
        name = getattr(code, "__qualname__", "")
        words += [name, f"{getattr(code, '__module__', '')}.{name}"]
    return words
