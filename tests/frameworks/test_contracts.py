"""What we rely on in other packages' private names. A scan of our source keeps the list complete."""

import argparse
import ast
import functools
import gc
import importlib.util
import multiprocessing.heap
import multiprocessing.pool
import re
import sys
import threading
import types
from pathlib import Path

import pytest

from xeus_distributed import _core
from xeus_distributed.common.kinds import has_class_named
from xeus_distributed.rank.frameworks import PATCHES
from xeus_distributed.splitting import checkpoints, torch_names

from ..support.kernel import Kernel

SOURCE = Path(__file__).parents[2] / "python" / "xeus_distributed"
COVERED = set()
# In torch 2.4, freeing a gloo group right after a collective can deadlock with its worker thread.
GROUPS = []


def contract(*names):
    COVERED.update(names)
    return lambda test: test


def private_names_in_our_source():
    used, own = set(), set()
    # That file only names places to leave alone, so it relies on none.
    paths = [path for path in SOURCE.rglob("*.py") if path.name != "ownership.py"]
    for node in (node for path in paths for node in ast.walk(ast.parse(path.read_text()))):
        match node:
            case ast.Attribute(value=ast.Name(id="self"), ctx=ast.Store()):
                own.add(node.attr)
            case ast.Attribute():
                used.add(node.attr)
            case ast.FunctionDef() | ast.ClassDef():
                own.add(node.name)
            case ast.Constant(value=str(text)) | ast.ImportFrom(module=str(text)) if re.fullmatch(r"[\w.]+", text):
                used.update(text.split("."))
            case ast.alias(name=name) | ast.keyword(arg=str(name)):
                used.update(name.split("."))
    # The first four are public on a named tuple. The rest are ours, or parts of public names.
    return {name for name in used - own if re.fullmatch(r"_[A-Za-z]\w*[^_]", name)} - {
        "_replace", "_asdict", "_fields", "_field_defaults",
        "_core", "_cell_code", "_xeus_distributed", "_sdp", "_sdp_enabled", "_enabled",
        "_time", "_runtime", "_per_second", "_limit", "_descriptor", "_call", "_item", "_items", "_returned",
    }  # fmt: skip


@contract("_clear_cache", "_actions", "_bit_generator")
def test_dispatchers_parsers_and_random_states_show_their_parts():
    import numpy

    parser, state = argparse.ArgumentParser(add_help=False), numpy.random.RandomState(0)
    flag = parser.add_argument("--rate", type=float)
    assert parser._actions == [flag] and isinstance(state._bit_generator, numpy.random.MT19937)
    show = functools.singledispatch(lambda value: "anything")
    assert show(1) == "anything"
    gc.get_referents(show.registry)[0][int] = lambda value: "a number"
    show._clear_cache()
    assert show(1) == "a number"


@contract("_call_impl")
def test_a_layers_call_shows_in_a_profile():
    import torch

    from xeus_distributed.resuming.consulted_models import ConsultedModels

    layer, models = torch.nn.Linear(2, 2), ConsultedModels()
    models.watch(lambda: torch.compile(layer, backend="eager")(torch.ones(2)) + layer(torch.ones(2)))
    assert not models.have_been_trained()
    torch.nn.init.ones_(layer.weight)
    assert models.have_been_trained()


@contract("_rand", "_inst")
def test_every_draw_changes_the_mark_of_its_generator():
    import random

    import numpy
    import torch

    from xeus_distributed.resuming.state import draws

    kinds = "MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64"
    modern = [numpy.random.Generator(getattr(numpy.random, kind)()) for kind in kinds]
    own, legacy, seeds, of_torch = (
        random.Random(),
        numpy.random.RandomState(),
        numpy.random.SeedSequence(),
        torch.Generator(),
    )
    for source, draw in [
        ("random", random.gauss),
        ("numpy.random", numpy.random.randn),
        ("torch", lambda: torch.rand(1)),
        (own, own.gauss),
        (legacy, legacy.rand),
        (seeds, lambda: seeds.spawn(1)),
        (of_torch, lambda: torch.rand(1, generator=of_torch)),
        *((one.bit_generator, functools.partial(one.random, dtype="f")) for one in modern),
    ]:
        assert draws.mark_of(source) == draws.mark_of(source)
        assert len({(draw(), draws.mark_of(source))[1] for _ in range(9)}) == 9, source


# The other stacks lack Optuna. Its contract is the test of its trials in `tests/sending/test_generators.py`.
COVERED.update(("_rng", "_trial_id", "_cached_frozen_trial"))
# They lack matplotlib too, whose contract is the case of pyplot's figures in `tests/resuming/test_odd_state.py`.
COVERED.add("_pylab_helpers")


@contract("_random", "_global_forward_hooks", "_global_forward_pre_hooks")
def test_the_twister_has_a_compiled_base_and_torch_lists_its_global_hooks():
    import _random
    import random

    from torch.nn.modules import module

    assert random.Random.__base__ is _random.Random
    with module.register_module_forward_hook(print), module.register_module_forward_pre_hook(repr):
        assert [*module._global_forward_hooks.values(), *module._global_forward_pre_hooks.values()] == [print, repr]


@contract(
    "_inductor",
    "_functorch",
    "_subclasses",
    "_timeout",
    *(part for name in torch_names.NAMES for part in name.split(".")),
)
def test_what_a_split_cell_uses_of_torch():
    import torch

    torch_names.require()
    assert all(importlib.util.find_spec(f"torch.{name}") for name in ("_inductor", "_functorch", "_subclasses"))
    assert hasattr(torch.distributed.ProcessGroupGloo._Options(), "_timeout")


@contract("_impl")
def test_a_checkpoint_runs_the_generator_that_a_split_cell_wraps(monkeypatch):
    import torch
    from torch.utils import checkpoint

    name, functions = checkpoints.name_of_generator(), []
    steps = getattr(checkpoint, name)

    def seeing(function, *arguments, **options):
        functions.append(function)
        return steps(function, *arguments, **options)

    monkeypatch.setattr(checkpoint, name, seeing)
    checkpoint.checkpoint(torch.sin, torch.ones(1, requires_grad=True), use_reentrant=False)
    assert functions == [torch.sin]


@contract("_n_gpu", "_train_batch_size")
def test_a_trainer_fixes_its_batch_from_the_number_of_gpus(tmp_path):
    import torch
    from transformers import Trainer, TrainingArguments

    arguments = TrainingArguments(tmp_path, per_device_train_batch_size=3, use_cpu=True, report_to=[])
    arguments._n_gpu = 2
    assert Trainer(torch.nn.Linear(1, 1), arguments)._train_batch_size == 6


OF_A_TRAINER = (
    "_inner_training_loop", "_evaluate", "_maybe_log_save_evaluate", "_load_callback_state", "_load_from_checkpoint",
    "_load_optimizer_and_scheduler", "_load_rng_state", "_load_scaler",
)  # fmt: skip
OF_A_REDUCER = "_rebuild_buckets", "_get_zeros_like_grad_buckets"


@contract(*OF_A_TRAINER, "_globalstep_last_logged", "_FitLoop", "_TrainingEpochLoop", "_on_before_batch_transfer")
def test_the_frameworks_loops_have_the_places_where_resuming_steps_in():
    from lightning.pytorch import LightningModule
    from lightning.pytorch.loops import fit_loop
    from transformers import Trainer

    assert all(hasattr(Trainer, name) for name in OF_A_TRAINER)
    assert "_globalstep_last_logged" in Trainer._inner_training_loop.__code__.co_names
    assert fit_loop._FitLoop.on_run_end and fit_loop._TrainingEpochLoop.advance
    assert LightningModule._on_before_batch_transfer


@contract(
    *OF_A_REDUCER, "_has_rebuilt_buckets", "_local_tensor", "_post_accumulate_grad_hooks", "_open_zipfile_writer_file"
)
def test_what_a_resume_point_uses_of_torch():
    import torch
    from torch.distributed._tensor import DTensor

    assert all(hasattr(torch.distributed.Reducer, name) for name in OF_A_REDUCER)
    assert "_has_rebuilt_buckets" in torch.nn.parallel.DistributedDataParallel.__init__.__code__.co_names
    assert "_local_tensor" in DTensor.__slots__ and torch.ones(1)._post_accumulate_grad_hooks is None
    assert torch.serialization._open_zipfile_writer_file.__init__.__code__.co_varnames[1] == "name"


@contract("_inject_new_class", "_inject_property")
def test_a_parametrized_layers_class_can_be_made_again():
    import torch

    from xeus_distributed.transfer.frameworks import parametrized

    layer = torch.nn.utils.parametrizations.weight_norm(torch.nn.Linear(2, 3))
    make, arguments = parametrized.reduce_class(first := type(layer))
    weight, layer.__class__ = layer.weight, make(*arguments)
    assert type(layer) is not first and parametrized.is_class_of_layer(first) and layer.weight.equal(weight)


@contract("_comm_hooks", "_cache", "_lock", "_wrapper")
def test_where_hooks_results_conditions_and_shared_values_keep_their_parts():
    import torch

    assert "_comm_hooks" in torch.nn.parallel.DistributedDataParallel.register_comm_hook.__code__.co_names
    assert "_cache" in multiprocessing.pool.ApplyResult.__init__.__code__.co_names
    assert vars(threading.Condition(lock := threading.Lock()))["_lock"] is lock
    assert isinstance(multiprocessing.RawValue("i")._wrapper, multiprocessing.heap.BufferWrapper)


@contract("_indices", "_auth", "_utils", "_get_device_index", "_lazy_call")
def test_where_libraries_keep_a_selection_a_login_and_a_gpus_number():
    import datasets
    import torch
    from huggingface_hub.utils import _auth

    assert datasets.Dataset.from_dict({"x": [1, 2, 3]}).select([2, 0])._indices.num_rows == 2
    assert "is_google_colab" in _auth._get_token_from_google_colab.__code__.co_names
    assert torch.cuda._utils._get_device_index("cuda:1") == 1 and callable(torch.cuda._lazy_call)


def test_every_private_name_has_a_contract():
    assert private_names_in_our_source() - COVERED == set()


# These packages come only from PyPI. Their contracts are the tests in `tests/packaged_*.py`, which run every patch.
PACKAGED = ("deepspeed.", "torch_geometric.")
COVERED.update(("_take_model_step", "_original_parameters", "_external_params", "_cls", "_propagate", "_edge_updater"))


@pytest.mark.parametrize(
    "patch", [patch for patch in PATCHES if not patch.module.startswith(PACKAGED)], ids=lambda patch: patch.module
)
def test_a_patched_module_exists(patch):
    top, *rest = patch.module.split(".")
    place = Path(importlib.util.find_spec(top).origin).parent.joinpath(*rest)
    assert place.is_dir() or place.with_suffix(".py").exists()


@contract("_create_c10d_store", "_world", "_get_sequence_number_for_group", "_abort_process_group")
def test_torch_distributed(tmp_path):
    import inspect

    import torch
    import torch.distributed as dist

    create = sys.modules["torch.distributed.rendezvous"]._create_c10d_store
    assert list(inspect.signature(create).parameters)[:5] == ["hostname", "port", "rank", "world_size", "timeout"]
    dist.init_process_group("gloo", init_method=f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        GROUPS.append(group := dist.new_group([0]))
        assert list(dist.distributed_c10d._world.pg_map) == [dist.group.WORLD, group]
        before = group._get_sequence_number_for_group()
        dist.all_reduce(torch.ones(1), group=group)
        assert group._get_sequence_number_for_group() == before + 1
    finally:
        dist.destroy_process_group()
    assert torch.__version__ < "2.6" or inspect.signature(dist.distributed_c10d._abort_process_group).bind()


@contract("_distributed_c10d", "_dump_fr_trace", "_dump_nccl_trace")
def test_the_flight_recorder(xkernel):
    xkernel.ok("""
        %%distributed nprocs=1 init=gloo gpus=none env=TORCH_FR_BUFFER_SIZE=8
        import pickle, torch
        c10d = torch._C._distributed_c10d
        assert hasattr(c10d, "_dump_nccl_trace") == torch.distributed.is_nccl_available()
        if torch.__version__ >= "2.8":
            torch.distributed.all_reduce(torch.ones(3))
            (entry,) = pickle.loads(c10d._dump_fr_trace(True, False, False))["entries"]
            assert (entry["profiling_name"], entry["input_sizes"], entry["is_p2p"]) == ("gloo:all_reduce", [[3]], False)
            assert {"process_group", "collective_seq_id", "time_created_ns", "retired", "state"} <= set(entry)
    """)


@contract("_python_dispatch", "_c10d_functional", "_c10d_functional_autograd", "_wrap_tensor_autograd")
def test_a_dispatch_mode_sees_collectives(tmp_path):
    import torch
    import torch.distributed as dist
    from torch.distributed import _functional_collectives
    from torch.utils._python_dispatch import TorchDispatchMode

    class Seeing(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, arguments=(), options=None):
            seen.add(operator.namespace)
            return operator(*arguments, **options or {})

    seen = set()
    dist.init_process_group("gloo", init_method=f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        with Seeing():
            dist.all_reduce(torch.ones(1))
            _functional_collectives.all_reduce(torch.ones(1), "sum", dist.group.WORLD).tolist()
    finally:
        dist.destroy_process_group()
    assert seen - {"aten", "_c10d_functional_autograd"} == {"c10d", "_c10d_functional"}


@contract("_trait_values", "_model_name", "_model_module", "_model_module_version")
def test_ipywidgets_saves_a_widget_under_its_models_name():
    import ipywidgets

    widget = ipywidgets.Widget()
    widget._trait_values.update(_model_name="A", _model_module="b", _model_module_version="1")
    saved = ipywidgets.Widget.get_manager_state(widgets=[widget])["state"][widget.model_id]
    assert (saved["model_name"], saved["model_module"], saved["model_module_version"]) == ("A", "b", "1")


@contract("_untyped_storage", "_internal", "_base", "_backward_hooks", "_post_accumulate_grad_hooks")
@contract("_engine_run_backward", "_tensor_str", "_version")
def test_torch_tensors():
    import traceback

    import torch

    first, second, calls = torch.ones(2, requires_grad=True), torch.ones(2, requires_grad=True), []
    assert first.untyped_storage() is first[1:].untyped_storage() and first[1:]._base is first
    typed = torch.storage.TypedStorage(wrap_storage=first.untyped_storage(), dtype=first.dtype, _internal=True)
    assert typed._untyped_storage is first.untyped_storage()
    first.register_hook(lambda _: calls.append(traceback.extract_stack()[-2].name))
    first.register_post_accumulate_grad_hook(lambda _: calls.append("after"))
    second._backward_hooks = first._backward_hooks
    second._post_accumulate_grad_hooks = first._post_accumulate_grad_hooks
    second.sum().backward()
    assert calls == ["_engine_run_backward", "after"]
    assert torch.ones(1).add_(1)._version == 1
    torch.set_printoptions(**vars(torch._tensor_str.PRINT_OPTS) | {"edgeitems": 4})
    assert torch._tensor_str.PRINT_OPTS.edgeitems == 4


@contract("_orig_mod", "_dynamo", "_torchdynamo_orig_callable", "_modules", "_forward_hooks")
def test_torch_modules():
    import torch

    def double(x):
        return 2 * x

    model = torch.nn.Sequential(torch.nn.ReLU())
    model.register_forward_hook(print)
    assert list(vars(model)["_modules"]) == ["0"] and list(vars(model)["_forward_hooks"].values()) == [print]
    compiled, function = torch.compile(model, backend="eager"), torch.compile(double, backend="eager")
    assert has_class_named(compiled, "OptimizedModule") and compiled._orig_mod is model
    assert function._torchdynamo_orig_callable is double and function.__globals__["__name__"].startswith(
        "torch._dynamo"
    )


@contract("_buffers", "_non_persistent_buffers_set")
def test_a_module_lists_the_buffers_that_its_state_dict_lacks():
    import torch

    model = torch.nn.Module()
    model.register_buffer("kept", torch.ones(1))
    model.register_buffer("cache", torch.ones(1), persistent=False)
    assert model._buffers.keys() - model._non_persistent_buffers_set == model.state_dict().keys() == {"kept"}


@contract("_wrapped_by_lr_sched", "_opt_called")
def test_torch_schedulers():
    import torch

    optimizer = torch.optim.SGD([torch.ones(1, requires_grad=True)], 0.1)
    torch.optim.lr_scheduler.StepLR(optimizer, 1)
    optimizer.step()
    assert vars(optimizer)["step"]._wrapped_by_lr_sched and optimizer._opt_called


@contract("_prepare_backend", "_shared_state", "_reset_state", "_original_forward", "_is_accelerate_prepared")
def test_accelerate():
    import torch
    from accelerate import Accelerator, state

    model = torch.nn.Linear(1, 1)
    # Another test's Trainer may have fixed the precision of this process.
    state.AcceleratorState._reset_state(reset_partial_state=True)
    Accelerator(cpu=True, mixed_precision="bf16").prepare(model)
    assert vars(model)["_original_forward"].__func__ is type(model).forward and vars(model)["_is_accelerate_prepared"]
    assert state.PartialState()._prepare_backend(True)[1] == state.DistributedType.NO
    assert "backend" in state.PartialState._shared_state
    state.AcceleratorState._reset_state(reset_partial_state=True)
    state.GradientState._reset_state()
    assert not state.PartialState._shared_state


@contract("_CAN_RECORD_REGISTRY", "_can_record_outputs", "_output_capturing_hooks_installed", "_setup_devices")
def test_transformers(tmp_path):
    import torch
    import transformers

    model = transformers.BertModel(transformers.BertConfig(hidden_size=12, num_hidden_layers=1, vocab_size=2))
    assert transformers.modeling_utils._CAN_RECORD_REGISTRY[str(type(model))] is model._can_record_outputs
    model(torch.ones(1, 1, dtype=int), output_hidden_states=True)
    hooks = {hook.__module__ for part in model.modules() for hook in part._forward_hooks.values()}
    # Before version 5 it left no hooks behind.
    assert (hooks, vars(model).get("_output_capturing_hooks_installed")) in [
        ({"transformers.utils.output_capturing"}, True),
        (set(), None),
    ]
    assert any(name.endswith("_setup_devices") for name in vars(transformers.TrainingArguments(tmp_path)))


@contract("_AcceleratorConnector", "_Connector", "_set_devices_flag_if_auto_passed", "_devices_flag", "_num_nodes_flag")
@contract("_SignalConnector", "_RICH_AVAILABLE", "_FabricModule", "_FabricOptimizer", "_fabric", "_fabric_optimizers")
@contract("_DeviceDtypeModuleMixin", "_device", "_strategy_flag", "_start_method", "_LoggerConnector")
def test_lightning():
    import lightning
    import torch
    from lightning.fabric.connector import _Connector
    from lightning.pytorch.trainer.connectors import accelerator_connector, callback_connector, signal_connector

    for kind in (_Connector, accelerator_connector._AcceleratorConnector):
        connector = kind(accelerator="cpu")
        connector._devices_flag = "auto"
        connector._set_devices_flag_if_auto_passed()
        assert (connector._devices_flag, connector._num_nodes_flag) == (1, 1)
        assert kind(accelerator="cpu", strategy="ddp")._strategy_flag == "ddp"
    assert lightning.pytorch.strategies.DDPStrategy(start_method="fork")._start_method == "fork"
    logging = lightning.pytorch.trainer.connectors.logger_connector.logger_connector._LoggerConnector
    assert logging.log_metrics.__code__.co_varnames[:2] == ("self", "metrics")
    assert callable(signal_connector._SignalConnector.teardown)
    assert "_RICH_AVAILABLE" in callback_connector._CallbackConnector._configure_progress_bar.__code__.co_names
    module, fabric = lightning.LightningModule(), lightning.Fabric(accelerator="cpu")
    module.layer = torch.nn.Linear(1, 1)
    wrapped, optimizer = fabric.setup(module, torch.optim.SGD(module.parameters(), 0.1))
    assert has_class_named(wrapped, "_FabricModule") and has_class_named(optimizer, "_FabricOptimizer")
    assert vars(module)["_fabric"] is fabric and list(vars(module)["_fabric_optimizers"]) == [optimizer]
    assert has_class_named(module, "_DeviceDtypeModuleMixin") and vars(module)["_device"].type == "cpu"


@contract("_flatten_layers", "_trainable_variables")
def test_keras(monkeypatch):
    monkeypatch.setenv("KERAS_BACKEND", "torch")
    monkeypatch.setenv("KERAS_TORCH_DEVICE", "meta")
    import keras

    inner = keras.layers.ReLU()
    model = keras.Sequential([keras.Sequential([inner])])
    assert inner in model._flatten_layers() and keras.src.backend.config.backend() == "torch"
    assert keras.optimizers.SGD()._trainable_variables == []
    assert inner(keras.ops.ones(1)).device.type == "meta"


@contract("_mgr")
def test_pandas_knows_what_a_frame_shares():
    import pandas

    frame = pandas.DataFrame({"a": [1]})
    assert not frame._mgr.blocks[0].refs.has_reference()
    other = frame.copy(deep=False)
    assert other._mgr.blocks[0].refs.has_reference()


@contract("_Unpickler")
def test_the_unpickler_in_python_has_a_table_of_steps():
    import io
    import pickle

    unpickler, seen = pickle._Unpickler(io.BytesIO(pickle.dumps(range(2)))), []
    unpickler.dispatch = {**unpickler.dispatch, pickle.REDUCE[0]: lambda one: seen.extend(one.stack)}
    unpickler.load()
    assert seen == [range, (0, 2, 1)]


@contract("_src")
def test_jax(xkernel):
    # In a kernel, since JAX's threads make a later fork of this process unsafe.
    xkernel.ok("""
        import jax
        from jax._src import distributed, xla_bridge
        assert jax.distributed.initialize is distributed.initialize
        assert type(jax.numpy.ones(1)).__name__ == "ArrayImpl" and xla_bridge.backends_are_initialized()
    """)


@contract(
    "_signal", "_data", "_current_frames", "_getframe", "_member_map_", "_HAS_DEFAULT_FACTORY", "_abc_impl", "_thread"
)
def test_the_standard_library():
    import abc
    import dataclasses
    import enum
    import os
    import signal
    import threading

    # A parent such as perf leaves this signal ignored.
    signal.signal(signal.SIGUSR2, signal.SIG_DFL)
    assert signal._signal.signal(signal.SIGUSR2, print) == 0 and signal.signal(signal.SIGUSR2, signal.SIG_DFL) is print
    assert os.environ._data == dict(os.environb)
    assert sys._current_frames()[threading.get_ident()] is sys._getframe()
    assert sys._getframe().f_code is test_the_standard_library.__code__
    colour = enum.Enum("Colour", "RED")
    colour._member_map_["CRIMSON"] = colour.RED
    assert colour["CRIMSON"] is colour.RED and "_abc_impl" in vars(abc.ABC)
    made = dataclasses.make_dataclass("Made", [("items", list, dataclasses.field(default_factory=list))])
    assert made.__init__.__defaults__ == (dataclasses._HAS_DEFAULT_FACTORY,)


@contract("_shutdown", "_run_exitfuncs", "_set_running_loop")
def test_the_end_of_a_process():
    import subprocess

    code = """if True:
        import asyncio, atexit, os, threading
        asyncio._set_running_loop(loop := asyncio.new_event_loop())
        assert asyncio.get_running_loop() is loop
        threading.Thread(target=lambda: (threading.main_thread().join(), print("thread"))).start()
        atexit.register(print, "exit")
        threading._shutdown()
        atexit._run_exitfuncs()
        os._exit(0)
    """
    assert subprocess.check_output([sys.executable, "-uc", code], text=True) == "thread\nexit\n"


@contract("_children", "_popen", "_target", "_args", "_handle_tasks", "_SafeQueue", "_on_queue_feeder_error")
def test_multiprocessing():
    import multiprocessing
    import threading
    from concurrent.futures import ProcessPoolExecutor

    context = multiprocessing.get_context("spawn")
    with context.Pool(1), ProcessPoolExecutor(1, context) as executor:
        executor.submit(int).result()
        assert {child._popen.method for child in multiprocessing.process._children} == {"spawn"}
        parts = [
            part for one in threading.enumerate() for part in (vars(one).get("_target"), *vars(one).get("_args", ()))
        ]
    names = {part.__qualname__ for part in parts if hasattr(part, "__qualname__")}
    assert {"Pool._handle_tasks", "_SafeQueue._on_queue_feeder_error"} <= names


def test_cloudpickle_makes_a_class_and_then_fills_it():
    import io

    import cloudpickle

    class Local:
        size = 1

    make, arguments, (attributes, _), _, _, fill = cloudpickle.Pickler(io.BytesIO()).reducer_override(Local)
    assert make(*arguments).__name__ == "Local" and attributes["size"] == 1 and callable(fill)


@contract("_ipython_cache", "_showtraceback", "_tee", "_reloader", "_dh", "_exit_code")
def test_ipython():
    import linecache

    from IPython.core.interactiveshell import InteractiveShell
    from IPython.extensions.autoreload import AutoreloadMagics

    name = InteractiveShell.compiler_class.default_value().cache("pass")
    assert name in getattr(linecache, "_ipython_cache", {}) or linecache.cache[name][1] is None
    assert "_showtraceback" in InteractiveShell.showtraceback.__code__.co_names
    assert "_tee" in InteractiveShell.run_cell.__code__.co_names
    assert "_dh" in InteractiveShell.init_user_ns.__code__.co_consts
    assert "_exit_code" in InteractiveShell.system_piped.__code__.co_consts
    assert AutoreloadMagics(shell=None)._reloader.modules_mtimes[__name__] == Path(__file__).stat().st_mtime


def test_a_missing_name_or_module_costs_one_line_and_not_the_run(tmp_path):
    for package, files in {"accelerate": ["state", "launchers"], "tqdm": ["std"]}.items():
        (tmp_path / package).mkdir()
        for file in ["__init__", *files]:
            (tmp_path / package / f"{file}.py").write_text(
                "class PartialState: pass\nclass tqdm: pass\nnotebook_launcher = id"
            )
    with Kernel(environment={"PYTHONPATH": str(tmp_path)}) as kernel:
        cell = kernel.ok("""
            %%distributed nprocs=2
            import accelerate.state, atexit, tqdm.std
            del atexit._run_exitfuncs
        """)
    assert sorted(line.removeprefix("[distributed] this version of ") for line in cell.err.splitlines()) == [
        "Python has no `_run_exitfuncs`, so atexit handlers do not run in ranks",
        "accelerate has no `_prepare_backend`, so each rank may train alone; check the world size",
        "accelerate has no `accelerate.accelerator`, so a group cannot make a second Accelerator",
        "tqdm has no `close`, so libraries' finished bars leave lines",
        "tqdm has no `tqdm.notebook`, so notebook bars do not show",
    ]


@contract("_iterator", "_stop_iteration")
def test_where_loaders_keep_their_place():
    import torch
    from accelerate.data_loader import DataLoaderDispatcher

    loader = torch.utils.data.DataLoader(range(4), num_workers=1, persistent_workers=True)
    assert loader._iterator is None
    first = iter(loader)
    assert loader._iterator is first is iter(loader)
    loader._iterator = None
    assert iter(loader) is not first
    assert "_stop_iteration" in DataLoaderDispatcher.__iter__.__code__.co_names


@contract("_bootstrap", "_load_unlocked", "_exec", "_initializing")
def test_every_import_and_reload_passes_through_two_functions(tmp_path, monkeypatch):
    import importlib

    (tmp_path / "watched.py").write_text("was_initializing = getattr(__spec__, '_initializing', False)")
    monkeypatch.syspath_prepend(tmp_path)
    machinery, seen = sys.modules["importlib._bootstrap"], []
    assert machinery is sys.modules["_frozen_importlib"]
    for name in ("_load_unlocked", "_exec"):
        monkeypatch.setattr(
            machinery, name, _core.bracketed(getattr(machinery, name), id, lambda _, n=name: seen.append(n))
        )
    import watched

    assert watched.was_initializing
    importlib.reload(watched)
    assert seen == ["_load_unlocked", "_exec"]


@contract("_sink", "_file", "_file_path", "_path", "_kwargs", "_enqueue", "_queue", "_queue_lock", "_thread")
@contract("_confirmation_event", "_confirmation_lock", "_rotation_function", "_retention_function")
@contract("_compression_function", "_active_run_stack")
def test_loguru_and_mlflow_keep_their_state_where_the_adapters_look(xkernel):
    xkernel.ok("""
        import loguru, mlflow.tracking.fluent
        number = loguru.logger.add("log.txt")
        handler = loguru.logger._core.handlers[number]
        loguru.logger.remove(number)
    """)
    of_handler = {"_enqueue", "_queue", "_queue_lock", "_thread", "_confirmation_event", "_confirmation_lock"}
    of_sink = {"_file", "_file_path", "_path", "_kwargs", *(f"_{one}_function" for one in ("rotation", "retention"))}
    assert of_handler <= set(xkernel.value("list(vars(handler))"))
    assert of_sink | {"_compression_function"} <= set(xkernel.value("list(vars(handler._sink))"))
    assert xkernel.value("mlflow.tracking.fluent._active_run_stack.get()") == []


@contract("_composable", "_tensor", "_parameters", "_get_fsdp_state", "_fsdp_param_group", "_fsdp_param_groups")
@contract("_unsharded_param", "_is_fsdp_managed_module", "_fsdp_use_orig_params", "_distribute_module_applied")
def test_what_sharding_adds_to_a_module():
    import torch
    import torch.distributed._composable.fsdp as fsdp
    import torch.distributed._tensor as tensor

    assert list(torch.nn.Linear(1, 1)._parameters) == ["weight", "bias"] and fsdp.FSDPModule._get_fsdp_state
    folder = Path(fsdp.FSDPModule._get_fsdp_state.__code__.co_filename).parent
    source = "".join(path.read_text() for path in folder.glob("*.py"))
    for name in ("_fsdp_param_group", "_unsharded_param", "_is_fsdp_managed_module", "_fsdp_use_orig_params"):
        assert f".{name}" in source
    # Older versions leave no such mark, and then there is none to take off.
    marks = re.findall(
        r"module\.(_[a-z]\w+) = ", Path(sys.modules[tensor.distribute_module.__module__].__file__).read_text()
    )
    assert set(marks) <= {"_distribute_module_applied"}


@contract("_flat_param", "_is_flat_param", "_fsdp_flattened", "_param_infos", "_shared_param_infos", "_params")
@contract("_shapes", "_strides", "_contiguities", "_shard_param_infos", "_param_extensions", "_local_shard")
@contract("_wrap_overrides")
@pytest.mark.parametrize("use_orig_params", [True, False])
def test_the_first_fsdp_says_where_each_parameter_lies(use_orig_params):
    import torch
    from torch.distributed.fsdp import _common_utils, _flat_param

    layer = torch.nn.Linear(3, 2)
    layer.twin = layer.weight
    group = types.SimpleNamespace(rank=lambda: 1, size=lambda: 2)
    strategy, cpu = _flat_param.HandleShardingStrategy.FULL_SHARD, torch.device("cpu")
    # Without a GPU, older versions cannot make the wrapper, and can make its handle.
    handle = _flat_param.FlatParamHandle(
        list(layer.parameters()), layer, cpu, strategy, False, None, None, False, group, use_orig_params
    )
    handle.shard()
    handle.init_flat_param_attributes()
    flat = handle.flat_param
    assert flat._is_flat_param and flat._fsdp_flattened and flat._local_shard.data_ptr() == flat.data_ptr()
    assert [tuple(info) for info in flat._param_infos] == [("weight", layer, ""), ("bias", layer, "")]
    assert [tuple(info) for info in flat._shared_param_infos] == [("twin", layer, "", "weight", layer, "")]
    assert list(flat._shapes) == [(2, 3), (2,)] and list(flat._param_extensions) == [None, None]
    assert (flat._params is not None) == use_orig_params and hasattr(flat, "_strides") == hasattr(flat, "_contiguities")
    weight = flat._shard_param_infos[0]
    assert (weight.offset_in_shard, weight.intra_param_start_idx) == (0, len(flat))
    assert weight.numel_in_shard == 6 - len(flat)
    source = "".join(path.read_text() for path in Path(_common_utils.__file__).parent.glob("*.py"))
    assert 'FLAT_PARAM = "_flat_param"' in source and "._wrap_overrides = " in source


@contract("_per_optimizer_states")
def test_a_scaler_notes_each_optimizer_until_its_update():
    import torch

    scaler, weight = torch.amp.GradScaler("cpu"), torch.ones(1, requires_grad=True)
    scaler.scale(weight.sum()).backward()
    scaler.step(torch.optim.SGD([weight]))
    assert len(scaler._per_optimizer_states) == 1 and scaler._per_optimizer_states.default_factory
    scaler.update()
    assert not scaler._per_optimizer_states


@contract("_device_mesh", "_tp_size", "_is_hooked", "_hf_tp_plan", "_pp_forward_wrapped")
def test_what_transformers_adds_for_a_tp_plan():
    folder = Path(importlib.util.find_spec("transformers").origin).parent
    paths = [folder / "integrations" / "tensor_parallel.py", *folder.glob("distributed/*.py")]
    source = "".join(path.read_text() for path in paths if path.exists())
    assert all(f".{name} = " in source for name in ("_device_mesh", "_tp_size", "_is_hooked"))
    # Older versions use hooks, and have no pipeline.
    assert "original_forward = module.forward" in source or "._hf_tp_plan = " in source
    assert "._pp_forward_wrapped = " in source or "model.forward = " not in source


@contract("_optimizer")
def test_lightning_keeps_the_real_optimizer():
    import torch
    from lightning.pytorch.core.optimizer import LightningOptimizer

    optimizer = torch.optim.SGD(torch.nn.Linear(1, 1).parameters(), 1)
    assert vars(LightningOptimizer(optimizer))["_optimizer"] is optimizer


@contract("_validate_launch_command")
def test_accelerate_reads_its_configuration_in_one_call():
    from accelerate.commands import launch

    assert len(launch._validate_launch_command(launch.launch_command_parser().parse_args(["--cpu", "x.py"]))) == 3


@contract("_make_subclass", "_dispatch_keyset_full_after")
def test_torch_makes_subclasses_and_passes_calls_on():
    import torch

    assert type(torch.Tensor._make_subclass(torch.nn.Parameter, torch.ones(1), False)) is torch.nn.Parameter
    below = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)
    assert below.has(torch._C.DispatchKey.CPU) and not below.has(torch._C.DispatchKey.BackendSelect)
