"""Stores state in a SQLite file, with the schema of Dapr's SQLite component."""

import sqlite3
from pathlib import Path


class StateStore:
    def __init__(self, path: Path) -> None:
        self._database = sqlite3.connect(path, isolation_level=None)
        self._database.executescript(
            """
            PRAGMA journal_mode = WAL;
            PRAGMA synchronous = OFF;
            CREATE TABLE IF NOT EXISTS state (
                key TEXT PRIMARY KEY, value TEXT, is_binary BOOLEAN, etag TEXT, expiration_time TIMESTAMP
            );
            """
        )

    def get_value(self, key: str) -> bytes | None:
        row = self._database.execute("SELECT CAST(value AS BLOB) FROM state WHERE key = ?", [key]).fetchone()
        return row[0] if row else None

    def put_value(self, key: str, value: str) -> None:
        self._database.execute("REPLACE INTO state VALUES (?, ?, false, '1', NULL)", [key, value])

    def delete_value(self, key: str) -> None:
        self._database.execute("DELETE FROM state WHERE key = ?", [key])
