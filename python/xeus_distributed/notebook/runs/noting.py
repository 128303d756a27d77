"""What is stored with a run about its cell. None of it may be a secret."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable, Mapping
from pathlib import PosixPath
from types import BuiltinFunctionType, FunctionType
from typing import Any

from ... import _core
from ...common.cell_format import RunPlace, new_run_notes
from ...common.kinds import instance_of
from ...common.secret_texts import has_form_of_secret, is_name_of_secret
from ..environment import environment
from ..text.body import Body
from . import settings
from .own_text import HIDDEN, OwnText, stand_in

_LONGEST_INPUT = 200
_MOST_INPUTS, _MOST_SETTINGS = 50, 100
_PLAIN = (bool, int, float, complex, type(None))


def store_for(options: _core.Options) -> _core.JobStore | None:
    """None where there is no default, as without a home folder."""
    try:
        store = _core.JobStore(environment(), options.store)
    except _core.Refusal:
        return None
    store.limit = options.store_limit
    return store


def place_of_new_run(
    options: _core.Options,
    store: _core.JobStore | None,
    body: Body,
    inputs: Iterable[tuple[str, Any]],
    trials: int,
    own_text: OwnText,
) -> RunPlace:
    notes = new_run_notes(body.label)
    secrets = [value for name, value in options.env.items() if options.env_stand_ins.get(name) and len(value) > 3]
    # The parser has these words for what was typed, and a call of a `@distributed` function makes up these names.
    own_words = [HIDDEN, "none", "auto", *options.pull, *options.gather, options.item_name, *options.env]
    shown: dict[str, str] = {}
    for name, value in options.shown:
        is_secret = name == "args" and has_form_of_secret(value)
        value = HIDDEN if is_secret else own_text.masked(_hidden_if_secret(value, secrets), own_words)
        shown[name] = f"{shown[name]} {value}" if name in shown and name == "env" else value

    def short_text(label: str, value: Any) -> str:
        text = _text_of(re.sub(r"\W", "_", label), value, 2, own_text)
        return _hidden_if_secret(text, secrets) if text is not None and len(text) <= _LONGEST_INPUT else ""

    named = [(name, value) for name, value in inputs if name.isidentifier()]
    small = ((name, text) for name, value in named if (text := short_text(name, value)))
    parts = [part for name, value in named for part in settings.fields_of(name, value, own_text.has)]
    assigned = settings.assigned_in(body.tree) if parts else set()
    fields = ((label, short_text(label, part) or _kind_of(part)) for label, part in parts if label not in assigned)
    return {
        "store": "" if store is None else store.folder,
        "is_default_store": not options.store,
        "store_limit": options.store_limit,
        "name": options.background or notes["id"],
        "notes": {
            **notes,
            "options": shown,
            "inputs": dict(itertools.islice(small, _MOST_INPUTS)),
            "settings": dict(itertools.islice(fields, _MOST_SETTINGS)),
            "gather": options.gather,
            "pull": options.pull,
            "trials": trials,
        },
    }


def _hidden_if_secret(text: str, secrets: list[str]) -> str:
    return HIDDEN if any(secret in text or repr(secret)[1:-1] in text for secret in secrets) else text


def _kind_of(value: Any) -> str:
    """For a setting that has no short text, so that a comparison does not pass it over in silence."""
    is_named = issubclass(type(value), type) or type(value) in (FunctionType, BuiltinFunctionType)
    return value.__name__ if is_named else f"<{type(value).__name__}>"


def _text_of(name: str, value: Any, depth: int, own_text: OwnText) -> str | None:
    """None unless the value is made of a few numbers and short texts. None of the user's code runs."""
    if instance_of(value, "torch", "dtype") or instance_of(value, "torch", "device"):
        return str(value)
    if instance_of(value, "numpy", "generic"):
        value = value.item()
    value = str(value) if type(value) is PosixPath else value
    kind = type(value)
    if kind in _PLAIN:
        return None if kind is int and value.bit_length() > 256 else repr(value)
    if kind is str:
        is_secret = is_name_of_secret(name) or has_form_of_secret(value[:_LONGEST_INPUT])
        if len(value) > _LONGEST_INPUT and not is_secret:
            return None
        return ascii(value) if not is_secret and own_text.has(value) else stand_in(value)
    is_record = "__dataclass_fields__" in vars(kind) or kind.__name__ in ("Namespace", "SimpleNamespace")
    parts = getattr(value, "__dict__", None) if is_record else value if kind in (list, tuple, dict) else None
    if parts is None or not depth or len(parts) > 20:
        return None
    items = parts.items() if isinstance(parts, Mapping) else ((name, part) for part in parts)
    texts = [(key, _text_of(key, part, depth - 1, own_text)) for key, part in items if type(key) is str]
    if len(texts) < len(parts) or any(text is None for _, text in texts):
        return None
    if isinstance(parts, Mapping):
        fields = vars(kind).get("__dataclass_fields__", ())
        keys = {key: ascii(key) if key in fields or own_text.has(key) else stand_in(key) for key in parts}
        return "{" + ", ".join(f"{keys[key]}: {text}" for key, text in texts) + "}"
    return "[" + ", ".join(text or "" for _, text in texts) + "]"
