"""What is running now: the wall's trajectories and runs, and trees of agents."""

import time
from collections import defaultdict
from dataclasses import dataclass, field

from django.db.models import Q, QuerySet

from coevolve.schema.trajectories import Step
from coevolve.server.models import Command, Run, Trajectory
from coevolve.server.queries.sql import IDS, fetch
from coevolve.server.queries.steps import last_steps

ACTIVE = ("running", "idle")
QUIET_SECONDS = 120
MAX_NODES = 400
_RELATED = f"""
SELECT t.id FROM server_trajectory f CROSS JOIN server_trajectory t WHERE f.id IN {IDS} AND t.run_id = f.run_id
"""
_PARENTS_AND_CHILDREN = f"{_RELATED} AND t.key = f.parent_key UNION ALL {_RELATED} AND t.parent_key = f.key LIMIT %s"


def trajectories_of(run: str) -> QuerySet[Trajectory]:
    """Of every run when `run` is empty, but for imports under way."""
    rows = Trajectory.objects.select_related("run")
    return rows.filter(run__name=run) if run else rows.exclude(run__name__startswith=".")


def running(run: str, limit: int) -> tuple[list[Trajectory], int]:
    """The newest, oldest first, and how many there are. Those gone quiet give way, as their agent may have died."""
    rows = trajectories_of(run).filter(status__in=ACTIVE)
    recent = Q(updated_at__gt=time.time() - QUIET_SECONDS)
    shown = list(rows.filter(recent).order_by("-pk")[:limit])
    shown += rows.exclude(recent).order_by("-updated_at")[: limit - len(shown)]
    return sorted(shown, key=lambda row: row.pk), rows.count() if len(shown) == limit else len(shown)


def just_finished(run: str, limit: int) -> list[Trajectory]:
    return list(trajectories_of(run).filter(status="done", parent_key="").order_by("-updated_at")[:limit])


def recent_runs(run: str, limit: int) -> list[Run]:
    latest = [
        row
        for status in (*ACTIVE, "done")
        for row in trajectories_of(run)
        .filter(status=status)
        .order_by("-updated_at")
        .values_list("updated_at", "run")[:200]
    ]
    ids = list(dict.fromkeys(pk for _, pk in sorted(latest, reverse=True)))[:limit]
    return list(Run.objects.filter(pk__in=ids).prefetch_related("experiment").order_by("-pk"))


@dataclass(eq=False)
class Node:
    trajectory: Trajectory
    parent: Node | None = None
    depth: int = 0
    tokens: int = 0
    cost: float = 0.0
    """Tokens and cost include the node's subagents, each counted once."""
    subagents: int = 0
    busy_subagents: int = 0
    commands: list[Command] = field(default_factory=list)
    last_step: Step | None = None


def agent_trees(run: str, focus: int | None = None) -> tuple[list[list[Node]], bool]:
    """Trees in depth-first order, and whether they were cut short. `focus` picks the tree around one trajectory."""
    if focus is None:
        finished = trajectories_of(run).filter(status="done").order_by("-updated_at").values_list("pk", flat=True)
        active, count = running(run, 50)
        seeds, cut = [*(row.pk for row in active), *finished[:10]], count > len(active)
    else:
        seeds, cut = [focus], False
    rows = list(Trajectory.objects.select_related("run").filter(pk__in=_relatives(seeds)).order_by("pk"))
    nodes = {row.pk: Node(row, tokens=row.tokens_in + row.tokens_out, cost=row.cost) for row in rows}
    for command in Command.objects.filter(trajectory__in=nodes).order_by("pk"):
        nodes[command.trajectory_id].commands.append(command)
    for pk, steps in last_steps(list(nodes), 1).items():
        nodes[pk].last_step = steps[0]
    return _forest(list(nodes.values())), cut or len(rows) >= MAX_NODES


def _relatives(seeds: list[int]) -> list[int]:
    """A generation at a time, up and down."""
    found, newest = dict.fromkeys(seeds), seeds
    while newest and len(found) < MAX_NODES:
        rows = fetch(_PARENTS_AND_CHILDREN, [str(newest), str(newest), 2 * MAX_NODES])
        newest = [pk for (pk,) in rows if pk not in found]
        found.update(dict.fromkeys(newest))
    return list(found)[:MAX_NODES]


def _forest(nodes: list[Node]) -> list[list[Node]]:
    """A node whose parent has not arrived heads a tree, and so does one node of any cycle."""
    known = {(node.trajectory.run_id, node.trajectory.key) for node in nodes}
    children = defaultdict(list)
    for node in nodes:
        children[node.trajectory.run_id, node.trajectory.parent_key].append(node)
    trees, placed = [], set()
    for root in sorted(nodes, key=lambda node: (node.trajectory.run_id, node.trajectory.parent_key) in known):
        if root in placed:
            continue
        tree, pending = [], [root]
        while pending:
            node = pending.pop()
            placed.add(node)
            tree.append(node)
            for child in reversed(children[node.trajectory.run_id, node.trajectory.key]):
                if child not in placed:
                    child.parent, child.depth = node, node.depth + 1
                    pending.append(child)
        for node in reversed(tree):
            if node.parent:
                node.parent.tokens += node.tokens
                node.parent.cost += node.cost
                node.parent.subagents += node.subagents + 1
                node.parent.busy_subagents += node.busy_subagents + (node.trajectory.status == "running")
        trees.append(tree)
    return trees
