"""The first FSDP, which lays a module's parameters end to end, and leaves each rank a stretch of the result.

Neither the wrapped module nor its parameters know their wrapper, which may be gone by the time they are pickled. So
a rank records where each parameter lies as the wrapper is made. The records keep no module or tensor alive.
"""

from __future__ import annotations

import itertools
import weakref
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from .. import rebuild
from ..partial_state import PartialStateError
from . import parameters, pieces

_MARKS = ("_fsdp_flattened", "_is_flat_param")
_SHAPES = "shapes_before_fsdp"
"""An attribute of each wrapped module. Unlike the records it survives a deepcopy, which may have copied only pieces."""
_UNKNOWN = "it is a flat piece of a model that FSDP has sharded in an unknown way; gather its full state dict first"


@dataclass(eq=False)
class Span:
    """The elements that this rank has of one parameter. It pickles as the whole parameter."""

    holder: weakref.ref[Any]
    """The tensor that an optimizer steps: the parameter with `use_orig_params=True`, and else the flat one."""
    is_in_flat: bool
    offset: int
    """Where the elements start in the holder."""
    start: int
    """Where they start in the whole parameter."""
    count: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    team: pieces.Team
    """Empty if each rank has the whole parameter."""
    is_plain: bool
    """False if tensor parallelism had split the parameter before FSDP did."""
    order: int = 0
    """Sorts parameters as the plain model lists them."""

    def piece_of(self, tensor: Any) -> pieces.Piece:
        """This parameter's part of a tensor that is laid out as the holder is, such as an optimizer's moment."""
        data = tensor.detach()
        if self.is_in_flat:
            data = data[self.offset : self.offset + self.count]
        elif tuple(data.shape) == self.shape:
            # With NO_SHARD, and inside summon_full_params, the parameter is whole.
            if data.stride() != self.strides:
                data = torch.empty_strided(self.shape, self.strides, dtype=data.dtype, device=data.device).copy_(data)
            data = data.as_strided((data.numel(),), (1,))[self.start : self.start + self.count]
        if tuple(data.shape) != (self.count,):
            raise PartialStateError(_UNKNOWN)
        return pieces.Piece(data, self.start, self.shape, self.strides)


_spans = WeakIdKeyDictionary()
"""By holder: a list of its spans."""
_slots = WeakIdKeyDictionary()
"""By module: its parameters' names in their first order, each with its span, or None if FSDP has left it alone."""
_numbers = itertools.count()


def note_names(module: Any) -> None:
    """Call before a module is wrapped, since FSDP takes parameters out and puts them back in another order."""
    for part in module.modules():
        if part not in _slots:
            _slots[part] = dict.fromkeys(part._parameters)
            vars(part)[_SHAPES] = {name: tuple(weight.shape) for name, weight in part.named_parameters(recurse=False)}


def note_wrapper(wrapper: Any) -> None:
    is_sharded = wrapper.sharding_strategy.name != "NO_SHARD"
    team = tuple(torch.distributed.get_process_group_ranks(wrapper.process_group)) if is_sharded else ()
    for flat in wrapper.params:
        for index, (name, module, _) in enumerate(flat._param_infos):
            _slots[module][name] = span = _span_in(flat, index, team)
            _spans.setdefault(span.holder(), []).append(span)
        for name, module, _, first_name, first_module, _ in flat._shared_param_infos:
            _slots[module][name] = _slots[first_module][first_name]
    spans = (span for module in wrapper.modules() for span in _slots.get(module, {}).values() if span is not None)
    for span in dict.fromkeys(spans):
        span.order = next(_numbers)


def _span_in(flat: Any, index: int, team: pieces.Team) -> Span:
    shape, local, is_in_flat = tuple(flat._shapes[index]), flat._shard_param_infos[index], flat._params is None
    # Older versions flatten every parameter in row-major order.
    keeps_strides = hasattr(flat, "_contiguities") and not flat._contiguities[index]
    return Span(
        holder=weakref.ref(flat if is_in_flat else flat._params[index]),
        is_in_flat=is_in_flat,
        offset=local.offset_in_shard or 0,
        start=local.intra_param_start_idx or 0,
        count=local.numel_in_shard or 0,
        shape=shape,
        strides=tuple(flat._strides[index]) if keeps_strides else pieces.row_major(shape),
        team=team,
        is_plain=flat._param_extensions[index] is None,
    )


def is_flattened(tensor: Any) -> bool:
    return "_fsdp_flattened" in getattr(tensor, "__dict__", ())


def has_pieces(module: Any) -> bool:
    return any(_slots.get(module, {}).values())


def _is_copy_of_pieces(module: Any, shapes: dict[str, tuple[int, ...]]) -> bool:
    weights = module.named_parameters(recurse=False)
    return any(weight.ndim == 1 and shapes.get(name, weight.shape) != weight.shape for name, weight in weights)


def spans_of(tensor: Any) -> list[Span]:
    """For a tensor that `is_flattened`."""
    if tensor not in _spans:
        raise PartialStateError(_UNKNOWN)
    return _spans[tensor]


def shape_on_rank(holder: Any) -> tuple[int, ...]:
    """The holder's shape at an optimizer's step."""
    first = spans_of(holder)[0]
    if first.is_in_flat:
        return tuple(_own_stretch(holder).shape)
    return (first.count,) if first.team else first.shape


def _own_stretch(flat: Any) -> Any:
    """This rank's part of a flat parameter.

    During a pass the parameter itself is a gathered copy, perhaps in a lower precision.
    """
    return vars(flat).get("_local_shard", flat)


def reduce_tensor(tensor: Any) -> Any:
    if (span := spans_of(tensor)[0]).is_in_flat:
        raise PartialStateError("it is one rank's flat piece of an FSDP model, and only the model comes back whole")
    return rebuild.same, (span,)


def reduce_span(span: Span, pickler: Any) -> Any:
    if (holder := span.holder()) is None or not span.is_plain:
        raise PartialStateError(_UNKNOWN)
    pickler.findings.storages.add(id(holder))
    piece = span.piece_of(_own_stretch(holder) if span.is_in_flat else holder)
    is_split = bool(span.team) and 0 not in span.shape
    data = pieces.SplitTensor(span, piece, span.team, pickler) if is_split else piece.as_whole()
    if span.is_in_flat:
        return parameters.reduce(torch.nn.Parameter, data, holder.requires_grad, {}, pickler)
    attributes = {name: value for name, value in vars(holder).items() if name not in _MARKS}
    return parameters.reduce(type(holder), data, holder.requires_grad, attributes, pickler)


def put_back_parameters(module: Any, state: dict[str, Any]) -> None:
    """Leaves `state` with a span for each parameter, in place of the flat parameter and the views of it."""
    shapes = state.pop(_SHAPES, {})
    if (slots := _slots.get(module)) is None:
        if not shapes:
            return
        if _is_copy_of_pieces(module, shapes):
            raise PartialStateError("it is a copy of one rank's pieces of an FSDP model; copy it in summon_full_params")
        slots = dict.fromkeys(shapes)
    present = {name: value for name, value in state["_parameters"].items() if name != "_flat_param"}
    restored = {}
    for name, span in slots.items():
        if span is not None:
            restored[name] = span
            state.pop(name, None)
        elif name in present:
            restored[name] = present[name]
    state["_parameters"] = restored | {name: value for name, value in present.items() if name not in restored}
