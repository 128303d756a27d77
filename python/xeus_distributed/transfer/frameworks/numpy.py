"""Arrays that are views stay views, and a memory-mapped array is its file: it is opened again, not copied."""

from __future__ import annotations

import mmap
import os
import sys
import weakref
from typing import Any

from ... import _core
from .. import rebuild, sent_generators, temporary_files
from ..regions import LARGE, Block

_LARGEST_BASE_SENT = 64 << 20


def reduce(value: Any, pickler: Any) -> Any:
    numpy = sys.modules["numpy"]
    kind = type(value)
    if kind is not numpy.ndarray and (numpy_random := sys.modules.get("numpy.random")) is not None:
        if issubclass(kind, (numpy_random.BitGenerator, numpy_random.RandomState, numpy_random.SeedSequence)):
            return sent_generators.reduce(value, pickler)
        if kind is numpy_random.Generator:
            # NumPy 1 pickles only the state, and the bit generator would not be seen.
            return kind, (value.bit_generator,)
    if (
        kind is not numpy.memmap
        and getattr(kind, "__reduce__", None) is numpy.ndarray.__reduce__
        and kind.__dictoffset__
    ):
        # NumPy's own pickling drops a subclass's attributes.
        return numpy.ndarray.view, (value.view(numpy.ndarray), kind), vars(value), None, None, _restore
    if kind not in (numpy.ndarray, numpy.memmap) or value.dtype.hasobject or not value.nbytes:
        return NotImplemented
    base = _base_of(value)
    if _is_its_file(base):
        if base is value and not (pickler.to_notebook and temporary_files.may_vanish(os.fspath(value.filename))):
            mode, order = "r" if value.mode == "r" else "r+", "F" if value.flags.fnc else "C"
            return _open_file, (value.filename, value.dtype, mode, value.offset, value.shape, order)
        # A rank's file may be a temporary one, which ends with it.
        if not pickler.to_notebook:
            return _as_view(value, base, bounds_of(base)[0])
    if type(buffer := getattr(base.base, "obj", None)) is bytearray and pickler.is_a_global(buffer):
        return _as_view(value, buffer, _address(numpy.frombuffer(buffer, "u1")))
    # A group's later cell may send the base, or another view of it.
    is_linked = pickler.for_group and base is not value and base.flags.forc and type(base) is numpy.ndarray
    if is_linked and (base.nbytes <= _LARGEST_BASE_SENT or pickler.is_known(base)) and not base.dtype.hasobject:
        return _as_view(value, base, bounds_of(base)[0])
    start, end = bounds_of(value)
    pickler.findings.regions.append((start, end, value))
    pickler.findings.bases.append(base)
    if (block := pickler.shared_blocks.around(start, end)) is not None:
        return _as_view(value, block, block.start)
    # A view such as a sliding window repeats its elements, so its memory is smaller than a copy.
    if end - start < value.nbytes:
        return _as_view(value, Block(start, end, [value]), start)
    if kind is numpy.ndarray and value.flags.forc:
        return NotImplemented
    if pickler.only_findings:
        pickler.findings.size += value.nbytes
        return rebuild.same, (value.dtype, numpy.ndarray)
    if value.nbytes >= LARGE and not value.flags.forc:
        _core.require_memory(value.nbytes if pickler.for_digest else 2 * value.nbytes)
    whole = numpy.ascontiguousarray(value)
    return _rebuild_view, (
        Block(*bounds_of(whole), [whole]),
        0,
        whole.shape,
        whole.strides,
        whole.dtype,
        value.flags.writeable,
    )


def _open_file(path: Any, *layout: Any) -> Any:
    import numpy

    temporary_files.note_as_senders(os.fspath(path))
    return numpy.memmap(path, *layout)


def _restore(array: Any, attributes: dict[str, Any]) -> None:
    vars(array).update(attributes)


def _base_of(array: Any) -> Any:
    while isinstance(array.base, sys.modules["numpy"].ndarray):
        array = array.base
    return array


def _is_its_file(array: Any) -> bool:
    # Mode "c" may hold changes that the file does not.
    is_mapped = isinstance(array, sys.modules["numpy"].memmap) and isinstance(array.base, mmap.mmap)
    return is_mapped and array.mode != "c" and bool(array.filename) and os.path.exists(array.filename)


def _address(array: Any) -> int:
    return array.__array_interface__["data"][0]


def bounds_of(array: Any) -> tuple[int, int]:
    reaches = [(length - 1) * stride for length, stride in zip(array.shape, array.strides, strict=True)]
    first = _address(array)
    start = first + sum(min(reach, 0) for reach in reaches)
    end = first + sum(max(reach, 0) for reach in reaches) + array.itemsize
    return start, end


def _as_view(array: Any, memory: Any, start: int) -> Any:
    return _rebuild_view, (
        memory,
        _address(array) - start,
        array.shape,
        array.strides,
        array.dtype,
        array.flags.writeable,
    )


def _rebuild_view(memory: Any, offset: int, shape: Any, strides: Any, dtype: Any, is_writable: bool) -> Any:
    import numpy

    view = numpy.ndarray(shape, dtype, memory, offset, strides)
    if not is_writable:
        view.flags.writeable = False
    # A slice of a mapped file has to be a memmap too, or it would lack flush().
    if isinstance(memory, numpy.memmap):
        view = view.view(numpy.memmap)
        view.__array_finalize__(memory)
    # The finalizer keeps `memory` alive as long as the view, since a group's next cell may point at that array.
    # The view itself refers only to the memory's first owner.
    if isinstance(memory, numpy.ndarray):
        weakref.finalize(view, id, memory)
    return view
