"""What the variables were at the first step, so that a save can tell what the training has changed."""

from __future__ import annotations

import bisect
from collections.abc import Container, Iterable
from types import CodeType
from typing import Any

from ...transfer import fingerprints
from ...transfer.fingerprints import storage_digests
from ...transfer.loans import borrowing
from ...transfer.references import SCALARS
from . import tensors
from .stepped import Stepped
from .tensors import NotesOnTensors
from .variables import Variable, Variables

_AS_IT_CAME = object()


class Baseline:
    """Digests of the variables and weights at the first step, which a save compares with to find what has changed.

    It keeps no value alive. A group has one, which each cell that trains brings up to date.
    """

    def __init__(self, stepped: Stepped) -> None:
        self._stepped = stepped
        self._variables: dict[tuple[CodeType | None, str], object] = {}
        self._samples: dict[tuple[CodeType | None, str], tuple[int, int]] = {}
        """Each variable's address, and a digest of samples from it."""
        self._changed_earlier: set[str] = set()
        self._large_parts: set[object] = set()
        self._weights = NotesOnTensors[object]()
        """The digest of each model's parameter that nothing had stepped."""
        self._all_weights: set[object] = set()
        self._hashes_of_texts: memoryview[int] = memoryview(b"").cast("q")

    def take(self, variables: Variables) -> None:
        with storage_digests.remembered():
            self._variables = {(found.code, found.name): _digest_of(found.value) for found in variables.candidates}
            self._large_parts = set(map(_digest_of, variables.large_parts())) - {None}
            self._weights = NotesOnTensors()
            for parameter in self._unstepped_in(variables.models):
                is_known = borrowing.is_as_it_came(tensors.storage_of(parameter))
                self._weights.set(parameter, _AS_IT_CAME if is_known else tensors.digest_of(parameter))
        self._samples = {
            (found.code, found.name): (id(found.value), variables.sample_of(found.value))
            for found in (*variables.candidates, *variables.large)
            if type(found.value) not in SCALARS
        }
        self._all_weights = {digest for _, digest in self._weights.items()}
        self._hashes_of_texts = variables.graph.hashes_of_texts()

    def _unstepped_in(self, models: Iterable[Any]) -> list[Any]:
        parameters = {id(parameter): parameter for model in models for parameter in tensors.parameters_of(model)}
        return [parameter for parameter in parameters.values() if parameter not in self._stepped]

    def has_changed(self, variable: Variable) -> bool:
        if variable.code is None and variable.name in self._changed_earlier:
            return True
        digest = _digest_of(variable.value)
        return digest is not None and digest != self._variables.get((variable.code, variable.name))

    def is_loaded_checkpoint(self, variable: Variable, variables: Variables) -> bool:
        """Whether nothing has changed in the value but the state that it shares with an optimizer."""
        _, sample = self._samples.get((variable.code, variable.name), (None, None))
        return variables.has_optimizers_state(variable.value) and sample == variables.sample_of(variable.value)

    def changed_large_values(self, variables: Variables, of_notebook: Container[str]) -> list[Variable]:
        """A batch is a new object at each step, and is passed over. State is changed in place, or came from outside."""
        changed = []
        for found in variables.large:
            address, sample = self._samples.get((found.code, found.name), (None, None))
            is_global = found.code is None
            is_state = address == id(found.value) or (is_global and found.name in of_notebook and address is not None)
            if (is_global and found.name in self._changed_earlier) or (
                is_state and sample != variables.sample_of(found.value)
            ):
                changed.append(found)
        return changed

    def keep_as_changed(self, names: Iterable[str]) -> None:
        """A group's later saves have these globals too, even if no later cell changes them."""
        self._changed_earlier.update(names)

    def had_large_part(self, value: Any) -> bool:
        return _digest_of(value) in self._large_parts

    def had_text(self, text: str) -> bool:
        place = bisect.bisect_left(self._hashes_of_texts, hash(text))
        return place < len(self._hashes_of_texts) and self._hashes_of_texts[place] == hash(text)

    def changed_weights(self, models: Iterable[Any]) -> list[Any]:
        """The parameters that changed or appeared without a step, as those of a moving average do."""
        with storage_digests.remembered():
            return [parameter for parameter in self._unstepped_in(models) if not self._is_unchanged(parameter)]

    def frozen_weights(self, models: Iterable[Any]) -> list[Any]:
        """The frozen parameters whose numbers were there at the first step. A later fold may have loaded them again."""
        with storage_digests.remembered():
            return [
                parameter
                for parameter in self._unstepped_in(models)
                if not parameter.requires_grad and tensors.storage_of(parameter) is not None
                if self._is_unchanged(parameter) or tensors.digest_of(parameter) in self._all_weights
            ]

    def _is_unchanged(self, parameter: Any) -> bool:
        before, storage = self._weights.get(parameter), tensors.storage_of(parameter)
        if before is _AS_IT_CAME:
            return borrowing.is_as_it_came(storage)
        # What cannot be read, such as a weight in a packed format, is taken to change only by steps.
        return before is not None and (storage is None or before == tensors.digest_of(parameter))


def _digest_of(value: Any) -> object:
    """None for a value that cannot be pickled, which is therefore never saved."""
    if type(value) in SCALARS:
        return hash(repr(value) if type(value) is not int else hex(value)), type(value)
    return fingerprints.of_pickle(value, to_notebook=True)
