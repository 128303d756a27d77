"""Libraries' objects hold addresses, clock readings and tables in a set's order, which differ in each kernel."""

import time

import pytest

from .notebooks import MODEL, SPLIT, Notebook
from .sessions import AT_ONCE, RESUME

pytestmark = pytest.mark.recovery

# This is built as albumentations' transforms and gymnasium's episode statistics are.
LIBRARY = """
import time, numpy
class Transform:
    def __init__(self, scale):
        self._scales = {name: scale for name in set("abcdefghijkl")}
        self.began, self.all_began = time.perf_counter(), numpy.full(2, time.perf_counter())

    def __call__(self, x):
        self.all_began[0] = time.perf_counter()
        return x * self._scales["a"]
"""
ABOVE = f"""
import sys, time, datasets, matplotlib.pyplot as plt
from loguru import logger
{MODEL}
sys.path.append(".venv/site-packages")
from augment import Transform
class Own(Transform):
    def __init__(self, names):
        super().__init__(2)
        self._classes = dict.fromkeys(names)

logger.remove()
logger.add("train.log", format="{{message}}", mode="w")
figure, axes = plt.subplots()
rows = datasets.Dataset.from_dict({{"index": list(range(8))}}).to_iterable_dataset().shuffle(seed=0, buffer_size=4)
transform, own, began = Transform(3), Own("xy"), time.perf_counter()
"""
CELL = """
for row in rows:
    step(own(transform(X)) + row["index"])
    axes.plot([row["index"]])
    logger.info(f"{row['index']} {time.perf_counter() > began}")
outcome = digests(model=model), [int(line.get_ydata()[0]) for line in axes.lines], open("train.log").read()
"""


def install_library(sessions):
    packages = sessions.folder / ".venv" / "site-packages"
    packages.mkdir(parents=True)
    (packages / "augment.py").write_text(LIBRARY)


def test_an_unchanged_notebook_goes_on_in_another_process(sessions):
    notebook = Notebook(SPLIT, ABOVE, CELL)
    install_library(sessions)
    unbroken = sessions.run(notebook)
    sessions.forget()
    assert "results are partial" in sessions.run(notebook, AT_ONCE).text
    sessions.lose()
    last = sessions.run(notebook, RESUME)
    assert last.outcome == unbroken.outcome and 0 < last.steps < unbroken.steps, last.text


@pytest.mark.parametrize(
    ("old", "new", "name"),
    [("Transform(3)", "Transform(4)", "transform"), ('"xy"', '"yx"', "own"), ("1 / 3", "2 / 3", "mean")],
)
def test_a_change_beside_such_bookkeeping_is_refused(sessions, old, new, name):
    install_library(sessions)
    # The mean lies among the clock's readings in this kernel's life.
    above = f"{ABOVE}mean = {int(time.perf_counter()) - 1} + 1 / 3"
    cell = "for turn in range(4):\n    step(own(transform(X)) / mean)\noutcome = None"
    sessions.run(Notebook(SPLIT, above, cell), AT_ONCE)
    sessions.forget()
    refused = sessions.run(Notebook(SPLIT, above.replace(old, new), cell), RESUME)
    assert f"this has changed: `{name}`." in refused.text, refused.text
