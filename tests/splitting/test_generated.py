"""Seeded random models and loops. XEUS_DISTRIBUTED_LOOPS sets how many."""

import os
import random

import pytest

from .comparing import compare

pytestmark = pytest.mark.splitting

PARTS = """
class Apply(nn.Module):
    def __init__(self, inner, function):
        super().__init__()
        self.inner, self.function = inner, function
    def forward(self, x):
        return self.function(self.inner, x)
def linear():
    return nn.Linear(6, 6)
gain, seen = 1.0, []
"""
BY_ROW = [
    "linear()",
    "nn.BatchNorm1d(6)",
    "nn.LayerNorm(6)",
    "nn.PReLU(6)",
    "mlp(6, 6, norm=True)",
    "Apply(linear(), lambda f, x: x + f(x).tanh() * gain)",
    "Apply(linear(), lambda f, x: f(f(x).sin()))",
    "Apply(nn.GRU(2, 2), lambda f, x: f(x.view(-1, 3, 2).transpose(0, 1))[0].transpose(0, 1).flatten(1))",
    "Apply(nn.BatchNorm1d(3), lambda f, x: f(x.reshape(-1, 3)).view(-1, 6))",
    "Apply(mlp(6, 6, norm=True), lambda f, x: checkpoint(f, x, use_reentrant=False))",
    "Apply(nn.utils.parametrizations.weight_norm(linear()), lambda f, x: f(x))",
]
NOT_BY_ROW = [
    "Apply(linear(), lambda f, x: f(x) - x.mean(0))",
    "Apply(linear(), lambda f, x: f(x) + 1e-6 * x.roll(1, 0))",
    "Apply(linear(), lambda f, x: f(x) + (gain - 1) * x.cumsum(0))",
    "Apply(linear(), lambda f, x: (x @ x.T).softmax(1) @ f(x))",
    "Apply(linear(), lambda f, x: f(x) / len(x))",
    "Apply(linear(), lambda f, x: f(x.flip(0) if gain > 1.25 else x))",
    "Apply(linear(), lambda f, x: seen.append(x.detach()) or f(x))",
    "Apply(linear(), lambda f, x: f(x) * torch.rand(()))",
]
CHANGES = [
    "gain += 0.1",
    "model.train(not model.training)",
    "model[0].weight.data.mul_(0.9)",
    "model[0].requires_grad_(step % 2 == 0)",
    "model[-1] = nn.Linear(6, 3)",
    "model[0].bias.data = torch.randn(6)",
]
BACKWARDS = [
    "loss.backward()",
    "loss.backward(retain_graph=True); out.square().mean().backward()",
    "(loss + F.mse_loss(out, model(x.flip(1)))).backward()",
    "slope, = torch.autograd.grad(loss, x, retain_graph=True); loss.backward()",
]
OPTIMIZERS = ["SGD({}, 0.02, momentum=0.9)", "AdamW({}, 0.01, eps=1e-2, fused=True)", "RMSprop({}, 0.003, eps=1e-2)"]


@pytest.mark.parametrize("seed", range(int(os.environ.get("XEUS_DISTRIBUTED_LOOPS", 16))))
def test_a_generated_loop_gives_the_plain_result(xkernel, seed):
    chance = random.Random(seed)
    odd = chance.choices(NOT_BY_ROW, k=chance.choice((0, 0, 1, 2)))
    layers = [*chance.choices(BY_ROW, k=chance.randint(1, 4)), *odd]
    chance.shuffle(layers)
    setup = f"""{PARTS}
model = nn.Sequential(linear(), {", ".join(layers)}, nn.Linear(6, 3))
data = batches(*{[chance.randint(6, 9)] * 5 + [chance.randint(4, 6)]})
optimizer = torch.optim.{chance.choice(OPTIMIZERS).format("model.parameters()")}
"""
    loop = f"""
for step, (x, y) in enumerate(data):
    loss = F.cross_entropy(out := model(x.requires_grad_()), y)
    {chance.choice(BACKWARDS)}
    if step % {chance.randint(1, 2)} == 0:
        optimizer.step(); optimizer.zero_grad()
    {"; ".join(chance.sample(CHANGES, chance.randint(1, 3)))}
    print(loss.item())
"""
    cell, shared = compare(xkernel, setup, loop, f"split=always nprocs={chance.randint(2, 4)}")
    assert shared > 0.25 if odd else shared == pytest.approx(1), setup + loop + cell.err
    assert "may differ" not in cell.err
