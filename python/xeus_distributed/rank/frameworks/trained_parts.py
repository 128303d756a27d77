"""Finds the names that hold an optimizer's model, scheduler and scaler, without running any of the user's code."""

from __future__ import annotations

import collections
import contextlib
import re
import sys
import traceback
from collections.abc import Container, Iterable, Iterator, Mapping
from types import FrameType, FunctionType, ModuleType
from typing import Any, NamedTuple

from ...common.installed import is_installed_file
from ...common.kinds import has_class_named
from ...transfer.references import SCALARS
from ..inner.frame_locals import FrameLocals

_DEEPEST = 4
_MOST_ITEMS = 20
_AVERAGES = ("AveragedModel", "ModelEma", "ModelEmaV2", "ModelEmaV3")
_MOST_OBJECTS = 20_000
_STEP_OF_PATH = re.compile(r"\w+")


class Part(NamedTuple):
    kind: str
    """One of model, optimizer, scheduler and scaler."""
    path: str
    """The way to the part, such as `trainer.model`."""
    value: Any
    frame: FrameType | None
    """The call whose variable the path starts from, or None for a global."""

    @property
    def name(self) -> str:
        """The path's last name, with any indices after it."""
        name = "_".join(_STEP_OF_PATH.findall(self.path.rpartition(".")[2]))
        is_telling = name.isidentifier() and name[0] != "_" and name != "self"
        return (
            name if is_telling and not (self.kind != "model" and "." in self.path and "[" in self.path) else self.kind
        )


def find(optimizer: Any, values: Mapping[str, Any], frame: FrameType | None, of_notebook: Container[str]) -> list[Part]:
    frames = [one for one, _ in traceback.walk_stack(frame) if one.f_code.co_name != "<module>"][::-1] if frame else []
    users = [one for one in frames if not is_installed_file(one.f_code.co_filename)]
    stepped = {id(one): one for one in stepped_by(optimizer)}
    roots = [(name, one, None) for name, one in list(values.items()) if isinstance(name, str) and name[:2] != "__"]
    # A global's `trainer.model` is a better name than the argument of whatever helper makes the step.
    of_globals = list(_search(roots, optimizer, stepped))
    found = [one for one in of_globals if "._" not in one.path]
    found += _search([*roots, *_variables_of(users)], optimizer, stepped) if users else of_globals
    if not any(one.kind == "model" for one in found):
        # A trainer that no variable holds is still some running method's `self`.
        found += _search(_variables_of(one for one in frames if one not in users), optimizer, stepped)
    others = {one.kind: one for one in reversed(found) if one.kind != "model"}
    others.setdefault("optimizer", Part("optimizer", "optimizer", optimizer, frames[-1] if frames else None))
    models = _covering([one for one in found if one.kind == "model"], stepped, of_notebook)
    # A moving average of the weights is trained too, though by no optimizer.
    models += [one for one in found if models and any(has_class_named(one.value, name) for name in _AVERAGES)]
    return [*models, *(others[kind] for kind in ("optimizer", "scheduler", "scaler") if kind in others)]


def _variables_of(frames: Iterable[FrameType]) -> list[tuple[str, Any, FrameType | None]]:
    with contextlib.suppress(RuntimeError):
        return [(name, one, frame) for frame in frames for name, one in FrameLocals(frame).copy().items()]
    return []


def _search(
    roots: Iterable[tuple[str, Any, FrameType | None]], optimizer: Any, stepped: Mapping[int, Any]
) -> Iterator[Part]:
    """The nearest come first."""
    torch, seen = sys.modules["torch"], set[int]()
    pending = collections.deque((*one, 0) for one in roots)
    while pending and len(seen) < _MOST_OBJECTS:
        path, value, frame, depth = pending.popleft()
        kind = type(value)
        if kind in SCALARS or id(value) in seen or issubclass(kind, type | ModuleType | FunctionType):
            continue
        seen.add(id(value))
        if issubclass(kind, torch.nn.Module) or id(value) in stepped:
            yield Part("model", path, value, frame)
        elif issubclass(kind, torch.optim.Optimizer):
            if _wraps(value, optimizer):
                yield Part("optimizer", path, optimizer, frame)
        elif has_class_named(value, "GradScaler"):
            yield Part("scaler", path, value, frame)
        elif _is_scheduler(value):
            if _wraps(vars(vars(value).get("scheduler", value)).get("optimizer"), optimizer):
                yield Part("scheduler", path, value, frame)
        elif depth < _DEEPEST and not issubclass(kind, torch.Tensor):
            pending.extend((path + step, part, frame, depth + 1) for step, part in _parts_of(value))


def _is_scheduler(value: Any) -> bool:
    return any(
        has_class_named(value, one) for one in ("LRScheduler", "ReduceLROnPlateau", "AcceleratedScheduler", "Scheduler")
    ) and hasattr(value, "__dict__")


def _wraps(candidate: Any, optimizer: Any) -> bool:
    """accelerate and Lightning keep the real optimizer inside one of their own."""
    inner = (getattr(candidate, "__dict__", {}).get(name) for name in ("optimizer", "_optimizer"))
    return candidate is optimizer or any(one is not None and _wraps(one, optimizer) for one in inner)


def _parts_of(value: Any) -> Iterable[tuple[str, Any]]:
    if type(value) in (list, tuple, dict):
        items = value.items() if type(value) is dict else enumerate(value)
        torch, first = sys.modules["torch"], next(iter(value.values() if type(value) is dict else value), None)
        is_short = len(value) <= _MOST_ITEMS or issubclass(type(first), torch.nn.Module | torch.nn.Parameter)
        return [(f"[{key!r}]", one) for key, one in items if type(key) in (int, str)] if is_short else ()
    with contextlib.suppress(AttributeError, TypeError):
        return [(f".{name}", one) for name, one in list(object.__getattribute__(value, "__dict__").items())]
    return ()


def _covering(candidates: list[Part], stepped: Mapping[int, Any], of_notebook: Container[str]) -> list[Part]:
    """The outermost models that have the parameters, and the notebook's own, which would otherwise stay untrained."""
    held = {one.path: stepped.keys() & map(id, parameters_of(one.value)) for one in candidates}

    def preference(part: Part) -> tuple[int, int, bool]:
        inner = _unwrapped(part.value)
        size = sum(1 for _ in inner.modules()) if hasattr(inner, "modules") else 0
        return -len(held[part.path]), -size, inner is not part.value and not part.path.isidentifier()

    chosen: dict[str, Part] = {}
    covered: set[int] = set()
    for part in sorted((one for one in candidates if held[one.path]), key=preference):
        is_notebooks = part.frame is None and part.path in of_notebook
        twin = next(
            (one for one in chosen.values() if one.value is not part.value and _unwrapped(one.value) is part.value),
            None,
        )
        if twin is not None and part.path.isidentifier():
            del chosen[twin.path]
        elif held[part.path] <= covered and (not is_notebooks or part.name in (one.name for one in chosen.values())):
            continue
        chosen[part.path] = part
        covered |= held[part.path]
    return list(chosen.values())


def _unwrapped(model: Any) -> Any:
    while any(has_class_named(model, one) for one in ("DistributedDataParallel", "OptimizedModule", "_FabricModule")):
        model = next(model.children())
    return model


def stepped_by(optimizer: Any) -> list[Any]:
    return [one for group in optimizer.param_groups for one in group["params"]]


def parameters_of(model: Any) -> list[Any]:
    torch = sys.modules["torch"]
    return list(torch.nn.Module.parameters(model)) if isinstance(model, torch.nn.Module) else [model]


def share_of(optimizer: Any, models: list[Any]) -> int:
    """How many of the optimizer's parameters the models have."""
    stepped = set(map(id, stepped_by(optimizer)))
    return len(stepped.intersection(id(one) for model in models for one in parameters_of(model)))


def key_of(parameter: Any) -> int:
    """What a scan's findings have for that tensor's memory."""
    is_dense = type(parameter.data) is sys.modules["torch"].Tensor and not parameter.is_sparse
    return id(parameter.untyped_storage() if is_dense else parameter)


def bytes_to_save(optimizer: Any) -> int:
    """The parameters, with what the optimizer keeps for each."""
    state = (one for entries in optimizer.state.values() if isinstance(entries, dict) for one in entries.values())
    tensors = [*stepped_by(optimizer), *state]
    return sum(one.numel() * one.element_size() for one in tensors if hasattr(one, "element_size"))
