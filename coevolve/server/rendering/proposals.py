"""The decision page.

A page is pinned, when it loads, to one piece of evidence: the current one, or the next if the gate is still running.
Live updates never move it to another, so its buttons only ever carry the hash of what is on the screen.
"""

import math
from collections.abc import Sequence
from typing import Any

import msgspec

from coevolve.analysis.edits import code_paths
from coevolve.gate import TaskOutcome
from coevolve.schema.harness import apply_edits, edits_between
from coevolve.schema.proposals import Finding
from coevolve.server.models import Proposal
from coevolve.server.queries.addresses import proposal_and_evidence_count
from coevolve.server.queries.evidence import Comparison, EvidenceBody, is_stale, read_evidence
from coevolve.server.queries.overview import trial_progress
from coevolve.server.queries.proposals import approvers, open_decisions, waiting
from coevolve.server.queries.task_pairs import cost_change, telling_pairs
from coevolve.server.rendering.citations import Linker
from coevolve.server.rendering.diffs import diff_part
from coevolve.server.rendering.intervals import Interval, on_one_axis
from coevolve.server.rendering.regions import region

DIFF_LINES = 400
TASKS_SHOWN = 12
TAGS_SHOWN = 40
TASK_GROUPS = {"broken": ("confirmed", "suspected"), "fixed": ("fixed",)}
_TAG_NOTES = {"harms": "shown to harm", "helps": "shown to help", "unclear": ""}


@region("proposal", "review/proposal.html#proposal")
def decision_page(pk: int, serial: int, against: int) -> dict[str, Any]:
    """`serial` counts the pinned evidence from 0, and `against` is the harness that was in force at load."""
    proposal, pieces = proposal_and_evidence_count(pk)
    experiment = proposal.experiment
    every = list(proposal.all_evidence.defer("body").order_by("id"))[:pieces]
    evidence = every[serial] if serial < len(every) else None
    body = read_evidence(evidence) if evidence else None
    superseded = evidence is not None and evidence.pk != proposal.evidence_id
    open_now = set(open_decisions(proposal))
    # Held code has no evidence yet. It changes only by being merged onto another harness, so that is what is pinned.
    new_code = "allow_code" in open_now and proposal.incumbent_harness_id != against
    stale = not superseded and not proposal.decision and is_stale(proposal)
    if superseded:
        open_now &= {"comment"}
    elif new_code or stale:
        open_now -= {"allow_code", "approve", "override", "more_evidence", "rerun_suspects"}
    return {
        "proposal": proposal,
        "experiment": experiment,
        "round": experiment.rounds.last(),
        "under_way": trial_progress([experiment.pk]).get(experiment.pk),
        "evidence": evidence,
        "body": body,
        "all_evidence": every[::-1],
        "superseded": superseded,
        "stale": stale,
        "new_code": new_code,
        "open": open_now,
        "approvers": [] if superseded else approvers(proposal),
        "decisions": list(proposal.decisions.select_related("evidence").defer("evidence__body")),
        "revisions": list(proposal.revisions.values_list("pk", flat=True)),
        "next_waiting": waiting().exclude(pk=pk).order_by("id").values_list("pk", flat=True).first(),
        **_change(proposal, body),
        **_findings(proposal, body),
        **(_statistics(body, body.gate) if body and body.gate else _progress(proposal, body)),
    }


def _change(proposal: Proposal, body: EvidenceBody | None) -> dict[str, Any]:
    """The edit as the shown evidence tested it, which may be on a newer harness than its author's."""
    before, after = proposal.incumbent_harness, proposal.harness
    if body and body.gate:
        before, after = (
            proposal.experiment.harnesses.get(hash=arm.harness) for arm in (body.gate.incumbent, body.gate.candidate)
        )
    if after is None:
        before = proposal.base
    files = after.files if after else apply_edits(before.files, proposal.candidate.files)
    return {
        "before": before,
        "after": after,
        "diff": diff_part(before.files, files, limit=DIFF_LINES),
        "code_paths": code_paths(edits_between(before.files, files), proposal.experiment.settings.review.code),
    }


def _findings(proposal: Proposal, body: EvidenceBody | None) -> dict[str, Any]:
    findings = body.checks if body else msgspec.convert(proposal.checks or proposal.findings, list[Finding])
    linker = Linker(proposal.experiment_id, [proposal.candidate.citations, *(each.citations for each in findings)])
    return {"findings": linker.findings(findings), "citations": linker.cited(proposal.candidate.citations)}


def _progress(proposal: Proposal, body: EvidenceBody | None) -> dict[str, Any]:
    progress = None if body else proposal.progress
    return {"progress": progress, "curve": progress and _curve(progress["curve"], progress["threshold"])}


def _statistics(body: EvidenceBody, gate: Comparison) -> dict[str, Any]:
    result = gate.result
    rows = [Interval(f"Against {gate.incumbent.label}", result.difference, "the incumbent")]
    if body.drift:
        rows.append(Interval(f"Against {body.drift.incumbent.label}", body.drift.result.difference, "best earlier"))
    tags = sorted(result.tags, key=lambda tag: (tag.effect != "harms", tag.difference.mean if tag.difference else 0))
    by_tag = [
        Interval(tag.tag, tag.difference, _tag_note(tag.effect, tag.confirmed, tag.suspected))
        for tag in tags[:TAGS_SHOWN]
    ]
    groups = {name: task_group(gate, name) for name in TASK_GROUPS}
    return {
        "gate": gate,
        "result": result,
        "axis": on_one_axis(rows, gate.policy.tolerance),
        "tag_axis": on_one_axis(by_tag) if by_tag else None,
        "more_tags": max(len(tags) - TAGS_SHOWN, 0),
        "curve": _curve(result.curve, result.threshold),
        "confirmed": sum(task.status == "confirmed" for task in result.tasks),
        "suspected": sum(task.status == "suspected" for task in result.tasks),
        "token_change": cost_change(gate, "tokens"),
        "money_change": cost_change(gate, "cost"),
        "fixed": len(groups["fixed"]),
        "task_groups": [(name, len(own), task_rows(gate, own[:TASKS_SHOWN])) for name, own in groups.items()],
    }


def _tag_note(effect: str, confirmed: int, suspected: int) -> str:
    notes = [_TAG_NOTES[effect], confirmed and f"{confirmed} confirmed", suspected and f"{suspected} suspected"]
    return ", ".join(note for note in notes if note)


def task_group(gate: Comparison, name: str) -> list[TaskOutcome]:
    """Protected tasks first, then confirmed before suspected."""
    tasks = [task for task in gate.result.tasks if task.status in TASK_GROUPS[name]]
    return sorted(tasks, key=lambda task: (not task.protected, task.status))


def task_rows(gate: Comparison, tasks: list[TaskOutcome]) -> list[tuple[TaskOutcome, tuple[int, int] | None]]:
    pairs = telling_pairs(gate, tasks)
    return [(task, pairs.get(task.task_id)) for task in tasks]


def _curve(curve: Sequence[Sequence[float]], threshold: float) -> dict[str, Any] | None:
    if len(curve) < 2:
        return None
    pairs = [point[0] for point in curve]
    powers = [math.log10(value) for value in (threshold, *(point[1] for point in curve)) if value > 0]
    low, high = math.floor(min(powers)), math.ceil(max(powers))
    ticks = {"range": [low - 0.1, high + 0.1], "dtick": (high - low) // 6 + 1, "tickformat": ",~g"}
    evidence = {
        "name": "Evidence",
        "x": pairs,
        "y": [point[1] for point in curve],
        "mode": "lines+markers" if len(curve) < 30 else "lines",
        "hovertemplate": "%{y:.3g} after %{x} pairs<extra></extra>",
    }
    needed = {
        "name": f"Needed to pass ({threshold:.4g})",
        "x": [0, pairs[-1]],
        "y": [threshold] * 2,
        "mode": "lines",
        "line": {"dash": "dash", "color": "var(--good)", "width": 1.5},
        "hoverinfo": "skip",
    }
    return {
        "data": [evidence, needed],
        "layout": {
            "xaxis": {"title": {"text": "Pairs of rollouts"}},
            "yaxis": {"type": "log", **ticks},
        },
    }
