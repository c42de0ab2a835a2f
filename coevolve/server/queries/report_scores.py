"""Test-split measurements, and the arithmetic between them."""

import math
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache

from coevolve.gate import Estimate, estimate
from coevolve.gate.estimates import ATTRIBUTION_WEIGHTS, contrast
from coevolve.gate.pairs import ROUNDING
from coevolve.server.models import Run
from coevolve.server.queries.kept import MOST_KEPT, per_run
from coevolve.server.queries.report_shapes import Attribution, Failing, FailingTask, Regression, Score, TagFailures
from coevolve.server.queries.sql import IDS, fetch

FAILING_EXAMPLES = 20
_TRIALS = f"""
SELECT l.run_id, k.key, l.state, l.reward, l.error, l.tokens, t.failure_mode, t.key
FROM server_trial l JOIN server_task k ON k.id = l.task_id LEFT JOIN server_trajectory t ON t.id = l.trajectory_id
WHERE l.run_id IN {IDS} ORDER BY l.run_id, l.task_id, l.repeat
"""
Terms = list[tuple[float, "Measurement"]]


@dataclass(eq=False)
class Measurement:
    """One test run. `rewards` stays empty until the run is complete, so nothing is derived from half of it."""

    score: Score = field(default_factory=Score)
    rewards: dict[str, list[float]] = field(default_factory=dict)
    first_failures: dict[str, tuple[str, str | None]] = field(default_factory=dict)
    """The failure mode and trajectory of each task's first failed trial."""
    _failing: Failing | None = None

    @cached_property
    def means(self) -> dict[str, float]:
        return {task: math.fsum(rewards) / len(rewards) for task, rewards in self.rewards.items()}

    def failing(self, tags: Callable[[], Mapping[str, Sequence[str]]]) -> Failing | None:
        """Worked out once, since a task's tags never change."""
        if self.rewards and self._failing is None:
            self._failing = self._find_failing(tags())
        return self._failing

    def _find_failing(self, tags: Mapping[str, Sequence[str]]) -> Failing:
        tasks = [
            FailingTask(task, self.means[task], mode or "unclassified", self.score.run or "", trajectory)
            for task, (mode, trajectory) in self.first_failures.items()
        ]
        tasks.sort(key=lambda task: (task.mean_reward, task.task_id))
        tagged = Counter(tag for task in self.rewards for tag in set(tags[task]))
        failed = Counter(tag for task in tasks for tag in sorted(set(tags[task.task_id])))
        return Failing(
            tasks=len(tasks),
            of=len(self.rewards),
            modes=dict(Counter(task.failure_mode for task in tasks).most_common()),
            tags=[TagFailures(tag, count, tagged[tag]) for tag, count in failed.most_common(FAILING_EXAMPLES)],
            examples=tasks[:FAILING_EXAMPLES],
        )


@per_run
def measure(run_ids: list[int]) -> dict[int, Measurement]:
    runs = {
        pk: Measurement(Score(run=name)) for pk, name in Run.objects.filter(pk__in=run_ids).values_list("pk", "name")
    }
    errors: dict[int, Counter[str]] = defaultdict(Counter)
    tokens: Counter[int] = Counter()
    for run_id, task, state, reward, error, used, mode, trajectory in fetch(_TRIALS, [str(run_ids)]):
        run = runs[run_id]
        run.score.trials += 1
        tokens[run_id] += used
        if state != "done":
            run.score.open += 1
        elif reward is None:
            errors[run_id][error] += 1
        else:
            run.score.scored += 1
            run.rewards.setdefault(task := sys.intern(task), []).append(reward)
            if reward < 1:
                run.first_failures.setdefault(task, (mode, trajectory))
    for run_id, run in runs.items():
        score = run.score
        score.commonest_error = next((error for error, _ in errors[run_id].most_common() if error), "")
        if score.open:
            run.rewards, run.first_failures = {}, {}
        elif score.trials:
            score.estimate = estimate(run.rewards)
            score.test_score = score.estimate.mean if score.estimate else None
            score.mean_tokens = tokens[run_id] / score.trials if tokens[run_id] else None
    return runs


def gain(before: Measurement, after: Measurement) -> tuple[float | None, Estimate | None]:
    """The difference of the two scores, and the same paired by task."""
    terms = [(-1.0, before), (1.0, after)]
    return (_total(terms), _paired(terms)) if before.rewards and after.rewards else (None, None)


@lru_cache(MOST_KEPT)
def task_changes(before: Measurement, after: Measurement) -> tuple[int, list[Regression]]:
    """How many tasks improved, and those that got worse, worst first."""
    means = [(task, mean, after.means[task]) for task, mean in before.means.items() if task in after.means]
    worse = [Regression(task, old, new) for task, old, new in means if new < old - ROUNDING]
    worse.sort(key=lambda task: (task.after - task.before, task.task_id))
    return sum(new > old + ROUNDING for _, old, new in means), worse


@dataclass
class Split:
    """Each part of a gain as a weighted sum of measurements, so that rounds add up with an interval."""

    harness: Terms = field(default_factory=list)
    model: Terms = field(default_factory=list)
    interaction: Terms = field(default_factory=list)

    @classmethod
    def of(cls, cells: Sequence[Measurement]) -> Split:
        return cls(*(list(zip(weights, cells, strict=True)) for weights in ATTRIBUTION_WEIGHTS))

    def add(self, other: Split) -> None:
        self.harness += other.harness
        self.model += other.model
        self.interaction += other.interaction

    def attribution(self) -> Attribution | None:
        if not self.harness or not all(cell.rewards for _, cell in self.harness):
            return None
        return Attribution(
            harness=_total(self.harness),
            model=_total(self.model),
            interaction=_total(self.interaction),
            paired_harness=_paired(self.harness),
            paired_model=_paired(self.model),
            paired_interaction=_paired(self.interaction),
        )


def _merged(terms: Terms) -> Terms:
    weights: dict[Measurement, float] = defaultdict(float)
    for weight, cell in terms:
        weights[cell] += weight
    return [(weight, cell) for cell, weight in weights.items() if weight]


def _total(terms: Terms) -> float:
    return sum((weight * (cell.score.test_score or 0.0) for weight, cell in _merged(terms)), 0.0)


def _paired(terms: Terms) -> Estimate | None:
    """Over the tasks scored in every term. Where the terms cancel, the result is zero with no sampling error."""
    if merged := _merged(terms):
        return _contrast(*merged)
    return Estimate(0.0, 0.0, 0.0, tasks=len(terms[0][1].rewards), trials=0)


@lru_cache(MOST_KEPT)
def _contrast(*terms: tuple[float, Measurement]) -> Estimate | None:
    return contrast([(weight, cell.rewards) for weight, cell in terms], (0, 1))
