"""State that is more than its values: shared memory, classes, hooks, the order of a set, and what a queue holds."""

import pickle
import random

import pytest

from xeus_distributed import _core

from .notebooks import MODEL, RANKS, SPLIT, Notebook
from .sessions import AT_ONCE, RESUME, assert_goes_on

pytestmark = pytest.mark.recovery

# Each has the cells above, what a turn does, and what must end as in an unbroken run.
CASES = {
    "a new tensor on a new array": (
        "kept = {}",
        "if not kept: kept.update(array=(array := np.zeros(8, 'f')), tensor=torch.from_numpy(array[2:]))\n"
        "kept['array'][turn + 2] = turn + 1",
        "kept['tensor'].tolist()",
    ),
    "a new array on old weights": (
        "kept = []",
        "if not kept: kept.append(model[0].weight.detach().numpy().T[::-1])",
        "float(kept[0].sum())",
    ),
    "a new tensor on an old array": (
        "array, kept = np.zeros((6, 2)), []",
        "kept.append(torch.from_numpy(array[:, 1])); array[turn] = turn + 1",
        "[tensor.tolist() for tensor in kept]",
    ),
    "two new views of a new array": (
        "kept = []",
        "if not kept: kept += [(array := np.zeros(9))[:6], array[2:]]; del array\nkept[0][turn] = turn + 1",
        "kept[1].tolist()",
    ),
    "a set that shrinks": (
        "pool, picks = set(range(3000)), []",
        "for item in random.sample(list(pool), 495): pool.remove(item)\npicks.append(list(pool)[:9])",
        "picks",
    ),
    "a set that grows": (
        "import types; kept = types.SimpleNamespace(old=set(), new=None)",
        "kept.new = kept.new or set()\n"
        "for items in (kept.old, kept.new): items.update(np.random.randint(9999, size=30)); items.pop()",
        "[[*map(int, items)] for items in (kept.old, kept.new)]",
    ),
    "a queue": (
        "import queue; best, kept = queue.PriorityQueue(), []",
        "best.put(-turn); kept = kept or [queue.LifoQueue(9)]; kept[0].put(turn)",
        "[[items.get_nowait() for _ in range(items.qsize())] for items in (best, kept[0])]",
    ),
    "futures": (
        "import concurrent.futures, time; pool, kept = concurrent.futures.ThreadPoolExecutor(1), []",
        "kept.append(pool.submit(lambda turn: time.sleep(0.05) or turn, turn))",
        "[future.result(9) for future in kept]",
    ),
    "a pool's results": (
        "import multiprocessing.pool, time; pool, kept = multiprocessing.pool.ThreadPool(1), []",
        "kept.append(pool.apply_async(lambda turn: time.sleep(0.05) or turn, [turn]))",
        "[result.get(9) for result in kept], pool.close()",
    ),
    "shared values": (
        "import multiprocessing as mp; total, row, raw = mp.Value('d', 1), mp.Array('i', 6), mp.RawValue('i', 0)",
        "total.value *= 1.5; row[turn] = turn; raw.value += 1",
        "total.value, row[:], raw.value",
    ),
    "a lazy layer": (
        "model = nn.Sequential(nn.LazyLinear(8), nn.LazyBatchNorm1d(), nn.LazyLinear(2))\n"
        "optimizer = torch.optim.Adam(model.parameters(), 0.01)",
        "pass",
        "repr(model)",
    ),
    "a layer that is parametrized": (
        "",
        "if turn == 0: nn.utils.parametrizations.spectral_norm(model[0])",
        "type(model[0]).__name__",
    ),
    "a copy of a parametrized layer": (
        "nn.utils.parametrizations.weight_norm(model[0]); kept = []\n"
        "optimizer = torch.optim.Adam(model.parameters(), 0.01)",
        "kept.append(copy.deepcopy(model))",
        "[each[0].weight.sum().item() for each in kept]",
    ),
    "a layer that gets another class": (
        "class Halved(nn.Linear):\n    forward = lambda self, rows: nn.Linear.forward(self, rows) / 2",
        "model[0].__class__ = Halved if turn < 3 else nn.Linear",
        "type(model[0]).__name__",
    ),
    "a hook that is removed": (
        "handles = [model.register_forward_hook(lambda *call, by=by: call[2] * by) for by in (2, 3)][::-1]\n"
        "for _ in range(9): model.register_forward_hook(print).remove()",
        "if turn == 0: handles.pop().remove()",
        "len(handles)",
    ),
    "rows that long lists share": (
        "rows = [dict(label=0, tags=[]) for _ in range(1500)]; train, picked = rows[:1200], []",
        "random.shuffle(train); train[0]['label'] += 1; train[1]['tags'].append(turn)\n"
        "picked.append(train.pop()); picked[0]['label'] += 1",
        "digests(rows=rows, train=train), [any(row is one for one in rows) for row in picked]",
    ),
    "rows of a long list that is replaced": (
        "rows = [[0] for _ in range(1003)]; pool = rows[:]",
        "pool[0][0] = turn + 1; pool[9].append(torch.ones(1)); pool = pool[1:]",
        "digests(rows=rows), pool[-1] is rows[-1]",
    ),
    "a decorated function": (
        "average = copy.deepcopy(model)\n"
        "@torch.no_grad()\n@torch.autocast('cpu')\ndef update(): average[0].weight.lerp_(model[0].weight, 0.1)",
        "update()",
        "digests(average=average)",
    ),
    "a function behind a library's dispatch": (
        "import contextlib, functools; seen, note = [], functools.singledispatch(print)\n"
        "note.register(int, contextlib.contextmanager(lambda turn: (yield seen.append(turn))))",
        "with note(turn): pass",
        "seen",
    ),
    "a list's own method": ("kept = []; keep = kept.append", "keep(turn)", "kept"),
    "a library's object in a library's closure": (
        "from torch.optim.lr_scheduler import StepLR\n"
        "schedule = StepLR(torch.optim.SGD([nn.Parameter(X[0])]), 1); advance = torch.no_grad()(schedule.step)",
        "advance()",
        "schedule.last_epoch",
    ),
    "a global hook": (
        "calls = []\ndef count(*_): calls.append(0)\nhook = nn.modules.module.register_module_forward_hook(count)",
        "pass",
        "len(calls), hook.remove()",
    ),
    "a hook that has noted something before it is removed": (
        "seen = []; handles = [model.register_forward_pre_hook(lambda *_: seen.append(0))]",
        "if turn == 0: model(X); handles.pop().remove()",
        "seen",
    ),
    "a model that is trained and then replaced": (
        "first = model",
        "if turn == 0: step(); model = copy.deepcopy(model); optimizer = torch.optim.Adam(model.parameters())",
        "digests(first=first)",
    ),
    "layers that only a compiled object holds": (
        "import itertools; one, two = nn.Linear(2, 2), nn.Linear(2, 2); layers = itertools.cycle([one, two])",
        "next(layers).weight.data += 1",
        "digests(one=one, two=two)",
    ),
    "a list that loses its name": (
        "logs = {'first': []}; log = logs['first']",
        "log.append(turn); log = log if turn else []",
        "logs",
    ),
    "a handler of a logger": (
        "import logging; lines, log = [], logging.Logger('own')\n"
        "log.addHandler(type('Keeping', (logging.Handler,), {'emit': lambda _, line: lines.append(line.msg)})())",
        "log.warning(turn)",
        "lines",
    ),
    "a module that a function imports": (
        "import fitting\ndef count():\n    from fitting import SEEN\n    SEEN['turns'] += 1",
        "count()",
        "dict(fitting.SEEN)",
    ),
    "a module that a turn imports first": (
        "import sys; sys.modules.pop('late', None)\n"
        "open('late.py', 'w').write('import torch\\nNOISE, _seen, NONE = torch.randn(3), [], object()\\n'\n"
        "    'def note(turn, seen=_seen, by=NONE): seen.append(turn * (by is NONE))')\n"
        "def count(turn):\n    import late\n    late.note(turn)",
        "count(turn)",
        "sys.modules['late']._seen, sys.modules['late'].NOISE.tolist()",
    ),
    "a thread's own variables": (
        "import threading; own = threading.local()",
        "own.sum = vars(own).get('sum', 1) + turn",
        "own.sum",
    ),
    "polars's frames": (
        "import polars as pl; scores, log = pl.DataFrame({'p': [0] * 6}), pl.DataFrame({'p': [9]})\n"
        "row, same = pl.Series([0] * 6), (scores,)",
        "scores[turn, 'p'] = row[turn] = turn + 1; log.extend(scores[turn])",
        "same[0].rows(), log.rows(), row.to_list()",
    ),
    "a package whose spec has a Path": (
        "import email, pathlib; email.__spec__.submodule_search_locations = [pathlib.Path(*email.__path__)]\n"
        "def quote(turn):\n    from email import utils\n    return utils.quote(str(turn))",
        "last = quote(turn)",
        "last",
    ),
    "an image": (
        "from PIL import Image, ImageDraw; sheet = Image.new('L', (6, 1))",
        "pen = ImageDraw.Draw(sheet); pen.point((turn, 0), turn + 1); del pen",
        "sheet.tobytes()",
    ),
    "a vocabulary that numbers itself": (
        "import collections, itertools; words = collections.defaultdict(itertools.count().__next__)",
        "words[str(turn)]",
        "dict(words)",
    ),
    "a traced model": ("model = torch.jit.trace(model, X, check_trace=False)", "pass", "0"),
    "a queue that a thread empties": (
        "import queue, threading; lines = queue.Queue()\n"
        "threading.Thread(target=lambda: [lines.task_done() for _ in iter(lines.get, None)], daemon=True).start()",
        "lines.put(turn)",
        "lines.join(), lines.put(None)",
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_a_loop_goes_on_with(sessions, case):
    above, turn, result = CASES[case]
    lines = "".join(f"    {line}\n" for line in turn.splitlines())
    cell = f"for turn in range(6):\n{lines}    step()\noutcome = digests(model=model), {result}"
    assert_goes_on(sessions, Notebook(SPLIT, MODEL + above, cell), stops=2)


def test_a_new_dict_at_the_address_of_a_freed_one_is_new(sessions):
    cell = """
        for fold in range(4):
            unused.clear()
            groups = [{} for _ in range(500)]
            for group, weight in zip(groups, [*model.parameters(), *torch.zeros(500)]):
                group["params"] = [weight]
            optimizer = torch.optim.Adam(groups)
            step()
        outcome = digests(model=model)
    """
    assert_goes_on(sessions, Notebook(SPLIT, MODEL + "unused = [{'other': 1} for _ in range(99)]", cell), stops=1)


def test_a_second_try_undoes_what_a_hook_has_noted_and_keeps_the_users_own_changes(sessions):
    above = f"{MODEL}calls, notes = [], []\n"
    above += "hook = nn.modules.module.register_module_forward_hook(lambda *_: calls.append(0))"
    notebook = Notebook(SPLIT, above, "model(X)\nfor turn in range(6):\n    step()\noutcome = len(calls)")
    unbroken = sessions.run(notebook)
    sessions.kernel.ok("hook.remove()")
    sessions.run(notebook, AT_ONCE)
    sessions.kernel.ok("notes.append('mine')")
    last = sessions.run(notebook, RESUME, runs_above=False)
    assert (last.outcome, sessions.kernel.value("hook.remove() or notes")) == (unbroken.outcome, ["mine"])


def test_the_state_of_a_hook_that_compresses_gradients_goes_on(sessions):
    cell = """
        from torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook import PowerSGDState, powerSGD_hook
        model = nn.parallel.DistributedDataParallel(model)
        model.register_comm_hook(PowerSGDState(None, start_powerSGD_iter=2, min_compression_rate=0.5), powerSGD_hook)
        for turn in range(9):
            step(X[rank::2], Y[rank::2])
        outcome = digests(model=model)
    """
    assert_goes_on(sessions, Notebook(RANKS, MODEL, cell), stops=4)


def test_a_batch_counts_by_its_numbers_and_a_compiled_function_by_its_code(sessions):
    above = f"""import numba{MODEL}
class Noted(torch.Tensor):
    pass

def batches():
    for index in range(4):
        batch = X.clone().as_subclass(Noted)
        batch.origin = os.urandom(4)
        yield batch

@numba.njit
def doubled(number):
    return 2 * number
"""
    cell = "for batch in batches():\n    step(X * doubled(1))\noutcome = digests(model=model)"
    notebook = Notebook(SPLIT, above, cell)
    assert_goes_on(sessions, notebook, stops=1)
    sessions.clear()
    sessions.forget()
    sessions.run(notebook, AT_ONCE)
    sessions.forget()
    refused = sessions.run(notebook._replace(above=above.replace("2 * number", "3 * number")), RESUME)
    assert "this has changed: the code of `doubled`" in refused.text, refused.text


@pytest.mark.parametrize("cell", ["for turn in range(30):\n    tick()\nstep()", "list(map(tick, range(30)))"])
def test_work_without_a_step_says_that_it_is_not_saved(sessions, cell):
    last = sessions.run(Notebook(SPLIT, f"{MODEL}outcome = None", cell), RESUME)
    assert "resume=on saves nothing" in last.text, last.text


@pytest.mark.parametrize("seed", range(20))
def test_a_set_that_is_laid_out_behaves_as_the_first_did(seed):
    def change(items, draws):
        for _ in range(draws.randrange(300)):
            item = draws.randrange(-3, 500) * draws.choice([1, 64])
            draws.choice([items.add, items.add, items.discard, lambda _: items and items.pop()])(item)

    first = set()
    change(first, random.Random(seed))
    second = pickle.loads(pickle.dumps(first))
    _core.lay_out_set(second, _core.layout_of_set(first))
    for items in (first, second):
        change(items, random.Random(-seed))
    assert [*map(hash, first)] == [*map(hash, second)] and first == second
    _core.lay_out_set(other := {"a", "b"}, _core.layout_of_set(first))
    assert other == {"b", "a"}
    with pytest.raises(ValueError, match="no layout"):
        _core.lay_out_set(second, b"\xff" * 40)
