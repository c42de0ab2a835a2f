"""PostgreSQL, keeping the promises that SQLite makes: one writer at a time, and columns that take any text."""

import re
from typing import Any

import psycopg
from django.db import Error
from django.db.backends.postgresql import base, operations
from psycopg.abc import Buffer
from psycopg.adapt import Dumper, Loader

from coevolve.server.database import PATIENCE_SECONDS

# Advisory locks are per database, and any number will do.
WRITE_LOCK = 0x636F6576
# A frozen process, or a lost machine, would otherwise hold the write lock for ever.
ABANDONED_SECONDS = 300
_ESCAPED = re.compile("\uffff([01])")


class TextDumper(Dumper):
    """PostgreSQL's text cannot hold NUL, so it is escaped with the noncharacter U+FFFF."""

    def dump(self, obj: str) -> bytes:
        return obj.replace("\uffff", "\uffff1").replace("\0", "\uffff0").encode()


class TextLoader(Loader):
    def load(self, data: Buffer) -> str:
        text = str(data, "utf-8")
        return _ESCAPED.sub(lambda found: "\0\uffff"[int(found[1])], text) if "\uffff" in text else text


class NumberLoader(Loader):
    """Sums and averages of integers, which would come as Decimal."""

    def load(self, data: Buffer) -> float:
        text = str(data, "ascii")
        return float(text) if "." in text else int(text)


class DatabaseOperations(operations.DatabaseOperations):
    compiler_module = "coevolve.server.database.postgresql.compiler"

    def adapt_json_value(self, value: Any, encoder: Any) -> str:
        return super(operations.DatabaseOperations, self).adapt_json_value(value, encoder)

    def integer_field_range(self, internal_type: str) -> tuple[int, int]:
        return super().integer_field_range("BigIntegerField" if internal_type == "IntegerField" else internal_type)


class DatabaseWrapper(base.DatabaseWrapper):
    ops_class = DatabaseOperations
    # Text has no length limit and sorts by code point. JSON is text, as jsonb would reorder keys and refuse NUL.
    data_types = {
        **base.DatabaseWrapper.data_types,
        "CharField": 'text COLLATE "C"',
        "TextField": 'text COLLATE "C"',
        "JSONField": "text",
        "IntegerField": "bigint",
    }

    def get_new_connection(self, conn_params: dict[str, Any]) -> psycopg.Connection:
        opened: psycopg.Connection = super().get_new_connection({"connect_timeout": 10, **conn_params})
        opened.adapters.register_dumper(str, TextDumper)
        opened.adapters.register_loader("text", TextLoader)
        opened.adapters.register_loader("numeric", NumberLoader)
        return opened

    def init_connection_state(self) -> None:
        super().init_connection_state()
        # Compiling a query takes longer than any of ours runs.
        self.connection.execute(
            f"SET lock_timeout = '{PATIENCE_SECONDS}s'; SET jit = off;"
            f" SET idle_in_transaction_session_timeout = '{ABANDONED_SECONDS}s'"
        )

    def ensure_connection(self) -> None:
        """Threads keep their connections, and so must replace those that a restart of the database broke."""
        if self.connection is not None and self.connection.closed and not self.in_atomic_block:
            self.connection = None
        super().ensure_connection()

    def set_autocommit(self, autocommit: bool, force_begin_transaction_with_broken_autocommit: bool = False) -> None:
        """A transaction starts by taking the write lock. It is let go after the commit, so ids commit in order."""
        super().set_autocommit(autocommit, force_begin_transaction_with_broken_autocommit)
        if not autocommit:
            try:
                with self.wrap_database_errors:
                    self.connection.execute(f"SELECT pg_advisory_xact_lock({WRITE_LOCK})")
            except Error, KeyboardInterrupt:
                self.close()
                raise
