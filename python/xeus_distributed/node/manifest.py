"""What a cell needs of a node. The notebook writes it, and each node's survey reads it."""

import re
from typing import NamedTuple, TypedDict

NOTEBOOK = "XEUS_DISTRIBUTED_NOTEBOOK"
"""The variable that has a `NotebookPlace`. Only processes on other machines get it."""
NODE_PYTHON = "XEUS_DISTRIBUTED_NODE_PYTHON"
"""The variable that is set on a node with its own installation, which need not match the notebook's machine."""
OF_ONE_MACHINE = re.compile(r"PATH|HOME|TMPDIR|LD_\w+|PYTHON(PATH|HOME)|CUDA_VISIBLE_DEVICES|(SLURM|RAY|SSH|CONDA)_\w+")
"""The variables that keep the node's values if it has an installation of its own."""
DIGEST_BYTES = 32
SIZE_BYTES = 8


class NotebookPlace(TypedDict):
    directory: str
    prefixes: list[str]
    """The folders of the notebook's own Python."""
    given_variables: list[str]
    """The names in `env=`."""


class File(NamedTuple):
    digest: str
    offset: int
    size: int
    """`offset` and `size` locate the file's piece among all pieces: its digest, its content's size and its content."""


class OwnModule(TypedDict):
    """One of the user's own modules or packages, which a node may have to be sent."""

    name: str
    location: str
    """The notebook's file or folder."""
    target: str
    """The module's file or folder, relative to a folder on sys.path."""
    files: dict[str, File]
    """The module's files, by their paths in its folder. A lone file's path is empty."""
    inode: int
    """The inode of the folder that holds the module. A node that sees the same number shares the notebook's disk."""
    can_go: bool
    """False if the module is too large to send. `files` then has only the digests of its code."""
    uses_own_path: bool
    left_out: list[str]


class Package(TypedDict):
    """An installed package that the cell uses, with the notebook's version."""

    module: str
    distribution: str
    version: str
    is_certain: bool
    """Whether the cell cannot run without the package."""


class Manifest(TypedDict):
    """All that a node is compared with: the notebook's Python, directory, path, packages and own modules."""

    python: str
    version: str
    directory: str
    path: list[str]
    packages: list[Package]
    modules: list[OwnModule]
    snapshot: dict[str, File] | None
    """The run's Python files, by their paths in the notebook. A cell with `into=` has none, and keeps its job's."""
