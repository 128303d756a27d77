"""A notebook whose things are on cuda:0, sent to ranks. torch only pretends to have GPUs, and NVML is a stand-in."""

import pytest

from ..support.gpus import kernel_with_fake_gpus
from ..support.kernel import Kernel

FIRST_CELL = """
    import argparse, dataclasses, functools, torch
    device, text, both = torch.device("cuda:0"), "cuda:0", [torch.device("cuda:0"), torch.device("cuda:1")]
    model = torch.nn.Linear(2, 2)
    for parameter in model.parameters():
        parameter.data, parameter.grad = parameter.data.cuda(0), torch.ones_like(parameter).cuda(0)
    model.device, model.hf_device_map = device, {"": 0}
    optimizer = torch.optim.Adam(model.parameters())
    optimizer.state[model.weight].update(step=1, exp_avg=torch.ones(2, 2).cuda(0))
    generator = torch.Generator(device).manual_seed(3)
    @dataclasses.dataclass
    class Config:
        device: str = "cuda:0"
        note: str = "cuda:0"
    config, settings = Config(), argparse.Namespace(nested={"device": "cuda:0"})
    stages = {"first_device": "cuda:0", "second_device": "cuda:1"}
    def load(device="cuda:0"):
        return device
    def gpu_of(tensor):
        return tensor.untyped_storage().device.index
"""


@pytest.fixture(scope="module")
def kernel():
    with kernel_with_fake_gpus(8) as kernel:
        kernel.ok("%distributed config standby=off")
        kernel.ok(FIRST_CELL)
        yield kernel


@pytest.mark.parametrize("ranks", [2, pytest.param(4, marks=pytest.mark.slow)])
def test_everything_arrives_on_the_ranks_own_gpu(kernel, ranks):
    kernel.ok(f"""
        %%distributed nprocs={ranks} gather=seen,back
        assert optimizer.param_groups[0]["params"][0] is model.weight and generator.initial_seed() == 3
        tensors = [model.weight, model.weight.grad, optimizer.state[model.weight]["exp_avg"]]
        names = [device, text, model.device, generator.device, config.device, Config.device, settings.nested["device"]]
        seen = {{*map(gpu_of, tensors), *(torch.device(name).index for name in [*names, load()])}}
        seen |= {{torch.cuda.current_device(), model.hf_device_map[""]}}
        assert [one.index for one in both] == [0, 1] and list(stages.values()) == ["cuda:0", "cuda:1"]
        assert config.note == "cuda:0"
        back = model.weight
    """)
    assert kernel.value("seen") == [{rank} for rank in range(ranks)]
    assert kernel.value("[(gpu_of(one), torch.equal(one, model.weight)) for one in back]") == [(None, True)] * ranks


def test_a_lone_rank_keeps_the_notebooks_placement_and_one_without_gpus_uses_the_cpu(kernel):
    kernel.ok("second, place, trials = torch.ones(1).cuda(1), torch.device('cuda:1'), [0]")
    for options, expected in [("", "1, 1"), ("gpus=none", "None, None"), ("each=trials as=trial", "0, 0")]:
        kernel.ok(f"%%distributed nprocs=1 {options}\nassert (gpu_of(second), place.index) == ({expected})")


def test_a_pulled_optimizers_state_follows_its_parameters(kernel):
    kernel.ok("""
        %%distributed nprocs=1 pull=moved
        weight = torch.nn.Parameter(torch.ones(2, device="meta"))
        moved = torch.optim.SGD([weight], 0.1, momentum=0.9)
        moved.state[weight]["momentum_buffer"] = torch.ones(2)
    """)
    kernel.ok("moved.step()")
    assert kernel.value("[one['momentum_buffer'].device.type for one in moved.state.values()]") == ["meta"]


@pytest.mark.slow
def test_an_abort_that_fails_is_said(kernel):
    kernel.ok("""
        %%distributed nprocs=2 group=g init=gloo gpus=none
        def refuse():
            raise RuntimeError("not now")
        torch.distributed.get_backend_config = lambda group=None: "cuda:nccl"
        torch.distributed.distributed_c10d._abort_process_group = refuse
    """)
    stuck = "%%distributed group=g\n1 / (1 - rank)\ntorch.distributed.barrier()"
    kernel.fails(stuck, "RankError", "NCCL could not be aborted", "not now")
    kernel.ok("%distributed stop")


@pytest.mark.parametrize(("platform", "kind", "limit"), [("gpu", "ArrayImpl", "false"), ("tpu", "ndarray", None)])
def test_a_jax_result_does_not_make_the_notebook_take_the_device(platform, kind, limit):
    with Kernel(environment={"JAX_PLATFORMS": "cpu"}) as kernel:
        kernel.ok(f"""
            %%distributed nprocs=1 pull=weights standby=off
            import types, jax
            weights = jax.numpy.arange(3)
            type(weights).devices = lambda self: [types.SimpleNamespace(platform={platform!r})]
        """)
        kernel.ok("import os")
        found = kernel.value("weights.tolist(), type(weights).__name__, os.getenv('XLA_PYTHON_CLIENT_PREALLOCATE')")
        assert found == ([0, 1, 2], kind, limit)
