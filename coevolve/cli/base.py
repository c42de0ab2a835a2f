"""What every command shares: declaring itself, opening the home, and printing."""

import argparse
import os
import re
import sys
from collections.abc import Callable

import msgspec
lazy import django

lazy from coevolve.server import home
lazy from coevolve.server.database.migrating import migrate_if_behind

type Commands = argparse._SubParsersAction[argparse.ArgumentParser]
Arguments = argparse.Namespace


def add_command(
    commands: Commands, name: str, handler: Callable[[Arguments], None], *, json: bool = False
) -> argparse.ArgumentParser:
    """The handler's docstring is the command's help."""
    parser = commands.add_parser(name, help=handler.__doc__, description=handler.__doc__)
    parser.set_defaults(handler=handler, json=False)
    if json:
        parser.add_argument("--json", action="store_true", help="print one JSON document; progress goes to stderr")
    return parser


def port(text: str) -> int:
    if not text.isdecimal() or int(text) > 65535:
        raise argparse.ArgumentTypeError(f"{text!r} is not a port between 0 and 65535")
    return int(text)


def open_home() -> None:
    """Set Django up on this home, migrating it if it is behind."""
    os.environ["DJANGO_SETTINGS_MODULE"] = "coevolve.server.settings"
    # Opening the database turns on WAL, which fails at once if another process is creating it too.
    with home.lock("migration.lock"):
        django.setup()
        migrate_if_behind()


def printable(text: str) -> str:
    """Models' and users' text must not reach a terminal as control codes."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "\N{REPLACEMENT CHARACTER}", text)


def say(arguments: Arguments, text: str) -> None:
    """Progress, kept off standard output when that is to hold JSON."""
    print(printable(text), file=sys.stderr if arguments.json else sys.stdout, flush=True)


def show(arguments: Arguments, value: object, text: str) -> None:
    """A command's result."""
    print(msgspec.json.format(msgspec.json.encode(value)).decode() if arguments.json else printable(text), flush=True)
