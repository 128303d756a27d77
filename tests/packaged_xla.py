"""`init=xla` on torch-xla's CPU device, in an environment of its own. `tools/try-packages xla` runs it."""

import os

from IPython.core.interactiveshell import InteractiveShell

os.environ["PJRT_DEVICE"] = "CPU"
shell = InteractiveShell.instance()
for cell in [
    "%load_ext xeus_distributed",
    """
import torch, torch_xla
model = torch.nn.Linear(2, 1).to(torch_xla.device())
inputs = torch.ones(4, 2, device=torch_xla.device())
before = model(inputs).sum().item()
""",
    """%%distributed nprocs=2 init=xla gather=seen pull=model
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
loss = model(inputs).sum()
loss.backward()
optimizer.step()
torch_xla.sync()
seen = torch.distributed.get_backend(), inputs.device.type, loss.item(), torch_xla.runtime.process_count()
""",
    """
print(seen)
assert [one[:3] for one in seen] == [("xla", "xla", before)] * 2
assert model.weight.device.type == "cpu"
assert model(inputs.cpu()).sum().item() < before
""",
]:
    shell.run_cell(cell, store_history=True).raise_error()
