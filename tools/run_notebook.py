"""Executes a notebook on its own kernel and prints its output as it comes. The file is not changed."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Any

import nbformat
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError, DeadKernelError


class PrintingClient(NotebookClient):
    def process_message(self, msg: dict[str, Any], cell: Any, cell_index: int) -> Any:
        content = msg["content"]
        if msg["msg_type"] == "stream":
            print(content["text"], end="", flush=True, file=getattr(sys, content["name"]))
        elif msg["msg_type"] == "error":
            print(*content["traceback"], sep="\n", file=sys.stderr)
        elif msg["msg_type"] in ("execute_result", "display_data") and not content.get("transient"):
            print(content["data"].get("text/plain", ""), flush=True)
        return super().process_message(msg, cell, cell_index)


def main(path: Path) -> int:
    """After a cell with the tag `kills-the-kernel`, which has to do so, the rest runs on a new kernel."""
    notebook = nbformat.read(path, as_version=4)
    cells = notebook.cells
    while cells:
        fatal = next((at for at, one in enumerate(cells) if "kills-the-kernel" in one.metadata.get("tags", ())), None)
        end = len(cells) if fatal is None else fatal + 1
        notebook.cells, cells = cells[:end], cells[end:]
        try:
            PrintingClient(notebook, resources={"metadata": {"path": "."}}).execute()
            if fatal is not None:
                return 1
        except CellExecutionError:
            return 1
        except DeadKernelError:
            if fatal is None:
                raise
    return 0


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
