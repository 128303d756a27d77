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

_OF_PANDAS = ("pandas.DataFrame", "pandas.Series")
_OF_POLARS = ("polars.DataFrame", "polars.Series")
_KINDS = ("numpy.ndarray", "torch.Tensor", *_OF_PANDAS, *_OF_POLARS)
_NO_LABELS = "<rows of one batch>"
"""The name of an index that only counts the rows of its batch. The name stays through cutting and storing."""


def _kind_of(rows: Any) -> str:
    if isinstance(rows, list | tuple):
        return "list"
    if isinstance(rows, Mapping):
        return "dict"
    return next((kind for kind in _KINDS if instance_of(rows, *kind.split("."))), "")


def problem_with(rows: Any, count: int) -> str:
    """Empty if `rows` has a row for each of `count` items."""
    kind = _kind_of(rows)
    if kind == "dict" and rows:
        problems = ((key, problem_with(column, count)) for key, column in rows.items())
        return next((f"{problem} under {key!r}" for key, problem in problems if problem), "")
    if (
        isinstance(rows, tuple)
        and len(rows) > 1
        and all(_kind_of(column) and not problem_with(column, count) for column in rows)
    ):
        return "a tuple of columns, in place of a dict of them,"
    if kind in ("", "dict") or getattr(rows, "ndim", 1) == 0:
        return f"a {type(rows).__name__} that has no rows"
    return "" if len(rows) == count else f"{len(rows)} row{'' if len(rows) == 1 else 's'}"


def plain(rows: Any) -> Any:
    """Turns a mapping, such as a tokenizer's output, into a dict, and JAX's array into NumPy's.

    It also marks a pandas index that only counts the batch's rows.
    """
    if isinstance(rows, Mapping):
        return {key: plain(column) for key, column in rows.items()}
    if _kind_of(rows) in _OF_PANDAS and _only_counts(rows.index):
        return rows.rename_axis(_NO_LABELS)
    return sys.modules["numpy"].asarray(rows) if instance_of(rows, "jax", "Array") else rows


def _only_counts(index: Any) -> bool:
    return instance_of(index, "pandas", "RangeIndex") and (index.start, index.step, index.name) == (0, 1, None)


def with_labels(batches: Sequence[Any], spans: Sequence[range], labels: Any) -> Sequence[Any]:
    """Gives frames that each count their rows from 0 the items' `labels`, or else the items' positions."""
    if batches and all(type(batch) is dict and batch.keys() == batches[0].keys() for batch in batches):
        columns = {key: with_labels([batch[key] for batch in batches], spans, labels) for key in batches[0]}
        return [{key: column[at] for key, column in columns.items()} for at in range(len(batches))]
    are_bare = [_kind_of(batch) in _OF_PANDAS and batch.index.name == _NO_LABELS for batch in batches]
    if not any(are_bare):
        return batches
    if not all(are_bare):
        # The function keeps labels, and some happen to be 0, 1, 2 and so on.
        return [batch.rename_axis(None) if is_bare else batch for batch, is_bare in zip(batches, are_bare, strict=True)]
    labels = sys.modules["pandas"].RangeIndex(spans[-1].stop) if labels is None else labels
    return [batch.set_axis(labels[span.start : span.stop]) for batch, span in zip(batches, spans, strict=True)]


def cut(rows: Any, start: int, stop: int) -> Any:
    if type(rows) is dict:
        return {key: cut(column, start, stop) for key, column in rows.items()}
    return getattr(rows, "iloc", rows)[start:stop]


def one_by_one(rows: Any) -> list[Any]:
    if type(rows) is dict:
        return [dict(zip(rows, values, strict=True)) for values in zip(*map(one_by_one, rows.values()), strict=True)]
    if _kind_of(rows) == "polars.DataFrame":
        return list(rows.iter_rows(named=True))
    return [row for _, row in rows.iterrows()] if _kind_of(rows) == "pandas.DataFrame" else list(rows)


def join(batches: Sequence[Any]) -> Any:
    """Joins the batches into one result, which is only fit for `records.encode`.

    Arrays are joined as they are pickled, so that they are copied straight into the memory that the ranks share.
    """
    kinds = set(map(_kind_of, batches))
    if len(kinds) == 1 and kinds != {"list"}:
        with contextlib.suppress(ValueError, TypeError):
            return _join_alike(kinds.pop(), batches)
    if not all(isinstance(batch, list | tuple) for batch in batches):
        notices.say("map's batches differ in their kinds, shapes or keys, so their rows are in a list")
    return list(itertools.chain.from_iterable(map(one_by_one, batches)))


def _join_polars(batches: Sequence[Any]) -> Any:
    """Joins with relaxed types, since a batch of only nulls or only integers has another type than the rest."""
    polars, is_series = sys.modules["polars"], _kind_of(batches[0]) == "polars.Series"
    try:
        frame = polars.concat([batch.to_frame() if is_series else batch for batch in batches], how="vertical_relaxed")
    except polars.exceptions.PolarsError as error:
        raise ValueError from error
    return frame.to_series() if is_series else frame


def _join_alike(kind: str, batches: Sequence[Any]) -> Any:
    first = batches[0]
    if kind == "dict":
        if any(batch.keys() != first.keys() for batch in batches):
            raise ValueError
        return {key: join([batch[key] for batch in batches]) for key in first}
    if kind in _OF_PANDAS:
        return sys.modules["pandas"].concat(batches)
    if kind in _OF_POLARS:
        return _join_polars(batches)
    if any(batch.shape[1:] != first.shape[1:] for batch in batches):
        raise ValueError
    is_uniform = all(batch.dtype == first.dtype for batch in batches)
    if kind == "torch.Tensor":
        return (
            tensor_from(JoinedArray(list(map(array_of, batches))), first.dtype)
            if is_uniform
            else sys.modules["torch"].cat(batches)
        )
    numpy = sys.modules["numpy"]
    if is_uniform and not first.dtype.hasobject and all(type(batch) is numpy.ndarray for batch in batches):
        return JoinedArray(batches)
    return (numpy.ma if any(hasattr(batch, "mask") for batch in batches) else numpy).concatenate(batches)
