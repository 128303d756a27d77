"""`{expression}` and `$name` in an option's value."""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
import re
import shlex
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from typing import Any, NamedTuple

from IPython.core.error import UsageError

from ... import _core
from . import callers

Expand = Callable[[str, _core.FieldUse], str]

_NAME = r"[^\W\d]\w* (?: \. [^\W\d]\w* )*"
_TOKEN = re.compile(
    r"""(?P<object> \{ (?= \s* (?: \} | (?: "[^"]*" | '[^']*' ) \s* : ) ) )
      | (?P<escape> \$\$ | \{\{ | \}\} )
      | \$ (?P<name> NAME )
      | \$? \{ (?!\{) (?P<expression> (?: [^{}] | \{ [^{}]* \} )+ ) \}
      | .""".replace("NAME", _NAME),
    re.VERBOSE | re.DOTALL,
)


class Field(NamedTuple):
    typed: str
    code: str
    """The field's expression, as between the braces of an f-string."""


@contextlib.contextmanager
def expander(shell: Any) -> Iterator[Expand]:
    """Gives the expander. Unless the line is refused anyway, it then points out the fields that were not filled."""
    notices: list[str] = []
    yield functools.partial(_expand, shell.user_ns, notices)
    for notice in notices:
        print(f"[distributed] {notice}", file=sys.stderr)


def unfilled(text: str, _use: _core.FieldUse) -> str:
    """The expander for a line whose expressions must not run."""
    return text


def filled_from_names(namespace: Mapping[str, Any], text: str, _use: _core.FieldUse) -> str:
    """The expander for a guess at a line. It runs no code, so it fills in only names and attributes of plain values."""

    def plain_text(field: Field) -> str:
        first, *attributes = field.code.strip().split(".")
        value = namespace.get(first)
        for attribute in attributes:
            value = inspect.getattr_static(value, attribute, None)
        return str(value) if type(value) in (int, float, str) else field.typed

    return "".join(piece if isinstance(piece, str) else plain_text(piece) for piece in pieces(text, namespace))


def pieces(text: str, namespace: Mapping[str, Any]) -> Iterator[str | Field]:
    """The text's fields, and the characters between them. `$HOME` is the environment's unless the notebook has one."""
    position = open_objects = 0
    while token := _TOKEN.match(text, position):
        # The braces of JSON are text, two closing ones in a row included.
        if open_objects and token[0].startswith("}"):
            open_objects -= 1
            position += 1
            yield "}"
            continue
        open_objects += bool(token["object"])
        position, code = token.end(), token["name"] or token["expression"]
        variable = token["name"].partition(".")[0] if token["name"] else code
        if not code:
            yield token[0][0]
        elif token[0].startswith("$") and variable not in namespace and variable in os.environ:
            yield Field(token[0], f"__import__('os').environ[{variable!r}]")
            yield from code.removeprefix(variable)
        else:
            yield Field(token[0], code)


def _expand(namespace: dict[str, Any], notices: list[str], text: str, use: _core.FieldUse) -> str:
    """Fills in each field by itself. If one field fails, IPython's expansion leaves them all, and does not say so."""
    parts: list[str] = []
    namespace = {**namespace, **callers.variables()}
    for piece in pieces(text, namespace):
        if isinstance(piece, str):
            parts.append(piece)
            continue
        # Numbers in braces need no filling. They are a pattern's, as in [a-z]{1,3}, or a format's, as in {0}.
        if use in (_core.FieldUse.ARGUMENT, _core.FieldUse.ASSIGNMENT) and re.fullmatch(r"[\d,]+", piece.code):
            parts.append(piece.typed)
            continue
        try:
            parts.append(_text_of(_value_of(piece, namespace), use))
        except Exception as error:
            # An error such as int()'s quotes the value that it was given.
            may_quote_secret = use == _core.FieldUse.ASSIGNMENT and not isinstance(error, NameError | _NoText)
            why = str(error) if isinstance(error, _NoText) else f"{type(error).__name__}: {error}"
            if may_quote_secret:
                why = type(error).__name__
            if not _may_be_template(piece, text, use, error):
                raise UsageError(
                    f"{piece.typed} cannot be filled in ({why}); for the characters themselves, write {{{{, }}}} or $$"
                ) from None
            notices.append(f"{piece.typed} is left as it is ({why})")
            parts.append(piece.typed)
    return "".join(parts)


def _may_be_template(field: Field, text: str, use: _core.FieldUse, error: Exception) -> bool:
    """Whether the field may be meant for the script, as in run-{epoch}.pt. A call or a subscript is not."""
    is_code = re.match(r"[^:]*[(\[]", field.code) and not isinstance(error, SyntaxError)
    if use == _core.FieldUse.ASSIGNMENT and text.partition("=")[2] == field.typed:
        return not is_code and not re.fullmatch(_NAME, field.code, re.VERBOSE)
    return use == _core.FieldUse.EXPRESSION or (
        use in (_core.FieldUse.ARGUMENT, _core.FieldUse.ASSIGNMENT) and not is_code
    )


def _value_of(field: Field, namespace: dict[str, Any]) -> Any:
    try:
        code = compile(field.code.strip(), "<option>", "eval")
    except SyntaxError:
        # The field has a conversion or a format, as in {lr:.2f}.
        code = compile(f'f"""{{{field.code}}}"""', "<option>", "eval")
    return eval(code, namespace)


class _NoText(Exception):
    """The text that Python gives this value would be misread."""


def _text_of(value: Any, use: _core.FieldUse) -> str:
    if use == _core.FieldUse.EXPRESSION or isinstance(value, str):
        return format(value)
    if isinstance(value, bytes | os.PathLike):
        return shlex.quote(os.fsdecode(value)) if use == _core.FieldUse.WORDS else os.fsdecode(value)
    if value is None and use == _core.FieldUse.ASSIGNMENT:
        raise _NoText("it is None")
    if value is None and use == _core.FieldUse.WORDS:
        return ""
    items = value.tolist() if getattr(value, "ndim", None) == 1 else value
    if isinstance(items, Sequence | Set) and use in (_core.FieldUse.LIST, _core.FieldUse.WORDS):
        words = [
            _text_of(item, _core.FieldUse.ARGUMENT) for item in (sorted(items) if isinstance(items, set) else items)
        ]
        return shlex.join(words) if use == _core.FieldUse.WORDS else ",".join(words) or "none"
    text = format(value)
    is_several = isinstance(items, Sequence | Set | Mapping) and use not in (
        _core.FieldUse.ARGUMENT,
        _core.FieldUse.ASSIGNMENT,
    )
    if is_several or (text.startswith("<") and text.endswith(">")):
        raise _NoText(f"it is a {type(value).__name__}")
    return text
