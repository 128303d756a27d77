"""Generated training set-ups: where the models live, what steps them, and what follows their weights."""

import random
import re
import textwrap
from typing import NamedTuple

STEPS = 12
PRELUDE = f"""
import collections, copy, dataclasses, functools, hashlib, os, time, types, torch, torch._dynamo
from torch import nn
torch.set_num_threads(1)
STEPS = {STEPS}
def new_net():
    return nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Dropout(0.2), nn.Linear(3, 3))
def batch(number):
    return torch.randn(6, 3, generator=torch.Generator().manual_seed(number))
@dataclasses.dataclass
class Pair:
    first: object
    second: object
class Slotted:
    __slots__ = ("first", "second")
    def __init__(self, first, second): self.first, self.second = first, second
Named = collections.namedtuple("Named", "first second")
def enclose(first, second):
    return lambda place: (first, second)[place]
def choose(pair, place):
    return pair[place]
def nest(value, depth):
    return nest({{"in": [value]}}, depth - 1) if depth else value
def unnest(value):
    return unnest(value["in"][0]) if type(value) is dict else value
class Lookahead:
    def __init__(self, inner):
        self.inner, self.count = inner, 0
        self.slow = [p.detach().clone() for p in inner.param_groups[0]["params"]]
    def zero_grad(self): self.inner.zero_grad()
    def step(self):
        self.inner.step(); self.count += 1
        for slow, fast in zip(self.slow, self.inner.param_groups[0]["params"]) if self.count % 3 == 0 else ():
            fast.data.copy_(slow.lerp_(fast.data, 0.5))
class Momentum:
    def __init__(self, weights): self.weights = weights; self.speeds = [torch.zeros_like(p) for p in weights]
    def zero_grad(self):
        for p in self.weights: p.grad = None
    def step(self):
        for p, speed in zip(self.weights, self.speeds): p.data.sub_(speed.mul_(0.9).add_(p.grad), alpha=0.01)
class Shadow:
    def __init__(self, net): self.net, self.values = net, [p.detach().clone() for p in net.parameters()]
    def update(self):
        for value, p in zip(self.values, self.net.parameters()): value.lerp_(p.detach(), 0.1)
def digest(*values):
    def flat(value):
        if isinstance(value, nn.Module): return flat(value.state_dict())
        if isinstance(value, dict): return flat(list(value.values()))
        if isinstance(value, (list, tuple)): return b"".join(map(flat, value))
        return value.detach().numpy().tobytes() if torch.is_tensor(value) else repr(value).encode()
    return hashlib.sha256(flat(values)).hexdigest()
def strike(done):
    if "RANK" not in os.environ or not os.path.exists("strike"): return
    how, at = open("strike").read().split()
    if how in ("error", "kill_rank") and done == int(at):
        torch.distributed.barrier()
        if how == "kill_rank" and os.environ["RANK"] == "0": os.kill(os.getpid(), 9)
        if how == "kill_rank": torch.distributed.barrier()
        raise ValueError("struck")
    if how in ("stop", "kill_all") and done >= int(at):
        print("ready", flush=True)
        time.sleep(600 if done == STEPS else 0.1)
"""
# How two networks are put away, and how each is reached again.
HOMES = {
    "variables": ("one, other = {}, {}", "one", "other"),
    "dict": ("nets = {{'enc': {}, 'dec': {}}}", "nets['enc']", "nets['dec']"),
    "ordered": ("nets = collections.OrderedDict(enc={}, dec={})", "nets['enc']", "nets['dec']"),
    "long list": ("nets = [*range(30), {}, {}]", "nets[30]", "nets[31]"),
    "deque": ("nets = collections.deque([{}, {}])", "nets[0]", "nets[1]"),
    "dataclass": ("nets = Pair({}, {})", "nets.first", "nets.second"),
    "slots": ("nets = Slotted({}, {})", "nets.first", "nets.second"),
    "named tuple": ("nets = Named({}, {})", "nets.first", "nets.second"),
    "namespace": ("nets = types.SimpleNamespace(first={}, second={})", "nets.first", "nets.second"),
    "closure": ("nets = enclose({}, {})", "nets(0)", "nets(1)"),
    "partial": ("nets = functools.partial(choose, ({}, {}))", "nets(0)", "nets(1)"),
    "deep": ("nets = nest(({}, {}), 12)", "unnest(nets)[0]", "unnest(nets)[1]"),
    "module": ("nets = nn.ModuleList([{}, {}])", "nets[0]", "nets[1]"),
}
BOTH = "[*A.parameters(), *B.parameters()]"
# How the optimizers are made, and a list of them. The first two kinds can have schedulers.
OPTIMIZERS = {
    "one": (f"opt = torch.optim.AdamW({BOTH}, 0.01)", "[opt]"),
    "one each": ("opts = [torch.optim.SGD(A.parameters(), 0.01, 0.9), torch.optim.Adam(B.parameters())]", "opts"),
    "per parameter": (f"opts = {{i: torch.optim.Adam([p]) for i, p in enumerate({BOTH})}}", "list(opts.values())"),
    "wrapped": (f"opt = Lookahead(torch.optim.Adam({BOTH}, 0.01))", "[opt]"),
    "by hand": (f"opt = Momentum({BOTH})", "[opt]"),
}
_SCHEDULER = "torch.optim.lr_scheduler"
# How the schedule is made, and what it does after each step.
SCHEDULES = {
    "none": ("", ""),
    "each": (f"plans = [{_SCHEDULER}.StepLR(o, 2, 0.8) for o in OPTS]", "[plan.step() for plan in plans]"),
    "sequence": (
        f"warm, cos = {_SCHEDULER}.LinearLR(OPTS[0], 0.1, total_iters=3), {_SCHEDULER}.CosineAnnealingLR(OPTS[0], 9)\n"
        f"plan = {_SCHEDULER}.SequentialLR(OPTS[0], [warm, cos], [3])",
        "plan.step()",
    ),
    "late": ("plan = None", f"plan = plan or {_SCHEDULER}.ExponentialLR(OPTS[0], 0.9)\nplan.step()"),
    "plateau": (f"plan = {_SCHEDULER}.ReduceLROnPlateau(OPTS[0], patience=0)", "plan.step(loss.item())"),
}
_FOLLOW = "[mine.data.lerp_(p.data, 0.1) for mine, p in zip({}, A.parameters())]"
# How the average is made, how it follows, and its numbers.
AVERAGES = {
    "none": ("", "", "0"),
    "copy": ("ema = copy.deepcopy(A).requires_grad_(False)", _FOLLOW.format("ema.parameters()"), "ema"),
    "tensors": (
        "ema = {n: p.detach().clone() for n, p in A.named_parameters()}",
        _FOLLOW.format("ema.values()"),
        "ema",
    ),
    "object": ("ema = Shadow(A)", "ema.update()", "ema.values"),
    "torch's": ("ema = torch.optim.swa_utils.AveragedModel(A)", "ema.update_parameters(A)", "ema"),
    "best": (
        "best, best_loss = None, 1e9",
        "if loss.item() < best_loss: best, best_loss = copy.deepcopy(B), loss.item()",
        "best, best_loss",
    ),
}
STRIKES = ("error", "error", "error", "kill_rank", "stop")


class Setup(NamedTuple):
    """`making` and then `training` run to the end. `training` alone goes on from the variables of any step."""

    making: str
    training: str
    result: str
    made_in: str
    """One of notebook, cell and function."""
    strike: str
    step: int

    def cell(self):
        if self.made_in == "function":
            return f"def main():\n{textwrap.indent(self.making + self.training, '    ')}main()"
        return (self.making if self.made_in == "cell" else "") + self.training


def generate(seed):
    chance = random.Random(seed)
    home, first, second = HOMES[chance.choice(list(HOMES))]
    kind = chance.choice(list(OPTIMIZERS))
    optimizer, optimizers = OPTIMIZERS[kind]
    schedule, scheduling = SCHEDULES[chance.choice(list(SCHEDULES)) if kind.startswith("one") else "none"]
    average, following, numbers = AVERAGES[chance.choice(list(AVERAGES))]
    fresh = [home.format("new_net()", "new_net()"), optimizer, schedule, average]
    halfway = chance.choice(
        [
            [],
            ["scores.append(digest(A, B))", *fresh],
            ["A[0].requires_grad_(False)", optimizer.replace("A.parameters()", "A[3].parameters()"), schedule],
        ]
    )
    loop = [
        "[o.zero_grad() for o in OPTS]; A.zero_grad()",
        "loss = (B(A(batch(done))) - 1).square().mean()",
        "loss.backward()",
        "[o.step() for o in OPTS]",
        scheduling,
        following,
        "history.append(loss.item())",
        "done += 1",
        f"if done == {STEPS // 2}:\n" + textwrap.indent("\n".join([*halfway, "pass"]), "    "),
        "strike(done)",
    ]

    def text(lines):
        joined = "\n".join(filter(None, lines)).replace("OPTS", optimizers) + "\n"
        return re.sub(r"\bB\b", second, re.sub(r"\bA\b", first, joined))

    return Setup(
        making=text(["done, history, scores = 0, [], []", *fresh]),
        training=text(["while done < STEPS:", textwrap.indent(text(loop), "    ")]),
        result=text([f"digest(A, B, {numbers}, history, scores, torch.rand(1))"]),
        made_in=chance.choice(["notebook", "cell", "function"]),
        strike="kill_all" if seed % 25 == 24 else chance.choice(STRIKES),
        step=chance.randrange(2, STEPS),
    )
