"""cloudpickle, changed so that a notebook's code shares one set of globals wherever it arrives."""

from __future__ import annotations

import enum
import io
import pickle
import random
import sys
from collections.abc import Callable, Sequence
from importlib import import_module
from types import BuiltinFunctionType, CellType, CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle

from ..common import notices
from ..common.installed import is_installed_file
from . import (
    classes,
    containers,
    frameworks,
    graph,
    instances,
    made_up,
    nested,
    rebuild,
    sent_generators,
    sources,
    standard,
    stored_names,
)
from .computed import LOOKING_UP
from .garbage import collection_paused
from .loans.lending import Loans
from .names import names_in
from .regions import Later, Region, SharedBlocks
from .way_back import WayBack

_PLAIN_WAY_BACK = WayBack()
_KEPT_WHOLE = ("torch.Tensor", "torch.UntypedStorage", "torch.nn.Module", "torch.optim.Optimizer")
_REBUILD_HOOKS = (
    "__setstate__",
    "__reduce__",
    "__reduce_ex__",
    "__new__",
    "__getattr__",
    "__setattr__",
    "__setitem__",
)
_FUNCTION_ATTRIBUTES = (
    "__name__", "__qualname__", "__module__", "__doc__", "__defaults__", "__kwdefaults__", "__dict__",
    "__annotate__" if sys.version_info >= (3, 14) else "__annotations__",
)  # fmt: skip


class Findings:
    """What a pickled value relies on, and does not hold."""

    def __init__(self) -> None:
        self.needs: dict[str, None] = {}
        """Globals that the value's functions read."""
        self.aliases: dict[str, None] = {}
        """The global names of the value's classes and functions, which ordinary pickle and `torch.save` look up."""
        self.annotations: dict[str, None] = {}
        self.attributes: set[str] = set()
        self.modules: dict[str, None] = {}
        self.sources: dict[str, sources.Source] = {}
        self.classes: list[type] = []
        self.mentioned: set[str] = set()
        """Words that the value's code may look up as globals, through `eval` and the like."""
        self.texts: set[str] = set()
        """The texts in the value's code."""
        self.stores: set[str] = set()
        """The globals that the value's code assigns."""
        self.imports: set[str] = set()
        """The modules that the value's code imports as it runs."""
        self.computed: set[str] = set()
        """The start of each name that the value's code may look up by a computed text, as in `Usage.computed`."""
        self.library_classes: set[type] = set()
        self.size = 0
        """The value's rough size in bytes. Only a scan counts it."""
        self.regions: list[Region] = []
        self.bases: list[Any] = []
        """The arrays that the value's arrays are views of."""
        self.storages: set[int] = set()
        """The ids of the storages of the value's tensors."""
        self.has_parameters = False
        self.gpu_of_tensors: int | None = None
        """The GPU of the first of the value's tensors that is on one."""
        self.gpus: dict[int, int | None] = {}
        """The GPUs that the value's device objects name, by the object's id."""
        self.shards: list[Any] = []
        """The value's sharded tensors, in the order of pickling."""
        self.left_out: dict[int, tuple[Any, Exception]] = {}
        """By id, the parts that arrive as None, each with why it cannot be pickled."""
        self.modules_and_optimizers: set[int] = set()
        """The ids of the value's torch modules and optimizers."""
        self.generators: list[Any] = []
        """The value's random generators."""
        self.has_bytecode = False
        self.runs_on_arrival = False
        """Whether rebuilding the value runs its own code, before the receiver can have assigned any global."""


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles values for another process, and notes in `findings` what they rely on.

    Functions of `__main__` go without their globals, so the caller has to send `findings.needs` along.
    """

    def __init__(
        self,
        file: Any,
        buffer_callback: Callable[[pickle.PickleBuffer], Any] | None = None,
        *,
        to_notebook: bool = False,
        way_back: WayBack | None = None,
        scanned: Sequence[Findings] = (),
        loans: Loans | None = None,
        generators: sent_generators.SentGenerators | None = None,
    ) -> None:
        super().__init__(file, protocol=5, buffer_callback=buffer_callback)
        self.findings = Findings()
        self.to_notebook = to_notebook
        self.way_back = way_back or _PLAIN_WAY_BACK
        self.put_off: dict[int, Later] | None = None
        """If set, collects memory that is fetched only as it is written, by the id of the buffer in its place."""
        self.scanned = scanned
        """What the scans found in each of the values that this pickler will pickle together."""
        self.shared_blocks = SharedBlocks(region for found in scanned for region in found.regions)
        self.loans = loans
        """If set, the receiver is told where each storage came from."""
        self.generators = generators
        """If set, the receiver is a rank, and this collects the random generators that go to it."""
        self.for_digest = False
        self.for_group = False
        """Whether a later cell's values will be linked to the values in this pickle."""
        self.only_findings = isinstance(file, Discard)
        """Whether the bytes are thrown away, so that data need not be fetched or copied."""
        self._is_trying = False
        self.memo_of_reducers: dict[Any, Any] = {}
        self.boxes: dict[int, list[Any]] = {}
        """By id, for each object that goes as part of another: a list that holds only that object, once rebuilt."""
        self._namespace = rebuild.main_namespace()
        self._reducers = frameworks.reducers()
        self._by_type = frameworks.reducers_by_type()
        self._launcher_classes = frameworks.launcher_classes()
        self._singletons = standard.singletons()
        self._training_classes = (*graph.module_classes(), *graph.optimizer_classes()) if to_notebook else ()
        self._kept_whole = graph.classes_named(*_KEPT_WHOLE) if self.way_back.leaves_out_parts else ()
        self.channels: list[Any] | None = None
        """If set, collects queues, pipes and shared values, which only multiprocessing's pickler can send."""
        if self.way_back.referred:
            self.persistent_id = _persistent_id_for(self.way_back.referred)

    def dump(self, value: Any) -> None:
        with collection_paused(), nested.reduced_by(self._reduce_nested):
            super().dump(value)

    def _reduce_nested(self, value: Any) -> Any:
        kind = type(value)
        is_notebooks = value.__globals__ is self._namespace if kind is FunctionType else kind is CellType
        is_notebooks |= issubclass(kind, type) and value.__module__ == "__main__"
        return Pickler.reducer_override(self, value) if is_notebooks else self._reduce_own_code(value)

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if not self.way_back.leaves_out_parts or issubclass(kind, self._kept_whole):
            return self._reduce(value)
        try:
            reduced = self._reduce(value)
            if reduced is NotImplemented and not issubclass(kind, type | FunctionType):
                # pickle would take these two ways next, where a failure can no longer be caught.
                reduce = self.dispatch_table.get(kind)
                reduced = reduce(value) if reduce else value.__reduce_ex__(5)
        except RecursionError:
            raise
        except Exception as error:
            # A part's own pickling may raise anything. It arrives as None, and the findings keep the reason.
            self.findings.left_out[id(value)] = value, error.with_traceback(None)
            return type(None), ()
        return reduced

    def _reduce(self, value: Any) -> Any:
        kind = type(value)
        if issubclass(kind, self._training_classes):
            self.findings.modules_and_optimizers.add(id(value))
        if kind in self._by_type and (reduced := self._by_type[kind](value, self)) is not NotImplemented:
            return reduced
        if kind is FunctionType and value.__globals__ is self._namespace:
            return self._reduce_function(value)
        if (reduced := self._reduce_own_code(value)) is not NotImplemented:
            return reduced
        self.findings.has_bytecode |= kind is CodeType
        if kind is CellType:
            return self._reduce_cell(value)
        if id(value) in self._singletons:
            self.findings.modules[self._singletons[id(value)].place[0]] = None
            return self._singletons[id(value)].__reduce__()
        if (reduced := standard.reduce(value)) is not NotImplemented:
            return reduced
        if issubclass(kind, random.Random):
            return sent_generators.reduce(value, self)
        if kind.__module__.startswith("multiprocessing.") and not kind.__module__.endswith(("context", "managers")):
            return self._reduce_channel(value)
        if issubclass(kind, ModuleType):
            return self._reduce_module(value)
        if kind is io.TextIOWrapper:
            # cloudpickle would send the whole file's text in its place.
            raise pickle.PicklingError("an open or closed file cannot be pickled")
        if issubclass(kind, self._launcher_classes):
            frameworks.refuse_launcher_object(value)
        for reduce in self._reducers:
            if (reduced := reduce(value, self)) is not NotImplemented:
                return reduced
        for reduce_instance in (containers.reduce, instances.reduce):
            if (reduced := reduce_instance(value)) is not NotImplemented:
                return reduced
        reduced = nested.plain_reducer(self, value)
        if issubclass(kind, type) and reduced is not NotImplemented and len(reduced) == 6:
            return self._reduce_class(value, reduced)
        if issubclass(kind, type) and reduced is not NotImplemented and value.__module__ == "__main__":
            notices.say("this version of cloudpickle takes classes apart differently, so they come back as copies")
        if kind is FunctionType and reduced is not NotImplemented:
            return self._reduce_library_function(value) or reduced
        if reduced is NotImplemented and issubclass(kind, type | FunctionType | BuiltinFunctionType):
            self.findings.modules[value.__module__ or "builtins"] = None
            if issubclass(kind, type):
                self.findings.library_classes.add(value)
        return reduced

    def _reduce_own_code(self, value: Any) -> Any:
        is_ours = self.to_notebook and (type(value) is FunctionType or type(value) is type)
        return stored_names.reduce(value) if is_ours else NotImplemented

    def _is_going_home(self, code: Any) -> bool:
        """Whether the receiver is the one who sent us this function or class, and still has it."""
        return self.to_notebook and not self.way_back.outlives_notebook and code in rebuild.received

    def buffer_for(self, later: Later) -> Any:
        """A buffer that pickles as `later`'s memory.

        With `put_off` it is a placeholder, so that the writer can fetch one such copy at a time.
        """
        if self.put_off is None:
            return pickle.PickleBuffer(later.fetch())
        buffer = pickle.PickleBuffer(bytearray(1))
        self.put_off[id(buffer)] = later
        return buffer

    def note_box(self, part: Any, box: list[Any]) -> None:
        self.boxes[id(part)] = box

    def knows_anything(self) -> bool:
        """Whether the receiver has any object from an earlier pickle, as a group's ranks may."""
        return False

    def is_a_global(self, value: Any) -> bool:
        if "globals" not in self.memo_of_reducers:
            self.memo_of_reducers["globals"] = set(map(id, self._namespace.values()))
        return id(value) in self.memo_of_reducers["globals"]

    def is_known(self, value: Any) -> bool:
        """Whether the receiver has the object already."""
        return False

    def can_send(self, part: Any, what: str, is_hook: bool) -> bool:
        """Whether a part that its owner's pickling leaves out can go. If not, a notice says that it stays behind.

        Ranks would train differently without a hook, so a hook always has to go to them.
        """
        if (
            (is_hook and not self.to_notebook)
            or self._is_trying
            or isinstance(part, str | int | float)
            or (isinstance(part, dict) and not part)
        ):
            return True
        trial = Pickler(Discard(), lambda buffer: False, to_notebook=self.to_notebook, way_back=self.way_back)
        trial._is_trying = True
        try:
            trial.dump(part)
        except Exception as error:
            notices.say(f"{what} stays behind, since it cannot be pickled ({type(error).__name__}: {error})")
            return False
        return True

    def _reduce_library_function(self, function: FunctionType) -> Any:
        """A module's closure or lambda goes on using that module's globals, not a copy of them."""
        name, file = function.__globals__.get("__name__", ""), function.__globals__.get("__file__") or ""
        is_imported = getattr(function.__globals__.get("__spec__"), "name", None) == name
        if (
            getattr(sys.modules.get(name), "__dict__", None) is not function.__globals__
            or not (is_installed_file(file) or (file and is_imported and not self.to_notebook))
            or name.partition(".")[0] in cloudpickle.list_registry_pickle_by_value()
        ):
            return None
        self.findings.modules[name] = None
        attributes = {name: getattr(function, name) for name in _FUNCTION_ATTRIBUTES}
        arguments = function.__code__, function.__closure__, name
        return rebuild.make_library_function, arguments, attributes, None, None, rebuild.fill_attributes

    def _note_code(
        self, value: Any, source: sources.Source | None, name: str, line: int | None
    ) -> sources.Source | None:
        """Notes a function's or class's global name, annotations and cell. Returns the source to pickle with it."""
        if lookup(sys.modules["__main__"], value.__qualname__) is value:
            self.findings.aliases[value.__qualname__.partition(".")[0]] = None
        if source is None:
            return None
        self.findings.annotations.update(dict.fromkeys(sources.annotations_of(source, name, line)))
        # Each cell has one `Source` object, so that the pickle holds its text once.
        sent_source = sources.without_data(source) if self.to_notebook else source
        return self.findings.sources.setdefault(source.filename, sent_source)

    def _reduce_function(self, function: FunctionType) -> Any:
        code = function.__code__
        source = self._note_code(function, sources.find(code.co_filename), code.co_name, code.co_firstlineno)
        if not self._is_going_home(function):
            names = names_in(code)
            self.findings.needs.update(dict.fromkeys(names.now + names.later))
            self.findings.attributes |= names.attributes
            self.findings.mentioned |= names.mentioned
            self.findings.texts |= names.texts
            self.findings.stores |= names.stores
            self.findings.imports |= names.imports
            if not LOOKING_UP.isdisjoint(names.attributes):
                self.findings.computed.update(sources.computed_by(source, code.co_name, code.co_firstlineno))
        attributes = {name: getattr(function, name) for name in _FUNCTION_ATTRIBUTES}
        return (
            rebuild.make_function,
            (code, code.co_filename, function.__closure__, source),
            attributes,
            None,
            None,
            rebuild.fill_attributes,
        )

    @staticmethod
    def _reduce_cell(cell: CellType) -> Any:
        """A closure cell is filled after it is made, so that closures can share a variable and refer to themselves."""
        try:
            return rebuild.make_cell, (), (cell.cell_contents,), None, None, rebuild.fill_cell
        except ValueError:
            return rebuild.make_cell, ()

    def _reduce_channel(self, channel: Any) -> Any:
        if self.channels is None:
            raise pickle.PicklingError("multiprocessing's objects can only be given to a process as it starts")
        self.channels.append(channel)
        return rebuild.channel, (len(self.channels) - 1,)

    def _reduce_module(self, module: ModuleType) -> Any:
        if sys.modules.get(module.__name__) is not module:
            return NotImplemented
        if (reduced := made_up.reduce(module)) is not NotImplemented:
            return reduced
        self.findings.modules[module.__name__] = None
        # cloudpickle knows only plain modules, and lazy packages such as transformers are of a subclass.
        if type(module) is ModuleType and module.__name__ != "__main__":
            return NotImplemented
        return import_module, (module.__name__,)

    def _reduce_class(self, cls: Any, reduced: tuple[Any, ...]) -> Any:
        make, arguments, contents, _, _, fill = reduced
        token = rebuild.tokens.get(cls)
        if token is not None and self._is_going_home(cls) and not self.way_back.carries_classes:
            return rebuild.own_class, (token,)
        source = self._note_code(cls, sources.find_class(cls), cls.__name__, None)
        token = rebuild.token_of(cls, is_global=lookup(sys.modules["__main__"], cls.__qualname__) is cls)
        self.findings.classes.append(cls)
        self.findings.runs_on_arrival |= any(name in vars(cls) for name in _REBUILD_HOOKS) or isinstance(
            vars(cls).get("__hash__"), FunctionType
        )
        contents = classes.contents_of(cls, contents[0]), contents[1]
        make, arguments = classes.skeleton_of(cls, make, arguments)
        members = cls.__members__.items() if issubclass(cls, enum.Enum) else ()
        extras = {
            name: (member.value, {key: item for key, item in vars(member).items() if not key.endswith("_")})
            for name, member in members
        }
        return (
            rebuild.make_class,
            (token, make, arguments, source),
            (fill, contents, cls.__qualname__, extras),
            None,
            None,
            rebuild.fill_class,
        )


def _persistent_id_for(referred: dict[int | str, int]) -> Any:
    return lambda value: referred.get(value if type(value) is str else id(value))


def lookup(owner: Any, qualified_name: str) -> Any:
    for part in qualified_name.split("."):
        owner = getattr(owner, part, None)
    return owner


class Discard:
    """A file for pickling that only wants the findings."""

    def write(self, data: Any) -> None:
        pass
