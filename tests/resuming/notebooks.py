"""Ordinary notebooks that know nothing of resuming. Each ends by putting a digest of all its state into `outcome`."""

from typing import NamedTuple

# The log of steps is in a hidden folder, so that resuming does not put it back as it does the training's own files.
PROBE = """
import hashlib, os, pickle, random, time
import numpy as np, torch

def tick(*_):
    if os.environ.get("RANK", "0") == "0" or "TRIAL" in os.environ:
        with open(".probe/steps", "ab") as log:
            log.write(b".")
    time.sleep(0.01)

def plain(value):
    if isinstance(value, torch.nn.Module | torch.optim.Optimizer | torch.optim.lr_scheduler.LRScheduler):
        return plain(value.state_dict())
    if isinstance(value, torch.Tensor):
        return plain(getattr(value, "_local_tensor", value).detach().double().numpy())
    if isinstance(value, dict):
        return [(str(key), plain(item)) for key, item in value.items()]
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return hashlib.md5(value.tobytes()).hexdigest() if isinstance(value, np.ndarray) else value

def digests(**values):
    values["draws"] = random.random(), np.random.rand(), torch.rand(1)
    return {name: hashlib.md5(repr(plain(value)).encode()).hexdigest()[:8] for name, value in values.items()}
"""
# The first import of some libraries draws random numbers, so all imports come before the seeds.
DATA = """
import copy, os, random
import numpy as np, torch, torch._dynamo
from torch import nn
from torch.utils.data import DataLoader, Dataset, DistributedSampler, Subset
from probe import digests, tick

random.seed(1); np.random.seed(1); torch.manual_seed(1)
X = torch.randn(96, 12)
Y = (X[:, :3].sum(1) > 0).long()

class Noisy(Dataset):
    def __len__(self):
        return len(X)

    def __getitem__(self, index):
        return X[index] + 0.1 * torch.randn(12) + 0.1 * np.random.rand() + 0.1 * random.random(), Y[index]

def make_model():
    return nn.Sequential(nn.Linear(12, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Dropout(0.2), nn.Linear(32, 2))
"""
TRAINING_MODULE = """
import collections, copy, torch
from probe import tick

SEEN = collections.Counter()

class Stopper:
    all_stops = 0

    def __init__(self, patience):
        self.patience, self.best, self.waited = patience, float("inf"), 0

    def __call__(self, loss):
        self.best, self.waited = (loss, 0) if loss < self.best - 0.02 else (self.best, self.waited + 1)
        Stopper.all_stops += self.waited >= self.patience
        return self.waited >= self.patience

class Fitter:
    def __init__(self, model, loader):
        self.model, self.loader, self.history = model, loader, []
        self.average = copy.deepcopy(model)
        self.optimizer = torch.optim.AdamW(model.parameters(), 0.02)

    def run_epoch(self, trains):
        self.model.train(trains)
        total = 0
        for number, (x, y) in enumerate(self.loader):
            loss = torch.nn.functional.cross_entropy(self.model(x), y)
            total += loss.item()
            if trains:
                (loss / 4).backward()
                SEEN["batches"] += 1
                if SEEN["batches"] % 4 == 0:
                    self.optimizer.step()
                    self.optimizer.zero_grad()
                    tick()
                    for mean, weight in zip(self.average.parameters(), self.model.parameters()):
                        mean.data = 0.9 * mean.data + 0.1 * weight.data
        return total / (number + 1)

    def fit(self, epochs):
        stop = Stopper(4)
        self.history.append(self.run_epoch(False))
        for epoch in range(epochs):
            self.run_epoch(True)
            self.history.append(self.run_epoch(False))
            if stop(self.history[-1]):
                return epoch
        return epochs
"""
LANGUAGE = """
import os, random
import datasets, numpy as np, torch, transformers
from probe import digests, tick

transformers.Trainer, transformers.LlamaForCausalLM
transformers.set_seed(1)
transformers.logging.set_verbosity_error()
datasets.disable_progress_bars()
rows = datasets.Dataset.from_dict({"input_ids": torch.randint(3, 40, (60, 8)).tolist()})
config = transformers.LlamaConfig(
    vocab_size=40, hidden_size=16, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2,
    attention_dropout=0.1,
)
settings = dict(
    output_dir="out", per_device_train_batch_size=4, gradient_accumulation_steps=2, num_train_epochs=5,
    learning_rate=0.01, logging_steps=3, report_to=[], disable_tqdm=True, use_cpu=True,
)

class Counting(transformers.TrainerCallback):
    def __init__(self):
        self.steps, self.epochs = 0, []

    def on_epoch_begin(self, args, state, control, **_):
        self.epochs.append(state.global_step)

    def on_step_end(self, *_, **__):
        self.steps += 1
        tick()

def logged(trainer):
    keys = "step", "loss", "eval_loss", "train_loss"
    return [[line.get(key) for key in keys] for line in trainer.state.log_history]
"""
MAKE_TRAINER = """
def masking(batch):
    tokens = torch.tensor([row["input_ids"] for row in batch])
    return {"input_ids": tokens.masked_fill(torch.rand(tokens.shape) < 0.1, 2), "labels": tokens}

counting = Counting()
trainer = transformers.Trainer(
    transformers.LlamaForCausalLM(config),
    transformers.TrainingArguments(
        **settings, eval_strategy="steps", eval_steps=6, save_steps=6, save_total_limit=1, load_best_model_at_end=True
    ),
    masking, rows, rows.select(range(8)), callbacks=[counting, transformers.EarlyStoppingCallback(3)],
)
"""
TRAIN = """
trainer.train()
outcome = digests(
    model=trainer.model, optimizer=trainer.optimizer, log=logged(trainer), counted=vars(counting),
    best=trainer.state.best_model_checkpoint,
)
"""
LIGHTNING = """
import logging
logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)

class Lit(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net, self.losses = make_model(), []

    def training_step(self, batch, number):
        tick()
        loss = nn.functional.cross_entropy(self.net(batch[0]), batch[1])
        self.losses.append(loss.item())
        self.log("loss", loss, on_epoch=True)
        return loss

    def validation_step(self, batch, number):
        self.log("score", nn.functional.cross_entropy(self.net(batch[0]), batch[1]), sync_dist=True)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 0.02)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.7)]
"""
FIT = """
lit = Lit()
best = lightning.pytorch.callbacks.ModelCheckpoint("best", monitor="score", enable_version_counter=False)
stopping = lightning.pytorch.callbacks.EarlyStopping("score", patience=3)
trainer = lightning.Trainer(
    max_epochs=8, accelerator="cpu", callbacks=[best, stopping], logger=False, enable_progress_bar=False,
    enable_model_summary=False, accumulate_grad_batches=2,
)
trainer.fit(lit, DataLoader(Noisy(), 12, shuffle=True), DataLoader(Noisy(), 48))
outcome = digests(
    model=lit, optimizer=trainer.optimizers, losses=lit.losses, steps=trainer.global_step, waited=stopping.wait_count,
    best=best.best_model_path and torch.load(best.best_model_path, weights_only=False)["state_dict"],
    metrics=sorted(trainer.callback_metrics.items()),
)
"""
ON_RANKS = """
torch.manual_seed(5)
model = {wrapped}
torch.manual_seed(10 + rank)
optimizer = torch.optim.AdamW(model.parameters(), 0.02)
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 60)
sampler = DistributedSampler(Noisy())
loader, losses = DataLoader(Noisy(), 8, sampler=sampler), []
for epoch in range(10):
    sampler.set_epoch(epoch)
    model.train()
    for x, y in loader:
        loss = nn.functional.cross_entropy(model(x), y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        tick()
    model.eval()
    with torch.no_grad():
        losses.append(nn.functional.cross_entropy(model(X), Y).item())
outcome = digests(model=model, optimizer=optimizer, schedule=schedule, losses=losses)
"""
SHARD = """
def shard(model):
    from torch.distributed._composable.fsdp import fully_shard
    mesh = torch.distributed.device_mesh.init_device_mesh("cpu", (torch.distributed.get_world_size(),))
    fully_shard(model[0], mesh=mesh)
    fully_shard(model, mesh=mesh)
    return model
"""


class Notebook(NamedTuple):
    options: str
    above: str
    cell: str


SPLIT, RANKS = "split=on", "nprocs=2 init=gloo gather=outcome"
NOTEBOOKS = {
    "folds": Notebook(
        SPLIT,
        "from sklearn.model_selection import KFold"
        + DATA
        + """
oof, scores = np.zeros((len(X), 30_000), dtype="float32"), []

def train_fold(fold, train, valid):
    model = make_model()
    optimizer = torch.optim.AdamW(model.parameters(), 0.02)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.97**step)
    loader, best = DataLoader(Subset(Noisy(), train), 16, shuffle=True), float("inf")
    for epoch in range(5):
        model.train()
        for x, y in loader:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x), y).backward()
            optimizer.step()
            schedule.step()
            tick()
        model.eval()
        loss = nn.functional.cross_entropy(model(X[valid]), Y[valid]).item()
        print(fold, epoch, loss, file=log)
        if loss < best:
            best = loss
            torch.save(model.state_dict(), f"fold{fold}.pt")
    model.load_state_dict(torch.load(f"fold{fold}.pt"))
    oof[valid, :2] += model(X[valid]).detach().numpy()
    return best
""",
        """
with open("log.txt", "w") as log:
    for fold, (train, valid) in enumerate(KFold(3, shuffle=True).split(X)):
        scores.append(train_fold(fold, train, valid))
files = [torch.load(f"fold{fold}.pt") for fold in range(len(scores))]
outcome = digests(oof=oof, scores=scores, files=files, log=open("log.txt").read())
""",
    ),
    "module": Notebook(
        SPLIT,
        DATA + "import fitting\nfitter = fitting.Fitter(make_model(), DataLoader(Noisy(), 7, shuffle=True))",
        """
last = fitter.fit(14)
outcome = digests(
    last=last, model=fitter.model, average=fitter.average, optimizer=fitter.optimizer, history=fitter.history,
    seen=fitting.SEEN, stops=fitting.Stopper.all_stops,
)
""",
    ),
    "workers": Notebook(
        SPLIT,
        DATA
        + """
model, order = make_model(), torch.Generator().manual_seed(3)
loader = DataLoader(Noisy(), 8, shuffle=True, num_workers=2, generator=order)
optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)
average = torch.optim.swa_utils.AveragedModel(model)
""",
        """
for epoch in range(4):
    for x, y in loader:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
        average.update_parameters(model)
        tick()
outcome = digests(model=model, optimizer=optimizer, average=average, order=order.get_state())
""",
    ),
    "phases": Notebook(
        "split=always nprocs=2",
        DATA
        + """
model, rows, history = make_model(), np.random.default_rng(2), []

def train(optimizer, steps):
    model.train()
    for step in range(steps):
        batch = rows.integers(len(X), size=16)
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(X[batch]), Y[batch]).backward()
        optimizer.step()
        tick()
    history.append(model.eval()(X).sum().item())
""",
        """
model[0].requires_grad_(False)
train(torch.optim.Adam(model[4].parameters(), 0.02), 30)
teacher = copy.deepcopy(model)
model.requires_grad_(True)
train(optimizer := torch.optim.Adam(model.parameters(), 0.01), 30)
outcome = digests(model=model, teacher=teacher, optimizer=optimizer, history=history)
""",
    ),
    "wide": Notebook(
        "split=on nprocs=2",
        DATA
        + """
model = nn.Sequential(nn.Linear(12, 256), nn.Dropout(0.1), *(nn.Linear(256, 256) for _ in range(3)), nn.Linear(256, 2))
optimizer, scores = torch.optim.Adam(model.parameters()), []
loader = DataLoader(torch.utils.data.TensorDataset(torch.randn(300, 16, 12), torch.randn(300, 16, 2)), 64, shuffle=True)
""",
        """
for epoch in range(6):
    model.train()
    for x, y in loader:
        optimizer.zero_grad()
        nn.functional.mse_loss(model(x), y).backward()
        optimizer.step()
        tick()
    with torch.no_grad():
        scores.append(model.eval()(loader.dataset.tensors[0]).sum().item())
outcome = digests(model=model, optimizer=optimizer, scores=scores)
""",
    ),
    "ddp": Notebook(RANKS, DATA, ON_RANKS.format(wrapped="nn.parallel.DistributedDataParallel(make_model())")),
    "ddp on three": Notebook(
        "nprocs=3 init=gloo gather=outcome",
        DATA,
        ON_RANKS.format(wrapped="nn.parallel.DistributedDataParallel(make_model(), bucket_cap_mb=0.001)"),
    ),
    "fsdp": Notebook(RANKS, DATA + SHARD, ON_RANKS.format(wrapped="shard(make_model())")),
    "trainer": Notebook(SPLIT, LANGUAGE + MAKE_TRAINER, TRAIN),
    "trainer on ranks": Notebook("nprocs=2 gather=outcome", LANGUAGE, MAKE_TRAINER + TRAIN),
    "lora": Notebook(
        "split=always nprocs=2",
        "import peft, tokenizers, trl; trl.SFTTrainer"
        + LANGUAGE
        + """
words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{n}": n for n in range(40)}, "w0"))
counting = Counting()
trainer = trl.SFTTrainer(
    transformers.LlamaForCausalLM(config), trl.SFTConfig(**settings, save_strategy="no", bf16=False),
    train_dataset=rows,
    processing_class=transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="w1", pad_token="w0"),
    peft_config=peft.LoraConfig(r=2, lora_dropout=0.1, target_modules=["q_proj", "v_proj"]), callbacks=[counting],
)
""",
        TRAIN,
    ),
    "lightning": Notebook(SPLIT, "import lightning" + DATA + LIGHTNING, FIT),
    "lightning on ranks": Notebook("nprocs=2 gather=outcome", "import lightning" + DATA + LIGHTNING, FIT),
}
MODEL = (
    DATA
    + """
model = make_model()
optimizer = torch.optim.Adam(model.parameters(), 0.01)

def step(x=X, y=Y):
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(x), y).backward()
    optimizer.step()
    tick()
"""
)
LOOP = "for turn in range(40):\n    step()\noutcome = digests(model=model)"
PLAIN = Notebook(SPLIT, MODEL, LOOP)
