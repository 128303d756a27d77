"""transformers' `generate`: each process generates for some of the prompts."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...rank.training.tensors import parameters_of
from .. import layouts
from ..errors import Unshared
from ..preparing import CallRequest
from ..weighing import Work
from .adapting import AdaptedCell

_TRIAL_ROWS, _TRIAL_TOKENS = 4, 8
_OPERATORS_FOR_A_WEIGHT = 6
_BY_ROW = frozenset(
    [
        "bad_words_ids",
        "begin_suppress_tokens",
        "bos_token_id",
        "decoder_start_token_id",
        "disable_compile",
        "do_sample",
        "early_stopping",
        "eos_token_id",
        "forced_bos_token_id",
        "forced_eos_token_id",
        "length_penalty",
        "max_length",
        "max_new_tokens",
        "min_length",
        "min_new_tokens",
        "min_p",
        "no_repeat_ngram_size",
        "num_beams",
        "num_return_sequences",
        "pad_token_id",
        "renormalize_logits",
        "repetition_penalty",
        "suppress_tokens",
        "temperature",
        "top_k",
        "top_p",
        "typical_p",
        "use_cache",
    ]
)
"""The settings that are known to treat each row by itself. With any other, `generate` runs whole."""
_UNUSED_ALONE = ("_", "transformers_version", "assistant_", "num_assistant_", "target_lookbehind")
_ROW_INPUTS = ("inputs", "attention_mask", "token_type_ids", "inputs_embeds", "labels")


def adapt(cell: AdaptedCell, module: Any) -> None:
    cell.replace(module.GenerationMixin, "generate", functools.partial(_sharing_rows, cell))


def _sharing_rows(cell: AdaptedCell, generate: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(generate)
    def generate_shared(model: Any, *arguments: Any, **options: Any) -> Any:
        __tracebackhide__ = True
        call = functools.partial(generate, model, *arguments, **options)
        if len(arguments) > 1 or not cell.gate.is_open():
            return call()
        inputs = {**options, "inputs": arguments[0]} if arguments else options
        with torch.no_grad():
            return cell.gate.run_as_one(
                model, _work_of(model, inputs), functools.partial(_share, cell, model, inputs), call
            )

    return generate_shared


def _settings_of(model: Any, inputs: dict[str, Any]) -> dict[str, Any]:
    """The settings in force. None among the arguments turns a setting off, and in a configuration it does not."""
    configurations = (vars(config) for config in (model.generation_config, inputs.get("generation_config")) if config)
    settings = {name: value for values in configurations for name, value in values.items() if value is not None}
    others = {*_ROW_INPUTS, model.main_input_name, "generation_config"}
    return settings | {name: value for name, value in inputs.items() if name not in others}


def _setting(model: Any, inputs: dict[str, Any], name: str) -> Any:
    return _settings_of(model, inputs).get(name)


def _tensors_in(model: Any, inputs: dict[str, Any]) -> dict[str, Tensor]:
    """The inputs that have rows, by the names that the model's forward knows them under."""
    given = {name: inputs.get(name) for name in (model.main_input_name, *_ROW_INPUTS)}
    tensors = {name: value for name, value in given.items() if isinstance(value, Tensor) and value.dim()}
    return {model.main_input_name if name == "inputs" else name: tensor for name, tensor in tensors.items()}


def _work_of(model: Any, inputs: dict[str, Any]) -> Work:
    """An estimate, in which every row runs to the limit."""
    prompts = next(iter(_tensors_in(model, inputs).values()), torch.empty(1, 1))
    rows = len(prompts) * (_setting(model, inputs, "num_beams") or 1)
    length = prompts.shape[1] if prompts.dim() > 1 else 1
    steps = _setting(model, inputs, "max_new_tokens") or max(1, (_setting(model, inputs, "max_length") or 20) - length)
    weights = list(parameters_of(model))
    return Work(
        2 * sum(map(Tensor.numel, weights)) * rows * (length + steps), _OPERATORS_FOR_A_WEIGHT * len(weights) * steps
    )


def _refuse_what_joins_rows(model: Any, inputs: dict[str, Any]) -> None:
    for name, value in _settings_of(model, inputs).items():
        if isinstance(value, Tensor):
            raise Unshared(f"generate got a tensor for {name}=")
        # 1 is what leaves a penalty or a count without effect.
        is_in_force = bool(value) and not (type(value) in (int, float) and value == 1 and name != "max_time")
        is_list_of_starts = name == "decoder_start_token_id" and isinstance(value, list)
        if is_list_of_starts or (is_in_force and name not in _BY_ROW and not name.startswith(_UNUSED_ALONE)):
            raise Unshared(f"generate got {name}=, which may have to see all rows")
    if len({len(tensor) for tensor in _tensors_in(model, inputs).values()}) != 1:
        raise Unshared("not all of generate's inputs have a row for each prompt")
    # These kinds of rotary embedding follow the longest row of the batch.
    if any(kind in str(getattr(part, "rope_type", "")) for part in model.modules() for kind in ("dynamic", "longrope")):
        raise Unshared("its positions depend on the longest prompt")


def _trial_inputs(model: Any, inputs: dict[str, Any]) -> dict[str, Any]:
    """A few rows for one forward pass. Checking all of `generate` would take longer than sharing it saves."""
    tensors = {name: tensor[:_TRIAL_ROWS] for name, tensor in _tensors_in(model, inputs).items()}
    # A trainer gives `generate` its labels too.
    tensors.pop("labels", None)
    first = next(iter(tensors.values()))
    if all(tensor.shape == first.shape and tensor.dim() == 2 for tensor in tensors.values()):
        tensors = {name: tensor[:, -_TRIAL_TOKENS:] for name, tensor in tensors.items()}
    if model.config.is_encoder_decoder:
        tensors.setdefault("decoder_input_ids", first.new_zeros((len(first), 1), dtype=torch.long))
    return {**tensors, "use_cache": False}


def _share(
    cell: AdaptedCell, model: Any, inputs: dict[str, Any], request: CallRequest, work: Work
) -> tuple[Tensor, int]:
    """Returns the tokens, and over how many processes they were generated."""
    _refuse_what_joins_rows(model, inputs)
    trial = layouts.take_apart(((), _trial_inputs(model, inputs)))
    if len(trial.tensors[0]) < 2:
        raise Unshared("generate got one prompt; a batch of prompts is shared")
    tried, _ = cell.sharer.share(request._replace(arguments=trial, size=sum(map(Tensor.numel, trial.tensors))), work)
    if tried.recipe.snapshot.has_users_code or tried.recipe.verdict.written:
        raise Unshared("it has hooks or layers of your own, which may act on later tokens in ways that no check sees")
    arguments = layouts.take_apart(((), inputs, _generate_rows))
    dims: list[int | None] = [0 if tensor.dim() else None for tensor in arguments.tensors]
    call, outputs = cell.sharer.share_unchecked(request._replace(arguments=arguments), work, dims, [0, 0])
    tokens, lengths = outputs.tensors
    rows = tokens.split(lengths.tolist())
    return torch.nn.utils.rnn.pad_sequence(rows, True, _padding_of(model, inputs)), len(call.recipe.sizes)


def _generate_rows(model: Any, **inputs: Any) -> tuple[Tensor, Tensor]:
    """In a share. A share whose rows have all ended stops early, so its rows go back flat, with their lengths."""
    tokens = sys.modules["transformers.generation.utils"].GenerationMixin.generate(model, **inputs)
    return tokens.flatten(), tokens.new_full((len(tokens),), tokens.shape[1])


def _padding_of(model: Any, inputs: dict[str, Any]) -> int:
    """What `generate` puts after a row's end. Its beam search takes a pad token of 0 for none."""
    padding, ends = (_setting(model, inputs, name) for name in ("pad_token_id", "eos_token_id"))
    if ends is not None and (padding is None or (not padding and (_setting(model, inputs, "num_beams") or 1) > 1)):
        padding = torch.as_tensor(ends).flatten()[0]
    return int(padding or 0)
