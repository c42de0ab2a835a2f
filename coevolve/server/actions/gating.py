"""Taking proposals through the gate, one at a time, to a piece of evidence.

The gate is a pure function of its rewards, so nothing of it is stored: each step replays it over the finished trials.
"""

import msgspec
from django.db.models import Q

from coevolve.analysis.checks import PredictionScore
from coevolve.analysis.critic import reward_hacking
from coevolve.gate import Gate, Policy, Result, spend_alpha
from coevolve.schema.harness import Variant, edits_between, with_variant
from coevolve.schema.hashing import content_hash, stable_int
from coevolve.schema.proposals import Finding, Reviewed
from coevolve.server.access import POLICY
from coevolve.server.actions.base import audit
from coevolve.server.actions.proposals import add_proposal
from coevolve.server.actions.screening import code_in, needs_permission, screen, smoke_run, tasks_for
from coevolve.server.actions.trials import open_trials, rerun_unscored, run_for, want_trials
from coevolve.server.models import Checkpoint, Evidence, Experiment, HarnessVersion, Proposal, Run, Trial
from coevolve.server.queries.evidence import Arm, Comparison, EvidenceBody, context_hash
from coevolve.server.queries.experiments import current_round
from coevolve.server.queries.identical_runs import count_identical_trials
from coevolve.server.queries.scores import score_of
from coevolve.server.queries.versions import best_in_lineage, pair_label

State = Proposal.State
Pair = tuple[HarnessVersion, Checkpoint]
IDENTICAL_BEHAVIOUR = "identical"


class GatePlan(msgspec.Struct):
    """Fixed before the first gate trial, so that every replay asks for the same trials."""

    policy: Policy
    scope: list[str]
    seed: int
    gate_use: int
    predictions: PredictionScore | None


def advance_gate(experiment: Experiment) -> bool:
    """Move the oldest unfinished proposal on. True if it changed state, so that there may be more to do."""
    unfinished = experiment.proposals.order_by("pk")
    proposal = unfinished.filter(state=State.GATING).first() or unfinished.filter(state=State.QUEUED).first()
    if proposal is None:
        return False
    if proposal.state == State.QUEUED:
        _admit(proposal)
        return True
    if open_trials(run__experiment=experiment, run__purpose__in=["smoke", "gate"]).exists():
        return False
    if proposal.trial_plan is None:
        _smoke(proposal)
    if proposal.trial_plan is not None:
        _gate(proposal, msgspec.convert(proposal.trial_plan, GatePlan))
    proposal.save()
    return proposal.state != State.GATING


def _admit(proposal: Proposal) -> None:
    proposal.state = State.GATING
    if proposal.trial_plan is None:
        findings = screen(proposal)
        proposal.checks = msgspec.to_builtins(findings)
        if _veto(findings):
            _conclude(proposal, findings)
        elif needs_permission(proposal):
            proposal.state = State.HELD
            message = f"Proposal {proposal.pk} changes code ({', '.join(code_in(proposal))}) and waits for permission."
            audit(POLICY, "proposal.held", message, proposal.experiment, proposal=proposal.pk)
        elif proposal.experiment.settings.rollout.deterministic:
            # A deterministic agent's scores are kept for good, but an outage must not be.
            incumbent = Q(harness=proposal.incumbent_harness, checkpoint=proposal.incumbent_checkpoint)
            candidate = Q(harness=proposal.harness, checkpoint=proposal.checkpoint)
            rerun_unscored(Run.objects.filter(incumbent | candidate, purpose__in=["smoke", "gate"]))
    if proposal.state == State.GATING:
        audit(POLICY, "proposal.gate", f"Gating proposal {proposal.pk}.", proposal.experiment, proposal=proposal.pk)
    proposal.save()


def _veto(findings: list[Finding]) -> Finding | None:
    return next((finding for finding in findings if finding.severity == "veto"), None)


def _smoke(proposal: Proposal) -> None:
    if (smoked := smoke_run(proposal)) is None:
        return
    findings, predictions = smoked
    findings = msgspec.convert(proposal.checks, list[Finding]) + findings
    proposal.checks = msgspec.to_builtins(findings)
    if _veto(findings):
        _conclude(proposal, findings)
        return
    experiment = proposal.experiment
    experiment.gate_uses += 1
    experiment.save(update_fields=["gate_uses"])
    # The candidates of one job share their incumbent's rollouts. Whoever came later may have seen those rollouts,
    # as a variant certainly has, and needs fresh ones.
    origin = f"job {proposal.job_id}" if proposal.job_id else f"proposal {proposal.pk}"
    shared = [origin, context_hash(experiment), *proposal.only_tags]
    scope = [] if experiment.settings.rollout.deterministic else shared
    seed = stable_int(experiment.settings.seed, *scope)
    proposal.trial_plan = msgspec.to_builtins(
        GatePlan(_policy(proposal), scope, seed, experiment.gate_uses, predictions)
    )


def _policy(proposal: Proposal) -> Policy:
    experiment = proposal.experiment
    gate, rollout = experiment.settings.gate, experiment.settings.rollout
    edit_only = proposal.kind == "harness"
    return Policy(
        goal=proposal.candidate.goal if edit_only else "no_worse",
        alpha=min(gate.alpha, spend_alpha(gate.error_budget, experiment.gate_uses))
        if gate.error_budget
        else gate.alpha,
        margin=gate.margin,
        max_rollouts=gate.max_rollouts,
        deterministic=rollout.deterministic,
        allowed_regressions=gate.allowed_regressions,
        regressions_veto=edit_only,
        protected=gate.protected,
        max_token_growth=gate.max_token_growth,
        require_token_saving=edit_only and proposal.candidate.goal == "no_worse",
        batch=max(Policy().batch, rollout.workers * rollout.concurrency // (1 if rollout.deterministic else 2)),
    )


def _gate(proposal: Proposal, plan: GatePlan) -> None:
    incumbent = (proposal.incumbent_harness, proposal.incumbent_checkpoint)
    gate = _compare(proposal, plan, incumbent, plan.policy)
    if gate is None:
        return
    drift = None
    if gate.result.verdict == "pass" and (best := _best_earlier(proposal)) != incumbent:
        policy = msgspec.structs.replace(
            plan.policy, goal="no_worse", regressions_veto=False, max_token_growth=None, require_token_saving=False
        )
        if (drift := _compare(proposal, plan, best, policy)) is None:
            return
    findings = msgspec.convert(proposal.checks, list[Finding])
    before, after = gate.result.incumbent, gate.result.candidate
    if hack := reward_hacking(before.mean, after.mean, before.success_rate, after.success_rate):
        findings.append(hack)
    if proposal.kind == "checkpoint" and (identical := _check_identical_behaviour(proposal, gate)):
        findings.append(identical)
    _conclude(proposal, findings, gate, drift, plan)
    _isolate(proposal, gate.result)


def _check_identical_behaviour(proposal: Proposal, gate: Comparison) -> Finding | None:
    """A server that ignores a checkpoint answers as its parent, which is "no worse" and passes the gate."""
    runs = proposal.experiment.runs
    trial_count = count_identical_trials(runs.get(name=gate.incumbent.run).pk, runs.get(name=gate.candidate.run).pk)
    if not trial_count:
        return None
    message = (
        f"The checkpoint behaved exactly like its parent in all {trial_count:,} paired gate trials. "
        "Check that the agent or its model server loads the new weights."
    )
    return Finding(IDENTICAL_BEHAVIOUR, "warning", message)


def _best_earlier(proposal: Proposal) -> Pair:
    """Each step may lose a little, so a candidate must also hold up against the best that came before."""
    harness, checkpoint = proposal.incumbent_harness, proposal.incumbent_checkpoint
    if proposal.kind == "harness":
        return HarnessVersion.objects.get(pk=best_in_lineage(harness)), checkpoint
    return harness, Checkpoint.objects.get(pk=best_in_lineage(checkpoint))


def _compare(proposal: Proposal, plan: GatePlan, incumbent: Pair, policy: Policy) -> Comparison | None:
    """None while it waits for trials."""
    assert proposal.harness
    pairs = {"incumbent": incumbent, "candidate": (proposal.harness, proposal.checkpoint)}
    round = current_round(proposal.experiment)
    runs = {arm: run_for(round, *pair, "gate", *plan.scope) for arm, pair in pairs.items()}
    finished = Trial.objects.filter(run__in=runs.values(), state=Trial.State.DONE)
    fields = ("run_id", "task__key", "repeat", "reward", "tokens")
    known = {(run, task, repeat): rest for run, task, repeat, *rest in finished.values_list(*fields)}
    tasks = {task.key: task for task in tasks_for(proposal, "gate")}
    gate = Gate(list(tasks), seed=plan.seed, policy=policy, tags={key: task.tags for key, task in tasks.items()})
    while batch := gate.next_trials():
        if missing := [t for t in batch if (runs[t.arm].pk, t.task_id, t.repeat) not in known]:
            want_trials((runs[trial.arm], tasks[trial.task_id].pk, trial.repeat) for trial in missing)
            so_far = gate.result()
            proposal.progress = {name: getattr(so_far, name) for name in ("rollouts", "pairs", "curve", "threshold")}
            return None
        for trial in batch:
            reward, tokens = known[runs[trial.arm].pk, trial.task_id, trial.repeat]
            gate.record(trial, reward, tokens or None)
    arms = [_arm(pair, runs[arm].name) for arm, pair in pairs.items()]
    return Comparison(arms[0], arms[1], policy, gate.result())


def _arm(pair: Pair, run: str = "") -> Arm:
    return Arm(pair[0].hash, pair[1].reference, pair_label(*pair), run)


def _verdict(
    proposal: Proposal, veto: Finding | None, gate: Comparison | None, drift: Comparison | None
) -> tuple[str, str]:
    if veto and (gate is None or gate.result.verdict == "pass"):
        return "fail", veto.message
    assert gate
    if drift and drift.result.verdict != "pass":
        return drift.result.verdict, f"Against {drift.incumbent.label}, the best earlier pair: {drift.result.reason}"
    reason = gate.result.reason
    before, after = gate.result.incumbent.mean, gate.result.candidate.mean
    if proposal.kind != "harness" and gate.result.verdict == "fail" and before and (after or 0) < before / 2:
        reason = f"Training collapsed: the gate score fell from {before:.0%} to {after or 0:.0%}. {reason}"
    if gate.result.code in ("missing_scores", "no_scores"):
        side = gate.candidate if gate.result.candidate.unscored else gate.incumbent
        reason += f" The commonest error: {score_of(proposal.experiment.runs.get(name=side.run).pk).commonest_error}"
    return gate.result.verdict, reason


def _conclude(
    proposal: Proposal,
    findings: list[Finding],
    gate: Comparison | None = None,
    drift: Comparison | None = None,
    plan: GatePlan | None = None,
) -> None:
    verdict, reason = _verdict(proposal, _veto(findings), gate, drift)
    # A checkpoint ships without review by default, so this warning must reach the terminal, audit log and report.
    reason = " ".join([reason, *(finding.message for finding in findings if finding.code == IDENTICAL_BEHAVIOUR)])
    body = EvidenceBody(
        proposal=proposal.pk,
        serial=proposal.all_evidence.count(),
        verdict=verdict,
        reason=reason,
        context=context_hash(proposal.experiment),
        candidate=_arm((proposal.harness, proposal.checkpoint)) if proposal.harness else None,
        checks=findings,
        gate=gate,
        drift=drift,
        predictions=plan.predictions if plan else None,
        gate_use=plan.gate_use if plan else None,
    )
    stored = msgspec.json.decode(msgspec.json.encode(body))
    proposal.evidence = Evidence.objects.create(
        proposal=proposal, hash=content_hash(stored), verdict=verdict, reason=reason, body=stored
    )
    proposal.state, proposal.progress = State.REVIEW if verdict == "pass" else State.STOPPED, None
    experiment = proposal.experiment
    audit(POLICY, "proposal.verdict", f"Proposal {proposal.pk}: {verdict}. {reason}", experiment, proposal=proposal.pk)
    if verdict == "pass" and not approved_by_policy(proposal):
        message = f"Proposal {proposal.pk} waits for review: {proposal.summary}"
        audit(POLICY, "proposal.waiting", message, experiment, proposal=proposal.pk)


def approved_by_policy(proposal: Proposal) -> bool:
    """Whether passing the gate is enough for this proposal."""
    experiment = proposal.experiment
    return experiment.auto_approve or (proposal.kind == "checkpoint" and not experiment.settings.review.checkpoints)


def _isolate(proposal: Proposal, result: Result) -> None:
    """An edit that helps some tags and harms others is proposed again as a variant for the tags it helps."""
    experiment, current = proposal.experiment, proposal.incumbent_harness
    plain_edit = proposal.kind == "harness" and not proposal.only_tags and not proposal.revisions.exists()
    if not (experiment.settings.gate.variants and plain_edit and result.verdict != "pass" and proposal.harness):
        return
    # The tags go into the harness, which evolvers read, so only tags that train tasks also carry may be used.
    public = {tag for task in tasks_for(proposal, "train") for tag in task.tags}
    helped = sorted(tag.tag for tag in result.tags if tag.effect == "helps" and tag.tag in public)
    if helped and any(tag.effect == "harms" for tag in result.tags):
        files = with_variant(current.files, Variant(helped, edits_between(current.files, proposal.harness.files)))
        candidate = msgspec.structs.replace(
            proposal.candidate,
            summary=f"{proposal.summary} (only for {', '.join(helped)})",
            files=edits_between(current.files, files),
        )
        add_proposal(
            current_round(experiment),
            Reviewed(candidate, msgspec.convert(proposal.findings, list[Finding])),
            author=proposal.author,
            base=current,
            job=proposal.job,
            revises=proposal,
            only_tags=helped,
        )
