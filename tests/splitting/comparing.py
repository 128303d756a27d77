"""Runs a loop plainly and split in one kernel, from the same set-up, and compares all that it leaves."""

import re
import shutil
import textwrap
from pathlib import Path

import pytest

COMMON = """
import copy, gc, math, os, random, warnings
import numpy as np, torch, torch._dynamo, xeus_distributed
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint, checkpoint_sequential
torch.set_default_dtype(torch.float64)
torch.set_num_threads(1)
torch.manual_seed(0), random.seed(0), np.random.seed(0)

def mlp(inputs=6, outputs=3, norm=False):
    middle = [nn.BatchNorm1d(10)] if norm else []
    return nn.Sequential(nn.Linear(inputs, 10), *middle, nn.Tanh(), nn.Linear(10, outputs))

def batches(*sizes, shape=(6,), classes=3):
    return [(torch.randn(size, *shape), torch.randint(classes, (size,))) for size in sizes or (8, 8, 8, 7)]

def fit(model, data, optimizer=None, each=lambda step: None, loss_of=F.cross_entropy):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)
    for step, (x, y) in enumerate(data):
        each(step)
        optimizer.zero_grad()
        loss = loss_of(model(x), y)
        loss.backward()
        optimizer.step()
        print(step, loss.item())
"""
HELPERS = """
import psutil, signal
def helpers():
    import xeus_distributed.splitting.crew as crew
    return [psutil.Process(pid) for one in gc.get_objects() if type(one) is crew.Crew and one.links for pid in one.pids]
def kill_helper(number=signal.SIGKILL):
    helpers()[-1].send_signal(number)
"""
_RECORD = """
def _numbers(value, path, found):
    if isinstance(value, nn.Module):
        gradients = {name: weight.grad for name, weight in value.named_parameters()}
        value = {**value.state_dict(), **dict(value.named_buffers()), "grad": gradients}
    if isinstance(value, torch.Tensor):
        found[path] = value.detach().to_dense().clone()
    elif isinstance(value, (dict, list, tuple)):
        found[path + " length"] = len(value)
        for key, part in value.items() if isinstance(value, dict) else enumerate(value):
            _numbers(part, f"{path}[{key!r}]", found)
    elif value is None or isinstance(value, (int, float, str)):
        found[path] = value
    return found

def _record():
    names = {name: value for name, value in globals().items() if name[0] != "_" and name not in ("In", "Out")}
    files = {name: torch.load(name) for name in os.listdir() if name.endswith(".pt")}
    files |= {name: open(name).read() for name in os.listdir() if name.endswith(".txt")}
    return _numbers({**names, "files": files}, "", {})

def _differences(plain, split, tolerance):
    def is_close(one, other, tolerance):
        if isinstance(one, (torch.Tensor, float)) and type(one) is type(other):
            one, other = torch.as_tensor(one), torch.as_tensor(other)
            return one.shape == other.shape and torch.allclose(one, other, tolerance, tolerance, equal_nan=True)
        return type(one) is type(other) and one == other
    pairs = {path: (plain.get(path, ...), split.get(path, ...)) for path in {**plain, **split}}
    tolerances = {path: max(tolerance, 2e-4) if "roughly" in path else tolerance for path in pairs}
    def size(one, other):
        are_alike = torch.is_tensor(one) and torch.is_tensor(other) and one.shape == other.shape
        return (one - other).abs().max() if are_alike else (one, other)
    return [f"{path}: {size(*pair)}"[:300] for path, pair in pairs.items() if not is_close(*pair, tolerances[path])]
"""
_NUMBER = re.compile(r"-?\d+\.\d*(?:e[-+]?\d+)?")


def _run(kernel, setup, cell):
    for path in kernel.folder.iterdir():
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    kernel.ok("for _name in [one for one in globals().keys() - _at_start if one[0] != '_']: del globals()[_name]")
    kernel.ok(COMMON + textwrap.dedent(setup))
    return kernel.ok(cell)


def compare(kernel, setup, loop, options="split=always nprocs=2", tolerance=1e-9):
    """Returns the split cell, and the part of its arithmetic that was shared."""
    kernel.ok(f"import sys\nsys.path += {{{str(Path(__file__).parents[2])!r}}} - set(sys.path)")
    kernel.ok(f"{_RECORD}\n_at_start = set(globals())")
    # A first import may draw from the seeded generators.
    if "import" in setup:
        _run(kernel, setup, "")
    plain = _run(kernel, setup, loop := textwrap.dedent(loop).lstrip("\n"))
    kernel.ok("_plain = _record()")
    split = _run(kernel, setup, f"%%distributed {options}\n{loop}")
    differences = kernel.value(f"_differences(_plain, _record(), {tolerance})")
    assert not differences, f"{len(differences)} differ, such as {differences[:3]}\n{split.err}"
    assert _NUMBER.sub("#", split.out) == _NUMBER.sub("#", plain.out)
    expected = [float(number) for number in _NUMBER.findall(plain.out)]
    assert [float(number) for number in _NUMBER.findall(split.out)] == pytest.approx(expected, tolerance, tolerance)
    return split, kernel.value("xeus_distributed.last_run().shared")
