"""Registering, listing and controlling experiments."""

from pathlib import Path

from coevolve.cli.base import Arguments, Commands, add_command, open_home, show
from coevolve.server.access import OWNER
lazy from coevolve.server.actions import experiments
lazy from coevolve.server.api.experiments import Control, control_experiment, list_experiments
lazy from coevolve.server.queries.experiments import first_evidence_note

CONTROLS = {
    "pause": "Let an experiment's running work finish, and start nothing new.",
    "resume": "Resume a paused or cancelled experiment.",
    "cancel": "End an experiment's jobs. What it stored stays.",
    "retry": "Try a failed experiment again from where it failed.",
}


def add_commands(commands: Commands) -> None:
    add_command(commands, "register", register).add_argument(
        "file", type=Path, help="an experiment.toml, or its folder"
    )
    add_command(commands, "status", status, json=True)
    for name, description in CONTROLS.items():
        parser = commands.add_parser(name, help=description, description=description)
        parser.add_argument("experiment")
        parser.set_defaults(handler=control, control=name)


def register(arguments: Arguments) -> None:
    """Add an experiment without starting it, so that an admin can start it from the dashboard."""
    open_home()
    experiment = experiments.register(OWNER, arguments.file)
    print(f"{experiment.name} is {experiment.status}.\n{first_evidence_note(experiment)}".rstrip())


def status(arguments: Arguments) -> None:
    """List this home's experiments and where each stands."""
    open_home()
    listing = list_experiments(OWNER)
    lines = [
        f"{each.name}: {each.status}, round {each.round} of {each.rounds} ({each.phase}). {each.reason}".rstrip()
        for each in listing.results
    ]
    show(arguments, listing, "\n".join(lines) or "No experiments yet. `coevolve init DIR` writes one.")


def control(arguments: Arguments) -> None:
    open_home()
    state = control_experiment(OWNER, arguments.experiment, Control(arguments.control))
    print(f"{state.name} is {state.status}.")
