"""Bringing the database up to date. Call it under the home's migration lock."""

from pathlib import Path
from typing import Any

import django
import django_q
from django.apps import apps
from django.db import connection
from django.db.backends.utils import CursorWrapper
lazy from django.core.management import call_command
lazy from django.db.migrations import RunPython
lazy from django.db.migrations.loader import MigrationLoader
lazy from django.db.migrations.recorder import MigrationRecorder

from coevolve.schema.errors import Invalid
from coevolve.schema.hashing import stable_int
from coevolve.server.database.choice import POSTGRESQL_MARK
from coevolve.server.home import home, jobs_folder, random_text

MIGRATION_LOCK = 0x636F6577


def known_migrations() -> list[str]:
    return sorted(path.stem for path in (Path(__file__).parents[1] / "migrations").glob("0*.py"))


def migrate_if_behind() -> None:
    # Asking Django whether anything is left to migrate would double the time that most commands take.
    stamp = stable_int(django.__version__, django_q.VERSION, known_migrations())
    with connection.cursor() as cursor:
        if connection.vendor == "postgresql":
            _open_postgresql(cursor, str(stamp))
        elif cursor.execute("PRAGMA user_version").fetchone()[0] != stamp:
            _migrate()
            cursor.execute(f"PRAGMA user_version = {stamp}")


def _open_postgresql(cursor: CursorWrapper, stamp: str) -> None:
    """The database and the home's mark name each other. A restore leaves both names out, so they are drawn anew."""
    cursor.execute("SELECT obj_description(to_regclass('django_migrations'), 'pg_class')")
    owner, _, found = (cursor.fetchone()[0] or "").partition(" ")
    # From another home the jobs' folders are not to be seen, so running jobs would be taken for lost and run again.
    if owner and not ((home() / POSTGRESQL_MARK).exists() and owner == random_text(POSTGRESQL_MARK)):
        raise Invalid(
            f"This database belongs to another home than {home()}. Set COEVOLVE_HOME to the folder that its servers "
            "share. If that is lost, release the database with: COMMENT ON TABLE django_migrations IS NULL"
        )
    if found != stamp:
        ours = random_text(POSTGRESQL_MARK)
        # The home's lock may not reach other machines. This one ends with the connection, however that ends.
        cursor.execute(f"SET lock_timeout = 0; SELECT pg_advisory_lock({MIGRATION_LOCK})")
        _migrate()
        cursor.execute(f"COMMENT ON TABLE django_migrations IS '{ours} {stamp}'")
        connection.close()


def _migrate() -> None:
    if not connection.introspection.table_names():
        # Its jobs would be numbered anew, and take the results in those folders for their own.
        if jobs_folder().exists():
            raise Invalid(
                f"{home()} has run jobs, but its database is empty. "
                "Put its own database back, or set COEVOLVE_HOME to a new folder."
            )
        _create()
        return
    applied = {name for app, name in MigrationRecorder(connection).applied_migrations() if app == "server"}
    if applied.difference(known_migrations()):
        raise Invalid(f"{home()} was written by a newer Coevolve. Upgrade to open it.")
    call_command("migrate", verbosity=0)


def _create() -> None:
    """Make an empty database's tables straight from the models. Replaying every app's history takes a second more."""
    history, record = MigrationLoader(None).graph.nodes, MigrationRecorder.Migration
    models: list[Any] = [record, *apps.get_models()]
    with connection.schema_editor() as editor:
        for model in models:
            if not model._meta.proxy:
                editor.create_model(model)
        while editor.deferred_sql:
            editor.execute(editor.deferred_sql.pop(0), None)
        # What models cannot declare: triggers, and the search index.
        for name in known_migrations():
            for operation in history["server", name].operations:
                if isinstance(operation, RunPython):
                    operation.code(apps, editor)  # type: ignore[arg-type]
        record.objects.bulk_create(record(app=app, name=name) for app, name in history)
