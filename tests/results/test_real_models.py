"""Frozen and quantised weights, results that are expressions, and accelerate's configurations."""

import pytest

from ..support.kernel import Kernel

BASE = """
    import copy, torch
    def frozen(size):
        return torch.nn.Linear(size, size).requires_grad_(False)
    base = torch.nn.Sequential(frozen(1024), frozen(64))
    def shared(model):
        return [one.weight.data_ptr() == other.weight.data_ptr() for one, other in zip(model, base)]
"""
CPU = "%%distributed nprocs=2 init=gloo gpus=none"


@pytest.mark.parametrize("group", ["", "group=g"])
def test_only_frozen_weights_that_are_unchanged_are_shared(xkernel, group):
    xkernel.ok(BASE)
    xkernel.ok(f"""
        {CPU} {group} pull=tuned,twin gather=copies
        tuned, twin = torch.nn.Sequential(*base, torch.nn.Linear(64, 2)), copy.deepcopy(base)
        copies = copy.deepcopy(base)
        torch.nn.parallel.DistributedDataParallel(tuned);
    """)
    assert xkernel.value("shared(tuned), shared(twin), shared(copies[0])") == ([True] * 2, [False] * 2, [False] * 2)
    xkernel.ok(f"{CPU} {group} pull=edited\nedited = base\nfor one in base:\n    one.weight.data[-1, -1] = 5")
    assert xkernel.value("shared(edited), [one.weight[-1, -1].item() for one in edited]") == ([False] * 2, [5, 5])


def test_a_group_brings_back_weights_that_the_notebook_has_dropped_or_changed(xkernel):
    xkernel.ok(BASE + "    expected = copy.deepcopy(base)")
    xkernel.ok("%%distributed nprocs=1 group=g\ntuned = torch.nn.Sequential(*base)")
    xkernel.ok("base[0].weight.data.zero_()\ndel base[1]")
    xkernel.ok("%%distributed group=g pull=tuned\npass")
    xkernel.ok("torch.testing.assert_close(tuned.state_dict(), expected.state_dict())")


def test_a_pull_that_was_never_bound_finds_its_frozen_weights_and_no_others():
    with Kernel() as kernel:
        seeded = "import torch\ntorch.manual_seed({})\n" + BASE.replace("\n    ", "\n")
        kernel.ok(seeded.format(0))
        kernel.fails(
            """
            %%distributed nprocs=2 pull=tuned
            import os, time
            tuned = torch.nn.Sequential(*base, torch.nn.Linear(64, 2))
            while rank and not os.path.exists("handed over"):
                time.sleep(0.01)
            __import__("atexit").register(open, "handed over", "w")
            os._exit(3) if rank else None
            """,
            "RankError",
        )
        kernel.restart()
        kernel.ok(seeded.format(1))
        assert "no model here has the same `0.weight`" in kernel.ok("%distributed recover").out
        kernel.ok(seeded.format(0) + "%distributed recover")
        assert kernel.value("shared(tuned), len(tuned)") == ([True, True], 3)


def test_the_digest_on_a_device_is_the_cores():
    import torch

    from xeus_distributed.transfer.fingerprints import storage_digests

    torch.manual_seed(0)
    seen = set()
    for size in (0, 3, 8, 4099, (8 << 20) + 21):
        data = torch.randint(256, (size,), dtype=torch.uint8)
        assert storage_digests.on_its_device(data.untyped_storage()) == storage_digests.of(data.untyped_storage())
    weights = torch.randn(64)
    for changed in (weights, -weights, weights.flip(0), weights.roll(2)):
        seen.add(storage_digests.of(changed.untyped_storage()))
    assert len(seen) == 4


@pytest.mark.slow
def test_4_bit_weights_keep_their_class_and_can_be_merged(xkernel):
    xkernel.ok("""
        import bitsandbytes as bnb, peft, torch
        base = torch.nn.Sequential(bnb.nn.Linear4bit(512, 512, quant_type="nf4")).to("cpu")
        base.is_loaded_in_4bit = True
        model = peft.get_peft_model(base, peft.LoraConfig(target_modules=["0"], use_dora=True))
        def weight_of(model):
            return next(one for one in model.parameters() if type(one) is bnb.nn.Params4bit)
        before = weight_of(model)
    """)
    xkernel.ok("""
        %%distributed nprocs=1 pull=model gather=whole=model
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        model(torch.ones(512)).sum().backward()
        optimizer.step()
    """)
    xkernel.ok("""
        torch.testing.assert_close(model(torch.ones(512)), whole[0](torch.ones(512)))
        assert type(whole[0].merge_and_unload()[0].weight) is bnb.nn.Params4bit
    """)
    xkernel.ok("before = weight_of(model)")
    xkernel.ok("%%distributed nprocs=1 pull=model\nweight_of(model);")
    assert xkernel.value("weight_of(model).data_ptr() == before.data_ptr()")


def test_an_offloaded_model_arrives_working(xkernel):
    xkernel.ok("""
        import accelerate, torch
        model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
        expected = model(torch.ones(2)).tolist()
        model = accelerate.dispatch_model(model, {"0": "cpu", "1": "disk"}, offload_dir="offloaded")
    """)
    xkernel.ok("%%distributed nprocs=1\nassert model(torch.ones(2)).tolist() == expected")


def test_results_can_be_attributes_and_expressions(kernel):
    kernel.ok("import types\nscale = 10")
    kernel.ok("""
        %%distributed nprocs=2 group=g pull=trainer.state.step,top=max(scores["a"], 1) gather="own=rank * scale"
        trainer, scores = types.SimpleNamespace(state=types.SimpleNamespace(step=7)), {"a": 3}
    """)
    assert kernel.value("step, top, own") == (7, 3, [0, 10])
    kernel.fails("%%distributed nprocs=1 pull=x=1+\npass", "UsageError", "x=1+ is no expression")
    kernel.fails("%%distributed nprocs=1 pull=a.model,b.model\npass", "UsageError", "would both be `model`")
    kernel.fails("%%distributed nprocs=1 pull=a[0]\npass", "UsageError", "name=expression")
    failing = "%%distributed nprocs=1 pull=box.kept,lost=box.nothing()\nbox = types.SimpleNamespace(kept=[1])"
    kernel.fails(failing, "RankError", "nothing", "saved `kept`")


def test_accelerates_configuration_reaches_the_ranks_and_an_unused_default_is_mentioned_once(tmp_path):
    (tmp_path / "accelerate").mkdir()
    text = "compute_environment: LOCAL_MACHINE\ndistributed_type: {}\nmixed_precision: bf16\nnum_processes: 2\n"
    (tmp_path / "accelerate" / "default_config.yaml").write_text(text.format("MULTI_CPU") + "use_cpu: true\n")
    with Kernel(environment={"HF_HOME": str(tmp_path)}) as kernel:
        unused = "%%distributed nprocs=1\nif False:\n    from accelerate import Accelerator"
        assert ["accelerate=default" in kernel.ok(unused).err for _ in range(2)] == [True, False]
        kernel.ok("""
            %%distributed accelerate=default
            from accelerate import Accelerator
            assert (Accelerator().mixed_precision, Accelerator().num_processes) == ("bf16", 2)
        """)
        quoted = text.replace(": 2", ": '2'") + "num_machines: '1'\n"
        (kernel.folder / "f.yaml").write_text(quoted.format("FSDP") + "fsdp_config:\n  fsdp_version: 2\n")
        kernel.ok("""
            %%distributed accelerate=f.yaml nprocs=1 env=ACCELERATE_MIXED_PRECISION=no
            from os import environ
            assert (world_size, environ["FSDP_VERSION"], environ["ACCELERATE_MIXED_PRECISION"]) == (1, "2", "no")
        """)
        kernel.fails("%%distributed accelerate=none.yaml\npass", "UsageError", "is no configuration file")
        (kernel.folder / "f.yaml").write_text("mixed: [")
        kernel.fails("%%distributed accelerate=f.yaml\npass", "UsageError", "accelerate cannot use the file")
        (kernel.folder / "f.yaml").write_text("")
        kernel.fails("%%distributed accelerate=f.yaml\npass", "UsageError", "it has no settings")


def test_recover_takes_no_frozen_weight_that_differs_anywhere_and_empties_no_state_dict(xkernel):
    xkernel.ok("""
        import os, torch
        model = torch.nn.Sequential(torch.nn.Embedding(8000, 128).requires_grad_(False), torch.nn.Linear(128, 2))
        class Fragile:
            def __reduce__(self): return os.stat, ("mended",)
    """)
    xkernel.fails("%%distributed nprocs=1 pull=model,other\nmodel[1].bias.data += 1\nother = Fragile()", "RankError")
    xkernel.ok("model[0].weight.data[5, 7] += 1")
    assert "no model here has the same `0.weight`" in xkernel.ok("%distributed recover model").out
    xkernel.fails("%%distributed nprocs=1 pull=model,state=model.state_dict(),other\nother = Fragile()", "RankError")
    xkernel.ok("%distributed recover state")
    assert xkernel.value("state['0.weight'].equal(model[0].weight)")


@pytest.mark.slow
def test_4_bit_weights_that_differ_only_in_their_scales_are_told_apart():
    import torch
    from bitsandbytes.nn import Params4bit

    from xeus_distributed.transfer.loans import frozen

    weights = torch.linspace(-1, 1, 4096).view(64, 64)
    models = [torch.nn.ParameterList([Params4bit(weights * one, requires_grad=False).to("cpu")]) for one in (1, 1, 2)]
    assert models[0][0].dtype == torch.uint8 and models[0][0].data.equal(models[2][0].data)
    first, same, doubled = map(frozen.digests_of, models)
    assert first == same != doubled


def test_a_pulled_launcher_is_refused_at_the_first_step_and_no_hint_asks_for_one(xkernel):
    cell = """
        %%distributed nprocs=1 {}
        import accelerate, torch
        launcher, optimizer = accelerate.Accelerator(cpu=True), torch.optim.SGD([torch.ones(1, requires_grad=True)])
        optimizer.step()
        print("trained".upper())
    """
    refused = xkernel.fails(cell.format("pull=launcher"), "RankError", "cannot bring back `launcher`")
    assert "TRAINED" not in refused.text
    xkernel.ok(cell.format(""))
    assert "pull=launcher" not in xkernel.fails("launcher", "NameError", "belongs to their processes").text
