"""Tells other starting weights from a second draw of one initialisation, which a notebook makes in each session.

Nothing records where a weight came from, so the numbers have to show it.
"""

from __future__ import annotations

import math
import sys
from typing import Any, NamedTuple

_KEPT_NUMBERS = 24
_SIDE_OF_BLOCK = 128
_FEWEST_FOR_STATISTICS = 16
_STANDARD_ERRORS = 6
_MOST_COUNTED_DRAWS = 1 << 20


class Weight(NamedTuple):
    """What is stored of one tensor. The statistics are of its first rows and columns."""

    numbers: list[float]
    size: int
    measured: int
    mean: float
    spread: float
    has_structure: bool
    """Whether its rows are related, as those of a trained matrix are."""


class Generator(NamedTuple):
    """torch's generator, if the notebook has seeded it."""

    seed: int
    draws: int
    """How many numbers it has given since, counted up to a million."""
    next_numbers: list[float]


def generator_now() -> Generator | None:
    """The seed that torch chooses for itself has 53 bits or more."""
    if (torch := sys.modules.get("torch")) is None or (seed := int(torch.initial_seed())) >= 1 << 32:
        return None
    copy = torch.Generator().set_state(torch.get_rng_state())
    ahead = torch.rand(3, generator=copy, dtype=torch.float32, device="cpu")
    stream = torch.rand(_MOST_COUNTED_DRAWS + 2, generator=copy.manual_seed(seed), dtype=torch.float32, device="cpu")
    places = (stream.unfold(0, 3, 1) == ahead).all(1).nonzero()
    return Generator(seed, int(places[0]) if len(places) else _MOST_COUNTED_DRAWS, ahead.tolist())


def weight_of(tensor: Any) -> Weight:
    data = tensor.data
    numbers = data.reshape(-1)[:: max(1, data.numel() // _KEPT_NUMBERS)][:_KEPT_NUMBERS].tolist()
    is_matrix = data.dim() > 1 and data.numel() > 0
    block = data.flatten(1)[:_SIDE_OF_BLOCK, :_SIDE_OF_BLOCK] if is_matrix else data.reshape(1, -1)[:, : 1 << 14]
    block = block.cpu().double().nan_to_num(0, 0, 0)
    # An embedding's row for padding is no draw.
    block = block[block.any(1)]
    mean, spread = (float(block.mean()), float(block.std(correction=0))) if block.numel() else (0, 0)
    has_structure = spread > 0 and _has_structure((block - mean) / spread)
    return Weight(list(map(_short, numbers)), data.numel(), block.numel(), _short(mean), _short(spread), has_structure)


def _short(number: float) -> float:
    return float(f"{number:.7g}") if math.isfinite(number) else 0


def _has_structure(block: Any) -> bool:
    """Compares the products of different rows, squared, with what independent numbers of variance 1 give."""
    block = block.T if block.shape[0] > block.shape[1] else block
    rows, columns = block.shape
    if rows < _FEWEST_FOR_STATISTICS:
        return False
    mean_square = float((block @ block.T).fill_diagonal_(0).square().sum()) / (rows * (rows - 1) * columns)
    return bool(mean_square > 1 + _STANDARD_ERRORS * 2 / rows)


def are_other(first: list[Weight], now: list[Weight], repeated_draws: int) -> bool:
    """`repeated_draws` is how many numbers torch has drawn alike in both sessions, if it has drawn no others."""
    pairs = [(old, new) for old, new in zip(first, now, strict=False) if old.numbers != new.numbers]
    if not pairs:
        return False
    # With fewer draws than weights, the seed came after the model, as `Trainer`'s does.
    had_seed = repeated_draws >= min(_MOST_COUNTED_DRAWS, sum(new.size for _, new in pairs))
    return had_seed or not all(_may_be_draws_alike(old, new) for old, new in pairs) or _are_related(pairs)


def _may_be_draws_alike(old: Weight, new: Weight) -> bool:
    if old.has_structure or new.has_structure or (old.size > 1 and 0 in (old.spread, new.spread)):
        return False
    if (measured := min(old.measured, new.measured)) < _FEWEST_FOR_STATISTICS:
        return True
    limit, spread = _STANDARD_ERRORS / math.sqrt(measured), math.hypot(old.spread, new.spread)
    return abs(math.log(old.spread / new.spread)) < limit and abs(old.mean - new.mean) < limit * spread


def _are_related(pairs: list[tuple[Weight, Weight]]) -> bool:
    """Two trainings from one start leave numbers that correlate."""
    products = count = 0.0
    for old, new in ((_centred(old.numbers), _centred(new.numbers)) for old, new in pairs):
        if len(old) > 3 and (lengths := math.hypot(*old) * math.hypot(*new)):
            products += len(old) * math.fsum(a * b for a, b in zip(old, new, strict=True)) / lengths
            count += len(old)
    return count > 0 and products / count > min(0.9999, 5 / math.sqrt(count))


def _centred(numbers: list[float]) -> list[float]:
    return [number - math.fsum(numbers) / len(numbers) for number in numbers]
