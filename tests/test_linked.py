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
    cell = "%%distributed nprocs=2 init=gloo pull=model\nstep(); model.log = open('log', 'w')"
    xkernel.fails(cell, "RankError", "`model.log`", "`model` (its state dict)")
    xkernel.ok("step(); expected = model.state_dict()")
    assert "load_state_dict" in xkernel.ok("%distributed recover").out
    xkernel.ok("torch.testing.assert_close(model, expected)")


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
    for change, is_saved in (("lone.eval();", True), ("lone.train();", False)):
        xkernel.ok(change)
        assert ("recover lone" in xkernel.ok(f"{G}\nassert lone.bias != 7").err) == is_saved
    xkernel.ok("%distributed recover lone")
    xkernel.ok(f"{G}\nassert lone.bias == 7")

    xkernel.ok(f"{G} init=gloo\nmodel = DistributedDataParallel(model)\nstep()")
    xkernel.ok(BUILD)
    xkernel.fails(f"{G}\nstep()", "UsageError", "`model` and `optimizer` are linked", "push=model")
    xkernel.ok(train.replace("gather=", "push=model gather="))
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


def test_a_name_that_both_sides_assigned_stays_the_ranks_with_a_notice(kernel):
    kernel.ok("lr, step = 1.0, 0")
    kernel.ok(f"{G}\nfor _ in range(2): lr = lr * 0.5\nif lr: step = 0")
    assert kernel.ok(f"{G}\nassert lr == 0.25").err == ""
    kernel.ok("lr, step = 5e-5, 0")
    notices = kernel.ok(f"{G}\nassert (lr, step) == (0.25, 0)").err
    assert "push=lr" in notices and "push=step" in notices
    kernel.ok(f"{G} push=lr\nassert lr == 5e-5")
    assert kernel.ok(f"{G}\nlr;").err == ""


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
