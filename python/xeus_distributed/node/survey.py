"""Compares this node with a cell's manifest, and gives it the notebook's version of the user's modules."""

from __future__ import annotations

import contextlib
import hashlib
import importlib.util
import json
import os
import platform
import shutil
import sys
from collections.abc import Container
from importlib import metadata
from pathlib import Path

from .. import _core
from ..common import snapshot
from . import node_paths
from .manifest import DIGEST_BYTES, SIZE_BYTES, File, Manifest, OwnModule, Package

_CONTROL_DESCRIPTOR = 4


class Survey:
    """Compares this node with a manifest, and writes the files of the user's modules that it has been sent.

    It collects the problems, the notices, and in `wanted` the offset and size of each piece that it still lacks.
    """

    def __init__(self, contents: dict[str, bytes]) -> None:
        self._contents = contents
        self.problems: list[str] = []
        self.notices: list[str] = []
        self.wanted: list[tuple[int, int]] = []
        self._earlier = snapshot.read(node_paths.SNAPSHOT) if os.path.exists(node_paths.SNAPSHOT) else {}
        self._deleted: set[str] = set()
        """Files that have left the shared disk since the notebook read them."""

    def run(self, manifest: Manifest) -> None:
        python = platform.python_version()
        if python.split(".")[:2] != manifest["python"].split(".")[:2]:
            self.problems.append(
                f"{sys.executable} is Python {python}, and the notebook's is {manifest['python']}. "
                "Code cannot go from one to the other; name a matching one with python="
            )
        if manifest["version"] != _core.VERSION:
            self.problems.append(f"xeus-distributed is {_core.VERSION}, and {manifest['version']} in the notebook")
        if not node_paths.enter(manifest["directory"]):
            self.notices.append(
                f"the notebook's directory, {manifest['directory']}, is not there, so the ranks work in {os.getcwd()}"
            )
        sys.path[:] = node_paths.path_here(manifest["path"])[1:]
        for package in manifest["packages"]:
            self._compare(package)
        files = manifest["snapshot"]
        for module in manifest["modules"]:
            self._provide(module, self._earlier if files is None else files)
        if files is not None:
            self._write_snapshot({path: File(*fields) for path, fields in files.items()})

    def _compare(self, package: Package) -> None:
        name, of_notebook = package["distribution"] or package["module"], package["version"]
        if importlib.util.find_spec(package["module"]) is None:
            missing = f"{name} is not installed for {sys.executable}; the notebook has {of_notebook or 'it'}"
            if package["is_certain"]:
                self.problems.append(missing)
            else:
                self.notices.append(missing)
            return
        with contextlib.suppress(metadata.PackageNotFoundError):
            # A notebook's CPU build and a node's CUDA build differ after the plus sign, and are meant to.
            if of_notebook and (own := metadata.version(name)).partition("+")[0] != of_notebook.partition("+")[0]:
                self.notices.append(f"{name} is {own}, and {of_notebook} in the notebook")

    def _provide(self, module: OwnModule, in_snapshot: Container[str]) -> None:
        copy = Path(node_paths.MODULES_FOLDER, module["target"])
        files = {name: File(*fields) for name, fields in module["files"].items()}
        title = f"your module {module['name']}"
        if _is_found(module) and not copy.exists() and self._can_stay(module, files, in_snapshot):
            return
        if not module["can_go"]:
            self.problems.append(
                f"{title} is not there or differs, and is too large to go along (the limit is 10,000 files, and "
                f"{_core.format_bytes(_core.MODULES_LIMIT)} in all); copy it there, or move its data out"
            )
            return
        if module["uses_own_path"]:
            self.notices.append(
                f"{title} is a copy, so what it writes beside its __file__ is kept in {_place_for_files()}"
            )
        if left_out := module["left_out"]:
            self.notices.append(f"{title} came without its large files, such as {left_out[0]}")
        for name, file in files.items():
            self._write(copy / name, file)
        _note_as_sent([os.path.join(module["target"], name).removesuffix("/").removesuffix("/.") for name in files])
        for path in list(copy.rglob("*.py")):
            if str(path.relative_to(copy)) not in files:
                path.unlink()

    def _can_stay(self, module: OwnModule, files: dict[str, File], in_snapshot: Container[str]) -> bool:
        """Whether the snapshot makes up for all that differs in the node's module. Shared data files are read live."""
        is_shared = Path(module["location"]).parent.stat().st_ino == module["inode"]
        for name, file in files.items():
            path = Path(module["location"], name)
            if str(path) in in_snapshot and (is_shared or path.exists()):
                if not path.exists():
                    self._deleted.add(str(path))
            elif (not is_shared or path.suffix in (".py", ".so")) and not _has(path, file):
                return False
        return True

    def _write_snapshot(self, files: dict[str, File]) -> None:
        """Snapshots the files that this node has in some version, with sent copies, which `into=` cells may replace."""
        kept = {str(path): path.read_bytes() for path in Path(node_paths.MODULES_FOLDER).rglob("*.py")}
        lacking = {}
        for path, file in files.items():
            own = snapshot.content_of(Path(path))
            versions = [own, bytes(self._earlier[path]) if path in self._earlier else None]
            if same := [content for content in versions if content is not None and _digest_of(content) == file.digest]:
                kept[path] = same[0]
            elif own is not None or path in self._deleted:
                lacking[path] = file
        if self.wanted or any(file.digest not in self._contents for file in lacking.values()):
            # The next survey gets only what this survey asks for.
            self.wanted += [(file.offset, file.size) for file in lacking.values()]
        elif kept := kept | {path: self._contents[file.digest] for path, file in lacking.items()}:
            _replace(Path(node_paths.SNAPSHOT), snapshot.pack(kept))
        else:
            Path(node_paths.SNAPSHOT).unlink(missing_ok=True)

    def _write(self, path: Path, file: File) -> None:
        if _has(path, file):
            return
        if file.digest not in self._contents:
            self.wanted.append((file.offset, file.size))
            return
        path.parent.mkdir(parents=True, exist_ok=True)
        _replace(path, self._contents[file.digest])
        # Python would trust its cache after an edit of the same size within the same second.
        shutil.rmtree(path.parent / "__pycache__", ignore_errors=True)


def _place_for_files() -> str:
    """Where the agent moves what was written among the sent modules, when the job ends."""
    job_folder = os.path.basename(os.path.dirname(node_paths.MODULES_FOLDER))
    return os.path.expanduser(f"~/xeus-distributed-files/{job_folder.removeprefix('xdist-')}")


def _note_as_sent(files: list[str]) -> None:
    """`src/agent/written_files.hpp` reads this list."""
    with Path(node_paths.MODULES_FOLDER).with_name("sent").open("a") as sent:
        print(*([] if sent.tell() else [_place_for_files()]), *files, sep="\n", file=sent)


def _is_found(module: OwnModule) -> bool:
    """Whether an import would lead to the notebook's own path."""
    spec = importlib.util.find_spec(module["name"].partition(".")[0])
    places = [] if spec is None else spec.submodule_search_locations or [spec.origin or ""]
    location = Path(module["location"])
    return location.exists() and any(location.is_relative_to(os.path.abspath(place)) for place in places)


def _replace(path: Path, content: bytes) -> None:
    """Writes a new file and renames it, since a running rank may have the old one mapped, or be about to import it."""
    (unfinished := path.with_name(f".{path.name}")).write_bytes(content)
    unfinished.replace(path)


def _digest_of(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _has(path: Path, file: File) -> bool:
    return (content := snapshot.content_of(path)) is not None and _digest_of(content) == file.digest


def _contents_in(path: str) -> dict[str, bytes]:
    contents = {}
    with open(path or os.devnull, "rb") as pieces:
        while digest := pieces.read(DIGEST_BYTES):
            contents[digest.hex()] = pieces.read(int.from_bytes(pieces.read(SIZE_BYTES)))
    return contents


def main() -> None:
    survey = Survey(_contents_in(sys.argv[2]))
    with open(_CONTROL_DESCRIPTOR, "rb", closefd=False) as orders:
        survey.run(json.loads(orders.readline()))
    answer = {"type": "answer", "problems": survey.problems, "notices": survey.notices, "wanted": survey.wanted}
    with open(_CONTROL_DESCRIPTOR, "w", encoding="utf-8", errors="replace") as reports:
        print(json.dumps(answer, ensure_ascii=False), file=reports)
