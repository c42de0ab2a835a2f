"""What `coevolve doctor` looks at. Each check only reads, and says what to do about what it finds."""

import os
import shutil
from collections.abc import Callable, Iterator
from datetime import timedelta
from ipaddress import ip_address
from pathlib import Path
from typing import Literal

import httpx
from django.conf import settings
from django.core import checks
from django.db import connection
from django.utils import timezone
lazy import redis

from coevolve.server import home
from coevolve.server.database.choice import SQLITE_FILE
from coevolve.server.models import Attempt, AuditEvent, Experiment, Job
from coevolve.server.queries.sql import fetch

Findings = Iterator[tuple[Literal["ok", "warning", "problem"], str]]
_NETWORK_FILESYSTEMS = (
    "nfs",
    "cifs",
    "smb",
    "lustre",
    "gpfs",
    "ceph",
    "beegfs",
    "fuse.sshfs",
    "fuse.s3fs",
    "fuse.gcsfuse",
)


def _home() -> Findings:
    path, free = home.home(), shutil.disk_usage(home.home()).free
    text = f"{path}, with {free / 1e9:,.1f} GB free."
    yield ("ok", text) if free > 2e9 else ("warning" if free > 1e8 else "problem", f"{text} Make room on its disk.")
    if path.stat().st_mode & 0o011:
        for name in ("secret_key", SQLITE_FILE):
            if (path / name).exists() and (path / name).stat().st_mode & 0o066:
                yield "problem", f"Other users of this machine can open {name}. Run: chmod 700 {path}"


def _database() -> Findings:
    version = ".".join(map(str, connection.get_database_version()))
    if home.database_url():
        [(size,)] = fetch("SELECT pg_database_size(current_database())")
        yield "ok", f"PostgreSQL {version}, {size / 1e6:,.1f} MB."
        return
    file = Path(connection.settings_dict["NAME"])
    [(damage,), *_] = fetch("PRAGMA quick_check(1)")
    if damage == "ok":
        [(size,)] = fetch("SELECT page_count * page_size FROM pragma_page_count, pragma_page_size")
        yield "ok", f"SQLite {version}, {size / 1e6:,.1f} MB, intact."
    else:
        yield "problem", f"It is damaged, so restore a backup. SQLite says: {' '.join(damage.split())}"
    if (kind := _filesystem(file)).startswith(_NETWORK_FILESYSTEMS):
        yield "problem", f"SQLite is not safe on {kind}. Move the home to a local disk, or use PostgreSQL."


def _filesystem(path: Path) -> str:
    table = Path("/proc/mounts")
    mounts = (
        {point: kind for _, point, kind, *_ in map(str.split, table.read_text().splitlines())} if table.exists() else {}
    )
    return next((mounts[str(folder)] for folder in path.resolve().parents if str(folder) in mounts), "")


def _redis() -> Findings:
    if url := home.redis_url():
        redis.Redis.from_url(url, socket_timeout=5, socket_connect_timeout=5).ping()
        yield "ok", "It answers."


def _server() -> Findings:
    if not (servers := home.running_servers()):
        running = Experiment.objects.filter(status=Experiment.Status.RUNNING).count()
        waiting = f"None runs, and {running} experiment(s) wait for `coevolve serve`."
        yield ("warning", waiting) if running else ("ok", "None runs, and no experiment waits for one.")
        return
    for server in servers:
        try:
            httpx.get(f"{server.url}/healthz", timeout=30, trust_env=False).raise_for_status()
        except httpx.HTTPError as error:
            yield "problem", f"Process {server.pid} does not answer at {server.url} ({error}). Restart it."
        else:
            yield "ok", f"It answers at {server.url}."
    if not all(_is_loopback(server.host) for server in servers) and not settings.PUBLIC_URL:
        yield "warning", "Other machines reach it without TLS. Put a proxy in front, and set COEVOLVE_PUBLIC_URL."
    long_ago = timezone.now() - timedelta(minutes=2)
    for job in Attempt.objects.filter(state=Job.State.QUEUED, created_at__lt=long_ago).values_list("job", flat=True):
        yield "warning", f"Job {job} has waited over two minutes to start. See its page, and the server's log."


def _is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _deployment() -> Findings:
    if settings.PUBLIC_URL:
        found = checks.run_checks(include_deployment_checks=True, tags=[checks.Tags.security])
        if not settings.PUBLIC_URL.startswith("https:"):
            yield "warning", f"{settings.PUBLIC_URL} has no TLS, so tokens and sessions cross the network in the clear."
        elif found:
            yield from (("warning", each.msg) for each in found)
        else:
            yield "ok", f"{settings.PUBLIC_URL} passes Django's deployment checks."


def _experiments() -> Findings:
    experiments = list(Experiment.objects.select_related("checkpoint").order_by("name"))
    yield "ok", f"{len(experiments)} registered."
    for experiment in experiments:
        name, reference = experiment.name, experiment.checkpoint.reference
        if reference.startswith(f"{home.home()}/") and not Path(reference).exists():
            yield "problem", f"{name}: the checkpoint in force is missing from {reference}."
        if experiment.status == Experiment.Status.FAILED:
            yield "warning", f"{name} failed. {experiment.reason}"
        if experiment.status not in (Experiment.Status.FINISHED, Experiment.Status.CANCELLED):
            yield from _job_needs(experiment)


def _job_needs(experiment: Experiment) -> Findings:
    name, chosen = experiment.name, experiment.settings
    if not Path(experiment.path).parent.is_dir():
        yield "problem", f"{name}: {experiment.path} is gone. Put it back, or `coevolve register` its new place."
    named = {variable for job in (chosen.rollout, chosen.evolve, chosen.train) if job for variable in job.env}
    named |= {chosen.evolve.api_key_env or "", chosen.webhook.secret_env if chosen.webhook else ""}
    if unset := sorted(named - {"", *os.environ}):
        yield "warning", f"{name} needs {', '.join(unset)} in the server's environment, and this shell lacks it."


def _backups() -> Findings:
    if home.database_url() and not shutil.which("pg_dump"):
        yield "warning", "`coevolve backup` needs pg_dump, which is not on PATH."
    if last := AuditEvent.objects.filter(action="home.backup").order_by("pk").last():
        yield "ok", f"The last was made on {last.created_at:%Y-%m-%d at %H:%M} UTC."
    elif Experiment.objects.exists():
        yield "warning", "None has been made. `coevolve backup FOLDER` makes one."


CHECKS: dict[str, Callable[[], Findings]] = {
    "home": _home,
    "database": _database,
    "redis": _redis,
    "server": _server,
    "deployment": _deployment,
    "experiments": _experiments,
    "backups": _backups,
}
