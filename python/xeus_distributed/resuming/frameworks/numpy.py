"""Gives NumPy the entropy for a generator without a seed from a stream that a later run repeats."""

from __future__ import annotations

import functools
import os
import random
import sys
import threading
from collections.abc import Callable
from typing import Any

from ...common import unseeded
from ..state import draws


def adapt(course: Any, patches: Any, module: Any) -> None:
    owner = os.getpid(), threading.get_ident()

    @functools.cache
    def stream_of_worker(seed: int) -> random.Random:
        """A notebook may seed torch alike in each epoch, and so its workers too."""
        return random.Random(f"{draws.ENTROPY.getstate()} {course.steps} {seed}")

    def randbits(from_system: Callable[[int], int], count: int) -> int:
        if (os.getpid(), threading.get_ident()) == owner:
            return unseeded.marked(draws.ENTROPY.getrandbits(count))
        if "torch" in sys.modules and (worker := sys.modules["torch"].utils.data.get_worker_info()) is not None:
            return unseeded.marked(stream_of_worker(worker.seed).getrandbits(count))
        return from_system(count)

    if course.keeper is not None:
        patches.replace(module.bit_generator, "randbits", lambda from_system: functools.partial(randbits, from_system))
