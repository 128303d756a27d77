"""A save holds the user's variables as one graph, and `recover` leaves the notebook consistent."""

import shutil

import pytest

from ..support.kernel import FORGET_NAMES, IMPORT_TORCH

ONE, D = "%%distributed nprocs=1", "%%distributed nprocs=2"
COMMON = f"""{IMPORT_TORCH}
import copy, os, threading, time, types
from torch import nn
def step(model, optimizer):
    optimizer.zero_grad()
    model(torch.ones(2, 2)).sum().backward()
    optimizer.step()
def same(first, second):
    return all(torch.equal(a, b) for a, b in zip(first.parameters(), second.parameters(), strict=True))
torch.manual_seed(0)
"""
SGD = "opt = torch.optim.SGD(model.parameters(), 0.1, momentum=0.5)"
PLAIN = "plain = copy.deepcopy(model); step(plain, torch.optim.SGD(plain.parameters(), 0.1))"


@pytest.fixture
def kernel(shared_xdistributed):
    shutil.rmtree(shared_xdistributed.state / "xeus-distributed", ignore_errors=True)
    start_again(shared_xdistributed)
    return shared_xdistributed


def start_again(kernel):
    kernel.ok(FORGET_NAMES)
    kernel.ok(COMMON)


def stored_bytes(kernel):
    return b"".join(path.read_bytes() for path in kernel.state.rglob("*") if path.is_file())


def test_a_list_of_stepped_tensors_comes_back_as_that_list(kernel):
    kernel.ok("weights = [torch.ones(1, requires_grad=True) for _ in range(30)]; opt = torch.optim.SGD(weights, 1)")
    kernel.fails(f"{ONE}\nsum(weights).backward(); opt.step()\n1 / 0", "RankError", "saved `weights`, `opt`")
    kernel.ok("%distributed recover\nassert not any(weights) and opt.param_groups[0]['params'][29] is weights[29]")


def test_a_functions_model_is_saved_beside_the_global_and_replaces_no_unrelated_variable(kernel):
    kernel.ok(f"model = nn.Linear(2, 1); first = copy.deepcopy(model); {PLAIN}")
    kernel.ok(f"def train(model):\n    {SGD}\n    step(model, opt)")
    kernel.fails(f"{ONE}\ntrain(copy.deepcopy(model))\n1 / 0", "RankError")
    kernel.ok("opt = 'mine'\n%distributed recover")
    assert kernel.value("same(model, first), same(recovered_model, plain), opt") == (True, True, "mine")
    assert kernel.value("recovered_opt.param_groups[0]['params'][0] is recovered_model.weight")
    kernel.fails(f"{ONE}\ntrain(nn.Linear(2, 1))\n1 / 0", "RankError", "saved `model`")
    assert "stays" in kernel.ok("%distributed recover model\nassert same(model, first)").out


def test_what_a_function_changes_after_its_last_step_is_saved_and_its_files_are_closed(kernel):
    cell = kernel.fails(
        f"""
        {ONE}
        def main():
            model, best, log = nn.Linear(2, 1), None, open("log", "w")
            {SGD}
            step(model, opt)
            best = copy.deepcopy(model); log.write("written")
        main()
        print(open("log").read())
        1 / 0
        """,
        "RankError",
    )
    assert cell.lines == ["[rank 0] written"]
    kernel.ok("%distributed recover\nassert same(best, model)")


@pytest.mark.parametrize(
    "average",
    ["copy.deepcopy(model)", "types.SimpleNamespace(parameters=[p.data.clone() for p in model.parameters()])"],
)
def test_an_average_that_a_pull_leaves_behind_is_named(kernel, average):
    kernel.ok(f"model, teacher = nn.Linear(2, 1), nn.Linear(2, 1); {SGD}; ema = {average}")
    weights = "ema.parameters()" if average.startswith("copy") else "ema.parameters"
    cell = f"{ONE} pull=model\nstep(model, opt); teacher(torch.ones(2))\nfor p in {weights}: p.data += 1"
    said = kernel.ok(cell).err
    assert "trained `ema` and did not pull it" in said and "teacher" not in said


def test_a_long_cell_saves_the_average_and_each_ranks_part_beside_a_pull(kernel):
    kernel.ok("model = nn.ModuleList([nn.Linear(2, 1), nn.Linear(2, 1)]); first = copy.deepcopy(model)")
    train = "step(model[rank], torch.optim.SGD(model.parameters(), 1))"
    assert "lacks the others" in kernel.ok(f"{D} pull=model\n{train}").err
    kernel.ok("model = copy.deepcopy(first)")
    assert "recover model rank=1" in kernel.ok(f"{D} pull=model\n{train}\ntime.sleep(10)").err
    trained = "[not same(*pair) for pair in zip(model, first)]"
    assert kernel.value(trained) == [True, False]
    for rank in (1, 0):
        assert f"lacks what rank {1 - rank} trained" in kernel.ok(f"%distributed recover model rank={rank}").out
        assert kernel.value(trained) == [rank == 0, rank == 1]
    kernel.ok(f"model = nn.Linear(2, 1); {SGD}; ema = copy.deepcopy(model)")
    cell = f"{D} pull=model\nstep(model, opt); ema.load_state_dict(model.state_dict())\ntime.sleep(10)"
    assert "%distributed recover ema\n" in kernel.ok(cell).err
    kernel.ok("pulled = model\n%distributed recover ema\nassert model is pulled and same(ema, model)")


def test_a_checkpoint_that_the_cell_loaded_does_not_count_as_trained(kernel):
    kernel.ok(f"model = nn.Linear(2, 2); {SGD}; step(model, opt)")
    kernel.ok("torch.save([model.state_dict(), opt.state_dict()], 'checkpoint.pt'); del opt")
    loading = f"{SGD}; loaded = torch.load('checkpoint.pt'); opt.load_state_dict(loaded[1])"
    assert kernel.ok(f"{ONE} pull=model\n{loading}\nstep(model, opt)").err == ""


def test_every_scheduler_and_scaler_is_saved(kernel):
    cell = f"""
        {ONE}
        model = nn.Linear(2, 1); {SGD}
        scalers = torch.amp.GradScaler("cpu", 2.0), torch.amp.GradScaler("cpu", 4.0, growth_interval=1)
        for scaler in scalers:
            scaler.scale(model(torch.ones(2)).sum()).backward(); scaler.step(opt); scaler.update()
        late = torch.optim.lr_scheduler.ReduceLROnPlateau(opt, "max"); late.step(3)
        1 / 0
    """
    kernel.fails(cell, "RankError")
    start_again(kernel)
    kernel.ok("%distributed recover\nassert late.optimizer is opt")
    assert kernel.value("[one.get_scale() for one in scalers], late.best, late.mode") == ([2, 8], 3, "max")


LEARNER = """
class Learner:
    def __init__(self):
        self.model = nn.Linear(2, 1); self.steps = 0
    def fit(self):
        self.rows = (row for row in range(3)); self.locks = {"log": threading.Lock()}
        for _ in range(3):
            self.model(torch.ones(2)).sum().backward()
            for weight in self.model.parameters():
                weight.data -= weight.grad; weight.grad = None
            self.steps += 1
learn = Learner(); plain = copy.deepcopy(learn); plain.fit()
"""


@pytest.mark.parametrize("way", ["\nlearn.fit(); 1 / 0", "pull=learn\nlearn.fit()", "pull=learn.model\nlearn.fit()"])
def test_an_object_that_trains_without_an_optimizer_comes_back_trained(kernel, way):
    kernel.ok(LEARNER)
    cell = kernel.run(f"{ONE} {way}")
    assert "`learn.rows`, `learn.locks['log']`" in cell.text, cell.text
    if cell.status != "ok":
        assert "at step 3" in kernel.ok("%distributed recover").out
    assert kernel.value("same(learn.model, plain.model), learn.steps, learn.rows") == (True, 3, None)


def test_a_model_that_only_a_class_or_a_module_holds_is_saved(kernel):
    (kernel.folder / "script.py").write_text("import torch\nnet = torch.nn.Linear(2, 1)")
    cell = f"""
        {ONE}
        import script
        class State: net = nn.Linear(2, 3)
        for holder in (script, State): step(holder.net, torch.optim.SGD(holder.net.parameters(), 1))
        1 / 0
    """
    kernel.fails(cell, "RankError")
    kernel.ok("%distributed recover")
    assert kernel.value("sorted([model.out_features, recovered_model.out_features])") == [1, 3]


FRAGILE = """
class Fragile(nn.Sequential):
    def __setstate__(self, state): raise ValueError("it does not load")
class Unpicklable(nn.Sequential):
    def __getstate__(self): raise TypeError("it does not pickle")
"""


@pytest.mark.parametrize("kind", ["Fragile", "Unpicklable"])
def test_the_weights_of_a_model_that_cannot_come_back_are_loaded_whole_or_not_at_all(kernel, kind):
    make = f"torch.manual_seed(0); model = {kind}(nn.Linear(2, 2), nn.Linear(2, {{}}))"
    kernel.ok(f"{FRAGILE}{make.format(1)}\nplain = nn.Sequential(*model); {SGD}; step(plain, opt); del opt")
    kernel.fails(f"{ONE}\n{make.format(1)}; {SGD}; step(model, opt)\n1 / 0", "RankError", "saved `model`")
    kernel.ok(f"{make.format(3)}; first = model[0].weight.clone()\n%distributed recover")
    assert kernel.value("model[0].weight.equal(first), recovered_model['0.weight'].equal(plain[0].weight)") == (
        True,
        True,
    )
    assert "Loaded the weights" in kernel.ok(f"{make.format(1)}\n%distributed recover").out
    assert kernel.value("same(model, plain), opt.param_groups[0]['params'][0] is model[0].weight") == (True, True)


def test_no_optimizer_is_left_without_its_model_and_a_holder_of_the_old_one_is_named(kernel):
    kernel.ok(f"model = nn.Linear(2, 1); {SGD}")
    cell = f"{ONE}\nstep(model, torch.optim.SGD(model.parameters(), 1))\n1 / 0"
    kernel.fails(cell, "RankError")
    assert "`opt` now steps the recovered weights" in kernel.ok("%distributed recover").out
    assert kernel.value("opt.param_groups[0]['params'][0] is model.weight")
    kernel.ok("learn = types.SimpleNamespace(parts=[model])")
    assert "`opt`, `learn` still hold the `model` from before" in kernel.ok("%distributed recover").out


def test_an_optimizer_for_each_parameter_is_saved(kernel):
    cell = f"""
        {D}
        weights = nn.ParameterList(torch.ones(1) for _ in range(300))
        opts = [torch.optim.SGD([weight], 1) for weight in weights]
        sum(weights).backward()
        for opt in opts: opt.step()
        1 / 0
    """
    kernel.fails(cell, "RankError", "at step 300")
    kernel.ok(
        "%distributed recover\nassert not any(weights) and opts[299].param_groups[0]['params'][0] is weights[299]"
    )


TOKEN = "made-up-token-71"
TRAINER = f"""
secret = "made-up-" + "token-71"  # {TOKEN}
class CFG: key = "{TOKEN}"
class Net(nn.Linear):
    def log_in(self, token=secret): return secret, CFG.key
class Trainer:
    def __init__(self, rows):
        self.model, self.rows, self.args = Net(2, 1), rows, types.SimpleNamespace(hub_token=secret, mode="sum")
        self.opt = torch.optim.SGD(self.model.parameters(), 1)
rows = torch.arange(3_000_000)
"""


def test_data_and_texts_are_referred_to_and_not_stored(kernel):
    kernel.ok(TRAINER)
    cell = f"""
        {ONE}
        trainer = Trainer(rows)
        step(trainer.model, trainer.opt)
        header, note = f"Bearer {{secret}}", f"after {{1}} step"
        1 / 0
    """
    kernel.fails(cell, "RankError", "saved `trainer`")
    assert TOKEN.encode() not in stored_bytes(kernel) and len(stored_bytes(kernel)) < 100_000
    kernel.ok("%distributed recover")
    assert kernel.value("trainer.rows is rows, trainer.args.hub_token, header, note") == (
        True, TOKEN, f"Bearer {TOKEN}", "after 1 step",
    )  # fmt: skip
    start_again(kernel)
    said = kernel.ok("rows = torch.zeros(3_000_000)\n%distributed recover\ntrainer.model(torch.ones(2))").out
    assert "the notebook lacks `rows`" in said and kernel.value("trainer.args.mode") == "sum"
    kernel.fails("trainer.rows[0]", "RuntimeError", "was not saved")


def test_a_token_in_the_arguments_of_transformers_trainer_is_in_no_file(kernel):
    kernel.ok(f"import transformers\nos.environ['MADE_UP'] = '{TOKEN}'")
    cell = f"""
        {ONE}
        class Net(nn.Linear):
            def forward(self, x): return {{"loss": super().forward(x).sum()}}
        args = transformers.TrainingArguments(
            "out", max_steps=2, use_cpu=True, report_to=[], save_strategy="no", hub_token=os.environ["MADE_UP"]
        )
        trainer = transformers.Trainer(Net(2, 1), args, train_dataset=[{{"x": torch.ones(2)}}] * 16)
        trainer.train(); args.max_steps = 4
        1 / 0
    """
    kernel.fails(cell, "RankError", "saved `model`, `optimizer`, `lr_scheduler` at step 2")
    assert TOKEN.encode() not in stored_bytes(kernel)
    kernel.ok("%distributed recover\nassert args.hub_token == os.environ.pop('MADE_UP')")


@pytest.mark.parametrize("ending", ["pull=model", ""])
@pytest.mark.parametrize("scripted", ["torch.jit.script({})", "nn.Sequential(torch.jit.script({}))"])
def test_a_scripted_models_weights_are_recovered(kernel, ending, scripted):
    kernel.ok(f"model = nn.Linear(2, 2); {PLAIN}")
    cell = f"{ONE} {ending}\nmodel = {scripted.format('model')}; {SGD}; step(model, opt)\n{'' if ending else '1 / 0'}"
    kernel.fails(cell, "RankError", "saved `model`")
    kernel.ok("%distributed recover")
    assert kernel.value("same(model, plain), model(torch.ones(2)).shape[0]") == (True, 2)


def test_the_optimizers_of_ended_calls_do_not_pile_up(kernel):
    kernel.ok("model = nn.Linear(2, 2)")
    cell = f"""
        {ONE} pull=most
        import weakref
        living, most = weakref.WeakSet(), 0
        def epoch(model):
            {SGD}; living.add(opt); step(model, opt)
            return len(living)
        most = max(epoch(model) for _ in range(20))
    """
    kernel.ok(cell)
    assert kernel.value("most") == 1


def test_what_the_cell_set_up_and_large_state_that_changed_come_back(kernel):
    kernel.ok("model, held_out, stage = nn.Linear(2, 2), [0, 1], 'first'")
    kernel.ok("import collections; queue, replay = torch.zeros(2_000_000), collections.deque()")
    cell = f"""
        {ONE}
        held_out, stage, huge = torch.tensor([7, 3]), "second", torch.zeros(70_000_000)
        {SGD}
        for turn in range(3):
            step(model, opt); queue[: 1000 * turn] = huge[:100_000] = 1; replay.append(torch.ones(1_000_000))
        1 / 0
    """
    kernel.fails(cell, "RankError", "`huge` was not saved")
    kernel.ok("%distributed recover")
    assert kernel.value("held_out.tolist(), stage, queue.sum().item(), len(replay)") == ([7, 3], "second", 2000, 3)


def test_a_token_that_came_late_or_lies_in_a_model_is_in_no_file(kernel):
    (kernel.folder / "late").write_text("made-up-late-7c1d")
    kernel.ok(
        "model = nn.Linear(2, 2); model.settings = {'api_key': 'made-up-' + str(7**12), 'eos_token': '</' + 's>'}"
    )
    kernel.fails(f"{ONE}\n{SGD}; step(model, opt)\nsecret = open('late').read(); header = [secret]\n1 / 0", "RankError")
    assert b"made-up-" not in stored_bytes(kernel) and b"</s>" in stored_bytes(kernel)


def test_a_copy_of_weights_that_differs_between_ranks_is_not_offered_as_the_whole(kernel):
    kernel.ok("model, bank = nn.Linear(2, 2), torch.zeros(5)")
    cell = f"{D} init=gloo\n{SGD}; step(model, opt)\nmine = [one.detach() + rank for one in model.parameters()]"
    kernel.fails(f"{cell}\nbank[rank] = 1; torch.distributed.barrier(); 1 / 0", "RankError")
    said = kernel.ok("%distributed recover").out
    assert [line.split("`")[1] for line in said.splitlines() if "rank=1" in line] == ["mine", "bank"], said


def test_recover_destroys_no_newer_training(kernel):
    kernel.ok(f"model, notes = nn.Linear(2, 2), []; {PLAIN}; {SGD}")
    kernel.fails(f"{ONE}\nstep(model, opt); notes.append(1)\n1 / 0", "RankError")
    assert "before_recover" not in kernel.ok("%distributed recover").out
    kernel.ok("step(model, opt); notes.append(2); further = copy.deepcopy(model)")
    assert "`before_recover`" in kernel.ok("%distributed recover").out
    assert kernel.value("same(model, plain), same(before_recover['model'], further)") == (True, True)
    assert kernel.value("before_recover['notes']") == [1, 2]
    kernel.ok(f"{ONE} pull=model\nstep(model, opt); step(model, opt)")
    kernel.ok("further = copy.deepcopy(model)")
    said = kernel.ok("%distributed recover").out
    assert "has trained and pulled it since" in said and kernel.value("same(model, further), notes") == (True, [1])
    kernel.ok(f"%distributed recover {said.splitlines()[0].split()[-1]}")
    assert kernel.value("same(model, plain)")


def test_one_ranks_share_replaces_none_of_the_notebooks_data(kernel):
    kernel.ok("from torch.utils.data import DataLoader, DistributedSampler")
    kernel.ok("model, rows, losses = nn.Linear(2, 2), torch.randn(8, 2), []; loader = DataLoader(rows)")
    cell = f"""
        {D} init=gloo
        loader, rows, losses = DataLoader(rows, sampler=DistributedSampler(rows)), rows[rank::2], []
        {SGD}
        for epoch in range(2):
            loader.sampler.set_epoch(epoch); rows = rows.flip(0); step(model, opt); losses.append(rank)
        torch.distributed.barrier(); 1 / 0
    """
    kernel.fails(cell, "RankError")
    assert "so the notebook's stay" in kernel.ok("%distributed recover").out
    assert kernel.value("len(loader), len(rows), losses") == (8, 8, [0, 0])


def test_a_closure_and_a_sparse_change_come_back_and_a_scheduler_follows(kernel):
    kernel.ok(f"""
        import numpy
        def counter():
            count = 0
            def next_count():
                nonlocal count; count += 1; return count
            return next_count
        model, next_count, flags = nn.Linear(2, 2), counter(), numpy.zeros(2_000_000); {SGD}
        schedule, handle = torch.optim.lr_scheduler.StepLR(opt, 1), model.register_forward_hook(lambda *_: None)
    """)
    kernel.fails(f"{ONE}\nfor _ in range(3): step(model, opt); flags[next_count()] = 1\n1 / 0", "RankError")
    assert "`handle` still holds" in kernel.ok("%distributed recover").out
    assert kernel.value("next_count(), int(flags.sum()), schedule.optimizer is opt") == (4, 3, True)
