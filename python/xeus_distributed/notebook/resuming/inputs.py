"""All that decides a cell's work, as digests that a later session can compare its own with."""

from __future__ import annotations

import ast
import collections
import dis
import functools
import hashlib
import itertools
import os
import pathlib
import re
from collections.abc import Iterable, Iterator, Mapping, Set
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

from IPython.core.interactiveshell import InteractiveShell

from ... import _core
from ...common.decorated import users_function_in
from ...common.installed import is_users_module
from ...common.kinds import has_class_named, instance_of
from ...common.secret_texts import secrets_of_environment
from ...resuming.state.guarded import shared_bytes_of
from ...resuming.state.kinds import Kind, Sorter
from ...transfer import frameworks, sent_generators, stored_code
from ...transfer.fingerprints import exact
from ...transfer.fingerprints.values import environment_names_in, is_passing, joined, of_buffer
from ...transfer.garbage import collection_paused
from ..text import callers
from ..text.body import Body
from . import indirect
from .bookkeeping import in_lasting_order, is_registry
from .times import Times
from .weights import Generator, Weight, generator_now, weight_of

_ARGUMENTS = "the call's arguments"
_MOST_WEIGHTS = 200
_OF_THE_SESSION = {
    "logging_dir", "run_name", "hub_token", "distributed_state", "__cached__setup_devices", "_n_gpu", "local_rank",
    "disable_tqdm", "dataloader_pin_memory",
}  # fmt: skip
"""The fields of `TrainingArguments` that transformers fills in from the time, the login or the machine."""
_OF_LAUNCHERS = (
    "model", "model_init", "args", "train_dataset", "eval_dataset", "data_collator", "compute_metrics",
    "compute_loss_func", "ref_model", "loss", "gradient_accumulation_steps", "mixed_precision",
    "max_epochs", "min_epochs", "max_steps", "accumulate_grad_batches", "gradient_clip_val", "precision",
    "limit_train_batches", "limit_val_batches", "val_check_interval", "check_val_every_n_epoch", "optimizer",
)  # fmt: skip
"""What the user gives a trainer or an accelerator. The rest of such an object belongs to its process."""


class Inputs(NamedTuple):
    """What a cell's work depends on: a digest of each input, samples of the weights, and torch's generator."""

    digests: dict[str, bytes]
    """By words for a message, such as "`rows`". Weights count by their shapes alone."""
    weights: dict[str, list[Weight]]
    generator: Generator | None
    has_trial: bool
    """Whether one of the inputs is a trial of Optuna's."""
    optional: dict[str, bytes]
    """Digests that count only if both sessions have them, since a seed or a function may be left from another cell."""
    modes: dict[str, bytes]
    """Which layers are in eval mode. They count only in another kernel, since a user evaluates after a Stop."""

    def seal(self, labels: Iterable[str], salt: str) -> bytes:
        """A digest that is too slow to try passwords with."""
        everything = joined(label.encode() + self.digests.get(label, b"") for label in sorted(labels))
        return hashlib.scrypt(everything, salt=salt.encode(), n=1 << 14, r=8, p=1, dklen=32)

    def of_arguments(self, cell: str) -> str:
        """A slow digest of a call's arguments. It is empty for a cell that no call stands behind."""
        return self.seal([_ARGUMENTS], cell).hex()[:16] if _ARGUMENTS in self.digests else ""

    def hints(self, salt: str) -> dict[str, str]:
        """Digests that are long enough to say which input differs, and too short to give a password away."""
        return _hints_at(self.digests, salt)

    def optional_hints(self, salt: str) -> dict[str, str]:
        return _hints_at(self.optional | self.modes, salt)


def _hints_at(digests: dict[str, bytes], salt: str) -> dict[str, str]:
    return {label: hashlib.sha256(salt.encode() + digest).hexdigest()[:3] for label, digest in digests.items()}


class _InputReader(exact.ExactReader):
    """Leaves out what differs between two sessions that do the same."""

    def __init__(self, left_out: set[str], times: Times, own_code: Set[str] = frozenset()) -> None:
        """`own_code` has the names of the notebook's functions and classes."""
        super().__init__(keeps_code_inside=False)
        self._left_out, self._times, self._sorter = left_out, times, Sorter()
        self._with_traces_of_use = False
        self.samples: list[Weight] = []
        self.environment: dict[str, str] = {}
        self.has_trial = False
        self._own_code = own_code
        self.named_code: set[str] = set()
        """The code that a text names, as for `globals()[name]` or a library's registry."""
        self.libraries: list[ModuleType] = []
        self.seeds: list[int] = []
        self.modes: list[bool] = []

    def _add_global(self, home: dict[str, Any], name: str) -> None:
        if home.get("__name__") != "__main__" or name not in self._left_out:
            super()._add_global(home, name)

    def add_names(self, home: dict[str, Any], names: Iterable[str], modules: Iterable[str]) -> None:
        for name in filter(home.__contains__, sorted(names)):
            self._add_global(home, name)
        for module in sorted(modules):
            self._add_imported(module, "")

    def read(self, value: Any) -> bytes:
        if type(value) is str and (name := value.partition("(")[0]) in self._own_code:
            self.named_code.add(name)
        return super().read(self._times.without_time(value))

    def _of_code(self, code: CodeType) -> list[bytes]:
        self.named_code |= self._own_code & {text.partition("(")[0] for text in code.co_consts if type(text) is str}
        return super()._of_code(code)

    def _of_module(self, module: ModuleType) -> list[bytes]:
        if not is_users_module(module.__name__):
            self.libraries.append(module)
        return super()._of_module(module)

    def _environment_of(self, code: CodeType) -> list[str | None]:
        """Makes each variable an input of its own. One that the code only sets is none, and a key may be renewed."""
        steps = itertools.pairwise(dis.get_instructions(code)) if (names := environment_names_in(code)) else ()
        loaded = [step.argval for step, then in steps if then.opname != "STORE_SUBSCR"]
        found = {name: os.environ[name] for name in names if name in os.environ and name in loaded}
        secrets = secrets_of_environment() if found else ()
        self.environment.update((name, text) for name, text in found.items() if text not in secrets)
        return []

    def _parts_of(self, value: Any) -> Iterable[bytes]:
        self.has_trial |= instance_of(value, "optuna.trial", "Trial")
        if instance_of(value, "torch.nn", "Module"):
            self.modes.append(bool(vars(value).get("training")))
        if issubclass(type(value), pathlib.PurePath):
            return [self.read(str(value))]
        if instance_of(value, "numpy", "memmap") and value.flags.writeable:
            # The training may write to it, and a resume point holds or checks its numbers.
            return [self.read([value.shape, str(value.dtype)])]
        if has_class_named(value, "KerasSaveable"):
            # Keras numbers its names in the order in which the whole process has made layers.
            configs = [owner.get_config() for owner in (value, getattr(value, "optimizer", None)) if owner is not None]
            return [self.read(re.sub(r"_\d+\b|'shared_object_id': \d+", "", repr(configs)))]
        if issubclass(type(value), frameworks.launcher_classes()):
            settings = self._settings_of_launcher(value).items()
            named = ((f"the {type(value).__name__}'s `{name}`", part) for name, part in settings if part is not None)
            return [self.read(type(value)), *(self._add(label, value, part) for label, part in named)]
        if instance_of(value, "datasets.arrow_dataset", "Dataset"):
            tables = [table for table in (value.data, value._indices) if table is not None]
            chunks = (chunk for table in tables for column in table.columns for chunk in column.chunks)
            parts = (
                part for chunk in chunks for part in (b"%d %d" % (chunk.offset, len(chunk)), *chunk.buffers()) if part
            )
            return [self.read([value.column_names, value.format]), *map(of_buffer, parts)]
        if sent_generators.is_generator(value):
            self.seeds += [seed] if (seed := indirect.typed_seed_of(value)) is not None else []
            return []
        if instance_of(value, "numpy.random", "Generator"):
            self.read(value.bit_generator)
        if (
            self._sorter.is_machinery(value)
            or issubclass(type(value), InteractiveShell)
            or instance_of(value, "torch.utils.hooks", "RemovableHandle")
        ):
            return []
        if self._sorter.kind_of(value) is Kind.BULK:
            if (shared := shared_bytes_of(value)) is not None:
                return [of_buffer(shared)]
            if type(compiled := getattr(value, "__wrapped__", None)) is FunctionType:
                # numba's and JAX's wrappers hold what they have compiled so far, and a random name.
                return [self.read(compiled)]
        if type(value) is collections.OrderedDict and value and all(type(key) is int for key in value):
            # torch numbers hooks in the order in which the whole process has registered them.
            return [self.read(list(value.values()))]
        return super()._parts_of(value)

    def _of_unpicklable(self, value: Any) -> Any:
        """A library's handle, such as h5py's, holds its process's addresses. The file behind it is compared apart."""
        kind, arguments, state = super()._of_unpicklable(value)
        compiled = {name for name, part in state.items() if hasattr(type(part), "__reduce_cython__")}
        if not compiled or self._sorter.is_users_class(type(value)):
            return kind, arguments, state
        description = re.sub(r"0x[0-9a-f]+", "", repr(value))
        return kind, (description,), {name: part for name, part in state.items() if name not in compiled}

    def _settings_of_launcher(self, launcher: Any) -> dict[str, Any]:
        callbacks = getattr(getattr(launcher, "callback_handler", launcher), "callbacks", [])
        users = [callback for callback in callbacks if self._sorter.is_users_class(type(callback))]
        return {"callbacks": users, **{name: getattr(launcher, name, None) for name in _OF_LAUNCHERS}}

    def _lasting_state(self, value: Any, state: dict[Any, Any]) -> dict[Any, Any]:
        passing = _OF_THE_SESSION if has_class_named(value, "TrainingArguments") else set()
        if has_class_named(value, "Callback") and not self._sorter.is_users_class(type(value)):
            # Lightning's callbacks keep readings of the clock.
            passing = {name for name, part in state.items() if name.startswith("_") and type(part) is float}
        return {
            name: in_lasting_order(value, name, part)
            for name, part in super()._lasting_state(value, state).items()
            if name not in passing and not is_passing(str(name))
        }

    def _of_mapping(self, mapping: Mapping[Any, Any]) -> list[bytes]:
        return list(map(self.read, list(mapping.values()))) if is_registry(mapping) else super()._of_mapping(mapping)

    def _of_tensor(self, tensor: Any) -> list[bytes]:
        if not (self._is_in_model or tensor.requires_grad or instance_of(tensor, "torch.nn", "Parameter")):
            return super()._of_tensor(tensor)
        if not (tensor.is_meta or tensor.is_sparse or tensor.is_complex()):
            self.samples.append(weight_of(tensor))
        hooks = indirect.users_hooks_on(tensor)
        return [self.read([tuple(tensor.size()), str(tensor.dtype), tensor.requires_grad, *hooks])]


def text_of(body: Body) -> str:
    """The cell without its comments and its layout."""
    return ast.unparse(body.tree)


def read(values: dict[str, Any], body: Body, options: _core.Options, more: Mapping[str, Any], times: Times) -> Inputs:
    """A name that the cell may assign before it reads it is left out, since only some sessions have a value for it."""
    usage = body.usage
    left_out = (usage.stored | usage.stored_by_functions | {options.item_name}) - usage.required
    own_code = {name for name, value in values.items() if _is_own_code(value)} - left_out
    reader = _InputReader(left_out, times, own_code)
    reader.attributes |= usage.attributes
    reader.add_names(values, {*usage.reads, *usage.of_functions, *options.push}, body.all_imports)
    labelled = {**_settings(options), **more, **_of_call(callers.variables_for(usage, options.push))}
    reader.inputs += (exact.Input(label, value) for label, value in labelled.items())
    digests, weights = collections.defaultdict[str, bytes](bytes), collections.defaultdict[str, list[Weight]](list)
    seeds, modes = collections.defaultdict[str, list[int]](list), collections.defaultdict[str, bytes](bytes)
    with collection_paused():
        # Reading one input may add others.
        for label, value in itertools.chain(reader.inputs, _patches_for(reader)):
            digests[label] += reader.digest_of(value).contents
            weights[label] += reader.samples[:: len(reader.samples) // _MOST_WEIGHTS + 1]
            seeds[f"the seed in {label}"] += reader.seeds
            modes[f"which layers of {label} are in eval mode"] += bytes(reader.modes)
            reader.samples, reader.seeds, reader.modes = [], [], []
        reader.read(compile(body.tree, "", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True))
    optional = {label: reader.read(found) for label, found in seeds.items() if found}
    optional.update((label, reader.read(seed)) for label, seed in indirect.typed_global_seeds().items())
    for name in sorted(reader.named_code):
        optional[f"{exact.CODE}`{name}`"] = _digest_of_code(values[name], _InputReader(left_out, times))
    for name, text in reader.environment.items():
        digests[f"the environment variable {name}"] = reader.read(text)
    digests["which environment variables are set"] = reader.read(sorted(reader.environment))
    sampled = {label: samples for label, samples in weights.items() if samples}
    of_models = {label: found for label, found in modes.items() if found}
    return Inputs(dict(digests), sampled, generator_now(), reader.has_trial, optional, of_models)


def _is_own_code(value: Any) -> bool:
    return issubclass(type(value), FunctionType | type) and indirect.is_users_code(value)


def _patches_for(reader: _InputReader) -> Iterator[exact.Input]:
    """For when all other inputs have been read, since their code names the places."""
    patches, known = dict(indirect.patches_in(reader.libraries, reader.attributes)), len(reader.inputs)
    yield exact.Input("which of the libraries' functions are replaced", sorted(patches))
    reader.inputs += (exact.Input(f"`{place}`", patch) for place, patch in patches.items())
    yield from itertools.islice(reader.inputs, known, None)


def _digest_of_code(code: Any, reader: _InputReader) -> bytes:
    """Leaves out the variables that it reads, since the cell may never call it."""
    reader.inputs.append(exact.Input("", code))
    return joined(
        reader.digest_of(value).contents
        for label, value in reader.inputs
        if not label.startswith("`") or _is_own_code(value)
    )


def _of_call(variables: dict[str, Any]) -> dict[str, Any]:
    """`variables` has the call of a `@distributed` function, or what the cell reads of a function that runs it."""
    match [*variables.values()]:
        case []:
            return {}
        case [functools.partial() as call]:
            function = users_function_in(call.func)
            return {"the function": function, _ARGUMENTS: [call.args, sorted(call.keywords.items())]}
    return {_ARGUMENTS: sorted(variables.items())}


def _settings(options: _core.Options) -> dict[str, Any]:
    return {
        "Python's version": stored_code.PYTHON,
        "split=": bool(options.split),
        "args=": options.args,
        "env=": sorted(options.env.items()),
        "accelerate=": options.accelerate,
    }
