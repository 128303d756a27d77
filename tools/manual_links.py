"""A hook for MkDocs that brings along the files outside docs/ which the manual links to, such as the notebooks."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from mkdocs.structure.files import File

ROOT = Path(__file__).parents[1]


def on_files(files: Any, config: Any) -> Any:
    for notebook in ROOT.glob("notebooks/*.ipynb"):
        files.append(File.generated(config, f"notebooks/{notebook.name}", abs_src_path=str(notebook)))
    return files


def on_page_markdown(markdown: str, **_: Any) -> str:
    return markdown.replace("](../notebooks/", "](notebooks/")
