"""A set gives its names in another order in each kernel. No turn's results may then go to another name."""

import pytest

from .notebooks import MODEL, SPLIT, Notebook
from .sessions import AT_ONCE, RESUME, assert_goes_on

pytestmark = pytest.mark.recovery

# The file is in a hidden folder, so that nothing but the order itself shows the change.
ABOVE = f"""{MODEL}
import itertools, tempfile, tqdm
def names():
    return open(".probe/names").read().split()
"""
TRAIN = "    for turn in range(2): step()\n    outcome.append(name)\n"


def run_with(sessions, names, cell, options):
    (sessions.folder / ".probe" / "names").write_text(names)
    sessions.forget()
    return sessions.run(Notebook(SPLIT, ABOVE, f"outcome = []\n{cell}"), options)


@pytest.mark.parametrize("first", [AT_ONCE, RESUME], ids=["cut short", "finished"])
@pytest.mark.parametrize(
    "head",
    [
        "for name in names():",
        "for number, name in enumerate(tqdm.tqdm(names(), disable=True)):",
        "for name, size in dict.fromkeys(names(), 1).items():",
        "for name, seed in itertools.product(names(), [1]):",
        "for name in (name.upper() for name in names()):",
    ],
)
def test_a_loop_with_its_items_in_another_order_is_refused(sessions, head, first):
    cell = f"{head}\n{TRAIN}"
    run_with(sessions, "en de fr", cell, first)
    refused = run_with(sessions, "fr en de", cell, RESUME)
    assert "has its items in another order" in refused.text and refused.steps == 0, refused.text
    last = run_with(sessions, "en de fr", cell, RESUME)
    assert [name.lower() for name in last.outcome] == ["en", "de", "fr"] and last.steps < 6, last.text


@pytest.mark.parametrize(
    "classes", ["names()", "{name: n for n, name in enumerate(names())}", "dict(enumerate(names()))"]
)
def test_finished_weights_are_not_taken_over_for_classes_with_other_numbers(sessions, classes):
    cell = f"classes = {classes}\nfor turn in range(3):\n    step()\n    outcome.append(len(classes))"
    run_with(sessions, "cat dog eel", cell, RESUME)
    refused = run_with(sessions, "dog cat eel", cell, RESUME)
    assert "`classes` has other items, or another order" in refused.text, refused.text
    last = run_with(sessions, "dog cat eel", cell, RESUME.replace("=on", "=always"))
    assert (last.outcome, last.steps) == ([3] * 3, 0), last.text


def test_a_comprehension_with_its_items_in_another_order_is_refused(sessions):
    cell = f"def train(name):\n{TRAIN}[train(name) for name in names()];"
    run_with(sessions, "en de fr", cell, RESUME)
    refused = run_with(sessions, "fr en de", cell, RESUME)
    assert "has its items in another order" in refused.text, refused.text


@pytest.mark.parametrize(
    "cell",
    [f"for name in set(names()):\n{TRAIN}", f"def train(name):\n{TRAIN}[train(name) for name in set(names())];"],
    ids=["loop", "comprehension"],
)
def test_a_training_for_each_name_of_a_set_says_so_and_is_made_again_whole(sessions, cell):
    first = run_with(sessions, "en de fr", cell, AT_ONCE)
    assert "the order of a set" in first.err, first.text
    last = run_with(sessions, "en de fr", cell, RESUME)
    assert (sorted(last.outcome), last.steps) == (["de", "en", "fr"], 6), last.text


@pytest.mark.parametrize("items", ["{5, 1, 3}", "[f'{folder}/{name}' for name in 'bca']"])
def test_items_that_keep_their_order_go_on(sessions, items):
    cell = f"folder = tempfile.mkdtemp()\nfor name in {items}:\n    for turn in range(2): step()\n"
    cell += "outcome = digests(model=model)"
    assert_goes_on(sessions, Notebook(SPLIT, ABOVE, cell), stops=2)
