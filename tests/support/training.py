"""Training that is the same in every run, and the check that what was recovered is an untouched run's at that step."""

import contextlib
import functools
import itertools
import os
import re
import signal
from importlib import metadata

import psutil

from .kernel import Kernel, is_rank, wait_until

STEPS = 500
# Before torch 2.6, `fully_shard` needs a GPU.
HAS_FSDP = not metadata.version("torch").startswith(("2.4.", "2.5."))
SETUP = """
    import hashlib, os, time
    def digest(model, optimizer):
        if type(model) is dict:
            return hashlib.sha256(repr(model["step"]).encode() + bytes(model["weights"])).hexdigest()
        if type(model).__name__ == "FullyShardedDataParallel":
            by_name = type(model).optim_state_dict(model, optimizer)["state"]
            with type(model).summon_full_params(model, writeback=False):
                return digest_of(model.parameters(), [by_name[name] for name, _ in model.named_parameters()])
        return digest_of(model.parameters(), optimizer.state_dict()["state"].values())
    def digest_of(weights, states):
        moments = [entries[name] for entries in states for name in sorted(entries)]
        tensors = (getattr(one, "full_tensor", lambda one=one: one)() for one in [*weights, *moments])
        # FSDP cannot free a storage that NumPy has seen.
        return hashlib.sha256(b"".join(one.detach().clone().numpy().tobytes() for one in tensors)).hexdigest()
    def after_step(step, model, optimizer):
        if "digests" in globals():
            digests[step] = digest(model, optimizer)
            return
        if step == 5:
            open(f"{MARKS}/training-{os.environ['RANK']}", "w").close()
        if os.environ["RANK"] == "1" and os.path.exists(f"{MARKS}/raise"):
            raise ValueError("injected")
        time.sleep(0.03 if step < STEPS else 600)
    STEPS = %d
    MARKS = "."
""".replace("%d", str(STEPS))
_NET = """
import torch
torch.manual_seed(0)
torch.set_num_threads(1)
def layers(): return torch.nn.Sequential(torch.nn.Linear(8, 33), torch.nn.Tanh(), torch.nn.Linear(33, 1))
rows = torch.randn(8 * STEPS, 8)
"""
_LOOP = """
    optimizer = torch.optim.Adam(wrapped.parameters(), 0.01)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 7, 0.9)
    for step, batch in enumerate(rows.view(STEPS, 2, 4, 8)[:, rank], 1):
        optimizer.zero_grad()
        (wrapped(batch) - batch.sum(1, keepdim=True)).square().mean().backward()
        optimizer.step()
        scheduler.step()
        after_step(step, model, optimizer)
train()
"""
# Each has its options and its cell. No name is pulled, apart from the one that no optimizer trains.
FRAMEWORKS = {
    "plain": (
        "pull=model",
        """
import xeus_distributed
optimizer = None
for step in range(1, STEPS + 1):
    model = {"step": step, "weights": bytearray([step % 251]) * (2 << 20)}
    xeus_distributed.report(step, loss=1 / step)
    after_step(step, model, optimizer)
""",
    ),
    "ddp": (
        "init=gloo",
        f"""{_NET}def train():
    model = layers()
    wrapped = torch.nn.parallel.DistributedDataParallel(model){_LOOP}""",
    ),
    "fsdp": (
        "init=gloo",
        f"""{_NET}from torch.distributed.fsdp import fully_shard
def train():
    model = wrapped = layers()
    mesh = torch.distributed.device_mesh.init_device_mesh("cpu", (2,))
    fully_shard(model[0], mesh=mesh)
    fully_shard(model, mesh=mesh){_LOOP}""",
    ),
    "fsdp1": (
        "init=gloo",
        f"""{_NET}from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
def train():
    policy, cpu = ModuleWrapPolicy([torch.nn.Linear]), torch.device("cpu")
    model = wrapped = FullyShardedDataParallel(layers(), auto_wrap_policy=policy, device_id=cpu){_LOOP}""",
    ),
    "trainer": (
        "",
        f"""{_NET}import transformers
class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = layers()
    def forward(self, x):
        return {{"loss": (self.layers(x) - x.sum(1, keepdim=True)).square().mean()}}
class Watch(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, model, optimizer, **_):
        after_step(state.global_step, model, optimizer)
arguments = transformers.TrainingArguments(
    "out", max_steps=STEPS, per_device_train_batch_size=4, use_cpu=True, save_strategy="no", disable_tqdm=True,
    report_to=[], ddp_find_unused_parameters=False,
)
trainer = transformers.Trainer(Net(), arguments, train_dataset=[{{"x": one}} for one in rows], callbacks=[Watch()])
trainer.train();
""",
    ),
    "lightning": (
        "",
        f"""{_NET}import lightning
class Net(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = layers()
    def training_step(self, x):
        return (self.layers(x) - x.sum(1, keepdim=True)).square().mean()
    def on_train_batch_end(self, *_):
        after_step(self.global_step, self, self.trainer.optimizers[0])
    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01)
model = Net()
trainer = lightning.Trainer(
    accelerator="cpu", max_steps=STEPS, logger=False, enable_checkpointing=False, enable_progress_bar=False
)
trainer.fit(model, torch.utils.data.DataLoader(rows, 4))
""",
    ),
}
FAULTS = ("error", "stop", "kill kernel", "kill rank", "terminate all", "kill all")


def cell_for(framework, options="", ranks="nprocs=2"):
    own, text = FRAMEWORKS[framework]
    return f"%%distributed {ranks} {own} {options}\n{text}"


def untouched_run(kernel, framework):
    """The digest of each step."""
    kernel.ok(SETUP)
    kernel.ok("digests = {}")
    # Each step waits for both ranks to be scheduled, which takes long beside other tests.
    cell = kernel.start(cell_for(framework, "push=digests gather=digests")).finish(300)
    assert cell.status == "ok", cell.text
    digests = kernel.value("digests[0]")
    kernel.ok("del digests")
    assert len(set(digests.values())) == STEPS
    return digests


@functools.cache
def digests_of(framework):
    with Kernel() as kernel:
        return untouched_run(kernel, framework)


def start(kernel, framework, options="", ranks="nprocs=2", marks=None):
    """Returns once both ranks have made a few steps. `marks` is a folder that the ranks and the test both see."""
    marks = marks or kernel.folder
    for path in [*marks.glob("training-*"), marks / "raise"]:
        path.unlink(missing_ok=True)
    kernel.ok(f"{SETUP}    MARKS = {str(marks)!r}")
    cell = kernel.start(cell_for(framework, options, ranks))
    wait_until(lambda: len(list(marks.glob("training-*"))) == 2 or kernel.pump() or cell.idle, 120, "training")
    assert not cell.idle, cell.text
    return cell


def saves_in(store, attempt_and_rank="*"):
    return list(store.glob(f"*/saves/save.{attempt_and_rank}.*"))


def wait_for_an_autosave(kernel):
    wait_until(lambda: all(saves_in(kernel.state / "xeus-distributed", f"0.{rank}") for rank in (0, 1)), 30)


def processes_left(kernel):
    """When everything is killed, nothing lives to remove the job's temporary folder, so that does not count."""
    return [one for one in kernel.leftovers() if isinstance(one, list)]


def has_in_command(process, words):
    with contextlib.suppress(psutil.Error):
        return words in " ".join(process.cmdline())
    return False


def ranks_of(kernel):
    """By rank. A rank's own forks start later, so the oldest count."""
    found = {}
    for process in sorted(kernel.processes(), key=lambda one: -one.pid):
        with contextlib.suppress(psutil.Error, KeyError):
            if is_rank(process):
                found[int(process.environ()["RANK"])] = process
    return found


def strike(kernel, fault, rank=1):
    if fault == "error":
        (kernel.folder / "raise").touch()
    elif fault == "stop":
        kernel.interrupt()
    elif fault == "kill rank":
        ranks_of(kernel)[rank].kill()
    else:
        others = [] if fault == "kill kernel" else kernel.processes()
        # Everything is frozen first, or the first to die would set the others saving.
        for process in others if fault == "kill all" else ():
            with contextlib.suppress(psutil.Error):
                process.suspend()
        # systemd follows SIGTERM with SIGHUP as it ends a session.
        numbers = (signal.SIGTERM, signal.SIGHUP)[: 1 + rank] if fault == "terminate all" else (signal.SIGKILL,)
        for pid, number in itertools.product([kernel.pid, *(one.pid for one in others)], numbers):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)


def recover_and_check(kernel, digests):
    """In a kernel that knows nothing of the run. Returns what `recover` said."""
    kernel.ok(SETUP)
    said = kernel.ok("model = optimizer = None\n%distributed recover").text
    found = re.search(r"Bound `model`.* at step (\d+)\.\n", said)
    assert found, said
    step = int(found[1])
    # A model that no optimizer trains is saved as it is, which may be just before its step is reported.
    allowed = [step, step + 1] if kernel.value("type(model) is dict") else [step]
    assert kernel.value("digest(model, optimizer)") in [digests.get(one) for one in allowed], said
    return said
