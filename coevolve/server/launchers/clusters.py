"""Attempts on Ray or Slurm. Their runners report into the same folder that a local supervisor would write."""

import hmac
import os
import socket
import sys
import time
from urllib.parse import urlsplit

import msgspec

from coevolve.schema.errors import Conflict
from coevolve.schema.experiment import Cluster
from coevolve.schema.launches import Claim, ClaimRequest, Launch, Output
from coevolve.schema.protocol import Exit
from coevolve.server.launchers import folders
from coevolve.server.launchers.backends import Backend, Status
from coevolve.server.launchers.launches import launch_of
from coevolve.server.launchers.slurm import Slurm
from coevolve.server.models import Attempt
from coevolve.server.queries.actors import job_token
lazy from coevolve.server.launchers import runner
lazy from coevolve.server.launchers.ray import Ray

SILENT_SECONDS = 10
_LOOPBACK = ("127.0.0.1", "localhost", "::1")


def backend(cluster: Cluster) -> Backend:
    if cluster.launcher == "slurm":
        return Slurm()
    return Ray(cluster)


def submit(attempt: Attempt, cluster: Cluster, urls: list[str]) -> str:
    """Safe to repeat. Returns the cluster's id for the job."""
    python = cluster.python or (sys.executable if cluster.launcher == "slurm" else "python")
    variables = {**folders.address_variables(urls), runner.TICKET_VARIABLE: job_token(attempt.pk, "launch")}
    if "COEVOLVE_JOB_URL" not in os.environ and all(urlsplit(url).hostname in _LOOPBACK for url in urls):
        variables[runner.MACHINE_VARIABLE] = socket.gethostname()
    resources = attempt.job.experiment.settings.job(attempt.job.kind).resources
    return backend(cluster).submit(attempt, [python, "-P", "-m", runner.__name__], variables, resources)


def claim(attempt: Attempt, request: ClaimRequest) -> Launch:
    if attempt.stop or folders.has_exit(attempt.folder):
        raise Conflict("This attempt has been stopped.")
    folders.record(attempt.folder, "started", Claim(request.urls, request.claimant))
    store_output(attempt, Output(request.claimant, 0, b""))
    return launch_of(attempt)


def _require_claimant(attempt: Attempt, claimant: str) -> None:
    first = folders.claim_of(attempt.folder)
    if first is None or not hmac.compare_digest(first.claimant.encode(), claimant.encode()):
        raise Conflict("Another runner has claimed this attempt.")


def store_output(attempt: Attempt, output: Output) -> int:
    """Returns the size of the log. Its time of change is when the runner was last heard."""
    _require_claimant(attempt, output.claimant)
    attempt.log_path.touch()
    with attempt.log_path.open("r+b") as log:
        if output.offset <= log.seek(0, os.SEEK_END):
            log.seek(output.offset)
            log.write(output.data)
        return log.seek(0, os.SEEK_END)


def store_exit(attempt: Attempt, claimant: str, ending: Exit) -> None:
    _require_claimant(attempt, claimant)
    folders.record(attempt.folder, "exit.json", ending)


def is_silent(attempt: Attempt) -> bool:
    return not attempt.log_path.exists() or time.time() - attempt.log_path.stat().st_mtime > SILENT_SECONDS


def recover_exit(attempt: Attempt, cluster: Cluster, status: Status | None) -> None:
    """The cluster has ended the job or forgotten it, and its runner did not say so: the server may have been away."""
    started, title = folders.has_started(attempt.folder), cluster.launcher.title()
    log, _, last = (output := backend(cluster).output(attempt)).rpartition(runner.ENDING_PREFIX)
    try:
        ending = msgspec.json.decode(last.partition(b"\n")[0], type=Exit)
    except msgspec.DecodeError:
        if not is_silent(attempt):
            return
        log, said = output, f"{title} says: {status.words.rstrip('. ')}." if status else f"{title} has forgotten it."
        if started and not status:
            ending = Exit(None)
        else:
            how = "It ended without a report." if started else "It did not start."
            ending = Exit(None, f"{how} {said}" + (f" Its last output: {folders.last_line(log)}" if log else ""))
    folders.make(attempt.folder)
    with attempt.log_path.open("ab") as file:
        file.write(log.split(runner.LOG_PREFIX, 1)[-1][file.tell() :])
    folders.record(attempt.folder, "exit.json", ending)
