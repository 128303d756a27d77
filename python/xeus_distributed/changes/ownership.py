"""Whose a piece of state is: the user's, a library's cache, or one process's."""

from __future__ import annotations

import gc
import re
from types import BuiltinFunctionType, CodeType, FrameType, FunctionType, ModuleType
from typing import Any

from ..common.installed import is_users_module

# State that each process must keep to itself: the kernel, the interpreter's plumbing, devices and process groups.
_OF_ONE_PROCESS = (
    "__main__.", "__mp_main__.", "xeus_", "IPython.", "ipykernel", "ipywidgets.", "jupyter_", "comm.", "traitlets.",
    "zmq.", "tornado.", "jedi.", "parso.", "prompt_toolkit.", "debugpy.", "pydev", "_pydev", "matplotlib_inline.",
    "cloudpickle.", "importlib.", "_frozen_importlib", "linecache.", "weakref.", "threading.", "asyncio.", "_asyncio.",
    "nest_asyncio", "concurrent.", "multiprocessing.util.", "atexit.", "signal.", "faulthandler.", "gc.",
    "builtins._", "os.environ", "os.set", "os.register_at_fork", "posix.", "resource.",
    *(f"sys.{name}" for name in ("modules", "path", "meta_path", "argv", "std", "last_", "ps", "displayhook", "_")),
    *(f"sys.{name}" for name in ("excepthook", "settrace", "setprofile", "monitoring")),
    "typing._overload_registry", "accelerate.state.",
    "matplotlib.use.", "matplotlib.backend", "matplotlib._pylab_helpers.",
)  # fmt: skip
# The adapters in `state` carry these places, which no comparison can see or which hold open files.
_WITH_AN_ADAPTER = (
    "random._inst", "random.seed", "random.setstate", "numpy.random.", "torch.random.", "warnings.", "_warnings.",
    "logging.root", "logging.Logger.", "logging._handler", "logging.basicConfig", "logging.disable", "logging.config.",
    "loguru.", "mlflow.tracking.", "matplotlib.rc", "matplotlib.pyplot.rc", "matplotlib.style.", "pandas.options.",
    "pandas._config.", "jax.config.", "jax._src.config.", "sklearn._config.", "keras.src.backend.common.global_state.",
    "numpy._core._ufunc_config.", "numpy._core.arrayprint.", "numpy.set", "decimal.", "sys.setrecursionlimit",
    "torch.set_default_", "torch.set_grad_enabled", "torch.use_deterministic_", "torch.set_deterministic_",
    "torch.set_float32_", "torch.set_printoptions", "torch._tensor_str.", "torch.autograd.",
)  # fmt: skip
# A patch to these packages travels. What their own functions keep is the process's hold on a device or on its peers.
_DRIVERS = tuple(f"torch.{name}." for name in ("cuda", "accelerator", "mps", "xpu", "distributed")) + ("torch_xla.",)
_CACHE = re.compile(r"cache|memo(?!ry)|_recent\b", re.IGNORECASE)
_OPAQUE = (ModuleType, BuiltinFunctionType, CodeType, FrameType)
_DEEPEST = 5
_WIDEST = 200


def is_left_alone(place: str) -> bool:
    return f"{place}.".startswith(_OF_ONE_PROCESS + _WITH_AN_ADAPTER)


def drives_a_device(place: str) -> bool:
    return place.startswith(_DRIVERS)


def is_named_as_cache(place: str) -> bool:
    return _CACHE.search(place) is not None


def is_users_code(value: Any) -> bool:
    """Whether the value is a function or class from a cell, or from one of the user's files."""
    if type(value) is FunctionType:
        return is_users_module(value.__globals__.get("__name__"))
    return issubclass(type(value), type) and is_users_module(getattr(value, "__module__", None))


def holds_users_code(*values: Any) -> bool:
    """Whether a value holds the user's code, directly or through a few wrappers such as closures or small records."""
    level = list(values)
    for _ in range(_DEEPEST):
        if any(is_users_code(one) or is_users_code(type(one)) for one in level):
            return True
        level = [part for one in level for part in _parts(one)][:_WIDEST]
    return False


def _parts(value: Any) -> list[Any]:
    if type(value) is FunctionType:
        return [*gc.get_referents(*value.__closure__ or ()), *(value.__defaults__ or ())]
    return [] if issubclass(type(value), (type, *_OPAQUE)) else gc.get_referents(value)[:_WIDEST]
