"""torch_geometric is not in the environment. `tools/try-libraries` runs this."""

import pytest

from .support.kernel import Kernel

D = "%%distributed nprocs=2 gpus=none"
GRAPH = """
import torch
from torch_geometric.nn import GCNConv, MessagePassing
features, edges = torch.arange(12.0).view(4, 3), torch.tensor([[0, 1, 2, 3, 0], [1, 2, 3, 0, 2]])
def trained(make):
    torch.manual_seed(0)
    layer = make()
    optimizer = torch.optim.SGD(layer.parameters(), 0.01)
    layer(features, edges).sum().backward()
    optimizer.step()
    return layer
def outputs(layer):
    return layer(features, edges).tolist()
"""
CONV = """
class Conv(MessagePassing):
    def __init__(self):
        super().__init__(aggr="add")
        self.linear = torch.nn.Linear(3, 2)
    def forward(self, x, edge_index):
        x = self.linear(x)
        if edge_index.numel() == 0:
            return self.propagate(edge_index, x=x)
        return self.propagate(edge_index, x=x, norm=self.edge_updater(edge_index, x=x))
    def edge_update(self, x_i, x_j):
        return (x_i * x_j).sum(-1, keepdim=True).tanh()
    def message(self, x_j, norm):
        return norm * x_j
"""
OTHER_CONV = CONV.replace("norm", "weight").replace("tanh", "sin")


@pytest.fixture(scope="module")
def plain():
    """By class text, the outputs after a plain cell's training."""
    with Kernel() as kernel:
        kernel.ok(GRAPH)
        return {text: kernel.ok(text) and kernel.value("outputs(trained(Conv))") for text in (CONV, OTHER_CONV)}


@pytest.mark.parametrize("name", ["xdistributed", "ipykernel"])
def test_a_class_of_the_cell_is_pulled_sent_again_and_redefined(plain, name):
    with Kernel(name) as kernel:
        kernel.ok(GRAPH)
        for text in (CONV, OTHER_CONV):
            kernel.ok(f"{D} pull=layer{text}layer = trained(Conv)")
            assert kernel.value("outputs(layer), outputs(trained(type(layer)))") == (plain[text], plain[text])
            kernel.ok(f"{D} pull=seen\nseen = outputs(layer)")
            assert kernel.value("seen") == plain[text]


def test_a_class_of_the_notebook_and_a_library_class_go_and_come_back(plain):
    with Kernel() as kernel:
        kernel.ok(GRAPH + CONV)
        kernel.ok(f"{D} pull=layer,library\nlayer, library = trained(Conv), trained(lambda: GCNConv(3, 2))")
        assert kernel.value("outputs(layer)") == plain[CONV]
        assert kernel.value("outputs(library) == outputs(trained(lambda: GCNConv(3, 2)))")
        kernel.ok(f"{D} pull=seen\nseen = outputs(layer), outputs(trained(Conv))")
        assert kernel.value("seen") == (plain[CONV], plain[CONV])


def test_a_layer_that_the_notebook_has_built_trains_on_the_ranks():
    with Kernel() as kernel:
        kernel.ok(f"{GRAPH}class Child(GCNConv): pass\nlayers = [GCNConv(3, 2), Child(3, 2)]")
        expected = kernel.value("[outputs(trained(lambda: __import__('copy').deepcopy(layer))) for layer in layers]")
        kernel.ok(f"{D} pull=layers\nlayers = [trained(lambda: layer) for layer in layers]")
        assert kernel.value("list(map(outputs, layers))") == expected


def test_a_group_takes_a_redefined_class(plain):
    with Kernel() as kernel:
        kernel.ok(GRAPH)
        for text in (CONV, OTHER_CONV):
            kernel.ok(f"{D} group=g pull=layer{text}layer = trained(Conv)")
            assert kernel.value("outputs(layer)") == plain[text]


def test_a_class_of_the_cell_is_recovered_in_a_new_kernel(plain):
    with Kernel() as kernel:
        kernel.ok(GRAPH)
        kernel.fails(
            f"{D} pull=layer{CONV}layer = trained(Conv)\nraise ValueError('injected')", "RankError", "injected"
        )
        kernel.restart()
        kernel.ok("%distributed recover")
        kernel.ok(GRAPH)
        assert kernel.value("outputs(layer)") == plain[CONV]
