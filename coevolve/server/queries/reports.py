"""An experiment's report, from a fixed number of queries. `report_shapes` describes its fields."""

import math
from bisect import bisect_left, bisect_right
from collections import defaultdict
from dataclasses import dataclass
from functools import cache
from itertools import pairwise

from django.db.models import Count, Sum
from django.utils import timezone
from msgspec.structs import asdict

from coevolve.server.models import Attempt, Checkpoint, Experiment, HarnessVersion, Job, Round, Run, Task, Trial
from coevolve.server.queries.kept import per_run
from coevolve.server.queries.report_proposals import gate_uses_by_round, proposals_and_rollbacks
from coevolve.server.queries.report_scores import Measurement, Split, gain, measure, task_changes
from coevolve.server.queries.report_shapes import Baseline, Cells, Cost, Milestone, Pair, Report, RoundReport

__all__ = ["Report", "RoundReport", "experiment_report"]


def experiment_report(experiment: Experiment) -> Report:
    rounds = list(Round.objects.filter(experiment=experiment))
    versions = _Versions.of(experiment)
    measured = measure({run for row in rounds for run in row.cells.values()})
    tasks = Task.objects.filter(experiment=experiment)
    tags = cache(lambda: dict(tasks.filter(split="test").values_list("key", "tags")))
    proposals, rollbacks = proposals_and_rollbacks(experiment)
    costs, gate_uses = _costs(experiment, rounds), gate_uses_by_round(experiment)

    def cell(row: Round, name: str) -> Measurement:
        return measured.get(row.cells.get(name)) or Measurement()

    in_force = versions.pair(experiment)
    first = cell(rounds[0], "both") if rounds else Measurement()
    baseline = Baseline(
        **asdict(first.score),
        pair=versions.pair(rounds[0], "start_") if rounds else in_force,
        failing=first.failing(tags),
        cost=costs[rounds[0].pk] if rounds else Cost(),
        rollbacks=rollbacks[rounds[0].pk] if rounds else [],
    )
    reports: list[RoundReport] = []
    last, splits, splits_to_last = first, [], 0
    for row in rounds[1:]:
        cells = [cell(row, name) for name in Cells.__struct_fields__]
        after = cells[-1]
        start = versions.pair(row, "start_")
        pair = versions.pair(row, "end_") if row.serializable_value("end_harness") else in_force
        # The base cell is the previous round's run, unless new rollout settings had that pair measured again.
        before = cells[0]
        splits.append(Split.of(cells))
        difference, paired = gain(before, after)
        improved, regressions = task_changes(before, after)
        reports.append(
            RoundReport(
                **asdict(after.score),
                number=row.number,
                phase=row.phase,
                half=row.half,
                harness=pair.harness,
                checkpoint=pair.checkpoint,
                start=start,
                pair=pair,
                gain=difference,
                paired_gain=paired,
                attribution=splits[-1].attribution(),
                cells=Cells(*(each.score for each in cells)),
                proposals=proposals[row.pk],
                rollbacks=rollbacks[row.pk],
                improved=improved,
                regressions=regressions,
                failing=after.failing(tags),
                cost=costs[row.pk],
                gate_uses=gate_uses[row.pk],
                started_at=row.started_at,
                finished_at=row.finished_at,
            )
        )
        if after.rewards:
            last, splits_to_last = after, len(splits)

    whole = Split()
    for split in splits[:splits_to_last]:
        whole.add(split)
    stages: list[tuple[int, Baseline | RoundReport]] = [(0, baseline), *((each.number, each) for each in reports)]
    scored = [Milestone(n, stage.estimate.mean, stage.estimate, stage.pair) for n, stage in stages if stage.estimate]
    difference, paired = gain(first, last) if splits_to_last else (None, None)
    improved, regressions = task_changes(first, last)
    return Report(
        experiment=experiment.name,
        status=experiment.status,
        reason=experiment.reason,
        baseline=baseline,
        rounds=reports,
        rounds_planned=experiment.settings.rounds,
        in_force=in_force,
        final=scored[-1] if scored else None,
        peak=max(scored, key=lambda stage: stage.test_score, default=None),
        gain=difference,
        paired_gain=paired,
        attribution=whole.attribution(),
        improved=improved,
        regressions=regressions,
        failing=last.failing(tags),
        cost=_total_cost(list(costs.values())),
        gate_uses=experiment.gate_uses,
        tasks=dict(tasks.values_list("split").annotate(Count("pk")).order_by("-split")),
        auto_approve=experiment.auto_approve,
        judges=list(judge.models) if (judge := experiment.settings.rollout.judge) else [],
    )


@dataclass
class _Versions:
    harnesses: dict[int, tuple[int, str]]
    checkpoints: dict[int, tuple[int, str]]

    @classmethod
    def of(cls, experiment: Experiment) -> _Versions:
        harnesses = HarnessVersion.objects.filter(experiment=experiment).values_list("pk", "number", "hash")
        checkpoints = Checkpoint.objects.filter(experiment=experiment).values_list("pk", "number", "reference")
        return cls(*({pk: (number, name) for pk, number, name in rows} for rows in (harnesses, checkpoints)))

    def pair(self, row: Experiment | Round, prefix: str = "") -> Pair:
        """By the row's ids alone: following them would load each harness's files."""
        h, harness = self.harnesses[row.serializable_value(f"{prefix}harness")]
        c, checkpoint = self.checkpoints[row.serializable_value(f"{prefix}checkpoint")]
        return Pair(harness=harness, checkpoint=checkpoint, harness_number=h, checkpoint_number=c)


def _costs(experiment: Experiment, rounds: list[Round]) -> dict[int, Cost]:
    """By round id. Rollouts that several rounds share are charged to the first."""
    costs: dict[int, Cost] = defaultdict(Cost)
    runs = dict(Run.objects.filter(experiment=experiment).exclude(purpose="imported").values_list("pk", "round"))
    spent = defaultdict(list)
    for run, cost in _run_costs(runs).items():
        spent[runs[run]].append(cost)
    costs.update((round_id, _total_cost(own)) for round_id, own in spent.items())
    for round_id, tokens in Job.objects.filter(experiment=experiment).values_list("round", "result__tokens"):
        costs[round_id].tokens += tokens or 0
    now, starts = timezone.now(), sorted((row.started_at, row.pk) for row in rounds)
    attempts = Attempt.objects.filter(job__experiment=experiment)
    for round_id, started, finished in attempts.values_list("job__round", "started_at", "finished_at"):
        if started:
            # A rollout worker may serve several rounds; each is charged from the moment it began.
            ended = finished or now
            begun = starts[bisect_right(starts, (started, math.inf)) : bisect_left(starts, (ended, 0))]
            later = [(at, pk) for at, pk in begun if pk > round_id]
            for (since, charged), (until, _) in pairwise([(started, round_id), *later, (ended, 0)]):
                costs[charged].job_hours += (until - since).total_seconds() / 3600
    return costs


@per_run
def _run_costs(run_ids: list[int]) -> dict[int, Cost]:
    costs = {pk: Cost() for pk in run_ids}
    done = Trial.objects.filter(run__in=run_ids, state=Trial.State.DONE).values_list("run")
    for run, rollouts, tokens, money in done.annotate(Count("pk"), Sum("tokens"), Sum("cost")):
        costs[run] = Cost(rollouts=rollouts, tokens=tokens, money=money or None)
    return costs


def _total_cost(costs: list[Cost]) -> Cost:
    return Cost(
        rollouts=sum(cost.rollouts for cost in costs),
        tokens=sum(cost.tokens for cost in costs),
        money=sum(cost.money or 0 for cost in costs) or None,
        job_hours=sum((cost.job_hours for cost in costs), 0.0),
    )
