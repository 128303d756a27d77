"""A helper's copy of one of the notebook's modules."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator, Sequence

from torch import Tensor

from .. import shares
from ..errors import Unshared
from ..layouts import Layout
from ..state import pickling
from ..state.pickling import Missing, ModelPickler
from ..state.watch import Watch
from ..transport import messages

_assigned_globals: set[str] = set()


class ModelReplica:
    """A helper's copy of one of the notebook's modules, with the globals that it reads and a watch for changes."""

    def __init__(self, layout: Layout, tensors: list[Tensor]) -> None:
        self.tensors = tensors
        self._module, self._code, variables = pickling.load(layout, tensors)
        # Pickling the copy finds the objects that it is made of, in the way that the notebook finds the original's.
        pickler = ModelPickler(follows_all_methods=False)
        pickler.dump([self._module, self._code, [variable.value for variable in variables], list(map(vars, tensors))])
        self._watch = Watch(pickler.objects.values(), variables)
        self._globals = {variable.name for variable in variables if variable.owner is sys.modules["__main__"]}
        _assigned_globals.update(self._globals)
        self.is_spoilt = False
        """Whether a run has changed the copy, which then has to be loaded again."""

    def prepare(self, need_grad: Sequence[bool]) -> None:
        """Restores this replica's globals and classes, which another may have changed, and sets `requires_grad`."""
        self._watch.take_back()
        # Another replica's global may be out of date here, and a missing one makes the notebook send it.
        for name in _assigned_globals - self._globals:
            vars(sys.modules["__main__"]).pop(name, None)
        for tensor, needs in zip(self.tensors, need_grad, strict=True):
            if tensor.requires_grad != needs:
                tensor.requires_grad = needs

    def trained(self) -> list[Tensor]:
        return [tensor for tensor in self.tensors if tensor.requires_grad]

    def new_share(self, setting: messages.Setting, inputs: Sequence[Tensor]) -> shares.Share:
        return shares.Share(
            self._module,
            setting.arguments,
            self._code,
            shares.as_leaves(inputs, setting.inputs_need_grad),
            setting.sums,
        )

    @contextlib.contextmanager
    def unchanged(self, is_check: bool) -> Iterator[None]:
        """Raises `Unshared` if the block changes any Python object of the model, or uses what could not be sent."""
        Missing.uses.clear()
        try:
            yield
        finally:
            change = self._watch.name_a_change(apart_from=() if is_check else self.tensors)
            self.is_spoilt |= bool(change)
            if Missing.uses:
                raise Unshared(Missing.uses[0], may_pass=True)
            if change:
                raise Unshared(f"its forward changes {change}; keep that outside the forward", may_pass=True)
