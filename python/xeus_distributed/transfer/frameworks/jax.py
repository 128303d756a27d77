"""JAX: its results do not make the notebook take the ranks' devices."""

from __future__ import annotations

import os
import sys
from typing import Any

from ...common import notices
from ...common.kinds import has_class_named
from ...common.private_names import relied_on


def reduce(value: Any, pickler: Any) -> Any:
    if not pickler.to_notebook or not has_class_named(value, "ArrayImpl"):
        return NotImplemented
    platform = next(iter(value.devices())).platform
    if platform == "cpu" and value.dtype.itemsize < 8:
        return NotImplemented
    return _arrive, (sys.modules["jax"].device_get(value), platform)


def _arrive(array: Any, platform: str) -> Any:
    import jax

    if jax.dtypes.canonicalize_dtype(array.dtype) != array.dtype:
        notices.say("64-bit JAX arrays came back as NumPy arrays, since jax_enable_x64 is off in the notebook")
        return array
    if has_computed() or platform == "cpu":
        return jax.device_put(array)
    if platform == "tpu":
        notices.say("JAX arrays came back as NumPy arrays, since a notebook that holds the TPU keeps ranks from it")
        return array
    # Without this variable, JAX's first use would take three quarters of a GPU.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    return jax.device_put(array)


@relied_on("JAX", "nothing warns if the ranks run as separate programs")
def has_computed() -> bool:
    from jax._src.xla_bridge import backends_are_initialized

    return backends_are_initialized()
