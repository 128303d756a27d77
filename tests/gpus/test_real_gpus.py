"""For real NVIDIA GPUs, from the checkout or the bundle. Most also run on the CPU, which keeps them from rotting.

The bundle may run out of time, so the most important tests come first.
"""

import re

import pytest

from ..support.gpus import GPUS, query
from ..support.kernel import Kernel, is_rank, wait_until

needs_gpu = pytest.mark.skipif(GPUS == 0, reason="no NVIDIA GPU")
# Each is the device, the options and the number of ranks.
CPU = pytest.param(("cpu", "nprocs=2 init=gloo gpus=none", 2), id="cpu")
NCCL = pytest.param(("cuda:0", "init=nccl", GPUS), id="nccl-on-every-gpu", marks=needs_gpu)
SHARED = pytest.param(("cuda:0", "nprocs=2 init=gloo", 2), id="two-gloo-ranks-on-gpus", marks=needs_gpu)
SEVERAL = pytest.param(
    ("cuda:0", "init=nccl", GPUS), id="nccl", marks=pytest.mark.skipif(GPUS < 2, reason="fewer than two GPUs")
)


@pytest.fixture(params=[CPU, NCCL, SHARED])
def ranks(request, xkernel):
    """Sets the notebook up, and gives the number of ranks."""
    device, options, count = request.param
    xkernel.ok(f"%distributed config {options}\nimport torch\ntorch.manual_seed(0)\ndevice = torch.device({device!r})")
    return count


@needs_gpu
def test_the_kernel_takes_no_cuda_context_and_a_cell_frees_its_memory():
    def used():
        return sum(map(int, query("--query-gpu=memory.used")))

    before = used()
    with Kernel() as kernel:
        kernel.ok("%%distributed init=nccl standby=off\nimport torch\nblock = torch.ones(2**28, device='cuda')")
        assert not kernel.value("__import__('xeus_distributed._core')._core.holds_cuda_context()")
        wait_until(lambda: used() < before + 100, what="the GPU's memory to be freed")


def test_two_cells_from_one_template_each_use_the_device_and_its_collectives(xkernel, ranks):
    before = set(query("--query-compute-apps=pid")) if GPUS else set()
    for _ in range(2):
        xkernel.ok("""
            %%distributed gather=total
            total = torch.ones(1, device=device)
            torch.distributed.all_reduce(total)
        """)
        assert xkernel.value("[int(one) for one in total]") == [ranks] * ranks
    said = xkernel.ok("%distributed status").out
    assert f"Templates: {ranks}" in said and "started cold" not in said and "each rank runs" not in said, said
    templates = set(re.findall(r"pid (\d+)", said))
    assert not GPUS or templates.isdisjoint(set(query("--query-compute-apps=pid")) - before)


TRAINING = """
%%distributed {}
import itertools, time
wrapped, optimizer = torch.nn.parallel.DistributedDataParallel(model), torch.optim.SGD(model.parameters(), 1)
for step in itertools.count(1):
    optimizer.zero_grad()
    (-wrapped(torch.zeros(4, device=device)).sum()).backward()
    optimizer.step()
    time.sleep(0.01)
    if step == 150:
        print("under way")
"""


@pytest.mark.parametrize("ending", ["a Stop", "SIGKILL"])
def test_the_weights_of_the_named_step_are_recovered_after(xkernel, ranks, ending):
    """Each step adds 1 to the bias. After SIGKILL to every rank, only an autosave is left."""
    xkernel.ok("model = torch.nn.Linear(4, 1).to(device)\nmodel.bias.data.zero_()")
    cell = xkernel.start(TRAINING.format("autosave=0.005")).until_shown("under way")
    if ending == "a Stop":
        xkernel.interrupt()
    else:
        victims = list(filter(is_rank, xkernel.processes()))
        for action in ("suspend", "kill"):
            for one in victims:
                getattr(one, action)()
    assert cell.finish().status == "error"
    step = int(re.search(r"at step (\d+)", xkernel.ok("%distributed recover").text)[1])
    assert xkernel.value("model.bias.item()") == step > (149 if ending == "a Stop" else 0)


RESUMED = """
net = torch.nn.parallel.DistributedDataParallel(model) if torch.distributed.is_initialized() else model
optimizer = torch.optim.Adam(model.parameters(), 0.01)
for step in range(8):
    optimizer.zero_grad()
    net(torch.randn(16, 4, device=device)).square().mean().backward()
    optimizer.step()
"""


@pytest.mark.parametrize("line", ["pull=model", "split=always nprocs=2"])
def test_a_stopped_training_goes_on_with_the_devices_weights_and_generator(xkernel, ranks, line, tmp_path):
    def weights_after(options):
        xkernel.ok("""
            torch.manual_seed(0)
            model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout(0.2), torch.nn.Linear(8, 1)).to(device)
        """)
        said = xkernel.ok(f"%%distributed {line} store={tmp_path} {options}{RESUMED}").text
        return xkernel.value("model[0].weight.flatten().tolist()"), said

    unbroken, _ = weights_after("")
    assert "partial" in weights_after("resume=on stop_after=1e-9")[1]
    resumed, said = weights_after("resume=on")
    assert "going on from step 1" in said and resumed == pytest.approx(unbroken, abs=1e-5)


def test_a_pulled_model_is_on_the_notebooks_device_and_shares_its_frozen_weights(xkernel, ranks):
    xkernel.ok("""
        base = torch.nn.Linear(1024, 1024).to(device).requires_grad_(False)
        model = torch.nn.Sequential(base, torch.nn.Linear(1024, 1).to(device))
    """)
    xkernel.ok("%%distributed pull=model\nmodel[1].bias.data.fill_(7);")
    assert xkernel.value("model[0].weight.data_ptr() == base.weight.data_ptr(), model[1].bias.device == device") == (
        True,
        True,
    )
    assert xkernel.value("model[1].bias.item()") == 7


@needs_gpu
def test_an_assert_on_the_device_fails_its_cell_and_spares_the_next(xkernel):
    xkernel.ok("import torch")
    xkernel.fails(
        "%%distributed nprocs=1\ntorch.ones(2, device='cuda')[torch.tensor([5], device='cuda')];", "RankError", "assert"
    )
    xkernel.ok("%%distributed nprocs=1\nassert torch.ones(2, device='cuda').sum() == 2")


def test_a_model_on_the_device_is_saved_when_a_rank_fails(xkernel, ranks):
    xkernel.ok("model = torch.nn.Linear(4, 1).to(device)")
    xkernel.fails(
        """
        %%distributed pull=model
        model.bias.data.fill_(7)
        torch.distributed.all_reduce(model.weight.data)
        1 / (world_size - 1 - rank)
        torch.distributed.all_reduce(torch.ones(1, device=device))
        """,
        "RankError",
        "%distributed recover",
    )
    xkernel.ok("%distributed recover")
    assert xkernel.value("model.bias.item()") == 7


def test_the_flight_recorder_that_names_mismatches_can_be_read(xkernel, ranks):
    cell = xkernel.ok("""
        %%distributed pull=calls
        from xeus_distributed.rank.frameworks import flight_recorder
        torch.distributed.broadcast(torch.ones(3, device=device), 0)
        calls = [one["call"] for one in flight_recorder.read(0)[0]]
        if torch.__version__ >= "2.8":
            assert calls[-1] == "broadcast(Float [3])", calls
    """)
    assert "may not be named" not in cell.err


def test_tensors_go_in_and_out_of_a_notebook_that_uses_the_device(xkernel, ranks):
    xkernel.ok("values = torch.arange(1e6, device=device); view = values[:3]; text = str(device)")
    xkernel.ok("""
        %%distributed gather=view
        own = torch.device("cuda", local_rank % torch.cuda.device_count()) if device.type == "cuda" else device
        assert values.device == device == torch.device(text) == torch.ones(1, device=device.type).device == own
        torch.distributed.all_reduce(values)
        assert view[1] == world_size
    """)
    assert (
        xkernel.value("[(one.device.type, one.tolist()) for one in view]") == [("cpu", [0, ranks, 2 * ranks])] * ranks
    )


def test_ddp_carries_on_from_the_notebooks_model_optimizer_and_generator(xkernel, ranks):
    xkernel.ok("""
        import copy
        model = torch.nn.Linear(4, 1).to(device)
        optimizer = torch.optim.Adam(model.parameters(), 0.1)
        generator = torch.Generator(device).manual_seed(1)
        def step(net, optimizer, generator):
            optimizer.zero_grad()
            net(torch.randn(8, 4, device=device, generator=generator)).square().mean().backward()
            optimizer.step()
        step(model, optimizer, generator)
        expected, its_optimizer = copy.deepcopy((model, optimizer))
        its_generator = torch.Generator(device).set_state(generator.get_state())
    """)
    for _ in range(2):
        xkernel.ok("""
            %%distributed pull=model,optimizer,generator
            step(torch.nn.parallel.DistributedDataParallel(model.to(device)), optimizer, generator)
        """)
        xkernel.ok("step(expected, its_optimizer, its_generator)")
        xkernel.ok("torch.testing.assert_close(model.state_dict(), expected.state_dict(), check_device=False)")


def test_a_collective_that_is_still_queued_at_the_end_finishes(xkernel, ranks):
    xkernel.ok("""
        %%distributed gather=total
        block = torch.ones(2**22, device=device)
        for _ in range(5):
            torch.distributed.all_reduce(block)
        total = block[:1].clone()
    """)
    assert xkernel.value("[int(one) for one in total]") == [ranks**5] * ranks


@pytest.mark.slow
def test_lora_in_bf16_comes_back_trained(xkernel, ranks):
    xkernel.ok("""
        from peft import LoraConfig, get_peft_model
        from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments
        base = GPT2LMHeadModel(GPT2Config(vocab_size=16, n_embd=16, n_layer=1, n_head=2))
        model = get_peft_model(base, LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True)).to(device)
        tokens = torch.arange(8)
        def loss():
            return model.to(device).eval()(tokens[None].to(device), labels=tokens[None].to(device)).loss.item()
        before = loss()
    """)
    xkernel.ok("""
        %%distributed pull=model
        arguments = TrainingArguments(
            "out", max_steps=10, learning_rate=0.02, bf16=True, use_cpu=device.type == "cpu", report_to=[],
            ddp_backend=torch.distributed.get_backend(), save_strategy="no",
        )
        Trainer(model, arguments, train_dataset=[{"input_ids": tokens, "labels": tokens}] * 64).train()
    """)
    assert xkernel.value("loss() < before")


@needs_gpu
def test_each_trial_sees_one_gpu(xkernel):
    xkernel.ok("items = range(3)")
    xkernel.ok("%%distributed each=items as=item gather=count\nimport torch\ncount = torch.cuda.device_count()")
    assert xkernel.value("count") == [1, 1, 1]


@needs_gpu
def test_the_self_test_passes(xkernel):
    assert f"NCCL all-reduce on {GPUS} GPU" in xkernel.ok("%distributed check").out


@pytest.mark.parametrize("ranks", [CPU, SEVERAL, SHARED], indirect=True)
def test_a_group_is_rescued_from_its_first_collective(xkernel, ranks):
    xkernel.ok("%%distributed group=g\nkept = torch.ones(1, device=device)")
    stuck = "%%distributed group=g\n1 / (1 - rank)\ntorch.distributed.all_reduce(kept.clone())\nkept.item()"
    xkernel.fails(stuck, "RankError", "process group was lost")
    xkernel.ok("%%distributed group=g\ntorch.distributed.all_reduce(kept)\nassert kept.item() == world_size")


def test_a_background_job_takes_an_inner_cell_and_hands_its_model_over(xkernel, ranks):
    xkernel.ok("model = torch.nn.Linear(4, 1).to(device)")
    xkernel.ok("""
        %%distributed background=train pull=model
        wrapped, optimizer = torch.nn.parallel.DistributedDataParallel(model), torch.optim.SGD(model.parameters(), 0)
        step, last = 0, None
        while (step := step + 1) != last:
            wrapped(torch.ones(4, device=device)).sum().backward()
            optimizer.step()
    """)
    xkernel.ok("""
        %%distributed into=train gather=step pull=total
        total = torch.ones(1, device=device)
        torch.distributed.all_reduce(total)
        model.bias.data.copy_(total)
        last = step + 3
    """)
    xkernel.ok("%distributed attach train")
    assert xkernel.value("len(set(step)), total.item(), model.bias.item()") == (1, ranks, ranks)


def test_numbers_on_the_device_are_reported_and_its_work_is_profiled(xkernel, ranks):
    cell = xkernel.ok("""
        %%distributed profile=trace.json
        from xeus_distributed import report
        block = torch.ones(1024, 1024, device=device)
        for step in range(3):
            torch.distributed.all_reduce(total := (block @ block).mean() + step)
            report(step, total=total)
    """)
    points = xkernel.value("__import__('xeus_distributed').last_run().metrics")
    assert [one["total"] for one in points[:3]] == [ranks * (1024 + step) for step in range(3)]
    assert "waiting for data" in cell.out
    assert (", GPU " in (xkernel.folder / "trace.json").read_text()) == xkernel.value("device.type == 'cuda'")
