"""The notebook's values in a cell with `into=`. They are copies, and must not be taken for the job's own."""

from __future__ import annotations

import functools
import io
import pickle
import sys
from collections.abc import Iterable
from types import FunctionType
from typing import Any

from ... import _core
from ...common.kinds import instance_of, is_data, is_model_or_optimizer
from ...transfer import fingerprints, parcel, rebuild
from ...transfer.scan import TransferError
from .. import link
from ..receiving.gpu_names import with_own_gpu
from .inner_names import InnerNames, Scope, describe
from .job_objects import JobObjects


class SentCopies:
    """Loads the notebook's values into a cell with `into=`, and objects if the cell takes a copy for the job's own."""

    def __init__(self, names: InnerNames, objects: JobObjects) -> None:
        self._names, self._objects = names, objects
        self._used: dict[str, tuple[Any, fingerprints.Fingerprint]] = {}
        """Each copy that the cell has used, with its fingerprint before the use."""

    def receive(self, data_path: str, pushed: list[str], scope: Scope) -> None:
        if not data_path:
            return
        sent = parcel.Parcel(_core.Mapping(data_path))
        holds, in_modules = sent.header.holds, sent.header.in_modules
        arrived: dict[str, Any] = {}

        def bind(name: str, value: Any) -> None:
            module, attribute = in_modules.get(name, ("", ""))
            place = None if name in pushed else scope.place_of(name)
            if place is not None:
                _say_if_different(name, value, place[name], describe(name, place))
            elif name not in pushed and hasattr(sys.modules.get(module), attribute):
                scope.own[name] = getattr(sys.modules[module], attribute)
                if not fingerprints.are_same(value, scope.own[name]):
                    link.notice(f"`{name}` is the job's `{module}.{attribute}`, which differs from the notebook's")
            else:
                # A value is bound at once, since rebuilding the next may run code that reads it.
                arrived[name] = scope.own[name] = with_own_gpu(value)

        with rebuild.classes_kept_as_they_are():
            sent.load(bind, functools.partial(_load_into, scope))
        for name, value in arrived.items():
            held = [held_name for held_name in holds.get(name, ()) if held_name not in pushed]
            if name not in pushed:
                scope.on_first_use[name] = functools.partial(self._before_use, name, value, held)
            elif not instance_of(value, "torch.nn", "Module"):
                # A pushed optimizer would train the copy of the model that came with it.
                self._refuse_stale(name, held)
        for name in pushed:
            del scope.own[name]
            if not scope.assign_in_job(name, arrived[name]):
                self._names.values[name] = arrived[name]

    def check_for_changes(self, wanted: list[str]) -> None:
        """A change to a copy counts only if the copy goes back to the notebook, or the job has been given the copy."""
        changed = {
            name: value
            for name, (value, before) in self._used.items()
            if name not in wanted and _fingerprint(value) != before
        }
        held_by_job = JobObjects(self._names.roots() if changed else {})
        for name, value in changed.items():
            if value in held_by_job:
                continue
            problem = f"this cell changed only a copy of the notebook's `{name}`, which the job does not use"
            if (own := self._counterpart(name, value)) is not None:
                raise TransferError(f"{problem}. The job's own is {self._objects.where(own)}")
            link.notice(f"{problem}; to keep the change, add pull={name}")

    def _before_use(self, name: str, value: Any, held: list[str]) -> None:
        self._refuse_stale(name, held)
        if is_data(value):
            self._used[name] = value, _fingerprint(value)

    def _refuse_stale(self, name: str, held: list[str]) -> None:
        """`held` are the notebook's names for the models and optimizers that this value is, or holds."""
        for other in sorted(held, key=name.__ne__):
            if (own := self._objects.named(other, is_model_or_optimizer)) is not None:
                what = "is a copy of the notebook's" if other == name else f"holds a copy of the notebook's `{other}`"
                raise TransferError(
                    f"`{name}` {what}, which the job does not train. The job's own is {self._objects.where(own)}: "
                    "use that in this cell, or deepcopy the notebook's under another name"
                )

    def _counterpart(self, name: str, value: Any) -> Any:
        """The job's object that the cell probably meant to change."""
        kind = type(value)
        if (
            namesake := self._objects.named(name, lambda candidate: type(candidate).__name__ == kind.__name__)
        ) is not None:
            return namesake
        alike = self._objects.of_class(kind.__module__, kind.__name__) if is_model_or_optimizer(value) else []
        return next(iter(alike), None)


def _say_if_different(name: str, sent: Any, own: Any, described: str) -> None:
    """Models and optimizers get no notice, since nobody expects what the job trains to equal the notebook's."""
    if not is_model_or_optimizer(own) and not fingerprints.are_same(sent, own):
        link.notice(
            f"the job keeps its own {described}, which differs from the notebook's; for that one, add push={name}"
        )


def _fingerprint(value: Any) -> fingerprints.Fingerprint:
    return fingerprints.of(value, with_traces_of_use=False)


def _load_into(scope: Scope, stream: Any, buffers: Iterable[Any]) -> None:
    """The notebook's functions get the cell's globals, where a rank would give them the job's."""

    def make_function(*arguments: Any) -> FunctionType:
        usual = rebuild.make_function(*arguments)
        scope.note_code(usual.__code__, is_function=True)
        return FunctionType(usual.__code__, scope, None, None, usual.__closure__)

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            found = super().find_class(module, name)
            return make_function if found is rebuild.make_function else found

    Unpickler(io.BytesIO(stream), buffers=buffers).load()
