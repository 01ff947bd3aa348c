"""Holds the base of the SQL rosters, which read the rows of the user's query, or Dapr's state table."""

import base64
import re
import time
from collections.abc import Generator, Iterator, Sequence
from typing import Any, ClassVar, NamedTuple

import sqlalchemy as sa

from dapr_keepalive.core.errors import RosterError, SettingError
from dapr_keepalive.core.model import RosterOrigin
from dapr_keepalive.core.ports import REPLY_TIMEOUT_SECONDS
from dapr_keepalive.core.roster.records import Batch, parse_record
from dapr_keepalive.core.text import describe_error, truncate_text
from dapr_keepalive.rosters.keys import KeyPattern
from dapr_keepalive.rosters.threaded import BATCH_SIZE, ThreadedSource

DEFAULT_TABLE = "state"


class TableLayout(NamedTuple):
    """Describes one version of Dapr's state table, which `expiry_column` identifies. The other fields are SQL."""

    expiry_column: str
    key: str
    value: str
    is_base64: str
    now: str


class SqlRoster(ThreadedSource):
    url_format: ClassVar[str]
    """The form of the URL, for error messages."""
    layouts: ClassVar[tuple[TableLayout, ...]]

    def __init__(self, url: str, name: str, key_pattern: KeyPattern, query: str | None, table: str | None) -> None:
        super().__init__()
        self.name = name
        self.advice_when_empty = "KEEPALIVE_ROSTER_QUERY gave no rows." if query else key_pattern.advice_when_empty
        self.origin = RosterOrigin.DECLARED if query else RosterOrigin.STORE_KEYS
        self._key_pattern = key_pattern
        self._query = query
        self._table = table or DEFAULT_TABLE
        try:
            self._engine = self.create_engine(sa.make_url(url))
        except (sa.exc.ArgumentError, ValueError) as error:
            # The message omits the URL, because any part of a malformed URL may be the password.
            raise SettingError(f"KEEPALIVE_ROSTER: it is not like {self.url_format}") from error

    def create_engine(self, url: sa.URL) -> sa.Engine:
        raise NotImplementedError

    def make_read_only(self, connection: sa.Connection) -> None:
        """Forbid writes, and set a timeout for each fetch, so that a long result is read while it keeps arriving."""
        raise NotImplementedError

    def iter_batches(self) -> Generator[Batch]:
        try:
            with self._engine.connect() as connection:
                _extend_deadline(connection)
                self.make_read_only(connection)
                yield from (
                    self._read_query_rows(connection, self._query)
                    if self._query
                    else self._read_state_table(connection)
                )
        except sa.exc.SQLAlchemyError as error:
            cause = describe_error(getattr(error, "orig", None) or error)
            if cause == "interrupted":
                cause = f"the query returned no rows within its timeout of {REPLY_TIMEOUT_SECONDS:g} s"
            elif not self._query and re.search(r"no such table|(relation|Table) .* does(n.| no)t exist", cause):
                cause = f"it has no table {self._table!r}; set KEEPALIVE_ROSTER_TABLE or KEEPALIVE_ROSTER_QUERY"
            elif cause == "unable to open database file":
                cause += "; check that it exists (an absolute path takes four slashes: sqlite:////PATH)"
            raise RosterError(f"{self.name} could not be read: {truncate_text(cause)}") from error

    def _read_query_rows(self, connection: sa.Connection, query: str) -> Iterator[Batch]:
        # With no parameters, `%` and `:` in the query are the user's own text.
        result = connection.execution_options(stream_results=True, no_parameters=True).exec_driver_sql(query)
        columns, first_number = list(result.keys()), 1
        if len(set(columns)) < len(columns):
            raise RosterError("KEEPALIVE_ROSTER_QUERY gives two columns one name; tell them apart with AS")
        for rows in _iter_row_batches(connection, result):
            data = [row[0] for row in rows] if len(columns) == 1 else [dict(zip(columns, row)) for row in rows]  # noqa: B905
            yield Batch(data, range(first_number, first_number + len(data)), is_plain_list=True)
            first_number += len(data)

    def _read_state_table(self, connection: sa.Connection) -> Iterator[Batch]:
        schema, _, name = self._table.rpartition(".")
        table = sa.table(name, schema=schema or None)
        columns = connection.execute(sa.select(sa.text("*")).select_from(table).limit(0)).keys()
        if not (layout := next((candidate for candidate in self.layouts if candidate.expiry_column in columns), None)):
            raise RosterError(
                f"the table {self._table!r} in {self.name} is not one of Dapr's state tables; "
                "set KEEPALIVE_ROSTER_TABLE, or KEEPALIVE_ROSTER_QUERY for a table of your own"
            )
        key_column = sa.column(layout.key, sa.String)
        query: sa.Select[Any, Any, Any] = (
            sa.select(key_column, sa.literal_column(layout.value), sa.literal_column(layout.is_base64))
            .select_from(table)
            .where(key_column.like(self._key_pattern.to_like_pattern(), escape="!"))
            .where(sa.text(f"({layout.expiry_column} IS NULL OR {layout.expiry_column} > {layout.now})"))
        )
        for rows in _iter_row_batches(connection, connection.execution_options(stream_results=True).execute(query)):
            yield self._key_pattern.create_batch(
                (key, None if value is None else parse_record(_decode_base64(value) if is_base64 else value))
                for key, value, is_base64 in rows
            )


def _extend_deadline(connection: sa.Connection) -> None:
    connection.info["deadline"] = time.monotonic() + REPLY_TIMEOUT_SECONDS


def _iter_row_batches(connection: sa.Connection, result: sa.CursorResult[Any]) -> Iterator[Sequence[Any]]:
    with result:
        for rows in result.yield_per(BATCH_SIZE).partitions():
            yield rows
            _extend_deadline(connection)


def _decode_base64(value: bytes | str) -> bytes | str:
    """Decode `value`, ignoring the quotes of a JSON column. Return it unchanged if it is not base64."""
    try:
        return base64.b64decode(value)
    except ValueError:
        return value
