"""The settings of torch and of the process under which a call runs."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.overrides import _get_current_function_mode_stack
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from ...state.settings import TORCH
from ..errors import Unshared
from ..weighing import QuietMode

_AUTOCAST_DEVICES = ("cpu", "cuda")


class Switches(NamedTuple):
    """The settings of torch, autocast and the modes that a call runs under."""

    settings: tuple[tuple[str, Any], ...]
    autocast: tuple[tuple[bool, torch.dtype], ...]
    is_inference: bool
    modes: tuple[str, ...]
    """The names of torch's active modes, which can change any operator and cannot be sent."""


def read() -> Switches:
    modes = (*_get_current_function_mode_stack(), *_get_current_dispatch_mode_stack())
    return Switches(
        tuple(TORCH.read(torch).items()),
        tuple((torch.is_autocast_enabled(device), torch.get_autocast_dtype(device)) for device in _AUTOCAST_DEVICES),
        torch.is_inference_mode_enabled(),
        tuple(type(mode).__name__ for mode in modes if not isinstance(mode, QuietMode)),
    )


def _write(settings: tuple[tuple[str, Any], ...]) -> None:
    now = TORCH.read(torch)
    for name, value in settings:
        if now.get(name) != value:
            # torch warns of its older flags whenever they are set.
            with warnings.catch_warnings(action="ignore"):
                TORCH.write(torch, name, value)


@contextlib.contextmanager
def applied(wanted: Switches, for_good: bool = False) -> Iterator[None]:
    """A helper keeps the settings `for_good`, since its backward passes run under them too."""
    before = read()
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.inference_mode(wanted.is_inference))
        if not for_good:
            stack.callback(_write, before.settings)
        _write(wanted.settings)
        for device, now, then in zip(_AUTOCAST_DEVICES, before.autocast, wanted.autocast, strict=True):
            if now[0] or then[0]:
                stack.enter_context(torch.autocast(device, then[1], enabled=then[0]))
        if for_good and (lacking := set(wanted.modes) - set(read().modes)):
            raise Unshared(f"it runs under a {min(lacking)}, which has to see all rows")
        yield
