"""`%distributed logs`: the end of the last cell's log files."""

from __future__ import annotations

import os
from pathlib import Path

from IPython.core.error import UsageError

from ..record import last_run

# Under the megabyte a second past which Jupyter's server drops output.
_SHOWN_BYTES = 400_000


def show(words: list[str]) -> None:
    run = last_run()
    if run is None:
        raise UsageError("no distributed cell has run yet")
    if len(words) > 1 or (words and not (words[0].isdecimal() and int(words[0]) < len(run.ranks))):
        raise UsageError(f"logs takes one rank, from 0 to {len(run.ranks) - 1}, not '{' '.join(words)}'")
    ranks = [int(words[0])] if words else range(len(run.ranks))
    files = [(rank, run.log_dir / f"rank-{rank}.{stream}") for rank in ranks for stream in ("stdout", "stderr")]
    files = [(rank, path) for rank, path in files if path.is_file() and path.stat().st_size]
    print(f"Logs are in {run.log_dir}{'' if files else ', and hold nothing'}")
    for rank, path in files:
        lines, skipped = _tail(path, _SHOWN_BYTES // len(files) // 2)
        print(f"--- {path.name}{f', after its first {skipped:,} bytes' if skipped else ''}")
        print("".join(f"[rank {rank}] {line}\n" for line in lines), end="")


def _tail(path: Path, size: int) -> tuple[list[str], int]:
    with path.open("rb") as file:
        skipped = file.seek(max(0, file.seek(0, os.SEEK_END) - size))
        lines = file.read().removesuffix(b"\n").split(b"\n")
    dropped = max(len(lines) - 2000, int(skipped > 0 and len(lines) > 1))
    skipped += sum(len(line) + 1 for line in lines[:dropped])
    # A redrawn line is shown in its last state.
    return [line.decode(errors="replace").rstrip("\r").rpartition("\r")[2] for line in lines[dropped:]], skipped
