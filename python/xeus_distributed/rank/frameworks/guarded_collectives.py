"""Lets a cell inside a job use the job's process group, without ever leaving one rank alone in a collective."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ...common.private_names import relied_on

Permission = Callable[[str], contextlib.AbstractContextManager[None]]
"""Gives a context that is entered once every rank has come to the named call, and raises if a rank never will."""

_NAMESPACES = ("c10d", "_c10d_functional", "_c10d_functional_autograd")
_LOCAL = ("wait_tensor", "check_for_nan", "_wrap_tensor_autograd")
_BETWEEN_TWO = ("send", "recv_", "recv_any_source_")
_SAME_SHAPES_EVERYWHERE = ("allreduce_", "broadcast_", "reduce_", "all_reduce", "all_reduce_")


@contextlib.contextmanager
def guarded_by(permission: Permission) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        with relied_on("torch", "a collective that only some ranks reach in this cell can break the job"):
            from torch.utils._python_dispatch import TorchDispatchMode

            # Under a dispatch mode, the compiler would give up on the job's compiled code for good.
            if hasattr(torch.compiler, "set_stance"):
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            stack.enter_context(_guard(TorchDispatchMode, permission))
        yield


def _guard(mode: Any, permission: Permission) -> Any:
    """A dispatch mode also sees the collectives that DDP and DTensor start from C++."""

    class Guard(mode):  # type: ignore[misc]
        supports_higher_order_operators = True

        def __torch_dispatch__(self, operator: Any, kinds: Any, arguments: Any = (), options: Any = None) -> Any:
            # NotImplemented lets a DTensor turn the operator into plain ones, which come here again.
            if any(kind.__name__ == "DTensor" for kind in kinds):
                return NotImplemented
            name = operator.__name__.partition(".")[0]
            if operator.namespace not in _NAMESPACES or name in _LOCAL:
                return operator(*arguments, **options or {})
            if name in _BETWEEN_TWO:
                raise RuntimeError(
                    "send and recv could be mixed up with the job's own, so into= allows only collectives"
                )
            with permission(_describe(name, arguments[0])):
                return operator(*arguments, **options or {})

    return Guard()


def _describe(name: str, first: Any) -> str:
    tensors = (first if isinstance(first, list) else [first]) if name in _SAME_SHAPES_EVERYWHERE else []
    return f"{name.strip('_')}({', '.join(f'{tensor.dtype} {list(tensor.shape)}' for tensor in tensors)})"
