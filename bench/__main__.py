from __future__ import annotations

import argparse
from pathlib import Path

from . import (
    background,
    calls,
    chart,
    cluster,
    examples,
    first_run,
    gpu_path,
    imports,
    mapping,
    own,
    peers,
    resuming,
    saves,
    splitting,
    sweep,
    transfers,
)

BENCHMARKS = {
    benchmark.__name__: benchmark
    for benchmark in (
        splitting.split_speed,
        splitting.split_trainers,
        splitting.split_generate,
        splitting.split_overhead,
        splitting.split_memory,
        peers.job,
        first_run.first_run,
        examples.examples,
        first_run.reruns,
        gpu_path.beside_quantiser,
        gpu_path.queued_steps,
        imports.imports,
        calls.calls,
        mapping.uneven_rows,
        mapping.many_rows,
        sweep.sweep,
        peers.empty_cell,
        peers.large_array,
        transfers.small_tensors,
        transfers.large_model,
        transfers.frozen_weights,
        peers.lines,
        peers.training,
        peers.kernel_start,
        background.background,
        saves.saving,
        saves.many_parts,
        saves.autosaving,
        saves.many_runs,
        resuming.resume_overhead,
        resuming.going_on,
        own.reporting,
        own.latency,
        own.scaling,
        own.beside_transformers,
        own.idle,
        own.leaks,
        cluster.cluster,
        cluster.passing_on,
    )
}
NEED_ROOT = ("cluster", "passing_on")


def main() -> None:
    parser = argparse.ArgumentParser(prog="./run bench")
    parser.add_argument(
        "names", nargs="*", choices=list(BENCHMARKS), help="which to run (default: all that need no root)"
    )
    parser.add_argument("--rounds", type=int, choices=range(1, 101), metavar="N", default=5)
    parser.add_argument("--chart", type=Path, help="draw the comparisons into this image")
    arguments = parser.parse_args()
    print("| Work | Who | Median | Range | Our advantage | Target |\n|---|---|---|---|---|---|")
    results = []
    for name in arguments.names or [name for name in BENCHMARKS if name not in NEED_ROOT]:
        for result in BENCHMARKS[name](arguments.rounds):
            print(*result.rows(), sep="\n", flush=True)
            results.append(result)
    if arguments.chart:
        chart.draw(results, arguments.chart)


main()
