"""A small training whose plain run, in the notebook, tells what a sharded run has to bring back."""

from .kernel import IMPORT_TORCH

# Every rank trains on the same rows, so that the mean of their gradients is exactly the plain run's.
TRAINING = f"""
{IMPORT_TORCH}
class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.gain = torch.nn.Parameter(torch.tensor([1.5]))
        self.first = torch.nn.Linear(5, 5)
        self.block = torch.nn.Sequential(torch.nn.Linear(5, 7), torch.nn.Tanh(), torch.nn.Linear(7, 5, bias=False))
        self.last = torch.nn.Linear(5, 5)
        self.last.weight = self.first.weight
        self.register_buffer("shift", torch.ones(5))
    def forward(self, rows):
        return self.gain * self.last(self.block(self.first(rows))) + self.shift
def loss_of(model, step):
    return model(torch.linspace(-1, step, 20).view(4, 5)).square().mean()
def schedule_for(optimizer):
    return torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
def train(model, optimizer, scheduler, steps):
    for step in steps:
        optimizer.zero_grad()
        loss_of(model, step).backward()
        optimizer.step()
        scheduler.step()
def plain_run(steps):
    model = Net()
    optimizer = torch.optim.Adam(model.parameters(), 0.1)
    train(model, optimizer, schedule_for(optimizer), range(steps))
    return model, optimizer
def check_model(model, steps):
    plain, _ = plain_run(steps)
    assert repr(model) == repr(plain) and model.last.weight is model.first.weight
    assert list(model.state_dict()) == list(plain.state_dict())
    for part, plain_part in zip(model.modules(), plain.modules(), strict=True):
        assert vars(part).keys() == vars(plain_part).keys(), vars(part).keys() ^ vars(plain_part).keys()
        assert not part._forward_hooks and not part._forward_pre_hooks
    for weight in model.parameters():
        assert type(weight) is torch.nn.Parameter and weight.requires_grad and not vars(weight), vars(weight)
    torch.testing.assert_close(model.state_dict(), plain.state_dict())
    torch.testing.assert_close(loss_of(model, 0), loss_of(plain, 0))
def check_training(model, optimizer, scheduler, steps):
    check_model(model, steps)
    _, plain = plain_run(steps)
    assert type(optimizer) is torch.optim.Adam and scheduler.optimizer is optimizer
    assert list(map(id, optimizer.param_groups[0]["params"])) == list(map(id, model.parameters()))
    torch.testing.assert_close(optimizer.state_dict()["state"], plain.state_dict()["state"])
    train(model, optimizer, scheduler, range(steps, steps + 3))
    check_model(model, steps + 3)
"""
