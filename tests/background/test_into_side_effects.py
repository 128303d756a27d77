"""A job ends with the same weights, bit for bit, whether or not a cell with `into=` has looked at it."""

import textwrap

import pytest

from ..support.jobs import end_all_jobs
from ..support.kernel import Kernel, wait_until

# A job trains twice from the same seeds, and waits for cells at one step of the second run.
COMMON = """
    import os, random, time, numpy, torch, xeus_distributed
    from torch import nn
    from torch.utils.data import DataLoader

    class Noisy(torch.utils.data.Dataset):
        def __init__(self):
            self.x, self.noise = torch.randn(44, 4), numpy.random.default_rng(0)
        def __len__(self):
            return len(self.x)
        def __getitem__(self, at):
            x = self.x[at] + random.random() + numpy.random.rand() + self.noise.random()
            return {"x": x, "labels": x.sum()}

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 1))
            self.calls = 0
        def forward(self, x, labels):
            self.calls += 1
            return {"loss": (self.layers(x).squeeze(1) - labels).square().mean() * (1 + self.calls / 100)}

    def pause(is_due):
        if is_due and is_watched:
            open("paused", "w").close()
            while not os.path.exists("go"):
                time.sleep(0.002)
                xeus_distributed.report()

    def twice(train):
        global is_watched
        runs = []
        for is_watched in (False, True):
            random.seed(0), numpy.random.seed(0), torch.manual_seed(0)
            runs.append({name: one.tolist() for name, one in train().state_dict().items()})
        return runs
"""


@pytest.fixture(scope="module")
def notebook():
    with Kernel() as kernel:
        kernel.ok("%distributed config standby=off")
        kernel.ok(COMMON)
        yield kernel


@pytest.fixture
def kernel(notebook):
    for name in ("go", "paused"):
        (notebook.folder / name).unlink(missing_ok=True)
    yield notebook
    end_all_jobs(notebook)


def start(kernel, options, code):
    kernel.ok(f"%%distributed background=job gather=runs {options}\n{textwrap.dedent(code)}\nruns = twice(train)")
    wait_until((kernel.folder / "paused").exists, 120)


def inside(code, options=""):
    return f"%%distributed into=job {options}\n{textwrap.dedent(code)}"


def finish(kernel):
    (kernel.folder / "go").touch()
    kernel.ok("%distributed attach job")
    return kernel.value("runs")


def assert_same_runs(kernel):
    for alone, watched in finish(kernel):
        assert alone == watched


def test_a_loop_with_ddp(kernel):
    start(
        kernel,
        "nprocs=2 init=gloo",
        """
        def train():
            model, data = Net(), Noisy()
            model.layers[2].eval() if rank else None
            net, optimizer = nn.parallel.DistributedDataParallel(model), torch.optim.Adam(model.parameters(), 0.01)
            loaders = [
                DataLoader(data, 4, shuffle=True, num_workers=1, persistent_workers=True),
                DataLoader(data, 4, shuffle=True),
                DataLoader(data, 4, shuffle=True, generator=torch.Generator().manual_seed(rank)),
            ]
            for epoch in range(2):
                for step, batches in enumerate(zip(*loaders)):
                    for part, one in enumerate(batches):
                        net(**one)["loss"].backward()
                        pause((epoch, step, part) == (0, 3, 1))
                    optimizer.step()
                    optimizer.zero_grad()
            return model
        """,
    )
    evaluate = "scores = [{}(**batch)['loss'] for loader in loaders for batch in loader]\n"
    cell = kernel.ok(inside("model.eval()\ntorch.set_grad_enabled(False)\n" + evaluate.format("net"), "pull=model"))
    assert cell.err == "" and kernel.value("model.training") is False
    kernel.ok(inside("model.train()\nmodel.zero_grad()\n" + evaluate.format("model") + "sum(scores).backward()"))
    kernel.ok(inside("model(**next(iter(loaders[1])))['loss'].backward()"))
    modes = "torch.autocast('cpu').__enter__()\ntorch.set_default_dtype(torch.float64)\ntorch.manual_seed(5)\n1 / 0"
    kernel.fails(inside(evaluate.format("model") + modes), "RankError", "ZeroDivisionError")
    endless = "while True:\n    model(**next(iter(loaders[1])))\n    print('evaluated')"
    kernel.fails(inside(endless, "timeout=0.5"), "RankError", "timed out")
    stuck = kernel.start(inside(endless)).until_shown("evaluated", 4)
    kernel.interrupt()
    assert stuck.finish().ename == "KeyboardInterrupt"
    assert_same_runs(kernel)


def test_what_a_cell_changes_on_purpose_counts_and_a_copy_is_refused(kernel):
    kernel.ok("""
        model = Net()
        optimizer = torch.optim.SGD(model.parameters(), 1)
        holder, teacher, other = {"head": model.layers[0]}, Net(), torch.optim.SGD([nn.Parameter(torch.ones(1))], 1)
        SCALE = 0
        def penalty(value):
            return value * SCALE * torch.ones(())
    """)
    start(
        kernel,
        "nprocs=1",
        """
        class Runner:
            def __init__(self):
                self.model = Net()
                self.optimizer = torch.optim.SGD(self.model.parameters(), 0.1)
        def penalty(value):
            return value
        @torch.compile(backend="eager")
        def shrink(value):
            return penalty(value) + 0
        def train():
            runner = Runner()
            shrink(torch.ones(1))
            pause(True)
            layers = runner.model.layers
            runner.model(torch.randn(4, 4), 0)["loss"].backward() if not is_watched else None
            layers[3].bias.grad = torch.ones(1)
            runner.optimizer.step()
            layers[0].bias.data = shrink(shrink(layers[0].bias.data)) + torch.compile(penalty, backend="eager")(1)
            return runner.model
        """,
    )
    for code, options, problem in [
        ("optimizer.param_groups[0]['lr'] = 0", "", "The job's own is `runner.optimizer` in `train`"),
        ("print(model.layers[0].weight)", "", "The job's own is `runner.model` in `train`"),
        ("print(holder)", "", "holds a copy of the notebook's `model`"),
        ("def later():\n    return holder", "", "holds a copy of the notebook's `model`"),
        ("pass", "push=holder", "holds a copy of the notebook's `model`"),
        ("other.param_groups[0]['lr'] = 0", "", "changed only a copy"),
    ]:
        kernel.fails(inside(code, options), "RankError", problem)
    assert kernel.ok(inside("teacher.eval()\nteacher.layers(torch.ones(2, 4));")).err == ""
    changes = """
        runner.model(torch.randn(4, 4), 0)
        runner.model.layers[1].running_mean.fill_(7)
        runner.model.layers[3].bias.data.mul_(0)
        runner.optimizer.param_groups[0]["lr"] = 2
    """
    kernel.ok(inside(changes, "push=penalty"))
    ((_, weights),) = finish(kernel)
    assert weights["layers.3.bias"] == [-2] and weights["layers.0.bias"] == [0] * 8
    assert weights["layers.1.running_mean"] == [7] * 8 and weights["layers.1.num_batches_tracked"] == 0


def test_transformers_trainer(kernel):
    start(
        kernel,
        "nprocs=1",
        """
        import transformers
        class Pause(transformers.TrainerCallback):
            def on_optimizer_step(self, args, state, control, **_):
                pause(state.global_step == 8)
        def train():
            arguments = transformers.TrainingArguments(
                "out", per_device_train_batch_size=4, gradient_accumulation_steps=2, num_train_epochs=3, use_cpu=True,
                eval_strategy="epoch", save_strategy="no", metric_for_best_model="loss", report_to=[],
                remove_unused_columns=False, disable_tqdm=True,
            )
            callbacks = [Pause(), transformers.EarlyStoppingCallback(3, 1e9)]
            trainer = transformers.Trainer(Net(), arguments, None, Noisy(), Noisy(), callbacks=callbacks)
            trainer.train()
            return trainer.model
        """,
    )
    kernel.ok(
        inside("""
        for _ in range(4):
            assert trainer.evaluate()["eval_loss"] > 0
        prepared = trainer.callback_handler.train_dataloader
        assert len(list(prepared)) == 11
        next(iter(prepared));
        """)
    )
    assert_same_runs(kernel)


@pytest.mark.slow
def test_accelerates_loaders_and_a_restart_that_undoes_a_rate(kernel):
    start(
        kernel,
        "nprocs=1 restarts=1",
        """
        import accelerate
        seeded = accelerate.DataLoaderConfiguration(use_seedable_sampler=True)
        accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=3, dataloader_config=seeded)
        def train():
            net = Net()
            parts = net, torch.optim.SGD(net.parameters(), 0.01), DataLoader(Noisy(), 4, shuffle=True)
            model, optimizer, loader = accelerator.prepare(*parts)
            for epoch in range(2):
                for step, batch in enumerate(loader):
                    pause((epoch, step) == (0, 4))
                    with accelerator.accumulate(model):
                        accelerator.backward(model(**batch)["loss"])
                        optimizer.step()
                        optimizer.zero_grad()
            return net
        """,
    )
    (kernel.folder / "paused").unlink()
    kernel.ok(inside("optimizer.param_groups[0]['lr'] = 1"))
    kernel.fails(inside("os._exit(1)"), "RankError")
    wait_until((kernel.folder / "paused").exists, 120)
    kernel.ok(inside("assert len(list(loader)) == 11\nnext(iter(loader));"))
    assert_same_runs(kernel)
    assert "into= cells changed: the `lr` of " in kernel.ok("%distributed attach job").err


@pytest.mark.slow
def test_lightning(kernel):
    start(
        kernel,
        "nprocs=1",
        """
        import lightning
        class Lit(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.net = Net()
            def training_step(self, batch):
                pause(self.global_step == 4)
                return self.net(**batch)["loss"]
            def configure_optimizers(self):
                return torch.optim.Adam(self.parameters(), 0.01)
        def train():
            lit, trainer = Lit(), lightning.Trainer(max_epochs=2, accelerator="cpu", barebones=True)
            trainer.fit(lit, DataLoader(Noisy(), 4, shuffle=True))
            return lit
        """,
    )
    kernel.ok(inside("lit.eval()\nfor batch in trainer.train_dataloader:\n    lit.net(**batch)"))
    kernel.fails(inside("trainer.validate(lit, trainer.train_dataloader)"), "RankError", "would tear down")
    assert_same_runs(kernel)


def test_the_working_folder_and_the_streams_stay_the_jobs(kernel):
    start(
        kernel,
        "nprocs=1",
        """
        import sys
        def train():
            before, net = (os.getcwd(), sys.stdout), Net()
            pause(True)
            assert (os.getcwd(), sys.stdout) == before
            return net
        """,
    )
    kernel.ok(inside("import io\nos.chdir('/')\nsys.stdout = io.StringIO()"))
    assert_same_runs(kernel)
