"""Tells the rank's own threads while a CUDA graph is being captured."""

from __future__ import annotations

import functools
from typing import Any

from .. import gpu_work


def patch_capture(graphs: Any) -> None:
    begin, end = graphs.CUDAGraph.capture_begin, graphs.CUDAGraph.capture_end

    @functools.wraps(begin)
    def capture_begin(graph: Any, *arguments: Any, **options: Any) -> None:
        with gpu_work.beginning_capture(graph):
            begin(graph, *arguments, **options)

    @functools.wraps(end)
    def capture_end(graph: Any) -> None:
        try:
            end(graph)
        finally:
            gpu_work.end_capture(graph)

    graphs.CUDAGraph.capture_begin, graphs.CUDAGraph.capture_end = capture_begin, capture_end
