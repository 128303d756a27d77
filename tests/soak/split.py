"""Faults in a split cell. The kernel lives, the weights are the plain cell's, and no process is left."""

import contextlib
import os
import random
import resource
import signal
import time

import psutil

from ..splitting.comparing import COMMON
from ..support.kernel import Kernel, is_rank, wait_until
from .rounds import MISSED

ROUNDS = 300
# The first four hold a helper at that place. "start" is before it has connected, and "any" is at a random time.
MOMENTS = ("check", "forward", "backward", "between", "start", "any")
FAULTS = ("kill", "freeze", "starve", "kill agent", "stop")
PAIRS = [(moment, fault) for moment in MOMENTS for fault in FAULTS]
STEPS = 12
SETUP = """
import time
def hold(moment):
    "A file would be a side effect of the forward, and a folder is not seen."
    if wanted == moment and now >= first and (moment == "between" or "RANK" in os.environ):
        os.makedirs(f"reached/{os.getpid()}", exist_ok=True)
        while not os.path.exists("go"):
            time.sleep(0.002)
class Held(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        hold("check" if torch._C._len_torch_dispatch_stack() else "forward")
        return x.clone()
    @staticmethod
    def backward(context, gradient):
        hold("check" if torch._C._len_torch_dispatch_stack() else "backward")
        # A starved helper fails here.
        return gradient + torch.zeros(5_000_000)[0]
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = mlp(6, 300, norm=True), mlp(300, norm=True)
    def forward(self, x):
        return self.last(Held.apply(self.first(x)))
def start():
    global model, optimizer, ended
    torch.manual_seed(0)
    model, ended = Net(), []
    optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)
def train():
    global now
    for step, (x, y) in enumerate(data):
        now = int(step >= begins_at)
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), y)
        hold("between")
        loss.backward()
        optimizer.step()
        ended.append(copy.deepcopy(model.state_dict()))
data, wanted, first, begins_at = batches(*[9] * STEPS), "", 1, 0
start(), train()
plain = ended
""".replace("STEPS", str(STEPS))


class Table:
    def __init__(self):
        self.kernel = Kernel()
        self.kernel.ok(COMMON + SETUP)

    def play(self, moment, fault, seed):
        chance, kernel = random.Random(f"round {seed}"), self.kernel
        kernel.ok("import shutil\nshutil.rmtree('reached', True), shutil.rmtree('go', True)")
        # A cell that is to be struck at any time waits at its last step, so that it cannot end first.
        held, step = ("between", STEPS - 2) if moment in ("start", "any") else (moment, chance.randrange(STEPS - 1))
        kernel.ok(f"wanted, begins_at = {held!r}, {step}\nstart()")
        cell = kernel.start(f"%%distributed split=always nprocs={chance.choice((2, 3))}\ntrain()")
        victims = self._wait_for(moment, chance)
        has_hit = self._strike(fault, chance.choice(victims))
        (kernel.folder / "go").mkdir()
        cell.finish()
        if not has_hit or (fault == "stop" and cell.status == "ok" and kernel.value("len(ended)") == STEPS):
            return MISSED
        assert cell.ename == ("KeyboardInterrupt" if fault == "stop" else None), cell.text
        assert fault == "stop" or kernel.value("len(ended)") == STEPS
        assert fault in ("stop", "starve") or "a helper was lost" in cell.err, cell.err
        kernel.ok("torch.testing.assert_close(ended, plain[: len(ended)], rtol=1e-9, atol=1e-9)")
        assert kernel.value("nn.Module.__call__ is nn.Module._wrapped_call_impl, F.batch_norm.__module__") == (
            True,
            "torch.nn.functional",
        )
        wait_until(lambda: not kernel.leftovers(), 10, "the helpers to end")
        return cell.ename or "ok"

    def _helpers(self):
        with contextlib.suppress(psutil.Error):
            return [one for one in self.kernel.processes() if is_rank(one) and one.name() != "xdistributed-ag"]
        return []

    def _wait_for(self, moment, chance):
        if moment in ("start", "any"):
            helpers = wait_until(self._helpers)
            time.sleep(chance.uniform(0, 0.6) if moment == "any" else 0)
            return helpers
        held = wait_until(lambda: [int(path.name) for path in self.kernel.folder.glob("reached/*")])
        return [one for one in self._helpers() if one.pid in held or moment == "between"]

    def _strike(self, fault, helper):
        with contextlib.suppress(psutil.NoSuchProcess):
            if fault == "stop":
                self.kernel.interrupt()
            elif fault == "starve":
                helper.rlimit(resource.RLIMIT_AS, (helper.memory_info().vms,) * 2)
            elif fault == "kill agent":
                agents = [one for one in psutil.Process(self.kernel.pid).children(True) if _is_agent(one)]
                os.kill(agents[-1].pid, signal.SIGKILL)
            else:
                helper.send_signal(signal.SIGKILL if fault == "kill" else signal.SIGSTOP)
            return True
        return False

    def close(self):
        self.kernel.close()


def _is_agent(process):
    # A process that is starting or ending has no command line.
    program, role, *_ = *process.cmdline(), "", ""
    return program.endswith("xdistributed-agent") and role not in ("guard", "keeper", "template")
