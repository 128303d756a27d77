"""What comes back from training is an ordinary model, which runs, saves and trains again."""

import pytest

SETUP = """
    import io, warnings, torch
    from torch import nn
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    model, inputs = nn.Sequential(nn.Linear(4, 2)), torch.randn(8, 4)
    optimizer = torch.optim.Adam(model.parameters(), 0.1)
    first = model[0].weight.detach().clone()
    def is_plain(model):
        torch.save(model, io.BytesIO())
        return not any("forward" in vars(part) or part._forward_hooks for part in model.modules())
"""
CHECK = """
    assert type(model) is nn.Sequential and is_plain(model) and not torch.equal(model[0].weight, first)
    assert torch.equal(model(inputs), nn.functional.linear(inputs, model[0].weight, model[0].bias))
    assert type(optimizer) is torch.optim.Adam and optimizer.param_groups[0]["params"][0] is model[0].weight
"""


@pytest.fixture(scope="module")
def kernel(shared_xdistributed):
    """One group for the whole file, since importing the frameworks takes far longer than the tests."""
    shared_xdistributed.ok("%distributed config nprocs=2 gpus=none group=g init=gloo")
    return shared_xdistributed


@pytest.mark.slow
@pytest.mark.parametrize(
    "training",
    [
        pytest.param(
            """
            from accelerate import Accelerator
            accelerator = Accelerator(mixed_precision="bf16")
            model, optimizer = accelerator.prepare(model, optimizer)
            assert type(model) is nn.parallel.DistributedDataParallel
            accelerator.backward(model(inputs).sum())
            """,
            id="accelerate",
        ),
        pytest.param(
            """
            from lightning import Fabric
            fabric = Fabric(precision="bf16-mixed")
            fabric.launch()
            model, optimizer = fabric.setup(model, optimizer)
            fabric.backward(model(inputs).sum())
            """,
            id="fabric",
        ),
        pytest.param(
            """
            model = torch.compile(nn.parallel.DistributedDataParallel(model), backend="eager")
            model(inputs).sum().backward()
            """,
            id="compile",
        ),
    ],
)
def test_wrappers_come_off_and_the_model_trains_again(kernel, training):
    kernel.ok(SETUP)
    for steps in (1, 2):
        kernel.ok(f"            %%distributed push=model,optimizer pull=model,optimizer{training}optimizer.step()")
        kernel.ok(CHECK)
        assert kernel.value("int(optimizer.state[model[0].weight]['step'])") == steps


@pytest.mark.slow
def test_a_lightning_module_leaves_its_fabric_behind_and_a_function_its_compiler(kernel):
    kernel.ok(SETUP)
    kernel.ok("""
        %%distributed push=model,optimizer pull=module,double
        import lightning
        module = lightning.LightningModule()
        module.layer = model
        fabric = lightning.Fabric()
        fabric.launch()
        fabric.setup(module, optimizer)
        double = torch.compile(lambda x: 2 * x, backend="eager")
        double(inputs);
    """)
    assert kernel.value("module.fabric, is_plain(module), double(2)") == (None, True, 4)


@pytest.mark.slow
def test_transformers_captures_outputs_on_both_sides(kernel):
    kernel.ok(SETUP)
    kernel.ok("""
        from transformers import BertConfig, BertModel, MixtralConfig, MixtralForCausalLM
        size = dict(vocab_size=8, hidden_size=8, num_hidden_layers=2, num_attention_heads=2, intermediate_size=8)
        fresh, used = BertModel(BertConfig(**size)).eval(), BertModel(BertConfig(**size)).eval()
        experts = MixtralForCausalLM(MixtralConfig(**size, num_key_value_heads=2, num_local_experts=2))
        tokens = torch.arange(4)[None]
        expected = used(tokens, output_hidden_states=True).hidden_states
    """)
    kernel.ok("""
        %%distributed pull=fresh,used
        assert len(fresh(tokens, output_hidden_states=True).hidden_states) == 3
        torch.testing.assert_close(used(tokens, output_hidden_states=True).hidden_states, expected)
        assert len(experts(tokens, output_router_logits=True).router_logits) == 2
    """)
    kernel.ok("""
        assert is_plain(fresh) and is_plain(used)
        torch.testing.assert_close(used(tokens, output_hidden_states=True).hidden_states, expected)
    """)


@pytest.mark.slow
def test_tensors_of_every_dtype_and_layout_go_and_come_back(kernel):
    kernel.ok(SETUP)
    kernel.ok("""
        dtypes = {one for one in vars(torch).values() if isinstance(one, torch.dtype) and "torch.q" not in str(one)}
        data = torch.arange(64, dtype=torch.uint8) % 2
        dense = {dtype: data.clone().view(dtype)[1:] for dtype in dtypes}
        eye = torch.eye(3)
        others = [eye.to_sparse(), eye.to_sparse_csr(), (eye * 1j).conj(), nn.Parameter(eye.to_sparse())]
        def check(dense, others):
            for dtype, tensor in dense.items():
                assert tensor.dtype == dtype and tensor.view(torch.uint8).tolist() == data[dtype.itemsize:].tolist()
            assert [one.to_dense().sum().item() for one in others] == [3, 3, -3j, 3] and others[3].requires_grad
        assert {torch.uint16, torch.float8_e4m3fn, torch.bfloat16} < dtypes
    """)
    kernel.ok("%%distributed pull=dense,others\ncheck(dense, others)")
    kernel.ok("check(dense, others)")


@pytest.mark.slow
def test_a_sharded_tensor_comes_back_whole(kernel):
    kernel.ok(SETUP)
    kernel.ok("""
        %%distributed pull=whole
        from torch.distributed._tensor import Shard, distribute_tensor, init_device_mesh
        whole = distribute_tensor(inputs, init_device_mesh("cpu", (2,)), [Shard(0)])
    """)
    assert kernel.value("type(whole) is torch.Tensor and whole.equal(inputs)")


def test_parametrized_layers_are_sent_and_pulled(kernel):
    kernel.ok("""
        import copy, torch
        from torch.nn.utils import parametrizations
        layers = torch.nn.Conv1d(2, 2, 1), torch.nn.Linear(3, 3)
        net = torch.nn.Sequential(parametrizations.weight_norm(layers[0]), parametrizations.spectral_norm(layers[1]))
        def train(net):
            optimizer = torch.optim.SGD(net.parameters(), 0.1)
            for _ in range(3):
                optimizer.zero_grad(); net(torch.ones(2, 3)).sum().backward(); optimizer.step()
        train(expected := copy.deepcopy(net))
    """)
    kernel.ok("%%distributed nprocs=2 pull=net\ntrain(net)")
    kernel.ok("train(net); train(expected); torch.testing.assert_close(net.state_dict(), expected.state_dict())")
