"""Reads a roster from PostgreSQL: the rows of the user's query, or the keys in Dapr's state table."""

from typing import Any

import sqlalchemy as sa

from dapr_keepalive.core.ports import REPLY_TIMEOUT_SECONDS
from dapr_keepalive.rosters.sql import SqlRoster, TableLayout

_GO_DRIVER_PARAMETERS = ("pool_", "default_query_exec_mode", "statement_cache_", "description_cache_")
"""A URL that is copied from a component may have parameters with these prefixes, which libpq rejects."""


class PostgresRoster(SqlRoster):
    url_format = "postgresql://USER:PASSWORD@HOST/DATABASE"
    layouts = (
        TableLayout("expiredate", key="key", value="value::text", is_base64="isbinary", now="now()"),  # v1
        TableLayout("expires_at", key="key", value="value", is_base64="false", now="now()"),  # v2
    )

    def create_engine(self, url: sa.URL) -> sa.Engine:
        # TCP keepalives end a read from an unreachable server, which a statement timeout does not.
        options: dict[str, Any] = {"connect_timeout": "5", "keepalives_idle": "10", "keepalives_interval": "3"}
        options |= {name: value for name, value in url.query.items() if not name.startswith(_GO_DRIVER_PARAMETERS)}
        return sa.create_engine(url.set(drivername="postgresql+psycopg", query=options), poolclass=sa.NullPool)

    def make_read_only(self, connection: sa.Connection) -> None:
        connection.exec_driver_sql("SET TRANSACTION READ ONLY")
        connection.exec_driver_sql(f"SET LOCAL statement_timeout = {REPLY_TIMEOUT_SECONDS * 1000:.0f}")
