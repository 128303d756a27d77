"""Plays rounds of one kind, and says how each ended."""

from . import cells, jobs, nodes, resuming, saves, split
from .rounds import ATTEMPTS, MISSED

KINDS = {
    "cells": cells,
    "jobs": jobs,
    "saves": saves.Kind(2000, "plain"),
    "training": saves.Kind(100, "ddp", "fsdp", "ddp", "fsdp", "trainer", "lightning"),
    "nodes": nodes,
    "split": split,
    "resuming": resuming,
}


def play_all(kind, rounds):
    """Yields each round's fault and ending. A broken round's kernels are not used again."""
    table = None
    try:
        for moment, fault, seed in rounds:
            table = table or KINDS[kind].Table()
            try:
                attempts = (table.play(moment, fault, seed + 1_000_000 * attempt) for attempt in range(ATTEMPTS))
                ending = next((one for one in attempts if one != MISSED), f"BROKEN at {moment}, seed {seed}: {MISSED}")
            except Exception as error:
                ending = f"BROKEN at {moment}, seed {seed}: {type(error).__name__}: {error}"
            if ending.startswith("BROKEN"):
                table.close()
                table = None
            yield fault, ending
    finally:
        if table is not None:
            table.close()
