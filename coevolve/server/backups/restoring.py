"""From a backup to a home. Nothing is put in place until every member has passed its checksum."""

import tempfile
from pathlib import Path

from coevolve.schema.errors import Conflict, Invalid
from coevolve.server import home
from coevolve.server.backups import archive
from coevolve.server.database.choice import SQLITE_FILE
from coevolve.server.database.migrating import known_migrations
lazy from coevolve.server.backups import postgresql


def restore_files(backup: Path) -> archive.Manifest:
    url, here = home.database_url(), home.home()
    # The lock keeps other commands from creating a database meanwhile.
    with home.lock("migration.lock"), archive.opened(backup) as (zipped, manifest):
        _check(manifest, backup)
        if url:
            postgresql.require_empty(url)
        with tempfile.TemporaryDirectory(prefix=".restoring-", dir=here) as name:
            staged = Path(name)
            archive.extract(zipped, staged, Path(manifest.home), here)
            if url:
                postgresql.load(url, staged / archive.DATABASE)
            for path in (staged / archive.FILES).iterdir():
                path.rename(here / path.name)
            if not url:
                (staged / archive.DATABASE).rename(here / SQLITE_FILE)
    return manifest


def _check(manifest: archive.Manifest, backup: Path) -> None:
    if manifest.format > archive.FORMAT or set(manifest.migrations) - set(known_migrations()):
        raise Invalid(f"{backup} was made by a newer Coevolve, {manifest.version}. Upgrade to restore it.")
    if manifest.postgresql and not home.database_url():
        raise Invalid(f"{backup} holds a PostgreSQL database. Set COEVOLVE_DATABASE_URL to an empty one.")
    if not manifest.postgresql and home.database_url():
        raise Invalid(f"{backup} holds a SQLite database. Unset COEVOLVE_DATABASE_URL to restore it.")
    names = (path.name for path in home.home().iterdir())
    if any(not name.endswith(".lock") and not name.startswith(".") and name != "lost+found" for name in names):
        raise Conflict(
            f"{home.home()} is not empty, and a restore overwrites nothing. "
            "Stop its server and move it aside, or set COEVOLVE_HOME to a new folder."
        )
