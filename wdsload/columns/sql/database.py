"""DuckDB, shut off from files, the network and extensions. It sees only the arrays it is given."""

import functools
import os
from collections.abc import Sequence

import pyarrow as pa

from wdsload.errors import UsageError

try:
    import duckdb
except ModuleNotFoundError as error:  # it is no dependency on free-threaded Python
    raise UsageError(
        "SQL conditions and columns of JSON fields need DuckDB. "
        "Run: pip install --only-binary duckdb duckdb"
    ) from error

Failure = duckdb.Error

_SETTINGS: dict[str, str | bool | int | float | list[str]] = {
    "enable_external_access": False,
    "autoload_known_extensions": False,
    "autoinstall_known_extensions": False,
    "python_enable_replacements": False,
    "threads": 1,  # so it starts none, and a fork is safe
}


@functools.cache
def _database(process: int) -> duckdb.DuckDBPyConnection:
    database = duckdb.connect(config=_SETTINGS)
    # Ranks must agree, wherever their machines stand.
    database.execute("SET GLOBAL TimeZone = 'UTC'; SET lock_configuration = true")
    return database


def query(
    sql: str, samples: pa.Table | None = None, parameters: Sequence[object] | None = None
) -> pa.Table:
    """Run one statement, which knows `samples` by that name. Raises `Failure`."""
    with _database(os.getpid()).cursor() as cursor:
        if samples is not None:
            cursor.register("samples", samples)
        return cursor.sql(sql, params=parameters).to_arrow_table()
