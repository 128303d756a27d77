"""Colab gives its secrets only to the notebook's kernel, so a rank asks the notebook."""

from __future__ import annotations

import functools
from typing import Any

from ...common.import_hooks import when_imported
from ...common.private_names import relied_on
from . import requests

_known: dict[str, str] = {}


def begin_cell(known: dict[str, str]) -> None:
    """For a cell of a notebook in Colab. A background job has only the `known` secrets."""
    _install()
    _known.clear()
    _known.update(known)


@functools.cache
def _install() -> None:
    when_imported("google.colab.userdata", _patch_userdata)
    when_imported("huggingface_hub.utils._auth", _patch_hub)


@relied_on("huggingface_hub", "ranks do not get Colab's HF_TOKEN")
def _patch_hub(auth: Any) -> None:
    """huggingface_hub looks for Colab's secret only under Colab's own shell, which a rank lacks."""
    if auth.is_google_colab:
        auth.is_google_colab = lambda: "HF_TOKEN" in _known or requests.can_ask()


def _patch_userdata(userdata: Any) -> None:
    original = userdata.get

    def get(key: str) -> str:
        if key not in _known:
            _known[key] = _ask(userdata, key)
        return _known[key]

    # The notebook's `from google.colab.userdata import get` arrives by this name.
    get.__module__, get.__qualname__, userdata.get = original.__module__, original.__qualname__, get


def _ask(userdata: Any, key: str) -> str:
    if not requests.can_ask():
        raise RuntimeError(f"only a foreground cell's rank can ask Colab for {key}; read it in the notebook first")
    error, text = requests.ask("secret", key)
    if error:
        raise getattr(userdata, error)(key) if hasattr(userdata, error) else RuntimeError(f"{error}: {text}")
    return str(text)
