"""Which database a home uses, as Django's settings want it."""

from importlib.util import find_spec
from typing import Any

lazy from psycopg import ProgrammingError
lazy from psycopg.conninfo import conninfo_to_dict

from coevolve.schema.errors import Invalid
from coevolve.server.home import database_url, home, private_file, redis_url

SQLITE_FILE = "coevolve.sqlite3"
POSTGRESQL_MARK = "on-postgresql"


def database_settings() -> dict[str, Any]:
    """A home stays with one engine: another's job numbers would meet the folders that the first one's jobs left."""
    url = database_url()
    if (url and not find_spec("psycopg")) or (redis_url() and not find_spec("redis")):
        raise Invalid("PostgreSQL and Redis need an extra: pip install '.[postgres]'")
    if not url:
        if (home() / POSTGRESQL_MARK).exists():
            raise Invalid(f"{home()} keeps its data in PostgreSQL. Set COEVOLVE_DATABASE_URL as for its server.")
        return {"ENGINE": "coevolve.server.database.sqlite", "NAME": private_file(SQLITE_FILE)}
    if (home() / SQLITE_FILE).exists():
        raise Invalid(f"{home()} keeps its data in SQLite. Unset COEVOLVE_DATABASE_URL, or use a new COEVOLVE_HOME.")
    options = _libpq_options(url)
    return {
        "ENGINE": "coevolve.server.database.postgresql",
        "NAME": options.pop("dbname"),
        # Apart from the options, because Django hides a setting of this name in its reports.
        "PASSWORD": options.pop("password", ""),
        "OPTIONS": options,
    }


def _libpq_options(url: str) -> dict[str, Any]:
    try:
        options = conninfo_to_dict(url)
    except ProgrammingError:
        # Its message quotes the URL, with the password.
        options = {}
    if not options.get("dbname"):
        raise Invalid("COEVOLVE_DATABASE_URL must look like postgresql://USER:PASSWORD@HOST:5432/DATABASE.")
    return options
