"""State that a training keeps in odd places, and that has to return with its point."""

import textwrap

import pytest

from .notebooks import MODEL, SPLIT, Notebook
from .sessions import AT_ONCE, RESUME, assert_goes_on

pytestmark = pytest.mark.recovery


ODD_STATE = {
    "closure, default and attribute": (
        """
        def counter():
            count = 0
            def add(seen=[]):
                nonlocal count
                count += 1
                seen.append(count)
                add.calls = getattr(add, "calls", 0) + 1
                return count, list(seen), add.calls
            return add
        add = counter()
        """,
        "for turn in range(9):\n    step()\n    add()\noutcome = digests(model=model, counts=add())",
    ),
    "globals by name": (
        "def note(turn):\n    global total\n    total = globals().get('total', 0) + turn",
        """
        total = 0
        for turn in range(9):
            step()
            note(turn)
            globals()[f"score{turn}"] = random.random()
        outcome = digests(total=total, scores=[globals().get(f"score{turn}") for turn in range(9)])
        """,
    ),
    "frames, sets, slots and counters": (
        """
        import collections, itertools, pandas
        class Slotted:
            __slots__ = "value", "other"
        frame, slotted = pandas.DataFrame({"a": range(9), "b": 0.0}), Slotted()
        recent, seen, numbers, long = collections.deque(maxlen=3), set(), itertools.count(), list(range(5000))
        """,
        """
        for turn in range(9):
            step()
            frame.loc[turn, "b"] = slotted.value = random.random()
            recent.append(next(numbers)), seen.add(f"turn {turn}"), long.pop(turn)
        outcome = digests(b=frame.b.values, slot=slotted.value, rest=[list(recent), sorted(seen), long, next(numbers)])
        """,
    ),
    "aliases and views": (
        "table = np.zeros((9, 2))\nfirst, second = [], []",
        """
        column = live = None
        for turn in range(9):
            step()
            column, live = table[:, 1] if column is None else column, live or model.state_dict()
            column[turn] = live["0.weight"].sum()
            first, second = second, first
            first.append(turn)
        outcome = digests(table=table, first=first, second=second, live=live)
        """,
    ),
    "a model that changes": (
        "",
        """
        model[0].requires_grad_(False)
        for turn in range(9):
            if turn == 1:
                model[0].requires_grad_(True)
                model.append(nn.Linear(2, 2))
                optimizer.add_param_group({"params": model[-1].parameters(), "lr": 0.1})
                model[4].register_forward_hook(lambda layer, x, y: y * 2)
            step()
        outcome = digests(model=model, optimizer=optimizer)
        """,
    ),
    "while, break and else": (
        "",
        """
        turn, notes = 0, []
        while True:
            step()
            if (turn := turn + 1) == 5:
                break
        for later in [3, 4]:
            step()
        else:
            notes.append("ran out")
        outcome = digests(model=model, notes=notes, turns=(turn, later))
        """,
    ),
    "folds in a comprehension": (
        "def fit(seed):\n    for turn in range(4):\n        step()\n    return model[0].weight.sum().item()",
        "outcome = digests(scores=[fit(seed) for seed in range(3)])",
    ),
    "bars, logs and a decorator": (
        """
        import functools, logging, tqdm.auto
        def logged(function):
            @functools.wraps(function)
            def call(*arguments):
                logging.getLogger("training").info("begins")
                return function(*arguments)
            return call
        class Fitter:
            @logged
            def __call__(self, loader):
                for epoch in tqdm.auto.trange(3):
                    self.bar = tqdm.auto.tqdm(enumerate(loader))
                    for number, (x, y) in self.bar:
                        step(x, y)
                    with open("history.csv", "a") as file:
                        print(epoch, model[0].weight.sum().item(), file=file)
        """,
        "Fitter()(DataLoader(Noisy(), 32, True))\noutcome = digests(model=model, log=open('history.csv').read())",
    ),
    "accelerate": (
        """
        import accelerate
        accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2)
        model, optimizer, loader = accelerator.prepare(model, optimizer, DataLoader(Noisy(), 12, shuffle=True))
        """,
        """
        for epoch in range(2):
            for x, y in loader:
                with accelerator.accumulate(model):
                    accelerator.backward(nn.functional.cross_entropy(model(x), y))
                    optimizer.step()
                    optimizer.zero_grad()
                    tick()
        outcome = digests(model=model)
        """,
    ),
    "persistent workers that do not draw": (
        "loader = DataLoader(list(zip(X, Y)), 48, shuffle=True, num_workers=1, persistent_workers=True)",
        "for epoch in range(4):\n    for x, y in loader:\n        step(x, y)\noutcome = digests(model=model)",
    ),
    "buffers, hooks and switches": (
        "import io\nbest, notes = io.BytesIO(), io.StringIO()",
        """
        torch.set_float32_matmul_precision("highest")
        for turn in range(9):
            if turn == 0:
                torch.save(model[0].weight, best)
                model[0].weight.register_hook(lambda gradient: gradient * 0)
                torch.set_float32_matmul_precision("high")
            step()
            print(turn, file=notes)
        precision = torch.get_float32_matmul_precision()
        torch.set_float32_matmul_precision("highest")
        outcome = digests(model=model, best=len(best.getvalue()), notes=notes.getvalue(), precision=precision)
        """,
    ),
    "a folder that each session names anew": (
        "import csv, tempfile, time\nbegan_at, name = time.time(), time.strftime('%Y%m%d-%H%M%S')",
        """
        with tempfile.TemporaryDirectory() as folder, open(f"{name}.csv", "w") as file:
            best, rows = os.path.join(folder, "best.pt"), csv.writer(file)
            torch.save(model.state_dict(), best)
            for turn in range(9):
                step()
                rows.writerow([turn, time.time() > began_at])
                turn or torch.save(model.state_dict(), best)
            kept = torch.load(f"{folder}/best.pt")
        outcome = digests(best=kept, rows=open(f"{name}.csv").read())
        """,
    ),
    "folds that are skipped if their file exists": (
        "scores = []",
        """
        for fold in range(2):
            if os.path.exists(f"fold{fold}.pt"):
                continue
            for turn in range(6):
                step()
                torch.save(model.state_dict(), f"fold{fold}.pt")
            scores.append(fold)
        outcome = digests(model=model, scores=scores, files=sorted(name for name in os.listdir() if "fold" in name))
        """,
    ),
    "rows that are shuffled in place": (
        "rows = list(zip(X.split(24), Y.split(24)))",
        """
        for epoch in range(3):
            random.shuffle(rows)
            for x, y in rows:
                step(x, y)
        outcome = digests(model=model)
        """,
    ),
    "endless loaders": (
        """
        import itertools
        loader = DataLoader(Noisy(), 48, shuffle=True)
        def endless():
            while True:
                yield from loader
        """,
        """
        for turn, cached, fresh in zip(range(9), itertools.cycle(loader), endless()):
            step(torch.cat([cached[0], fresh[0]]), torch.cat([cached[1], fresh[1]]))
        outcome = digests(model=model)
        """,
    ),
    "a loop around Keras": (
        """
        os.environ["KERAS_BACKEND"] = "torch"
        import keras
        keras.utils.set_random_seed(1)
        layers = keras.Sequential([keras.Input((12,)), keras.layers.Dropout(0.2), keras.layers.Dense(1)])
        layers.compile("adam", "mse")
        ticking, losses = keras.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: tick()), []
        """,
        """
        for epoch in range(8):
            losses += layers.fit(X.numpy(), Y.numpy(), 48, verbose=0, callbacks=[ticking]).history["loss"]
        outcome = digests(weights=layers.get_weights(), losses=losses)
        """,
    ),
    "pyplot's figures": (
        "import matplotlib.pyplot as plt",
        """
        plt.figure(1), plt.figure(2)
        for turn in range(9):
            step()
            plt.close(1)
            for number in (2, 7 if turn else 5):
                plt.figure(number)
                plt.plot([turn, random.random()])
        outcome = {n: [(one.get_ydata()[1], one.get_color()) for one in plt.figure(n).gca().lines] for n in (2, 5, 7)}
        outcome = digests(lines=outcome, figures=plt.get_fignums())
        plt.close("all")
        """,
    ),
    "a training that is skipped if its result exists": (
        "",
        """
        if not os.path.exists("model.pt"):
            for turn in range(9):
                step()
            torch.save(model.state_dict(), "model.pt")
        outcome = digests(model=torch.load("model.pt"))["model"]
        """,
    ),
    "checkpoints that are deleted": (
        "os.makedirs('saves', exist_ok=True)\nos.path.exists('saves/last.pt') or torch.save(0, 'saves/last.pt')",
        """
        for turn in range(9):
            step()
            torch.save(model.state_dict(), f"saves/turn{turn}.pt"), torch.save(turn, "saves/last.pt")
            turn and os.remove(f"saves/turn{turn - 1}.pt")
        outcome = digests(files={name: torch.load(f"saves/{name}") for name in sorted(os.listdir("saves"))})
        """,
    ),
    "a log whose header a cell above writes": (
        "open('log.csv', 'w').write('turn')",
        """
        for turn in range(9):
            step()
            with open("log.csv", "a") as log:
                log.write(f" {turn}")
        outcome = digests(log=open("log.csv").read())
        """,
    ),
    "links": (
        "import pathlib\npathlib.Path('first.txt').write_text('first')",
        """
        def point_at(name):
            for link, make in (("soft.txt", os.symlink), ("hard.txt", os.link)):
                pathlib.Path(link).unlink(missing_ok=True), make(name, link)
        point_at("first.txt")
        for turn in range(9):
            step()
            turn or (pathlib.Path("best.txt").write_text("the best"), point_at("best.txt"))
        outcome = digests(texts=[open(f"{name}.txt").read() for name in ("first", "soft", "hard", "best")])
        """,
    ),
    "a cache that draws, and the environment": (
        "import functools\nnoise = functools.cache(lambda number: torch.randn(12))",
        """
        os.environ["BEST"] = "none"
        for turn in range(9):
            step(X + noise(turn % 2))
            turn or os.environ.update(BEST=str(random.random()))
        outcome = digests(model=model, best=os.environ.pop("BEST"))
        """,
    ),
    "a study, a temporary folder and a mapped array": (
        """
        import optuna, tempfile
        study, folder = optuna.create_study(sampler=optuna.samplers.RandomSampler(1)), tempfile.mkdtemp()
        mapped = np.lib.format.open_memmap("mapped.npy", "w+", "f8", (9,))
        """,
        """
        for turn in range(9):
            step()
            mapped[turn] = (trial := study.ask()).suggest_float("x", 0, 1)
            study.tell(trial, mapped[turn])
            turn or torch.save(model.state_dict(), f"{folder}/first.pt")
        mapped.flush()
        outcome = digests(values=[trial.value for trial in study.trials], mapped=np.load("mapped.npy"))
        outcome |= digests(first=torch.load(f"{folder}/first.pt"))
        """,
    ),
    "updates by hand": (
        "weight = torch.zeros(12, requires_grad=True)",
        """
        for turn in range(20):
            ((X @ weight - Y) ** 2 * torch.rand(96)).mean().backward()
            with torch.no_grad():
                weight -= 0.1 * weight.grad
                weight.grad = None
            tick()
        outcome = digests(weight=weight)
        """,
    ),
}


@pytest.mark.parametrize("name", ODD_STATE)
def test_state_in_odd_places(sessions, name):
    above, cell = ODD_STATE[name]
    assert_goes_on(sessions, Notebook(SPLIT, MODEL + textwrap.dedent(above), cell))


def test_a_tensor_that_a_point_holds_can_still_grow(sessions):
    cell = "for turn in range(9):\n    step()\n    torch.arange(turn * 99.0, out=grown)\noutcome = len(grown)"
    notebook = Notebook(SPLIT, f"{MODEL}grown = torch.zeros(1)", cell)
    assert sessions.run(notebook, AT_ONCE).status == "ok"
    sessions.forget()
    assert (last := sessions.run(notebook, RESUME)).outcome == 8 * 99, last.text


def test_the_models_of_earlier_folds_are_freed(sessions):
    cell = """
        import gc, weakref
        living = []
        for fold in range(3):
            model = make_model()
            optimizer = torch.optim.Adam(model.parameters())
            for turn in range(15):
                step()
            gc.collect()
            living.append(sum(type(one) is nn.Sequential for one in gc.get_objects()))
        outcome = living
    """
    # An earlier test's model may be freed on the way.
    living = sessions.run(Notebook(SPLIT, MODEL, cell), RESUME).outcome
    assert living == sorted(living, reverse=True)
