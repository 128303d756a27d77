"""Autocast keeps its copy of a weight until its outermost block ends, even if an optimizer has stepped the weight."""

from __future__ import annotations

import torch


class CastWeights:
    """Tells when autocast computes with copies of weights from before a step, which no helper has.

    At a step it lets autocast copy a weight of its own, and zeroes that. A product that is not zero shows an old copy.
    """

    def __init__(self) -> None:
        self._probe: torch.Tensor | None = None

    def note_step(self) -> None:
        if torch._C._is_any_autocast_enabled():
            self._probe = torch.ones(1, 1, dtype=torch.float32, device="cpu", requires_grad=True)
            self.are_stale()
            if self._probe is not None:
                self._probe.data.zero_()

    def are_stale(self) -> bool:
        if self._probe is not None:
            with torch.autocast("cpu"):
                if not self._probe.mm(self._probe):
                    self._probe = None
        return self._probe is not None
