"""Cleaning up checkpoints."""

from coevolve.cli.base import Arguments, Commands, add_command, open_home, show
from coevolve.schema.errors import Invalid
from coevolve.server.access import OWNER
lazy from coevolve.server.actions.checkpoints import clean_checkpoints
lazy from coevolve.server.queries.experiments import experiment_named


def add_commands(commands: Commands) -> None:
    parser = add_command(commands, "clean", clean, json=True)
    parser.add_argument("experiment")
    parser.add_argument(
        "--keep", type=int, metavar="N", help="ancestors of the checkpoint in force to keep; default all"
    )
    parser.add_argument("--dry-run", action="store_true", help="only say what would go")


def clean(arguments: Arguments) -> None:
    """Delete the weights of checkpoints that nothing needs."""
    if (arguments.keep or 0) < 0:
        raise Invalid("--keep cannot be negative.")
    open_home()
    experiment = experiment_named(arguments.experiment)
    cleaned = clean_checkpoints(OWNER, experiment.pk, keep=arguments.keep, dry_run=arguments.dry_run)
    verb = "Would remove" if arguments.dry_run else "Removed"
    lines = [f"Kept {label}: {reason}." for label, reason in cleaned.kept.items()]
    lines.append(f"{verb} {', '.join(cleaned.removed) or 'nothing'} ({cleaned.bytes / 1e6:,.1f} MB).")
    show(arguments, cleaned, "\n".join(lines))
