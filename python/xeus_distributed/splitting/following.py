"""What the cell knows of one of the user's modules, and of each kind of call that it has had."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from . import cuts
from .errors import Unshared
from .guards import Guard
from .layouts import Parts
from .state.snapshots import PatchWatch, Snapshot, Variants
from .transport.messages import Verdict
from .weighing import Work

_serials = itertools.count()
_MOST_KINDS = 1000
_LONGEST_REST = 256
_HISTORY = (
    "calls", "checks", "shared_calls", "size", "measure_at", "reason", "rests_until", "_refusals_in_a_row",
)  # fmt: skip


@dataclasses.dataclass
class CallKind:
    """Calls that one check stands for: the same state of the model, switches, sorts of input and number of rows."""

    serial: int = dataclasses.field(default_factory=lambda: next(_serials))
    verdict: Verdict | None = None
    reason: str = ""
    """Why there is no verdict."""
    calls: int = 0
    check_at: float = 1
    """The call at which the next check is due."""
    failures: int = 0
    unchecked_since: int | None = None
    """The step of the first call that was shared after the last check."""
    guard: Guard = dataclasses.field(default_factory=Guard)
    whole_sites: dict[Any, str] = dataclasses.field(default_factory=dict)
    """The places in the user's code whose calls' backward passes cannot be shared, each with the reason."""

    output_code: list[Any] = dataclasses.field(default_factory=list)
    """The user's classes in the outputs, for a call of which the notebook runs no piece."""

    def widen(self, new: Verdict) -> Verdict:
        """Takes a check's verdict. Calls of one kind may take several paths, and one verdict has to cover them all."""
        old = self.verdict or new
        if old[:5] != new[:5]:
            raise Unshared("the form of its outputs depends on the values in the batch")
        self.verdict = new._replace(
            written=sorted({*old.written, *new.written}),
            unused=sorted({*old.unused, *new.unused}),
            backward_runs_code=old.backward_runs_code or new.backward_runs_code,
            draws=old.draws or new.draws,
        )
        return self.verdict

    def refuse(self, refusal: Unshared) -> None:
        self.verdict, self.reason, self.unchecked_since = None, refusal.reason, None
        self.check_at = self.calls + 4**self.failures if refusal.may_pass else float("inf")
        self.failures += 1
        # What the guard has seen was covered by the verdict that has just gone.
        self.serial, self.guard = next(_serials), Guard()


class FollowedModule:
    """What the cell knows of one module: its work, its snapshot, its kinds of call, and why it last ran whole."""

    def __init__(self, name: str) -> None:
        self.serial, self.name = next(_serials), name
        self.ending: Any = None
        """A weak reference to the module, which reports its end."""
        self.calls = self.checks = self.shared_calls = self.tiny_calls_left = 0
        self.work: Work | None = None
        """The work of a call whose inputs have `size` numbers."""
        self.size = 1
        self.measure_at = 0
        self.small_up_to = {False: -1, True: -1}
        """The largest size that was too small to gain, without and with gradients."""
        self.axis: int | None = None
        """The dimension that has the rows, once a check has passed."""
        self.follows_all_methods = False
        self.snapshot: Snapshot | None = None
        self.reason = ""
        self.rests_until = 0
        self._refusals_in_a_row = 0
        self._variants, self._kinds = Variants(), dict[Any, CallKind]()
        self._outlines: set[str] = set()
        self._outlines_of_earlier_run: set[str] = set()

    def history(self) -> dict[str, Any]:
        """All that decides whether a call runs whole. A resumed cell needs it to round and draw as an unbroken one."""
        numbers = {name: vars(self)[name] for name in _HISTORY}
        return numbers | {"work": self.work and tuple(self.work), "outlines": self._outlines}

    def go_on_from(self, history: dict[str, Any]) -> None:
        vars(self).update((name, history[name]) for name in _HISTORY if name in history)
        self.work = history["work"] and Work(*history["work"])
        self._outlines_of_earlier_run |= history["outlines"] - self._outlines
        self._outlines |= history["outlines"]

    def work_for(self, size: int) -> Work:
        return (self.work or Work()).scaled(size / self.size)

    def note_work(self, work: Work, size: int) -> None:
        """Sets the next measurement too. The work is measured again, since the model or its inputs may grow."""
        self.work, self.size, self.measure_at = work, size, 64 * self.calls + 1000
        self.small_up_to = {False: -1, True: -1}

    def note_outcome(self, reason: str) -> None:
        """Looking at a module takes time, so one that keeps running whole is looked at less and less often."""
        self.reason, self._refusals_in_a_row = reason, self._refusals_in_a_row + 1 if reason else 0
        self.rests_until = self.calls + min(_LONGEST_REST, 2 ** (self._refusals_in_a_row - 4))

    def current_snapshot(self, module: Any, code: Sequence[Any], patches: PatchWatch) -> Snapshot:
        patches.look()
        if (snapshot := self.snapshot) is None or not snapshot.is_current(module, code, patches.places):
            self.snapshot = None
            snapshot = self.snapshot = Snapshot(module, code, patches.places, self.follows_all_methods)
            patches.follow(snapshot.namespaces)
        return snapshot

    def key_of(self, snapshot: Snapshot, arguments: Parts, under: Any, axis: int) -> Any:
        if len(self._kinds) > _MOST_KINDS:
            self._variants, self._kinds = Variants(), {}
        rows = cuts.rows_in(arguments.tensors, axis)
        inputs = tuple(
            (*_traits_of(tensor), *((size == rows, size == 1) for size in tensor.shape[:2]))
            for tensor in arguments.tensors
        )
        form = (
            snapshot.digest,
            hash(tuple(map(_traits_of, snapshot.tensors))),
            arguments.layout.data,
            inputs,
            under,
        )
        return self._variants.key_for(hash(form), (rows, *arguments.layout.numbers, *snapshot.layout.numbers))

    def kind_for(self, key: Any, outline_of: Callable[[], str], waits: bool, known: CallKind | None = None) -> CallKind:
        """With `waits`, a new kind is checked only at its second call, since it may never have one.

        `outline_of` gives as much of the key as is the same in another process.
        """
        if known is not None or key not in self._kinds:
            if (outline := outline_of()) in self._outlines_of_earlier_run:
                self._outlines_of_earlier_run.remove(outline)
                waits, self.checks = False, self.checks - 1
            self._outlines.add(outline)
            self._kinds[key] = known or CallKind(check_at=1 + waits, reason="each new kind of call runs whole once")
        return self._kinds[key]


def _traits_of(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.dtype, tensor.requires_grad, tensor.dim(), tensor.is_cuda, not tensor.numel()
