"""Iterators whose random draws outlast an item, behind the wrappers that people put around them."""

import pytest

from .notebooks import LANGUAGE, MODEL, SPLIT, Notebook
from .sessions import AT_ONCE, RESUME, assert_goes_on

pytestmark = pytest.mark.recovery

SOURCES = """
import itertools
from tqdm import tqdm

loader, own = DataLoader(Noisy(), 48, shuffle=True), np.random.default_rng(1)

def endless():
    while True:
        yield from loader

class Buffered(torch.utils.data.IterableDataset):
    def __init__(self, draw):
        self.draw = draw

    def __iter__(self):
        waiting = []
        for row in zip(X, Y):
            waiting.append(row)
            if len(waiting) > 16:
                yield waiting.pop(self.draw(16))
"""
BATCHES = {
    "a cycle": "tqdm(itertools.islice(zip(itertools.cycle(loader)), 9))",
    "a generator": "tqdm(zip(endless(), range(9)))",
    "a buffer": "tqdm(zip(DataLoader(Buffered(random.randrange), 8)))",
    "a buffer with its own generator": "tqdm(zip(DataLoader(Buffered(lambda count: own.integers(count)), 8)))",
}


@pytest.mark.parametrize("name", BATCHES)
def test_a_loop_goes_on_over(sessions, name):
    turn = "step(x * random.random() * own.random(), y)"
    cell = f"for number, ((x, y), *_) in enumerate({BATCHES[name]}):\n    {turn}\noutcome = digests(model=model)"
    assert_goes_on(sessions, Notebook(SPLIT, MODEL + SOURCES, cell), stops=4)


CHUNKS = """
def chunks():
    rows = X.clone()
    while True:
        yield from zip(rows.split(48), Y.split(48))

def hardest(judge):
    while True:
        for rows in judge(X)[:, 0].argsort().split(32):
            yield X[rows], Y[rows]

teacher = make_model().eval()
"""


def over(batches, change):
    cell = f"for turn, batch in zip(range(9), {batches}):\n    {change}\n    step(*batch)\n"
    return Notebook(SPLIT, MODEL + SOURCES + CHUNKS, f"{cell}outcome = digests(model=model)")


@pytest.mark.parametrize(
    ("batches", "change"), [("itertools.cycle(loader)", "batch[0] = batch[0] / 2"), ("chunks()", "batch[0].div_(2)")]
)
def test_a_turn_that_changes_a_kept_item_says_so(sessions, batches, change):
    notebook = over(batches, change)
    assert "change items in place" in sessions.run(notebook, AT_ONCE).text
    sessions.forget()
    assert sessions.run(notebook, RESUME).outcome == sessions.run(notebook).outcome


def test_an_iterator_that_calls_the_trained_model_says_so(sessions):
    (sessions.folder / ".probe" / "lost").touch()
    notebook = over("hardest(model)", "assert turn < 7 or not os.path.exists('.probe/lost')")
    assert "calls a model that its turns train" in sessions.run(notebook, "resume=on autosave=0.0001").text
    (sessions.folder / ".probe" / "lost").unlink()
    sessions.forget()
    assert sessions.run(notebook, RESUME).outcome == sessions.run(notebook).outcome


@pytest.mark.parametrize(
    ("batches", "change"),
    [
        ("hardest(teacher)", "pass"),
        ("endless()", "batch[0] = batch[0] / 2"),
        ("itertools.cycle(loader)", "batch[0] = batch[0].clone()"),
        ("itertools.cycle([(X, Y)])", "batch[0].div_(2)"),
    ],
)
def test_a_loop_goes_on_if_a_replay_gives_what_later_turns_need(sessions, batches, change):
    assert_goes_on(sessions, over(batches, change), stops=2)


MINING = """
class Caching(Dataset):
    def __init__(self):
        self.cache, self.visits = {}, [{"count": 0} for _ in X]
        self.rows = [row.clone() for row in X]

    def __getitem__(self, index):
        self.visits[index]["count"] += 1
        self.rows[index] *= 2
        return self.cache.setdefault(index, torch.randn(12)) + self.rows[index], Y[index], index

losses, rows = np.ones(96), Caching()
draws = lambda: (np.random.choice(96, 8, p=losses / losses.sum()).tolist() for _ in range(8))
"""


def test_fetches_that_depend_on_the_turns_leave_nothing_of_their_replay(sessions):
    cell = """
        for x, y, indices in DataLoader(rows, batch_sampler=draws()):
            losses[indices] = 5
            step(x, y)
        outcome = digests(model=model, rows=vars(rows))
    """
    assert_goes_on(sessions, Notebook(SPLIT, MODEL + MINING, cell), stops=4)


def test_a_trainer_goes_on_over_a_buffer(sessions):
    above = f"""{LANGUAGE}
class Buffered(torch.utils.data.IterableDataset):
    def __iter__(self):
        waiting = []
        for row in rows:
            waiting.append(dict(row, labels=row["input_ids"]))
            if len(waiting) > 8:
                yield waiting.pop(torch.randint(8, ()))

trainer = transformers.Trainer(
    transformers.LlamaForCausalLM(config), transformers.TrainingArguments(**settings, max_steps=6),
    train_dataset=Buffered(), callbacks=[Counting()],
)
"""
    assert_goes_on(sessions, Notebook(SPLIT, above, "trainer.train()\noutcome = digests(model=trainer.model)"))


def test_a_loop_whose_draws_fill_the_log_says_so_and_ends_alike(sessions):
    cell = """
        for number in (random.randrange(96) for _ in range(12_000)):
            for source in sources:
                source.random()
        outcome = random.random()
    """
    notebook = Notebook(SPLIT, MODEL + "sources = [random.Random(seed) for seed in range(9)]", cell)
    plain, followed = sessions.run(notebook), sessions.run(notebook, "resume=on")
    assert "takes no more points" in followed.text and followed.outcome == plain.outcome
