"""What a cell needs of a node. The notebook writes it, and each node's survey reads it."""

import re
from typing import NamedTuple, TypedDict

NOTEBOOK = "XEUS_DISTRIBUTED_NOTEBOOK"
"""The variable that has a `NotebookPlace`. Only processes on other machines get it."""
NODE_PYTHON = "XEUS_DISTRIBUTED_NODE_PYTHON"
"""Is set on a node that has an installation of its own, and so does not simply repeat the notebook's machine."""
OF_ONE_MACHINE = re.compile(r"PATH|HOME|TMPDIR|LD_\w+|PYTHON(PATH|HOME)|CUDA_VISIBLE_DEVICES|(SLURM|RAY|SSH|CONDA)_\w+")
"""The variables that such a node has its own values for."""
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
    """These two say where its piece is among the files. A piece is the digest, the content's size and the content."""


class OwnModule(TypedDict):
    name: str
    location: str
    """The notebook's file or folder."""
    target: str
    """The same, from a folder on sys.path."""
    files: dict[str, File]
    """By their paths in that folder. A lone file's is empty."""
    inode: int
    """Of the folder that has it. A node that sees the same number shares the notebook's disk."""
    can_go: bool
    """If not, it is too large, and `files` has only the digests of its code."""
    uses_own_path: bool
    left_out: list[str]


class Package(TypedDict):
    module: str
    distribution: str
    version: str
    is_certain: bool
    """Whether the cell cannot run without it."""


class Manifest(TypedDict):
    python: str
    version: str
    directory: str
    path: list[str]
    packages: list[Package]
    modules: list[OwnModule]
    snapshot: dict[str, File] | None
    """The run's Python files, by their paths in the notebook. A cell with `into=` has none, and keeps its job's."""
