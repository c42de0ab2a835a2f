"""The live parts of the trajectory, run, wall and agents pages."""

from functools import lru_cache
from typing import Any

from django.template.loader import render_to_string

from coevolve.server.models import Trajectory
from coevolve.server.queries import activity
from coevolve.server.queries.runs import run_summary, summaries
from coevolve.server.queries.steps import get_trajectory, last_steps
from coevolve.server.rendering.regions import region
from coevolve.server.rendering.steps import glance

WALL_CARDS, WALL_STEPS = 24, 4


@region("trajectory_summary", "trajectories/trajectory.html#summary")
def summary(trajectory: int) -> dict[str, Any]:
    row = get_trajectory(trajectory)
    return {"trajectory": row, "tags": row.tags.order_by("key")[:50], "seconds": row.updated_at - row.started_at}


@region("trajectory_notes", "trajectories/trajectory.html#notes", every=0.25)
def notes(trajectory: int) -> dict[str, Any]:
    row = get_trajectory(trajectory)
    family = Trajectory.objects.select_related("run").filter(run=row.run_id)
    return {
        "trajectory": row,
        "annotations": row.annotations.order_by("pk"),
        "commands": row.commands.order_by("pk"),
        "parent": family.filter(key=row.parent_key).first() if row.parent_key else None,
        "children": family.filter(parent_key=row.key).order_by("pk")[:20],
    }


@region("run_summary", "explorer/run.html#run", every=1)
def run(name: str) -> dict[str, Any]:
    return {"summary": run_summary(name)}


@region("wall", "wall/wall.html#running", every=0.03)
def wall(run: str) -> dict[str, Any]:
    rows, count = activity.running(run, WALL_CARDS)
    steps = last_steps([row.pk for row in rows], WALL_STEPS)
    cards = []
    for row in rows:
        lines = tuple((step.role, glance(step, 200), bool(step.error)) for step in steps[row.pk])
        cards.append(_card(row, lines, (row.updated_at, row.status, row.excluded)))
    return {"cards": cards, "count": count}


@lru_cache(WALL_CARDS * 8)
def _card(trajectory: Trajectory, steps: tuple[tuple[str, str, bool], ...], version: object) -> str:
    """Most cards have not changed since the last step. Rows compare by id alone, hence `version`."""
    return render_to_string("wall/wall.html#tile", {"trajectory": trajectory, "steps": steps})


@region("wall_rates", "wall/wall.html#rates")
def wall_rates(run: str) -> dict[str, Any]:
    return {"rates": summaries(activity.recent_runs(run, 4))}


@region("wall_finished", "wall/wall.html#finished")
def wall_finished(run: str) -> dict[str, Any]:
    return {"rows": activity.just_finished(run, 12)}


@region("agents", "agents/agents.html#trees", every=0.2)
def agents(run: str, focus: int | None) -> dict[str, Any]:
    trees, cut = activity.agent_trees(run, focus)
    sections: dict[str, list[Any]] = {"Running": [], "Idle": [], "Inactive": []}
    for tree in trees:
        states = {node.trajectory.status for node in tree}
        nodes = [(node, glance(node.last_step, 160) if node.last_step else "", min(node.depth, 8)) for node in tree]
        sections["Running" if "running" in states else "Idle" if "idle" in states else "Inactive"].append(nodes)
    sections["Inactive"].reverse()
    return {"sections": [section for section in sections.items() if section[1]], "cut": cut}
