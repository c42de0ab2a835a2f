"""Backing a home up, restoring it, and letting old steps go."""

import time
from pathlib import Path

from coevolve.cli.base import Arguments, Commands, add_command, open_home, show
from coevolve.schema.errors import Invalid
from coevolve.server.access import OWNER
lazy from coevolve.server import home
lazy from coevolve.server.actions import retention
lazy from coevolve.server.actions.backups import record_backup, record_restore
lazy from coevolve.server.backups.making import make_backup
lazy from coevolve.server.backups.restoring import restore_files


def add_commands(commands: Commands) -> None:
    parser = add_command(commands, "backup", backup, json=True)
    parser.add_argument("target", type=Path, help="a new .zip file, or a folder in which to name one after the time")
    add_command(commands, "restore", restore).add_argument("file", type=Path)
    parser = add_command(commands, "prune", prune, json=True)
    parser.add_argument("--older-than", type=float, required=True, metavar="DAYS")
    parser.add_argument("--run", action="append", default=[], help="only this run; may be repeated")
    parser.add_argument("--dry-run", action="store_true", help="only say what would go")


def backup(arguments: Arguments) -> None:
    """Save the database and every file of this home in one ZIP file, while the server goes on."""
    open_home()
    file = make_backup(arguments.target.absolute())
    record_backup(OWNER, file)
    size = file.stat().st_size
    text = f"Wrote {file} ({size / 1e6:,.1f} MB). It holds the secret key and held-out tasks, so keep it private."
    show(arguments, {"file": str(file), "bytes": size}, text)


def restore(arguments: Arguments) -> None:
    """Fill an empty home from a backup."""
    manifest = restore_files(arguments.file)
    open_home()
    record_restore(OWNER, arguments.file.absolute(), manifest.home)
    print(f"Restored {home.home()} as of {manifest.created_at:%Y-%m-%d %H:%M:%S} UTC.")
    print("`coevolve doctor` checks it, and `coevolve serve` resumes its experiments.")


def prune(arguments: Arguments) -> None:
    """Remove the steps of old trajectories that nothing cites. Rewards, tags and scores stay."""
    if not 0 <= arguments.older_than < 1e6:
        raise Invalid("--older-than takes a number of days, from 0 up.")
    open_home()
    before = time.time() - arguments.older_than * 86_400
    outcome = retention.prune(OWNER, before, arguments.run, dry_run=arguments.dry_run)
    verb = "Would remove" if arguments.dry_run else "Removed"
    lines = [f"{verb} {outcome.steps:,} steps of {outcome.trajectories:,} trajectories."]
    lines += [f"  Kept {count:,}: {reason}." for reason, count in outcome.kept.items()]
    show(arguments, outcome, "\n".join(lines))
