"""An optimizer whose state is spread over the ranks comes back as a plain one, with the state of every parameter.

A rank knows nothing of the state that it has no part of, not even its names. So the pickle has only the parameters,
and each rank lists its state in its parcel's table of shards.
"""

from __future__ import annotations

import collections
import io
import math
from typing import Any, NamedTuple

import torch
from torch.utils.weak import WeakIdKeyDictionary

from ...common.kinds import has_class_named
from .. import partial_state
from ..partial_state import PartialStateError
from . import flat_parameters, pieces

_PLAIN = (bool, int, float, str, type(None))
_teams = WeakIdKeyDictionary()
"""By ZeroRedundancyOptimizer. Its process group may have been destroyed by the time it is pickled."""


class _Saved(NamedTuple):
    """An entry that is neither a number nor a dense tensor, as the bytes that `torch.save` makes of it."""

    piece: pieces.Piece


class _Share(NamedTuple):
    """What this rank keeps for some of one parameter's elements."""

    start: int
    length: int
    entries: dict[Any, Any]
    """Each is a piece, a `_Saved`, or a plain value."""


def note_zero(optimizer: Any) -> None:
    """Call once a ZeroRedundancyOptimizer has been made."""
    _teams[optimizer] = tuple(torch.distributed.get_process_group_ranks(optimizer.process_group))
    if isinstance(inner := vars(optimizer).get("optim"), torch.optim.Optimizer):
        partial_state.note(inner, "it is one rank's part of a ZeroRedundancyOptimizer, and only that comes back whole")


def as_whole(optimizer: Any, pickler: Any) -> tuple[Any, dict[str, Any]] | None:
    """The class and the attributes of the plain optimizer, or None if `optimizer` is one already."""
    partial_state.refuse_if_noted(optimizer)
    if not is_sharded(optimizer):
        return None
    if has_class_named(optimizer, "ZeroRedundancyOptimizer"):
        return _without_zero(optimizer, pickler)
    return type(optimizer), _without_fsdp(optimizer, pickler)


def is_sharded(optimizer: Any) -> bool:
    """Optimizers of DTensors do not count, since each of their moments comes back whole by itself."""
    is_zero = has_class_named(optimizer, "ZeroRedundancyOptimizer")
    return is_zero or any(map(flat_parameters.is_flattened, _stepped_by(optimizer)))


def _stepped_by(optimizer: Any) -> list[Any]:
    # Some wrappers derive from Optimizer, and have no groups of their own.
    return [tensor for group in vars(optimizer).get("param_groups", ()) for tensor in group["params"]]


def _without_zero(optimizer: Any, pickler: Any) -> tuple[Any, dict[str, Any]]:
    inner = vars(optimizer).get("optim")
    if optimizer not in _teams or not isinstance(inner, torch.optim.Optimizer):
        raise PartialStateError("its state is sharded, and with overlap_with_ddp=True it cannot be made whole")
    stepped, own = _stepped_by(optimizer), set(map(id, _stepped_by(inner)))
    if any(map(flat_parameters.is_flattened, stepped)):
        raise PartialStateError("it shards the state of parameters that FSDP has sharded, and cannot be made whole")
    _require_state_by_parameter(inner)
    shares = {index: _whole_share(inner, tensor) for index, tensor in enumerate(stepped) if id(tensor) in own}
    pickler.findings.storages.add(id(inner))
    # The user's hooks and scheduler know the outer optimizer.
    outer = {
        name: value
        for name, value in vars(optimizer).items()
        if name in ("param_groups", "step", "_opt_called") or name.endswith("hooks")
    }
    state = _SplitState(optimizer, stepped, shares, _teams[optimizer], pickler)
    return type(inner), {**vars(inner), **outer, "state": state}


def _without_fsdp(optimizer: Any, pickler: Any) -> dict[str, Any]:
    _require_state_by_parameter(optimizer)
    groups, wholes, shares = [], list[Any](), {}
    for group in optimizer.param_groups:
        members = _members_of(group)
        for whole, holder in members:
            is_span = isinstance(whole, flat_parameters.Span)
            shares[len(wholes)] = _flat_share(optimizer, holder, whole) if is_span else _whole_share(optimizer, holder)
            wholes.append(whole)
        groups.append({**group, "params": [whole for whole, _ in members]})
        if len(members) != len(group["params"]):
            groups[-1].pop("param_names", None)
    teams = {whole.team for whole in wholes if isinstance(whole, flat_parameters.Span)}
    if team := tuple(sorted(set().union(*teams))):
        state: Any = _SplitState(optimizer, wholes, shares, team, pickler)
    else:
        kept = {wholes[index]: _entries_as_whole(share) for index, share in shares.items() if share.entries}
        state = collections.defaultdict(dict, kept)
    return {**vars(optimizer), "param_groups": groups, "state": state}


def _members_of(group: dict[str, Any]) -> list[tuple[Any, Any]]:
    """What stands for each of the plain group's parameters, with the tensor that this rank steps for it."""
    spans, members = [], []
    for tensor in group["params"]:
        if flat_parameters.is_flattened(tensor):
            spans += flat_parameters.spans_of(tensor)
            members += [(span, tensor) for span in flat_parameters.spans_of(tensor)]
        else:
            members.append((tensor, tensor))
    # A state dict goes by position, so it fits an optimizer of the plain model only in that model's order.
    if len(spans) == len(members) and all(span.is_in_flat for span in spans):
        members.sort(key=lambda member: member[0].order)
    return members


def _require_state_by_parameter(optimizer: Any) -> None:
    stepped = set(map(id, _stepped_by(optimizer)))
    if not all(id(key) in stepped and isinstance(entries, dict) for key, entries in list(optimizer.state.items())):
        raise PartialStateError("it is sharded, and has state that belongs to no parameter and cannot be joined")


def _whole_share(optimizer: Any, tensor: Any) -> _Share:
    entries = {name: _whole_entry(value) for name, value in optimizer.state.get(tensor, {}).items()}
    return _Share(0, tensor.numel(), entries)


def _whole_entry(value: Any) -> Any:
    if type(value) in _PLAIN:
        return value
    if type(value) is torch.Tensor and value.layout is torch.strided:
        return pieces.Piece.of_whole(value)
    if has_class_named(value, "DTensor"):
        raise PartialStateError("its state is sharded in two ways at once, and cannot be made whole")
    torch.save(value, file := io.BytesIO())
    return _Saved(pieces.Piece.of_whole(torch.frombuffer(file.getbuffer(), dtype=torch.uint8)))


def _flat_share(optimizer: Any, holder: Any, span: flat_parameters.Span) -> _Share:
    entries = {}
    for name, value in optimizer.state.get(holder, {}).items():
        is_tensor = type(value) is torch.Tensor
        if is_tensor and tuple(value.shape) == flat_parameters.shape_on_rank(holder):
            entries[name] = span.piece_of(value)
        elif type(value) in _PLAIN or (is_tensor and value.ndim == 0) or not (span.team or span.is_in_flat):
            entries[name] = _whole_entry(value)
        else:
            raise PartialStateError(f"it steps a flat piece of an FSDP model, and its `{name}` cannot be made whole")
    return _Share(span.start, span.count, entries)


def _entries_as_whole(share: _Share) -> dict[Any, Any]:
    entries = dict(share.entries)
    for name, entry in share.entries.items():
        if isinstance(entry, _Saved):
            entries[name] = _load(entry.piece.data)
        elif isinstance(entry, pieces.Piece):
            # The parameters of a flat one would otherwise share a step counter, and each would advance it.
            entries[name] = entry.as_whole() if entry.shape else entry.data.clone()
    return entries


def _load(data: Any) -> Any:
    return torch.load(io.BytesIO(data.numpy().tobytes()), map_location="cpu", weights_only=False)


class _SplitState:
    """Pickles as the `state` that every rank's shares make up. `shares` goes by position in `wholes`."""

    def __init__(
        self, optimizer: Any, wholes: list[Any], shares: dict[int, _Share], team: pieces.Team, pickler: Any
    ) -> None:
        def describe(put: pieces.Put) -> Any:
            return team, {index: _describe(share, put) for index, share in shares.items()}

        entries = [entry for share in shares.values() for entry in share.entries.values()]
        tensors = [entry.data for entry in entries if isinstance(entry, pieces.Piece)]
        self._arguments = pieces.note(pieces.Shard(optimizer, describe), tensors, pickler), team, wholes

    def __reduce__(self) -> Any:
        return _joined_state, self._arguments


def _describe(share: _Share, put: pieces.Put) -> tuple[int, int, dict[Any, tuple[str, Any]]]:
    entries = {}
    for name, entry in share.entries.items():
        if isinstance(entry, _Saved):
            entries[name] = "saved", entry.piece.describe(put)
        elif isinstance(entry, pieces.Piece):
            entries[name] = "piece", entry.describe(put)
        else:
            entries[name] = "plain", entry
    return share.start, share.length, entries


def _joined_state(key: Any, team: pieces.Team, wholes: list[Any]) -> dict[Any, Any]:
    tables = pieces.entries_of(key, team)
    state: dict[Any, Any] = collections.defaultdict(dict)
    for index, whole in enumerate(wholes):
        lengths, by_name = {}, collections.defaultdict(list)
        for holder, table in tables:
            start, length, entries = table.get(index, (0, 0, {}))
            if length:
                lengths[start] = length
                for name, (form, described) in entries.items():
                    by_name[name, form].append((holder, described))
        # A parameter that has had no gradient has no state, which must not be confused with a rank's being absent.
        if sum(lengths.values()) != math.prod(whole.shape):
            raise ValueError(pieces.MISSING)
        for (name, form), described in by_name.items():
            value = described[0][1] if form == "plain" else pieces.join(described)
            state[whole][name] = _load(value) if form == "saved" else value
    return state
