"""Chooses as much of a rank's work as can be saved."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

from ...common.cell_format import Description
from ...common.kinds import has_class_named, instance_of
from ...transfer.loans import frozen
from ...transfer.way_back import WayBack
from .. import gpu_work
from ..training.trained import Thing
from .packing import Packing


def prepare(
    values: Mapping[str, Any],
    asked: list[str],
    things: dict[str, Thing],
    cell: Description,
    still_working: Callable[[], None],
) -> Packing:
    """Leaves out what cannot be pickled, and the header says why. Any later kernel can open what is left."""
    packing = Packing(values, cell, WayBack(outlives_notebook=True))
    packing.way_back.drops_gradients = bool(things)
    packing.way_back.has_lost_gpu = bool(gpu_work.failure())
    things = _beside(asked, things, packing.values)
    packing.values |= {name: one.value for name, one in things.items()}
    problems: dict[str, str] = {}
    state_dicts = []
    for name in (everything := list(dict.fromkeys([*asked, *things]))):
        packing.leave_out_process_parts(name)
        try:
            packing.measure(packing.values[name])
        except Exception as error:
            problems[name] = f"{type(error).__name__}: {error}"
            with contextlib.suppress(Exception):
                weights = _state_dict_of(packing.values[name])
                packing.measure(weights)
                packing.values[name] = weights
                state_dicts.append(name)
                del problems[name]
        still_working()
    paths = {name: one.path for name, one in things.items() if name not in asked}
    companions = [name for name in paths if things[name].kind != "model" and name not in problems]
    names = [name for name in everything if name not in problems and name not in companions]
    packing.header |= {"problems": problems, "state_dicts": state_dicts, "paths": paths}
    packing.choose(names or companions, cell["linked"], companions if names else [])
    return packing


def _beside(asked: list[str], things: dict[str, Thing], values: Mapping[str, Any]) -> dict[str, Thing]:
    """A name in an option keeps its own value, so a trained thing of that name which is not that value gets another."""
    kept = {}
    for name, thing in things.items():
        same = next((one for one in asked if _is_same(values[one], thing.value)), None)
        if same is None:
            kept[f"trained_{name}" if name in asked else name] = thing
    return kept


def _is_same(one: Any, other: Any) -> bool:
    def inner(value: Any) -> Any:
        return value.module if instance_of(value, "torch.nn.parallel", "DistributedDataParallel") else value

    return inner(one) is inner(other)


def _state_dict_of(value: Any) -> Any:
    """The first FSDP gathers its state dict with collectives, which would wait for ever for a peer that has died."""
    is_module = instance_of(value, "torch.nn", "Module")
    if is_module and any(has_class_named(one, "FullyShardedDataParallel") for one in value.modules()):
        raise TypeError
    return value.state_dict()


def drop_frozen(packing: Packing) -> bool:
    """For a store without room. Returns False if that has been done, or if nothing is frozen."""
    header = packing.header
    lacking = [
        name
        for name in header["wanted"] + header["linked"]
        if instance_of(model := packing.values[name], "torch.nn", "Module")
        and len({one.requires_grad for one in model.parameters()}) == 2
    ]
    if packing.way_back.drops_frozen or not lacking:
        return False
    packing.way_back.drops_frozen = True
    packing.forget_scans()
    packing.choose(header["wanted"], companions=header["linked"])
    header["lacks_frozen"] = {name: frozen.digests_of(packing.values[name]) for name in lacking}
    return True
