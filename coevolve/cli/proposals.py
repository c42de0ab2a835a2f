"""Proposing an edit from a folder, and deciding on proposals."""

from pathlib import Path

from coevolve.cli.base import Arguments, Commands, add_command, open_home, say, show
from coevolve.server.access import OWNER
lazy from coevolve.formats.harness import read_harness
lazy from coevolve.schema.harness import edits_between
lazy from coevolve.server import home
lazy from coevolve.server.api import proposals
lazy from coevolve.server.api.proposals import NewDecision, NewProposal, ProposalSummary, post_decision, post_proposal
lazy from coevolve.server.queries.experiments import experiment_named
lazy from coevolve.server.queries.versions import find_harness


def add_commands(commands: Commands) -> None:
    proposing = add_command(commands, "propose", propose, json=True)
    proposing.add_argument("experiment")
    proposing.add_argument("folder", type=Path, help="the whole harness as it should be")
    proposing.add_argument("--summary", required=True)
    proposing.add_argument("--base", default="current", help="the version that the folder was pulled from, such as h2")
    proposing.add_argument("--goal", choices=["better", "no_worse"], default="better", help="no_worse: it saves tokens")
    proposing.add_argument("--revises", type=int, metavar="PROPOSAL")
    add_command(commands, "proposals", list_proposals, json=True).add_argument("experiment")
    deciding = add_command(commands, "decide", decide, json=True)
    deciding.add_argument("proposal", type=int)
    deciding.add_argument("decision", help="approve, reject, override, request_changes, comment, more_evidence, …")
    deciding.add_argument("--evidence", help="the hash that `coevolve proposals` shows")
    deciding.add_argument("--reason", default="")


def _line(proposal: ProposalSummary) -> str:
    lines = [f"{proposal.id}. {proposal.summary} [{proposal.state}; round {proposal.round}; by {proposal.author}]"]
    if proposal.evidence:
        lines += [f"   {proposal.verdict}: {proposal.reason}", f"   evidence {proposal.evidence}"]
    elif proposal.state == "held":
        lines.append(f"   its code waits for allow_code, with evidence {proposal.harness}")
    return "\n".join(lines)


def propose(arguments: Arguments) -> None:
    """Put the harness in a folder through the checks and the gate."""
    open_home()
    base = find_harness(experiment_named(arguments.experiment), arguments.base)
    edits = edits_between(base.files, read_harness(arguments.folder))
    body = NewProposal(arguments.summary, edits, goal=arguments.goal, base=base.hash, revises=arguments.revises)
    proposal = post_proposal(OWNER, arguments.experiment, body)
    for path, text in edits.items():
        change = "deletes" if text is None else "changes" if path in base.files else "adds"
        say(arguments, f"Against {base.label} it {change} {path}")
    server = home.running_server()
    where = f"{server.url}/proposals/{proposal.id}" if server else "It is gated once `coevolve serve` runs."
    show(arguments, proposal, f"{_line(proposal)}\n{where}")


def list_proposals(arguments: Arguments) -> None:
    """List an experiment's proposals with their verdicts."""
    open_home()
    listing = proposals.list_proposals(OWNER, arguments.experiment)
    show(arguments, listing, "\n".join(map(_line, listing.results)) or "No proposals yet.")


def decide(arguments: Arguments) -> None:
    """Decide on a proposal, as this home's owner."""
    open_home()
    decision = NewDecision(arguments.decision.replace("-", "_"), arguments.evidence, arguments.reason)
    proposal = post_decision(OWNER, arguments.proposal, decision)
    show(arguments, proposal, _line(proposal))
