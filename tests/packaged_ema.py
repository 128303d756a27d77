"""ema_pytorch's average pickles, and its pickle does not load. `tools/try-libraries` runs this."""

from .support.kernel import Kernel

SET_UP = """
import torch
from ema_pytorch import EMA
def make():
    torch.manual_seed(0)
    model = torch.nn.Linear(2, 2)
    return model, EMA(model, beta=0.5, update_after_step=0, update_every=1)
def train(model, ema):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(5):
        optimizer.zero_grad()
        model(torch.ones(2)).sum().backward()
        optimizer.step()
        ema.update()
def numbers(module):
    return {name: tensor.tolist() for name, tensor in module.state_dict().items()}
plain_model, plain_ema = make()
train(plain_model, plain_ema)
"""


def test_the_average_is_recovered_and_follows_the_recovered_model():
    with Kernel() as kernel:
        kernel.ok(f"{SET_UP}model, ema = make()")
        kernel.run("%%distributed nprocs=1 gpus=none\nmodel, ema = make()\ntrain(model, ema)\n1 / 0")
        said = kernel.ok("%distributed recover").text
        assert kernel.value("numbers(ema)") == kernel.value("numbers(plain_ema)"), said
        kernel.ok("train(model, ema); train(plain_model, plain_ema)")
        assert kernel.value("numbers(ema)") == kernel.value("numbers(plain_ema)"), said
