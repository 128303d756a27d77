"""What a parcel says about its values, which can be read without loading them."""

from __future__ import annotations

from typing import Any, NamedTuple

Step = tuple[str, Any]
"""One step into a value: how `paths.follow` takes it, and the attribute's name or the item's key."""
Path = tuple[str, tuple[Step, ...]]
"""A variable's name, and the steps from its value to some part of that."""
Reference = tuple[str, tuple[str | Path, ...], bytes | None]
"""A value that a save does not hold: what to call it, its pieces, and its fingerprint. A large value has one piece,
which is a path in the notebook. A text has no fingerprint, and is joined from paths and texts."""

WEIGHTS = "<weights>"
"""A save's name for each model's bare tensors, by the model's path. They outlast a model that cannot be rebuilt."""


class Header(NamedTuple):
    """All that a parcel says about its values.

    It is stored as a dictionary of the fields that differ from their defaults, so no default may ever change.
    """

    entry: str = ""
    """The text of the catalogue's entry, in what a rank hands over."""
    wanted: list[str] = []
    linked: list[str] = []
    """The names that came along with the wanted ones. Any other name is bound only where the notebook lacks it."""
    ties: list[list[str]] | None = None
    """The groups of names that share tensors. Without them, all the linked names go with every wanted one."""
    of_functions: list[str] = []
    """The names that were no globals, and so must not replace one."""
    rebound: list[str] = []
    """The small names that the cell assigned, and that may therefore hold one rank's share of some data."""
    state_dicts: list[str] = []
    """The names whose values could not be pickled, and stand for them as state dicts."""
    lacks_frozen: dict[str, dict[str, int]] = {}
    """The names whose models lack frozen weights, with the digests of those weights that do not carry their own."""
    references: list[Reference] = []
    generators: dict[str, Any] = {}
    """By module, the states of the global generators that were seeded."""
    shards: dict[Any, Any] = {}

    imports: list[str] = []
    modules: dict[str, Any] = {}
    """The modules that only the rank could import, as `carried_modules.describe` gives them."""
    clashes: list[str] = []
    """The globals that the values' code reads, and for which the notebook may have another value than the rank."""
    is_for_its_notebook: bool = False
    python: str | None = None
    classes: dict[str, tuple[str, str | None]] = {}
    """By token, each class's name and the digest of its definition."""
    constants: dict[str, dict[str, str]] = {}
    has_digests_of_code: bool = False
    """Formats 1 and 2 have the definitions and constants as texts."""
    has_stored_names: bool = False
    extra_spans: list[tuple[int, int]] = []

    items: list[int] = []
    """Where each of a sweep's items starts among the extra buffers."""
    has_known_containers: bool = False
    holds: dict[str, list[str]] = {}
    """For an inner cell: by name, the notebook's models and optimizers that the value holds a part of."""
    in_modules: dict[str, tuple[str, str]] = {}
    """For an inner cell: by name, the user's module and its attribute that is the same object as the value."""

    reason: str = ""
    step: int = 0
    index_of_save: str = ""
    paths: dict[str, str] = {}
    """Only format 2 has these four. With an `index_of_save`, the parcel just tells of a save."""

    def as_stored(self) -> dict[str, Any]:
        return {name: value for name, value in self._asdict().items() if value != self._field_defaults[name]}

    @classmethod
    def from_stored(cls, stored: dict[str, Any]) -> Header:
        stored = {**stored, "index_of_save": stored.get("index", "")}
        return cls(**{name: value for name, value in stored.items() if name in cls._fields})
