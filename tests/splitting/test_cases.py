"""Each case in `cases` is a title, the least and most that it shares, words that it says, a set-up and a loop."""

import re
from pathlib import Path

import pytest

from .comparing import compare

pytestmark = pytest.mark.splitting

_HEAD = re.compile(r"^=== (.+?) \| ([\d.]+)-([\d.]+)(?: \| (.+))?\n", re.MULTILINE)


def _cases():
    for path in sorted((Path(__file__).parent / "cases").glob("*.txt")):
        parts = _HEAD.split(path.read_text())[1:]
        for index, (title, least, most, words, text) in enumerate(zip(*[iter(parts)] * 5, strict=True)):
            case = float(least), float(most), words or "", *text.split("---\n")
            # CI runs each case on one number of ranks, and a release on all three.
            for ranks in (2, 3, 4):
                marks = [] if ranks == (2, 3, 2, 4)[index % 4] else [pytest.mark.slow]
                yield pytest.param(ranks, *case, id=f"{path.stem}-{title}-{ranks}", marks=marks)


@pytest.mark.parametrize(
    ("ranks", "least", "most", "words", "setup", "loop"), sorted(_cases(), key=lambda case: case.values[0])
)
def test_a_split_loop_gives_the_plain_result(xkernel, ranks, least, most, words, setup, loop):
    # TRL's head computes in float32, whatever the model's type.
    tolerance = 1e-3 if "float32" in setup else 1e-6 if "from trl" in setup else 1e-9
    cell, shared = compare(xkernel, setup, loop, f"split=always nprocs={ranks}", tolerance)
    assert least - 1e-9 <= shared <= most, cell.err
    assert words in cell.err and "may differ" not in cell.err, cell.err
    assert ("was lost" in cell.err) == ("kill_helper" in setup), cell.err
