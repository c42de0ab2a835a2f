import json
import random
import re
from collections import Counter

import pytest

from coevolve.formats.experiment import read_experiment
from coevolve.formats.harness import read_harness, write_harness
from coevolve.formats.tasks import read_tasks
from coevolve.schema.errors import Invalid
from coevolve.schema.tasks import Task
from tests.support.experiments import task_rows, write_experiment


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"top": "ronds = 2"}, "unknown key `ronds`. Did you mean `rounds`?"),
        ({"train": "collect = {taks = 3}"}, "unknown key `train.collect.taks`. Did you mean `tasks`?"),
        ({"train": 'function = "coevolve.training:train"\nparameters = { per_turn = true }'}, "Remove `per_turn`"),
        ({"train": 'function = "coevolve.training:train"\nparameters = { vision = true }'}, "Remove `vision`"),
        ({"top": 'seed = "one"'}, "Expected `int`, got `str` - at `seed`"),
        ({"top": "seed = "}, "line 6"),
        ({"rollout": None}, "needs a [rollout] table"),
        ({"agent": 'environment = "answer"'}, "either an [agent] table"),
        ({"rollout": 'function = "agent.solve"'}, "rollout.function"),
        ({"rollout": 'function = "a:b"\ncommand = ["c"]'}, "both `function` and `command`"),
        ({"rollout": "reward_range = [1, 1]"}, "the lower first"),
        ({"gate": 'protected = ["kind:green"]'}, "'kind:green'"),
        ({"tasks": task_rows((4, 0, 4))}, "The gate split is empty"),
        ({"tasks": task_rows() + task_rows()[3:4]}, "line 73: duplicate task id 'train-003', first used on line 4"),
        ({"tasks": [{"id": 1, "input": "a"}, {"id": "1", "input": "b"}]}, "duplicate task id '1'"),
        ({"tasks": [{"id": "a"}]}, "line 1: the task has no 'input'"),
        ({"tasks": [{"id": "a", "input": "b", "split": "dev"}]}, "train, gate or test, not 'dev'"),
        ({"tasks": [["a", "b"]]}, "one JSON object"),
    ],
)
def test_a_faulty_experiment_is_refused_with_its_cause(tmp_path, options, cause):
    with pytest.raises(Invalid) as refusal:
        read_experiment(write_experiment(tmp_path, "faulty", **options))
    assert cause in str(refusal.value)


def test_the_built_in_agent_is_an_ordinary_rollout(tmp_path):
    agent = 'environment = "answer"\nconcurrency = 8\napi_key_env = "KEY"'
    rollout = read_experiment(write_experiment(tmp_path, "agent", rollout=None, agent=agent)).settings.rollout
    assert (rollout.function, rollout.concurrency, rollout.env) == ("coevolve.agent:solve", 8, ["KEY"])
    assert rollout.options == {"environment": "answer", "api_key_env": "KEY"}


@pytest.mark.parametrize("seed", range(20))
def test_tasks_as_people_save_them_read_as_the_clean_file(tmp_path, seed):
    chance = random.Random(seed)
    rows = [{**row, "input": row["input"] + "\u2028é"} for row in task_rows((3, 3, 3))]
    (tmp_path / "clean").write_text("\n".join(map(json.dumps, rows)))
    newline = chance.choice(["\n", "\r\n", "\r"])
    saved = chance.choice(["", "\ufeff"])
    for row in rows:
        case = chance.choice([str.upper, str.title, str.lower])
        row = {case(key) if key in ("id", "input", "split", "tags") else key: value for key, value in row.items()}
        row[case("split")] = f" {case(row[case('split')])}"
        saved += json.dumps(row, ensure_ascii=False) + newline * chance.randint(1, 3)
    (tmp_path / "saved").write_bytes(saved.encode())
    assert read_tasks(tmp_path / "saved") == read_tasks(tmp_path / "clean")


def test_a_task_keeps_its_default_split_whatever_else_is_in_the_file(tmp_path):
    def splits(ids):
        (tmp_path / "tasks").write_text("\n".join(json.dumps({"id": id, "input": "x"}) for id in ids))
        return {task.id: split for task, split in read_tasks(tmp_path / "tasks")}

    everything = splits(range(2000))
    assert splits(range(50, 0, -1)).items() <= everything.items()
    assert Counter(everything.values()) == pytest.approx({"train": 1000, "gate": 500, "test": 500}, abs=70)


def test_pulling_never_replaces_an_experiment_or_writes_through_a_link(tmp_path):
    write_experiment(tmp_path / "project")
    (tmp_path / "target").mkdir()
    (tmp_path / "target" / "linked").symlink_to(tmp_path / "project" / "harness")
    for folder, cause in [("project", "holds an experiment"), ("target", "through a link")]:
        with pytest.raises(Invalid, match=cause):
            write_harness({"new.md": ""}, tmp_path / folder, replace=True)
    assert (tmp_path / "project" / "harness" / "prompt.md").exists()


def test_a_harness_round_trips_and_leaves_hidden_files_out(tmp_path):
    files = {"prompt.md": "a\r\nb", "skills/é.md": ""}
    write_harness(files, tmp_path, replace=False)
    (tmp_path / ".env").write_text("KEY=secret")
    assert read_harness(tmp_path) == files
    (tmp_path / "logo.png").write_bytes(b"\x89PNG")
    with pytest.raises(Invalid, match=r"logo\.png is not UTF-8"):
        read_harness(tmp_path)


@pytest.mark.parametrize(
    "saved",
    [
        'id,input,split,tags,answer\n7,"Two, then\nthree",gate,"a, b",5\n',
        '\ufeffRefunds\r\n;;;;\r\nTask ID;Prompt;Split;Tags;Answer\r\n7;"Two, then\nthree";Gate;"a;b";5\r\n;;;;\r\n',
        'ID\tInput\tSPLIT\ttags\tanswer\t\n\n7\t"Two, then\nthree"\tgate \t["a", "b"]\t5\t\n',
        '[Draft] Refunds\nid,input,split,tags,answer\n7,"Two, then\nthree",gate,"a, b",5\nTotal,1,,,5\n',
        json.dumps(
            [{"id": 7, "input": "Two, then\nthree", "split": "gate", "tags": ["a", "b"], "Answer": "5"}], indent=2
        ),
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_sheet_or_an_array_of_tasks_reads_as_json_lines(tmp_path, saved, encoding):
    (tmp_path / "saved").write_bytes(saved.encode(encoding))
    assert read_tasks(tmp_path / "saved") == [(Task("7", "Two, then\nthree", ["a", "b"], {"answer": "5"}), "gate")]


def test_letter_case_in_an_experiment_file_does_not_matter(tmp_path):
    file = write_experiment(tmp_path, "cased")
    clean = read_experiment(file, rounds=5)
    cased = re.sub(r"^(\[?)(\w+)", lambda key: key[1] + key[2].title(), file.read_text(), flags=re.MULTILINE)
    file.write_bytes(("\ufeff" + cased.replace("\n", "\r\n")).encode())
    assert read_experiment(file, rounds=5) == clean
