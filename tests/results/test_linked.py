"""What was linked in the notebook stays linked: through a pull, and from one cell of a group to the next."""

import re

import pytest

G = "%%distributed nprocs=2 group=g"
BUILD = """
import copy, torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
torch.manual_seed(0)
model, losses = torch.nn.Linear(1, 1), []
optimizer = torch.optim.Adam(model.parameters(), 0.1)
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
def step():
    optimizer.zero_grad(); model(torch.ones(1)).square().backward(); optimizer.step(); scheduler.step()
"""


@pytest.mark.parametrize("group", ["none", "g"])
def test_pulling_a_model_brings_its_optimizer_and_scheduler(xkernel, group):
    xkernel.ok(BUILD + "for _ in range(4): step()\nexpected = model.weight.item()")
    xkernel.ok(BUILD + "average = [model.weight]")
    for run in range(3):
        notices = xkernel.ok(f"%%distributed nprocs=1 group={group} pull=model\nstep()").err.splitlines()
        assert "`optimizer`, `scheduler` share tensors with what was pulled" in notices[0]
        assert len(notices) == 1 if run else "`average` still holds the `model` from before" in notices[1]
    xkernel.ok("step()")
    assert xkernel.value("model.weight.item() == expected")


def test_a_model_that_cannot_be_pickled_is_saved_as_its_weights(xkernel):
    xkernel.ok(BUILD)
    cell = "%%distributed nprocs=2 init=gloo pull=model\nstep()\n"
    cell += "model.__class__ = type('Closed', (type(model),), {'__getstate__': lambda self: 1 / 0})"
    xkernel.fails(cell, "RankError", "ZeroDivisionError", "saved `model`")
    xkernel.ok("import copy\nbefore = copy.deepcopy(model.state_dict())")
    xkernel.ok("step(); expected = copy.deepcopy(model.state_dict()); model.load_state_dict(before)")
    assert "Loaded the weights into the notebook's `model`" in xkernel.ok("%distributed recover").out
    xkernel.ok("torch.testing.assert_close(model.state_dict(), expected)")


def test_a_group_follows_a_rebuilt_model_and_saves_the_trained_one(xkernel):
    xkernel.ok(BUILD)
    train = f"{G} gather=seen\nmodel = model.to('cpu')\nstep(); losses.append(1)\nseen = model.bias.item(), len(losses)"
    xkernel.ok(train)
    first = xkernel.value("seen")
    xkernel.ok(BUILD)
    assert "%distributed recover" in xkernel.ok(train).err
    assert xkernel.value("seen") == first
    xkernel.ok("lone = torch.nn.Linear(1, 1)")
    xkernel.ok(f"{G}\nlone.bias.data.fill_(7);")
    xkernel.ok("lone.eval();")
    assert xkernel.ok(f"{G}\nassert lone.bias == 7 and not lone.training").err == ""
    for is_saved in (True, False):
        xkernel.ok("lone.weight.data += 1")
        assert ("recover lone" in xkernel.ok(f"{G}\nassert lone.bias != 7").err) == is_saved
    xkernel.ok("%distributed recover lone")
    xkernel.ok(f"{G}\nassert lone.bias == 7")

    xkernel.ok(f"{G} init=gloo\nmodel = DistributedDataParallel(model)\nstep()")
    xkernel.ok("model.eval(); optimizer.param_groups[0]['lr'] = 0.5")
    xkernel.ok(f"{G}\nassert not model.module.training and optimizer.param_groups[0]['lr'] == 0.5 and optimizer.state")
    xkernel.ok(BUILD)
    assert "recover model" in xkernel.ok(train).err
    assert xkernel.value("seen") == first


def test_a_lost_process_group_names_what_depends_on_it(xkernel):
    xkernel.ok(BUILD)
    xkernel.ok(f"""
        {G} init=gloo
        import os, time
        from torch.distributed.fsdp import fully_shard
        net, sharded = DistributedDataParallel(copy.deepcopy(model)), fully_shard(torch.nn.Linear(2, 2))
        expected, side = sharded(torch.ones(2)).detach(), dist.new_group()
    """)
    stuck = f"""
        {G}
        if rank == 0:
            dist.all_reduce(torch.ones(1), group=side, async_op=True); open("begun", "w")
        while not os.path.exists("begun"): time.sleep(0.01)
        1 / (1 - rank)
    """
    lost = xkernel.fails(stuck, "RankError", "was lost", "net = DistributedDataParallel(net.module)", "is sharded")
    xkernel.fails(f"{G} init=gloo\nnet(torch.ones(1)).backward()", "RankError", "`net` holds the lost")
    recipe = "\n".join(re.findall(r"^    (.*)", lost.text.partition("is sharded")[2], re.MULTILINE))
    check = "torch.testing.assert_close(new_model(torch.ones(2)), expected)"
    xkernel.ok(f"{G} init=gloo\nnew_model = fully_shard(torch.nn.Linear(2, 2))\n{recipe}\n{check}")


def test_the_last_assignment_wins(kernel):
    kernel.ok("lr, step = 1.0, 0")
    kernel.ok(f"{G}\nfor _ in range(2): lr = lr * 0.5\nstep = 9\nif rank: seen = 1")
    assert kernel.ok(f"{G}\nassert lr == 0.25").err == ""
    kernel.ok("lr, step, seen = 5e-5, 0, 2")
    assert kernel.ok(f"{G}\nassert (lr, step, seen) == (5e-5, 0, 2)\nlr = 3").err == ""
    kernel.ok("other = 1")
    kernel.ok(f"{G}\nassert lr == 3")
    kernel.ok("lr = 4")
    kernel.ok(f"{G} pull=lr\npass")
    assert kernel.value("lr") == 4


def test_a_write_of_the_old_value_reaches_a_group(xkernel):
    xkernel.ok(BUILD + "first, config = copy.deepcopy(model.state_dict()), {'lr': 1, 'seen': []}")
    xkernel.ok(f"{G}\nstep(); model.eval(); config['lr'] = 2; config['own'] = 1; losses.append(1)")
    xkernel.ok("model.train(); config.update(lr=1); losses.clear(); model.bias.requires_grad = False")
    xkernel.ok("for group in optimizer.param_groups:\n    group['lr'] = 0.1")
    xkernel.ok(f"""
        {G}
        assert model.training and not model.bias.requires_grad and model.weight != first["weight"]
        assert (config["lr"], config["own"], losses, optimizer.param_groups[0]["lr"]) == (1, 1, [], 0.1)
        config["lr"] = 3
    """)
    xkernel.ok("model.load_state_dict(first);")
    assert "recover model" in xkernel.ok(f"{G}\nassert model.weight == first['weight'] and config['lr'] == 3").err


def test_a_change_that_does_not_fit_the_ranks_value_stops_the_cell(kernel):
    kernel.ok("config = {'optimizer': {'lr': 1}}")
    kernel.ok(f"{G}\ndel config['optimizer']")
    kernel.ok("config['optimizer']['lr'] = 2")
    kernel.fails(f"{G}\nconfig", "RankError", "config['optimizer']['lr']", "push=config")
    kernel.ok(f"{G} push=config\nassert config['optimizer']['lr'] == 2")


def test_a_loaders_own_generator_moves_on(xkernel):
    make = "loader = torch.utils.data.DataLoader(range(9), 9, True, generator=torch.Generator().manual_seed(0))"
    xkernel.ok(f"import torch\n{make}")
    xkernel.ok("%%distributed nprocs=1\nlist(loader);")
    second = xkernel.value("next(iter(loader)).tolist()")
    xkernel.ok(f"{make}\nlist(loader);")
    assert second == xkernel.value("next(iter(loader)).tolist()")


def test_what_is_reached_through_a_tuple_comes_back_with_the_model(xkernel):
    xkernel.ok(
        BUILD
        + """
args = (model, optimizer, scheduler)
def train(net, stepper, schedule):
    net(torch.ones(1)).backward(); stepper.step(); schedule.step()
"""
    )
    xkernel.ok("%%distributed nprocs=1 pull=model\ntrain(*args)")
    assert xkernel.value("scheduler.last_epoch, len(optimizer.state)") == (1, 2)
    assert xkernel.value("optimizer.param_groups[0]['params'][0] is model.weight is args[0].weight")


@pytest.mark.parametrize("options", ["", "group=g", "background=j"])
def test_pulled_data_that_each_rank_changed_in_its_own_way_is_pointed_out(xkernel, options):
    xkernel.ok("import pandas\ndf, alike, log = pandas.DataFrame({'y': [None] * 4}), {'words': set()}, []")
    xkernel.ok("import torch\nsmall = []")
    cell = xkernel.ok(f"""
        %%distributed nprocs=2 pull=df,alike,log,small {options}
        df.loc[rank::2, "y"] = 1
        alike["words"].update("abcdef")
        small += [torch.ones(2), torch.arange(3)]
        if rank == 0: log.append(1)
    """)
    (notice,) = (xkernel.ok("%distributed attach j") if "=j" in options else cell).err.splitlines()
    assert "the ranks' copies of `df` differ" in notice and "gather=df" in notice


def test_classes_and_sentinels_follow_the_notebook(kernel):
    kernel.ok("class Base: amp = False\nclass Exp(Base): amp = True; extra = 1\nNONE = object()")
    kernel.ok("def f(x=NONE): return x is NONE")
    kernel.ok(f"{G} pull=held\nassert Exp.amp and f()\nheld = [NONE]")
    kernel.ok("assert held[0] is NONE\nExp.amp = False; del Exp.extra\ndef f(x=NONE): return [x is NONE]")
    kernel.ok(f"{G}\nassert not Exp.amp and not hasattr(Exp, 'extra') and f() == [True]")


def test_containers_and_views_stay_one_from_cell_to_cell(kernel):
    kernel.ok("import numpy\ncfg, rng, table = {'a': [1]}, numpy.random.default_rng(0), numpy.zeros(4)")
    kernel.ok("box, half = [cfg, rng], table[:2]")
    kernel.ok(f"{G}\ncfg['a'].append(2); rng.random(); half[:] = 1")
    kernel.ok("inner = cfg['a']")
    cell = kernel.ok(f"{G}\nassert box[0] is cfg and box[1] is rng and inner == [1, 2] and table.sum() == 2")
    assert cell.err == ""
    kernel.fails(f"{G} push=cfg\nbox", "UsageError", "push=cfg,box")
    kernel.ok("large = numpy.zeros(9_000_000); head = large[:2]")
    kernel.ok(f"{G}\nhead;")
    assert "`large` shares memory with `head`" in kernel.ok(f"{G}\nlarge;").err


def test_code_that_a_rank_stored_in_a_notebook_object_sees_edits(kernel):
    kernel.ok("hooks, scale = [], 1")
    kernel.ok(f"{G}\nhooks.append(lambda: scale)")
    kernel.ok("scale = 2")
    kernel.ok(f"{G}\nassert hooks[0]() == 2")


def test_a_group_keeps_nothing_alive_that_both_sides_have_dropped(xkernel):
    xkernel.ok("import weakref\nclass Part: pass\nclasses, parts = [], [Part()]\nwatch = weakref.ref(parts[0])")
    for _ in range(4):
        xkernel.ok("class Big: data = bytes(1 << 20)\nclasses.append(weakref.ref(Big))")
        xkernel.ok(f"{G}\nlen(Big.data), parts;")
    assert xkernel.value("[one() is not None for one in classes]") == [False, False, False, True]
    xkernel.ok(f"{G}\nits = weakref.ref(parts[0])\ndel parts\nassert its() is None")
    xkernel.ok("del parts")
    assert xkernel.value("watch() is None")


def test_a_changed_object_is_sent_even_if_it_has_the_id_of_one_that_died(xkernel):
    xkernel.ok("""
        class Part: pass
        class Maker:
            def __getstate__(self): return {"parts": [Part() for _ in range(1000)]}
        maker = Maker()
    """)
    xkernel.ok(f"{G}\nmaker;")
    xkernel.ok("holder = Part(); holder.parts = [Part() for _ in range(1000)]")
    for number in (1, 2):
        xkernel.ok(f"for one in holder.parts: one.number = {number}")
        xkernel.ok(f"{G}\nassert all(one.number == {number} for one in holder.parts)")
