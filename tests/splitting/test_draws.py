"""A model that draws cannot match the plain cell number for number, so these check what has to hold in its place."""

import pytest

from .comparing import COMMON, HELPERS

pytestmark = pytest.mark.splitting

SPLIT = "%%distributed split=always nprocs={}\n"
NOISY = """
class Noisy(nn.Linear):
    def forward(self, x):
        return F.dropout(x, 0.25), torch.randn_like(x) + super().forward(x)
model, rows = Noisy(500, 500), torch.ones(12, 500)
nn.init.zeros_(model.weight), nn.init.zeros_(model.bias);
"""
DROPPING = """
class Dropping(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = mlp(6, 6, norm=True), mlp(norm=True)
    def forward(self, x, mask=None):
        mask = F.dropout(torch.ones_like(x)) if mask is None else mask
        return self.last(self.first(x) * mask), mask
model, [(x, y)] = Dropping(), batches(9)
twin = copy.deepcopy(model)
def loss_of(logits, has_penalty):
    slope = torch.autograd.grad(logits.sin().sum(), x, create_graph=True)[0] if has_penalty else x * 0
    return F.cross_entropy(logits, y) + slope.square().sum()
"""


def shared(kernel):
    return kernel.value("xeus_distributed.last_run().shared")


@pytest.mark.parametrize("ranks", [2, 3])
def test_each_row_and_each_call_draws_for_itself_and_a_rerun_repeats(xkernel, ranks):
    xkernel.ok(COMMON + NOISY)
    for name in ("first", "second"):
        xkernel.ok(f"{SPLIT.format(ranks)}torch.manual_seed(1)\n{name} = [model(rows) for _ in range(4)]")
        assert shared(xkernel) == 1
    xkernel.ok("kept, noise = (torch.cat(part).detach() for part in zip(*first))")
    assert xkernel.value("all(torch.equal(*pair) for one, two in zip(first, second) for pair in zip(one, two))")
    assert xkernel.value("(kept == 0).double().mean().item()") == pytest.approx(0.25, abs=0.015)
    assert xkernel.value("noise.mean().item(), noise.std().item()") == pytest.approx((0, 1), abs=0.03)
    for name in ("kept", "noise"):
        assert xkernel.value(f"torch.corrcoef({name}).fill_diagonal_(0).abs().max().item()") < 0.25


@pytest.mark.parametrize(
    ("between", "has_penalty", "part"), [("pass", False, 1), ("kill_helper()", False, 0), ("pass", True, 0)]
)
def test_gradients_belong_to_the_masks_that_made_the_outputs(xkernel, between, has_penalty, part):
    xkernel.ok(COMMON + HELPERS + DROPPING)
    xkernel.ok(f"""{SPLIT.format(3)}
logits, mask = model(x.requires_grad_())
{between}
loss_of(logits, {has_penalty}).backward()""")
    assert shared(xkernel) == part
    xkernel.ok(f"loss_of(twin(x, mask)[0], {has_penalty}).backward()")
    xkernel.ok("torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=1e-9, atol=1e-9)")
    gradients = "([weight.grad for weight in one.parameters()] for one in (model, twin))"
    xkernel.ok(f"torch.testing.assert_close(*{gradients}, rtol=1e-9, atol=1e-9)")


@pytest.mark.parametrize(
    "setup",
    [
        """import timm
model = timm.create_model("test_vit", img_size=32, depth=2, drop_path_rate=0.2, attn_drop_rate=0.1, drop_rate=0.1)
call = lambda: model(torch.randn(6, 3, 32, 32))""",
        """from transformers import BertConfig, BertModel
model = BertModel(BertConfig(vocab_size=50, hidden_size=24, intermediate_size=32, num_hidden_layers=2))
call = lambda: model(torch.randint(50, (6, 8))).pooler_output""",
        """model = nn.LSTM(6, 4, 2, dropout=0.3)
call = lambda: model(torch.randn(5, 6, 6))[0]""",
    ],
    ids=["ViT", "BERT", "LSTM"],
)
def test_real_models_with_dropout_are_shared_and_repeat_themselves(xkernel, setup):
    for name in ("first", "second"):
        xkernel.ok(COMMON + setup)
        cell = xkernel.ok(f"""{SPLIT.format(2)}
optimizer = torch.optim.SGD(model.parameters(), 0.1)
fit(lambda _: call(), [(0, 0)] * 3, optimizer, loss_of=lambda out, _: out.square().mean())""")
        assert shared(xkernel) == 1, cell.err
        xkernel.ok(f"{name} = model.state_dict()")
    xkernel.ok("torch.testing.assert_close(first, second, rtol=0, atol=0)")


def test_dropout_inside_a_checkpoint_gets_the_same_masks_twice(xkernel):
    xkernel.ok(f"{COMMON}model = nn.Sequential(nn.Linear(6, 1, bias=False), nn.Dropout())")
    for is_reentrant in (True, False):
        xkernel.ok(f"""{SPLIT.format(2)}
x = torch.ones(40, 6, requires_grad=True)
out = checkpoint(model, x, use_reentrant={is_reentrant})
out.sum().backward()""")
        assert xkernel.value("torch.equal(out == 0, x.grad[:, :1] == 0)") and shared(xkernel) > 0.5


def test_a_call_from_a_restored_state_of_the_generators_draws_the_same(xkernel):
    xkernel.ok(f"{COMMON}model = nn.Sequential(nn.Conv2d(32, 32, 5), nn.Dropout(), nn.AdaptiveAvgPool2d(1))")
    xkernel.ok("x = torch.randn(8, 32, 64, 64)")
    xkernel.ok("""
        %%distributed split=on nprocs=2
        are_same = []
        for _ in range(4):
            state = torch.get_rng_state()
            with torch.no_grad():
                first = model(x)
            torch.set_rng_state(state)
            are_same.append(torch.allclose(first, model(x)))
    """)
    assert xkernel.value("are_same") == [True] * 4 and 0.4 < shared(xkernel) < 1
