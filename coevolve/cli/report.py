"""Printing or saving a report."""

import sys
from pathlib import Path

from coevolve.cli.base import Arguments, Commands, add_command, open_home
from coevolve.schema.errors import Invalid
lazy from coevolve.server.rendering.reports import export

SUFFIXES = {".txt": "text", ".html": "html", ".md": "markdown", ".csv": "csv", ".json": "json"}


def add_commands(commands: Commands) -> None:
    parser = add_command(commands, "report", report, json=True)
    parser.add_argument("experiment")
    parser.add_argument("--round", type=int, metavar="N", help="report on this round alone; 0 is the baseline")
    parser.add_argument("--format", choices=[*SUFFIXES.values(), "md"], help="by default, from --output's suffix")
    parser.add_argument("--output", type=Path, metavar="FILE")


def report(arguments: Arguments) -> None:
    """Print an experiment's report, or save it as HTML, Markdown, CSV or JSON."""
    output = arguments.output
    if arguments.json and not output and arguments.format not in (None, "json"):
        raise Invalid(f"--json prints JSON, so --format {arguments.format} needs --output.")
    open_home()
    if output:
        wanted = arguments.format or SUFFIXES.get(output.suffix.lower(), "json" if arguments.json else "text")
        output.write_bytes(export(arguments.experiment, wanted, arguments.round).encode())  # type: ignore[arg-type]
        print(f"Wrote {output}.", file=sys.stderr)
    if arguments.json or not output:
        wanted = "json" if arguments.json else arguments.format or "text"
        sys.stdout.buffer.write(export(arguments.experiment, wanted, arguments.round).encode())  # type: ignore[arg-type]
