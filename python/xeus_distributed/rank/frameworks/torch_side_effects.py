"""What evaluating a model changes in torch: generators, modes, statistics, gradients and loaders' workers."""

from __future__ import annotations

import _thread
import contextlib
import sys
import warnings
from collections.abc import Callable
from typing import Any

import torch

from ...common.installed import is_users_module
from ...common.private_names import relied_on
from ...transfer.references import SCALARS
from ..inner.job_objects import JobObjects
from ..inner.side_effects import keep_attributes, wrap

_WATCHED_BYTES = 64 << 20
"""The limit on one model's watched buffers, smallest first. Quantized weights are buffers, and would not fit twice."""
_ABSENT = object()


def keep(objects: JobObjects, afterwards: contextlib.ExitStack, changes: list[str]) -> None:
    modules = _with_submodules(objects.of_class("torch.nn", "Module"))
    _keep_generators(objects, afterwards)
    _keep_modes(afterwards)
    afterwards.callback(_put_back_training, [(module, module.training) for module in modules])
    _ForwardPasses(modules).watch(afterwards)
    _Gradients(
        [tensor for tensor in objects.of_class("torch", "Tensor") if tensor.requires_grad and tensor.is_leaf]
    ).watch(afterwards)
    for wrapper in objects.of_class("torch.nn", "DistributedDataParallel"):
        keep_attributes(wrapper, ("require_forward_param_sync",), afterwards)
    for sampler in objects.of_class("torch.utils.data", "Sampler"):
        keep_attributes(sampler, ("epoch",), afterwards)
    for loader in objects.of_class("torch.utils.data", "DataLoader"):
        _set_workers_aside(loader, afterwards)
    for optimizer in objects.of_class("torch.optim", "Optimizer"):
        if "param_groups" in vars(optimizer):
            afterwards.callback(_note_settings, optimizer, _settings_of(optimizer), objects, changes)


def _with_submodules(modules: list[Any]) -> list[Any]:
    """Adds all submodules, since the search of the job is bounded and may have stopped inside a model."""
    found: dict[int, Any] = {}
    for module in modules:
        if id(module) not in found and hasattr(module, "training"):
            found.update((id(submodule), submodule) for submodule in module.modules())
    return list(found.values())


def _keep_generators(objects: JobObjects, afterwards: contextlib.ExitStack) -> None:
    of_gpus = torch.cuda.default_generators if torch.cuda.is_initialized() else ()
    for generator in [torch.default_generator, *of_gpus, *objects.of_class("torch", "Generator")]:
        afterwards.callback(generator.set_state, generator.get_state())


def _keep_modes(afterwards: contextlib.ExitStack) -> None:
    afterwards.callback(torch.set_grad_enabled, torch.is_grad_enabled())
    afterwards.callback(torch.set_default_dtype, torch.get_default_dtype())
    afterwards.callback(_put_back_default_device, torch.get_default_device())
    for device in ("cpu", "cuda"):
        afterwards.callback(torch.set_autocast_enabled, device, torch.is_autocast_enabled(device))
        afterwards.callback(torch.set_autocast_dtype, device, torch.get_autocast_dtype(device))
    afterwards.callback(_put_back_autocast_depth, _autocast_depth())
    # The compiler would trace our hooks, and compile the job's code anew for the cell's modes.
    if hasattr(torch.compiler, "set_stance") and "torch._dynamo" in sys.modules:
        afterwards.enter_context(torch.compiler.set_stance("force_eager"))


def _put_back_default_device(device: Any) -> None:
    if torch.get_default_device() != device:
        torch.set_default_device(None if device.type == "cpu" else device)


def _autocast_depth() -> int:
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting()


def _put_back_autocast_depth(depth: int) -> None:
    """Autocast drops its copies of the weights only when the outermost block ends."""
    for _ in range(_autocast_depth() - depth):
        torch.autocast_decrement_nesting()
    torch.clear_autocast_cache()


def _put_back_training(modes: list[tuple[Any, bool]]) -> None:
    # A `train` of the module's own may do more than set the flag, as LoRA's merging of weights does.
    for module, was_training in modes:
        if module.training != was_training and type(module).train is not torch.nn.Module.train:
            module.train(was_training)
    for module, was_training in modes:
        if module.training != was_training:
            module.training = was_training


@relied_on("torch", "iterating a loader with persistent workers in this cell disturbs the job's epoch")
def _set_workers_aside(loader: Any, afterwards: contextlib.ExitStack) -> None:
    """A loader with persistent workers has one iterator, which each `for` over it starts anew."""
    if vars(loader).get("persistent_workers"):
        afterwards.callback(setattr, loader, "_iterator", loader._iterator)
        loader._iterator = None


def _settings_of(optimizer: Any) -> list[dict[str, str]]:
    return [
        {name: repr(value) for name, value in group.items() if name != "params"} for group in optimizer.param_groups
    ]


def _note_settings(optimizer: Any, before: list[dict[str, str]], objects: JobObjects, changes: list[str]) -> None:
    pairs = zip(before, _settings_of(optimizer), strict=False)
    names = {name for old, new in pairs for name in new if old.get(name) != new[name]}
    changes += (f"the `{name}` of {objects.where(optimizer)}" for name in sorted(names))


class _WatchedAttribute:
    """A buffer or an attribute of a module, with the value that it had when it was last looked at."""

    def __init__(self, module: Any, name: str) -> None:
        self._module, self._name = module, name
        self._first = self._last = self._read()
        self._is_set_on_purpose = False

    def _read(self) -> tuple[Any, Any]:
        value: Any = getattr(self._module, self._name, _ABSENT)
        return value, value.detach().clone() if _is_plain_tensor(value) else None

    def _differs_from(self, then: tuple[Any, Any]) -> bool:
        value = getattr(self._module, self._name, _ABSENT)
        return value is not then[0] or (then[1] is not None and not _is_same(value, then[1]))

    def before_forward(self) -> None:
        self._is_set_on_purpose = self._is_set_on_purpose or self._differs_from(self._last)

    def after_forward(self) -> None:
        if not self._is_set_on_purpose and self._differs_from(self._last):
            self._last = self._read()

    def put_back(self) -> None:
        self.before_forward()
        if self._is_set_on_purpose or self._last is self._first:
            return
        value, numbers = self._first
        # A library replaces a buffer to grow a cache, and notes its size in an attribute that is not watched.
        if is_users_module(type(self._module).__module__):
            setattr(self._module, self._name, value)
        if numbers is not None and numbers.shape == value.shape:
            # The copy goes through `data`, so that a backward pass which the job has yet to make sees no change.
            value.data.copy_(numbers)


class _ForwardPasses:
    """Puts back the buffers and attributes that forward passes change, unless the cell also changes them itself."""

    def __init__(self, modules: list[Any]) -> None:
        self._of_job = set(map(id, modules))
        self._parts: dict[tuple[int, str], _WatchedAttribute] = {}
        self._by_model: dict[int, list[_WatchedAttribute]] = {}
        self._outermost: list[Any] = []
        self._thread = _thread.get_ident()

    def watch(self, afterwards: contextlib.ExitStack) -> None:
        afterwards.callback(self._put_back)
        hooks = torch.nn.modules.module
        afterwards.enter_context(hooks.register_module_forward_pre_hook(self._before))
        afterwards.enter_context(hooks.register_module_forward_hook(self._after, always_call=True))
        warnings.filterwarnings("ignore", r"Using `torch.compile\(module\)` when there are global hooks")

    def _before(self, module: Any, _inputs: Any) -> None:
        if not self._outermost and id(module) in self._of_job and _thread.get_ident() == self._thread:
            if id(module) not in self._by_model:
                self._by_model[id(module)] = self._parts_of(module)
            for part in self._by_model[id(module)]:
                part.before_forward()
            self._outermost = [module]

    def _after(self, module: Any, *_: Any) -> None:
        if self._outermost and self._outermost[0] is module and _thread.get_ident() == self._thread:
            for part in self._by_model[id(module)]:
                part.after_forward()
            # The reset comes last, so that after a Stop in the loop above the pass still counts as under way.
            self._outermost = []

    def _put_back(self) -> None:
        # torch calls no hook after a forward pass that a Stop has ended.
        if self._outermost:
            self._after(self._outermost[0])
        for part in self._parts.values():
            part.put_back()

    def _parts_of(self, model: Any) -> list[_WatchedAttribute]:
        candidates = []
        for module in model.modules():
            own = vars(module).items() if is_users_module(type(module).__module__) else ()
            for name, value in [*module.named_buffers(recurse=False), *own]:
                if _is_plain_tensor(value):
                    candidates.append((value.nbytes, module, name))
                elif type(value) in (*SCALARS, tuple) and name != "training" and not name.startswith("_"):
                    candidates.append((0, module, name))
        parts, total = [], 0
        for size, module, name in sorted(candidates, key=lambda candidate: candidate[0]):
            if (total := total + size) > _WATCHED_BYTES:
                break
            if (id(module), name) not in self._parts:
                self._parts[id(module), name] = _WatchedAttribute(module, name)
            parts.append(self._parts[id(module), name])
        return parts


class _Gradients:
    """If the cell makes a backward pass, the job gets the gradients back that it had."""

    def __init__(self, leaves: list[Any]) -> None:
        self._before = [(leaf, leaf.grad) for leaf in leaves]
        self._numbers: list[Any] | None = None

    def watch(self, afterwards: contextlib.ExitStack) -> None:
        afterwards.callback(self._put_back)
        wrap(torch.autograd, "backward", self._backward, afterwards)

    def _backward(self, original: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        if self._numbers is None:
            # A device may have no room for a second set of gradients.
            self._numbers = [None if grad is None else _local(grad).to("cpu", copy=True) for _, grad in self._before]
        return original(*arguments, **options)

    def _put_back(self) -> None:
        for (leaf, grad), numbers in zip(self._before, self._numbers or (), strict=False):
            if grad is not None:
                _local(grad).copy_(numbers)
            leaf.grad = grad


def _local(tensor: Any) -> Any:
    """This rank's share of a sharded tensor."""
    return tensor.detach().to_local() if hasattr(tensor, "to_local") else tensor.detach()


def _is_plain_tensor(value: Any) -> bool:
    return type(value) is torch.Tensor and value.layout == torch.strided and not value.is_meta


def _is_same(tensor: Any, other: Any) -> bool:
    return (tensor.device, tensor.dtype) == (other.device, other.dtype) and torch.equal(tensor, other)
