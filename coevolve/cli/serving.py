"""Starting and stopping this home's server."""

import argparse
import fcntl
import os
import signal
import sys
import time
from collections import Counter
from typing import IO
lazy import socket
lazy import subprocess
lazy from urllib.parse import urlsplit

from coevolve.cli.accounts import sign_in_line
from coevolve.cli.base import Arguments, Commands, add_command, open_home, port
from coevolve.schema.errors import CoevolveError, Conflict
lazy from coevolve.server import home
lazy from coevolve.server.asgi import Server
lazy from coevolve.server.launchers.supervisor import send
lazy from coevolve.server.models import Attempt, Experiment
lazy from coevolve.server.tasks import background, reconciler
lazy from coevolve.server.tasks.reconciler import active_attempts

DEFAULT_PORT = 8000


def add_commands(commands: Commands) -> None:
    parser = add_command(commands, "serve", serve)
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=port, default=DEFAULT_PORT, help="0 picks a free one")
    parser.add_argument("--on-demand", action="store_true", help=argparse.SUPPRESS)
    add_command(commands, "stop", stop).add_argument("--all", action="store_true", help="end jobs on clusters too")


def listen(host: str, number: int) -> socket.socket:
    try:
        listener = socket.create_server((host, number), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else str(error)
        raise Conflict(f"Cannot listen on {host} port {number}: {cause}. Choose another with --port.") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _claim_home() -> IO[str]:
    """Servers can share a PostgreSQL database. The embedded one has a single server."""
    claim = (home.home() / "server.lock").open("a+")
    # A server that has just been stopped may hold it for an instant more.
    for _ in range(10):
        if home.try_lock(claim, fcntl.LOCK_SH if home.database_url() else fcntl.LOCK_EX):
            return claim
        time.sleep(0.02)
    claim.close()
    where = f" at {server.url} (port {server.port})" if (server := home.running_server()) else ""
    raise Conflict(f"This home already has a server{where}. `coevolve stop` stops it.")


def serve(arguments: Arguments) -> None:
    """Run the web server, the queue and the reconciler."""
    if (running := home.running_server()) and running.on_demand and running.is_here:
        if arguments.port != running.port:
            listen(arguments.host, arguments.port).close()
        _stop_servers([running])
    with _claim_home(), listen(arguments.host, arguments.port) as listener:
        address = home.Address(os.getpid(), arguments.host, listener.getsockname()[1], arguments.on_demand)
        called = (os.environ.get("COEVOLVE_JOB_URL", ""), address.outside_url)
        hosts = [
            os.environ.get("COEVOLVE_HOSTS", ""),
            arguments.host,
            *(urlsplit(url).hostname or "" for url in called),
        ]
        os.environ["COEVOLVE_HOSTS"] = " ".join(hosts)
        home.announce(address)
        open_home()
        # uvicorn raises the signal again once it has shut down, which must not end the process before the queue.
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: sys.exit(0))
        try:
            with background.running():
                server = Server()
                print(f"Coevolve is serving {home.home()} at {address.url}", flush=True)
                if not arguments.on_demand:
                    print(sign_in_line(address.url), flush=True)
                server.run([listener])
        finally:
            print(_farewell(address), flush=True)


def _farewell(address: home.Address) -> str:
    if others := [server.url for server in home.running_servers() if server != address]:
        return f"\nThis server has stopped. Experiments go on at {', '.join(others)}."
    lines = ["\nThe server has stopped."]
    if names := Experiment.objects.filter(status=Experiment.Status.RUNNING).order_by("name"):
        lines.append(f"Waiting for it: {', '.join(experiment.name for experiment in names)}.")
    if attempts := active_attempts():
        lines.append(f"Still running: {describe(attempts)}. `{stop_command(attempts)}` ends them.")
    if names or attempts:
        lines.append(f"To go on: coevolve serve --host {address.host} --port {address.port}")
    return "\n".join(lines)


def describe(attempts: list[Attempt]) -> str:
    """Such as `4 rollout jobs on Ray, 1 train job`."""
    counts = Counter((a.job.kind, f" on {a.cluster.launcher.title()}" if a.cluster else "") for a in attempts)
    return ", ".join(f"{count} {kind} job{'s' * (count > 1)}{place}" for (kind, place), count in counts.items())


def stop_command(attempts: list[Attempt]) -> str:
    return "coevolve stop --all" if any(attempt.cluster for attempt in attempts) else "coevolve stop"


def ensure_server(number: int | None) -> tuple[home.Address, bool]:
    """This home's server, and whether this call started it. It is detached, so it outlives the caller."""
    with home.lock("start.lock"):
        if server := home.running_server():
            return server, False
        try:
            listen("127.0.0.1", DEFAULT_PORT if number is None else number).close()
        except Conflict:
            if number is not None:
                raise
            number = 0
        command = [sys.executable, "-P", "-m", "coevolve.cli", "serve", "--on-demand"]
        command += ["--port", str(DEFAULT_PORT if number is None else number)]
        log_path = home.private_file("server.log")
        with log_path.open("a") as log:
            process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True
            )
        while process.poll() is None:
            if started := [server for server in home.running_servers() if server.pid == process.pid]:
                return started[0], True
            time.sleep(0.02)
    last_line = log_path.read_text(errors="replace").strip().rpartition("\n")[2]
    raise CoevolveError(f"The server did not start: {last_line}")


def _stop_servers(servers: list[home.Address]) -> None:
    send(signal.SIGTERM, *(server.pid for server in servers))
    deadline = time.monotonic() + 20
    while left := [server.pid for server in home.running_servers() if server in servers]:
        if time.monotonic() > deadline:
            send(signal.SIGKILL, *left)
        time.sleep(0.02)


def stop_everything(*, on_clusters: bool = True) -> str:
    """Returns what it did, in words."""
    _stop_servers(servers := [server for server in home.running_servers() if server.is_here])
    done = {0: "No server was running", 1: "Stopped the server"}.get(len(servers), f"Stopped {len(servers)} servers")
    if others := home.running_servers():
        return f"{done} here. Experiments and their jobs go on at {', '.join(server.url for server in others)}."
    chosen = [attempt for attempt in reconciler.active_attempts() if on_clusters or not attempt.cluster]
    if stubborn := reconciler.stop_all(chosen):
        raise CoevolveError(f"{done}, but these have not ended yet: {describe(stubborn)}. {stubborn[0].note}")
    done += f"; ended {len(chosen)} job(s)."
    if left := reconciler.active_attempts():
        done += f" Still running: {describe(left)}. `{stop_command(left)}` ends them."
    return done


def stop(arguments: Arguments) -> None:
    """Stop this home's server and its local jobs. Experiments resume at the next start."""
    open_home()
    print(stop_everything(on_clusters=arguments.all))
