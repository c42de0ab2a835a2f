"""Bringing in results that already exist."""

import sys
import time
from pathlib import Path

import msgspec

from coevolve.cli.base import Arguments, Commands, add_command, open_home, say, show
lazy from coevolve.formats.importers.files import Choices
lazy from coevolve.server import home
lazy from coevolve.server.access import OWNER
lazy from coevolve.server.actions.imports import LOCK, import_results
lazy from coevolve.server.queries.imports import import_summary
lazy from coevolve.server.queries.runs import RunSummary

PROGRESS_SECONDS = 3


def add_commands(commands: Commands) -> None:
    parser = add_command(commands, "import", import_files, json=True)
    parser.add_argument("paths", nargs="+", type=Path, metavar="PATH", help="files, folders or zips; gzip is unpacked")
    parser.add_argument("--run", required=True, metavar="NAME", help="several versions become NAME.version")
    parser.add_argument("--repeat", action="store_true", help="count content that the run has as further attempts")
    tables = parser.add_argument_group("where a file leaves it open")
    tables.add_argument("--id-column", default="", metavar="NAME", help="holds the task id; '#' numbers the rows")
    tables.add_argument(
        "--score-column",
        action="append",
        default=[],
        metavar="NAME",
        help="the column, scorer or reward key that holds the score; repeat it for a column for each version",
    )
    tables.add_argument("--version-column", default="", metavar="NAME", help="tells versions apart; or none")
    tables.add_argument(
        "--score-range", nargs=2, type=float, default=[], metavar=("LOW", "HIGH"), help="the scores that become 0 and 1"
    )


def import_files(arguments: Arguments) -> None:
    """Import results and traces: tau-bench, Harbor, Inspect, chats, OpenTelemetry, score tables and more."""
    open_home()
    spoke = time.monotonic()

    def progress(share: float, trajectories: int) -> None:
        nonlocal spoke
        if time.monotonic() - spoke > PROGRESS_SECONDS:
            spoke = time.monotonic()
            print(f"{share:4.0%}  {trajectories:,} trajectories", file=sys.stderr, flush=True)

    choices = Choices(**{name: getattr(arguments, name) for name in Choices.__struct_fields__})
    if home.is_locked(home.home() / LOCK):
        print("Waiting for another import to end.", file=sys.stderr, flush=True)
    result = import_results(OWNER, arguments.run, arguments.paths, choices, progress)
    summary = import_summary(arguments.run, result.runs)
    lines = [f"Read {', '.join(result.formats)}.", f"Trajectories added: {result.added:,}.", *result.notes]
    if arguments.json:
        say(arguments, "\n".join(lines))
    lines += ["", *map(_describe, summary["runs"])]
    if len(result.runs) > 1:
        lines += ["", f"To compare two: coevolve compare {result.runs[0]} {result.runs[1]}"]
    show(arguments, msgspec.structs.asdict(result) | summary, "\n".join(lines))


def _describe(summary: RunSummary) -> str:
    lines = [
        summary.run,
        f"  Trajectories: {summary.trajectories:,}, {summary.scored:,} of {summary.trajectories:,} scored. "
        f"Tasks: {summary.tasks:,}. Steps: {summary.steps:,}.",
    ]
    if summary.mean_reward is None:
        return "\n".join([*lines, "  No rewards received."])
    lines.append(f"  Mean reward: {summary.mean_reward:.3f}")
    if (estimate := summary.estimate) and summary.tasks > 1:
        lines[-1] += f" (95% interval by task: {estimate.low:.3f} to {estimate.high:.3f})"
    if summary.unscored:
        lines.append(f"  With the {summary.unscored:,} unscored as zero: {summary.mean_reward_unscored_as_zero:.3f}")
    if len(summary.pass_hat_k) > 1:
        lines.append("  " + "  ".join(f"pass^{k} {share:.3f}" for k, share in summary.pass_hat_k.items()))
    return "\n".join(lines)
