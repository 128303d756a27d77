"""The frameworks' traps. Each framework's ordinary use is a notebook in notebooks/."""

import pytest

from ..support.kernel import Kernel


@pytest.fixture(scope="module")
def kernel():
    with Kernel(environment={"KERAS_BACKEND": "torch", "CUDA_VISIBLE_DEVICES": ""}) as kernel:
        kernel.ok("%distributed config nprocs=2 group=main")
        yield kernel


def interrupt_when_ready(kernel, code):
    cell = kernel.start(code).until_shown("ready", 2)
    kernel.interrupt()
    assert cell.finish(20).ename == "KeyboardInterrupt" and "has ended" not in cell.text, cell.text


def is_small(cell):
    return len(cell.saved_text) < 4000 and "\r" not in cell.saved_text and "\b" not in cell.saved_text


@pytest.mark.slow
def test_lightning_is_one_job_twice_and_after_an_interrupt(kernel):
    kernel.ok("""
        %%distributed
        import time, torch, warnings, lightning as L
        warnings.simplefilter("ignore")
        class Model(L.LightningModule):
            def __init__(self, pause):
                super().__init__()
                self.layer, self.pause = torch.nn.Linear(2, 1), pause
            def training_step(self, batch, index):
                if index == 1 and self.pause > 1:
                    print("ready")
                time.sleep(self.pause if index else 0)
                return self.layer(batch).sum()
            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), 0.1)
        def fit(pause=0.0):
            trainer = L.Trainer(max_epochs=2, logger=False, enable_checkpointing=False, enable_model_summary=False)
            trainer.fit(Model(pause), torch.utils.data.DataLoader(torch.randn(40, 2)))
            assert trainer.world_size == 2
    """)
    cell = kernel.ok("%%distributed\nfit(0.03)")
    assert len(
        {panel["text/plain"] for panel in cell.panels if "[rank 0] Epoch" in panel["text/plain"]}
    ) > 1 and is_small(cell)
    kernel.ok("%%distributed\nfit()")
    for _ in range(2):
        interrupt_when_ready(kernel, "%%distributed\nfit(600)")
    kernel.ok("%%distributed\nfit()")
    assert "do not train together" in kernel.ok("%%distributed\nL.Trainer(devices=1, logger=False);").err
    kernel.ok("%%distributed\nassert L.Fabric().world_size == 2")


@pytest.mark.slow
def test_accelerate_is_one_job_twice_and_after_an_interrupt(kernel):
    check = "assert accelerator.gather(torch.tensor([rank])).tolist() == [0, 1]"
    kernel.ok(
        "%%distributed\n"
        "import time, torch\n"
        "from accelerate import Accelerator, PartialState\n"
        "assert PartialState().num_processes == 2"
    )
    kernel.ok(f"%%distributed\naccelerator = Accelerator()\n{check}\naccelerator.end_training()")
    kernel.ok(f"%%distributed\naccelerator = Accelerator()\n{check}")
    kernel.ok(f"%%distributed\naccelerator = Accelerator(mixed_precision='bf16')\n{check}")
    interrupt_when_ready(
        kernel, "%%distributed\nprint('ready')\ntime.sleep(600 * rank)\naccelerator.wait_for_everyone()"
    )
    kernel.ok(f"%%distributed\naccelerator = Accelerator()\n{check}")


@pytest.mark.slow
def test_an_accelerator_from_the_notebook_is_refused(kernel):
    kernel.ok("from accelerate import Accelerator; early = Accelerator()")
    kernel.fails("%%distributed\nearly.print()", "UsageError", "`early`", "inside the distributed cell")


@pytest.mark.slow
def test_the_trainers_progress_bar_leaves_a_small_notebook(kernel):
    cell = kernel.ok("""
        %%distributed
        import time, torch, transformers
        class Slow(torch.nn.Linear):
            def forward(self, x):
                time.sleep(0.02)
                return {"loss": super().forward(x).sum()}
        arguments = transformers.TrainingArguments("out", max_steps=60, report_to=[], save_strategy="no")
        transformers.Trainer(Slow(2, 1), arguments, train_dataset=[{"x": torch.ones(2)}] * 64).train()
        assert arguments.world_size == 2
    """)
    assert len({panel["text/plain"] for panel in cell.panels if "/60" in panel["text/plain"]}) > 1 and is_small(cell)


@pytest.mark.slow
def test_keras_fit_is_not_silently_independent_and_draws_one_line(kernel):
    kernel.ok(
        "import keras, numpy; net = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)]); "
        "net.compile('sgd', 'mse')"
    )
    cell = kernel.ok("""
        %%distributed
        import time
        pause = keras.callbacks.LambdaCallback(on_train_batch_end=lambda *_, **__: time.sleep(0.02))
        net.fit(numpy.ones((50, 2)), numpy.ones(50), batch_size=1, callbacks=[pause])
        trained = net.get_weights()[0]
    """)
    assert cell.err.count("trains a model of its own") == 1 and is_small(cell)
    assert any("[rank 0] " in panel["text/plain"] and "[rank 1] " in panel["text/plain"] for panel in cell.panels)
    kernel.ok("%%distributed\nassert (net.get_weights()[0] == trained).all()")


def test_jax_without_init_is_not_silently_independent(kernel):
    assert "init=jax" in kernel.ok("%%distributed group=none standby=off\nimport jax\njax.numpy.ones(1);").err


@pytest.mark.slow
def test_launchers_for_notebooks_run_as_the_one_job_that_was_meant(kernel):
    kernel.ok("""
        %%distributed group=none standby=off
        import accelerate, lightning as L, torch
        from lightning.pytorch.demos.boring_classes import BoringModel
        from lightning.pytorch.strategies import DDPStrategy
        for strategy in ("ddp_notebook", DDPStrategy(start_method="fork")):
            trainer = L.Trainer(strategy=strategy, devices=2, max_steps=1, logger=False, enable_checkpointing=False)
            trainer.fit(BoringModel())
            assert (trainer.world_size, trainer.global_rank) == (2, rank)
        sizes = []
        accelerate.notebook_launcher(lambda: sizes.append(accelerate.Accelerator().num_processes), num_processes=2)
        assert sizes == [2]
    """)
