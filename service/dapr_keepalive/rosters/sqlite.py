"""Reads a roster from SQLite: the rows of the user's query, or the keys in Dapr's state table."""

import time
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from dapr_keepalive.rosters.sql import SqlRoster, TableLayout


class SqliteRoster(SqlRoster):
    url_format = "sqlite:///PATH"
    layouts = (
        TableLayout(
            "expiration_time", key="key", value="CAST(value AS BLOB)", is_base64="is_binary", now="CURRENT_TIMESTAMP"
        ),
    )

    def create_engine(self, url: sa.URL) -> sa.Engine:
        if not url.database or url.host:
            raise ValueError("no path")
        # mode=ro also keeps SQLite from creating a file that is missing.
        file_uri = Path(url.database).absolute().as_uri()
        return sa.create_engine(url.set(database=file_uri, query={"mode": "ro", "uri": "true"}), poolclass=sa.NullPool)

    def make_read_only(self, connection: sa.Connection) -> None:
        sqlite: Any = connection.connection.driver_connection
        sqlite.execute("PRAGMA query_only = ON")
        sqlite.set_progress_handler(lambda: time.monotonic() > connection.info["deadline"], 100_000)
