"""Detecting two runs in which the agent behaved identically."""

from typing import NamedTuple

from coevolve.schema.trajectories import Step
from coevolve.server.models import Trial
from coevolve.server.queries.steps import each_trajectory


def count_identical_trials(first_run_id: int, second_run_id: int) -> int:
    """The number of trials that both runs scored, if each has the same reward and assistant turns in both; else 0.

    Also 0 if no assistant turn was recorded, since equal rewards alone do not show equal behaviour.
    """
    first_trials, second_trials = _get_scored_trials(first_run_id), _get_scored_trials(second_run_id)
    shared_keys = sorted(first_trials.keys() & second_trials.keys())
    if any(first_trials[key].reward != second_trials[key].reward for key in shared_keys):
        return 0
    first_trajectories, second_trajectories = (
        each_trajectory([trials[key].trajectory_id for key in shared_keys]) for trials in (first_trials, second_trials)
    )
    has_turns = False
    for (_, first_steps), (_, second_steps) in zip(first_trajectories, second_trajectories, strict=True):
        turns = _extract_turns(first_steps)
        if turns != _extract_turns(second_steps):
            return 0
        has_turns = has_turns or bool(turns)
    return len(shared_keys) if has_turns else 0


class _ScoredTrial(NamedTuple):
    reward: float | None
    trajectory_id: int


def _get_scored_trials(run_id: int) -> dict[tuple[int, int], _ScoredTrial]:
    """By task id and repeat."""
    trials = Trial.objects.filter(run_id=run_id, state=Trial.State.DONE, reward__isnull=False, trajectory__isnull=False)
    rows = trials.values_list("task_id", "repeat", "reward", "trajectory_id")
    return {(task_id, repeat): _ScoredTrial(reward, trajectory_id) for task_id, repeat, reward, trajectory_id in rows}


def _extract_turns(steps: list[Step]) -> list[object]:
    """What the model wrote, without call ids and timings, which differ between equal replies."""
    return [
        (step.reasoning, step.content, [(call.name, call.arguments) for call in step.tool_calls])
        for step in steps
        if step.role == "assistant"
    ]
