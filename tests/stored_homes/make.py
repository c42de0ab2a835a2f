"""Stores a small home as this version writes it: `python -m tests.stored_homes.make`, once for each release.

Every later version must open every file in this folder, so the file of a released version is never made again.
Each is a backup of a stopped server that still has work to do: a proposal in review, queue rows for a job and a
webhook, and a job that exited after the server.
"""

import argparse
import hashlib
import json
import shutil
import sqlite3
import tempfile
import zipfile
from contextlib import closing
from importlib.metadata import version
from pathlib import Path

from tests.support.contents import IMPORTED_RUNS, contents, every, read_imported_runs
from tests.support.experiments import task_rows, write_experiment
from tests.support.server import Server, wait_for

STORED = sorted(Path(__file__).parent.glob("*.zip"))
ON_SQLITE = {"COEVOLVE_DATABASE_URL": "", "COEVOLVE_REDIS_URL": ""}
TOKEN = "stored-token"
# Queue rows are signed with the secret key, so the archive has to contain it.
SECRET_KEY = "test-only-secret-key"
WEBHOOK_URL = "http://webhook.invalid/events"
WEBHOOK_SECRET_VARIABLE = "STORED_WEBHOOK_SECRET"
CITING_EVOLVER = """
from coevolve.sdk import Citation

def propose(harness, digest):
    cited = [Citation(digest.failures[0].id, 0)]
    return [Candidate("Mention red", {"prompt.md": harness.files["prompt.md"] + "red\\n"}, citations=cited)]
"""
LOGGING_TRAINER = """
def train(dataset, checkpoint, output):
    with (HERE / "trainer.log").open("a") as log:
        print("started", file=log)
    while (HERE / "block").exists():
        time.sleep(0.02)
    return "trained"
"""
# A queue worker claims a row by updating it. This trigger stops all claims as soon as a train job is queued.
BLOCK_QUEUE = """
CREATE TRIGGER block_queue BEFORE UPDATE ON django_q_ormq
WHEN EXISTS (SELECT 1 FROM server_job WHERE kind = 'train' AND state = 'queued')
BEGIN SELECT RAISE(IGNORE); END
"""
STEPS = [
    {"seq": 0, "role": "user", "content": "Où est mon remboursement? 退款 \0"},
    {"seq": 1, "role": "assistant", "tool_calls": [{"name": "find", "arguments": {"order": 7}}], "tokens_out": 9},
    {"seq": 2, "role": "tool", "name": "find", "content": "zanzibar " * 500, "meta": {"cached": True}},
    {"seq": 5, "role": "assistant", "content": "Sent.", "token_ids": [1, 2], "logprobs": [-0.5, -0.25]},
]


def fill(server):
    outside = [
        {"id": "plain", "task_id": "a", "reward": 1, "tags": {"harness": "v2"}, "steps": STEPS},
        {"id": "noted/1", "task_id": "a", "reward": 0.5, "steps": STEPS[:2]},
        {"id": "helper", "parent": "noted/1", "status": "done", "steps": STEPS[:1]},
        {"id": "unscored", "task_id": "b", "error": "timeout", "steps": STEPS[:1]},
        {"id": "open", "task_id": "c", "steps": STEPS[:1]},
    ]
    server.post("trajectories", run="outside", trajectories=outside)
    server.post("runs/outside/annotations", trajectory="noted/1", label="rude", comment="See the first reply.")
    server.cli("user", "invite", "ada", "--role", "operator")
    server.client("viewer", "stored")
    server.sql("UPDATE server_token SET digest = ? WHERE name = 'stored'", hashlib.sha256(TOKEN.encode()).hexdigest())

    # Their files lie in the home, so that a later version can go on with the one that waits.
    server.run(write_experiment(server.path / "experiments" / "finished", code=CITING_EVOLVER))
    # The secret is not set, so each delivery fails without a request and is queued again later.
    webhook = f'url = "{WEBHOOK_URL}"\nsecret_env = "{WEBHOOK_SECRET_VARIABLE}"'
    waiting = write_experiment(server.path / "experiments" / "waiting", train=None, webhook=webhook)
    server.proposal(server.begin(waiting))
    wait_for(lambda: all(job["state"] == "succeeded" for job in every(server, "jobs")))


def import_runs(server):
    """Import a chat file and a score table. The files stay in the home, so that a test can import them again."""
    chats = [
        {
            "task_id": f"order-{index}",
            "reward": int(index == 0),
            "messages": [
                {"role": "user", "content": f"Where is order {index}?"},
                {"role": "assistant", "content": "Résumé: 包裹 late" if index % 2 else "The parcel is lost."},
            ],
        }
        for index in range(10)
    ]
    texts = (
        "".join(json.dumps(chat) + "\n" for chat in chats),
        "task_id,reward\n" + "".join(f"order-{index},1\n" for index in range(9)),
    )
    (server.path / "imported").mkdir()
    for run, text in zip(IMPORTED_RUNS, texts, strict=True):
        (server.path / "imported" / run).write_text(text)
        server.cli("import", server.path / "imported" / run, "--run", run)


def register_built_in_experiment(server):
    """Its stored settings name the built-in agent, evolver and remote trainer. It is never started."""
    path = write_experiment(
        server.path / "experiments" / "built-in",
        tasks=task_rows((1, 1, 1)),
        rollout=None,
        train=None,
        agent='base_url = "http://model.invalid/v1"',
        evolve='function = "coevolve.agent.evolver:propose"',
    )
    path.write_text(f'{path.read_text()}[train]\nurl = "http://trainer.invalid/v1"\n')
    server.cli("register", path)


def write_training_experiment(directory):
    tables = {"rollout": "deterministic = true", "evolve": "enabled = false"}
    return write_experiment(directory, code=LOGGING_TRAINER, tasks=task_rows((4, 4, 4)), **tables)


def stop_with_pending_work(server):
    """Stop the server with two rows in its queue, and then let a running trainer exit."""
    exited = server.path / "experiments" / "exited-job"
    path = write_training_experiment(exited)
    (exited / "block").touch()
    server.begin(path)
    wait_for((exited / "trainer.log").exists)
    [job] = wait_for(lambda: server.get("jobs", kind="train", state="running")["results"])
    server.post("experiments/exited-job/control", action="pause")

    server.sql(BLOCK_QUEUE)
    server.begin(write_training_experiment(server.path / "experiments" / "queued-job"))
    wait_for(lambda: server.get("jobs", kind="train", state="queued")["results"])
    wait_for(lambda: server.sql("SELECT count(*) FROM django_q_ormq") == [(2,)], 300)
    # `coevolve stop` would also end the jobs.
    server.process.terminate()
    server.process.wait()
    server.sql("DROP TRIGGER block_queue")

    (exited / "block").unlink()
    wait_for((server.path / "jobs" / str(job["id"]) / "1" / "exit.json").exists)


def write_archive(server, backup_path, target):
    """Back the home up, and recompress the backup at the highest level."""
    for cache in list(server.path.rglob("__pycache__")):
        shutil.rmtree(cache)
    server.cli("backup", backup_path)
    with zipfile.ZipFile(backup_path) as backup:
        with closing(sqlite3.connect(backup.extract("database", backup_path.parent))) as database:
            assert database.execute("SELECT count(*) FROM django_q_ormq").fetchone() == (2,), "Queue rows were lost."
        with zipfile.ZipFile(target, "x") as archive:
            for member in backup.infolist():
                archive.writestr(member, backup.read(member), compresslevel=9)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", nargs="?", default=version("coevolve"), help="of the archive; by default the version")
    target = Path(__file__).with_name(f"{parser.parse_args().name}.zip")
    if target.exists():
        parser.error(f"{target} already exists, and the archive of a release must not change.")
    with tempfile.TemporaryDirectory(prefix="coevolve-") as directory:
        home = Path(directory, "home")
        home.mkdir(mode=0o700)
        (home / "secret_key").touch(mode=0o600)
        (home / "secret_key").write_text(SECRET_KEY)
        server = Server(home, **ON_SQLITE, **{WEBHOOK_SECRET_VARIABLE: ""})
        try:
            fill(server)
            import_runs(server)
            register_built_in_experiment(server)
            (home / "contents.json").write_text(json.dumps(contents(server)))
            (home / "imported_runs.json").write_text(json.dumps(read_imported_runs(server)))
            stop_with_pending_work(server)
            write_archive(server, Path(directory, "backup.zip"), target)
        finally:
            server.close()
    print(f"Wrote {target} ({target.stat().st_size:,} bytes).")


if __name__ == "__main__":
    main()
