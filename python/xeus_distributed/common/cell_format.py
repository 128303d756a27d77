"""What the notebook and its ranks tell each other about a cell. The core passes the texts on without reading them."""

import json
import os
import time
from typing import Any, Literal, NotRequired, TypedDict

PREDEFINED = ("rank", "local_rank", "world_size")
ITEMS = "<items>"
"""The parcel's name for a sweep's items."""
SETUPS = "<setup>"
"""The parcel's name for the point where the set-ups run: after what they read, and before all else."""
POST_MORTEM = "__import__('importlib').import_module('xeus_distributed.rank.diagnosis.failed_frames').reopen()"
"""The cell that `%distributed debug` runs."""
CALL_LABEL = "the call of "
"""The start of a cell's label, where the cell stands for a call of a `@distributed` function."""
MERGES = "<merges>"
"""The parcel's name for what the notebook changed inside values that a group's ranks have."""


class ModuleChanges(TypedDict):
    """What a rank is told about the notebook's changes to modules. The edits themselves are in the parcel."""

    undone: list[str]
    earlier: list[tuple[list[str], str]]
    """Modules of the user's or a set-up, with the pickled edits under which the notebook ran that code."""
    plugins: dict[str, list[str]]
    """The modules whose import changes other modules, with those modules."""


CONDITIONS_VARIABLE = "XEUS_DISTRIBUTED_IMPORT_"


class ImportConditions(TypedDict):
    """How things stood as the notebook imported a module, where that differs from now."""

    module: str
    variables: dict[str, tuple[str | None, str | None]]
    """The environment variables that the module read, with their values then and now."""
    generators: str
    settings: list[tuple[str, str, Any]]
    """Other modules' globals that it may have read, each as the module, the name and the value."""
    arguments: list[str] | None
    directory: str
    """With `arguments`, the working directory and `sys.argv` that one of the user's modules met, where they matter."""


class Libraries(TypedDict):
    """What a rank needs to give its libraries the notebook's state: imports, settings, edits and set-ups."""

    imports: list[str]
    may_import: bool
    leading_imports: list[str]
    overridden_variables: list[str]
    import_conditions: list[ImportConditions]
    digest_of_edits: str
    state: list[tuple[str, str, bool, str]]
    module_changes: ModuleChanges | None
    setups: list[dict[str, Any]]
    shared_with: dict[str, tuple[str, str]]
    needs_shell: bool


class Group(TypedDict):
    """What a group's ranks are told about the notebook's changes since their last cell."""

    changes: dict[str, Any]
    process_group_lost: bool
    rebound: list[str]
    newer: list[str]
    """The names that arrive even where a rank has assigned them, since the notebook did so later."""
    moved: list[str]
    deleted: list[str]
    replaces_classes: bool


class WorkNotes(TypedDict):
    """What is stored with a run that has `resume=on`, so that a later cell can tell whether it does the same work."""

    work: str
    """A random name, which every run that goes on with the work has too. It salts the digests."""
    began_at: float
    cell: str
    arguments: str
    """A call with other arguments is other work, such as the next fold, and no change to this work."""
    caller: str
    """A few bits of the digest of the cell that made the call, since two cells may make the same one."""
    store: str
    session: float
    """Is the same for the runs of one kernel."""
    seal: str
    """A slow digest of all the inputs."""
    hints: dict[str, str]
    """A few bits of each input's digest."""
    optional_hints: dict[str, str]
    """The same for the inputs that count only if both sessions have them."""
    weights: dict[str, list[Any]]
    generator: Any
    """Both are as in `notebook/resuming/weights.py`."""


class Resuming(TypedDict):
    """What the process that trains is told about `resume=on` and `stop_after=`."""

    work: str
    """Empty if the cell takes no resume points."""
    key: str
    """For the digests of the cell's maps. It follows from the inputs, and is never stored."""
    earlier_store: str
    """A read-only store that may have earlier runs."""
    is_always: bool
    why_anew: str
    how_to_start_again: str
    minutes: float | None
    deadline: float | None
    session_began_at: float
    """When the kernel came to its first such cell."""


class RunNotes(TypedDict):
    """What is stored with a run, so that any later notebook can list it and recover it."""

    id: str
    folder: str
    label: str
    options: dict[str, str]
    inputs: dict[str, str]
    """The small values that the cell read, as text."""
    settings: NotRequired[dict[str, str]]
    """The fields of its configurations and the arguments of its call, as text."""
    gather: list[str]
    pull: list[str]
    text: NotRequired[str]
    """The cell's text. Ranks have it anyway, so it is added only as the notes are stored."""
    trials: int
    """0 unless the run is a sweep."""
    resume: NotRequired[WorkNotes]
    after_partial: NotRequired[str]
    """A digest of the cell, if it ran with `resume=on` on results that `stop_after=` had left partial."""


class RunPlace(TypedDict):
    """Where a run is stored, and the notes that are stored with it."""

    store: str
    """The notebook's store. It is empty if the notebook has none."""
    is_default_store: bool
    store_limit: int | None
    name: str
    notes: RunNotes


class ForPacking(TypedDict):
    """What is needed of a cell to pack its results or a save."""

    kind: Literal["ordinary", "background", "inner"]
    directory: str
    assigned: list[str]
    pull: list[str]
    gather: list[str]
    loans: list[int]
    """The keys of the storages that the notebook still has as it sent them."""
    gpus_of_pulled: dict[str, int]
    """The GPU on which the notebook has each pulled name that it has on one."""
    notebook_names: list[str]


class Description(Libraries, ForPacking):
    """All that a rank is told about a cell, besides its text and its data."""

    serial: int
    label: str
    file: str
    flags: int
    shows_value: bool
    is_timed: bool
    token: str
    init: str
    push: list[str]
    expressions: dict[str, str]
    """By name, what the rank assigns to the pulled and gathered names that are written as expressions."""
    linked: list[str]
    needed_by_pulled: list[str]
    """What a rank keeps past its clean-up, so that it can stand in for the rank that owes the pulled names."""
    item_name: str
    reads_item: bool
    is_call: bool
    given_variables: list[str]
    """The names in `env=`."""
    verify: bool
    profile: bool
    debug: bool
    has_widgets: bool
    colab_secrets: dict[str, str] | None
    """None unless the notebook is Colab's."""
    first_packages: list[str]
    """The installed packages that a fresh rank imports before any of the user's code."""
    debugger_requests: list[dict[str, Any]]
    """The debugger requests that set the front end's breakpoints. Empty if the cell has no breakpoint."""
    group: Group | None
    run: RunPlace | None
    resuming: Resuming | None
    grace: float
    autosaves: bool
    moves_generators: bool
    """False if the notebook's generators stay as they are, as in a sweep."""


class Notes(TypedDict):
    """What a rank tells the notebook as a cell ends."""

    generators: str
    """From rank 0: the pickled states of the generators that have moved on."""
    group: "GroupNotes | None"
    unsaved: list[str]
    """The variables that the rank trained too briefly to save them, and that nothing pulled."""
    launchers: list[str]
    """The variables that hold a `Trainer` or the like, which cannot be pulled."""
    is_partial: bool
    """Whether `stop_after=` has ended the training."""


class GroupNotes(TypedDict):
    """What the notebook has to know of a rank to serve its group's next cell."""

    loaded: bool
    names: list[str]
    assigned: list[str]
    assigned_now: list[str]
    plain: list[str]
    lost_objects: list[tuple[Any, ...]]
    classes: list[str] | None
    collectives: dict[str, int] | None
    advice: list[str]


def new_run_notes(label: str) -> RunNotes:
    run_id = f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(2).hex()}"
    return RunNotes(id=run_id, folder=os.getcwd(), label=label, options={}, inputs={}, gather=[], pull=[], trials=0)


def notes_as_text(notes: RunNotes, cell_text: str, **more: Any) -> str:
    return json.dumps({**more, "run": {**notes, "text": cell_text}})


def package_for(init: str) -> str:
    """The package whose runtime this value of `init=` starts."""
    return {"jax": "jax", "xla": "torch_xla"}.get(init, "torch")


PARTIAL = "partial"
"""The list, in a run's folder, of the ranks that `stop_after=` has ended."""
BOOKKEEPING = ". bookkeeping>"
"""Ends the name of the edit that holds what a library has made for itself in one module."""


def is_edit(name: str) -> bool:
    """Whether this name in a parcel is that of an edit to a module, as `<config.LR. 5f3a>` is."""
    return name.startswith("<") and ("." in name or "[" in name)
