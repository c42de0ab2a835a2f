"""The live parts of an experiment's pages."""

from dataclasses import dataclass
from typing import Any

from django.core.paginator import Paginator

from coevolve.server.models import Experiment, Job, Round
from coevolve.server.queries.experiments import controls, job_hours
from coevolve.server.queries.failure_modes import failures_by_collection
from coevolve.server.queries.job_progress import progress_of
from coevolve.server.queries.lineage import harness_versions, lineage, listed, shipments
from coevolve.server.queries.overview import trial_progress
from coevolve.server.queries.proposals import waiting
from coevolve.server.queries.report_shapes import Attribution, Baseline, ProposalReport, Report, RoundReport
from coevolve.server.queries.reports import experiment_report
from coevolve.server.queries.timeline import RoundStep, steps_of
from coevolve.server.rendering import experiment_charts as charts
from coevolve.server.rendering.intervals import Axis, Interval, on_one_axis
from coevolve.server.rendering.regions import region

TIMELINE_ROUNDS = 10
FEW = 5


@dataclass
class TimelineStep:
    step: RoundStep
    proposals: list[ProposalReport]


@dataclass
class TimelineRow:
    round: Round
    result: Baseline | RoundReport
    halves: list[TimelineStep]
    measuring: bool


def timeline_row(row: Round, report: Report) -> TimelineRow:
    result = report.rounds[row.number - 1] if row.number else report.baseline
    steps = {step.half: step for step in steps_of(row)}
    halves = {half: TimelineStep(step, []) for half, step in steps.items() if half}
    for proposal in result.proposals if isinstance(result, RoundReport) else []:
        # A person can propose an edit in a round that has no harness half.
        half = "harness" if proposal.kind == "harness" else "model"
        halves.setdefault(half, TimelineStep(RoundStep(half), [])).proposals.append(proposal)
    for each in halves.values():
        each.proposals.sort(key=lambda proposal: proposal.state not in ("review", "held", "approved"))
    return TimelineRow(row, result, list(halves.values()), row.phase == Round.Phase.MEASURE)


def attribution_axis(attribution: Attribution | None) -> Axis | None:
    if attribution is None:
        return None
    return on_one_axis(
        [
            Interval("Harness", attribution.paired_harness),
            Interval("Model", attribution.paired_model),
            Interval("Interaction", attribution.paired_interaction, "included in those"),
        ]
    )


def _experiment(pk: int) -> Experiment:
    return Experiment.objects.select_related("harness", "checkpoint").defer("harness__files").get(pk=pk)


@region("experiment_head", "experiments/base.html#head")
def head(pk: int) -> dict[str, Any]:
    experiment = _experiment(pk)
    running = experiment.jobs.filter(state=Job.State.RUNNING).defer("result")
    return {
        "experiment": experiment,
        "round": experiment.rounds.last(),
        "controls": controls(experiment),
        "progress": trial_progress([pk]).get(pk),
        "stalled": [row for row in progress_of(list(running)) if row.stalled_since],
        "waiting": Paginator(listed(waiting().filter(experiment=experiment)).order_by("id"), FEW).page(1),
    }


@region("experiment_results", "experiments/experiment.html#results", every=1)
def results(pk: int, until: int | None) -> dict[str, Any]:
    experiment = _experiment(pk)
    # Read first, so that the report covers every round in it.
    rounds = list(experiment.rounds.all())
    report = experiment_report(experiment)
    shown = [row for row in rounds if until is None or row.number <= until][-TIMELINE_ROUNDS:]
    return {
        "experiment": experiment,
        "report": report,
        "timeline": [timeline_row(row, report) for row in shown],
        "earlier": shown[0].number - 1 if shown and shown[0].number else None,
        "later": bool(shown) and shown[-1] != rounds[-1],
        "score_figure": charts.score_figure(report, list(shipments(experiment))),
        "attribution": attribution_axis(report.attribution),
        "attribution_figure": charts.attribution_figure(report),
        "cost_figures": charts.cost_figures(report),
        "failure_figure": charts.failure_figure(failures_by_collection(experiment)),
    }


@region("experiment_budget", "experiments/budget.html#budget", every=1)
def budget(pk: int) -> dict[str, Any]:
    experiment = _experiment(pk)
    return {
        "experiment": experiment,
        "hours": job_hours(experiment),
        "rounds_done": experiment.rounds.filter(number__gt=0, finished_at__isnull=False).count(),
    }


@region("lineage", "experiments/_lineage.html", every=1)
def joint_lineage(pk: int, page: int, size: int, brief: bool = False) -> dict[str, Any]:
    experiment = _experiment(pk)
    links = lineage(experiment, page, size)
    return {"experiment": experiment, "page": links, "now": None if links.has_previous() else links[0], "brief": brief}


@region("harness_head", "harnesses/harness.html#head")
def harness_head(pk: int, harness: int) -> dict[str, Any]:
    experiment = _experiment(pk)
    versions = harness_versions(experiment)
    return {
        "experiment": experiment,
        "harness": versions.get(pk=harness),
        "children": versions.filter(parent=harness)[:50],
        "proposals": listed(experiment.proposals.filter(harness=harness).exclude(kind="checkpoint"))[:FEW],
    }
