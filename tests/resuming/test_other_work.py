"""Changes above a cell that its variables hardly show: starting weights and environment variables."""

import pytest

from .notebooks import MODEL, PLAIN
from .sessions import AT_ONCE, RESUME

pytestmark = pytest.mark.recovery

TRAINED = """
torch.seed()
model = nn.Sequential(nn.Linear(12, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 2))
optimizer = torch.optim.Adam(model.parameters(), 0.01)
for _ in range(60):
    optimizer.zero_grad(); nn.functional.cross_entropy(model(X), Y).backward(); optimizer.step()
optimizer = torch.optim.Adam(model.parameters(), 0.01)
"""
LOADED = "saved = [make_model().state_dict() for _ in range(2)]\nmodel.load_state_dict(saved[{}])"
SPREAD = "torch.seed(); nn.init.normal_(model[0].weight, std={})"


def go_on(sessions, first, second, cell=PLAIN.cell):
    assert sessions.run(PLAIN._replace(above=MODEL + first, cell=cell), AT_ONCE).status == "ok"
    sessions.forget()
    return sessions.run(PLAIN._replace(above=MODEL + second, cell=cell), RESUME)


@pytest.mark.parametrize(
    ("first", "second"),
    [(LOADED.format(0), LOADED.format(1)), (SPREAD.format(1), SPREAD.format(0.5)), (TRAINED, TRAINED)],
    ids=["after a seed", "another spread", "trained from other starts"],
)
def test_other_starting_weights_are_refused(sessions, first, second):
    assert "has changed: the weights in" in go_on(sessions, first, second).text


@pytest.mark.parametrize(
    "above",
    [
        SPREAD.format(1),
        f"{SPREAD.format(1)}\ntorch.manual_seed(1); torch.rand(9)",
        "model[0].weight.data.uniform_() if torch.rand(len(os.listdir('.probe'))).any() else 0\n"
        "open(f'.probe/{os.urandom(4).hex()}', 'w').close()",
    ],
    ids=["no seed", "a seed after the model", "more draws before it"],
)
def test_a_second_draw_of_the_weights_is_no_change(sessions, above):
    last = go_on(sessions, above, above)
    assert (last.status, last.steps) == ("ok", 39), last.text


@pytest.mark.parametrize("read", ["os.getenv('FOLD')", "fold()"])
@pytest.mark.parametrize(
    ("first", "named"),
    [("os.environ['FOLD'] = '0'", "the environment variable FOLD"), ("", "which environment variables are set")],
)
def test_another_environment_variable_is_refused(sessions, read, first, named):
    above = "os.environ.pop('FOLD', None)\ndef fold(): return os.environ.get('FOLD')\n"
    refused = go_on(sessions, above + first, above + "os.environ['FOLD'] = '1'", f"{read}\n{PLAIN.cell}")
    assert f"has changed: {named}." in refused.text


def test_a_variable_that_the_cell_only_sets_is_no_input(sessions):
    last = go_on(sessions, "os.environ.pop('MINE', None)", "", f"os.environ['MINE'] = '1'\n{PLAIN.cell}")
    assert (last.status, last.steps) == ("ok", 39), last.text
