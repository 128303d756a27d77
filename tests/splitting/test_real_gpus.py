"""Split cells on real NVIDIA GPUs, from the checkout or the bundle. On the CPU, these keep from rotting.

With one GPU, the notebook and its helper share it. With more, they use NCCL.
"""

import pytest

from ..support.gpus import GPUS
from .comparing import HELPERS, compare

pytestmark = pytest.mark.splitting

OPTIONS = f"split=always nprocs={max(2, GPUS)}"
SETUP = f"""
device = {"cuda" if GPUS else "cpu"!r}
def convolutions():
    layers = nn.Conv2d(2, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), mlp(288, norm=True)
    return nn.Sequential(*layers).to(device)
model = convolutions()
data = [(x.to(device), y.to(device)) for x, y in batches(32, 32, 32, 19, shape=(2, 8, 8))]
"""


@pytest.mark.parametrize(
    "loop",
    [
        "fit(model, data, torch.optim.AdamW(model.parameters(), eps=1e-3, fused=True))",
        "fit(lambda x: checkpoint(model, x, use_reentrant=False), data, torch.optim.SGD(model.parameters(), 0.1))",
        "fit(model, data, each=lambda step: model[0].weight.data.neg_())",
        "with torch.cuda.stream(torch.cuda.Stream() if device == 'cuda' else None):\n    fit(model, data)",
    ],
    ids=["fused AdamW", "checkpointing", "writes through data", "a side stream"],
)
def test_a_split_loop_gives_the_plain_result(xkernel, loop):
    cell, shared = compare(xkernel, SETUP, loop, OPTIONS)
    assert shared == 1, cell.err


def test_mixed_precision_with_a_scaler_that_overflows(xkernel):
    setup = (
        f"{SETUP}torch.set_default_dtype(torch.float32)\nmodel, data = model.float(), [(x.float(), y) for x, y in data]"
    )
    loop = """
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        scaler = torch.amp.GradScaler(device, 2.0**40, backoff_factor=2.0**-16)
        for x, y in data:
            optimizer.zero_grad()
            with torch.autocast(device, torch.float16):
                loss = F.cross_entropy(model(x), y)
            scaler.scale(loss).backward()
            scaler.step(optimizer); scaler.update()
            print(loss.item(), int(scaler.get_scale()))
        model.zero_grad()
    """
    cell, shared = compare(xkernel, setup, loop, OPTIONS, tolerance=1e-2)
    assert shared == 1, cell.err


@pytest.mark.parametrize("number", ["SIGKILL", "SIGSTOP"])
def test_a_helper_is_lost_before_a_backward_pass(xkernel, number):
    loop = f"""
        def loss_of(logits, y):
            if len(y) == 19 and helpers():
                kill_helper(signal.{number})
            return F.cross_entropy(logits, y)
        fit(model, data * 2, loss_of=loss_of)
    """
    cell, shared = compare(xkernel, SETUP + HELPERS, loop, OPTIONS)
    assert "a helper was lost" in cell.err and 0.3 < shared < 0.5


def test_dropout_is_shared_and_repeats_itself(xkernel):
    layer = "nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)"
    for name in ("first", "second"):
        xkernel.ok(f"import torch\nfrom torch import nn\ndevice = {'cuda' if GPUS else 'cpu'!r}\ntorch.manual_seed(0)")
        cell = xkernel.ok(
            f"%%distributed {OPTIONS}\n{name} = {layer}.float().to(device)(torch.ones(16, 8, 16).float().to(device))"
        )
        assert "shared `TransformerEncoderLayer`" in cell.err
    assert xkernel.value("torch.equal(first, second), len(first.unique(dim=0))") == (True, 16)
