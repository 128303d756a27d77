"""A map's items: by position, whatever holds them, and each with a digest that is the same in every process."""

from __future__ import annotations

import array
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from typing import Any

from .. import _core
from ..common.kinds import instance_of
from ..transfer.fingerprints import exact

UNKNOWN = 0
"""The digest of an item that cannot be read in full, and so never counts as unchanged."""


class Items:
    """The items of one map. It holds the user's own container, and copies only the batches that it hands out."""

    def __init__(self, items: Any) -> None:
        kind = type(items).__name__
        if isinstance(items, str | bytes | Mapping | Set) or not (
            hasattr(items, "__len__") and hasattr(items, "__getitem__")
        ):
            is_iterable = isinstance(items, Iterable) and not isinstance(items, str | bytes)
            advice = "; make a list of it first, in the same order on every rank" if is_iterable else ""
            raise TypeError(f"map takes a sequence, array, tensor, DataFrame, Series or Dataset, not a {kind}{advice}")
        self._items, self.count = items, len(items)
        self._reader = exact.ExactReader(keeps_code_inside=True)
        self._is_pandas = instance_of(items, "pandas", "DataFrame") or instance_of(items, "pandas", "Series")
        self._is_dataset = instance_of(items, "datasets", "Dataset")
        self._by_position = items.iloc if self._is_pandas else items
        self._has_slices = isinstance(items, list | tuple | range) or hasattr(items, "shape")

    def one(self, position: int) -> Any:
        if instance_of(self._items, "pandas", "DataFrame") and self._items.dtypes.nunique() > 1:
            # pandas would turn a row's whole numbers into floats, which cannot hold a long id.
            return self._by_position[position : position + 1].astype(object).iloc[0]
        return self._by_position[position]

    def part(self, start: int, stop: int) -> Any:
        """The items of one batch. An array's slice is copied, so that a call which changes it can be tried again."""
        if not self._has_slices:
            return list(map(self.one, range(start, stop)))
        part = self._by_position[start:stop]
        if instance_of(part, "torch", "Tensor"):
            return part.clone()
        return part.copy() if self._is_pandas or instance_of(part, "numpy", "ndarray") else part

    def have_changed(self, start: int, digests: array.array[int]) -> bool:
        """Whether a call has changed the objects in a list, which `part` does not copy."""
        is_list = isinstance(self._items, list | tuple)
        return is_list and list(map(self._digest_of, self._items[start : start + len(digests)])) != list(digests)

    def digests(self) -> array.array[int]:
        return array.array("Q", map(self._digest_of, self._contents()))

    def inputs(self) -> list[exact.Input]:
        """The user's classes and globals that the items lead to, once `digests` has read them."""
        return list(self._reader.inputs)

    def labels(self) -> Any:
        """The index of a frame or series of pandas, and otherwise None."""
        return self._items.index if self._is_pandas else None

    def _digest_of(self, item: Any) -> int:
        if item is _Unreadable:
            return UNKNOWN
        if (data := exact.as_plain_data(item)) is not None:
            return _core.hash_bytes(data)
        contents, is_complete = self._reader.digest_of(item)
        self._reader.forget_values()
        return _core.hash_bytes(contents) if is_complete else UNKNOWN

    def _contents(self) -> Iterator[Any]:
        """What is digested for each item. It includes a row's label, since a function's result may have that too."""
        items = self._items
        if instance_of(items, "pandas", "DataFrame"):
            columns = self._digest_of([*map(str, items.columns), *_categories_in(items.dtypes)])
            return ((columns, row) for row in items.itertuples(name=None))
        if self._is_pandas and (categories := _categories_in([items.dtype])):
            form = self._digest_of(categories)
            return ((form, row) for row in items.items())
        if self._is_pandas:
            return iter(items.items())
        if instance_of(items, "polars", "DataFrame"):
            columns = self._digest_of(list(items.columns))
            return ((columns, row) for row in items.iter_rows())
        if self._is_dataset:
            rows = (row for table in items.with_format("arrow").iter(1000) for row in table.to_pylist())
            if items.format["type"] is None and items.format["columns"] == items.column_names:
                return rows
            # A format or a transform changes what the function gets.
            form = self._digest_of(items.format)
            return ((form, row) if form else _Unreadable for row in rows)
        if instance_of(items, "torch", "Tensor"):
            torch, kind = sys.modules["torch"], f"{items.dtype}{items.shape[1:]}"
            return _rows_of(
                kind, (block.cpu().contiguous().view(torch.uint8).numpy() for block in _blocks_of(items.detach()))
            )
        if instance_of(items, "numpy", "ndarray") and not items.dtype.hasobject and not hasattr(items, "mask"):
            contiguous = sys.modules["numpy"].ascontiguousarray
            return _rows_of(
                f"{items.dtype}{items.shape[1:]}", (contiguous(block).view("u1") for block in _blocks_of(items))
            )
        if isinstance(items, Sequence) or hasattr(items, "dtype"):
            return iter(items)
        # Reading each item of a torch Dataset may load a file or draw random numbers, so the whole stands for them.
        whole = self._digest_of(items)
        return ((whole, position) if whole else _Unreadable for position in range(self.count))


class _Unreadable:
    """Stands for an item that cannot be read in full."""


def _categories_in(dtypes: Iterable[Any]) -> list[Any]:
    """A categorical value's code and order come from the other categories."""
    return [
        (list(dtype.categories), dtype.ordered) for dtype in dtypes if instance_of(dtype, "pandas", "CategoricalDtype")
    ]


def _blocks_of(rows: Any) -> Iterator[Any]:
    size = max(1, (16 << 20) // max(1, rows[:1].nbytes))
    return (
        rows[start : start + size].reshape(len(rows[start : start + size]), -1) for start in range(0, len(rows), size)
    )


def _rows_of(kind: str, blocks: Iterable[Any]) -> Iterator[Any]:
    return ((kind, _core.hash_bytes(row)) for block in blocks for row in block)
