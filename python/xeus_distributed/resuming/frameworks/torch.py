"""torch's steps, its native writers of files, and the state that it keeps out of reach."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

from ...common.kinds import has_class_named, instance_of
from ...transfer.graph import Graph, tensor_classes
from ...transfer.sent_generators import is_generator
from ..errors import CannotSave
from ..state import draws, slots
from ..state.walk import Found, Scope, Walk


def adapt(course: Any, patches: Any, torch: Any) -> None:
    def is_eager() -> bool:
        """False while a graph is being compiled or captured, which reading a tensor would spoil."""
        if torch.compiler.is_compiling():
            return False
        return not (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())

    def before_step(optimizer: Any, *_: Any) -> None:
        if is_eager():
            course.before_step(optimizer)

    def after_step(*_: Any) -> None:
        if is_eager():
            course.after_step()

    def around_backward(backward: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(backward)
        def call(tensors: Any, *arguments: Any, **options: Any) -> Any:
            __tracebackhide__ = True
            if is_eager():
                course.before_backward(tensors)
            return backward(tensors, *arguments, **options)

        return call

    optimizers = sys.modules["torch.optim.optimizer"]
    patches.undo.enter_context(optimizers.register_optimizer_step_pre_hook(before_step))
    patches.undo.enter_context(optimizers.register_optimizer_step_post_hook(after_step))
    patches.replace(torch.autograd, "backward", around_backward)
    patches.replace(torch.serialization._open_zipfile_writer_file, "__init__", _noting_file(course))


def adapt_safetensors(course: Any, patches: Any, module: Any) -> None:
    patches.replace(module, "serialize_file", _noting_file(course))


def _noting_file(course: Any) -> Callable[[Any], Any]:
    """Python sees no file that compiled code opens. Both writers take the path as their second argument."""

    def wrap(write: Callable[..., Any]) -> Callable[..., Any]:
        def call(first: Any, path: Any, *arguments: Any, **options: Any) -> Any:
            course.note_written(path)
            return write(first, path, *arguments, **options)

        return call

    return wrap


def require_whole_state(walk: Walk, has_checked: set[int]) -> None:
    """Raises `CannotSave`. `has_checked` has the ids of the loaders whose workers are known not to draw."""
    for found in walk.found.values():
        if any(has_class_named(found.value, name) for name in ("FullyShardedDataParallel", "DeepSpeedEngine")):
            raise CannotSave(f"`{slots.text_of(found.path)}` keeps its state in a way of its own; FSDP2 can be resumed")
    for found in walk.instances("torch.utils.data", "DataLoader"):
        if _keeps_workers(found.value) and id(found.value) not in has_checked:
            if _may_draw(found.value):
                raise CannotSave(
                    f"the persistent workers of `{slots.text_of(found.path)}` draw random numbers, and their "
                    "generators cannot be saved; leave persistent_workers out"
                )
            has_checked.add(id(found.value))


def in_data_sets(walk: Walk, candidates: list[Found]) -> list[Found]:
    """Those that a loader's workers may get copies of."""
    if not candidates:
        return []
    loaders = [vars(found.value) for found in walk.instances("torch.utils.data", "DataLoader")]
    parts = [loader.get(name) for loader in loaders if loader.get("num_workers") for name in ("dataset", "collate_fn")]
    # A loader that the loop's own line makes is not in the walk. A stream's `__iter__` may draw in this process.
    data_sets = [found.value for found in walk.instances("torch.utils.data", "Dataset")]
    data_sets = [rows for rows in data_sets if not instance_of(rows, "torch.utils.data", "IterableDataset")]
    graph = Graph({"": [*parts, *data_sets]}, leaves=tensor_classes())
    return [found for found in candidates if found.value in graph]


def _keeps_workers(loader: Any) -> bool:
    return bool(vars(loader).get("persistent_workers") and vars(loader).get("num_workers"))


def _may_draw(loader: Any) -> bool:
    """Fetches a few rows here, and looks whether that has moved a generator."""
    torch, rows = sys.modules["torch"], loader.dataset
    if isinstance(rows, torch.utils.data.IterableDataset) or not hasattr(rows, "__len__"):
        return True
    scope = Scope({}, given={"rows": rows, "collate": loader.collate_fn})
    walk = Walk(scope, with_assigned=False)
    generators = [found.value for found in walk.found.values() if is_generator(found.value)]
    states = draws.read(generators)
    try:
        for index in {0, len(rows) // 2, len(rows) - 1}:
            loader.collate_fn([rows[index]] if loader.batch_sampler is not None else rows[index])
        return not states.are_current()
    except Exception:
        # A data set that takes other indices, or only works in a worker, cannot be shown not to draw.
        return True
    finally:
        states.put_back()


def reshard(walk: Walk) -> bool:
    """After a forward pass with no backward one, FSDP2 has left whole copies in place of its shards."""
    sharded = [found.value for found in walk.found.values() if has_class_named(found.value, "FSDPModule")]
    for module in sharded:
        module.reshard()
    return bool(sharded)


def loaders_with_workers(walk: Walk) -> list[Found]:
    """A loader draws its workers' seed only as it starts them, so a later run has to have started them too."""
    loaders = walk.instances("torch.utils.data", "DataLoader")
    return [
        found for found in loaders if _keeps_workers(found.value) and vars(found.value).get("_iterator") is not None
    ]


def start_workers(loaders: list[Any]) -> None:
    for loader in loaders:
        if vars(loader).get("_iterator") is None:
            iter(loader)


def orders_of_buckets(modules: list[Any]) -> list[tuple[Any, list[Any]]]:
    """DDP lays its buckets out anew after its first step. From three ranks on, the sums' rounding follows that.

    So does what a hook such as PowerSGD's keeps of each bucket.
    """
    orders = []
    for model in modules:
        if not instance_of(model, "torch.nn.parallel", "DistributedDataParallel"):
            continue
        is_fixed = model.find_unused_parameters or model.static_graph
        has_hook = bool(getattr(model, "_comm_hooks", ()))
        if (has_hook or (model.device_type == "cpu" and model.process_group.size() > 2)) and not is_fixed:
            model._has_rebuilt_buckets |= model.reducer._rebuild_buckets()
            buckets = model.reducer._get_zeros_like_grad_buckets() if model._has_rebuilt_buckets else []
            if buckets:
                orders.append((model, [weight for bucket in buckets for weight in bucket.parameters()]))
    return orders


def lay_out_buckets(orders: list[tuple[Any, list[Any]]]) -> None:
    """Shows each DDP a pass whose gradients arrive in that order."""
    torch = sys.modules["torch"]
    for model, weights in orders:
        # The reducer says only once that it has laid them out, as it may do for an outer loop's point.
        model._has_rebuilt_buckets |= model.reducer._rebuild_buckets()
        if not model._has_rebuilt_buckets:
            gradients = [None if weight.grad is None else weight.grad.clone() for weight in weights]
            model.reducer.prepare_for_forward()
            model.reducer.prepare_for_backward([])
            for weight in weights:
                torch.autograd.graph._engine_run_backward(
                    (weight,),
                    (torch.zeros_like(weight),),
                    False,
                    False,
                    (),
                    allow_unreachable=True,
                    accumulate_grad=True,
                )
            for weight, gradient in zip(weights, gradients, strict=True):
                weight.grad = gradient


def draws_unseen(modules: list[Any]) -> bool:
    """cuDNN keeps the state of a recurrent layer's dropout to itself, and seeds it anew when a generator is set."""
    layers = (module for module in modules if instance_of(module, "torch.nn", "RNNBase") and module.dropout)
    return any(weight.is_cuda for layer in layers for weight in layer.parameters())


def count_of_hooks() -> int:
    return 0 if "torch" not in sys.modules else int(sys.modules["torch.utils.hooks"].RemovableHandle.next_id)


def skip_hooks(count: int) -> None:
    """torch numbers hooks as they come, and a new one must not take the place of one that has been put back."""
    if count > count_of_hooks():
        sys.modules["torch.utils.hooks"].RemovableHandle.next_id = count
