"""Pickles a model for helpers: all that it holds, without its tensors, and the variables that its code reads."""

from __future__ import annotations

import collections
import io
import logging
import pickle
import sys
import weakref
from collections.abc import Iterator, Sequence
from types import CodeType, FunctionType, ModuleType
from typing import Any, NoReturn

import torch
from torch import Tensor

from ...common.installed import is_users_module
from ...common.kinds import has_class_named, instance_of
from ...transfer import rebuild
from ...transfer.names import names_in
from ...transfer.pickler import Pickler, lookup
from ..errors import Unshared, describe
from ..layouts import NUMBER, Filler, Layout
from ..transport import memory
from . import compiled
from .watch import ModelVariable, has_hidden_state

_MOST_OBJECTS = 2_000_000
_LARGEST_BYTES = 256 << 20
_UNCHANGING = (str, bytes, bool, type(None), tuple)


class Missing:
    """Stands in a helper for what could not be sent, such as a trainer or a file. A call that uses it runs whole."""

    uses: list[str] = []
    """What has been used, since the model's code may catch the error."""

    def __init__(self, what: str) -> None:
        object.__setattr__(self, "what", what)

    def _refuse(self, *_: Any, **_options: Any) -> NoReturn:
        Missing.uses.append(reason := f"it uses {object.__getattribute__(self, 'what')}")
        raise Unshared(reason, may_pass=True)

    __getattribute__ = __setattr__ = __call__ = __bool__ = __iter__ = __len__ = _refuse
    __getitem__ = __setitem__ = __enter__ = __exit__ = __contains__ = __repr__ = _refuse


class ModelPickler(Pickler):
    """Writes a row of pickles that share their objects, which `load` reads. It notes each object that it meets."""

    def __init__(self, follows_all_methods: bool) -> None:
        super().__init__(file := io.BytesIO())
        self._file, self._follows_all_methods = file, follows_all_methods
        self.numbers: list[int | float] = []
        self.tensors: list[Tensor] = []
        self.objects: dict[int, Any] = {}
        """The objects met that can change, by id."""
        self.variables: list[ModelVariable] = []
        self.namespaces: dict[int, Any] = {}
        """The imported classes and modules whose contents the model's code uses."""
        self.has_users_code = False
        self._places: dict[int, int] = {}
        self._functions: list[FunctionType] = []
        self._users_namespaces: list[Any] = []
        self._words: set[str] = {"forward"}
        self._sent: set[tuple[int, str]] = set()

    def pack(self, module: Any, code: Sequence[Any], patched: Sequence[tuple[Any, str]]) -> Layout:
        self.dump(module)
        self.dump(list(code))
        described, wanted = 0, list(patched)
        while True:
            tensors, described = self.tensors[described:], len(self.tensors)
            variables = [ModelVariable.now(*place) for place in [*wanted, *self._places_read()] if self._is_new(*place)]
            if not (tensors or variables or wanted):
                break
            self.dump(
                (
                    [(tensor, type(tensor), vars(tensor)) for tensor in tensors],
                    [tuple(variable) for variable in variables],
                )
            )
            self.variables += variables
            wanted = []
        self.dump(None)
        if self._file.tell() > _LARGEST_BYTES:
            raise Unshared("it holds or reads much data that is not in tensors")
        return Layout(self._file.getvalue(), tuple(self.numbers))

    def _is_new(self, owner: Any, name: str) -> bool:
        is_new = (id(owner), name) not in self._sent
        self._sent.add((id(owner), name))
        return is_new

    def persistent_id(self, value: Any) -> str | None:
        kind = type(value)
        if kind is int or kind is float:
            self.numbers.append(value)
            return NUMBER
        if issubclass(kind, Tensor) and memory.is_ordinary(value):
            if self._places.setdefault(id(value), len(self.tensors)) == len(self.tensors):
                self.tensors.append(value)
            return f"t{self._places[id(value)]}"
        # Only a helper meets a `Missing`, as it looks through its copy.
        if kind is Missing:
            return "missing"
        if kind not in _UNCHANGING and not issubclass(kind, type | ModuleType | Tensor):
            self.objects[id(value)] = value
            # A watch makes the object's dictionary, and some objects pickle differently once they have one.
            if kind.__dictoffset__:
                vars(value)
            if len(self.objects) + len(self.numbers) > _MOST_OBJECTS:
                raise Unshared("it holds or reads much data that is not in tensors")
        return None

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        # Each module has a dozen tables of hooks, which are nearly always empty.
        if kind is collections.OrderedDict and not value:
            return kind, ()
        self._note_what_runs(value)
        try:
            if issubclass(kind, Tensor):
                raise TypeError("it is sparse, sharded, quantised by torch or not initialised")
            if issubclass(kind, logging.Logger):
                raise TypeError("its level and handlers are the notebook's")
            if kind is weakref.ref and isinstance(value(), Tensor | torch.nn.Module):
                return weakref.ref, (value(),)
            if kind is torch.device or kind is torch.Generator:
                return NotImplemented
            if kind is CodeType:
                return _code_in_file, (*self.dispatch_table[kind](value), value.co_filename)
            if has_class_named(value, "OptimizedModule"):
                return compiled.reduce(value, self.objects)
            if issubclass(kind, torch.nn.Module):
                # A module's own pickling may leave out what its forward reads, as Lightning's does the trainer.
                return rebuild.blank, (kind,), vars(value), None, None, _fill_module
            reduced = super().reducer_override(value)
            if reduced is NotImplemented and not issubclass(kind, type | FunctionType):
                reduce = self.dispatch_table.get(kind)
                reduced = reduce(value) if reduce else _reduce_object(value)
        except RecursionError:
            raise
        except Exception as error:
            # A model often holds what its forward never uses, so only a call that uses the value is refused.
            self.objects.pop(id(value), None)
            return Missing, (f"a {kind.__name__} that cannot be sent ({describe(error)})",)
        return reduced

    def _note_what_runs(self, value: Any) -> None:
        kind = type(value)
        if kind is FunctionType and is_users_module(value.__globals__.get("__name__")):
            self._functions.append(value)
            self.has_users_code = True
        elif issubclass(kind, type):
            for cls in value.__mro__:
                self._note_namespace(cls, cls.__module__)
        elif issubclass(kind, ModuleType) and value.__name__ != "__main__":
            self._note_namespace(value, value.__name__)

    def _note_namespace(self, owner: Any, module: str) -> None:
        self.has_users_code |= is_users_module(module)
        if module == "__main__":
            self.objects[id(owner)] = owner
        elif id(owner) not in self.namespaces and module.partition(".")[0] not in ("builtins", "xeus_distributed"):
            self.namespaces[id(owner)] = owner
            if is_users_module(module):
                self._users_namespaces.append(owner)
            if isinstance(owner, type) and is_users_module(module):
                self._functions += [function for member in vars(owner).values() for function in _functions_in(member)]
            elif isinstance(owner, type) and module in sys.modules:
                self._note_namespace(sys.modules[module], module)
                self._note_namespace(torch.nn.functional, "torch")

    def _places_read(self) -> Iterator[tuple[Any, str]]:
        """The owner and name of each variable that the code met so far may read.

        A model's method that no code names, such as `fit`, is not followed, since it may read the whole data set.
        """
        while due := [function for function in self._functions if self._may_run(function)]:
            self._functions = [function for function in self._functions if function not in due]
            for function in due:
                names, owner = names_in(function.__code__), sys.modules[function.__globals__["__name__"]]
                self._words |= names.attributes | names.texts
                yield from (
                    (owner, name)
                    for name in (*names.now, *names.later, *sorted(names.stores | names.mentioned))
                    if not _is_special(name)
                )
        for owner in self._users_namespaces:
            yield from ((owner, name) for name, value in list(vars(owner).items()) if self._is_read(owner, name, value))

    def _is_read(self, owner: Any, name: str, value: Any) -> bool:
        if not isinstance(owner, type):
            return name in self._words and not _is_special(name)
        # A class's settings may be read by a computed name. A helper has imported its methods and an enum's members.
        is_setting = not hasattr(type(value), "__get__") and type(value) is not owner and not _is_special(name)
        return is_setting and (name in self._words or not name.startswith("_"))

    def _may_run(self, function: FunctionType) -> bool:
        owner, _, name = function.__code__.co_qualname.rpartition(".")
        cls = lookup(sys.modules["__main__"], owner) if function.__globals__ is rebuild.main_namespace() else None
        is_of_model = isinstance(cls, type) and issubclass(cls, torch.nn.Module)
        is_named = name in self._words or (_is_special(name) and name != "__init__")
        return self._follows_all_methods or is_named or not is_of_model


def _reduce_object(value: Any) -> Any:
    kind = type(value)
    base: Any = next(cls for cls in kind.__mro__ if cls.__module__ in ("builtins", "collections"))
    pickles_as_base = all(getattr(kind, name) is getattr(base, name) for name in ("__reduce_ex__", "__reduce__"))
    # Pickle would fill such a container through its own methods, before it has the attributes that they use.
    if base in (list, dict, set) and kind.__dictoffset__ and pickles_as_base:
        return rebuild.blank, (kind,), (base, base.copy(value), vars(value)), None, None, _fill_container
    try:
        return value.__reduce_ex__(5)
    except pickle.PicklingError:
        # A class may refuse only because its pickle would not last, as accelerate's wrapper for mixed precision does.
        if has_hidden_state(type(value)):
            raise
        return rebuild.blank, (type(value),), vars(value)


def _code_in_file(make: Any, arguments: tuple[Any, ...], filename: str) -> Any:
    """cloudpickle may leave the file's name out, and the notebook and its helpers know a line by that name."""
    return make(*arguments).replace(co_filename=filename)


def _fill_container(container: Any, state: tuple[Any, Any, dict[str, Any]]) -> None:
    base, items, attributes = state
    base.__init__(container, items)
    vars(container).update(attributes)


def _is_special(name: str) -> bool:
    return name.startswith("__") and name.endswith("__")


def _functions_in(member: Any) -> Iterator[FunctionType]:
    """The user's functions behind a class's member, which may be a property or have decorators."""
    if type(member) is FunctionType and is_users_module(member.__globals__.get("__name__")):
        yield member
    if type(member) in (FunctionType, property, staticmethod, classmethod):
        for inner in (getattr(member, "fget", None), getattr(member, "__wrapped__", None)):
            yield from _functions_in(inner)


def _fill_module(module: Any, state: dict[str, Any]) -> None:
    vars(module).update(state)
    # What `module.compile()` made is bound to the compiler's state in the notebook.
    vars(module).pop("_compiled_call_impl", None)
    if instance_of(module, "transformers.modeling_utils", "PreTrainedModel"):
        from ...transfer.frameworks.transformers import _register_outputs

        _register_outputs(module)


_as_imported: dict[tuple[Any, str], ModelVariable] = {}


def load(layout: Layout, tensors: list[Tensor]) -> tuple[Any, list[Any], list[ModelVariable]]:
    """In a helper: the module, the code that its arguments need, and the variables, which it assigns."""
    # A pickle names a library's function by its place, where an earlier model may have put the user's own.
    for variable in _as_imported.values():
        variable.assign()
    filler, variables = Filler(layout, tensors), list[ModelVariable]()
    module, code = filler.load(), filler.load()
    while (more := filler.load()) is not None:
        for tensor, kind, attributes in more[0]:
            tensor.__class__, tensor.__dict__ = kind, attributes
        variables += map(ModelVariable._make, more[1])
    for variable in variables:
        if variable.owner is not sys.modules["__main__"]:
            _as_imported.setdefault(variable[:2], ModelVariable.now(*variable[:2]))
        variable.assign()
    return module, code, variables
