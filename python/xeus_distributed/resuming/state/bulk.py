"""Values that are read and put back as a whole: numbers, long lists of plain data, generators and compiled objects."""

from __future__ import annotations

import bisect
import copy
import gc
import io
import itertools
import operator
import pickle
import sys
import warnings
from collections.abc import Iterable
from typing import Any, NamedTuple

from ... import _core
from ...common.kinds import instance_of
from ...transfer import sent_generators
from ...transfer.fingerprints import exact, storage_digests
from ...transfer.references import SCALARS
from .guarded import shared_bytes_of
from .kinds import CONTAINERS, MANY, Sorter

_DEPTH_OF_ITERATORS = 4
_BUFFERS = (io.BytesIO, io.StringIO)


class Digest(NamedTuple):
    contents: Any
    is_data: bool
    """Whether an equal value has the same digest in a later run, so that a difference means other data."""


class _ArrayNoticingReader(exact.ExactReader):
    has_read_array = False

    def _of_array(self, array: Any) -> list[bytes]:
        self.has_read_array = True
        return super()._of_array(array)


def is_storage(value: Any) -> bool:
    return instance_of(value, "torch", "UntypedStorage")


def is_array(value: Any) -> bool:
    return instance_of(value, "numpy", "ndarray")


def digest_if_long_and_plain(value: Any) -> Digest | None:
    if type(value) in (dict, list, tuple, set) and len(value) > MANY and (data := exact.as_plain_data(value)):
        return Digest(_core.hash_bytes(data), True)
    return None


def digest_of(value: Any) -> Digest | None:
    """None for what cannot be read, and for a file that is mapped only for reading, which may be of any size."""
    if is_storage(value):
        return Digest(storage_digests.of(value), True)
    if instance_of(value, "numpy", "memmap") and not value.flags.writeable:
        return None
    if (shared := shared_bytes_of(value)) is not None:
        return Digest(_core.hash_bytes(shared), True)
    if type(value) in _BUFFERS:
        return None if value.closed else Digest(hash((value.getvalue(), value.tell())), False)
    if sent_generators.is_generator(value) and not instance_of(value, "random", "SystemRandom"):
        return Digest(pickle.dumps(sent_generators.state_of(value)), False)
    reader = _ArrayNoticingReader(keeps_code_inside=True)
    # Python warns of pickling the objects of itertools.
    with warnings.catch_warnings(action="ignore"):
        contents, is_complete = reader.digest_of(value)
    return Digest(contents, reader.has_read_array) if is_complete else None


def digest_again(value: Any) -> Digest | None:
    """For a value that a walk has read as a whole, in either way."""
    return digest_if_long_and_plain(value) or digest_of(value)


def inside_of_iterator(iterator: Any) -> list[Any]:
    """The iterator and the objects just below it, among which are the iterators that it draws from."""
    found, level = [iterator], [iterator]
    for _ in range(_DEPTH_OF_ITERATORS):
        opened = (part for part in level if not callable(part) and not isinstance(part, type(sys)))
        small = (part for part in opened if type(part) not in (dict, list, tuple) or len(part) < MANY)
        level = gc.get_referents(*(part for part in small if type(part) is not dict or "__builtins__" not in part))
        found += level
    return found


def place_of_iterator(iterator: Any) -> Digest:
    """Changes as an iterator that cannot be pickled goes on."""
    marks = [getattr(getattr(iterator, "gi_frame", None), "f_lasti", None)]
    for part in inside_of_iterator(iterator):
        is_builtin_iterator = type(part).__module__ == "builtins" and hasattr(type(part), "__next__")
        marks.append(part if type(part) in SCALARS else operator.length_hint(part) if is_builtin_iterator else id(part))
    return Digest(hash(tuple(marks)), False)


def can_be_refilled(value: Any, sorter: Sorter) -> bool:
    is_writable = is_array(value) and value.flags.writeable
    return (
        is_storage(value)
        or is_writable
        or type(value) in (*CONTAINERS, *_BUFFERS)
        or sent_generators.is_generator(value)
        or shared_bytes_of(value) is not None
        or sorter.is_wrapper(value)
    )


def size_of(value: Any) -> int:
    """The bytes of its copy, for a value that can be refilled."""
    if is_storage(value):
        return int(value.nbytes())
    if is_array(value):
        return int(value.nbytes)
    if (shared := shared_bytes_of(value)) is not None:
        return len(shared)
    if type(value) in (*CONTAINERS, *_BUFFERS) or sent_generators.is_generator(value):
        return sys.getsizeof(value)
    # Python knows nothing of the memory behind a wrapper, such as an image's pixels.
    state = value.__getstate__()
    return sum(map(sys.getsizeof, (state, *gc.get_referents(state))))


def smallest(values: Iterable[Any], room: int) -> list[Any]:
    """As many as fit into that many bytes."""
    ordered = sorted(((size_of(value), value) for value in values), key=operator.itemgetter(0))
    count = bisect.bisect_right(list(itertools.accumulate(size for size, _ in ordered)), room)
    return [value for _, value in ordered[:count]]


def copies_of_smallest(values: Iterable[Any], room: int, sorter: Sorter) -> dict[int, Any]:
    """By the value's id, for those that can be refilled."""
    whole = (value for value in values if can_be_refilled(value, sorter))
    return {id(value): copy_of(value) for value in smallest(whole, room)}


def copy_of(value: Any) -> Any:
    """What `refill` takes. A storage's is a tensor of its bytes on the CPU, and a container's shares its rows."""
    if is_storage(value):
        return storage_digests.bytes_in(value).to("cpu", copy=True)
    if is_array(value):
        return sys.modules["numpy"].array(value, subok=not instance_of(value, "numpy", "memmap"))
    if (shared := shared_bytes_of(value)) is not None:
        return bytes(shared)
    return sent_generators.state_of(value) if sent_generators.is_generator(value) else copy.copy(value)


def refill(value: Any, contents: Any) -> None:
    if is_storage(value):
        if value.nbytes() != len(contents):
            value.resize_(len(contents))
        storage_digests.bytes_in(value).copy_(contents)
    elif is_array(value):
        value[...] = contents
    elif (shared := shared_bytes_of(value)) is not None:
        shared[:] = contents
    elif type(value) is list:
        value[:] = contents
    elif type(value) in CONTAINERS:
        value.clear()
        value.update(contents)
    elif sent_generators.is_generator(value):
        sent_generators.set_state(value, contents)
    else:
        value.__setstate__(contents.__getstate__())
