"""Generators that have no seed. No unbroken run can be repeated, so the sessions are compared with each other."""

import pytest

from .notebooks import MODEL, SPLIT, Notebook
from .sessions import AT_ONCE, RESUME

pytestmark = pytest.mark.recovery

AUGMENTED = """
class Augmented(Dataset):
    def __init__(self):
        self.numpys, self.pythons = np.random.default_rng(), random.Random()

    def __len__(self):
        return 24

    def __getitem__(self, index):
        return X[index] + {noise}, Y[index]

loader = DataLoader(Augmented(), 4, num_workers=2)
"""


def test_settings_that_the_first_lines_draw_are_the_first_runs(sessions):
    cell = """
        rate, other = np.random.default_rng().random(), np.random.RandomState().rand()
        for turn in range(4):
            step(X * rate)
        outcome = rate, other, np.random.default_rng().random()
    """
    notebook, outcomes = Notebook(SPLIT, MODEL, cell), []
    for options, steps in ((AT_ONCE, 2), (RESUME, 3), (RESUME, 0)):
        sessions.forget()
        last = sessions.run(notebook, options)
        assert last.steps == steps, last.text
        outcomes.append(last.outcome)
    assert len(set(outcomes)) == 1 and len(set(last.outcome)) == 3
    again = sessions.run(notebook, RESUME, runs_above=False)
    assert again.steps == 4 and set(again.outcome).isdisjoint(last.outcome), again.text


def test_ranks_draw_apart(sessions):
    cell = """
        drawn = [None, None]
        torch.distributed.init_process_group("gloo")
        torch.distributed.all_gather_object(drawn, np.random.default_rng().random())
        outcome = drawn
    """
    last = sessions.run(Notebook("nprocs=2 pull=outcome", MODEL, cell), RESUME)
    assert len(set(last.outcome)) == 2, last.text


@pytest.mark.parametrize("options", [SPLIT, "nprocs=1 pull=outcome"])
@pytest.mark.parametrize(
    ("noise", "distinct"),
    [("self.numpys.random() + self.pythons.random()", 12), ("np.random.default_rng().random()", 48)],
)
def test_a_loaders_workers_augment_as_in_the_first_run(sessions, noise, distinct, options):
    cell = """
        outcome = []
        for epoch in range(2):
            torch.manual_seed(0)
            for number, (x, y) in enumerate(loader):
                step(x, y)
                outcome += (x - X[4 * number : 4 * number + 4]).double().mean(1).round(decimals=5).tolist()
    """
    notebook = Notebook(options, MODEL + AUGMENTED.format(noise=noise), cell)
    for _ in range(2):
        stopped = sessions.run(notebook, AT_ONCE)
        assert stopped.status == "ok", stopped.text
        sessions.forget()
    last = sessions.run(notebook, RESUME)
    assert last.steps < 12 and last.outcome[: len(stopped.outcome)] == stopped.outcome, last.text
    assert len(set(last.outcome)) >= distinct - 1
