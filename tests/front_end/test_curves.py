"""`report`, its curves, and a sweep's table."""

import json
import math

import pytest

METRICS = "__import__('xeus_distributed').last_run().metrics"


def test_reports_become_curves_and_metrics_and_names_stay_text(kernel):
    kernel.ok("from xeus_distributed import report\nreport(1, loss=2)")
    cell = kernel.ok("""
        %%distributed nprocs=2
        import numpy
        for step in range(3):
            report(step, loss=numpy.float32(4 - step + rank))
            report(**{"<script>": float("nan") if step == 1 else step})
        report(7, kept=True, text="1", many=numpy.ones(2), rank=3)
    """)
    points = eval(kernel.value(f"repr({METRICS})"), {"nan": math.nan})
    assert points[:2] == [{"rank": 0, "step": 0, "loss": 4}, {"rank": 0, "step": 0, "<script>": 0}]
    assert len(points) == 14 and points[-1] == {"rank": 1, "step": 7, "kept": 1} and math.isnan(points[3]["<script>"])
    assert "2.5 at step 2" in cell.panel and "NaN at step 1, and 1 more" in cell.panel
    html = cell.panels[-1]["text/html"]
    assert "<script>" not in html and html.count("<img") == 3 and "stroke-dasharray" in html
    assert all(f"leaves out `{name}`" in cell.err for name in ("text", "many", "rank"))


def test_curves_are_live_and_survive_a_failure(xkernel):
    cell = xkernel.start("""
        %%distributed nprocs=2
        import os, time, xeus_distributed
        if rank == 0:
            xeus_distributed.report(5, loss=float("inf"))
        while not os.path.exists("go"):
            time.sleep(0.01)
        xeus_distributed.report(6, loss=1)
        1 / rank
    """).until_shown("inf at step 5")
    (xkernel.folder / "go").touch()
    assert cell.finish().ename == "RankError" and "1 at step 6" in cell.panel


@pytest.mark.slow
def test_a_million_points_are_all_kept_and_leave_a_small_notebook(xkernel):
    cell = xkernel.ok("""
        %%distributed nprocs=2
        from xeus_distributed import report
        for step in range(500_000):
            report(step, loss=1e9 if step == 123_456 else 1 / (1 + step))
    """)
    assert len(json.dumps(cell.saved)) < 200_000 and "1e+09" in cell.panels[-1]["text/html"]
    assert xkernel.value(f"len({METRICS}), {METRICS}[-1]['step']") == (1_000_000, 499_999)


def test_a_sweep_overlays_its_trials_and_its_table_has_their_numbers(xkernel):
    cell = xkernel.ok("""
        %%distributed nprocs=2 each=[0.1,0.2,0.3] as=rate gather=score,other
        from xeus_distributed import report
        for step in range(5):
            report(step, loss=1 - rate * step)
        score, other = {"best": rate * 2, "name": "x"}, [1]
    """)
    assert "rate=0.2 → best=0.4\n" in cell.panel and "loss  -0.2 to 1 in 3 trials" in cell.panel
    assert cell.panels[-1]["text/html"].count("stroke-linejoin") == 3
    assert xkernel.value(f"{{one['rank'] for one in {METRICS}}}") == {0, 1, 2}


def test_a_background_job_stores_its_curves(xkernel):
    xkernel.ok("%%distributed nprocs=1 background=job\nimport xeus_distributed\nxeus_distributed.report(3, loss=0.5)")
    assert "0.5 at step 3" in xkernel.ok("%distributed attach job").panel
    assert xkernel.value(METRICS) == [{"rank": 0, "step": 3, "loss": 0.5}]


@pytest.mark.slow
def test_trainer_lightning_and_keras_report_unasked(xkernel):
    xkernel.ok("""
        %%distributed nprocs=1 gpus=none env=KERAS_BACKEND=torch
        import keras, lightning, torch, transformers, xeus_distributed
        class Net(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.layer = torch.nn.Linear(1, 1)
            def forward(self, x):
                return {"loss": self.layer(x).square().mean()}
            def training_step(self, batch, _):
                self.log("lit", loss := self(batch)["loss"])
                return loss
            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters())
        arguments = transformers.TrainingArguments(
            "out", max_steps=4, logging_steps=2, report_to=[], save_strategy="no", use_cpu=True
        )
        transformers.Trainer(Net(), arguments, train_dataset=[{"x": torch.ones(1)}] * 8).train()
        trainer = lightning.Trainer(max_steps=3, log_every_n_steps=3, logger=False, enable_checkpointing=False)
        trainer.fit(Net(), torch.ones(4, 1, 1))
        model = keras.Sequential([keras.layers.Dense(1)])
        model.compile("sgd", "mse", metrics=["mae"])
        model.fit(torch.ones(4, 1), torch.ones(4, 1), batch_size=2, validation_split=0.25, verbose=0)
    """)
    names = "learning_rate", "lit", "mae", "val_mae"
    steps = [(name, one["step"]) for one in xkernel.value(METRICS) for name in names if name in one]
    assert steps == [("learning_rate", 2), ("learning_rate", 4), ("lit", 3), ("mae", 1), ("mae", 2), ("val_mae", 2)]


def test_metrics_are_set_after_a_detach(xkernel):
    report = "__import__('xeus_distributed').report(3, loss=0.5)"
    xkernel.ok(f"%%distributed nprocs=1 background=job\n{report}\n__import__('time').sleep(600)")
    attached = xkernel.start("%distributed attach job").until_shown("at step 3")
    xkernel.interrupt()
    attached.finish()
    assert xkernel.value(f"list({METRICS})") == [{"rank": 0, "step": 3, "loss": 0.5}]
