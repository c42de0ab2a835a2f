import io
import json

import pyarrow.parquet
import pytest

from tests.support.experiments import task_rows, write_experiment

CASES = {"pass": [1, 1], "fail": [0, 0], "mixed": [1, 0], "alone": [1]}


def attempt(key, task, reward, *steps, **fields):
    steps = steps or ({"role": "user", "content": f"Do {task}"}, {"role": "assistant", "content": f"Reply {key}"})
    numbered = [{"seq": seq, **step} for seq, step in enumerate(steps)]
    return {"id": key, "task_id": task, "reward": reward, "steps": numbered, **fields}


def send(server, run, groups=None, *more):
    rows = [attempt(f"{task}{n}", task, r) for task, rewards in (groups or {}).items() for n, r in enumerate(rewards)]
    server.post("trajectories", run=run, trajectories=[*rows, *more])
    return run


def export(server, run, **options):
    """The preview and the rows, which must agree with each other and with the Parquet file."""
    summary = server.get("dataset", run=run, **options)
    response = server.api.get("dataset/rows", params={"run": run, **options})
    assert response.status_code == 200, response.text
    rows = [json.loads(line, parse_constant=pytest.fail) for line in response.content.splitlines()]
    assert summary["rows"] == len(rows) and summary["text_only_rows"] == sum(row["text_only"] for row in rows)
    assert summary["exported"] + sum(summary["excluded"].values()) == summary["trajectories"]
    assert [(row.keys(), row["reward"]) for row in parquet(server, run, **options)] == [
        (row.keys(), row["reward"]) for row in rows
    ]
    return summary, rows


def parquet(server, run, **options):
    content = server.api.get("dataset/rows", params={"run": run, "file": "parquet", **options}).content
    return pyarrow.parquet.read_table(io.BytesIO(content)).to_pylist()


def refusal(server, run, status=400, **options):
    response = server.api.get("dataset/rows", params={"run": run, **options})
    assert response.status_code == status, response.text
    return response.json()["error"]


def test_the_command_writes_a_row_for_each_trajectory_and_counts_usable_groups(server, tmp_path):
    run, file = send(server, "data-cases", CASES), tmp_path / "rows.jsonl"
    done = server.cli("export", run, "--format", "advantages", "--method", "grpo", "--output", file, "--json")
    summary, rows = export(server, run)
    assert json.loads(done.stdout) == {"output": str(file), **summary}
    assert list(map(json.loads, file.read_text().splitlines())) == rows
    assert (summary["usable_groups"], summary["groups"], summary["text_only_rows"]) == (1, 4, 7)
    assert summary["unusable_groups"] == {"equal_rewards": 2, "single_attempt": 1}
    assert {row["trajectory"]: row["advantage"] for row in rows if row["advantage"]} == pytest.approx(
        {"mixed0": 1, "mixed1": -1}
    )
    assert rows[0]["messages"] == [
        {"role": "user", "content": "Do alone"},
        {"role": "assistant", "content": "Reply alone0"},
    ]
    said = server.cli("export", run, "--usable-only", "--output", tmp_path / "rows.parquet").stdout
    assert "Usable groups: 1 of 4" in said and "Text-only" in said
    assert pyarrow.parquet.read_table(tmp_path / "rows.parquet")["task_id"].to_pylist() == ["mixed", "mixed"]


def test_ties_and_identical_messages_make_no_pair(server):
    same = {"role": "assistant", "content": "Same"}
    run = send(server, "data-pairs", CASES, attempt("s0", "same", 1, same), attempt("s1", "same", 0, same))
    summary, (pair,) = export(server, run, format="preferences")
    assert summary["excluded"] == {"equal_rewards": 4, "single_attempt": 1, "same_messages": 2}
    said = [[message["content"] for message in pair[part]] for part in ("prompt", "chosen", "rejected")]
    assert said == [["Do mixed"], ["Reply mixed0"], ["Reply mixed1"]]


def test_each_exclusion_has_its_own_reason(server):
    more = attempt("open", "a", 1, status="running"), attempt("child", "a", 1, parent="a0")
    run = send(server, "data-reasons", {"a": [1, 0, None, 1, 1], "b": [1, None]}, *more)
    for key, reason in (("a3", "steered"), ("a4", "superseded")):
        where = "key = ? AND run_id = (SELECT id FROM server_run WHERE name = ?)"
        server.sql(f"UPDATE server_trajectory SET excluded = ? WHERE {where}", reason, key, run)
    summary, rows = export(server, run)
    assert summary["excluded"] == {"unscored": 2, "steered": 1, "superseded": 1, "running": 1}
    assert (summary["unusable_groups"], summary["subagents"]) == ({"unscored": 1}, 1)
    assert [row["advantage"] for row in rows] == pytest.approx([1, -1, 0])


def test_a_group_that_lost_its_only_success_is_not_blamed_on_its_rewards(server):
    turn = {"role": "assistant", "content": "No", "prompt_token_ids": [1], "token_ids": [2], "logprobs": [-1]}
    failures = [attempt(f"{task}-failed{n}", task, 0, turn) for task in "ab" for n in range(2)]
    run = send(server, "data-blame", {"a": [1], "b": [0]}, *failures)
    for method, level in (("grpo", "equal_rewards"), ("rejection", "low_reward")):
        assert server.get("dataset", run=run, method=method, tokens=True)["unusable_groups"] == {
            "no_token_ids": 1,
            level: 1,
        }


def test_a_milestone_counts_though_its_step_is_no_message(server):
    turn, marks = {"role": "assistant", "content": "Go"}, [{"role": "milestones", "milestone": name} for name in "xy"]
    run = send(server, "data-marks", {}, *(attempt(str(n), "a", 0, turn, *marks[:n]) for n in range(3)))
    _, rows = export(server, run, method="care")
    assert [(row["shaped_reward"], len(row["messages"])) for row in rows] == [(0, 1), (0.1, 1), (0.2, 1)]


def test_a_nan_reward_is_left_out_and_a_nul_is_kept(server):
    nul = {"role": "assistant", "content": "a\0b"}
    rows = [attempt(str(n), "a", reward, nul) for n, reward in enumerate([1, 0, float("nan"), float("inf"), "NaN"])]
    body = json.dumps({"run": "data-nan", "trajectories": rows})
    server.api.post("trajectories", content=body, headers={"Content-Type": "application/json"}).raise_for_status()
    summary, rows = export(server, "data-nan")
    assert summary["excluded"] == {"unscored": 3} and [row["advantage"] for row in rows] == pytest.approx([1, -1])
    assert rows[0]["messages"][0]["content"].endswith("b")


def test_an_empty_export_fails_with_the_true_reason_and_leaves_no_file(server, tmp_path):
    run = send(server, "data-empty", {"a": [1, 0]})
    done = server.cli("export", run, "--tokens", "--output", tmp_path / "rows.jsonl", check=False)
    assert done.returncode == 1 and "token ids were not recorded" in done.stderr and "same reward" not in done.stderr
    assert list(tmp_path.iterdir()) == []
    assert server.get("dataset", run=run, tokens=True)["unusable_groups"] == {"no_token_ids": 1}
    assert "no reward was received (4)" in refusal(server, send(server, "data-null", {"a": [None] * 4}), file="parquet")
    assert "no run named" in refusal(server, "data-absent", 404)
    assert "does not apply" in refusal(server, run, p_low=0.1)


def test_recorded_tokens_pass_through_turn_by_turn(server):
    first = {"prompt_token_ids": [1, 2], "token_ids": [3, 4], "logprobs": [-0.1, -1.2345678901234567e-07]}
    second = {"prompt_token_ids": [1, 2, 34, 5], "token_ids": [6], "logprobs": [0.0]}
    steps = {"role": "assistant", **first}, {"role": "tool", "content": "a\0b"}, {"role": "assistant", **second}
    broken = [attempt(f"bad{n}", "a", 0, {**steps[0], "logprobs": [-1.0] * n}) for n in range(2)]
    run = send(server, "data-tokens", {}, attempt("good", "a\0b", 1, *steps), *broken)
    summary, (row,) = export(server, run, tokens=True)
    assert summary["excluded"] == {"no_logprobs": 1, "misaligned_logprobs": 1}
    assert row["turns"] == [{"message": 0, **first}, {"message": 2, **second}] and not row["text_only"]
    (stored,) = parquet(server, run, tokens=True)
    assert [{name: turn[name] for name in first} for turn in stored["turns"]] == [first, second]
    assert row["task_id"] == stored["task_id"] == row["messages"][1]["content"] == "a\0b"


def test_cold_start_masks_mistakes_and_keeps_tools(server):
    tools = [{"type": "function", "function": {"name": "find", "parameters": {"type": "object"}}}]
    steps = (
        {"role": "user", "content": "Find it", "meta": {"tools": tools}},
        {"role": "assistant", "tool_calls": [{"name": "find", "arguments": {"id": 7}}]},
        {"role": "tool", "content": "No such id", "error": "not_found"},
        {"role": "assistant", "content": "It is gone."},
    )
    more = attempt("good", "a", 1, *steps), attempt("wrong", "a", 1, *steps[:3]), attempt("mute", "a", 1, steps[0])
    run = send(server, "data-sft", {"a": [0]}, *more)
    summary, (row,) = export(server, run, method="cold-start")
    assert summary["excluded"] == {"low_reward": 1, "all_masked": 1, "no_turns": 1}
    assert [message.get("weight") for message in row["messages"]] == [None, 0, None, 1] and row["tools"] == tools
    (stored,) = parquet(server, run, method="cold-start")
    assert [json.loads(message) for message in stored["messages"]] == row["messages"]
    assert json.loads(stored["tools"]) == tools
    _, (turn,) = export(server, run, method="cold-start", per_turn=True)
    assert (len(turn["prompt"]), turn["completion"]) == (3, [{"role": "assistant", "content": "It is gone."}])
    assert [row["messages"][1]["weight"] for row in export(server, run, format="sft")[1]] == [1, 1]


def test_vision_option_adds_an_images_column_to_every_row(server, tmp_path):
    image = "data:image/png;base64,AAAA"
    steps = {"role": "user", "content": "Look", "images": [image]}, {"role": "assistant", "content": "A cat"}
    run = send(server, "data-vision", {"a": [1, 0]}, attempt("cat", "b", 1, *steps), attempt("dog", "b", 0, steps[0]))
    _, (text_row, image_row) = export(server, run, format="sft")
    assert "images" not in text_row | image_row and image_row["messages"][0] == steps[0]
    _, rows = export(server, run, format="sft", vision=True)
    assert [row["images"] for row in rows] == [[], [image]]
    assert rows[1]["messages"][0]["content"] == [{"type": "text", "text": "Look"}, {"type": "image"}]
    assert export(server, run, format="preferences", vision=True)[1][0]["images"] == []
    server.cli("export", run, "--vision", "--output", tmp_path / "rows.parquet")
    assert pyarrow.parquet.read_table(tmp_path / "rows.parquet")["images"].to_pylist() == [[], [], [image], [image]]


def test_only_cross_harness_grpo_groups_across_runs(server):
    runs = [send(server, f"data-h{n}", {"a": rewards}) for n, rewards in enumerate([[0, 0], [1, 0], [1, 1]])]
    for method, expected in (("cross-harness-grpo", [-1, -1, 1, -1, 1, 1]), ("grpo", [0, 0, 1, -1, 0, 0])):
        assert [row["advantage"] for row in export(server, runs, method=method)[1]] == pytest.approx(expected)
    assert export(server, runs, method="care")[0]["regimes"] == {"progress": 1, "outcome": 1, "efficiency": 1}


def test_trajectories_without_a_task_are_not_one_group(server):
    run = send(server, "data-taskless", {}, attempt("x", None, 1), attempt("y", None, 0))
    assert export(server, run)[0]["unusable_groups"] == {"single_attempt": 2}


def test_a_replayed_success_is_labelled_and_stays_out_of_the_statistics(server):
    earlier, later = send(server, "data-r1", {"a": [1, 0]}), send(server, "data-r2", {"a": [0, 0, 0]})
    summary, rows = export(server, [later, earlier], method="trajectory-aware")
    assert (summary["replayed_rows"], summary["excluded"]) == (1, {"replaced": 1})
    assert [(row["run"], row["trajectory"]) for row in rows if row["replayed"]] == [(earlier, "a0")]
    # One success in five: the mean is 0.2 and σ is 0.4.
    assert sorted(row["advantage"] for row in rows[2:]) == pytest.approx([-0.5, -0.5, 2])


def test_mira_credits_each_turn(server):
    steps = [{"role": "assistant", "milestone": name} for name in ("", "found", "", "paid", "")]
    run = send(server, "data-mira", {"plain": [1]}, attempt("won", "a", 1, *steps), attempt("lost", "a", 0, steps[0]))
    summary, (won, lost, _) = export(server, run, method="mira")
    assert [turn["progress"] for turn in won["turns"]] == pytest.approx([0.25, 0.5, 2 / 3, 5 / 6, 1])
    assert won["advantage"] > lost["advantage"] and 0 < lost["turns"][0]["potential"] < 1
    assert summary["predictions"]["milestones"] == {"attempts": 3, "auroc": 0.75, "kendall_tau": 0.5}


def test_held_out_runs_are_refused_and_rewards_are_scaled(server, tmp_path):
    settings = {"tasks": task_rows((4, 8, 4)), "train": None, "rollout": "reward_range = [-1, 1]"}
    server.run(write_experiment(tmp_path, "data-splits", **settings))
    runs = {run["purpose"]: run["run"] for run in server.get("runs", experiment="data-splits")["results"]}
    for purpose in ("gate", "test"):
        assert f"is a {purpose} run" in refusal(server, [runs["collect"], runs[purpose]], 403)
    _, rows = export(server, runs["collect"])
    assert {(row["task_id"][:5], row["checkpoint"], row["reward"]) for row in rows} == {
        ("train", "base", 0.5),
        ("train", "base", 1),
    }
    outside = send(server, "data-outside", {"train-000": [0]})
    assert "not of one experiment" in refusal(server, [runs["collect"], outside], method="cross-harness-grpo")
