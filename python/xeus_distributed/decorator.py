"""`xeus_distributed.distributed`."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, ParamSpec, TypedDict, TypeVar, Unpack, overload

from .common.decorated import is_plain_call

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
_Path = str | os.PathLike[str]


class Options(TypedDict, total=False):
    """The options of a `%%distributed` cell, as Python's values."""

    nprocs: int | Literal["auto"]
    init: Literal["gloo", "nccl", "xla", "jax", "auto"] | None
    gpus: Sequence[int] | Literal["all", "none"] | None
    args: Sequence[str] | str
    env: Mapping[str, str]
    timeout: float | None
    push: Sequence[str]
    pull: Sequence[str]
    show: Sequence[int] | int | Literal["all", "none"]
    logs: _Path | None
    throttle: bool
    group: str | None
    ranks: Sequence[int] | int
    nodes: int | None
    slurm: Sequence[str] | str
    allocation: Literal["new", "current"]
    hosts: Sequence[str]
    ray: str | None
    python: _Path
    standby: bool
    state: bool
    grace: float
    restarts: int
    view: Literal["tabs", "plain", "auto"]
    verify: bool
    profile: _Path | None
    debug: bool
    per_trial: int
    background: str
    into: str
    store: _Path
    store_limit: str | None
    autosave: float | Literal[False]
    resume: bool | Literal["always"]
    stop_after: float | None
    accelerate: _Path | None


@overload
def distributed(function: Callable[Arguments, Result], /) -> Callable[Arguments, Result]: ...
@overload
def distributed(
    *, gather: Literal[False] = False, **options: Unpack[Options]
) -> Callable[[Callable[Arguments, Result]], Callable[Arguments, Result]]: ...
@overload
def distributed(
    *, gather: Literal[True], **options: Unpack[Options]
) -> Callable[[Callable[Arguments, Result]], Callable[Arguments, list[Result]]]: ...
@overload
def distributed(
    *, each: Iterable[Any], **options: Unpack[Options]
) -> Callable[[Callable[..., Result]], Callable[..., list[Result]]]: ...
def distributed(function: Any = None, /, **options: Any) -> Any:
    """Makes each call of a function run on ranks, as a `%%distributed` cell with these options would.

    A call returns rank 0's value, or with `gather=True` a list of every rank's. With `each=items` it is a sweep: the
    function gets an item after its other arguments, and the call returns a list. Inside a rank it is an ordinary call.
    """
    _check(options)
    if function is None:
        return functools.partial(distributed, **options)
    if not callable(function):
        raise TypeError(f"distributed takes its options by name, as in nprocs={function!r}")

    @functools.wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Any:
        if is_plain_call():
            return function(*arguments, **keywords)
        from .notebook.magics import calls

        # In a module, the function's name leads to this wrapper, so pickle finds only that.
        return calls.run(
            function if getattr(function, "__module__", "") == "__main__" else call, arguments, keywords, options
        )

    return call


def _check(options: Mapping[str, Any]) -> None:
    from . import _core

    known = [*Options.__annotations__, "gather", "each"]
    for name in options.keys() - set(known):
        raise TypeError(f"distributed has no option {name}=; did you mean {_core.nearest(name, known)}=?")
    if not isinstance(options.get("gather", False), bool):
        raise TypeError("gather= is True or False here: a function gives back what it returns")
    variables = options.get("env") or {}
    if not isinstance(variables, Mapping) or not all(re.fullmatch(r"\w+", str(name)) for name in variables):
        raise TypeError('env= is a dictionary by the variables\' names, as in env={"NCCL_DEBUG": "INFO"}')
