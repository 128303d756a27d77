"""Digests of all that decides what a function returns. Nothing is sampled."""

from __future__ import annotations

import collections
import contextlib
import functools
import gc
import io
import marshal
import os
import re
import sys
import weakref
from collections.abc import Iterable, Mapping
from types import BuiltinFunctionType, CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from ...common.installed import is_installed_file, is_users_module
from ...common.kinds import instance_of, is_lock
from .. import sources
from ..computed import LOOKING_UP
from ..loans import borrowing
from ..names import names_in
from ..references import SCALARS
from ..sent_generators import is_generator
from . import source_files
from .values import Reader, joined, name_of, of_buffer

CODE = "the code of "
"""The start of the label of a function's code."""
_CONTAINERS = frozenset({list, tuple, dict, set, frozenset})
_PLAIN = SCALARS | _CONTAINERS
_ADDRESSES = range(1 << 44, 1 << 48, 8)
_FEW_ITEMS = 16
_ITEMS_AT_ONCE = 10_000
_BYTES_AT_ONCE = 16 << 20


class Input(NamedTuple):
    """A variable, class or piece of code that a function depends on."""

    label: str
    """Words for a message, such as "`model`"."""
    value: Any


class Digest(NamedTuple):
    contents: bytes
    is_complete: bool


class Reading(NamedTuple):
    """What has been found in all the inputs of one function."""

    digests: dict[str, Digest]
    """By label, a digest of each input of a function, in the order in which they were reached."""
    generators: dict[str, Any]
    """The random generators in the inputs, by the input's label and their place in it."""


def of_function(function: Any, more: Iterable[Input] = ()) -> Reading:
    return _read_with(ExactReader(keeps_code_inside=False), function, more)


def generators_of(function: Any, more: Iterable[Input] = ()) -> dict[str, Any]:
    """The same generators as `of_function` finds, without reading any weights."""
    return _read_with(_ReaderWithoutNumbers(keeps_code_inside=False), function, more).generators


def _read_with(reader: ExactReader, function: Any, more: Iterable[Input]) -> Reading:
    generators: dict[str, Any] = {}
    reader.take_apart(function)
    reader.inputs += more
    found: dict[str, list[Digest]] = {}
    # Reading one input may add others.
    for label, value in reader.inputs:
        found.setdefault(label, []).append(reader.digest_of(value))
        generators.update(
            (f"{label} {len(found[label])}.{index}", generator) for index, generator in enumerate(reader.generators)
        )
        reader.generators.clear()
    # Training leaves gradients behind that a loaded model lacks, so they count only where code may read them.
    if "grad" in reader.attributes and (gradients := list(reader.gradients)):
        found["a tensor's `.grad`"] = [reader.digest_of(gradients)]
    digests = {
        label: Digest(joined(digest.contents for digest in alike), all(digest.is_complete for digest in alike))
        for label, alike in found.items()
    }
    return Reading(digests, generators)


def as_plain_data(value: Any) -> bytes | None:
    """The value's bytes if it has only Python's own types, for which this is twenty times quicker than a reader."""
    kind = type(value)
    if kind in SCALARS:
        return marshal.dumps(value, 2)
    if kind not in _CONTAINERS:
        return None
    level = gc.get_referents(value)
    if SCALARS.issuperset(map(type, level)):
        return marshal.dumps(value, 2)
    if not _PLAIN.issuperset(map(type, level)):
        return None
    try:
        data = marshal.dumps(value, 2)
    except ValueError:
        return None
    # marshal has refused any cycle. But it takes an array for its bare memory, without a shape and with its pointers.
    while level := gc.get_referents(*level):
        if not _PLAIN.issuperset(map(type, level)):
            return None
    return data


class ExactReader(Reader):
    """Reads values whole. The user's classes, code and globals that a value leads to are put into `inputs` instead."""

    def __init__(self, keeps_code_inside: bool) -> None:
        """With `keeps_code_inside`, a digest has a function's code and closure, and a mapped array's data."""
        super().__init__(samples_weights=False, with_traces_of_use=True)
        self._keeps_code_inside = keeps_code_inside
        self.inputs: list[Input] = []
        self.attributes: set[str] = set()
        """The attributes that the user's code names."""
        self.gradients: list[Any] = []
        self.generators: list[Any] = []
        self._names_of_inputs: dict[tuple[str, int], tuple[Any, bytes]] = {}
        self._ordinary_kinds: set[type] = set()
        """The classes that have turned out to need no rule of their own. A data set has a million objects of one."""
        self._uses_of_labels: collections.Counter[str] = collections.Counter()

    def digest_of(self, value: Any) -> Digest:
        self.is_complete, self.weights = True, []
        contents = self.read(value)
        return Digest(contents + joined(self.weights), self.is_complete)

    def forget_values(self) -> None:
        self._known.clear()
        self.gradients.clear()
        self.generators.clear()

    def take_apart(self, function: Any) -> None:
        """Makes inputs of a callable's parts, so that its own name is in no digest."""
        while type(function) in (functools.partial, MethodType):
            if type(function) is MethodType:
                self.inputs.append(Input("the method's object", function.__self__))
                function = function.__func__
            else:
                self.inputs += (Input(f"argument {index + 1}", value) for index, value in enumerate(function.args))
                self.inputs += (Input(f"`{name}=`", value) for name, value in function.keywords.items())
                function = function.func
        if type(function) is FunctionType and not _is_librarys(function):
            self._add_code_and_closure(function)
            self.inputs.append(Input("the function's defaults", _settings_of(function)))
        else:
            self.inputs.append(Input("the function", function))

    def _add(self, label: str, owner: Any, value: Any) -> bytes:
        """Adds an input once for each owner. Returns a name that tells it from other inputs with the same label."""
        if (label, id(owner)) not in self._names_of_inputs:
            self._uses_of_labels[label] += 1
            # The owner is kept, so that no other object can get its id.
            self._names_of_inputs[label, id(owner)] = owner, f"{label} {self._uses_of_labels[label]}".encode()
            self.inputs.append(Input(label, value))
        return self._names_of_inputs[label, id(owner)][1]

    def _parts_of(self, value: Any) -> Iterable[bytes]:
        kind = type(value)
        if kind in self._ordinary_kinds:
            return self._of_reduced(value)
        if kind in (list, tuple) and len(value) > _ITEMS_AT_ONCE:
            return [self.read(value[start : start + _ITEMS_AT_ONCE]) for start in range(0, len(value), _ITEMS_AT_ONCE)]
        if kind in _CONTAINERS and len(value) > _FEW_ITEMS and (data := as_plain_data(value)) is not None:
            return [of_buffer(data)]
        if kind in (list, tuple):
            return map(self.read, value)
        if kind is dict:
            return self._of_mapping(value)
        if kind is set:
            return sorted(map(self.read, value))
        if kind is CellType:
            with contextlib.suppress(ValueError):
                return [self.read(value.cell_contents)]
            return []
        if kind is MethodType:
            return [self.read(value.__func__), self.read(value.__self__)]
        if kind is BuiltinFunctionType:
            return [self.read(value.__qualname__), self.read(value.__self__)]
        if issubclass(kind, ModuleType):
            return self._of_module(value)
        if issubclass(kind, weakref.ref):
            return [self.read(value())]
        # No result can come from a lock, or from a file that is only written to.
        if is_lock(value) or (issubclass(kind, io.IOBase) and (value.closed or not value.readable())):
            return []
        if instance_of(value, "numpy", "generic") and not value.dtype.hasobject:
            return [_name_of_dtype(value.dtype), value.tobytes()]
        if instance_of(value, "numpy", "ndarray") and kind in ((numpy := sys.modules["numpy"]).ndarray, numpy.memmap):
            return self._of_array(value)
        return super()._parts_of(value)

    def _of_reduced(self, value: Any) -> list[bytes]:
        if type(value) not in self._ordinary_kinds:
            if instance_of(value, "numpy.random", "Generator"):
                # NumPy 1 pickles only the state, and the bit generator would not be seen.
                self.generators.append(value.bit_generator)
            elif is_generator(value):
                self.generators.append(value)
            else:
                self._ordinary_kinds.add(type(value))
        return super()._of_reduced(value)

    def _of_mapping(self, mapping: Mapping[Any, Any]) -> list[bytes]:
        """Reads the items in their order, since code can depend on it, as `list(labels)` does."""
        return [self.read(key) + self.read(item) for key, item in list(mapping.items())]

    def _lasting_state(self, value: Any, state: dict[Any, Any]) -> dict[Any, Any]:
        named = sorted(state.items(), key=lambda pair: str(pair[0]))
        return {
            name: part
            for name, part in named
            if not (_is_kept_hash(name, part, value) or _is_kept_id(name, part, state))
        }

    def _of_module(self, module: ModuleType) -> list[bytes]:
        name = module.__name__
        if name == "__main__":
            self.is_complete = False
        elif is_users_module(name):
            for attribute in sorted(vars(module)):
                if not attribute.startswith("__"):
                    self._add_global(vars(module), attribute)
        return [self.read(name)]

    def _add_global(self, home: dict[str, Any], name: str) -> None:
        module = home.get("__name__", "__main__")
        self._add(f"`{name}`" if module == "__main__" else f"`{module}.{name}`", home, home[name])

    def _of_class(self, cls: type) -> list[bytes]:
        is_users = is_users_module(cls.__module__)
        if not is_users and _is_importable(cls):
            return [name_of(cls)]
        # Python keeps its own notes on a class under names with two underscores, and none of those is a method.
        members = {
            name: member
            for name, member in sorted(vars(cls).items())
            if type(member) in (FunctionType, staticmethod, classmethod, property)
            or (is_users and (callable(member) or not name.startswith(("__", "_abc_"))))
        }
        return [self._add(f"the class `{cls.__qualname__}`", cls, [cls.__bases__, members])]

    def _of_function(self, function: FunctionType) -> list[bytes]:
        if _is_librarys(function):
            if _is_importable(function):
                return [self.read([function.__module__, function.__qualname__, []])]
        elif self._keeps_code_inside:
            self._add_globals_of(function)
        else:
            return [*self._add_code_and_closure(function), self.read(_settings_of(function))]
        return [self.read([function.__code__, function.__closure__, _settings_of(function)])]

    def _add_code_and_closure(self, function: FunctionType) -> list[bytes]:
        code = function.__code__
        names = [self._add(f"{CODE}`{code.co_qualname}`", code, code)]
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            names.append(self._add(f"`{name}`", cell, cell))
        self._add_globals_of(function)
        return names

    def _add_globals_of(self, function: FunctionType) -> None:
        code, home = function.__code__, function.__globals__
        names = names_in(code)
        self.attributes |= names.attributes
        wanted = [*names.now, *names.later, *sorted(names.mentioned)]
        if not LOOKING_UP.isdisjoint(names.attributes):
            starts = tuple(sources.computed_by(sources.find(code.co_filename), code.co_name, code.co_firstlineno))
            self.is_complete &= "" not in starts
            wanted += sorted(name for name in home if "" not in starts and name.startswith(starts))
        for name in filter(home.__contains__, wanted):
            self._add_global(home, name)
            # A library's module counts by its name, and by the settings in it that the code reads.
            settings = vars(home[name]) if issubclass(type(home[name]), ModuleType) else {}
            for attribute in sorted(names.attributes & settings.keys()):
                if type(settings[attribute]) in SCALARS:
                    self._add_global(settings, attribute)
        for name in sorted(names.imports):
            self._add_imported(name, home.get("__package__") or "")

    def _add_imported(self, name: str, package: str) -> None:
        """A module that a function imports as it runs may not be loaded yet, so its files count too."""
        for top in dict.fromkeys(module.partition(".")[0] for module in (name, package) if module):
            if (f"the files of `{top}`", id(None)) not in self._names_of_inputs and (found := source_files.of(top)):
                self._add(f"the files of `{top}`", None, found)
        for module in (name, f"{package}.{name}".rstrip(".")):
            if is_users_module(module):
                self._of_module(sys.modules[module])

    def _of_code(self, code: CodeType) -> list[bytes]:
        counts = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount
        return [*super()._of_code(code), code.co_exceptiontable, self.read(counts)]

    def _of_array(self, array: Any) -> list[bytes]:
        layout = [_name_of_dtype(array.dtype), marshal.dumps(array.shape, 2)]
        if array.dtype.hasobject:
            return [*layout, self.read(array.tolist())]
        # A mapped file may be larger than the memory, so it counts by its size and the time of its last change.
        if getattr(array, "filename", None) and array.mode != "c" and not self._keeps_code_inside:
            base, status = array, os.stat(array.filename)
            while type(base.base) is type(array):
                base = base.base
            start = array.offset + array.ctypes.data - base.ctypes.data
            place = [os.fspath(array.filename), status.st_size, status.st_mtime_ns, start, array.strides]
            return [*layout, self.read(place)]
        if array.nbytes <= _BYTES_AT_ONCE:
            return [*layout, of_buffer(array.tobytes())]
        rows = max(1, _BYTES_AT_ONCE // array[:1].nbytes)
        contiguous = sys.modules["numpy"].ascontiguousarray
        blocks = (contiguous(array[start : start + rows]) for start in range(0, len(array), rows))
        return [*layout, *(of_buffer(block.reshape(-1).view("u1")) for block in blocks)]

    def _of_tensor(self, tensor: Any) -> list[bytes]:
        torch, data = sys.modules["torch"], tensor.data
        if tensor.is_leaf and tensor.grad is not None:
            self.gradients.append(tensor.grad)
        # A quantised weight keeps its scales in attributes.
        parts = [f"{data.dtype}{tuple(data.shape)}".encode(), self.read(vars(tensor)) if vars(tensor) else b""]
        if hasattr(data, "__tensor_flatten__"):
            return [*parts, *(self.read(getattr(data, name)) for name in data.__tensor_flatten__()[0])]
        if data.layout is not torch.strided or not (data.is_cpu or data.is_cuda):
            return [*parts, *super()._of_tensor(data.cpu())]
        data = data.dequantize() if data.is_quantized else data.resolve_conj().resolve_neg()
        if not data.is_contiguous() or data.nbytes != data.untyped_storage().nbytes():
            data = data.clone(memory_format=torch.contiguous_format)
        return [*parts, marshal.dumps(borrowing.digest_of(data.untyped_storage()), 2)]


class _ReaderWithoutNumbers(ExactReader):
    """Skips the numbers in arrays and tensors, for a walk that only looks for generators."""

    def _of_array(self, array: Any) -> list[bytes]:
        return super()._of_array(array) if array.dtype.hasobject else []

    def _of_tensor(self, tensor: Any) -> list[bytes]:
        return [self.read(vars(tensor))]


def _settings_of(function: FunctionType) -> list[Any]:
    return [function.__defaults__, function.__kwdefaults__, vars(function)]


def _name_of_dtype(dtype: Any) -> bytes:
    return (repr(dtype) if dtype.names else dtype.str).encode()


def _is_librarys(function: FunctionType) -> bool:
    """Code that was generated, as sympy's and torch.fx's is, has no installed file, and counts as the user's."""
    file = function.__code__.co_filename
    return is_installed_file(file) or file.startswith("<frozen ")


def _is_importable(code: Any) -> bool:
    found = sys.modules.get(code.__module__)
    for name in code.__qualname__.split("."):
        found = getattr(found, name, None)
    return found is code and not is_users_module(code.__module__)


def _is_kept_id(name: Any, part: Any, state: dict[Any, Any]) -> bool:
    """Whether an attribute only keeps the `id()` of another, which differs between processes."""
    if type(part) is not int or "id" not in str(name):
        return False
    # A copy has the address from the process that pickled it, so there only a name such as `_words_id` can tell.
    is_named_after_a_part = (found := re.fullmatch("_(.+)_id", str(name))) is not None and found[1] in state
    return (is_named_after_a_part and part in _ADDRESSES) or part in map(id, state.values())


def _is_kept_hash(name: Any, part: Any, owner: Any) -> bool:
    """Whether an attribute only keeps `hash(owner)`, which differs between processes."""
    # The name is asked too, since an object may use its own serial number as its hash, and that number has to count.
    if type(part) is not int or "hash" not in str(name):
        return False
    try:
        return part == hash(owner)
    except Exception:
        # The user's `__hash__` may raise anything. Without a hash to compare with, the attribute counts as state.
        return False
