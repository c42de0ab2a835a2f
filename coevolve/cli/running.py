"""Starting an experiment, and following it to its report."""

import importlib.util
import signal
import sys
import time
from argparse import BooleanOptionalAction
from datetime import UTC, datetime
from pathlib import Path

from coevolve.cli.accounts import login_link
from coevolve.cli.base import Arguments, Commands, add_command, open_home, port, say, show
from coevolve.cli.serving import describe, ensure_server, stop_command, stop_everything
from coevolve.schema.assets import ASSETS
from coevolve.schema.errors import CoevolveError, SetupError
from coevolve.server.access import OWNER, POLICY
lazy from coevolve.cli.progress import follow
lazy from coevolve.server import home
lazy from coevolve.server.actions import experiments
lazy from coevolve.server.models import Decision, Experiment
lazy from coevolve.server.queries.experiments import controls, experiment_named
lazy from coevolve.server.queries.reports import experiment_report
lazy from coevolve.server.rendering.reports import as_text
lazy from coevolve.server.tasks import reconciler
lazy from coevolve.server.tasks.reconciler import active_attempts

STARTED = datetime.now(UTC)


def add_commands(commands: Commands) -> None:
    demo_parser = add_command(commands, "demo", demo, json=True)
    demo_parser.add_argument("--rounds", type=int)
    demo_parser.add_argument("--seed", type=int)
    run_parser = add_command(commands, "run", run, json=True)
    run_parser.add_argument("file", type=Path, help="an experiment.toml, or its folder")
    for parser in (demo_parser, run_parser):
        parser.add_argument(
            "--auto-approve",
            action=BooleanOptionalAction,
            help="approve what passes the gate; kept with the experiment",
        )
        parser.add_argument("--port", type=port, help="for a server that this command starts; by default 8000 if free")


def run(arguments: Arguments) -> None:
    """Start or resume an experiment, follow it to its end and print the report."""
    name, server, ours = _begin(arguments, arguments.file, {})
    try:
        _follow(arguments, name, server)
    except KeyboardInterrupt:
        say(arguments, _still_running(name, server))
        raise
    stopped = ours and _stop_if_unused(name, server)
    _report(arguments, name)
    if ours and not stopped:
        say(arguments, f"The dashboard stays at {server.url}/experiments/{name} until `coevolve stop`.")
    elif ours:
        say(arguments, "`coevolve serve` shows it in the dashboard.")


def demo(arguments: Arguments) -> None:
    """Run the built-in experiment on a small real model, and serve the dashboard."""
    if missing := [name for name in ("torch", "transformers", "peft") if not importlib.util.find_spec(name)]:
        raise SetupError(f"The demo needs {', '.join(missing)}. In the checkout, run: pip install '.[local]'")
    overrides = {key: getattr(arguments, key) for key in ("rounds", "seed") if getattr(arguments, key) is not None}
    if arguments.seed:
        overrides["name"] = f"phone-assistant-seed-{arguments.seed}"
    name, server, ours = _begin(arguments, ASSETS / "fixtures" / "demo", overrides)
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: sys.exit(1))
    try:
        _follow(arguments, name, server)
        _report(arguments, name)
        if not arguments.json:
            say(arguments, f"The dashboard stays at {server.url}/experiments/{name}. Ctrl-C stops it.")
            while home.running_server():
                time.sleep(1)
    finally:
        if ours and home.running_servers() == [server]:
            say(arguments, f"\n{stop_everything()} Run this again to go on from here.")
        elif home.running_server():
            say(arguments, _still_running(name, server))


def _still_running(name: str, server: home.Address) -> str:
    attempts = [attempt for attempt in active_attempts() if attempt.job.experiment.name == name]
    return (
        f"\n{name} goes on at {server.url}{f', with {describe(attempts)}' if attempts else ''}.\n"
        f"Run this again to follow it. `coevolve cancel {name}` ends its jobs; "
        f"`{stop_command(attempts)}` stops the server too. Both can be resumed."
    )


def _begin(arguments: Arguments, file: Path, overrides: dict[str, object]) -> tuple[str, home.Address, bool]:
    open_home()
    experiment = experiments.register(OWNER, file, **overrides)
    server, ours = ensure_server(arguments.port)
    if arguments.auto_approve is not None:
        experiments.set_auto_approve(OWNER, experiment.pk, arguments.auto_approve)
    experiment.refresh_from_db()
    if experiment.status == experiment.Status.FINISHED:
        say(arguments, f"{experiment.name} has already finished, so this is its stored report. A new name starts over.")
    if experiment.status == experiment.Status.REGISTERED:
        experiments.start(OWNER, experiment.pk, experiment.auto_approve)
    for control in {"resume", "retry"} & set(controls(experiment)):
        getattr(experiments, control)(OWNER, experiment.pk)
    if not ours and arguments.port not in (None, 0, server.port):
        say(arguments, f"This home's server already runs on port {server.port}; using that.")
    say(arguments, f"Running {experiment.name}{', approving what passes the gate' if experiment.auto_approve else ''}.")
    say(arguments, f"Sign in: {login_link(server.url)}")
    return experiment.name, server, ours


def _follow(arguments: Arguments, name: str, server: home.Address) -> None:
    follow(name, server, lambda line: say(arguments, line))


def _stop_if_unused(name: str, server: home.Address) -> bool:
    """The server stays for other experiments, and for people who have been deciding in it."""
    busy = Experiment.objects.filter(status__in=[Experiment.Status.RUNNING, Experiment.Status.PAUSED])
    by_people = Decision.objects.filter(experiment__name=name, created_at__gt=STARTED).exclude(actor=POLICY.name)
    if busy.exists() or by_people.exists() or home.running_servers() != [server]:
        return False
    # Workers that were told to leave get a moment to do so, and so end as a success.
    deadline = time.monotonic() + 3
    while reconciler.active_attempts() and time.monotonic() < deadline:
        time.sleep(0.05)
    stop_everything()
    return True


def _report(arguments: Arguments, name: str) -> None:
    experiment = experiment_named(name)
    report = experiment_report(experiment)
    show(arguments, report, f"\n{as_text(report)}")
    if experiment.status != experiment.Status.FINISHED:
        ending = "failed" if experiment.status == experiment.Status.FAILED else "was cancelled"
        raise CoevolveError(f"{name} {ending}. {experiment.reason}\nNothing is lost: run it again to go on from here.")
