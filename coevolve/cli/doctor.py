"""Checking a home and its surroundings."""

from collections.abc import Iterator
lazy import platform
lazy from importlib.metadata import version

import msgspec

from coevolve.cli.base import Arguments, Commands, add_command, open_home, show
from coevolve.schema.errors import CoevolveError
lazy from coevolve.server.diagnosis import CHECKS
lazy from coevolve.server.logs import redact


class Finding(msgspec.Struct):
    check: str
    level: str
    message: str


def add_commands(commands: Commands) -> None:
    add_command(commands, "doctor", doctor, json=True)


def doctor(arguments: Arguments) -> None:
    """Check this home, its database, its server and what its experiments need. Fails if there is a problem."""
    findings = [Finding(check, level, redact(message)) for check, level, message in _examine()]
    lines = [f"{each.level:8}{each.check:13}{each.message}" for each in findings]
    show(arguments, {"findings": findings}, "\n".join(lines))
    if problems := [each for each in findings if each.level == "problem"]:
        raise CoevolveError(f"{len(problems)} problem(s), with: {', '.join(dict.fromkeys(p.check for p in problems))}.")


def _examine() -> Iterator[tuple[str, str, str]]:
    """A check that breaks is itself the finding, and the others still run."""
    yield "program", "ok", f"Coevolve {version('coevolve')} on Python {platform.python_version()}."
    try:
        open_home()
    except Exception as error:  # noqa: BLE001
        yield "home", "problem", f"It cannot be opened: {_cause(error)}"
        return
    for name, check in CHECKS.items():
        try:
            for level, message in check():
                yield name, level, message
        except Exception as error:  # noqa: BLE001
            yield name, "problem", _cause(error)


def _cause(error: Exception) -> str:
    return " ".join(str(error).split()) or type(error).__name__
