"""The room for the copies with which a stopped cell's inputs, and what skipped fetches touch, are put back."""

import multiprocessing

import numpy as np
import polars as pl
import pytest
from PIL import Image

from xeus_distributed.resuming.state import bulk
from xeus_distributed.resuming.state.kinds import Sorter

SIZE = 1 << 20
MAKERS = {
    "an array": lambda: np.zeros(SIZE, "u1"),
    "an image": lambda: Image.new("L", (SIZE, 1)),
    "a polars frame": lambda: pl.DataFrame({"x": np.zeros(SIZE, "u1")}),
    "a shared array": lambda: multiprocessing.Array("b", SIZE),
}


@pytest.mark.parametrize("name", MAKERS)
def test_a_copy_counts_with_all_of_its_memory(name):
    values = [MAKERS[name]() for _ in range(5)]
    assert len(bulk.copies_of_smallest(values, int(3.5 * SIZE), Sorter())) == 3
