"""A run that is cut short comes back in a new kernel, exactly as an untouched run was at the step that it names."""

import functools

import pytest

from ..support import training
from ..support.kernel import Kernel, wait_until

pytestmark = pytest.mark.recovery

# The soak has every fault with every framework. Each case here costs two kernels' imports.
CASES = [
    *((framework, fault) for framework in ("plain", "ddp") for fault in training.FAULTS),
    *(("fsdp", fault) for fault in ("error", "kill kernel", "kill rank", "terminate all")),
    *(pytest.param("fsdp1", fault, marks=pytest.mark.slow) for fault in ("error", "kill rank")),
    ("trainer", "stop"),
    ("lightning", "terminate all"),
]


@pytest.mark.parametrize(("framework", "fault"), CASES)
def test_what_was_trained_is_recovered_exactly(framework, fault):
    digests = training.digests_of(framework)
    needs_autosave = fault == "kill all" or (framework.startswith("fsdp") and fault == "kill rank")
    with Kernel("ipykernel" if framework == "plain" else "xdistributed") as kernel:
        cell = training.start(kernel, framework, "autosave=0.005" if needs_autosave else "")
        if needs_autosave:
            training.wait_for_an_autosave(kernel)
        training.strike(kernel, fault)
        if fault in ("error", "stop", "kill rank"):
            assert "%distributed recover" in cell.finish(60).text, cell.text
        kernel.restart()
        said = training.recover_and_check(kernel, digests)
        assert needs_autosave or "autosaved" not in said
        left = functools.partial(training.processes_left, kernel) if fault == "kill all" else kernel.leftovers
        wait_until(lambda: not left(), 30, "the ranks to end")


def test_a_lightning_callbacks_average_is_recovered():
    with Kernel() as kernel:
        cell = """
            %%distributed nprocs=1 gpus=none
            import lightning, torch
            class Model(lightning.LightningModule):
                def __init__(self): super().__init__(); self.layer = torch.nn.Linear(2, 1)
                def training_step(self, batch): return self.layer(batch).sum()
                def configure_optimizers(self): return torch.optim.SGD(self.parameters(), 0.1)
            class Average(lightning.Callback):
                def on_train_batch_end(self, trainer, model, *_): self.bias = model.layer.bias.detach().clone()
            model = Model()
            trainer = lightning.Trainer(max_epochs=1, callbacks=[Average()], logger=False, enable_checkpointing=False)
            trainer.fit(model, torch.utils.data.DataLoader(torch.ones(3, 2)))
            1 / 0
        """
        kernel.fails(cell, "RankError", "`average`")
        kernel.ok("%distributed recover\nassert average.bias.equal(model.layer.bias)")
