"""Reads all that one call depends on, and chooses over how many processes it would go."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from ..rank.training.tensors import parameters_of
from . import cuts, weighing
from .crew import Job
from .errors import Unshared, WithChildren
from .following import CallKind, FollowedModule
from .layouts import Parts
from .redoing import Recipe
from .state import switches
from .state.snapshots import PatchWatch, Snapshot
from .transport import memory, messages
from .weighing import Work

TOO_SMALL = "its calls are too small to gain; a larger batch may gain, and split=always shares them anyway"
_SPREAD = (
    "it is spread over several GPUs already. If it fits on one, leave DataParallel out, "
    'and load it with device_map={"": 0}'
)


class CallRequest(NamedTuple):
    """One call of a module, as the gate has met it."""

    followed: FollowedModule
    module: Any
    arguments: Parts
    size: int
    site: Any
    redone: Callable[[str], None]
    """Takes the reason if the call's backward pass has to do the call again alone."""
    wants_only_loss: bool = False
    packed_starts: list[int] | None = None
    """Where each sequence starts, in a batch of one row that holds several."""

    pieces: int | None = None
    """If set, the call has to be cut as an earlier one was, whatever that gains."""

    def axes(self) -> list[int]:
        if self.packed_starts is not None:
            return [1]
        return [0, 1] if self.followed.axis is None else [self.followed.axis]

    def rows(self) -> int:
        if self.packed_starts is not None:
            return len(self.packed_starts)
        return max(cuts.rows_in(self.arguments.tensors, axis) for axis in self.axes())


class PreparedCall(NamedTuple):
    """A call with all that it depends on, and the number of pieces that it would be cut into."""

    request: CallRequest
    snapshot: Snapshot
    setting: messages.Setting
    device: torch.device
    pieces: int

    def kind(self, waits: bool, known: CallKind | None = None, manner: str = "") -> CallKind:
        """The kind of call that this is, of which the environment's variables are part.

        A helper keeps those that it started with, and only a check can tell whether a change matters.
        """
        request = self.request
        under = self.setting.switches, hash(tuple(os.environb.items())), self.pieces, manner
        key = request.followed.key_of(self.snapshot, request.arguments, under, request.axes()[0])
        return request.followed.kind_for(key, lambda: self._outline(manner), waits, known)

    def _outline(self, manner: str) -> str:
        request = self.request
        inputs = [
            (tensor.dtype, tensor.dim(), [size == 1 for size in tensor.shape[:2]])
            for tensor in request.arguments.tensors
        ]
        modes = request.module.training, torch.is_grad_enabled(), sum(self.setting.weights_need_grad)
        return repr((inputs, request.rows(), modes, self.pieces, manner))

    def recipe(self, verdict: messages.Verdict, sizes: list[int], origins: list[Any]) -> Recipe:
        request, tensors, has_graph = self.request, self.snapshot.tensors, torch.is_grad_enabled()
        return Recipe(
            module=request.module,
            snapshot=self.snapshot,
            switches=self.setting.switches,
            verdict=verdict,
            arguments=request.arguments.layout,
            # The user may overwrite a batch before its backward pass, wherever autograd has not saved it.
            inputs=[tensor.clone() if has_graph else tensor for tensor in request.arguments.tensors],
            trained=[tensor for tensor in tensors if tensor.requires_grad and has_graph],
            sizes=sizes,
            device=self.device,
            origins=origins,
            written_before=[memory.bare(tensors[index]).clone() for index in verdict.written],
            weights_need_grad=self.setting.weights_need_grad,
        )


class Preparer:
    """Reads what a call depends on, and chooses its device and its pieces. It raises `Unshared` if none would do."""

    def __init__(self, job: Job, is_always: bool) -> None:
        self._job, self._is_always = job, is_always
        self._patches = PatchWatch()
        self._helpers: dict[int | None, int] = {}
        self.served: torch.device | None = None
        """The device that the helpers stand for, once they have started."""

    def prepare(self, request: CallRequest, parts: int, work: Work | None = None) -> PreparedCall:
        """`parts` is the most pieces that the work has. `work` is given where it is not that of this one call."""
        inputs = request.arguments.tensors
        # The parameters alone say enough for this, and a small model is never pickled.
        self._count_pieces(request, list(parameters_of(request.module)), parts, work)
        snapshot = request.followed.current_snapshot(request.module, request.arguments.code, self._patches)
        if not snapshot.tensors:
            raise Unshared("its weights are not initialised yet", may_pass=True)
        if any(tensor.grad_fn is not None for tensor in snapshot.tensors):
            raise Unshared("it holds a tensor that is part of a graph; store such a tensor with .detach()")
        device, pieces = self._count_pieces(request, snapshot.tensors, parts, work)
        setting = messages.Setting(
            request.followed.serial,
            request.arguments.layout,
            [tensor.requires_grad for tensor in inputs],
            [tensor.requires_grad for tensor in snapshot.tensors],
            switches.read(),
            max(1, torch.get_num_threads() // pieces),
        )
        return PreparedCall(request, snapshot, setting, device, pieces)

    def processes_for(self, device: torch.device) -> int:
        if device.index not in self._helpers:
            self._helpers[device.index] = self._job.plan(device.index)[0]
        return 1 + self._helpers[device.index]

    def _device_of(self, request: CallRequest, weights: list[Any]) -> torch.device:
        gpus = {memory.device_of(tensor) for tensor in (*weights, *request.arguments.tensors) if tensor.is_cuda}
        if len(gpus) > 1 or (isinstance(request.module, torch.nn.DataParallel) and len(request.module.device_ids) > 1):
            raise WithChildren(_SPREAD)
        device = gpus.pop() if gpus else torch.device("cpu")
        if self.served not in (None, device):
            raise WithChildren(f"it is on {device}, and the helpers serve {self.served}")
        if self.processes_for(device) == 1:
            is_on_gpu = device.type == "cuda"
            raise WithChildren("there is no other GPU" if is_on_gpu else "it is on the CPU; nprocs=2 shares it there")
        return device

    def _count_pieces(
        self, request: CallRequest, weights: list[Any], parts: int, work: Work | None
    ) -> tuple[torch.device, int]:
        weights = [weight for weight in weights if memory.is_ordinary(weight)]
        device = self._device_of(request, weights)
        trained_bytes = (
            sum(weight.nbytes for weight in weights if weight.requires_grad) if torch.is_grad_enabled() else 0
        )
        is_on_gpu, most = device.type == "cuda", min(self.processes_for(device), parts)
        if (
            is_on_gpu
            and any(weight.is_leaf and weight.grad is not None for weight in weights)
            and not _has_room(device, trained_bytes)
        ):
            raise WithChildren("its GPU has no room for a second set of gradients")
        if self._is_always or request.pieces is not None:
            return device, min(most, request.pieces or most)
        input_bytes = sum(tensor.nbytes for tensor in request.arguments.tensors)
        load = weighing.Load(input_bytes, sum(weight.nbytes for weight in weights), trained_bytes, is_on_gpu)
        weighed = work or request.followed.work_for(request.size)
        if request.wants_only_loss:
            weighed = weighed._replace(output_bytes=0)
        if (pieces := weighing.best_pieces(weighed, load, most)) == 1:
            if work is None:
                request.followed.small_up_to[torch.is_grad_enabled()] = request.size
            raise WithChildren(TOO_SMALL)
        return device, pieces


def _has_room(device: torch.device, size: int) -> bool:
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return cached >= size or cached + torch.cuda.mem_get_info(device)[0] >= size
