"""Completion and help inside a `%%distributed` cell."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from typing import Any

from IPython.core import completer

from ... import _core
from ...common import stores
from ...common.cell_format import PREDEFINED

_CHOICES = {"init": ["gloo", "nccl", "xla", "jax", "auto"], "view": ["tabs", "plain", "auto"]}


def install(shell: Any, names_in_ranks: Callable[[str], set[str]]) -> None:
    """`names_in_ranks` gets the cell's option line."""

    shell.object_inspect_mime = _with_option_help(shell.object_inspect_mime)
    if not hasattr(completer, "context_matcher"):
        # Before IPython 8.6 a completer sees only the current line.
        shell.set_hook("complete_command", lambda *_: _option_words(), str_key="%%distributed")
        return

    @completer.context_matcher(identifier="xeus_distributed", priority=200)  # type: ignore[untyped-decorator]
    def complete(context: Any) -> dict[str, Any]:
        first_line = re.match(r"\s*(%%?)distributed[ \t]([^\n]*)|\s*(%%)distributed()\r?\n", context.full_text)
        if first_line is None:
            return {"completions": []}
        typed = context.text_until_cursor
        word = re.search(r"[\w.]*$", typed)[0]  # type: ignore[index]
        before = typed.removesuffix(word)
        if not before.lstrip().startswith("%"):
            names = [*PREDEFINED, *sorted(names_in_ranks(first_line[2] or ""))]
            return _offer([name for name in names if not name.startswith("__")], word, "variable", only=False)
        if re.fullmatch(r"\s*%distributed\s+", before):
            return _offer(_core.command_names(), word, "keyword", only=True)
        if re.search(r"into=$|^\s*%distributed\s+(attach|stop)\s+$", before):
            return _offer(_stored_names(_core.JobStore.job_names), word, "keyword", only=True)
        if re.search(r"^\s*%distributed\s+((forget|show)\s+|recover\s.*run=)$", before):
            return _offer(_stored_names(_core.JobStore.names), word, "keyword", only=True)
        if option := re.search(r"(init|view|throttle|standby|state|verify|debug)=$", before):
            return _offer(
                _CHOICES.get(option[1], ["on", "off"]),
                word,
                "keyword",
                only=True,
            )
        if before.endswith((" ", "\t")):
            return _offer(_option_words(), word, "param", only=True)
        return {"completions": []}

    shell.Completer.custom_matchers.append(complete)


def _stored_names(names_in: Callable[[_core.JobStore], list[str]]) -> list[str]:
    try:
        return names_in(stores.configured())
    except _core.Refusal:
        return []


def _option_words() -> list[str]:
    return [f"{name}=" for name in _core.option_names()]


def _offer(candidates: list[str], word: str, kind: str, only: bool) -> dict[str, Any]:
    completions = [completer.SimpleCompletion(text, type=kind) for text in candidates if text.startswith(word)]
    return {"completions": completions, "matched_fragment": word, "suppress": only}


def _with_option_help(inspect: Callable[..., dict[str, str]]) -> Callable[..., dict[str, str]]:
    """Kernels pass on only the word under the cursor, so an option is explained where Python has no such name."""

    @functools.wraps(inspect)
    def object_inspect_mime(name: str, *arguments: Any, **options: Any) -> dict[str, str]:
        try:
            return inspect(name, *arguments, **options)
        except KeyError:
            for line in _core.option_help().splitlines():
                if line.startswith(f"{name}="):
                    return {"text/plain": f"%%distributed option\n{line}"}
            raise

    return object_inspect_mime
