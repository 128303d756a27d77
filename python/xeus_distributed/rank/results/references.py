"""Chooses what a save only refers to: large values and texts that the training has not changed.

A data set would fill the store, and a text may be a token. Models and optimizers are stored whole.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import re
import sys
from collections.abc import Iterable, Mapping, Set
from types import FunctionType, SimpleNamespace
from typing import Any

from ...common import notices
from ...common.installed import is_installed_file
from ...common.secret_texts import has_form_of_secret, is_name_of_secret
from ...transfer import paths, referred, sources
from ...transfer.graph import Graph, module_classes, optimizer_classes
from ...transfer.header import Path, Reference
from ...transfer.pickler import Discard, Findings, Pickler
from ...transfer.way_back import WayBack
from ..training import tensors
from ..training.baseline import Baseline
from ..training.variables import Variables

_SHORTEST_SECRET = 8
"""A shorter text is not looked for inside others, where it would be found by chance."""
_LIKE_A_SHORT_KEY = re.compile(r"(?=.*\d)[\w+=-]{12,}", re.ASCII)
_LIKE_A_LOGIN = re.compile(r"://[^/\s:]*:[^/\s]+@")
_LIKE_A_LONG_KEY = re.compile(r"[\w+=-]{24,}", re.ASCII)


class References:
    """Picks the large values and texts that a save refers to instead of storing them.

    It fills `way_back.referred`, and `found` for the parcel's header. Paths may start at the `shared` names.
    """

    def __init__(self, variables: Variables, baseline: Baseline, shared: Set[str], way_back: WayBack) -> None:
        self._variables, self._baseline, self._shared, self._way_back = variables, baseline, shared, way_back
        self._graph = variables.graph
        self._large_parts: list[Any] = []
        self.found: list[Reference] = []

    def add_large_parts(self, asked: Iterable[Any]) -> None:
        """Refers to unchanged large parts.

        A part that the notebook lacks is stored all the same, unless it is larger than what is trained.
        """
        parts = [part for part in self._variables.large_parts() if self._baseline.had_large_part(part)]
        if not parts:
            return
        stored = self._in_models.objects | set(map(id, asked))
        trained_bytes = sum(map(tensors.size_of, self._variables.stepped))
        for part in parts:
            path = self._graph.path_to(part)
            is_shared = path is not None and path[0] in self._shared
            if id(part) not in stored and (is_shared or self._graph.is_larger(part, trained_bytes)):
                pieces = (path,) if path is not None and is_shared else ()
                self._add(id(part), (_label_of(path), pieces, referred.fingerprint_of(part) if pieces else b""))
                self._large_parts.append(part)

    def add_texts(self, values: Mapping[str, Any], whole: Set[str], findings: list[Findings], cell_text: str) -> None:
        """`values` are all that the save holds. Nothing is taken from those named in `whole`."""
        classes = {cls.__name__: _attributes_of(cls) for found in findings for cls in found.classes}
        outside = Graph(
            {**classes, **{name: values[name] for name in values.keys() - whole - classes.keys()}},
            left_out=self._large_parts,
        )
        holders = outside.texts()
        code = _StoredCode(cell_text, findings)
        secrets = self._possible_secrets()
        is_old = self._baseline.had_text
        texts = {text for text in holders if is_old(text) or any(secret in text for secret in secrets)}
        named_secrets = {text: key for text, key in self._keys_in_models().items() if not code.has(text)}
        texts = {text for text in texts if not code.has(text)} - named_secrets.keys()
        for text, key in named_secrets.items():
            self._add(text, (key, (path,) if (path := secrets.get(text)) else (), None))
        if not texts:
            return
        stored = _PickleContents([values[name] for name in whole], self._way_back).texts | self._in_models.texts
        stored -= named_secrets.keys()
        texts -= stored | _PickleContents(list(values.values()), self._way_back).keys
        secrets = {text: path for text, path in secrets.items() if text not in stored and not code.has(text)}
        pattern = "|".join(map(re.escape, sorted(secrets, key=len, reverse=True)))
        first_holders = self._graph.texts(texts)
        for text in sorted(texts):
            path = self._graph.path_to_text(text, first_holders[text]) if text in first_holders else None
            pieces: list[str | Path | None] = [
                path if path is not None and path[0] in self._shared else secrets.get(text)
            ]
            if not is_old(text):
                pieces = (
                    [secrets.get(piece, piece) for piece in re.split(f"({pattern})", text) if piece]
                    if pattern
                    else [text]
                )
            if pieces != [text]:
                label = _label_of(outside.path_to_text(text, holders[text]))
                known = [piece for piece in pieces if piece is not None]
                self._add(text, (label, tuple(known) if len(known) == len(pieces) else (), None))

    def _keys_in_models(self) -> dict[str, str]:
        """The secrets inside models and optimizers, each with a name for it.

        A model needs its other texts, so only those count whose name or form shows them to be secrets.
        """
        in_models = self._in_models
        variables = [*os.environ.items(), *((name, value) for name, value, _ in self._variables.candidates)]
        keys = {text: name for name, text in variables if type(text) is str and _is_key(name, text)}
        logins = dict.fromkeys(filter(_LIKE_A_LOGIN.search, in_models.texts), "an address with a password")
        return logins | {text: name for text, name in keys.items() if text in in_models.texts} | in_models.secrets

    def _possible_secrets(self) -> dict[str, Path | None]:
        """The texts of the environment and of the variables, each with where the notebook has it."""
        found: dict[str, Path | None] = {text: referred.path_in_environment(name) for name, text in os.environ.items()}
        texts = [variable for variable in self._variables.candidates if type(variable.value) is str]
        for name, text, code in texts:
            if self._baseline.had_text(text):
                found[text] = (name, ()) if code is None and name in self._shared else found.get(text)
        found = {text: path for text, path in found.items() if len(text) >= _SHORTEST_SECRET}
        # A token may be read only after the training, to upload the model.
        late = [text for name, text, _ in texts if _is_key(name, text) or _LIKE_A_LONG_KEY.fullmatch(text.strip())]
        return found | {text: None for text in late if not any(known in text for known in found)}

    @functools.cached_property
    def _in_models(self) -> _PickleContents:
        return _PickleContents(self._graph.instances((*module_classes(), *optimizer_classes())), self._way_back)

    def _add(self, key: int | str, reference: Reference) -> None:
        self._way_back.referred[key] = len(self.found)
        self.found.append(reference)


class _PickleContents:
    """What the pickle of some values would hold, apart from their functions."""

    def __init__(self, values: list[Any], way_back: WayBack) -> None:
        self.objects: set[int] = set()
        self.texts: set[str] = set()
        self.keys: set[str] = set()
        self.secrets: dict[str, str] = {}
        """Each text that looks like a secret, with the dictionary key that it was found under."""
        self._referred = way_back.referred
        pickler = Pickler(Discard(), lambda buffer: False, to_notebook=True, way_back=way_back)
        pickler.persistent_id = self._note
        for value in values:
            # What cannot be pickled is not stored either.
            with contextlib.suppress(Exception), notices.discarded():
                pickler.dump(value)

    def _note(self, value: Any) -> int | None:
        if type(value) is str:
            self.texts.add(value)
        elif isinstance(value, dict):
            for key, item in dict.items(value):
                if type(key) is str:
                    self.keys.add(key)
                    if type(item) is str and _is_key(key, item):
                        self.secrets[item] = key
        if id(value) in self._referred or (type(value) is FunctionType and value.__module__ == "__main__"):
            return 0
        self.objects.add(id(value))
        return None


class _StoredCode:
    """The code that is stored with the save, and that of the libraries of its classes. No text in those is a secret."""

    def __init__(self, cell_text: str, findings: list[Findings]) -> None:
        self._texts = [cell_text, *{source.text for found in findings for source in found.sources.values()}]
        classes = {cls for found in findings for cls in (*found.classes, *found.library_classes)}
        self._modules = {base.__module__ for cls in classes for base in cls.__mro__}
        self._modules.update(*(found.modules for found in findings))

    def has(self, text: str) -> bool:
        spellings = {text, repr(text)[1:-1]}
        texts = itertools.chain(self._texts, self._modules, map(_source_of, self._modules))
        return any(spelling in code for code in texts for spelling in spellings)


@functools.cache
def _source_of(module: str) -> str:
    """Of one of the user's own modules only the functions count, as of a cell."""
    file = getattr(sys.modules.get(module), "__dict__", {}).get("__file__") or ""
    if module == "__main__" or not file.endswith(".py") or not os.path.isfile(file):
        return ""
    with open(file, errors="replace") as opened:
        text = opened.read()
    return text if is_installed_file(file) else sources.without_data(sources.Source(file, "", text)).text


def _is_key(name: str, text: str) -> bool:
    """Name and form must both fit, since a tokenizer's `eos_token` has a secret's name, and a hash a secret's form."""
    return is_name_of_secret(name) and (has_form_of_secret(text) or _LIKE_A_SHORT_KEY.fullmatch(text) is not None)


def _attributes_of(cls: type) -> SimpleNamespace:
    attributes = vars(cls).items()
    return SimpleNamespace(**{name: value for name, value in attributes if name[:2] != "__" or type(value) is not str})


def _label_of(path: Path | None) -> str:
    return "a value" if path is None else re.sub(r"@\d+", "", paths.text_of(path), count=1)
