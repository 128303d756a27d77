"""State that is spread over the ranks comes back whole, and equal to a plain run's, or is refused with the reason."""

import pytest

from ..support.gpus import kernel_with_fake_gpus
from ..support.kernel import FORGET_NAMES
from ..support.sharding import TRAINING

pytestmark = pytest.mark.recovery

D = "%%distributed nprocs=2 init=gloo"
PULL_ALL = "pull=model,optimizer,scheduler"
WRAPPERS = """
import contextlib
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision, ShardingStrategy
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.optim import ZeroRedundancyOptimizer
def shard(model, use_orig_params, strategy="FULL_SHARD", **options):
    return FullyShardedDataParallel(
        model, device_id=torch.device("cpu"), use_orig_params=use_orig_params, **options,
        sharding_strategy=ShardingStrategy[strategy], auto_wrap_policy=ModuleWrapPolicy([torch.nn.Sequential]),
    )
def trained(wrapped, optimizer=None):
    optimizer = optimizer or torch.optim.Adam(wrapped.parameters(), 0.1)
    scheduler = schedule_for(optimizer)
    train(wrapped, optimizer, scheduler, range(3))
    return wrapped, optimizer, scheduler
def fail(*_):
    raise ValueError("injected")
"""
CHECK = "check_training(model, optimizer, scheduler, 3)"


@pytest.fixture
def kernel(shared_xdistributed):
    shared_xdistributed.ok(f"%distributed recover --discard\n{FORGET_NAMES}")
    shared_xdistributed.ok(TRAINING + WRAPPERS)
    return shared_xdistributed


def test_each_kind_of_fsdp_is_pulled_as_the_plain_model_with_its_optimizer(kernel):
    kernel.ok("""
        %%distributed nprocs=3 init=gloo pull=runs
        runs = [
            trained(shard(Net(), use_orig_params, strategy))
            for use_orig_params in (True, False)
            for strategy in ("FULL_SHARD", "SHARD_GRAD_OP", "NO_SHARD")
        ]
        runs.append(trained(shard(net := Net(), True, ignored_states=[net.gain])))
    """)
    kernel.ok("for run in runs: check_training(*run, 3)")


@pytest.mark.parametrize("use_orig_params", [True, False])
def test_the_notebooks_model_comes_back_after_its_wrapper_has_gone(kernel, use_orig_params):
    kernel.ok("model = Net()")
    kernel.ok(f"""
        {D} pull=model
        import gc
        trained(shard(model, {use_orig_params}))
        torch.distributed.destroy_process_group()
        gc.collect();
    """)
    kernel.ok("check_model(model, 3)")


@pytest.mark.parametrize("use_orig_params", [True, False])
def test_ranks_that_fail_inside_different_passes_save_the_last_step(kernel, use_orig_params):
    kernel.ok("model = Net()")
    cell = f"""
        {D}
        wrapped, optimizer, scheduler = trained(shard(model, {use_orig_params}))
        if rank == 0:
            with contextlib.suppress(ValueError), model.last.register_forward_hook(fail):
                loss_of(wrapped, 3)
        else:
            loss = loss_of(wrapped, 3)
            with contextlib.suppress(ValueError), loss.grad_fn.register_hook(fail):
                loss.backward()
        torch.distributed.barrier()
        fail()
    """
    kernel.fails(cell, "RankError", "injected")
    kernel.ok("%distributed recover")
    kernel.ok(CHECK)


@pytest.mark.parametrize("use_orig_params", [True, False])
def test_a_pass_in_low_precision_leaves_the_saved_weights_exact(kernel, use_orig_params):
    kernel.ok(f"""
        {D} pull=model
        model = shard(Net(), {use_orig_params}, mixed_precision=MixedPrecision(param_dtype=torch.bfloat16))
        with contextlib.suppress(ValueError), model.block.module[1].register_forward_hook(fail):
            loss_of(model, 0)
    """)
    kernel.ok("check_model(model, 0)")


def test_fsdp_keeps_frozen_weights_and_memory_formats(kernel):
    kernel.ok("""
        def convolutions():
            torch.manual_seed(0)
            model = torch.nn.Sequential(torch.nn.Conv2d(3, 5, 2), torch.nn.Conv2d(5, 3, 2))
            model[0].weight.requires_grad_(False).tag = "frozen"
            return model.to(memory_format=torch.channels_last)
    """)
    kernel.ok(f"{D} pull=model\nmodel = shard(convolutions(), True)")
    kernel.ok("torch.testing.assert_close(model.state_dict(), convolutions().state_dict())")
    assert kernel.value("[weight.requires_grad for weight in model.parameters()]") == [False, True, True, True]
    assert kernel.value("vars(model[0].weight)") == {"tag": "frozen"}


def test_a_copy_that_was_made_of_the_gathered_weights_is_whole(kernel):
    kernel.ok(f"""
        {D} pull=model
        import copy
        wrapped = FullyShardedDataParallel(Net(), device_id=torch.device("cpu"), use_orig_params=True)
        trained(wrapped)
        with FullyShardedDataParallel.summon_full_params(wrapped):
            model = copy.deepcopy(wrapped.module)
    """)
    kernel.ok("check_model(model, 3)")


def test_a_group_goes_on_training_an_fsdp_model_that_was_pulled(kernel):
    kernel.ok(f"{D} group=g pull=model\nmodel, optimizer, scheduler = trained(shard(Net(), True))")
    kernel.ok("check_model(model, 3)")
    kernel.ok(f"%%distributed group=g {PULL_ALL}\ntrain(model, optimizer, scheduler, [3])")
    kernel.stop_groups()
    kernel.ok("check_training(model, optimizer, scheduler, 4)")


@pytest.mark.parametrize(
    ("value", "reason"),
    [
        ("next(shard(Net(), False).parameters())", "flat piece of an FSDP model"),
        ("__import__('copy').deepcopy(shard(Net(), True).first)", "copy of one rank's pieces"),
        ("ZeroRedundancyOptimizer(Net().parameters(), torch.optim.Adam).optim", "part of a ZeroRedundancyOptimizer"),
        ("ZeroRedundancyOptimizer(Net().parameters(), torch.optim.Adam, overlap_with_ddp=True)", "overlap_with_ddp"),
        ("with_history(torch.optim.SGD(shard(Net(), False).parameters()))", "`history` cannot be made whole"),
    ],
)
def test_a_piece_that_cannot_be_made_whole_is_refused(kernel, value, reason):
    kernel.ok("""
        def with_history(optimizer):
            optimizer.state[optimizer.param_groups[0]["params"][0]]["history"] = torch.ones(2, 2)
            return optimizer
    """)
    kernel.fails(f"{D} pull=piece\npiece = {value}", "RankError", reason, "Nothing was saved")
    assert kernel.value("'piece' not in globals()")


ZERO = """
model = Net()
wrapped = torch.nn.parallel.DistributedDataParallel(model)
zero = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.1, parameters_as_bucket_view={})
_, optimizer, scheduler = trained(wrapped, zero)
del zero
"""


def test_a_zero_redundancy_optimizer_is_pulled_as_the_plain_one(kernel):
    kernel.ok(f"{D} {PULL_ALL}{ZERO.format(True)}")
    assert kernel.ok(CHECK).err == ""


def test_a_zero_redundancy_optimizer_is_recovered_as_the_plain_one(kernel):
    kernel.fails(f"{D}{ZERO.format(False)}torch.distributed.barrier()\nfail()", "RankError", "injected")
    kernel.ok("%distributed recover")
    assert kernel.ok(CHECK).err == ""


def test_a_model_is_recovered_without_its_zero_optimizer_after_a_rank_was_killed(kernel):
    ending = "torch.distributed.barrier()\nif rank == 1: os.kill(os.getpid(), 9)\ntime.sleep(600)"
    kernel.fails(f"{D}\nimport os, time{ZERO.format(False)}{ending}", "RankError")
    assert "some rank's part of it is missing" in kernel.ok("%distributed recover").text
    kernel.ok("check_model(model, 3)")
    assert kernel.value("'optimizer' not in globals()")


def test_a_step_that_a_hook_has_cut_short_leaves_nothing_of_the_scaler_on_a_fused_optimizer(kernel):
    kernel.ok("""
        def scaled_steps(model, optimizer, scaler, steps):
            for step in steps:
                optimizer.zero_grad()
                scaler.scale(loss_of(model, step)).backward()
                scaler.step(optimizer)
                scaler.update()
        def start():
            model = Net()
            return model, torch.optim.AdamW(model.parameters(), 0.1, fused=True), torch.amp.GradScaler("cpu")
    """)
    cell = """
        %%distributed nprocs=1
        model, optimizer, scaler = start()
        scaled_steps(model, optimizer, scaler, range(2))
        with optimizer.register_step_pre_hook(fail):
            scaled_steps(model, optimizer, scaler, [2])
    """
    kernel.fails(cell, "RankError", "injected")
    kernel.ok("%distributed recover")
    assert kernel.value("vars(optimizer).keys() & {'grad_scale', 'found_inf'}") == set()
    kernel.ok("""
        scaled_steps(model, optimizer, scaler, range(2, 4))
        scaled_steps(*(plain := start()), range(4))
        torch.testing.assert_close(model.state_dict(), plain[0].state_dict())
        assert scaler.state_dict() == plain[2].state_dict()
    """)


def test_a_shard_on_a_failed_gpu_is_left_out_and_the_rest_is_saved():
    with kernel_with_fake_gpus(1) as kernel:
        cell = """
            %%distributed nprocs=1 init=gloo pull=sharded,scores
            import torch
            from torch.distributed._tensor import DeviceMesh, DTensor, Shard
            mesh = DeviceMesh.from_group(torch.distributed.group.WORLD, "cpu")
            sharded = DTensor.from_local(torch.ones(4).cuda(), mesh, [Shard(0)])
            assert sharded.to_local().is_cuda
            scores = [1, 2]
            torch.cuda.fake.is_broken = True
            torch.cuda.synchronize()
        """
        kernel.fails(cell, "RankError", "device-side assert", "on a GPU that has failed")
        kernel.ok("%distributed recover")
        assert kernel.value("scores, 'sharded' in globals()") == ([1, 2], False)


def test_weights_that_are_packed_side_by_side_are_joined_in_their_order(kernel):
    kernel.ok(f"""
        {D} pull=packed
        from torch.distributed.tensor import distribute_tensor, init_device_mesh
        from torch.distributed.tensor.placement_types import _StridedShard
        placements = [_StridedShard(1, split_factor=2)]
        packed = distribute_tensor(torch.arange(24.0).view(3, 8), init_device_mesh("cpu", (2,)), placements)
        assert packed.to_local()[0].tolist() == [[0, 1, 4, 5], [2, 3, 6, 7]][rank]
    """)
    assert kernel.value("torch.equal(packed, torch.arange(24.0).view(3, 8))")


@pytest.mark.parametrize("family", ["Qwen3", "Mixtral"])
def test_a_model_with_a_tp_plan_can_be_called_and_saved_after_a_pull(kernel, family):
    kernel.ok(f"""
        from transformers import AutoModelForCausalLM, {family}Config
        config = {family}Config(
            vocab_size=32, hidden_size=16, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2,
            num_key_value_heads=2, head_dim=8, num_local_experts=2,
        )
        plain = AutoModelForCausalLM.from_config(config).eval()
        plain.save_pretrained("tiny")
        tokens = torch.arange(6).view(1, 6)
    """)
    kernel.ok(f"""
        {D} pull=model
        model = AutoModelForCausalLM.from_pretrained("tiny", tp_plan="auto")
        assert any(type(weight).__name__ == "DTensor" for weight in model.parameters())
        model(tokens, labels=tokens).loss.backward()
    """)
    kernel.ok("""
        torch.testing.assert_close(model(tokens).logits, plain(tokens).logits)
        model(tokens, labels=tokens).loss.backward()
        model.save_pretrained("pulled")
        torch.testing.assert_close(AutoModelForCausalLM.from_pretrained("pulled").state_dict(), plain.state_dict())
    """)
