"""Mistakes that make ranks or trials alike are named, and their right forms are not."""

import pytest

from ..support.kernel import IMPORT_TORCH

DDP = """
%%distributed nprocs=2 init=gloo
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
for batch in torch.utils.data.DataLoader(rows, batch_size=4, {}):
    model(batch).sum().backward()
"""


def test_ranks_that_train_on_the_same_batches(xkernel):
    xkernel.ok(f"{IMPORT_TORCH}\ntorch.manual_seed(0)\nrows = torch.rand(64, 1)")
    assert "ranks 0-1 all trained on the same first batches" in xkernel.ok(DDP.format("shuffle=True")).err
    assert xkernel.ok(DDP.format("sampler=torch.utils.data.DistributedSampler(rows)")).err == ""
    xkernel.ok("torch.seed()")


def test_trials_that_draw_the_same_settings(xkernel):
    xkernel.ok("import random\nrandom.seed(0)\nitems = range(3)")
    sweep = "%%distributed nprocs=2 each=items as=item gather=rate\n"
    assert "trials 0-2 all drew the same random numbers" in xkernel.ok(sweep + "rate = random.random()").err
    assert xkernel.ok(sweep + "random.seed(item)\nrate = random.random()").err == ""
    assert xkernel.ok(sweep + "rate = random.random() + item").err == ""
    xkernel.ok("random.seed()")


@pytest.mark.parametrize(
    ("options", "code", "words"),
    [
        ("", "open('out', 'w').write('x')", "ranks 0-1 each wrote 'out'"),
        ("", "import torch; torch.save(rank, 'out')", "ranks 0-1 each wrote 'out'"),
        ("each=items as=item", "open('out', 'w').write('x')", "Put the trial's item in its name"),
        ("", "open('marker', 'w').close()", ""),
        ("", "open('out', 'a').write('x')", ""),
        ("", "open(f'out{rank}', 'w').write('x')", ""),
        ("", "open('/dev/null', 'w').write('x')", ""),
    ],
)
def test_one_file_with_several_writers(xkernel, options, code, words):
    xkernel.ok("items = range(3)")
    said = xkernel.ok(f"%%distributed nprocs=2 {options}\n{code};").err
    assert words in said and said.count("[distributed]") == bool(words)


LOOP = """
%%distributed nprocs=2 {options}
net = {net}
optimizer = torch.optim.SGD(net.parameters(), {rate})
for row in {rows}:
    optimizer.zero_grad()
    net(row).square().sum().backward()
    {each_step}
    optimizer.step()
{last}
"""
SHARED_OUT = {"options": "init=gloo", "rows": "rows[rank::2]"}


@pytest.mark.parametrize(
    ("parts", "words"),
    [
        ({}, "ranks 0-1 all did the same training"),
        ({"options": "pull=model"}, "ranks 0-1 all did the same training"),
        ({**SHARED_OUT, "last": "torch.distributed.barrier()"}, "each rank trained a model of its own"),
        ({**SHARED_OUT, "options": "pull=model"}, "the weights of `model` differ"),
        ({**SHARED_OUT, "net": "DDP(model)", "last": "torch.distributed.destroy_process_group()"}, ""),
        ({**SHARED_OUT, "each_step": "[torch.distributed.all_reduce(p.grad) for p in net.parameters()]"}, ""),
        ({"rate": "0.01 / (1 + rank)"}, ""),
        ({**SHARED_OUT, "options": "gather=model"}, ""),
        ({"options": "each=range(1) as=item per_trial=2"}, ""),
    ],
)
def test_ranks_that_train_each_by_itself_are_told_of_split(xkernel, parts, words):
    xkernel.ok(f"{IMPORT_TORCH}\nmodel, rows = torch.nn.Linear(1, 1), torch.rand(64, 1)")
    xkernel.ok("from torch.nn.parallel import DistributedDataParallel as DDP")
    plain = {"options": "", "net": "model", "rate": 0.01, "rows": "rows", "each_step": "", "last": ""}
    said = xkernel.ok(LOOP.format(**plain | parts)).err
    assert words in said and said.count("split=on") == bool(words)
