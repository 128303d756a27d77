"""Finds the attributes that keep a model from being pickled."""

from __future__ import annotations

from typing import Any

import torch

from ...common import notices
from ...transfer import scan
from ...transfer.references import SCALARS
from ...transfer.way_back import WayBack


def leave_out(model: Any, way_back: WayBack) -> list[str]:
    """Adds to `way_back` the fewest attributes without which the model can be pickled, and returns their paths.

    The list is empty if leaving attributes out does not help.
    """

    def can_go(value: Any) -> bool:
        try:
            with notices.discarded():
                return not scan.scan(value, to_notebook=True, way_back=way_back).findings.left_out
        except Exception:
            # Pickling runs the value's own code, and any error from it means that the value cannot go.
            return False

    torchs_own = vars(torch.nn.Module()).keys()
    suspects = [
        (f"{path}.{name}".removeprefix("."), way_back.left_out.setdefault(id(module), set()), name)
        for path, module in model.named_modules()
        for name, value in vars(module).items()
        if name not in torchs_own and type(value) not in SCALARS and not can_go(value)
    ]
    for _, names, name in suspects:
        names.add(name)
    goes_without_all, paths = can_go(model), []
    # An attribute may have failed only because it refers back to the model.
    for path, names, name in suspects:
        names.discard(name)
        if goes_without_all and not can_go(model):
            names.add(name)
            paths.append(path)
    if paths and not _has_its_weights(model, way_back):
        for _, names, name in suspects:
            names.discard(name)
        return []
    return paths


def _has_its_weights(model: Any, way_back: WayBack) -> bool:
    """Whether the pickle still has the weights. TorchScript keeps them in the attribute that cannot be pickled."""
    with notices.discarded():
        kept = scan.scan(model, to_notebook=True, way_back=way_back).findings.storages
        needed = scan.scan(list(model.parameters()), to_notebook=True, way_back=way_back).findings.storages
    return needed <= kept
