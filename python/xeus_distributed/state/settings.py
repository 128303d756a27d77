"""Libraries' global switches. Only the switches that the notebook changed after the import are sent."""

from __future__ import annotations

import contextlib
import functools
import operator
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from ..common.import_hooks import when_imported
from ..common.private_names import relied_on
from . import Entry


class Switches(NamedTuple):
    """How to read and write one library's global switches. Both functions take the library's module first."""

    read: Callable[[Any], dict[str, Any]]
    write: Callable[[Any, str, Any], object]
    decides_results: Callable[[str], bool] = lambda name: True
    """False for a switch that only changes how something is shown or reported."""


def _by_functions(*pairs: tuple[str, str]) -> Switches:
    """Each pair is the path of a getter and that of its setter, or the path of an attribute and an empty text."""
    setters = dict(pairs)

    def read(module: Any) -> dict[str, Any]:
        values = {}
        for path, setter in pairs:
            # Not every version has every switch, and torch refuses its old flags once the new ones were used.
            with contextlib.suppress(AttributeError, RuntimeError):
                member = operator.attrgetter(path)(module)
                values[path] = member() if setter else member
        return values

    def write(module: Any, path: str, value: Any) -> None:
        if setters[path]:
            operator.attrgetter(setters[path])(module)(value)
        else:
            owner, _, name = path.rpartition(".")
            setattr(operator.attrgetter(owner)(module), name, value)

    return Switches(read, write)


TORCH = _by_functions(
    ("get_default_dtype", "set_default_dtype"),
    ("get_default_device", "set_default_device"),
    ("get_deterministic_debug_mode", "set_deterministic_debug_mode"),
    ("get_float32_matmul_precision", "set_float32_matmul_precision"),
    ("is_grad_enabled", "set_grad_enabled"),
    ("is_anomaly_enabled", "set_anomaly_enabled"),
    *((f"backends.cudnn.{name}", "") for name in ("enabled", "benchmark", "deterministic", "allow_tf32")),
    ("backends.cuda.matmul.allow_fp16_reduced_precision_reduction", ""),
    ("backends.cuda.matmul.allow_bf16_reduced_precision_reduction", ""),
    *((f"backends.{owner}fp32_precision", "") for owner in ("", "cuda.matmul.", "cudnn.", "cudnn.conv.", "cudnn.rnn.")),
    *(
        (f"backends.cuda.{kernel}_sdp_enabled", f"backends.cuda.enable_{kernel}_sdp")
        for kernel in ("flash", "mem_efficient", "math", "cudnn")
    ),
)


def _read_torch(torch: Any) -> dict[str, Any]:
    values = TORCH.read(torch)
    with relied_on("torch", "its print options do not reach the ranks"):
        values["print"] = dict(vars(torch._tensor_str.PRINT_OPTS))
    return values


def _write_torch(torch: Any, name: str, value: Any) -> None:
    if name == "print":
        torch.set_printoptions(**value)
    else:
        TORCH.write(torch, name, value)


def _read_numpy(numpy: Any) -> dict[str, Any]:
    return {"set_printoptions": numpy.get_printoptions(), "seterr": numpy.geterr()}


def _read_pandas(pandas: Any, prefix: str = "") -> dict[str, Any]:
    group = operator.attrgetter(f"options.{prefix}".rstrip("."))(pandas)
    values: dict[str, Any] = {}
    for name in dir(group):
        value = getattr(group, name)
        values |= _read_pandas(pandas, f"{prefix}{name}.") if type(value) is type(group) else {prefix + name: value}
    return values


def _read_matplotlib(matplotlib: Any) -> dict[str, Any]:
    # Reading the backend would choose one, and a rank has its own.
    left_out = ("backend", "interactive")
    return {name: value for name, value in dict.items(matplotlib.rcParams) if not name.startswith(left_out)}


def _read_jax(jax: Any) -> dict[str, Any]:
    # These options are about one process's devices.
    left_out = ("jax_platform", "jax_default_device", "jax_num_cpu", "jax_cuda_visible")
    return {name: value for name, value in jax.config.values.items() if not name.startswith(left_out)}


def _read_decimal(decimal: Any) -> dict[str, Any]:
    context = decimal.getcontext()
    traps = sorted(signal.__name__ for signal, is_trapped in context.traps.items() if is_trapped)
    return {"prec": context.prec, "rounding": context.rounding, "traps": traps}


def _write_decimal(decimal: Any, name: str, value: Any) -> None:
    context = decimal.getcontext()
    setattr(context, name, {signal: signal.__name__ in value for signal in context.traps} if name == "traps" else value)


def _never(_name: str) -> bool:
    return False


_LIBRARIES = {
    "torch": Switches(_read_torch, _write_torch, lambda name: name != "print"),
    "numpy": Switches(_read_numpy, lambda numpy, name, value: getattr(numpy, name)(**value), _never),
    "pandas": Switches(
        _read_pandas,
        lambda pandas, name, value: pandas.set_option(name, value),
        lambda name: not name.startswith(("display.", "styler.", "plotting.")),
    ),
    "matplotlib": Switches(_read_matplotlib, lambda module, name, value: module.rcParams.update({name: value}), _never),
    "sklearn": Switches(
        lambda module: module.get_config(), lambda module, name, value: module.set_config(**{name: value})
    ),
    "jax": Switches(_read_jax, lambda jax, name, value: jax.config.update(name, value)),
    "keras": _by_functions(("config.floatx", "config.set_floatx"), ("config.dtype_policy", "config.set_dtype_policy")),
    "decimal": Switches(_read_decimal, _write_decimal),
    "sys": _by_functions(("getrecursionlimit", "setrecursionlimit"))._replace(decides_results=_never),
}
# A kernel has imported decimal before the extension loads.
_at_import: dict[str, dict[str, str]] = {
    "decimal": {
        "prec": "28",
        "rounding": "'ROUND_HALF_EVEN'",
        "traps": "['DivisionByZero', 'InvalidOperation', 'Overflow']",
    }
}
_ever_changed: set[tuple[str, str]] = set()


def watch() -> None:
    """Notes each library's defaults at its import. For a library that is imported already, every switch is sent."""
    for module in _LIBRARIES.keys() - sys.modules.keys():
        when_imported(module, functools.partial(_note_defaults, module))


def _note_defaults(module: str, _loaded: Any) -> None:
    _at_import[module] = {name: repr(value) for name, value in _read(module).items()}


def _read(module: str) -> dict[str, Any]:
    # Reading a deprecated option warns.
    with warnings.catch_warnings(action="ignore"), relied_on(module, "its settings do not reach the ranks"):
        return _LIBRARIES[module].read(sys.modules[module])
    return {}


def deciding_results() -> Iterator[tuple[str, Any]]:
    """The loaded libraries' settings that results depend on in this thread, each with a label for messages."""
    for module, switches in _LIBRARIES.items():
        if module in sys.modules and switches.decides_results is not _never:
            values = sorted(_read(module).items())
            yield f"{module} configuration", repr([pair for pair in values if switches.decides_results(pair[0])])
    if (torch := sys.modules.get("torch")) is not None:
        with relied_on("torch", "a resumed map does not notice another autocast or global hook"):
            devices = filter(torch.is_autocast_enabled, ("cpu", "cuda"))
            yield "autocast", [(device, str(torch.get_autocast_dtype(device))) for device in devices]
            module = torch.nn.modules.module
            hooks = [*module._global_forward_pre_hooks.values(), *module._global_forward_hooks.values()]
            # A rank has hooks of this package's own, which only watch.
            our_package = __name__.partition(".")[0]
            yield (
                "list of global forward hooks",
                [hook for hook in hooks if not getattr(hook, "__module__", "").startswith(our_package)],
            )


def readings() -> dict[tuple[str, str], Any]:
    """The loaded libraries' switches on which results depend."""
    modules = (
        module
        for module, switches in _LIBRARIES.items()
        if module in sys.modules and switches.decides_results is not _never
    )
    pairs = ((module, name, value) for module in modules for name, value in _read(module).items())
    return {(module, name): value for module, name, value in pairs if _LIBRARIES[module].decides_results(name)}


def put_back(changed: dict[tuple[str, str], Any]) -> None:
    forget_readings()
    for (module, name), value in changed.items():
        _apply(module, name, value)


def entries() -> Iterator[tuple[str, Entry]]:
    for module in filter(sys.modules.__contains__, _LIBRARIES):
        values, defaults = _read(module), _at_import.get(module, {})
        _ever_changed.update((module, name) for name, value in values.items() if repr(value) != defaults.get(name))
        for name, value in values.items():
            if (module, name) in _ever_changed:
                # JAX narrows a 64-bit array as it arrives, unless it has been told to keep 64 bits. A process group
                # of NCCL reads whether to be deterministic as it starts.
                is_early = module in ("jax", "sys") or name == "get_deterministic_debug_mode"
                yield f"{module} {name}", Entry(module, _apply, (module, name, value), is_early=is_early)


def _apply(module: str, name: str, value: Any) -> None:
    # Setting a value that a switch already has is not always harmless: torch then counts its old flags as used.
    if repr(_read_once(module).get(name)) != repr(value):
        with warnings.catch_warnings(action="ignore"):
            _LIBRARIES[module].write(sys.modules[module], name, value)
        _read_once.cache_clear()


_read_once = functools.cache(_read)
forget_readings = _read_once.cache_clear
