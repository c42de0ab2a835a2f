"""Jobs, their logs and metrics, and the audit log, as the API gives them."""

from collections.abc import Callable
from datetime import datetime
from typing import Any

from django.db.models import QuerySet
from msgspec import Struct

from coevolve.schema.errors import NotFound
from coevolve.server.models import Attempt, AuditEvent, Job, Metric
from coevolve.server.queries import job_progress
from coevolve.server.queries.audit_log import find_events
from coevolve.server.queries.paging import Page, page_of

LOG_BYTES = 256 * 1024


class JobRecord(Struct):
    id: int
    experiment: str
    round: int
    kind: str
    state: str
    error: str
    harness: str
    checkpoint: str
    progress_done: int
    progress_total: int
    created_at: datetime
    activity_at: datetime | None
    """Its last lease, step, metric or change in progress."""
    finished_at: datetime | None


class AttemptRecord(Struct):
    number: int
    state: str
    exit_code: int | None
    error: str
    cluster_id: str
    """Its id on Ray or Slurm; empty for a local process."""
    note: str
    """What it is waiting for."""
    started_at: datetime | None
    finished_at: datetime | None


class MetricRecord(Struct):
    id: int
    attempt: int
    name: str
    step: int
    value: float | None
    """Null for NaN or infinity."""


class LogPiece(Struct):
    text: str
    start: int
    end: int
    """Byte offsets. Ask again from `end` to follow the log."""
    size: int


class AuditRecord(Struct):
    id: int
    experiment: str | None
    actor: str
    action: str
    message: str
    data: dict[str, Any]
    created_at: datetime


def list_jobs(experiment: str, kind: str, state: str, cursor: int | None, limit: int) -> Page[JobRecord]:
    jobs = Job.objects.filter(**_given(experiment__name=experiment, kind=kind, state=state, pk__lt=cursor))
    return _page(JobRecord, _job_rows(jobs.order_by("-pk")), limit)


def find_job(job_id: int) -> JobRecord:
    if row := _job_rows(Job.objects.filter(pk=job_id)).first():
        return JobRecord(*row)
    raise NotFound(f"There is no job {job_id}.")


def _job_rows(jobs: QuerySet[Job]) -> QuerySet[Job, Any]:
    joined = {
        "experiment": "experiment__name",
        "round": "round__number",
        "harness": "harness__hash",
        "checkpoint": "checkpoint__reference",
    }
    return jobs.values_list(*(joined.get(name, name) for name in JobRecord.__struct_fields__))


def attempts_of(job_id: int) -> list[AttemptRecord]:
    rows = Attempt.objects.filter(job=job_id).values_list(*AttemptRecord.__struct_fields__)
    return [AttemptRecord(*row) for row in rows]


def list_metrics(job_id: int, name: str, cursor: int | None, limit: int) -> Page[MetricRecord]:
    metrics = Metric.objects.filter(attempt__job=job_id, **_given(name=name, pk__gt=cursor)).order_by("pk")
    return _page(MetricRecord, metrics.values_list("pk", "attempt__number", "name", "step", "value"), limit)


def read_log(job_id: int, number: int | None = None, start: int | None = None) -> LogPiece:
    """By default, the end of the last attempt's log."""
    attempt = Attempt.objects.filter(job=job_id, **_given(number=number)).last()
    if attempt is None and number is not None:
        raise NotFound(f"Job {job_id} has no attempt {number}.")
    if attempt is None:
        return LogPiece("", 0, 0, 0)
    size = job_progress.log_size(attempt.log_path)
    start = max(0, size - LOG_BYTES) if start is None else min(start, size)
    text, end = job_progress.read_log(attempt.log_path, start, LOG_BYTES)
    return LogPiece(text, start, end, max(size, end))


def list_audit(experiment: str, actor: str, action: str, cursor: int | None, limit: int) -> Page[AuditRecord]:
    page = find_events(experiment=experiment, actor=actor, action=action, before=cursor, limit=limit)
    return Page([_audit_record(event) for event in page.results], page.cursor)


def _audit_record(event: AuditEvent) -> AuditRecord:
    experiment = event.experiment.name if event.experiment else None
    return AuditRecord(event.pk, experiment, event.actor, event.action, event.message, event.data, event.created_at)


def _given(**lookups: str | int | None) -> dict[str, str | int]:
    return {name: value for name, value in lookups.items() if value is not None and value != ""}


def _page[Record](record: Callable[..., Record], rows: QuerySet[Any, Any], limit: int) -> Page[Record]:
    page = page_of(list(rows[: limit + 1]), limit, lambda row: row[0])
    return Page([record(*row) for row in page.results], page.cursor)
