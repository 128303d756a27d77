"""The GPU path, on made-up GPUs and a transport that is as strict as NCCL."""

import pytest

from ..support.gpus import kernel_with_fake_gpus
from .comparing import HELPERS, compare

pytestmark = pytest.mark.splitting

ON_GPU = """
def on_gpu(model, index=0):
    for tensor in (*model.parameters(), *model.buffers()):
        tensor.data = tensor.data.cuda(index)
    return model
model = on_gpu(nn.Sequential(mlp(6, 900, norm=True), nn.Linear(900, 3)), globals().get("_gpu", 0))
data = [(x.cuda(globals().get("_gpu", 0)), y) for x, y in batches(8, 8, 8, 8)]
def transfers():
    return [pair.calls > 9 for pair in torch.distributed.ProcessGroupNCCL.made if not pair.is_aborted]
"""


@pytest.fixture(scope="module")
def kernel():
    with kernel_with_fake_gpus(3) as kernel:
        yield kernel
        assert kernel.leftovers() == []


@pytest.mark.parametrize(("options", "pairs", "gpus"), [("", 2, 3), ("gpus=0,2", 1, 2), ("nprocs=4", 0, 4)])
def test_tensors_go_through_nccl_if_each_helper_has_a_gpu(kernel, options, pairs, gpus):
    loop = "fit(model, data, torch.optim.AdamW(model.parameters(), eps=1e-3, fused=True))\n_seen = transfers()"
    cell, shared = compare(kernel, ON_GPU, loop, f"split=always {options}")
    assert shared == 1 and f"over {gpus} GPUs" in cell.err
    assert kernel.value("_seen, transfers(), 'TORCH_NCCL_ENABLE_MONITORING' in os.environ") == (
        [True] * pairs,
        [],
        False,
    )


def test_a_helper_sees_its_own_gpu_under_the_notebooks_index(kernel):
    kernel.ok("_gpu = 1")
    try:
        _, shared = compare(
            kernel,
            ON_GPU + HELPERS,
            "fit(model, data)\n_masks = [one.environ()['CUDA_VISIBLE_DEVICES'] for one in helpers()]",
            "split=always standby=off",
        )
    finally:
        kernel.ok("del _gpu")
    assert (shared, kernel.value("_masks")) == (1, ["1,0,2", "0,2,1"])


@pytest.mark.parametrize("number", ["SIGKILL", "SIGSTOP"])
def test_a_transfer_to_a_lost_helper_is_aborted_and_reaches_no_gradient(kernel, number):
    setup = f"""{ON_GPU}{HELPERS}
def receive_and_strike(pair, *arguments, plain=torch.distributed.ProcessGroupNCCL.recv):
    if arguments[0][0].nbytes > 90_000 and pair.calls > 40 and helpers():
        kill_helper(signal.{number})
        pair.calls += 1000
    return plain(pair, *arguments)
def arm(step):
    for pair in torch.distributed.ProcessGroupNCCL.made:
        pair.recv = receive_and_strike.__get__(pair)
"""
    cell, shared = compare(kernel, setup, "fit(model, data, each=arm)", "split=always gpus=0,1")
    assert "a helper was lost" in cell.err and 0 < shared < 1 and kernel.value("transfers()") == []


@pytest.mark.parametrize("on_gpu", [True, False])
def test_a_long_cell_shows_each_processs_load_and_names_a_slow_loader(kernel, on_gpu):
    kernel.ok(f"""
        import itertools, time, torch
        place = (lambda tensor: tensor.cuda(0)) if {on_gpu} else (lambda tensor: tensor)
        model = torch.nn.Linear(4, 2)
        for weight in model.parameters():
            weight.data = place(weight.data)
        def slowly(rows):
            time.sleep(0.2)
            return torch.stack(rows)
        loader = torch.utils.data.DataLoader(torch.ones(60_000, 4), 6, collate_fn=slowly)
    """)
    cell = kernel.start("%%distributed split=always nprocs=3\nfor x in loader: model(place(x)).sum().backward()")
    cell.until(lambda _: "limits it" in cell.saved_text and cell.saved_text.count("33%") >= 3)
    kernel.interrupt()
    rows = [line.split() for line in cell.finish().saved_text.splitlines() if "iB" in line]
    if on_gpu:
        assert [(row[1], row[-1]) for row in rows] == [("0", "73%"), ("1", "73%"), ("2", "73%")]
    else:
        assert [row[0] for row in rows] == ["notebook", "helper", "helper"] and all(row[-1][-1] == "%" for row in rows)


def test_overflows_under_a_scaler_are_the_plain_cells(kernel):
    loop = """
        optimizer, scaler = torch.optim.SGD(model.parameters(), 0.1), torch.amp.GradScaler("cpu", 2.0**10)
        for step, (x, y) in enumerate(data):
            optimizer.zero_grad()
            scaler.scale(F.cross_entropy(model(x), y) * (math.inf if step % 3 == 0 else 1)).backward()
            scaler.step(optimizer); scaler.update()
            print(scaler.get_scale())
        model.zero_grad()
    """
    assert compare(kernel, ON_GPU, loop, "split=always")[1] == 1


def test_a_call_runs_whole_if_a_second_set_of_gradients_does_not_fit(kernel):
    loop = """
        os.environ["FAKE_FREE"] = "9"
        for x, y in data[:2]:
            model(x).sum().backward()
        del os.environ["FAKE_FREE"]
    """
    cell, shared = compare(kernel, ON_GPU, loop, "split=always")
    assert shared == 0.5 and "no room for a second set" in cell.err


def test_the_checksum_on_a_gpu_sees_every_kind_of_write(kernel):
    kernel.ok("""
        import torch
        from xeus_distributed.splitting.state import checksums
        for dtype in (torch.float64, torch.float32, torch.bfloat16, torch.uint8):
            for shape in ((3, 3), (64, 64), (1022, 64), (77, 1021)):
                first = (torch.rand(shape) * 200 + 1).to(dtype)
                one_element = first.clone()
                one_element[-1, -1] += 3
                swapped = first[[1, 0, *range(2, len(first))]]
                forms = [one.cuda() for one in (first, -first, first.flip(0), first.flip(1), swapped, one_element)]
                assert len(set(checksums.of(forms))) == len(forms), (dtype, shape)
                assert checksums.of(forms) == checksums.of(forms[::-1])[::-1]
    """)


@pytest.mark.parametrize("batch", [1, 4])
def test_a_trainer_that_was_made_with_several_gpus_in_sight_trains_as_on_one(kernel, batch):
    # The stand-in has no `DataParallel`, so the plain run is told that it has one GPU.
    setup = f"""{ON_GPU}
from tests.splitting.language import *
arguments = settings({batch}, 4 // {batch}, use_cpu=False, dataloader_pin_memory=False)
_runs = globals().get("_runs", 0) + 1
arguments._n_gpu = arguments._n_gpu if _runs % 3 == 0 else 1
# A made-up GPU's tensors say that their device is the CPU.
vars(arguments)["_setup_devices"] = arguments.distributed_state.device = torch.device("cpu")
class OnGpu(Trainer):
    def _prepare_inputs(self, inputs):
        return inputs
trainer = OnGpu(llama(), arguments, lambda rows: {{name: one.cuda() for name, one in padded(rows).items()}}, texts(12))
trainer.accelerator.device_placement = False
on_gpu(trainer.model)
"""
    cell, shared = compare(kernel, setup, "trainer.train()\nfound = outcome(trainer)", "split=always")
    assert shared == 1 and f"which would make its batch {3 * batch}" in cell.err, cell.err
    assert kernel.value("trainer._train_batch_size, trainer.args.n_gpu, trainer.state.global_step") == (3 * batch, 3, 3)
