import contextlib
import copy
import gzip
import io
import random
import zipfile
from compression import zstd
from unittest.mock import Mock

import msgspec
import pytest

from coevolve.formats.importers import files
from coevolve.formats.records import Record
from coevolve.schema.errors import Invalid
from tests.imports import samples
from tests.support.imports import read, write

PNG = b"\x89PNG\r\n\x1a\n"


def rewards(path, **choices):
    return [record.reward for record in read(path, **choices)[0]]


def zipped(members):
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content if isinstance(content, bytes) else msgspec.json.encode(content))
    return packed.getvalue()


@pytest.mark.parametrize(
    "content",
    [
        [samples.tau(0, 0), samples.tau(1, 0, info={"error": "RateLimitError"}, traj=[])],
        samples.tau2(samples.simulation("0", 0, "max_steps"), samples.simulation("1", 0, "infrastructure_error")),
        samples.inspect(
            samples.sample(0, "I", limit={"type": "message"}), samples.sample(1, "I", error={"message": "x"})
        ),
        [samples.trial("0", 0, "AgentTimeoutError"), samples.trial("1", 0, "EnvironmentStartTimeoutError")],
        [samples.trial("0", 0, "Odd", agent_execution={"started_at": "2026-01-01"}), samples.trial("1", 0, "Odd")],
        [samples.trial("0", 0, "Odd", reward_valid=True), samples.trial("1", 0, "Odd", reward_valid=False)],
    ],
)
def test_a_failure_keeps_its_zero_and_a_crash_does_not(tmp_path, content):
    (failed, crashed), notes = read(write(tmp_path / "results.json", content))
    assert (failed.reward, crashed.reward) == (0, None)
    assert crashed.error
    assert "unscored" in notes


def test_a_tau2_results_folder_is_read_through_its_index(tmp_path):
    index = [{"id": "s1", "task_id": "1", "reward": 1}, {"id": "lost", "task_id": "2", "reward": 0}]
    write(tmp_path / "results.json", {"info": {}, "simulation_index": index})
    write(tmp_path / "simulations/s1.json", samples.simulation("1", 1))
    stored, lost = read(tmp_path)[0]
    assert (stored.reward, lost.reward, lost.steps) == (1, 0, [])
    assert [(step.role, step.tool_calls) for step in stored.steps] == [("assistant", [])]


def test_a_harbor_job_gives_one_attempt_a_trial_and_a_version_an_agent(tmp_path):
    write(tmp_path / "result.json", {"n_total_trials": 3, "stats": {"mean": 0.99}})
    write(tmp_path / "a/result.json", samples.trial("x", 1))
    write(tmp_path / "a/agent/trajectory.json", samples.atif(continued_trajectory_ref="more.json"))
    write(tmp_path / "a/agent/more.json", samples.atif())
    write(tmp_path / "a/agent/episode-0/debug.json", {"messages": samples.MESSAGES})
    write(tmp_path / "b/result.json", samples.trial("x", 0, agent="other", step_results=[{"step_name": "one"}]))
    write(tmp_path / "b/steps/one/agent/trajectory.json", samples.atif())
    unfinished = {"trial_name": "y__1", "task": {"path": "tasks/y"}, "agent": {"name": "other", "model_name": "p/m"}}
    write(tmp_path / "c/config.json", unfinished)
    archive = zipped({str(p.relative_to(tmp_path)): p.read_bytes() for p in tmp_path.rglob("*.json")})
    for given in (tmp_path, write(tmp_path / ".job.zip", archive)):
        found = [(r.version, r.task_id, r.reward, len(r.steps)) for r in read(given)[0]]
        assert found == [("terminus__m", "x", 1, 6), ("other__m", "x", 0, 3), ("other__m", "y", None, 0)]


def test_inspect_takes_the_first_scorer_and_never_another_in_its_place(tmp_path):
    both = {"match": {"value": "C"}, "judge": {"value": {"style": 0.25}}}
    log = samples.inspect(samples.sample(1, "", scores=both), samples.sample(2, "", scores={"judge": both["judge"]}))
    members = {f"samples/{one['id']}_epoch_1.json": one for one in log["samples"]}
    unfinished = zipped({"_journal/start.json": {"eval": log["eval"]}, **members})
    for path in (write(tmp_path / "log.json", log), write(tmp_path / "log.eval", unfinished)):
        assert rewards(path) == [1, None]
        assert rewards(path, score_column=["judge.style"]) == [0.25, 0.25]
        question, answer = read(path)[0][0].steps
        assert (question.content, answer.tokens_in) == ("A long question", 4)


def test_zip_member_is_read_across_zstandard_frames(tmp_path, monkeypatch):
    def write_archive(name, frames):
        # zipfile writes one frame for each member, so its compressor is replaced.
        compressor = Mock(**{"compress.return_value": frames, "flush.return_value": b""})
        monkeypatch.setattr(zipfile, "_get_compressor", lambda *_: compressor)
        with zipfile.ZipFile(tmp_path / name, "w", zipfile.ZIP_ZSTANDARD) as archive:
            archive.writestr("results.json", content)
        return tmp_path / name

    content = msgspec.json.encode([samples.tau(0, 1)])
    frames = zstd.compress(content[:20]) + zstd.compress(content[20:])
    assert rewards(write_archive("complete.zip", frames)) == [1]
    for name, damaged_frames in (("truncated.zip", frames[:-5]), ("oversized.zip", frames * 2)):
        with pytest.raises(Invalid, match="cut short or damaged"):
            read(write_archive(name, damaged_frames))


def test_inspect_follows_the_headline_score_and_a_decision_to_count_a_crash(tmp_path):
    scores = {"match": {"value": "C"}, "judge": {"value": {"style": 0.25, "truth": 0}, "reason": "zeroed"}}
    log = samples.inspect(samples.sample(1, "", scores=scores, error={"message": "oh"}))
    log["results"] = {"headline": {"scorer": "judge", "score": "truth"}, "scores": [{"scorer": "match"}]}
    assert rewards(write(tmp_path / "log.json", log)) == [0]


def test_a_session_counts_what_its_subagents_used(tmp_path):
    used = {"type": "child_usage_attributed", "id": "6", "parentId": "5", "targetId": "5"}
    lines = [*samples.session(), {**used, "aggregateUsage": {"input": 70, "cost": {"total": 2}}}]
    (record,), _ = read(write(tmp_path / "session.jsonl", lines))
    assert (record.steps[-1].tokens_in, record.steps[-1].cost) == (70, 2)


def test_a_session_tree_gives_its_current_branch_and_keeps_the_rest(tmp_path):
    (record,), _ = read(write(tmp_path / "session.jsonl", samples.session()))
    assert [step.content for step in record.steps] == ["Go.", "That failed.", "Done."]
    assert [step.content for step in record.subagents[0].steps] == ["A dead end."]


def test_a_trace_scattered_over_files_is_one_trajectory(tmp_path):
    write(tmp_path / "1.jsonl", [samples.spans("1"), samples.spans("2")])
    write(tmp_path / "2.json", samples.spans("2", "3"))
    (record,), _ = read(tmp_path)
    assert len(record.steps) == 3


@pytest.mark.parametrize(
    "row",
    [
        {"id": "a", "task_id": 1, "reward": 1, "steps": [{"seq": 5, "role": "user", "content": "Hello"}]},
        {"run": "r", "trajectories": [{"id": "a", "steps": [{"seq": 0, "role": "user", "content": "Hello"}]}]},
        {"task_id": 1, "score": 1, "conversation": [{"role": "user", "content": "Hello"}]},
        [{"role": "user", "content": "Hello"}],
    ],
)
def test_a_transcript_is_not_taken_for_a_row_of_scores(tmp_path, row):
    records, _ = read(write(tmp_path / "rows.jsonl", [row, row]))
    assert [[step.content for step in record.steps] for record in records] == [["Hello"]] * 2


def test_references_reach_only_the_files_that_were_given(tmp_path):
    secret = write(tmp_path / "outside.json", samples.atif(message="secret"))
    image = write(tmp_path / "outside.png", PNG + b"secret")
    given = write(tmp_path / "given/inside.png", PNG).parent
    (given / "link.json").symlink_to(secret)
    (given / "up").symlink_to(tmp_path)
    names = ["../outside.json", str(secret), "link.json", "up/outside.json", f"file://{secret}", "a\0b", "main.json"]
    paths = ["inside.png", "../outside.png", str(image), "https://example.invalid/a.png"]
    parts = [{"type": "image", "source": {"media_type": "image/png", "path": path}} for path in paths]
    for name in names:
        main = write(given / "main.json", samples.atif(name, parts, continued_trajectory_ref=name))
        (record,), _ = read(given)
        assert (len(record.steps), record.subagents) == (3, [])
        assert record.steps[0].images == ["data:image/png;base64,iVBORw0KGgo="]
        assert record.steps[0].content.count("[image: ") == 3
    assert read(main)[0][0].steps[0].images == []


def test_a_folder_skips_what_is_not_results_and_says_so(tmp_path):
    write(tmp_path / "results.json.gz", gzip.compress(msgspec.json.encode([samples.tau(0, 1)])))
    write(tmp_path / "scores.csv", "task_id,reward\n0,1")
    write(tmp_path / "README.md", "Notes")
    records, notes = read(tmp_path)
    assert len(records) == 1
    assert "scores.csv" in notes


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (gzip.compress(b'{"messages": []}\n' * 99)[:-9], "cut short"),
        (zipped({"header.json": {}})[:-9], "cut short"),
        (zipped({"../escape.json": {}}), "not a file name"),
        (zipped({"[Content_Types].xml": b""}), "Save the sheet as CSV"),
        (zipped({"header.json": b" " * 2**21}), "times its size"),
        (gzip.compress(b"{" + b"\n" * 2**21), "times its size"),
        (b'{"messages": "' + b"x" * 2**20 + b'"}', "holds at most 1 MiB"),
        (b"[" * 100_000, "nested too deeply"),
        (b'{"messages": [{"role": "user"}], "tools": ' + b"[" * 200 + b"]" * 200 + b"}", "more than 100 levels"),
        (b'{"messages": []}\n{"messages": [{"content": "x"}]}', "Line 2: Message 1 has no `role`"),
    ],
    ids=range(10),
)
def test_a_file_past_a_limit_or_damaged_is_refused(tmp_path, monkeypatch, content, cause):
    monkeypatch.setattr(files, "RATIO_FREE_BYTES", 2**20)
    monkeypatch.setattr(files, "MAX_DOCUMENT_BYTES", 2**20)
    with pytest.raises(Invalid, match=cause):
        read(write(tmp_path / "file", content))


def test_half_a_character_is_replaced_and_reported(tmp_path):
    (record,), notes = read(write(tmp_path / "chat", {"messages": [{"role": "user", "content": "a\ud83db😀"}]}))
    assert record.steps[0].content == "a\ufffdb😀"
    assert "replaced" in notes


def places(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


@pytest.mark.parametrize(
    "clean",
    [
        [samples.tau(0, 1)],
        samples.tau2(samples.simulation("0", 1)),
        samples.atif("x.json", subagent_trajectories=[samples.atif()], extra={"coevolve": {"tags": {}}}),
        samples.trial("x", 1, "Odd", agent_result={"n_input_tokens": 1}, started_at="2026-01-01"),
        samples.inspect(samples.sample(1, "C")),
        samples.session(),
        [{"messages": samples.MESSAGES, "task_id": 1, "reward": 1, "tags": {"a": 1}}],
        {"v": {"a": {"trials": [1], "errored": False, "cost": 1}}},
        {"results": [{"id": "a", "score": 1, "model": "m", "cost": 1}, {"id": "a", "score": 1, "model": "n"}]},
    ],
    ids=range(9),
)
def test_a_damaged_file_is_refused_or_gives_valid_records(tmp_path, clean):
    chance = random.Random(0)
    odd = [None, "", "x", -1, 1e308, 10**30, float("nan"), True, [], [None], [[]], {}, {"type": []}, "0001-01-01"]
    for _ in range(150):
        damaged = copy.deepcopy(clean)
        for holder, key in chance.sample(list(places(damaged)), 2):
            holder[key] = chance.choice(odd)
        with contextlib.suppress(Invalid):
            records, _ = read(write(tmp_path / "file.json", damaged))
            assert msgspec.json.decode(msgspec.json.encode(records), type=list[Record]) == records
