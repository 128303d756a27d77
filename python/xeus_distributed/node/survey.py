"""Compares this node with a cell's manifest, and puts in place those of the user's modules that it lacks."""

from __future__ import annotations

import contextlib
import hashlib
import importlib.util
import json
import os
import platform
import shutil
import sys
from importlib import metadata
from pathlib import Path

from .. import _core
from . import whereabouts
from .manifest import DIGEST_BYTES, SIZE_BYTES, File, Manifest, OwnModule, Package

_CONTROL_DESCRIPTOR = 4


class Survey:
    def __init__(self, contents: dict[str, bytes]) -> None:
        self._contents = contents
        self.problems: list[str] = []
        self.notices: list[str] = []
        self.wanted: list[tuple[int, int]] = []

    def run(self, manifest: Manifest) -> None:
        python = platform.python_version()
        if python.split(".")[:2] != manifest["python"].split(".")[:2]:
            self.problems.append(
                f"{sys.executable} is Python {python}, and the notebook's is {manifest['python']}. "
                "Code cannot go from one to the other; name a matching one with python="
            )
        if manifest["version"] != _core.VERSION:
            self.problems.append(f"xeus-distributed is {_core.VERSION}, and {manifest['version']} in the notebook")
        if not whereabouts.enter(manifest["directory"]):
            self.notices.append(
                f"the notebook's directory, {manifest['directory']}, is not there, so the ranks work in {os.getcwd()}"
            )
        sys.path[:] = whereabouts.path_here(manifest["path"])[1:]
        for package in manifest["packages"]:
            self._compare(package)
        for module in manifest["modules"]:
            self._provide(module)

    def _compare(self, package: Package) -> None:
        name, theirs = package["distribution"] or package["module"], package["version"]
        if importlib.util.find_spec(package["module"]) is None:
            missing = f"{name} is not installed for {sys.executable}; the notebook has {theirs or 'it'}"
            return (self.problems if package["is_certain"] else self.notices).append(missing)
        with contextlib.suppress(metadata.PackageNotFoundError):
            # A notebook's CPU build and a node's CUDA build differ after the plus sign, and are meant to.
            if theirs and (own := metadata.version(name)).partition("+")[0] != theirs.partition("+")[0]:
                self.notices.append(f"{name} is {own}, and {theirs} in the notebook")

    def _provide(self, module: OwnModule) -> None:
        copy = Path(whereabouts.MODULES_FOLDER, module["target"])
        files, title = {name: File(*one) for name, one in module["files"].items()}, f"your module {module['name']}"
        if _is_found(module) and not copy.exists():
            differing = [name for name, one in files.items() if not _has(Path(module["location"], name), one)]
            # A node that repeats the notebook's machine most likely shares the disk, which has changed since.
            if differing and not whereabouts.HAS_OWN_INSTALLATION:
                path = Path(module["location"], differing[0])
                return self.notices.append(f"{path} is not as the notebook had it, and the node's is used")
            if not differing:
                return
        if not module["can_go"]:
            return self.problems.append(
                f"{title} is not there or differs, and is too large to go along (the limit is 10,000 files, and "
                f"{_core.format_bytes(_core.MODULES_LIMIT)} in all); copy it there, or move its data out"
            )
        if module["uses_own_path"]:
            self.notices.append(f"{title} is a copy that is deleted with the job, so save nothing beside its __file__")
        if left_out := module["left_out"]:
            self.notices.append(f"{title} came without its large files, such as {left_out[0]}")
        for name, file in files.items():
            self._write(copy / name, file)
        for path in list(copy.rglob("*.py")):
            if str(path.relative_to(copy)) not in files:
                path.unlink()

    def _write(self, path: Path, file: File) -> None:
        if _has(path, file):
            return
        if file.digest not in self._contents:
            return self.wanted.append((file.offset, file.size))
        path.parent.mkdir(parents=True, exist_ok=True)
        # A running rank may have the old file mapped, or be about to import it.
        (unfinished := path.with_name(f".{path.name}")).write_bytes(self._contents[file.digest])
        unfinished.replace(path)
        # Python would trust its cache after an edit of the same size within the same second.
        shutil.rmtree(path.parent / "__pycache__", ignore_errors=True)


def _is_found(module: OwnModule) -> bool:
    """Whether an import would lead to the notebook's own path."""
    spec = importlib.util.find_spec(module["name"].partition(".")[0])
    places = [] if spec is None else spec.submodule_search_locations or [spec.origin or ""]
    location = Path(module["location"])
    return location.exists() and any(location.is_relative_to(os.path.abspath(place)) for place in places)


def _has(path: Path, file: File) -> bool:
    with contextlib.suppress(OSError):
        return hashlib.sha256(path.read_bytes()).hexdigest() == file.digest
    return False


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
