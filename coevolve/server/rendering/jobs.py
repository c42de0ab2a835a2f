"""The live parts of the job pages."""

from typing import Any

from django.utils.html import format_html

from coevolve.schema.errors import NotFound
from coevolve.server.models import Attempt, Job
from coevolve.server.queries.job_progress import curves, progress_of, read_log
from coevolve.server.queries.paging import page_of
from coevolve.server.rendering.charts import plain
from coevolve.server.rendering.regions import Update, feed, region

PAGE_JOBS = 30
LOG_BYTES = 64_000


def get_job(pk: int) -> Job:
    job = Job.objects.select_related("experiment", "round", "harness", "checkpoint").filter(pk=pk).first()
    if job is None:
        raise NotFound(f"There is no job {pk}.")
    return job


@region("jobs", "jobs/list.html#list", poll=2)
def job_list(experiment: str, before: int | None) -> dict[str, Any]:
    jobs = Job.objects.select_related("experiment", "round").defer("result")
    if experiment:
        jobs = jobs.filter(experiment__name=experiment)
    ended = jobs.exclude(state__in=Job.ACTIVE).order_by("-pk")
    if before:
        ended = ended.filter(pk__lt=before)
    page = page_of(list(ended[: PAGE_JOBS + 1]), PAGE_JOBS, lambda job: job.pk)
    rows = progress_of([*jobs.filter(state__in=Job.ACTIVE).order_by("pk")[:300], *page.results])
    return {
        "active": [row for row in rows if row.active],
        "ended": [row for row in rows if not row.active],
        "experiment": experiment,
        "before": before,
        "older": page.cursor,
    }


@region("job", "jobs/job.html#status", poll=2)
def job_status(job: int) -> dict[str, Any]:
    row = get_job(job)
    return {"row": progress_of([row])[0], "job": row, "proposals": row.proposals.only("summary", "state", "job")}


@region("job_attempts", "jobs/job.html#attempts", every=1)
def job_attempts(job: int, shown: int) -> dict[str, Any]:
    return {"attempts": get_job(job).attempts.all(), "shown": shown}


@region("job_curves", "jobs/job.html#curves", poll=60)
def job_curves(job: int) -> dict[str, Any]:
    charts = []
    for name, attempts in sorted(curves(job).items(), key=lambda curve: "loss" not in curve[0]):
        traces = [
            {
                "x": [step for step, _ in points],
                "y": [value for _, value in points],
                "mode": "lines+markers" if len(points) < 50 else "lines",
                "name": f"Attempt {number}",
                "line": {"dash": "solid" if number == max(attempts) else "dot"},
                "hovertemplate": f"step %{{x}}<br>{plain(name)} %{{y:.4g}}<extra></extra>",
            }
            for number, points in sorted(attempts.items())
        ]
        latest = attempts[max(attempts)]
        charts.append(
            {
                "name": name,
                "label": f"{name} by step",
                "step": latest[-1][0],
                "value": latest[-1][1],
                "gaps": sum(value is None for _, value in latest),
                "figure": {"data": traces, "layout": {"xaxis": {"title": {"text": "Step"}}}},
            }
        )
    return {"charts": charts}


@feed("log", every=0.2, poll=0.2)
def log(cursor: int, job: int, attempt: int) -> Update:
    text, end = read_log(Attempt(job_id=job, number=attempt).log_path, cursor, LOG_BYTES)
    return Update(format_html("<span>{}</span>", text) if text else "", str(end))
