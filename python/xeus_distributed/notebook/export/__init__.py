"""`%distributed export`: the last distributed cell as a script that runs under plain torchrun."""

from __future__ import annotations

import builtins
import dataclasses
import inspect
import os
import shlex
import sys
from pathlib import Path

from IPython.core.error import UsageError

from ...common.cell_format import PREDEFINED
from ...common.installed import is_installed_file
from ...state import generators
from ...state import settings as switches
from ..cell import CellRecord
from ..notebook import Notebook
from ..runs.own_text import HIDDEN
from ..sending import outgoing
from ..settings import Settings
from ..text.body import Body
from .prelude import Prelude
from .starts import STARTS
from .variables import ScriptVariables


def export(notebook: Notebook, last_cell: CellRecord | None, words: list[str], changed_variables: set[str]) -> None:
    files = [word for word in words if word not in ("-f", "--force")]
    if len(files) != 1 or files[0].startswith("-"):
        raise UsageError("export takes one file name, and -f to overwrite it: %distributed export train.py")
    if last_cell is None:
        raise UsageError("no distributed cell has run yet")
    options, settings, body = last_cell.options, last_cell.settings, last_cell.body
    if options.each:
        raise UsageError("cannot export a sweep: torchrun runs one job")
    if compile(body.tree, body.label, "exec", body.flags, dont_inherit=True).co_flags & inspect.CO_COROUTINE:
        raise UsageError("cannot export a cell with top-level await, which a script cannot have; use asyncio.run")
    setups = list(notebook.setups.by_name.values())
    for cell in (body, *(setup.body for setup in setups)):
        if cell.ipython_line:
            raise UsageError(
                f"cannot export IPython's syntax, which a script cannot have ({cell.label}, line {cell.ipython_line})"
            )
    script = Path(files[0])
    data = script.parent / f"{script.stem}_data.pkl"

    selection = outgoing.select(notebook.shell, body, options, outgoing.Context(setups))
    given = ScriptVariables(settings, notebook.shell.user_ns)
    prelude = Prelude(selection, body, data.name, notebook.shell.user_ns, given, last_cell.own_text)
    arguments = [last_cell.own_text.masked(argument) for argument in settings.args or ()]
    has_hidden_arguments = arguments != (settings.args or [])
    settings = dataclasses.replace(settings, args=arguments)
    outputs = {script: _script(script.name, settings, body, selection, prelude, given).encode()}
    if prelude.data:
        outputs[data] = prelude.data
    _write(outputs, private=data, overwrite=len(files) < len(words))
    print(f"Wrote {' and '.join(map(str, outputs))}. Run it with:\n  {_command(str(script), settings)}")
    caveats = [*_caveats(last_cell, selection), *dict.fromkeys(prelude.caveats)]
    if has_hidden_arguments:
        caveats.append(f"a text that was filled into args= may be a secret; type it in place of the command's {HIDDEN}")
    if given.from_outside:
        names = ", ".join(given.from_outside)
        caveats.append(
            f"env= may hold secrets, so the script reads these from its environment; set them first: {names}"
        )
    for secret, expression in given.secrets.items():
        if secret.encode() in outputs[script]:
            caveats.append(f"the value of {expression} is also typed in the code, and so stands in the script")
    if options.state and (
        state := [name for part in (generators, switches) for name, _ in part.entries() if name[:4] != "sys "]
    ):
        caveats.append(f"seeds and settings are not exported, so set them in the script: {', '.join(state[:10])}")
    if options.state and (
        places := [edit.place for edit in notebook.tracker.edits().values() if not edit.is_bookkeeping]
    ):
        places = list(map(last_cell.own_text.masked_keys, places))
        caveats.append(f"changes to modules are not exported, so make them in the script: {', '.join(places[:10])}")
    # The variables are named without their values, since they often hold tokens.
    if variables := sorted(changed_variables - {"KERAS_BACKEND"}):
        caveats.append(f"environment variables that were set in the notebook are not exported: {', '.join(variables)}")
    for caveat in caveats:
        print(f"[distributed] {caveat}", file=sys.stderr)


def _command(script: str, settings: Settings) -> str:
    options = ["--standalone", f"--nproc-per-node={settings.nprocs or 'gpu'}"]
    if settings.restarts:
        options.append(f"--max-restarts={settings.restarts}")
    return shlex.join(["torchrun", *options, script, *(settings.args or ())])


def _script(
    name: str, settings: Settings, body: Body, selection: outgoing.Selection, prelude: Prelude, given: ScriptVariables
) -> str:
    command = " ".join(_command(name, settings).splitlines())
    futures = "".join(f"from __future__ import {feature}\n\n" for feature in body.futures)
    setup = list(given.lines)
    setup += [
        f'{variable} = int(os.environ["{variable.upper()}"])'
        for variable in PREDEFINED
        if variable not in selection.scans
    ]
    sections = [
        f"# Run with: {command}\n{futures}import os",
        "\n".join(setup),
        STARTS[settings.init],
        prelude.text,
        _cell_text(body),
    ]
    return "\n\n".join(section for section in sections if section) + "\n"


def _cell_text(body: Body) -> str:
    lines = [line for line in body.text.split("\n")[1:] if not line.startswith("from __future__ import")]
    return "\n".join(["# The distributed cell.", *lines]).rstrip()


def _caveats(cell: CellRecord, selection: outgoing.Selection) -> list[str]:
    options, body = cell.options, cell.body
    known = {
        *selection.scans,
        *vars(builtins),
        *body.usage.stored,
        *(name for setup in selection.setups for name in setup.made),
        *PREDEFINED,
        "__file__",
    } - {"display"}
    missing = sorted(body.usage.required - known)
    modules = {name.partition(".")[0] for found in selection.scans.values() for name in found.findings.modules}
    files = {name: getattr(sys.modules.get(name), "__file__", None) for name in sorted(modules - {"__main__"})}
    return [
        *(
            f"the script imports `{name}`, so put {file} where it can"
            for name, file in files.items()
            if file and not is_installed_file(file)
        ),
        *(
            f"`{name}` is exported as it is now, with the result that the cell brought back"
            for name in sorted(cell.replaced)
        ),
        *(
            f"`{name}` is exported as the notebook has it, not as the group's earlier cells assigned it"
            for name in sorted(cell.owned_by_ranks & selection.scans.keys())
        ),
        *(f"`{name}` is not exported: it exists only in ranks, so define it in the script" for name in missing),
        *(
            ["pull= and gather= are not exported: save what you need in the script"]
            if options.pull or options.gather
            else []
        ),
        *(
            f"{name}= is not exported: give it to torchrun or to the scheduler"
            for name in ("gpus", "nodes", "slurm", "allocation", "hosts", "ray", "python", "timeout", "ranks")
            if name in options.given
        ),
    ]


def _write(outputs: dict[Path, bytes], private: Path, overwrite: bool) -> None:
    for path in outputs:
        if path.is_dir() or (os.path.lexists(path) and not overwrite):
            raise UsageError(f"{path} is a folder" if path.is_dir() else f"{path} exists; add -f to overwrite it")
    # The files are renamed into place, so that a full disk cannot cost the old ones.
    drafts = {path: path.with_name(f".{path.name}.{os.getpid()}") for path in outputs}
    try:
        for path, contents in outputs.items():
            drafts[path].unlink(missing_ok=True)
            drafts[path].touch(0o600 if path == private else 0o666, exist_ok=False)
            drafts[path].write_bytes(contents)
        for path, draft in drafts.items():
            draft.replace(path)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from None
    finally:
        for draft in drafts.values():
            if draft.exists():
                draft.unlink()
