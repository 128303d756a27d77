"""What the first step after a resume point saw. A run that goes on from the point has to see the same."""

from __future__ import annotations

import contextlib
import math
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from .. import _core
from ..common.kinds import instance_of
from ..transfer.fingerprints import exact
from .state.slots import has_own_memory

_MOST_PARTS = 256
_LOSS, _SETTINGS, _ARITHMETIC = "<loss>", "<settings>", "<arithmetic>"


class Witness:
    """Notes the data, loss and optimizer's settings of one step, to tell whether a resumed run repeats it."""

    def __init__(self, notes_loss: bool = True) -> None:
        self._notes_loss = notes_loss
        self.notes: dict[str, Any] = {}
        self._words: dict[str, str] = {}

    def note_data(self, what: str, value: Any, words: str = "") -> None:
        """Only the first value for each `what` is noted, since later ones may depend on a GPU's rounding."""
        if what not in self.notes:
            reader = exact.ExactReader(keeps_code_inside=True)
            digests = [reader.digest_of(part).contents for part in _numbers_in([value], [_MOST_PARTS])]
            self.notes[what] = _core.hash_bytes(b"".join(digests))
            self._words[what] = words or what

    def note_loss(self, loss: Any, processes: str) -> None:
        """Other processes or devices give dropout other streams, and the losses can then not be compared."""
        if self._notes_loss and _LOSS not in self.notes and instance_of(loss, "torch", "Tensor") and loss.numel() == 1:
            torch = sys.modules["torch"]
            device = (
                torch.cuda.get_device_name(loss.device) if loss.is_cuda else torch.backends.cpu.get_cpu_capability()
            )
            self.notes[_ARITHMETIC] = processes, device, str(torch.__version__)
            self.notes[_LOSS] = float(loss.detach()), 5e-2 if loss.is_cuda or loss.element_size() < 4 else 1e-3

    def note_optimizer(self, optimizer: Any) -> None:
        with contextlib.suppress(KeyError, TypeError):
            self.notes[_SETTINGS] = {
                (place, name): float(setting)
                for place, group in enumerate(optimizer.param_groups)
                for name, setting in group.items()
                if name == "lr" or isinstance(setting, float)
            }

    def difference_from(self, first: Mapping[str, Any]) -> str:
        """Empty if the step saw what it did in the first run."""
        now = self.notes
        for what in first:
            if what in now and not what.startswith("<") and first[what] != now[what]:
                return f"{self._words[what]} differs from the first run's"
        for key, before in first.get(_SETTINGS, {}).items():
            if math.isfinite(before) and not math.isclose(before, setting := now.get(_SETTINGS, {}).get(key, before)):
                name = "the learning rate" if key[1] == "lr" else f"the optimizer's {key[1]}"
                return f"{name} is {setting:g}, and was {before:g} in the first run"
        if _LOSS in first and _LOSS in now and first[_ARITHMETIC] == now[_ARITHMETIC]:
            (before, tolerance), loss = first[_LOSS], now[_LOSS][0]
            if math.isfinite(before) and not math.isclose(before, loss, rel_tol=tolerance, abs_tol=tolerance / 100):
                return f"the loss is {loss:g}, and was {before:g} in the first run"
        return ""


def _numbers_in(value: Any, room: list[int]) -> Iterator[Any]:
    """Texts are left out, since a path may have the time in it."""
    if instance_of(value, "torch", "Tensor"):
        # A subclass's notes may hold addresses, as those of MONAI's tensors do.
        yield value.detach().as_subclass(sys.modules["torch"].Tensor) if has_own_memory(value) else value.detach()
    elif instance_of(value, "numpy", "ndarray") or type(value) in (int, float):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for part in value.values() if isinstance(value, Mapping) else value:
            room[0] -= 1
            if room[0] < 0:
                return
            yield from _numbers_in(part, room)
