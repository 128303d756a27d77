"""DeepSpeed is not in the environment. `tools/try-libraries` runs this."""

import importlib.util
from pathlib import Path

import pytest

from xeus_distributed.rank.frameworks import PATCHES

from .support.kernel import FORGET_NAMES, Kernel
from .support.sharding import TRAINING

D = "%%distributed nprocs=2 gpus=none init=gloo"
ENGINE = """
import contextlib, itertools, sys, time
def import_deepspeed():
    import deepspeed
    # That operator is compiled at its first use, and only makes reductions quicker.
    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None
    return deepspeed
def engine_for(model, stage, **settings):
    deepspeed = import_deepspeed()
    weights = list(model.parameters())
    optimizer = torch.optim.Adam([{"params": weights[:2]}, {"params": weights[2:]}], 0.1)
    zero = {"stage": stage, "stage3_param_persistence_threshold": 0, "reduce_bucket_size": 1000}
    config = {"train_micro_batch_size_per_gpu": 4, "gradient_clipping": 0, "zero_optimization": zero, **settings}
    scheduler = schedule_for(optimizer)
    return deepspeed.initialize(model=model, optimizer=optimizer, lr_scheduler=scheduler, config=config)[0]
def train_engine(engine, steps):
    for step in steps:
        engine.backward(loss_of(engine, step))
        engine.step()
    return engine
def fail(*_):
    raise ValueError("injected")
"""


@pytest.fixture(scope="module")
def shared_kernel():
    with Kernel(environment={"DS_ACCELERATOR": "cpu"}) as kernel:
        yield kernel


@pytest.fixture
def kernel(shared_kernel):
    shared_kernel.ok(f"%distributed recover --discard\n{FORGET_NAMES}")
    shared_kernel.ok(TRAINING + ENGINE)
    return shared_kernel


def test_the_patched_modules_exist():
    folder = Path(importlib.util.find_spec("deepspeed").origin).parent.parent
    patched = [patch.module for patch in PATCHES if patch.module.startswith("deepspeed.")]
    assert patched and all(folder.joinpath(*module.split(".")).with_suffix(".py").exists() for module in patched)


@pytest.mark.parametrize("stage", [0, 1, 2, 3])
def test_the_engine_and_the_module_are_pulled_as_the_plain_model(kernel, stage):
    kernel.ok("model = Net()")
    cell = kernel.ok(f"{D} pull=model,engine\nengine = train_engine(engine_for(model, {stage}), range(3))")
    assert "this version of" not in cell.text
    kernel.ok("check_model(model, 3)")
    assert kernel.value("engine is model and 'deepspeed' not in sys.modules")


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_a_failure_inside_a_pass_saves_the_model_and_no_partition(kernel, stage):
    kernel.ok("model = Net()")
    cell = f"""
        {D}
        engine = train_engine(engine_for(model, {stage}), range(3))
        with contextlib.suppress(ValueError), model.last.register_forward_pre_hook(fail):
            loss_of(engine, 3)
        torch.distributed.barrier()
        fail()
    """
    kernel.fails(cell, "RankError", "injected", "save_checkpoint")
    assert "at step 3" in kernel.ok("%distributed recover").text
    kernel.ok("check_model(model, 3)")
    kinds = "torch.Tensor | torch.optim.Optimizer"
    assert kernel.value(f"[name for name, value in list(globals().items()) if isinstance(value, {kinds})]") == []


@pytest.mark.parametrize("stage", [2, 3])
def test_a_stop_lands_after_the_whole_update(kernel, stage):
    cell = kernel.start(f"""
        {D} pull=model
        model = Net()
        engine = train_engine(engine_for(model, {stage}), range(2))
        engine.optimizer.optimizer.register_step_post_hook(lambda *_: print("updating", flush=True) or time.sleep(0.2))
        train_engine(engine, range(2, 1000))
    """).until_shown("updating", 2)
    kernel.interrupt()
    cell.finish()
    said = kernel.ok("%distributed recover").text
    kernel.ok(f"check_model(model, {int(said.partition('at step ')[2].partition('.')[0])})")


def test_a_model_in_bf16_that_was_built_in_pieces_comes_back_as_the_engine_gathers_it(kernel):
    kernel.ok(f"""
        {D} pull=model,gathered
        deepspeed = import_deepspeed()
        with deepspeed.zero.Init(dtype=torch.bfloat16):
            model = Net()
        engine = engine_for(model, 3, bf16={{"enabled": True}})
        engine.backward(engine(torch.ones(4, 5, dtype=torch.bfloat16)).sum())
        engine.step()
        with deepspeed.zero.GatheredParameters(list(model.parameters())):
            gathered = {{name: weight.detach().clone() for name, weight in model.named_parameters()}}
    """)
    kernel.ok("torch.testing.assert_close(dict(model.named_parameters()), gathered, rtol=0, atol=0)")
    kernel.ok("model(torch.ones(4, 5, dtype=torch.bfloat16)).sum().backward()")
    assert kernel.value("'deepspeed' not in sys.modules")


@pytest.mark.parametrize("value", ["engine.optimizer", "engine.optimizer.optimizer"])
def test_a_pull_of_the_optimizer_is_refused_at_the_first_step(kernel, value):
    cell = f"""
        {D} pull=optimizer
        engine = engine_for(Net(), 2)
        optimizer = {value}
        train_engine(engine, [0])
        print("went", "on")
    """
    assert "went on" not in kernel.fails(cell, "RankError", "cannot bring back `optimizer`", "flat copy").text


def test_a_pipeline_is_named_and_its_pull_is_refused_at_the_first_step(kernel):
    cell = f"""
        {D} pull=model
        deepspeed = import_deepspeed()
        deepspeed.init_distributed("gloo")
        layers = [torch.nn.Linear(5, 5), torch.nn.Linear(5, 5)]
        model = deepspeed.PipelineModule(layers, num_stages=2, loss_fn=torch.nn.MSELoss())
        config = {{"train_micro_batch_size_per_gpu": 4}}
        engine = deepspeed.initialize(model=model, optimizer=torch.optim.SGD(model.parameters()), config=config)[0]
        engine.train_batch(itertools.repeat((torch.ones(4, 5), torch.ones(4, 5))))
        print("went", "on")
    """
    failed = kernel.fails(cell, "RankError", "PipelineModule cannot be saved or pulled", "cannot bring back `model`")
    assert "went on" not in failed.text and "Nothing was saved" in failed.text
