"""Tells installed code from the user's own, which may be edited between two cells."""

from __future__ import annotations

import os
import re
import site
import sys
import sysconfig
from importlib.machinery import ModuleSpec

PACKAGE_FOLDER = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
# These are found before any import hook asks for them, since sysconfig's first answer itself needs an import.
# Our own package counts even where it is run from a checkout.
_INSTALL_FOLDERS = tuple(
    os.path.join(folder, "")
    for folder in (
        sysconfig.get_path("stdlib"),
        sysconfig.get_path("platstdlib"),
        site.getusersitepackages(),
        *site.getsitepackages(),
        PACKAGE_FOLDER,
    )
)


def is_installed_file(place: str | os.PathLike[str]) -> bool:
    """A module's spec may list its folders as `Path` objects, as that of transformers does."""
    path = os.fspath(place)
    # A .pth file can add another environment's packages.
    return path.startswith(_INSTALL_FOLDERS) or "/site-packages/" in path or "/dist-packages/" in path


def is_generated_file(path: str, module: str) -> bool:
    """Whether the file is the temporary one from which torch_geometric has loaded the code for a layer's class."""
    if not module.endswith(("_propagate", "_edge_updater")):
        return False
    return re.fullmatch(rf"{re.escape(module)}_\w{{8}}\.py", os.path.basename(path)) is not None


def is_users_spec(spec: ModuleSpec) -> bool:
    return spec.has_location and not is_installed_file(spec.origin or "")


def is_users_module(name: object) -> bool:
    """Whether the module is the notebook itself, or has been imported from one of the user's files."""
    module = sys.modules.get(name) if isinstance(name, str) else None
    file = getattr(module, "__dict__", {}).get("__file__")
    if not isinstance(file, str) or name == "__main__":
        return name == "__main__"
    return os.path.isabs(file) and not is_installed_file(file) and not is_generated_file(file, str(name))


def users_files() -> list[str]:
    """The names of the modules that have been imported from the user's files."""
    return [name for name in list(sys.modules) if name not in ("__main__", "__mp_main__") and is_users_module(name)]
