"""The private names of torch that sharing uses while a cell runs. Without one of them, the cell is a plain cell."""

from __future__ import annotations

import operator

import torch
import torch.utils.checkpoint

NAMES = (
    "utils.data.dataloader._BaseDataLoaderIter",
    "_C._are_functorch_transforms_active",
    "_C._current_graph_task_id",
    "_C._dynamo.eval_frame.set_eval_frame",
    "_C._has_storage",
    "_C._is_any_autocast_enabled",
    "_C._is_fwd_grad_enabled",
    "_disable_dynamo",
    "_guards.TracingContext.try_get",
    "Tensor._backward_hooks",
    "Tensor._post_accumulate_grad_hooks",
    "_VF._pack_padded_sequence",
    "autograd.Variable._execution_engine",
    "autograd._engine_run_backward",
    "autograd.forward_ad._current_level",
    "nn.Module._compiled_call_impl",
    "nn.Module._wrapped_call_impl",
    "nn.modules.module._global_backward_hooks",
    "nn.modules.module._global_backward_pre_hooks",
    "nn.modules.module._global_forward_hooks",
    "nn.modules.module._global_forward_pre_hooks",
    "ops.aten.add.Tensor._schema",
    "overrides._get_current_function_mode_stack",
    "utils._python_dispatch._get_current_dispatch_mode_stack",
    "utils.checkpoint._checkpoint_without_reentrant_generator",
)


def require() -> None:
    """Raises `AttributeError` if this version of torch lacks one of the names."""
    operator.attrgetter(*NAMES)(torch)
