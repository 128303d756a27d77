"""GPUs that queue their work, under a back end that behaves as NCCL does. `tests/support/fake_gpus` makes them up."""

import pytest

from ..support import jobs
from ..support.cuda_starter import kernel_with_quantiser
from ..support.gpus import kernel_with_fake_gpus
from ..support.kernel import IMPORT_TORCH

SETUP = """
    import threading, time, torch, torch.distributed as dist
    import xeus_distributed as xd
    gpu = torch.cuda.fake
    def on_gpu(model):
        for parameter in model.parameters():
            parameter.data = parameter.data.cuda()
        return model
    def gpu_of(tensor):
        return tensor.untyped_storage().device.index
    def gradients(model):
        "After the reduction, each is 3."
        for parameter in model.parameters():
            parameter.grad = torch.full_like(parameter, rank + 1)
            dist.all_reduce(parameter.grad)
    model = on_gpu(torch.nn.Linear(2, 1))
    torch.nn.init.zeros_(model.weight);
"""
FRESH = "%%distributed nprocs=2 init=nccl"
GROUP = f"{FRESH} group=g"


@pytest.fixture(scope="module")
def shared():
    with kernel_with_fake_gpus(2) as kernel:
        kernel.ok(IMPORT_TORCH)
        yield kernel


@pytest.fixture
def kernel(shared):
    shared.ok(SETUP)
    yield shared
    jobs.end_all_jobs(shared)
    shared.stop_groups()


@pytest.mark.parametrize("update", ["optimizer.step()", "model.weight.data -= model.weight.grad"])
def test_a_rescue_keeps_the_weights_from_before_the_lost_collective(kernel, update):
    kernel.fails(
        f"""
        {GROUP}
        optimizer = torch.optim.SGD(model.parameters(), 1)
        dist.barrier()
        for step in range(3):
            assert (rank, step) != (1, 2), "planted"
            gradients(model)
            {update}
        model.weight.sum().item()
        """,
        "RankError",
        "planted",
        "process group was lost",
    )
    kernel.ok(f"{GROUP} gather=kept\nkept = model.weight.sum().item()\ndist.barrier()")
    assert kernel.value("kept") == [-12, -12]


def test_a_save_behind_a_stuck_collective_is_of_the_step_that_it_names_and_touches_no_other_gpu(kernel):
    kernel.fails(
        f"""
        {FRESH}
        import atexit
        atexit.register(lambda: print("contexts", gpu.contexts))
        optimizer = torch.optim.SGD(model.parameters(), 1)
        for step in range(100):
            assert (rank, step) != (1, 4), "planted"
            gradients(model)
            optimizer.step()
        """,
        "RankError",
        "[rank 1] contexts {1}",
    )
    assert "as rank 0 had it at step 4" in kernel.ok("%distributed recover model").out
    assert kernel.value("model.weight.tolist()") == [[-12, -12]]


def test_after_an_assert_the_cpus_values_are_saved_and_a_group_says_that_its_gpu_is_gone(kernel):
    cell = kernel.fails(
        """
        %%distributed nprocs=1 group=g pull=model,losses
        losses, hold = [1, 2], threading.Event()
        gpu.enqueue(hold.wait)
        xd.report(0, loss=model.weight.sum())
        gpu.is_broken = True
        time.sleep(0.3)
        model.weight.sum()
        """,
        "RankError",
        "CUDA_LAUNCH_BLOCKING",
        "rank 0 cannot use its GPU any more",
        "`model` was not saved",
    )
    assert "saved `losses`" in cell.text
    kernel.ok("%%distributed group=g pull=more\nmore = losses + [3]")
    assert kernel.value("more") == [1, 2, 3]


def test_a_stop_finds_a_receive_that_no_count_shows_and_the_next_cell_runs(kernel):
    cell = kernel.start(f"""
        {GROUP}
        if rank:
            dist.recv(model.bias.data, 0)
        print("waiting")
        time.sleep(600)
    """).until_shown("waiting", 2)
    kernel.interrupt()
    assert "process group was lost" in cell.finish().text
    kernel.ok(f"{GROUP}\ngradients(model)\nassert model.bias.grad.item() == 3")


@pytest.mark.parametrize("start", [FRESH, GROUP])
def test_a_rank_that_waits_for_one_which_has_finished_fails(kernel, start):
    code = f"{start}\nif rank:\n    gradients(model)\n    print('went on with', model.bias.grad.item())"
    cell = kernel.fails(code, "RankError", "rank 1 failed: it waited in all_reduce", "rank 0 finished the cell")
    assert "went on" not in cell.out


def test_a_stop_ends_the_wait_for_queued_work_at_the_cells_end(kernel):
    cell = kernel.start("%%distributed nprocs=1\nmodel, gpu.enqueue(threading.Event().wait), print('queued');")
    cell.until_shown("queued")
    kernel.interrupt()
    assert cell.finish(30).ename == "KeyboardInterrupt"


def test_ranks_that_an_inner_cell_leaves_out_wait_outside_their_collectives(kernel):
    kernel.ok(f"""
        {FRESH} background=train
        optimizer = torch.optim.SGD(model.parameters(), 0)
        while True:
            open(f"step-{{rank}}", "w").write(str(dist.group.WORLD.calls))
            gradients(model)
            optimizer.step()
    """)
    kernel.ok("%%distributed into=train\npass")
    kernel.ok("""
        %%distributed into=train ranks=0
        time.sleep(0.5)
        assert open("step-0").read() == open("step-1").read()
    """)


def test_a_backlog_and_a_rank_that_reads_its_loss_raise_no_alarm(kernel):
    cell = kernel.ok(f"""
        {FRESH}
        other = dist.new_group(backend="queued_nccl")
        gpu.enqueue(lambda: time.sleep(6.5 * rank))
        for step in range(40):
            dist.all_reduce(model.bias.data, group=other if step % 2 else None)
            time.sleep(0.17 if rank else 0)
        dist.barrier()
    """)
    assert cell.err == "" and not any("slower" in one["text/plain"] for one in cell.panels)


def test_the_process_group_has_the_notebooks_mode_a_cpu_back_end_and_a_recorder(kernel):
    kernel.ok("torch.use_deterministic_algorithms(True)")
    try:
        kernel.ok("""
            %%distributed nprocs=1 init=nccl
            assert dist.group.WORLD.is_deterministic and os.environ["TORCH_FR_BUFFER_SIZE"] == "128"
            assert dist.backends_asked_for == ["cpu:gloo,cuda:nccl"] and dist.get_backend() == "nccl"
        """)
    finally:
        kernel.ok("torch.use_deterministic_algorithms(False)")


def test_a_rank_that_hangs_gives_its_profile(kernel):
    cell = kernel.start(f"""
        {FRESH} profile=hang.json
        print("begun", torch.ones(2).sum().item())
        time.sleep(600 * rank)
        gradients(model)
        model.bias.grad.item()
    """).until_shown("begun", 2)
    kernel.interrupt()
    assert cell.finish().ename == "KeyboardInterrupt"
    assert all(f'"rank {rank}"' in (kernel.folder / "hang.json").read_text() for rank in (0, 1))


def test_no_thread_of_ours_spoils_a_capture(kernel):
    kernel.ok(f"""
        {FRESH}
        gpu.enqueue(lambda: time.sleep(1))
        xd.report(0, bias=model.bias.sum() * 0 + 5)
        (graph := torch.cuda.CUDAGraph()).capture_begin()
        time.sleep(2.5)
        graph.capture_end()
    """)
    assert kernel.value("[one['bias'] for one in xd.last_run().metrics]") == [5, 5]


def test_the_gpus_generator_arrives_whether_it_was_seeded_alone_or_drawn_from():
    draw = "torch.cuda.init() or torch.rand(1, generator=torch.cuda.default_generators[0]).item()"
    with kernel_with_fake_gpus(1) as kernel:
        kernel.ok("import torch\nown = torch.Generator().manual_seed(5)\ntorch.cuda.manual_seed_all(5)")
        kernel.ok("%%distributed nprocs=1 group=g\ntorch;")
        kernel.ok(f"%%distributed nprocs=1 pull=first\nfirst = {draw}")
        # In the group's rank, the seed still waits for CUDA to start.
        kernel.ok(f"%%distributed group=g pull=second\nsecond = {draw}")
        assert kernel.value("[first, second] == [torch.rand(1, generator=own).item() for _ in range(2)]")


def test_a_group_copies_nothing_from_a_gpu_to_learn_that_a_model_is_unchanged(kernel):
    kernel.ok("large = on_gpu(torch.nn.Linear(512, 512))")
    kernel.ok(f"{GROUP}\nlarge;\nassert gpu.bytes_to_host < 1000")
    before = kernel.value("gpu.bytes_to_host")
    kernel.ok(f"{GROUP}\nlarge;")
    assert kernel.value("gpu.bytes_to_host") < before + 1000
    kernel.ok("large.weight.data[511, 511] = 7")
    kernel.ok(f"{GROUP}\nassert large.weight[511, 511].item() == 7")


def test_a_pull_moves_what_was_trained_and_puts_it_on_the_notebooks_gpu(kernel):
    kernel.ok("base = torch.nn.Linear(512, 512).requires_grad_(False)\nbase.weight.data = base.weight.data.cuda(1)")
    kernel.ok(f"""
        {GROUP} pull=tuned
        tuned = torch.nn.Sequential(base, on_gpu(torch.nn.Linear(512, 2)))
    """)
    kernel.ok(f"{GROUP}\nassert gpu.bytes_to_host < 50_000")
    assert kernel.value("tuned[0].weight.data_ptr() == base.weight.data_ptr(), gpu_of(tuned[1].weight)") == (True, 1)


def test_a_model_from_a_device_map_works_on_each_ranks_gpu_and_again_at_home(kernel):
    kernel.ok("""
        from accelerate.hooks import AlignDevicesHook, add_hook_to_module
        spread = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
        for index, layer in enumerate(spread):
            add_hook_to_module(layer, AlignDevicesHook())
            layer._hf_hook.execution_device, layer.weight.data = index, layer.weight.data.cuda(index)
        spread.hf_device_map = {"0": 0, "1": 1}
        def places():
            return [(gpu_of(one.weight), one._hf_hook.execution_device) for one in spread], spread.hf_device_map
        before = places()
    """)
    kernel.ok("""
        %%distributed nprocs=2 pull=spread
        assert places() == ([(rank, rank)] * 2, {"": rank}) and gpu_of(spread(torch.ones(2))) == rank
    """)
    assert kernel.value("places() == before")


def test_accelerate_takes_gloo_and_no_gpus_number_where_ranks_share_a_gpu():
    with kernel_with_fake_gpus(1) as kernel:
        kernel.ok("""
            %%distributed nprocs=2
            import accelerate, os, torch
            torch.cuda.get_device_name = lambda *_: "made up"
            state = accelerate.PartialState()
            assert (state.backend, state.num_processes, str(state.device)) == ("gloo", 2, "cuda:0")
            assert os.environ["ACCELERATE_BYPASS_DEVICE_MAP"] == "true"
            state.wait_for_everyone()
        """)


def test_a_rank_goes_on_to_its_next_batch_and_no_further_while_its_update_is_queued(kernel):
    cell = kernel.start(f"""
        {FRESH}
        optimizer, held = torch.optim.SGD(model.parameters(), 1), threading.Event()
        for step in range(3):
            if step == 1:
                gpu.enqueue(held.wait)
            if step == 2:
                print("loading")
                threading.Timer(0.3, held.set).start()
            gradients(model)
            optimizer.step()
        assert held.is_set()
    """).until_shown("loading", 2)
    assert cell.finish().status == "ok", cell.text


LOST_PEER = """
    import os
    optimizer = torch.optim.Adam(model.parameters(), 1)
    average = AVERAGE
    dist.barrier()
    for step in range(100):
        if (rank, step) == (1, 4):
            torch.cuda.synchronize()
            ENDING
        gradients(model)
        optimizer.step()
        average = average and [0.9 * mean + 0.1 * weight.data for mean, weight in zip(average, model.parameters())]
"""
STEPS_AND_WEIGHT = "int(optimizer.state[model.weight]['step']), round(model.weight[0, 0].item())"


def test_the_update_behind_a_dead_peer_is_taken_back_in_the_save(kernel):
    cell = LOST_PEER.replace("ENDING", "os._exit(3)")
    kernel.fails(f"{FRESH}\nif True:{cell}".replace("AVERAGE", "None"), "RankError", "at step 4")
    kernel.ok("%distributed recover")
    assert kernel.value(STEPS_AND_WEIGHT) == (4, -4)
    averaged = f"{FRESH}\nif True:{cell}".replace("AVERAGE", "[one.data.clone() for one in model.parameters()]")
    kernel.fails(averaged, "RankError")
    assert "middle of the next step" in kernel.ok("%distributed recover").out


def test_a_rescue_takes_the_queued_update_back_in_the_optimizer_too(kernel):
    cell = LOST_PEER.replace("ENDING", "raise ValueError").replace("AVERAGE", "None")
    kernel.fails(f"{GROUP}\nif True:{cell}", "RankError", "process group was lost")
    kernel.ok(f"{GROUP} gather=kept\nkept = {STEPS_AND_WEIGHT}, optimizer.state[model.bias]['exp_avg'].item()")
    first, second = kernel.value("kept")
    assert first == second and first[:2] == (4, -4)


def test_a_save_waits_for_a_side_stream(kernel):
    kernel.fails(
        """
        %%distributed nprocs=1
        import types
        optimizer, done = torch.optim.SGD(model.parameters(), 1), threading.Event()
        torch.cuda.current_stream = lambda *_: types.SimpleNamespace(query=done.is_set)
        optimizer.step()
        threading.Timer(1, lambda: (model.weight.data.fill_(7), done.set())).start()
        1 / 0
        """,
        "RankError",
    )
    kernel.ok("%distributed recover model")
    assert kernel.value("model.weight.tolist()") == [[7, 7]]


def test_ranks_are_forked_after_an_import_that_asks_about_the_gpus(tmp_path):
    with kernel_with_quantiser(tmp_path) as kernel:
        for _ in range(2):
            kernel.ok("""
                %%distributed nprocs=2 gather=seen
                import os, quantiser, torch
                torch.cuda.set_device(rank)
                torch.cuda.init()
                seen = quantiser.imported_in != os.getpid(), quantiser.capabilities, quantiser.current_device()
            """)
            assert kernel.value("seen") == [(True, [(7, 5)] * 2, rank) for rank in (0, 1)]


def test_an_autosave_makes_no_compiled_model_warn(kernel):
    cell = kernel.ok("""
        %%distributed nprocs=1 autosave=0.001
        plain = torch.nn.Linear(2, 1)
        compiled, optimizer = torch.compile(plain, backend="eager"), torch.optim.SGD(plain.parameters(), 0.1)
        for step in range(100):
            compiled(torch.ones(2)).backward()
            optimizer.step()
            time.sleep(0.01)
    """)
    assert "global hooks" not in cell.text and any(
        b"autosave" in one.read_bytes() for one in kernel.state.rglob("save.*")
    )


def test_a_resume_point_has_what_was_still_queued_and_comes_back_on_the_ranks_gpu(kernel, tmp_path):
    cell = f"""
        {FRESH} gather=kept resume=on store={tmp_path} OPTIONS
        optimizer = torch.optim.SGD(model.parameters(), 1, momentum=0.5)
        for step in range(5):
            gpu.enqueue(lambda: time.sleep(0.05))
            gradients(model)
            optimizer.step()
        kept = model.weight[0, 0].item(), gpu_of(optimizer.state[model.weight]["momentum_buffer"])
    """
    kernel.ok(cell.replace("OPTIONS", "stop_after=1e-9"))
    assert "going on from step 1" in kernel.ok(cell.replace("OPTIONS", "")).text
    assert kernel.value("kept") == [(-3 * (1 + 1.5 + 1.75 + 1.875 + 1.9375), rank) for rank in (0, 1)]
