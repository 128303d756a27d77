"""Keeps the shares of one kind of call to what its checks have seen: the lines that run, and the values read."""

from __future__ import annotations

import contextlib
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any

import torch

from .. import _core
from .errors import Strayed

Site = tuple[str, str, int]
Reads = dict[Site, list[int]]
"""By the place in the code, a digest of each value that Python took from a tensor there. It is 0 for a false value."""
_COMPILER = ("torch._dynamo.", "torch._inductor.", "torch._functorch.")
_AROUND_THE_USERS_CODE = ("torch._dynamo.eval_frame", "torch._dynamo.external_utils")
_READING_METHODS = ("__bool__", "__int__", "__index__", "__float__", "item", "tolist")


class Guard:
    """Remembers the lines and the reads of tensors that checks have seen for one kind of call.

    A share that comes to anything else raises `Strayed`.
    """

    def __init__(self) -> None:
        self.forward = _core.CodePaths(_is_in_signal_handler, _is_machinery)
        # A backward pass that strays costs a whole call, and torch's own bookkeeping differs from pass to pass.
        self.backward = _core.CodePaths(
            lambda frame: _is_torch_or_stdlib(frame) or _is_in_signal_handler(frame), _is_machinery
        )
        self.knows_backward = False
        self._seen: set[tuple[Site, bool | None]] = set()

    def review(self, of_shares: Sequence[Reads], learns: bool) -> None:
        """Shares that read different values, as of `lengths.max()`, may not do what the whole batch would.

        That is accepted at a place where it has happened in a call that passed its check, as is each truth value.
        """
        facts: set[tuple[Site, bool | None]] = set()
        for reads in of_shares:
            for site, values in reads.items():
                facts.update((site, bool(value)) for value in values)
                if of_shares[0].get(site, values) != values:
                    facts.add((site, None))
        if learns:
            self._seen |= facts
        elif not facts <= self._seen:
            raise Strayed


def _is_torch_or_stdlib(frame: FrameType) -> bool:
    package = frame.f_globals.get("__name__", "").partition(".")[0]
    return package == "torch" or package in sys.stdlib_module_names


def _is_machinery(innermost: FrameType) -> bool:
    """Whether the code may differ between the notebook and a check, which is uncompiled and shows no warnings."""
    package = innermost.f_globals.get("__name__", "torch").partition(".")[0]
    if package == "xeus_distributed" or (_is_torch_or_stdlib(innermost) and package != "logging") or package == "torch":
        return True
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(innermost))
    return any(
        module == warnings.catch_warnings.__module__
        or (module.startswith(_COMPILER) and module not in _AROUND_THE_USERS_CODE)
        for module in modules
    )


def _is_in_signal_handler(innermost: FrameType) -> bool:
    """Python gives a handler the frame that the signal came in, which is also the handler's caller."""
    for frame, _ in traceback.walk_stack(innermost):
        if frame.f_code is run_guarded.__code__:
            return False
        values = list(frame.f_locals.values())
        values += [part for value in values if type(value) is tuple for part in value]
        if any(value is frame.f_back for value in values):
            return True
    return False


def run_guarded(
    function: Callable[[], Any], paths: _core.CodePaths | None, learns: bool, vetted: set[int] | None = None
) -> Any:
    if paths is None:
        return function()
    try:
        result = paths.run(function, learns, vetted)
    except _core.NewCode:
        raise Strayed from None
    except Exception:
        # The model's code may have turned `NewCode` into another error. `Strayed` is raised in its place below.
        if not paths.has_strayed:
            raise
    if paths.has_strayed:
        raise Strayed
    return result


@contextlib.contextmanager
def noting_reads() -> Iterator[Reads]:
    """Notes each value that Python takes from a tensor in the block.

    Data can steer Python only through such reads, or through a shape, as that of packed sequences.
    """
    reads: Reads = {}

    def noting(read: Callable[..., Any], value_of: Callable[[Any], Any]) -> Callable[..., Any]:
        def note(*arguments: Any) -> Any:
            value = value_of(result := read(*arguments))
            reads.setdefault(site_of(sys._getframe(1)), []).append(_core.hash_bytes(repr(value).encode()) * bool(value))
            return result

        return note

    methods = {name: noting(getattr(torch.Tensor, name), lambda value: value) for name in _READING_METHODS}
    try:
        torch._VF._pack_padded_sequence = noting(torch._VF._pack_padded_sequence, lambda packed: len(packed[1]))
        with tensor_methods(methods):
            yield reads
    finally:
        vars(torch._VF).pop("_pack_padded_sequence", None)


def site_of(frame: FrameType) -> Site:
    return frame.f_code.co_filename, frame.f_code.co_qualname, frame.f_lasti


@contextlib.contextmanager
def tensor_methods(methods: dict[str, Any]) -> Iterator[None]:
    """Replaces methods of `torch.Tensor` for the block."""
    own = {name: vars(torch.Tensor).get(name) for name in methods}
    try:
        for name, method in methods.items():
            setattr(torch.Tensor, name, method)
        yield
    finally:
        for name, before in own.items():
            with contextlib.suppress(AttributeError):
                if before is None:
                    delattr(torch.Tensor, name)
                else:
                    setattr(torch.Tensor, name, before)
