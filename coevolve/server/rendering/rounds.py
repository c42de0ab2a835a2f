"""The live parts of a round's page."""

from typing import Any

from coevolve.server.models import Round
from coevolve.server.queries.job_progress import progress_of
from coevolve.server.queries.lineage import listed
from coevolve.server.queries.report_scores import measure
from coevolve.server.queries.reports import experiment_report
from coevolve.server.queries.stages import Stages, read_stages
from coevolve.server.rendering.citations import Linker
from coevolve.server.rendering.experiments import attribution_axis, timeline_row
from coevolve.server.rendering.regions import region


@region("round_summary", "rounds/round.html#summary", every=1)
def summary(pk: int) -> dict[str, Any]:
    row = Round.objects.select_related("experiment").get(pk=pk)
    report = experiment_report(row.experiment)
    timeline = timeline_row(row, report)
    return {
        "experiment": row.experiment,
        "round": row,
        "row": timeline,
        "result": timeline.result,
        "has_next": row.number < len(report.rounds),
        "attribution": attribution_axis(getattr(timeline.result, "attribution", None)),
        "proposals": listed(row.proposals.order_by("id")),
    }


@region("round_work", "rounds/round.html#work", every=1)
def work(pk: int) -> dict[str, Any]:
    row = Round.objects.get(pk=pk)
    runs = list(row.runs.order_by("id").values("pk", "name", "purpose", "harness__number", "checkpoint__number"))
    measured = measure([run["pk"] for run in runs])
    return {
        "jobs": progress_of(list(row.jobs.select_related("experiment", "round").defer("result").order_by("id"))),
        "runs": [run | {"score": measured[run["pk"]].score} for run in runs],
    }


@region("round_stages", "rounds/round.html#stages", every=2)
def stages(pk: int) -> dict[str, Any]:
    row = Round.objects.get(pk=pk)
    jobs = row.jobs.filter(result__isnull=False).exclude(kind="rollout").select_related("source").order_by("id")
    stored = [read_stages(job) for job in jobs if job.result and job.result.get("stages")]
    citations = [cluster.citations for each in stored if each.digest for cluster in each.digest.clusters]
    judged = [entry for each in stored for entry in each.critic or []]
    citations += [finding.citations for entry in judged for finding in entry.findings + entry.revised_for]
    linker = Linker(row.experiment_id, citations)
    return {"experiment": row.experiment, "outputs": [_linked(each, linker) for each in stored]}


def _linked(stages: Stages, linker: Linker) -> dict[str, Any]:
    clusters = stages.digest.clusters if stages.digest else []
    plan = stages.plan
    lists = plan and {
        "Requested by operators": plan.requests,
        "Themes": plan.themes,
        "Past rejections": plan.rejections,
    }
    return {
        "stages": stages,
        "clusters": [(cluster, linker.cited(cluster.citations)) for cluster in clusters],
        "plan_lists": [(title, items) for title, items in (lists or {}).items() if items],
        "critic": [
            (entry, linker.findings(entry.findings), linker.findings(entry.revised_for))
            for entry in stages.critic or []
        ],
    }
