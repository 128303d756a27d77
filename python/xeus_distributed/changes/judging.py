"""Tells the changes that the notebook made to a module from those that the module made for itself."""

from __future__ import annotations

import inspect
import linecache
import re
import sys
from collections.abc import Iterator
from types import FunctionType, ModuleType
from typing import Any

from ..common.installed import is_users_module
from ..transfer.references import SCALARS
from .baseline import Baseline, Difference
from .edits import Edit, Mark, Original, Path, Step, attributes_of, entries_of, follow, place_of, read
from .evidence import Assignment, Evidence
from .lookup import Found
from .ownership import holds_users_code, is_left_alone, is_named_as_cache, is_users_code


def of_installed(difference: Difference, evidence: Evidence) -> Edit | None:
    """The edit for a difference that the user's code is behind. Any other is a cache, or the notebook process's own."""
    node, step, before, now = difference
    edit = Edit(node.module, (*node.path, step), now)
    is_attribute = step.kind == "attribute"
    if is_attribute and _takes_a_patch_back(edit, before):
        return edit._replace(value=Original.of(now))
    has_users_code = holds_users_code(step.key, *(now if step.kind == "contents" else [now]))
    if is_attribute and (is_sure := evidence.assigned.get((id(node.owner), step.key))) is not None:
        return edit._replace(is_sure=is_sure or has_users_code)
    if _is_from_an_import(edit, before) or (is_named_as_cache(edit.place) and not evidence.reached.get(id(node.owner))):
        return None
    holders = [id(now), *(id(one) for above in node.line for one in (above.owner, entries_of(above.owner)))]
    if reached := [evidence.reached[one] for one in holders if one in evidence.reached]:
        return edit._replace(is_sure=any(reached) or has_users_code)
    is_of_code = is_attribute and issubclass(type(node.owner), type | ModuleType)
    is_opened = is_attribute and id(node.owner) in evidence.opened and not str(step.key).startswith("_")
    if (is_opened or (is_attribute and step.key in evidence.names)) and not _has_line(node.module, "global", step.key):
        return edit._replace(is_sure=is_of_code)
    if has_users_code and type(step.key) is not int:
        return edit._replace(is_sure=is_of_code or is_users_code(now))
    function = getattr(now, "__func__", now) if type(now) in (classmethod, staticmethod) else now
    author = function.__globals__.get("__name__", "").partition(".")[0] if type(function) is FunctionType else ""
    return edit._replace(is_sure=False) if is_of_code and author in evidence.patchers - {edit.package} else None


def of_users_module(module: str, path: Path, now: Any, evidence: Evidence) -> Edit | None:
    """The edit for any difference but a number or text that a getter remembers. A cache's edit may fail to go."""
    edit, name = Edit(module, path, now), path[0].key
    if _is_from_an_import(edit, Mark.ABSENT) or is_left_alone(edit.place):
        return None
    is_filled_on_demand = _has_line(module, "global", name) and _has_line(module, "if", name)
    was_assigned = evidence.assigned.get(key := (id(sys.modules[module]), name))
    if key in evidence.on_demand and not was_assigned and type(now) in SCALARS:
        return None
    return edit._replace(is_sure=bool(was_assigned or not (is_filled_on_demand or is_named_as_cache(edit.place))))


def of_assignment(module: str, path: Path, assignment: Assignment, baseline: Baseline) -> Edit | None:
    """The edit for an assignment that the comparison missed, because it cannot see there or began too late.

    A number or a text that was assigned goes even if it is the old one, since the ranks' may be another.
    """
    owner = follow(sys.modules[module], path[:-1])
    now = read(owner, path[-1])
    is_watched = (is_users_module(module) and path[-1].kind != "setting") or (
        path[-1].kind == "attribute" and baseline.node_of(owner) is not None
    )
    is_unseen = assignment.is_early or not is_watched
    if (is_unseen and now is not Mark.ABSENT) or (assignment.is_certain and type(now) in SCALARS):
        return Edit(module, path, now, assignment.serial, assignment.is_sure and assignment.is_certain)
    return Edit(module, path, now) if assignment.is_early and assignment.is_certain else None


def of_early_container(found: Found, is_sure: bool) -> Iterator[Edit]:
    """Edits for a container whose first contents are unknown: all that a library can hardly have put there."""
    container, is_users = entries_of(follow(sys.modules[found.module], found.path)), is_users_module(found.module)
    if is_named_as_cache(found.place) and not is_sure:
        return

    def is_wanted(*parts: Any) -> bool:
        return holds_users_code(*parts) or (is_sure and (is_users or all(map(_is_plain, parts))))

    if issubclass(type(container), dict):
        yield Edit(
            found.module, (*found.path, Step("entries")), tuple(one for one in dict.items(container) if is_wanted(*one))
        )
    elif type(container) is set:
        yield Edit(found.module, (*found.path, Step("entries")), tuple(filter(is_wanted, container)))
    elif type(container) is list and (is_sure or holds_users_code(container)):
        yield Edit(found.module, (*found.path, Step("contents")), tuple(container))
    elif is_sure:
        for name, one in (attributes_of(container) or {}).items():
            if is_wanted(one):
                yield Edit(found.module, (*found.path, Step("attribute", name)), one, is_sure=False)


def _takes_a_patch_back(edit: Edit, before: Any) -> bool:
    """Whether the place has its own function again, where another package's import had put one of its own."""
    if type(before) is not FunctionType or (original := Original.of(edit.value)) is None:
        return False
    patcher = str(before.__globals__.get("__name__")).partition(".")[0]
    is_at_home = edit.place == f"{getattr(edit.value, '__module__', '')}.{original.name}"
    return is_at_home and original.module.partition(".")[0] == edit.package != patcher


def _is_plain(value: Any) -> bool:
    if type(value) in (list, tuple, set, dict):
        return all(map(_is_plain, value.items() if type(value) is dict else value))
    return type(value) in SCALARS


def _is_from_an_import(edit: Edit, before: Any) -> bool:
    """Whether the edit is of a submodule, a name that a package loads on demand, or a function from `%autoreload`."""
    value, name = edit.value, edit.path[-1].key
    if type(value) is FunctionType and value.__globals__.get("__name__", "").startswith("xeus_distributed."):
        return True
    if before is not Mark.ABSENT:
        return False
    if issubclass(type(value), ModuleType):
        return not is_users_module(edit.root) or sys.modules.get(edit.place) is value
    if not (type(value) is FunctionType or inspect.isclass(value)):
        return False
    is_at_home = place_of(edit.root, edit.path) == f"{value.__module__}.{value.__qualname__}"
    return is_at_home or (value.__name__ == name and not is_users_code(value) and not is_users_module(edit.root))


def _has_line(module: str, keyword: str, name: Any) -> bool:
    """Whether a statement of the module that starts with the keyword mentions the name."""
    text = "".join(linecache.getlines(getattr(sys.modules.get(module), "__file__", None) or ""))
    return re.search(rf"^\s+{keyword} .*\b{re.escape(str(name))}\b", text, re.MULTILINE) is not None
