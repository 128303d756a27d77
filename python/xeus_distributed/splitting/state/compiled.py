"""Sends what `torch.compile` made of a module, whose compiler has a state that changes with every compilation."""

from __future__ import annotations

import functools
import pickle
import weakref
from typing import Any

import cloudpickle
import torch

_OF_ANY_MODULE = vars(torch.nn.Module()).keys()
_compilers: weakref.WeakKeyDictionary[Any, bytes] = weakref.WeakKeyDictionary()


def reduce(wrapper: Any, watched: dict[int, Any]) -> Any:
    """Pickles a compiled module with its hooks, which the wrapper's own pickling would leave out."""
    if wrapper.dynamo_ctx not in _compilers:
        _compilers[wrapper.dynamo_ctx] = cloudpickle.dumps(wrapper.dynamo_ctx)
    watched[id(vars(wrapper))] = vars(wrapper)
    state = {name: value for name, value in vars(wrapper).items() if name in _OF_ANY_MODULE}
    return _wrap, (type(wrapper), wrapper._orig_mod, _compilers[wrapper.dynamo_ctx]), state, None, None, _fill


@functools.cache
def _compiler_from(data: bytes) -> Any:
    """A model that is loaded again keeps its compiler, and so its compiled code."""
    return pickle.loads(data)


def _wrap(kind: Any, module: Any, compiler: bytes) -> Any:
    return kind(module, _compiler_from(compiler))


def _fill(wrapper: Any, state: dict[str, Any]) -> None:
    vars(wrapper).update(state)
