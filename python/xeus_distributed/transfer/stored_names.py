"""The only module of ours that a stored parcel names, so that every other one can move.

A parcel calls `find` with a stored name, such as "rebuild.make_class". Stored names never change, and what they find
keeps its arguments. To move a function, change its place in the table.
"""

from __future__ import annotations

import io
import pickle
from collections.abc import Iterable
from importlib import import_module
from typing import Any

_PACKAGE = "xeus_distributed"

# Each row has the first part of some stored names, the module that holds them, and their last parts.
_TABLE = (
    ("addresses", "transfer.addresses", "_rebuild"),
    ("containers", "transfer.containers", "_fill"),
    ("frameworks.jax", "transfer.frameworks.jax", "_arrive"),
    ("frameworks.keras", "transfer.frameworks.keras", "_rebuild"),
    ("frameworks.numpy", "transfer.frameworks.numpy", "_open_file _rebuild_view _restore"),
    ("frameworks.optimizers", "transfer.frameworks.optimizers", "_move_state _restore"),
    ("frameworks.pandas", "transfer.frameworks.pandas", "_restore_as_shared"),
    ("frameworks.tensors", "transfer.frameworks.tensors", "_rebuild_cut_off _rebuild_storage _rebuild_tensor"),
    ("frameworks.tensors", "transfer.frameworks.tensors", "_rebuild_typed _restore _small_tensor _storage_in"),
    ("frameworks.tensors", "transfer.frameworks.tensors", "_refuse_gradients _say_that_gradients_stop"),
    ("frameworks.tensors", "transfer.frameworks.tensors", "_absent_parameter _tensor_on _view_of"),
    ("frameworks.parameters", "transfer.frameworks.parameters", "_rebuild"),
    ("frameworks.parametrized", "transfer.frameworks.parametrized", "_make_class"),
    ("frameworks.pieces", "transfer.frameworks.pieces", "_joined_tensor"),
    ("frameworks.sharded_optimizers", "transfer.frameworks.sharded_optimizers", "_joined_state"),
    ("frameworks.shards", "transfer.frameworks.shards", "_whole"),
    ("frameworks.torch", "transfer.frameworks.torch", "_gpu_generator _hook_table _own_device _restore_module"),
    ("frameworks.training_arguments", "transfer.frameworks.training_arguments", "_finish _make"),
    ("frameworks.transformers", "transfer.frameworks.transformers", "_register_outputs _set_up_here"),
    ("instances", "transfer.instances", "_exception _fill _with_attributes"),
    ("loans", "transfer.loans.lending", "take_back to_its_gpu"),
    ("made_up", "transfer.made_up", "_make"),
    ("parcel", "transfer.parcel", "_deliver"),
    ("rank.display", "rank.front_end.display", "clear_output display publish_display_data"),
    ("rebuild", "transfer.rebuild", "blank fill_attributes fill_cell fill_class make_cell make_class make_function"),
    ("rebuild", "transfer.rebuild", "make_library_function make_skeleton own_class same"),
    ("referred", "transfer.referred", "Absent"),
    ("reporting", "reporting", "report"),
    ("resuming", "resuming.state.pickling", "_fill_tensor _paged_tensor _sharded_tensor _tensor"),
    ("sources", "transfer.sources", "Source"),
    ("stand_in", "transfer.stand_in", "StandIn"),
    ("standard", "transfer.standard", "_alias _attribute _cached _original _register _restore_action _sentinel"),
)  # fmt: skip

PLACES = {
    f"{first}.{name}": (f"{_PACKAGE}.{module}", name) for first, module, names in _TABLE for name in names.split()
}
_NAMES = {place: name for name, place in PLACES.items()}
# Only ranks pickle these display names, and a notebook has IPython's own.
PLACES |= {
    f"rank.display.{name}": ("IPython.display", name)
    for name in ("DisplayHandle", "clear_output", "display", "publish_display_data")
}


def find(stored_name: str) -> Any:
    module, name = PLACES[stored_name]
    return getattr(import_module(module), name)


def reduce(code: Any) -> Any:
    """Pickles a function or class of ours by its stored name, if it has one."""
    name = _NAMES.get((code.__module__, code.__qualname__))
    return NotImplemented if name is None else (find, (name,))


def place_of_first_format(module: str, name: str) -> tuple[str, str]:
    """The first release's parcels name each function by the module that it was in then."""
    if not module.startswith(f"{_PACKAGE}."):
        return module, name
    first = module.removeprefix(f"{_PACKAGE}.").removeprefix("transfer.")
    return PLACES.get(f"{first}.{name}", (module, name))


def loads_first_format(stream: Any, buffers: Iterable[Any]) -> Any:
    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            return super().find_class(*place_of_first_format(module, name))

    return Unpickler(io.BytesIO(stream), buffers=buffers).load()
