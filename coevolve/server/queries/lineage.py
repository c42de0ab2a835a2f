"""Which pairs have been in force, in order, and what was tried against each."""

from bisect import bisect_right
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, NamedTuple

from django.core.paginator import Page, Paginator
from django.db.models import F, QuerySet

from coevolve.server.models import Checkpoint, Decision, Experiment, HarnessVersion, Proposal


@dataclass
class Link:
    """A pair, from the decision that put it in force until the next."""

    harness: HarnessVersion
    checkpoint: Checkpoint
    decision: Decision | None
    """None for the starting pair."""
    in_force: bool = False
    """Whether its pair is, as an earlier link's is after a rollback."""
    new_harness: bool = True
    new_checkpoint: bool = True
    tried: list[Proposal] = field(default_factory=list)
    """Made while this pair was in force, and never shipped."""


class _Move(NamedTuple):
    decision: int | None
    harness: int
    checkpoint: int
    at: datetime


def lineage(experiment: Experiment, page: int, size: int) -> Page[Link]:
    """Newest first."""
    harnesses, checkpoints = harness_versions(experiment), Checkpoint.objects.filter(experiment=experiment)
    start = [rows.order_by("pk").values_list("pk", flat=True)[0] for rows in (harnesses, checkpoints)]
    moves = [_Move(None, start[0], start[1], experiment.created_at)]
    moves += map(_Move._make, shipments(experiment).values_list("pk", "harness", "checkpoint", "created_at"))
    found: Any = Paginator(range(len(moves))[::-1], size).get_page(page)
    shown = [moves[place] for place in found]
    decisions = shipments(experiment).in_bulk([move.decision for move in shown if move.decision])
    harness = harnesses.in_bulk({move.harness for move in shown})
    checkpoint = checkpoints.select_related("parent", "dataset").in_bulk({move.checkpoint for move in shown})
    links = {}
    for place, move in zip(found, shown, strict=True):
        link = links[place] = Link(harness[move.harness], checkpoint[move.checkpoint], decisions.get(move.decision))
        link.in_force = (move.harness, move.checkpoint) == (moves[-1].harness, moves[-1].checkpoint)
        if place:
            before = moves[place - 1]
            link.new_harness, link.new_checkpoint = move.harness != before.harness, move.checkpoint != before.checkpoint
    times = [move.at for move in moves[1:]]
    unshipped = experiment.proposals.exclude(state=Proposal.State.APPROVED)
    places = {pk: bisect_right(times, at) for pk, at in unshipped.values_list("pk", "created_at")}
    for proposal in listed(unshipped.filter(pk__in=[pk for pk in places if places[pk] in links])).order_by("id"):
        links[places[proposal.pk]].tried.append(proposal)
    found.object_list = list(links.values())
    return found  # type: ignore[no-any-return]


def shipments(experiment: Experiment) -> QuerySet[Decision]:
    """The decisions that changed the pair in force."""
    moves = Decision.objects.filter(experiment=experiment, harness__isnull=False)
    related = moves.select_related("round", "proposal", "harness", "checkpoint")
    large = ("manifest", "trial_plan", "progress", "checks", "findings")
    return related.defer(*(f"proposal__{name}" for name in large), "harness__files")


def harness_versions(experiment: Experiment) -> QuerySet[HarnessVersion]:
    """Without their files."""
    versions = HarnessVersion.objects.filter(experiment=experiment).select_related("parent")
    return versions.defer("files", "parent__files").order_by("-number")


def listed(proposals: QuerySet[Proposal]) -> QuerySet[Proposal]:
    """With what a list shows of each, and without their large columns."""
    related = proposals.select_related("experiment", "round", "evidence", "harness", "checkpoint")
    related = related.annotate(difference=F("evidence__body__gate__result__difference"))
    return related.defer("manifest", "trial_plan", "progress", "evidence__body", "harness__files")
