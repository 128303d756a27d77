"""Puts back what a cell with `into=` changes merely by using the job's objects."""

from __future__ import annotations

import contextlib
import functools
import os
import random
import sys
from collections.abc import Callable, Iterator
from typing import Any

from ...common.kinds import instance_of
from .. import frameworks
from .job_objects import JobObjects


@contextlib.contextmanager
def undone(objects: JobObjects, changes: list[str]) -> Iterator[None]:
    """Undoes the block's side effects. Changes to optimizers' settings stay, and are listed in `changes`."""
    with contextlib.ExitStack() as afterwards:
        keep_attributes(sys, ("stdout", "stderr"), afterwards)
        with contextlib.suppress(FileNotFoundError):
            afterwards.callback(_return_to, os.getcwd())
        if objects.roots:
            _keep_generators(objects, afterwards)
        if objects.roots and "torch.nn" in sys.modules:
            frameworks.load("torch_side_effects").keep(objects, afterwards, changes)
            frameworks.load("trainer_side_effects").keep(objects, afterwards)
        yield


def _return_to(folder: str) -> None:
    with contextlib.suppress(OSError):
        os.chdir(folder)


def _keep_generators(objects: JobObjects, afterwards: contextlib.ExitStack) -> None:
    for generator in [random, *objects.of_class("random", "Random")]:
        if not instance_of(generator, "random", "SystemRandom"):
            afterwards.callback(generator.setstate, generator.getstate())
    if (numpy := sys.modules.get("numpy.random")) is not None:
        for generator in [numpy, *objects.of_class("numpy", "RandomState")]:
            afterwards.callback(generator.set_state, generator.get_state(legacy=False))
        of_generators = (generator.bit_generator for generator in objects.of_class("numpy", "Generator"))
        for bit_generator in [*of_generators, *objects.of_class("numpy", "BitGenerator")]:
            afterwards.callback(setattr, bit_generator, "state", bit_generator.state)


def keep_attributes(owner: Any, names: tuple[str, ...], afterwards: contextlib.ExitStack) -> None:
    """Puts the attributes back afterwards, if the owner has them itself and not through a `__getattr__`."""
    own = vars(owner)
    afterwards.callback(own.update, {name: own[name] for name in names if name in own})


def wrap(owner: Any, name: str, around: Callable[..., Any], afterwards: contextlib.ExitStack) -> None:
    """Until the cell ends, `around` is called in place of the named function, which is its first argument."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapper(*arguments: Any, **options: Any) -> Any:
        return around(original, *arguments, **options)

    if name in vars(owner):
        afterwards.callback(setattr, owner, name, vars(owner)[name])
    else:
        afterwards.callback(delattr, owner, name)
    setattr(owner, name, wrapper)
