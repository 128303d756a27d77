"""What SQLite databases need beyond other files.

Some have entries under random ids, as the runs in MLflow's have. Lines that run again make up other ids, and a library
goes on using those. A point's copy would take them away.
"""

from __future__ import annotations

import contextlib
import os
import re
import sqlite3
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .errors import ResumeError
from .open_files import has_lock, open_for_writing

HEADER = b"SQLite format 3\0"
_RANDOM_UUID = re.compile(r"[0-9a-f]{8}-?[0-9a-f]{4}-?4[0-9a-f]{3}-?[89ab][0-9a-f]{3}-?[0-9a-f]{12}")


@contextlib.contextmanager
def _beside_copy(path: str, copy: Any) -> Iterator[sqlite3.Connection]:
    """Connects to the database as `main`, and to the copy as `copy`."""
    with tempfile.TemporaryDirectory() as folder, contextlib.closing(sqlite3.connect(path)) as connection:
        (file := Path(folder, "copy")).write_bytes(copy)
        connection.execute("attach ? as copy", [str(file)])
        connection.text_factory = lambda text: text.decode(errors="replace")
        yield connection


def _tables_of(connection: sqlite3.Connection, database: str) -> dict[str, str]:
    """By its quoted name, the statement that makes each."""
    found = connection.execute(
        f"select name, sql from {database}.sqlite_master where type = 'table' and name not glob 'sqlite_*'"
    )
    return {_quoted(name): statement for name, statement in found}


def _quoted(name: str) -> str:
    return '"{}"'.format(name.replace('"', '""'))


def _ids_in(connection: sqlite3.Connection, database: str) -> set[str]:
    tables = _tables_of(connection, database)
    values = (
        value for name in tables for row in connection.execute(f"select * from {database}.{name}") for value in row
    )
    return {value for value in values if type(value) is str and _RANDOM_UUID.fullmatch(value)}


def settle(path: str) -> None:
    """Has SQLite finish with a killed run's journal, which would spoil any other version of the file."""
    if os.path.exists(f"{path}-journal") or os.path.exists(f"{path}-wal"):
        with contextlib.suppress(sqlite3.Error), contextlib.closing(sqlite3.connect(path, timeout=0)) as connection:
            connection.execute("pragma schema_version")


def must_stay(path: str) -> bool:
    """Whether it is a database that this process has a lock on, or one with random ids, which others may share."""
    numbers = [number for number, target in open_for_writing() if target == os.path.realpath(path)]
    # Closing the file after a look at its header would release the process's locks.
    if any(has_lock(number, "POSIX") for number in numbers):
        return True
    with open(path, "rb") as file:
        return file.read(len(HEADER)) == HEADER and _has_ids_besides(path, b"")


def has_new_ids(path: str, copy: Any) -> bool:
    """Whether the file is a database with a random id that a point's copy lacks."""
    return memoryview(copy)[: len(HEADER)] == HEADER and _has_ids_besides(path, copy)


def _has_ids_besides(path: str, copy: Any) -> bool:
    try:
        with _beside_copy(path, copy) as connection:
            ids = _ids_in(connection, "main")
            return bool(ids and ids - _ids_in(connection, "copy"))
    except sqlite3.DatabaseError:
        # The file is no database any more, and the copy is all that is left of it.
        return False


def add_missing_rows(path: str, copy: Any) -> None:
    """For a database that this session has begun anew, as on another machine. Raises `ResumeError`."""
    try:
        with _beside_copy(path, copy) as connection, connection:
            if _ids_in(connection, "copy") <= _ids_in(connection, "main"):
                return
            present = _tables_of(connection, "main")
            for name, statement in _tables_of(connection, "copy").items():
                if name not in present:
                    connection.execute(statement)
                # This list leaves out the generated columns, which take no value.
                columns = ", ".join(_quoted(row[1]) for row in connection.execute(f"pragma copy.table_info({name})"))
                connection.execute(
                    f"insert or ignore into main.{name} ({columns}) "
                    f"select {columns} from copy.{name} except select {columns} from main.{name}"
                )
    except sqlite3.DatabaseError as error:
        raise ResumeError(f"the database {Path(path).name} does not take that run's rows ({error})") from None
