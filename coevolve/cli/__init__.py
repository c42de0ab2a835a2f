"""The `coevolve` command. Each module adds its own commands, and imports Django and the server lazily."""

import argparse
import sys

from coevolve.cli import (
    accounts,
    checkpoints,
    compare,
    doctor,
    experiments,
    export,
    harnesses,
    importing,
    proposals,
    report,
    running,
    serving,
    starting,
    upkeep,
)
from coevolve.cli.base import printable
from coevolve.schema.errors import CoevolveError


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="coevolve", description="Improve an agent's model and harness in alternating, gated rounds."
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in (
        *(starting, running, serving, accounts, experiments, proposals, harnesses, report),
        *(checkpoints, importing, compare, export, upkeep, doctor),
    ):
        module.add_commands(commands)
    sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")  # type: ignore[union-attr]
    arguments = parser.parse_args(argv)
    try:
        arguments.handler(arguments)
    except KeyboardInterrupt:
        return 130
    except Exception as error:
        if isinstance(error, CoevolveError | OSError | UnicodeError):
            print(f"coevolve: {printable(str(error))}", file=sys.stderr)
        # Django's and each driver's errors share the DB-API's class names, and need not be imported to be told.
        elif any(kind.__name__ in ("DatabaseError", "InterfaceError") for kind in type(error).__mro__):
            print(f"coevolve: this home's database cannot be used: {' '.join(str(error).split())}", file=sys.stderr)
        else:
            raise
        return 1
    return 0
