"""DuckDB's default connection. Its settings and variables travel. A table stays behind, and says so when read."""

from __future__ import annotations

import contextlib
import functools
import pickle
import sys
from collections.abc import Iterator
from typing import Any, NoReturn

from . import Entry

_NAME = "DuckDB's default connection"
_SCHEMA = "left_in_the_notebook"
_TABLES = """
    SELECT table_name FROM duckdb_tables() WHERE NOT internal
    UNION SELECT view_name FROM duckdb_views() WHERE NOT internal ORDER BY ALL
"""
_applied: tuple[dict[str, str], dict[str, tuple[str, str]]] = {}, {}
"""In a rank: the settings and variables that the notebook last gave it."""


class _Unreadable:
    """Cannot be pickled, which refuses a cell that uses DuckDB."""

    def __init__(self, error: Exception) -> None:
        self._error = error

    def __reduce__(self) -> NoReturn:
        raise pickle.PicklingError(f"the connection cannot be read ({self._error})")


def entries() -> Iterator[tuple[str, Entry]]:
    duckdb: Any = sys.modules.get("duckdb")
    if not hasattr(duckdb, "default_connection"):
        return
    try:
        connection, fresh = _default_connection(), _fresh_settings()
        changed = {name: value for name, value in _settings_of(connection).items() if value != fresh.get(name)}
        tables = [name for (name,) in connection.sql(_TABLES).fetchall()]
        arguments: tuple[Any, ...] = changed, _variables_of(connection), tables
    except duckdb.Error as error:
        arguments = (_Unreadable(error),)
    yield _NAME, Entry("duckdb", _apply, arguments)


def _default_connection() -> Any:
    # Before DuckDB 1.2 it is an attribute.
    default = sys.modules["duckdb"].default_connection
    return default() if callable(default) else default


@functools.cache
def _fresh_settings() -> dict[str, str]:
    with sys.modules["duckdb"].connect() as connection:
        return _settings_of(connection)


def _settings_of(connection: Any) -> dict[str, str]:
    return dict(connection.sql("SELECT name, value FROM duckdb_settings() WHERE value IS NOT NULL").fetchall())


def _variables_of(connection: Any) -> dict[str, tuple[str, str]]:
    # Variables came with DuckDB 1.1.
    with contextlib.suppress(sys.modules["duckdb"].CatalogException):
        rows = connection.sql("SELECT name, value, type FROM duckdb_variables() ORDER BY name").fetchall()
        return {name: (value, kind) for name, value, kind in rows}
    return {}


def _apply(settings: dict[str, str], variables: dict[str, tuple[str, str]], tables: list[str]) -> None:
    global _applied
    (earlier_settings, earlier_variables), _applied = _applied, (settings, variables)
    if not (settings or variables or tables or earlier_settings or earlier_variables):
        return
    connection = _default_connection()
    for name in earlier_variables.keys() - variables.keys():
        connection.sql(f"RESET VARIABLE {_identifier(name)}")
    for name, (value, kind) in variables.items() - earlier_variables.items():
        connection.sql(f"SET VARIABLE {_identifier(name)} = CAST({_text(value)} AS {kind})")
    for name in earlier_settings.keys() - settings.keys():
        connection.sql(f"RESET {_identifier(name)}")
    for name, value in settings.items():
        # A setting may have several names, and one may follow from another.
        if value not in (earlier_settings.get(name), _settings_of(connection).get(name)):
            connection.sql(f"SET {_identifier(name)} = {_text(value)}")
    _stand_in_for(tables, connection)


def _stand_in_for(tables: list[str], connection: Any) -> None:
    """Makes a view for each of the notebook's tables, which fails with an explanation when it is read.

    The views come last on the search path, so the cell or a set-up can make a table of the same name.
    """
    if not tables:
        return
    connection.sql(f"CREATE SCHEMA IF NOT EXISTS {_SCHEMA}")
    # A view of a missing table fails before a query is planned. A call of `error` could be optimised away.
    for table in tables:
        missing = f"{_SCHEMA}." + _identifier(
            f"`{table}` (it is in the notebook's connection, which cannot reach the ranks; create it inside the cell, "
            "or in a cell that starts with %%distributed setup=NAME)"
        )
        connection.sql(f"CREATE TABLE {missing} (unused INTEGER)")
        connection.sql(f"CREATE OR REPLACE VIEW {_SCHEMA}.{_identifier(table)} AS SELECT * FROM {missing}")
        connection.sql(f"DROP TABLE {missing}")
    if _SCHEMA not in (path := _settings_of(connection).get("search_path") or "main"):
        connection.sql(f"SET search_path = {_text(f'{path},{_SCHEMA}')}")


def _identifier(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def _text(value: str | None) -> str:
    return "NULL" if value is None else "'" + value.replace("'", "''") + "'"
