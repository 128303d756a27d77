"""Digests that are equal for equal values in any process, which neither a repr nor a pickle is."""

from __future__ import annotations

import collections
import contextlib
import copyreg
import hashlib
import marshal
import os
import pickle
import sys
from collections.abc import Iterable, Mapping
from types import (
    BuiltinFunctionType,
    CodeType,
    FunctionType,
    GetSetDescriptorType,
    MappingProxyType,
    MemberDescriptorType,
    MethodDescriptorType,
    ModuleType,
)
from typing import Any, NamedTuple

from ... import _core
from ...common.installed import is_users_module
from ...common.kinds import CachedFunction, has_class_named, instance_of
from ..names import names_in
from ..references import SCALARS

_MANY_ITEMS = 1000
_MOST_OBJECTS = 20_000
"""Reading an object takes tens of microseconds, so a longer container is sampled."""
_SAMPLED_WEIGHTS = 256
_COPIED_AT_ONCE = 1 << 22
_CHANGED_BY_USE = (
    ("random", "Random"),
    ("numpy.random", "Generator"),
    ("numpy.random", "RandomState"),
    ("torch", "Generator"),
    ("tokenizers", "Tokenizer"),
)


class Fingerprint(NamedTuple):
    """A value's digest, with the weights apart from the rest."""

    contents: bytes
    """The digest of everything but the numbers in models and in optimizers' state."""
    weights: bytes
    """The digest of the numbers in models and optimizers, which differ between two runs of an unseeded notebook."""
    is_complete: bool
    """False if a part of the value could not be read."""


def of(value: Any, *, samples_weights: bool = False, with_traces_of_use: bool = True) -> Fingerprint:
    reader = Reader(samples_weights, with_traces_of_use)
    contents = reader.read(value)
    return Fingerprint(contents, joined(reader.weights), reader.is_complete)


def are_same(one: Any, other: Any) -> bool:
    """Whether two values are equal. False also if they cannot be compared."""
    return one is other or ((found := of(one)).is_complete and found == of(other))


def joined(parts: Iterable[bytes]) -> bytes:
    return hashlib.blake2b(marshal.dumps(list(parts), 2), digest_size=16).digest()


def of_buffer(data: Any) -> bytes:
    return b"%d" % _core.hash_bytes(data)


def name_of(code: Any) -> bytes:
    return f"{code.__module__}.{code.__qualname__}".encode()


def is_passing(attribute: str) -> bool:
    """Whether the attribute says how an object was last used, or keeps a `hash()`, which differs between processes."""
    return attribute in ("training", "_iterator") or (attribute.startswith("_") and attribute.endswith("hash"))


def environment_names_in(code: CodeType) -> list[str]:
    """The texts in the code that may name environment variables."""
    texts = [constant for constant in code.co_consts if type(constant) is str and constant.isidentifier()]
    return texts if {"environ", "getenv"} & set(code.co_names) else []


class Reader:
    """Walks a value and computes its digest, which is the same in any process.

    Stored jobs and saves hold these digests, so what is read, and in which order, is part of the stored format.
    """

    def __init__(self, samples_weights: bool, with_traces_of_use: bool) -> None:
        self._samples_weights, self._with_traces_of_use = samples_weights, with_traces_of_use
        self.weights: list[bytes] = []
        self.is_complete = True
        self._is_in_model = False
        self._known: dict[int, tuple[Any, bytes]] = {}
        """Each value is kept beside its digest, so that no other value can get its id."""

    def read(self, value: Any) -> bytes:
        kind = type(value)
        if kind in SCALARS:
            return marshal.dumps(value, 2)
        if id(value) not in self._known:
            self._known[id(value)] = value, b"itself"
            was_in_model = self._is_in_model
            try:
                digest = joined([name_of(kind), *self._parts_of(value)])
            except Exception:
                # Reading runs the value's own code, which may raise anything. `is_complete` tells the caller.
                digest, self.is_complete = name_of(kind), False
            finally:
                self._is_in_model = was_in_model
            self._known[id(value)] = value, digest
        return self._known[id(value)][1]

    def _parts_of(self, value: Any) -> Iterable[bytes]:
        kind = type(value)
        if kind in (list, tuple, dict, set) and len(value) > _MANY_ITEMS:
            # marshal is far quicker, and takes only Python's own types.
            with contextlib.suppress(ValueError):
                return [of_buffer(marshal.dumps(value, 2))]
        if kind in (list, tuple, dict) and len(value) > _MOST_OBJECTS:
            self.is_complete = False
            items = list(value.items()) if kind is dict else value
            return [self.read([len(items), items[:: len(items) // _MOST_OBJECTS + 1]])]
        if kind in (list, tuple):
            return map(self.read, value)
        if kind in (set, frozenset):
            return sorted(map(self.read, value))
        if kind in (dict, MappingProxyType):
            return self._of_mapping(value)
        if kind in (bytearray, pickle.PickleBuffer):
            return [of_buffer(pickle.PickleBuffer(value).raw())]
        if issubclass(kind, ModuleType):
            names = vars(value) if is_users_module(value.__name__) and value.__name__ != "__main__" else {}
            return [
                self.read(value.__name__),
                *self._of_mapping({name: member for name, member in names.items() if name[:1] != "_"}),
            ]
        if issubclass(kind, type):
            return self._of_class(value)
        if kind is FunctionType:
            return self._of_function(value)
        if kind is CodeType:
            return self._of_code(value)
        if kind in (staticmethod, classmethod, CachedFunction):
            return [self.read(value.__wrapped__)]
        if kind is property:
            return [self.read([value.fget, value.fset])]
        if kind is BuiltinFunctionType or kind in (GetSetDescriptorType, MemberDescriptorType, MethodDescriptorType):
            return [self.read(value.__qualname__)]
        return self._of_object(value)

    def _of_mapping(self, mapping: Mapping[Any, Any]) -> list[bytes]:
        pairs = sorted(((self.read(key), item) for key, item in mapping.items()), key=lambda pair: pair[0])
        return [key + self.read(item) for key, item in pairs]

    def _of_class(self, cls: type) -> list[bytes]:
        if not is_users_module(cls.__module__):
            return [name_of(cls)]
        # Python and libraries keep caches and line numbers in a class, under names with underscores.
        members = {
            name: member
            for name, member in vars(cls).items()
            if type(member) is FunctionType or not name.startswith(("__", "_abc_"))
        }
        return [name_of(cls), self.read(cls.__bases__), *self._of_mapping(members)]

    def _of_function(self, function: FunctionType) -> list[bytes]:
        variables = []
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):
                variables.append(cell.cell_contents)
        home = function.__globals__
        module, code = home.get("__name__", ""), function.__code__
        if module == "__main__":
            # The globals of a notebook's function are values of their own.
            return [self.read([code, function.__defaults__, function.__kwdefaults__, variables])]
        if not is_users_module(module):
            return [self.read([module, code.co_qualname, variables])]
        used_globals = {name: home[name] for name in names_in(code).now + names_in(code).later if name in home}
        return [self.read([code, function.__defaults__, function.__kwdefaults__, variables, used_globals])]

    def _of_code(self, code: CodeType) -> list[bytes]:
        variables = self._environment_of(code)
        return [code.co_code, self.read([code.co_consts, code.co_names, code.co_varnames, variables])]

    def _environment_of(self, code: CodeType) -> list[str | None]:
        return list(map(os.environ.get, environment_names_in(code)))

    def _of_object(self, value: Any) -> list[bytes]:
        kind = type(value)
        if instance_of(value, "torch", "Tensor"):
            return self._of_tensor(value)
        if not self._with_traces_of_use and any(instance_of(value, *changing) for changing in _CHANGED_BY_USE):
            return []
        if has_class_named(value, "KerasSaveable"):
            # A Keras object's pickle is an archive with the time in it.
            self.weights += [self.read(variable.numpy()) for variable in value.variables]
            return [self.read([value.get_config(), getattr(value, "optimizer", None)])]
        if instance_of(value, "torch.optim", "Optimizer"):
            self._is_in_model = True
            self.weights.append(self.read(list(value.state.values())))
            return [self.read([kind, value.param_groups])]
        self._is_in_model |= instance_of(value, "torch.nn", "Module")
        return self._of_reduced(value)

    def _of_reduced(self, value: Any) -> list[bytes]:
        kind = type(value)
        try:
            reduce = copyreg.dispatch_table.get(kind)
            reduced = reduce(value) if reduce else value.__reduce_ex__(5)
        except Exception:
            self.is_complete = False
            reduced = self._of_unpicklable(value)
        if isinstance(reduced, str):
            return [self.read(reduced)]
        make, arguments, state, items, pairs = (*reduced, None, None, None)[:5]
        if type(state) is dict:
            state = self._lasting_state(value, state)
        pairs = list(pairs or ())
        contents = pairs if issubclass(kind, collections.OrderedDict) else dict(pairs)
        return [self.read([make, arguments, state, list(items or ()), contents])]

    def _of_unpicklable(self, value: Any) -> Any:
        """An object that refuses to be pickled still counts by its attributes, which may not be all of its state."""
        return type(value), (), vars(value)

    def _lasting_state(self, value: Any, state: dict[Any, Any]) -> dict[Any, Any]:
        return {name: part for name, part in state.items() if not is_passing(str(name))}

    def _of_tensor(self, tensor: Any) -> list[bytes]:
        torch = sys.modules["torch"]
        shape = self.read([tuple(tensor.shape), str(tensor.dtype), tensor.requires_grad])
        is_weight = self._is_in_model or tensor.requires_grad or isinstance(tensor, torch.nn.Parameter)
        numbers = tensor.detach()
        if numbers.layout != torch.strided:
            numbers = numbers.to_sparse_coo().coalesce()
            numbers = torch.cat([numbers.indices().flatten().double(), numbers.values().flatten().double()])
        numbers = numbers.reshape(-1)[: _SAMPLED_WEIGHTS if is_weight and self._samples_weights else None]
        parts = (
            chunk.to("cpu", memory_format=torch.contiguous_format, copy=True)
            for chunk in numbers.split(_COPIED_AT_ONCE)
            if chunk.numel()
        )
        # A subclass that only wraps other tensors has no memory of its own, and raises when asked for an array.
        digest = joined(of_buffer(part.view(torch.uint8).numpy()) for part in parts)
        if not is_weight:
            return [shape, digest]
        self.weights.append(digest)
        return [shape]
