"""What an optimizer trained is saved, asked for or not, and a Stop lands at a step."""

import re

import pytest

from ..support.jobs import MEET, WAIT_FOR
from ..support.kernel import FORGET_NAMES, IMPORT_TORCH, WITH_500_MB, Kernel, is_gone, wait_until
from ..support.small_disk import SmallDisk
from ..support.training import ranks_of, strike

D = "%%distributed nprocs=2"
TRAIN = f"""{WAIT_FOR}
{IMPORT_TORCH}
def step(model, optimizer):
    optimizer.zero_grad()
    model(torch.ones(2, next(model.parameters()).shape[1])).sum().backward()
    optimizer.step()
def same(one, other):
    return all(torch.equal(a, b) for a, b in zip(one.parameters(), other.parameters(), strict=True))
"""


@pytest.fixture
def kernel(shared_xdistributed):
    shared_xdistributed.ok(f"%distributed recover --discard\n{FORGET_NAMES}")
    shared_xdistributed.ok(TRAIN)
    return shared_xdistributed


def size_of_saves(kernel):
    return sum(path.stat().st_size for path in kernel.state.rglob("blobs/*"))


def test_a_forgotten_pull_gets_a_line_and_after_ten_seconds_a_save(kernel):
    kernel.ok("model = torch.nn.Linear(2, 1); before = model.weight.tolist()")
    cell = "optimizer = torch.optim.SGD(model.parameters(), 1)\nstep(model, optimizer)"
    assert kernel.ok(f"{D} pull=model\n{cell}\nmodel.zero_grad()").err == ""
    kernel.ok("before = model.weight.tolist()")
    stored = set(kernel.state.rglob("save.*"))
    quick = kernel.ok(f"{D}\n{cell}")
    assert quick.err.count("\n") == 1 and "trained `model`" in quick.err and "nothing was saved" in quick.err
    assert set(kernel.state.rglob("save.*")) <= stored
    long = kernel.ok(f"""
        {D}
        def main():
            net = torch.nn.Linear(2, 1)
            adam = torch.optim.Adam([*model.parameters(), *net.parameters()])
            schedule = torch.optim.lr_scheduler.StepLR(adam, 1)
            scaler = torch.amp.GradScaler("cpu")
            step(model, adam); schedule.step()
        main()
        time.sleep(10)
    """)
    assert long.err.count("\n") == 1 and "at step 1: %distributed recover" in long.err
    assert kernel.value("model.weight.tolist() == before and 'net' not in globals()")
    kernel.ok("%distributed recover")
    assert kernel.value("model.weight.tolist() != before and model.weight.grad is None")
    assert kernel.value("schedule.optimizer is adam and adam.param_groups[0]['params'][2] is net.weight")
    assert kernel.value("schedule.last_epoch, scaler.get_scale()") == (1, 65536)


def test_a_stop_before_the_pulled_name_exists_saves_what_holds_the_model(kernel):
    cell = kernel.start(f"""
        {D} pull=adapter
        class Trainer:
            def __init__(self):
                self.model = torch.nn.Linear(2, 1)
                self.optimizer = torch.optim.SGD(self.model.parameters(), 1)
            def train(self):
                step(self.model, self.optimizer); print("ready"); time.sleep(600)
        trainer = Trainer()
        trainer.train()
        adapter = trainer.model.state_dict()
    """).until_shown("ready", 2)
    kernel.interrupt()
    assert "saved `trainer` at step 1" in cell.finish(30).text
    kernel.ok("model = 'a name'\n%distributed recover trainer.model")
    assert kernel.value("model, trainer.optimizer.param_groups[0]['params'][0] is trainer.model.weight") == (
        "a name",
        True,
    )
    assert "Nothing was saved." in kernel.fails(f"{D} pull=late\n1 / 0\nlate = 1", "RankError").text


def test_holding_a_functions_model_does_not_keep_it_from_making_room(kernel):
    cell = kernel.ok("""
        %%distributed nprocs=1
        import weakref
        def fold():
            model = torch.nn.Linear(2, 1)
            step(model, torch.optim.SGD(model.parameters(), 1))
            return weakref.ref(model)
        first = fold()
        second = fold()
        torch.cuda.empty_cache()
        print(first(), second())
    """)
    assert cell.lines == ["[rank 0] None None"]


SHARDED = """
from torch.distributed.fsdp import fully_shard
mesh = torch.distributed.device_mesh.init_device_mesh("cpu", (world_size,))
for part in (model[0], model):
    fully_shard(part, mesh=mesh)
optimizer = torch.optim.Adam(model.parameters())
"""
NET = "torch.manual_seed(0)\nmodel = torch.nn.Sequential(torch.nn.Linear(3, {0}), torch.nn.Linear({0}, 1))"


@pytest.mark.parametrize(("options", "width"), [("group=g", 5), ("", 2_000_001)])
def test_a_sharded_model_is_pulled_whole_with_its_optimizer(kernel, options, width):
    kernel.ok(f"{NET.format(width)}\nimport copy\nplain = copy.deepcopy(model)")
    kernel.ok("own = torch.optim.Adam(plain.parameters()); step(plain, own)")
    # The last pass leaves the outer module's parameters gathered.
    kernel.ok(f"{D} init=gloo pull=model,optimizer {options}\n{SHARDED}step(model, optimizer)\nmodel(torch.ones(3));")
    kernel.ok("assert type(model) is torch.nn.Sequential and same(model, plain)")
    kernel.ok("step(model, optimizer); step(plain, own)\nassert same(model, plain)")
    kernel.stop_groups()
    kernel.ok("import io\ntorch.save(model, io.BytesIO())")


@pytest.mark.parametrize("times", [3, pytest.param(20, marks=pytest.mark.slow)])
def test_a_stop_handler_can_write_a_distributed_checkpoint(kernel, times):
    kernel.ok(NET.format(5))
    kernel.ok(f"{D} init=gloo group=g\nimport torch.distributed.checkpoint as dcp\n{SHARDED}")
    for number in range(times):
        cell = kernel.start(f"""
            %%distributed group=g
            steps = 0
            try:
                while True:
                    step(model, optimizer)
                    steps += 1
                    if steps == {3 + number}: print("ready")
            except KeyboardInterrupt:
                dcp.save({{"model": model.state_dict()}}, checkpoint_id="checkpoint{number}")
                print("saved at", steps)
        """).until_shown("ready", 2)
        kernel.interrupt()
        steps = re.findall(r"saved at (\d+)", cell.finish(30).out)
        assert len(steps) == 2 and len(set(steps)) == 1, cell.text
        assert (kernel.folder / f"checkpoint{number}" / ".metadata").exists()
    kernel.stop_groups()


SLOW = f"""
    {D} pull=model
    class Slow(torch.optim.SGD):
        def step(self):
            for number, weight in enumerate(self.param_groups[0]["params"]):
                weight.data += 1
                if self.count == 2 and number == 0: print("half"); wait_for("go")
            self.count += 1
    model = torch.nn.ParameterList([torch.zeros(1), torch.zeros(1)])
    optimizer = Slow(model.parameters(), 1); optimizer.count = 0
    while True:
        optimizer.step(); time.sleep(1)
"""


def test_a_second_stop_interrupts_at_once_but_leaves_no_half_step(kernel):
    cell = kernel.start(SLOW).until_shown("half", 2)
    kernel.interrupt()
    cell.until_shown("waiting for the next step")
    kernel.interrupt()
    (kernel.folder / "go").touch()
    assert "at step 3" in cell.finish(30).text
    (kernel.folder / "go").unlink()
    kernel.ok("%distributed recover\nassert [one.item() for one in model] == [3, 3]")


def test_a_second_stop_still_saves_and_a_third_kills(kernel):
    kernel.ok("""
        class Slow:
            def __reduce__(self):
                print("saving", flush=True); wait_for("go")
                return str, ("whole",)
    """)
    code = f"{D} grace=600 pull=x\nimport signal\nsignal.signal(2, lambda *_: print('ignored'))\n"
    code += "x = Slow()\nprint('ready')\ntime.sleep(600)"
    for stops in (2, 3):
        cell = kernel.start(code).until_shown("ready", 2)
        kernel.interrupt()
        cell.until_shown("ignored", 2)
        kernel.interrupt()
        cell.until_shown("] saving", 2)
        kernel.interrupt() if stops == 3 else (kernel.folder / "go").touch()
        assert ("saved `x`" in cell.finish().text) == (stops == 2)
        (kernel.folder / "go").unlink(missing_ok=True)


def test_equal_values_are_stored_once_across_ranks_and_restarts():
    with Kernel() as kernel:
        cell = "%%distributed nprocs=4 background=j restarts=1 pull=w,b\nimport numpy, os, time\n"
        cell += f"w, b = numpy.arange(1 << 20), bytes(8 << 20){MEET}1 / 0"
        kernel.ok(cell)
        kernel.fails("%distributed attach j", "RankError", "saved `w`, `b`")
        assert 16 << 20 < size_of_saves(kernel) < 17 << 20
        kernel.restart()
        kernel.ok("%distributed recover run=j\nassert w[-1] == (1 << 20) - 1 and len(b) == 8 << 20")


def test_a_result_that_fits_in_memory_only_once_comes_through_the_disk():
    with Kernel(prefix=WITH_500_MB) as kernel:
        kernel.ok(
            "%%distributed nprocs=1 pull=large\nimport numpy\nlarge = numpy.zeros(450_000_000, 'u1'); large[-1] = 7"
        )
        assert kernel.value("int(large[-1])") == 7 and size_of_saves(kernel) > 450_000_000


def test_a_model_comes_back_without_what_belongs_to_its_process(kernel):
    live = "model = torch.nn.Linear(2, 1); model.owner = [model]; model.loader = (row for row in ())"
    assert "without `model.loader`" in kernel.ok(f"{D} pull=model\n{live}").err
    assert kernel.value("model.loader, model.owner[0] is model, list(model(torch.ones(2)).shape)") == (None, True, [1])


def test_a_class_that_cannot_be_rebuilt_is_not_bound_with_a_hole(kernel):
    cell = f"""
        {D} pull=thing,number
        class Bad:
            def __reduce__(self): return int, ("no number",)
        class Thing:
            table = Bad()
        thing, number = Thing(), 1
    """
    kernel.fails(cell, "RankError", "%distributed recover")
    assert (
        "`thing` is not bound" in kernel.ok("%distributed recover\nassert number == 1 and 'thing' not in globals()").out
    )


@pytest.mark.slow
def test_a_store_without_room_says_so_early_and_leaves_out_frozen_weights():
    with SmallDisk() as disk, Kernel(**disk.for_kernel) as kernel:
        build = (
            "model = torch.nn.Sequential(torch.nn.Linear(3000, 2000).requires_grad_(False), torch.nn.Linear(2000, 1))"
        )
        kernel.ok(f"{TRAIN}torch.manual_seed(0)\n{build}")
        cell = "optimizer = torch.optim.SGD(model[1].parameters(), 1)\nstep(model, optimizer)\n1 / 0"
        kernel.fails(f"%%distributed nprocs=1 pull=model\n{cell}", "RankError", "will not fit", "saved `model`")
        kernel.restart()
        assert "saved without its frozen weights" in kernel.ok("%distributed recover").out
        kernel.ok(f"{TRAIN}torch.manual_seed(0)\n{build}\nimport copy\nplain = copy.deepcopy(model)")
        kernel.ok(
            "step(plain, torch.optim.SGD(plain[1].parameters(), 1))\n%distributed recover\nassert same(model, plain)"
        )
        disk.fill()
        kernel.fails(f"{D} pull=x\nx = [1]\n1 / 0", "RankError", "kept in memory", "saved `x`")
        kernel.ok("%distributed recover\nassert x == [1]")


@pytest.mark.parametrize("does_kernel_die_first", [False, True])
def test_a_users_sigterm_handler_runs_once_and_to_its_end(does_kernel_die_first):
    with Kernel() as kernel:
        kernel.start(f"""
            {D} pull=x
            import os, signal, sys, time
            def handle(*_):
                time.sleep(0.5); x.append("handled"); open(f"handled{{rank}}", "a").write("once"); sys.exit()
            x = []
            signal.signal(signal.SIGTERM, handle)
            print("ready"); time.sleep(600)
        """).until_shown("ready", 2)
        for rank in ranks_of(kernel).values() if does_kernel_die_first else ():
            rank.terminate()
        strike(kernel, "kill kernel" if does_kernel_die_first else "terminate all")
        wait_until(lambda: not kernel.processes(), 30)
        assert [path.read_text() for path in kernel.folder.glob("handled*")] == ["once"] * 2
        kernel.restart()
        kernel.ok("%distributed recover\nassert x == ['handled']")


def test_a_users_handler_runs_although_its_signal_missed_the_blocked_call(kernel):
    cell = kernel.ok(f"""
        {D}
        import signal, sys, threading, time
        signal.signal(signal.SIGTERM, lambda *_: (print("handled"), sys.exit()))
        threading.Timer(0.2, signal.raise_signal, [signal.SIGTERM]).start()
        time.sleep(600)
    """)
    assert cell.text.count("handled") == 2


ONE = "%%distributed nprocs=1"
FIT = "model = torch.nn.Linear(600, 600); optimizer = torch.optim.Adam(model.parameters()); step(model, optimizer)"


def test_a_short_training_that_its_own_sigterm_handler_ends_is_saved(kernel):
    kernel.ok(f"""
        {ONE}
        import signal, time
        asked = []
        signal.signal(signal.SIGTERM, lambda *_: asked.append(True))
        {FIT}
        signal.raise_signal(signal.SIGTERM)
        step(model, optimizer)
        time.sleep(0.05)
    """)
    assert "`model`" in kernel.ok("%distributed recover").text


def test_recovering_again_undoes_what_the_notebook_did_since(kernel):
    kernel.fails(f"{ONE}\n{FIT}\n1 / 0", "RankError")
    kernel.ok("%distributed recover\nsaved = model.weight.clone()\nstep(model, optimizer)")
    assert "bound already" in kernel.ok("%distributed recover optimizer").out
    kernel.ok("assert not model.weight.equal(saved)\n%distributed recover\nassert model.weight.equal(saved)")
    assert kernel.value("optimizer.state[model.weight]['step'].item()") == 1


def test_pulling_a_part_of_what_was_trained_does_not_count_for_the_rest(kernel):
    assert "trained `model`" in kernel.ok(f"{ONE} pull=bias\n{FIT}\nbias = model.bias.detach()").err


def test_models_are_saved_as_the_cell_has_them_at_its_end(kernel):
    cell = f"""
        {ONE}
        def train():
            net = torch.nn.Linear(2, 2)
            step(net, torch.optim.SGD(net.parameters(), 1))
            return net
        teacher = train(); student = train()
        {FIT}
        model = torch.nn.Sequential(model, torch.nn.Linear(600, 1))
        optimizer.add_param_group({{"params": model[1].parameters()}}); step(model, optimizer)
        many = [torch.nn.Linear(2, 2) for _ in range(21)]
        step(many[20], of_many := torch.optim.SGD([one.weight for one in many], 1))
        average = torch.optim.swa_utils.AveragedModel(model)
        1 / 0
    """
    kernel.fails(cell, "RankError", "ZeroDivisionError")
    kernel.ok("%distributed recover\nassert len(model) == 2 and same(average, model) and not same(teacher, student)")
    assert kernel.value("many[20].weight is of_many.param_groups[0]['params'][20]")


def test_a_long_training_in_a_function_is_saved_before_its_next_call(kernel):
    kernel.ok(f"""
        {ONE}
        def train(seconds):
            {FIT}
            time.sleep(seconds)
        train(10)
        train(0)
    """)
    assert "only at 1, 2" in kernel.ok("%distributed recover model step=7").out
    assert "at step 1" in kernel.ok("%distributed recover model step=1").out


def test_a_job_whose_name_was_used_again_is_still_recovered(kernel):
    kernel.ok(f"{ONE} background=again pull=first\nfirst = 1\n1 / 0")
    kernel.fails("%distributed attach again", "RankError")
    kernel.ok(f"{ONE} background=again\npass")
    kernel.ok("%distributed attach again\n%distributed recover first\nassert first == 1")


@pytest.mark.slow
def test_one_cells_save_does_not_pass_for_that_of_a_groups_earlier_model(own_kernel):
    train = "{0} = torch.nn.Linear(1, 1)\n{0}_sgd = torch.optim.SGD({0}.parameters(), 1)\n{0}_sgd.step()\n"
    own_kernel.ok("%%distributed nprocs=1 group=g\nimport torch\n" + train.format("first"))
    own_kernel.fails("%%distributed group=g\n" + train.format("second") + "1 / 0", "RankError", "`second`")
    (rank,) = own_kernel.rank_pids()
    own_kernel.restart()
    wait_until(lambda: is_gone(rank))
    assert "Bound `first`" in own_kernel.ok("%distributed recover first").out
