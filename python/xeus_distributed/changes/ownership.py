"""Whose a piece of state is: the user's, a library's, or one process's."""

from __future__ import annotations

import contextlib
import gc
import os
from pathlib import Path
from types import BuiltinFunctionType, CodeType, FrameType, FunctionType, GeneratorType, ModuleType
from typing import Any

from ..common.installed import is_users_module
from ..transfer.references import SCALARS
from .edits import attributes_of

OF_KERNELS = frozenset(
    {"xeus_distributed", "xeus_python_shell", "IPython", "ipykernel", "ipywidgets", "ipympl", "matplotlib_inline"}
    | {"jupyter_client", "jupyter_core", "comm", "traitlets", "zmq", "tornado", "jedi", "parso", "prompt_toolkit"}
    | {"debugpy", "nest_asyncio", "cloudpickle"}
)
"""The packages that make this process a kernel."""
# The interpreter's own state, and the hooks that a kernel puts into it.
_OF_ONE_PROCESS = (
    "__main__.", "__mp_main__.", "importlib.", "_frozen_importlib", "linecache.",
    "weakref.", "threading.", "asyncio.", "_asyncio.", "concurrent.", "multiprocessing.util.", "atexit.", "signal.",
    "faulthandler.", "gc.", "builtins._", "os.environ", "os.set", "os.register_at_fork", "posix.", "resource.",
    *(f"sys.{name}" for name in ("modules", "path", "meta_path", "argv", "std", "last_", "ps", "displayhook", "_")),
    *(f"sys.{name}" for name in ("excepthook", "settrace", "setprofile", "monitoring")),
    "typing._overload_registry", "accelerate.state.",
    "matplotlib.use.", "matplotlib.backend", "matplotlib._pylab_helpers.",
)  # fmt: skip
# State that an adapter in `state` sends, or that ties one process to its device or to its peers.
_SET_UP_APART = (
    "random._inst", "random.seed", "random.setstate", "numpy.random.", "torch.random.", "warnings.", "_warnings.",
    "logging.root", "logging.Logger.", "logging._handler", "logging.basicConfig", "logging.disable", "logging.config.",
    "loguru.", "mlflow.tracking.", "matplotlib.rc", "matplotlib.pyplot.rc", "matplotlib.style.", "pandas.options.",
    "pandas._config.", "jax.config.", "jax._src.config.", "sklearn._config.",
    "numpy._core._ufunc_config.", "numpy._core.arrayprint.", "numpy.set", "decimal.", "sys.setrecursionlimit",
    "torch.set_default_", "torch.set_grad_enabled", "torch.use_deterministic_", "torch.set_deterministic_",
    "torch.set_float32_", "torch.set_printoptions", "torch._tensor_str.", "torch.autograd.", "torch_xla.",
    *(f"torch.{name}." for name in ("cuda", "accelerator", "mps", "xpu", "distributed")),
)  # fmt: skip
_WITH_OWN_HOME = (type, FunctionType, GeneratorType)
_OPAQUE = (type, FunctionType, ModuleType, BuiltinFunctionType, CodeType, FrameType)
_LEAST_ADDRESS = 1 << 32
_SAMPLE = 20
_DEEPEST = 6
_WIDEST = 200


def is_of_the_kernel(place: str) -> bool:
    package = place.partition(".")[0]
    is_listed = package in OF_KERNELS or f"{place}.".startswith(("google.colab.", "pydevd", "_pydev"))
    return is_listed and not is_users_module(package)


def is_of_one_process(place: str) -> bool:
    package, is_listed = place.partition(".")[0], f"{place}.".startswith(_OF_ONE_PROCESS)
    return is_of_the_kernel(place) or (is_listed and (package == "__main__" or not is_users_module(package)))


def is_set_up_apart(place: str) -> bool:
    """Whether a rank gets the state at this place in another way. A patch there still travels as an edit."""
    return f"{place}.".startswith(_SET_UP_APART)


def home_of(value: Any) -> str:
    """The module of a function or class, of a generator's code, or of any other object's class."""
    kind = type(value)
    if kind is FunctionType:
        return str(value.__globals__.get("__name__"))
    if kind is GeneratorType and value.gi_frame is not None:
        return str(value.gi_frame.f_globals.get("__name__"))
    return str(getattr(value if issubclass(kind, type | BuiltinFunctionType) else kind, "__module__", ""))


def homes_of(values: list[Any]) -> set[str]:
    """As `home_of`, but asks only one instance of each class."""
    by_class = {id(type(value)): value for value in values}
    code = (value for value in values if issubclass(type(value), _WITH_OWN_HOME))
    return set(map(home_of, (*by_class.values(), *code)))


def is_users_code(value: Any) -> bool:
    """Whether the value is a function or class from a cell, or from one of the user's files."""
    return issubclass(type(value), type | FunctionType) and is_users_module(home_of(value))


def nearest_parts(*values: Any) -> list[Any]:
    """The values, and what they hold through a few wrappers such as closures or small records."""
    parts, level = [], list(values)
    for _ in range(_DEEPEST):
        parts += (level := [value for value in level[:_WIDEST] if type(value) not in SCALARS])
        functions = (value for value in level if type(value) is FunctionType)
        others = (value for value in level if not issubclass(type(value), _OPAQUE) and not _are_globals(value))
        level = [
            *gc.get_referents(*others),
            *(part for function in functions for part in (function.__closure__, function.__defaults__)),
        ]
    return parts


def _are_globals(value: Any) -> bool:
    return type(value) is dict and "__spec__" in value


def holds_an_address(*values: Any) -> bool:
    """Whether a value is, or directly holds, an `id()` or a thread's number, which mean nothing in another process."""
    numbers = list(values)
    for value in values:
        parts = value if type(value) in (list, tuple, set, frozenset, dict) else (attributes_of(value) or {}).values()
        numbers += (part for part, _ in zip(parts, range(_SAMPLE), strict=False))
    if not (large := [number for number in numbers if type(number) is int and _LEAST_ADDRESS < number < 1 << 57]):
        return False
    spans = (line.partition(" ")[0].split("-") for line in Path("/proc/self/maps").read_text().splitlines())
    return any(int(start, 16) <= number < int(end, 16) for start, end in spans for number in large)


def is_a_descriptor_or_process(number: Any) -> bool:
    """Whether the number could stand for one of this process's open files, for the process itself, or for a child."""
    if type(number) is not int or not 2 < number < 1 << 31 and number != os.getpid():
        return False
    with contextlib.suppress(OSError):
        if f"\nPPid:\t{os.getpid()}\n" in Path(f"/proc/{number}/status").read_text(errors="replace"):
            return True
    return number == os.getpid() or os.path.lexists(f"/proc/self/fd/{number}")
