"""fastai's optimizers are not torch's, and its `Learner` holds a running generator. `tools/try-libraries` runs this."""

import shutil

import pytest

from .splitting.comparing import compare
from .support.kernel import FORGET_NAMES, Kernel, wait_until

D = "%%distributed nprocs=1 gpus=none"
LEARNER = """
import os, torch
from fastai.basics import Callback, DataLoaders, Learner, MSELossFlat
from fastai.callback.schedule import fit_one_cycle
from fastai.data.load import DataLoader
def new_learner():
    torch.manual_seed(0)
    rows = [(row, row.sum()[None]) for row in torch.randn(32, 4)]
    loaders = DataLoaders(DataLoader(rows, bs=8), DataLoader(rows[:8], bs=8))
    model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1))
    return Learner(loaders, model, loss_func=MSELossFlat())
class Fail(Callback):
    def after_batch(self):
        if self.training and self.epoch == 1 and self.iter == 1:
            raise ValueError("injected")
def weights(learner):
    return [weight.tolist() for weight in learner.model.parameters()]
"""


@pytest.fixture
def kernel(shared_xdistributed):
    shutil.rmtree(shared_xdistributed.state / "xeus-distributed", ignore_errors=True)
    shared_xdistributed.ok(FORGET_NAMES)
    shared_xdistributed.ok(f"{LEARNER}learn, plain = new_learner(), new_learner()")
    return shared_xdistributed


def check_that_it_trains_on_as_the_plain_one(kernel):
    assert kernel.value("weights(learn)") == kernel.value("weights(plain)") != kernel.value("weights(new_learner())")
    kernel.ok("learn.fit_one_cycle(1); plain.fit_one_cycle(1)")
    assert kernel.value("weights(learn)") == kernel.value("weights(plain)")


@pytest.mark.parametrize("pulled", ["learn", "learn.model"])
def test_a_pull_leaves_the_learner_trained(kernel, pulled):
    kernel.ok("plain.fit_one_cycle(2)")
    kernel.ok(f"{D} pull={pulled}\nlearn.fit_one_cycle(2)")
    check_that_it_trains_on_as_the_plain_one(kernel)


def test_a_learner_is_recovered_after_a_failure_behind_its_fit(kernel):
    kernel.ok("plain.fit_one_cycle(2)")
    assert "saved `learn` at step 8" in kernel.run(f"{D}\nlearn.fit_one_cycle(2)\n1 / 0").text
    kernel.ok("%distributed recover")
    check_that_it_trains_on_as_the_plain_one(kernel)


def test_a_learner_is_recovered_after_a_failure_inside_its_fit(kernel):
    assert "injected" in kernel.run("plain.fit_one_cycle(2, cbs=Fail())").text
    assert "saved `learn` at step 6" in kernel.run(f"{D}\nlearn.fit_one_cycle(2, cbs=Fail())").text
    kernel.ok("%distributed recover")
    check_that_it_trains_on_as_the_plain_one(kernel)


def test_a_split_cell_trains_a_learner_on_fastais_own_tensors(xkernel):
    setup = """
        from fastai.basics import CrossEntropyLossFlat, DataLoaders, Learner, TensorCategory, TensorImage
        from fastai.callback.schedule import fit_one_cycle
        from fastai.data.load import DataLoader
        torch.set_default_dtype(torch.float32)
        rows = [(TensorImage(x), TensorCategory(y)) for x, y in zip(*batches(30)[0])]
        model = mlp()
        loaders = DataLoaders(DataLoader(rows, bs=8), DataLoader(rows[:6], bs=8))
        learner = Learner(loaders, model, CrossEntropyLossFlat())
    """
    loop = """
        with learner.no_logging():
            learner.fit_one_cycle(2, 0.01, wd=0)
        scores = list(learner.recorder.values[-1])
    """
    assert compare(xkernel, setup, loop, tolerance=1e-3)[1] == 1


def test_a_split_cell_trains_on_loaders_from_a_data_block(xkernel):
    setup = """
        import pandas
        from fastai.collab import CollabDataLoaders, collab_learner, set_seed
        torch.set_default_dtype(torch.float32)
        set_seed(0)
        ratings = pandas.DataFrame([(row % 7, row % 5, row % 3 + 1.0) for row in range(60)], columns=list("uir"))
        learner = collab_learner(CollabDataLoaders.from_df(ratings, bs=8, seed=0), n_factors=4, y_range=(0, 4))
        model = learner.model
    """
    loop = """
        with learner.no_logging():
            learner.fit_one_cycle(2, 0.01)
        scores = list(learner.recorder.values[-1])
    """
    assert compare(xkernel, setup, loop, tolerance=1e-3)[1] == 1


def test_a_learner_that_is_autosaved_inside_its_fit_comes_back_without_that_calls_callbacks():
    setup = """
        import torch
        from fastai.basics import CrossEntropyLossFlat, DataLoaders, Learner
        from fastai.callback.mixup import MixUp
        from fastai.callback.schedule import fit_one_cycle
        rows = list(zip(torch.randn(16, 6), torch.randint(3, (16,))))
        loaders = DataLoaders.from_dsets(rows, rows, bs=8, num_workers=0)
        learn = Learner(loaders, torch.nn.Linear(6, 3), CrossEntropyLossFlat())
    """
    with Kernel() as kernel:
        kernel.ok(setup)
        kernel.start("%%distributed split=on autosave=0.02\nlearn.fit_one_cycle(10**6, 0.01, cbs=MixUp())")
        wait_until(lambda: list(kernel.state.glob("*/*/saves/save.*")))
        kernel.restart()
        kernel.ok(setup)
        kernel.ok("%distributed recover\nassert learn.opt.state\nlearn.fit(1, 1e-6)")
        assert kernel.value("learn.recorder.lrs") == [1e-6] * 2
