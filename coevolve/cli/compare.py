"""Is run B better than run A?"""

import argparse
import sys

from coevolve.cli.base import Arguments, Commands, add_command, open_home, show
from coevolve.schema.errors import Invalid
lazy from coevolve.gate import Policy
lazy from coevolve.gate.comparison import shortfall
lazy from coevolve.server.queries.comparisons import compare_runs
lazy from coevolve.server.rendering.comparisons import as_text

NOT_MET = 3
"""The exit status, apart from those of an error (1) and of wrong usage (2)."""


def add_commands(commands: Commands) -> None:
    parser = add_command(commands, "compare", compare, json=True)
    parser.add_argument("a", metavar="A", help="the baseline run")
    parser.add_argument("b", metavar="B", help="the run to judge")
    gate = parser.add_argument_group("as a CI gate")
    gate.add_argument(
        "--require",
        choices=["better", "no-worse", "no-proven-loss"],
        help=f"exit with status {NOT_MET} unless B is shown to be better, is shown to lose at most the margin, "
        "or is not shown to be worse",
    )
    gate.add_argument(
        "--margin", type=_share, metavar="SHARE", help="the loss that no-worse allows, of the reward range (0.03)"
    )
    gate.add_argument("--allow-missing", action="store_true", help="let B pass although it lacks some of A's tasks")


def _share(text: str) -> float:
    if not text.replace(".", "", 1).isdecimal() or float(text) >= 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a share below 1; three points are 0.03")
    return float(text)


def compare(arguments: Arguments) -> None:
    """Compare run B with run A, paired by task id."""
    if arguments.margin is not None and arguments.require != "no-worse":
        raise Invalid("--margin goes with --require no-worse.")
    open_home()
    result = compare_runs(arguments.a, arguments.b)
    show(arguments, result, as_text(result))
    if not arguments.require:
        return
    why = shortfall(result, arguments.require, Policy().margin if arguments.margin is None else arguments.margin)
    # A run that stopped before its hard tasks must not pass on its easy ones.
    if not why and result.only_in_a and not arguments.allow_missing:
        why = f"B lacks {result.only_in_a:,} of A's tasks (--allow-missing accepts that)"
    if why:
        print(f"coevolve: --require {arguments.require} is not met: {why}.", file=sys.stderr)
        sys.exit(NOT_MET)
