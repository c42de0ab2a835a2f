"""The commands, options and option values that the released manual shows."""

import shlex
from importlib.metadata import entry_points

import pytest

EXAMPLES = ["inspect", "mcp", "milestones", "repl", "roles", "screens", "subagents", "trl", "unmodified"]
METHODS = ["rejection", "cold-start", "grpo", "cross-harness-grpo", "care", "trajectory-aware", "mira", "best-worst"]
USER_ROLES = ["viewer", "operator", "admin"]
DECISIONS = [
    *("approve", "override", "reject", "request_changes"),
    *("more_evidence", "rerun_suspects", "allow_code", "comment"),
]
COMMAND_LINES = [
    "init DIR",
    *(f"init DIR --example {example}" for example in EXAMPLES),
    "register FILE",
    "run FILE",
    "run FILE --auto-approve --json --port 0",
    "run FILE --no-auto-approve",
    "demo",
    "demo --auto-approve --json --rounds 1 --seed 1 --port 0",
    "serve",
    "serve --host 127.0.0.1 --port 0",
    "status",
    "stop",
    "stop --all",
    *(f"{control} NAME" for control in ("pause", "resume", "cancel", "retry")),
    "proposals NAME",
    "propose NAME DIR --base h2 --summary TEXT",
    *(f"decide 1 {decision} --evidence HASH --reason TEXT" for decision in DECISIONS),
    "pull NAME DIR",
    "pull NAME DIR --url URL --force --tag kind:billing",
    "diff NAME h0 h3",
    "rollback NAME --harness h2 --reason TEXT",
    "rollback NAME --checkpoint c1",
    "clean NAME",
    "clean NAME --keep 1 --dry-run",
    "report NAME",
    "report NAME --round 1 --output FILE --json",
    *(f"report NAME --format {name}" for name in ("html", "markdown", "csv", "json", "text")),
    "import FILE --run NAME",
    "import FILE --run NAME --json --repeat --id-column '#' --version-column none --score-range 0 10",
    "import FILE --run NAME --score-column A --score-column B",
    "compare A B",
    "compare A B --json --margin 0.05 --allow-missing",
    *(f"compare A B --require {requirement}" for requirement in ("better", "no-worse", "no-proven-loss")),
    *(f"export RUN --format {name} --output FILE" for name in ("jsonl", "atif", "advantages", "sft", "preferences")),
    *(f"export RUN --method {method} --output FILE" for method in METHODS),
    "export RUN OTHER_RUN --output FILE --json --per-turn --usable-only --tokens --min-reward 0 --seed 1",
    "export RUN --output FILE --p-low 0.1 --p-high 0.9 --progress-weight 0.2 --efficiency-weight 0.1 --token-budget 9",
    "export RUN --output FILE --format-penalty 0.5 --shaping 0.3 --mix 0.5 --discount 0.9",
    "login",
    *(f"user invite NAME --role {role}" for role in USER_ROLES),
    *(f"user role NAME {role}" for role in USER_ROLES),
    *(f"user {action} NAME" for action in ("link", "sign-out", "remove")),
    "user list --json",
    *(f"token create NAME --role {role}" for role in (*USER_ROLES, "ingest", "monitor")),
    "token create NAME --role viewer --days 7",
    "token list --json",
    "token revoke NAME",
    "token revoke NAME --id 1",
    "backup TARGET",
    "restore FILE",
    "prune --older-than 90",
    "prune --older-than 90 --run NAME --dry-run --json",
    "doctor",
    "doctor --json",
]


@pytest.fixture(scope="module")
def main():
    return entry_points(group="console_scripts")["coevolve"].load()


@pytest.mark.parametrize("command_line", COMMAND_LINES)
def test_command_line_parses(main, command_line, tmp_path, monkeypatch, capfd):
    """An appended unknown option prevents execution. argparse reports it alone only if everything else is valid."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COEVOLVE_HOME", str(tmp_path))
    monkeypatch.setattr("sys.argv", ["coevolve", *shlex.split(command_line), "--unknown-option"])
    with pytest.raises(SystemExit):
        main()
    assert capfd.readouterr().err.endswith("error: unrecognized arguments: --unknown-option\n")
