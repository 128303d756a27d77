"""Records how torch's sharding wrappers split their state, so that it can be joined without them."""

from __future__ import annotations

import functools
from typing import Any

from ...common.private_names import relied_on

# The modules of `transfer` are imported by the patched constructors, since torch may still be being imported here.


def patch_fsdp(fsdp: Any) -> None:
    original = fsdp.FullyShardedDataParallel.__init__
    guard = relied_on("torch", "a model from FullyShardedDataParallel cannot come back")

    @functools.wraps(original)
    def init(self: Any, module: Any, *arguments: Any, **options: Any) -> None:
        from ...transfer.frameworks import flat_parameters

        with guard:
            flat_parameters.note_names(module)
        original(self, module, *arguments, **options)
        with guard:
            flat_parameters.note_wrapper(self)

    fsdp.FullyShardedDataParallel.__init__ = init


def patch_zero(optim: Any) -> None:
    original = optim.ZeroRedundancyOptimizer.__init__

    @functools.wraps(original)
    def init(self: Any, *arguments: Any, **options: Any) -> None:
        from ...transfer.frameworks import sharded_optimizers

        original(self, *arguments, **options)
        sharded_optimizers.note_zero(self)

    optim.ZeroRedundancyOptimizer.__init__ = init
