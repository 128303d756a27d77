"""Executes a notebook on its own kernel and prints its output as it comes. The file is not changed."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Any

import nbformat
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError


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
    notebook = nbformat.read(path, as_version=4)
    try:
        PrintingClient(notebook, resources={"metadata": {"path": "."}}).execute()
    except CellExecutionError:
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
