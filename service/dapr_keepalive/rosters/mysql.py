"""Reads a roster from MySQL or MariaDB: the rows of the user's query, or the keys in Dapr's state table."""

import sqlalchemy as sa

from dapr_keepalive.core.ports import REPLY_TIMEOUT_SECONDS
from dapr_keepalive.rosters.sql import SqlRoster, TableLayout

DEFAULT_DATABASE = "dapr_state_store"
_GO_DRIVER_PARAMETERS = ("allowNativePasswords", "parseTime")


class MysqlRoster(SqlRoster):
    url_format = "mysql://USER:PASSWORD@HOST:PORT/DATABASE"
    layouts = (TableLayout("expiredate", key="id", value="value", is_base64="isbinary", now="CURRENT_TIMESTAMP"),)

    def create_engine(self, url: sa.URL) -> sa.Engine:
        url = url.set(drivername="mysql+pymysql", database=url.database or DEFAULT_DATABASE)
        timeouts = {"connect_timeout": 5, "read_timeout": REPLY_TIMEOUT_SECONDS, "write_timeout": REPLY_TIMEOUT_SECONDS}
        url = url.difference_update_query(_GO_DRIVER_PARAMETERS)
        return sa.create_engine(url, poolclass=sa.NullPool, connect_args=timeouts)

    def make_read_only(self, connection: sa.Connection) -> None:
        """Make the whole session read-only, because a DDL statement would implicitly end a read-only transaction."""
        connection.exec_driver_sql("SET SESSION TRANSACTION READ ONLY")
