"""A backup, taken while the server goes on. The database comes first, so every file that it names already exists."""

import os
import sqlite3
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import closing
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path

import msgspec
from django.db import connection

from coevolve.schema.errors import Conflict, Invalid
from coevolve.server import home
from coevolve.server.backups import archive
from coevolve.server.database.choice import POSTGRESQL_MARK, SQLITE_FILE
from coevolve.server.database.migrating import known_migrations
lazy from coevolve.server.backups import postgresql

# At the top of a home: what describes its running processes, scratch, and the database, which is copied another way.
_NOT_SAVED = (
    *("*.lock", "server.*", "servers"),
    *("uploads", "unpacked", ".*", "lost+found"),
    *(f"{SQLITE_FILE}*", POSTGRESQL_MARK),
)
_ATTEMPTS = "SELECT job_id, number FROM server_attempt"


def make_backup(target: Path) -> Path:
    """In a folder, the file is named after the time. It appears whole or not at all."""
    now = datetime.now(UTC)
    target = target / f"coevolve-{now:%Y%m%dT%H%M%SZ}.zip" if target.is_dir() or not target.suffix else target
    if target.resolve().is_relative_to(home.home().resolve()):
        raise Invalid(f"A backup must lie outside the home that it saves, {home.home()}.")
    if not target.parent.is_dir():
        raise Invalid(f"There is no folder {target.parent}.")
    if target.exists():
        raise Conflict(f"{target} already exists.")
    postgresql = bool(home.database_url())
    manifest = archive.Manifest(
        archive.FORMAT, version("coevolve"), now, postgresql, str(home.home()), known_migrations()
    )

    with tempfile.TemporaryDirectory(prefix=".backup-", dir=target.parent) as drafts:
        database, draft = Path(drafts, "database"), Path(drafts, "backup.zip")
        attempts = {home.attempt_folder(*row) for row in _snapshot(database)}
        draft.touch(mode=0o600)
        with draft.open("wb") as file:
            with zipfile.ZipFile(file, "w") as zipped:
                zipped.writestr(archive.MANIFEST, msgspec.json.encode(manifest))
                database.chmod(0o600)
                archive.add(zipped, database, archive.DATABASE)
                database.unlink()
                for path in _files(attempts):
                    # A folder of the home may be a link to a larger disk.
                    source = path.resolve() if path.parent == home.home() else path
                    archive.add(zipped, source, f"{archive.FILES}/{path.relative_to(home.home())}")
            file.flush()
            os.fsync(file.fileno())
        draft.rename(target)
    return target


def _snapshot(target: Path) -> list[tuple[int, int]]:
    """Copies the database as of one moment, without holding writers up. Returns the attempts in the copy."""
    if url := home.database_url():
        return postgresql.dump(url, target, _ATTEMPTS)
    with connection.cursor() as cursor:
        cursor.execute("VACUUM INTO %s", [str(target.absolute())])
    with closing(sqlite3.connect(target)) as copy:
        return copy.execute(_ATTEMPTS).fetchall()


def _files(attempts: set[Path]) -> Iterator[Path]:
    # The restored home will number later jobs anew, and must not find their folders taken.
    known = attempts | {folder.parent for folder in attempts}
    jobs = home.jobs_folder()

    def below(folder: Path) -> Iterator[Path]:
        try:
            children = sorted(folder.iterdir())
        except FileNotFoundError:
            return
        # Files go before folders: a job's recorded result is then never newer than the checkpoint that it names.
        for path in sorted(children, key=Path.is_dir):
            if folder == home.home() and any(map(path.match, _NOT_SAVED)):
                continue
            if jobs in (folder, folder.parent) and path.name.isdecimal() and path not in known:
                continue
            yield path
            if path.is_dir() and (folder == home.home() or not path.is_symlink()):
                yield from below(path)

    return below(home.home())
