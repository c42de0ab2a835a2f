"""Pulling, comparing and rolling back harness versions."""

import os
from pathlib import Path
lazy from urllib.parse import quote, urlencode

from coevolve.cli.base import Arguments, Commands, add_command, open_home, printable, show
from coevolve.schema.errors import Invalid
from coevolve.server.access import OWNER
lazy from coevolve.analysis.edits import diff_files
lazy from coevolve.formats.harness import write_harness
lazy from coevolve.schema.harness import PulledHarness
lazy from coevolve.sdk.connection import Connection
lazy from coevolve.server.api.experiments import Rollback, Routing, post_rollback, pull_harness
lazy from coevolve.server.queries.experiments import experiment_named
lazy from coevolve.server.queries.versions import find_harness


def add_commands(commands: Commands) -> None:
    pulling = add_command(commands, "pull", pull, json=True)
    pulling.add_argument("experiment")
    pulling.add_argument("folder", type=Path)
    pulling.add_argument("--version", default="current", help="a label such as h2, or a hash")
    pulling.add_argument("--tag", action="append", default=[], help="apply the variant that tasks with this tag get")
    pulling.add_argument("--force", action="store_true", help="replace what the folder holds")
    pulling.add_argument("--url", help="pull from a server, with the token in COEVOLVE_TOKEN, instead of this home")
    comparing = add_command(commands, "diff", diff)
    comparing.add_argument("experiment")
    comparing.add_argument("before", help="a label such as h0, or a hash")
    comparing.add_argument("after", nargs="?", default="current")
    rolling = add_command(commands, "rollback", rollback, json=True)
    rolling.add_argument("experiment")
    rolling.add_argument("--harness", help="a label such as h2, or a hash")
    rolling.add_argument("--checkpoint", help="a label such as c1")
    rolling.add_argument("--reason", default="")


def pull(arguments: Arguments) -> None:
    """Write the approved harness to a folder."""
    if arguments.url:
        if not (token := os.environ.get("COEVOLVE_TOKEN")):
            raise Invalid("Set COEVOLVE_TOKEN to a viewer's token to pull from a server.")
        path = f"experiments/{quote(arguments.experiment, safe='')}/harnesses/{quote(arguments.version, safe='')}"
        connection = Connection(arguments.url, token, patience_seconds=5)
        pulled = connection.get(f"{path}?{urlencode({'tag': arguments.tag}, doseq=True)}", PulledHarness)
    else:
        open_home()
        pulled = pull_harness(OWNER, arguments.experiment, arguments.version, Routing(arguments.tag))
    write_harness(pulled.files, arguments.folder, replace=arguments.force)
    wrote = f"Wrote {pulled.label} ({pulled.hash[:12]}) to {arguments.folder}."
    show(arguments, pulled, f"{wrote} The checkpoint in force is {pulled.checkpoint}")


def diff(arguments: Arguments) -> None:
    """Show what differs between two harness versions."""
    open_home()
    experiment = experiment_named(arguments.experiment)
    before, after = (find_harness(experiment, name) for name in (arguments.before, arguments.after))
    signs = {"context": " ", "added": "+", "removed": "-"}
    for file in diff_files(before.files, after.files):
        print(f"--- {before.label}/{file.path}\n+++ {after.label}/{file.path}")
        for hunk in file.hunks:
            print("@@", *(signs[line.kind] + printable(line.text.rstrip("\r\n")) for line in hunk.lines), sep="\n")


def rollback(arguments: Arguments) -> None:
    """Put an earlier harness or checkpoint back in force."""
    if not (arguments.harness or arguments.checkpoint):
        raise Invalid("Name what to go back to, with --harness or --checkpoint.")
    open_home()
    state = post_rollback(
        OWNER, arguments.experiment, Rollback(arguments.harness, arguments.checkpoint, arguments.reason)
    )
    show(arguments, state, f"Now in force: harness {state.harness[:12]} with checkpoint {state.checkpoint}")
