"""What a function returns for a batch: counted, cut and joined in its own kind."""

from __future__ import annotations

import contextlib
import itertools
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from ..common import notices
from ..common.kinds import instance_of
from .records import JoinedArray, array_of, tensor_from

_KINDS = (("numpy", "ndarray"), ("torch", "Tensor"), ("pandas", "DataFrame"), ("pandas", "Series"))


def _kind_of(rows: Any) -> str:
    if isinstance(rows, list | tuple):
        return "list"
    return (
        "dict"
        if isinstance(rows, Mapping)
        else next((kind for one, kind in _KINDS if instance_of(rows, one, kind)), "")
    )


def problem_with(rows: Any, count: int) -> str:
    """Empty if `rows` has a row for each of `count` items."""
    kind = _kind_of(rows)
    if kind == "dict" and rows:
        found = ((key, problem_with(one, count)) for key, one in rows.items())
        return next((f"{problem} under {key!r}" for key, problem in found if problem), "")
    if (
        isinstance(rows, tuple)
        and len(rows) > 1
        and all(_kind_of(one) and not problem_with(one, count) for one in rows)
    ):
        return "a tuple of columns, in place of a dict of them,"
    if kind in ("", "dict") or getattr(rows, "ndim", 1) == 0:
        return f"a {type(rows).__name__} that has no rows"
    return "" if len(rows) == count else f"{len(rows)} row{'s' * (len(rows) != 1)}"


def plain(rows: Any) -> Any:
    """A tokenizer's or a model's output is a dictionary of a class of its own, and JAX's array is an array."""
    if isinstance(rows, Mapping):
        return {key: plain(one) for key, one in rows.items()}
    return sys.modules["numpy"].asarray(rows) if instance_of(rows, "jax", "Array") else rows


def cut(rows: Any, start: int, stop: int) -> Any:
    if type(rows) is dict:
        return {key: cut(one, start, stop) for key, one in rows.items()}
    return getattr(rows, "iloc", rows)[start:stop]


def one_by_one(rows: Any) -> list[Any]:
    if type(rows) is dict:
        return [dict(zip(rows, values, strict=True)) for values in zip(*map(one_by_one, rows.values()), strict=True)]
    return [row for _, row in rows.iterrows()] if _kind_of(rows) == "DataFrame" else list(rows)


def join(batches: Sequence[Any]) -> Any:
    """For `outcome.write`, which copies arrays straight into the memory that the ranks share."""
    kinds = set(map(_kind_of, batches))
    if len(kinds) == 1 and kinds != {"list"}:
        with contextlib.suppress(ValueError, TypeError):
            return _join_alike(kinds.pop(), batches)
    if not all(isinstance(one, list | tuple) for one in batches):
        notices.say("map's batches differ in their kinds, shapes or keys, so their rows are in a list")
    return list(itertools.chain.from_iterable(map(one_by_one, batches)))


def _join_alike(kind: str, batches: Sequence[Any]) -> Any:
    first = batches[0]
    if kind == "dict":
        if any(one.keys() != first.keys() for one in batches):
            raise ValueError
        return {key: join([one[key] for one in batches]) for key in first}
    if kind in ("DataFrame", "Series"):
        return sys.modules["pandas"].concat(batches)
    if any(one.shape[1:] != first.shape[1:] for one in batches):
        raise ValueError
    is_uniform = all(one.dtype == first.dtype for one in batches)
    if kind == "Tensor":
        return (
            tensor_from(JoinedArray(list(map(array_of, batches))), first.dtype)
            if is_uniform
            else sys.modules["torch"].cat(batches)
        )
    numpy = sys.modules["numpy"]
    if is_uniform and not first.dtype.hasobject and all(type(one) is numpy.ndarray for one in batches):
        return JoinedArray(batches)
    return (numpy.ma if any(hasattr(one, "mask") for one in batches) else numpy).concatenate(batches)
