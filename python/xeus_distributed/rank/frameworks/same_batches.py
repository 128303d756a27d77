"""Notices DDP ranks that are all given the same batches, as happens with a seed and no `DistributedSampler`."""

from __future__ import annotations

import functools
import sys
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

from ... import _core
from ...common import place
from .. import gpu_work, link, messages

_PASSES = 3
_SAMPLED = 4096
_ADVICE = (
    "{} all trained on the same first batches, so together they are no better than one. "
    "Give the DataLoader a DistributedSampler, or take rows[rank::world_size]. For a loop that was written for one "
    "GPU, write split=on and leave DistributedDataParallel out"
)
_watched: weakref.WeakKeyDictionary[Any, tuple[Any, list[int]]] = weakref.WeakKeyDictionary()
"""For each wrapper, its hook's handle and the digests of its batches so far."""


def patch_ddp(parallel: Any) -> None:
    original = parallel.DistributedDataParallel.__init__

    @functools.wraps(original)
    def init(self: Any, *arguments: Any, **options: Any) -> None:
        original(self, *arguments, **options)
        if link.is_rank() and self.process_group.size() == place.world_size > 1:
            _watched[self] = self.register_forward_pre_hook(_look_at_batch, with_kwargs=True), []

    parallel.DistributedDataParallel.__init__ = init


def _look_at_batch(model: Any, arguments: Any, options: Any) -> None:
    torch = sys.modules["torch"]
    if torch.compiler.is_compiling() or not torch.is_grad_enabled() or gpu_work.is_capturing() or model not in _watched:
        return
    handle, digests = _watched[model]
    flat = (tensor.detach().reshape(-1) for tensor in _tensors_in([arguments, options], 4))
    samples = (
        tensor[:: len(tensor) // _SAMPLED + 1].to("cpu", copy=True).contiguous().view(torch.uint8)
        for tensor in flat
        if len(tensor)
    )
    digests.append(_core.hash_bytes(b"".join(_core.read_memory(sample.data_ptr(), len(sample)) for sample in samples)))
    if len(digests) == _PASSES:
        handle.remove()
        # One batch again and again is a test, or all the data at once.
        if len(set(digests)) > 1:
            link.send(messages.Likeness(link.cell().number, f"batches {digests}", _ADVICE, True, False))


def _tensors_in(value: Any, depth: int) -> Iterator[Any]:
    if type(value) is sys.modules["torch"].Tensor:
        if value.layout is sys.modules["torch"].strided and not (value.is_meta or value.is_nested):
            yield value
    elif depth and isinstance(value, list | tuple | Mapping):
        for part in list(value.values() if isinstance(value, Mapping) else value)[:20]:
            yield from _tensors_in(part, depth - 1)
