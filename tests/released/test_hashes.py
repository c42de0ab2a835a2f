"""Hashes that a home stores and a later version recomputes. If one changes, stored experiments cannot continue.

The expected values come from the released version. Values that no route returns are read from the database.
"""

import hashlib
import hmac
import json
from datetime import datetime
from types import SimpleNamespace

import msgspec
import pytest

from tests.released.simulation import SimulatedCluster
from tests.support.server import Server, wait_for

SECRET_KEY = "test-only-secret-key"
# The loopback addresses are only hashed: the jobs of these experiments never start.
ROLLOUT_TABLES = {
    "built-in": """
        [agent]
        environment = "phone"
        reward_range = [-1, 1]
        concurrency = 4
        judge = { base_url = "http://127.0.0.1:8080/v1", models = ["text", "vision"] }
    """,
    "command": """
        [rollout]
        command = ["python", "worker.py"]
        deterministic = true
    """,
    "program": """
        [rollout]
        program = ["python", "harness/agent.py"]
        verifier = ["python", "verify.py"]
        base_url = "http://127.0.0.1:8080/v1"
        api_key_env = "MODEL_KEY"
        extra_body = { logprobs = true }
        other_models = ["small"]
    """,
}
ROLLOUT_HASHES = {
    "function": "0e77ba96cdae3d9e8309f49c9e8e453e2ddbb75590a0962ce03c8b3e100ab598",
    "built-in": "19e8c6037c774b7f7ec8667958fc43e56210dd2933912474faf3ab9aa07bc270",
    "command": "670dc1df4f35c0e39eb6cfcff6826e4693f8935055aa1de89a1ad8aeee91f443",
    "program": "d9cc0126124390651cbbf381c73db4e2c99f1523fd7e38a61280b55898dfcd30",
}
CHAT_FILE = {"task_id": "é", "reward": 1, "messages": [{"role": "user", "content": "Où?"}]}
SCORE_TABLE = "task_id,reward\né,1\nb,0.5\n"


def hash_json(value):
    return hashlib.sha256(msgspec.json.encode(value, order="sorted")).hexdigest()


def read_value(server, statement, *parameters):
    [(value,)] = server.sql(statement, *parameters)
    return value


def read_scope(server, run_name):
    rows = wait_for(lambda: server.sql("SELECT scope FROM server_run WHERE name = ?", run_name))
    return rows[0][0]


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """A server whose experiment `function` has finished, and in which one experiment per ROLLOUT_TABLES has started."""
    path = tmp_path_factory.mktemp("hashes") / "home"
    path.mkdir()
    (path / "secret_key").write_text(SECRET_KEY)
    server = Server(path)
    try:
        with SimulatedCluster(server).serve() as cluster:
            cluster.register_experiment("function")
            server.post("experiments/function/control", action="start")
            cluster.approve_next_proposal("function", server.api)
            cluster.finish_experiment("function")
            tasks = [{"id": str(index), "input": "Hello"} for index in range(8)]
            for name, tables in ROLLOUT_TABLES.items():
                cluster.register_experiment(name, tables=tables, tasks=tasks)
                server.post(f"experiments/{name}/control", action="start")
            yield SimpleNamespace(server=server, cluster=cluster)
    finally:
        server.close()


@pytest.fixture
def server(home):
    return home.server


def test_harness_hash(server):
    harness = server.get("experiments/function/harnesses/h0")
    assert harness["hash"] == "d8865e1a396251ba207196505423190a7fb7b7ade00239cbd95f512d1fb19148"
    assert harness["hash"] == hashlib.sha256('{"a.md":"","prompt.md":"Réponds.\\n"}'.encode()).hexdigest()


def test_tasks_hash(server):
    tasks_hash = read_value(server, "SELECT tasks_hash FROM server_experiment WHERE name = 'function'")
    assert tasks_hash == "2e988769b793ee20e46e2ff6f4c8cb0eb26528d36ebda71ae60dacd386194eda"


def test_default_splits(server):
    rows = server.sql(
        "SELECT split FROM server_task JOIN server_experiment ON experiment_id = server_experiment.id "
        "WHERE name = 'command' ORDER BY key"
    )
    assert [split for (split,) in rows] == ["train", "train", "gate", "train", "test", "train", "train", "gate"]


def test_generated_task_id(server):
    task_ids = [row["task_id"] for row in server.get("experiments/function/competence")["results"]]
    assert [task_id for task_id in task_ids if task_id.startswith("new-")] == ["new-r1-f6fe331e73"]


@pytest.mark.parametrize("name", ROLLOUT_HASHES)
def test_rollout_hash(server, name):
    """It is stored only as part of other hashes, of which the scope of a test run is the simplest."""
    assert read_scope(server, f"{name}.r0.test.h0c0") == hash_json(["test", ROLLOUT_HASHES[name]])


def test_run_scopes(server):
    """A changed scope makes an experiment repeat trials that it has already run."""
    run_names = ["collect.h0c0", "smoke.h1c0", "gate.h0c0", "hinted.h2c0"]
    assert {name: read_scope(server, f"function.r1.{name}") for name in run_names} == {
        "collect.h0c0": "4230e8f9afc07746b896131ba0c7afa6f184a9df88c7d1a5969e13e098a428c2",
        "smoke.h1c0": "d4ae0b192d882407bfff71f51a11d29b4b8d77505320f6be0d00f8f53159e769",
        "gate.h0c0": "229e9de6795d3e34759a4935c2f5928d2bf6679e202faf4899e75fccce8f89d1",
        "hinted.h2c0": "9a3f5f307c3c810a92ed841d7434b16a52fbe1d11a82379cb21b5b0d8e2ef699",
    }


def test_seeds_and_task_order(home):
    """A gate is replayed from its seed, and a resumed run must give each trial the seed that it had."""
    assert {job["kind"]: job["seed"] for job in home.cluster.jobs if job["round"] == 1} == {
        "evolve": 158040282,
        "flywheel": 823873078,
        "rollout": 613803793,
        "train": 1957098720,
    }
    first_trials = {}
    for trial in home.cluster.trials:
        first_trials.setdefault(trial["task"]["id"].partition("-")[0], (trial["task"]["id"], trial["seed"]))
    assert first_trials == {
        "test": ("test-0", 84129828),
        "train": ("train-0", 1597941304),
        "gate": ("gate-28", 1394204608),
        "new": ("new-r1-f6fe331e73", 2062192267),
    }


def test_context_hash(server):
    assert [server.get(f"proposals/{number}")["evidence_body"]["context"] for number in (2, 3)] == [
        "78f978dca1c641d21539dab6cf582e6918aa5e4679542dd58f138082542fd74b",
        "993fd546722dfd7ec5392d9b20ee8ac1d0a4e34c1b73103b06e1a56e323149ac",
    ]


def test_evidence_hash_is_sha256_of_sorted_json(server):
    """The body holds messages, which may be reworded. The stored homes pin literal values of released evidence."""
    evidence_hash = server.get("proposals/2")["evidence"]
    body = read_value(server, "SELECT body FROM server_evidence WHERE hash = ?", evidence_hash)
    assert evidence_hash == hash_json(json.loads(body))


def test_edit_hash(server):
    edit_hash = read_value(server, "SELECT edit_hash FROM server_proposal WHERE id = 2")
    assert edit_hash == "748575fb6ba95c0ffa3dc186c3f19cf85afce73eca3bfaa3ae922d99c0ff4f5d"


def test_allowed_code_hash(server):
    server.post("experiments/command/proposals", summary="Add a tool", files={"tool.py": "pass\n"})
    proposal = server.proposal("command", state="held")
    server.post(f"proposals/{proposal['id']}/decisions", decision="allow_code", evidence=proposal["harness"])
    code_hash = read_value(server, "SELECT code_allowed_for FROM server_proposal WHERE id = ?", proposal["id"])
    assert code_hash == "1d088b90979e8e150e69aa08d226e93f7dd36906df6ef3a5a6ffefd54a086c04"


def test_dataset_hash(server):
    [dataset] = server.get("experiments/function/datasets")["results"]
    assert dataset["hash"] == "333e499f6ca8f9b61bd99c0b20567394b388f821eaeb5f1dc10c832b90d5e419"
    assert dataset["hash"] == hashlib.sha256(server.api.get(f"datasets/{dataset['id']}/rows").content).hexdigest()


def test_import_hashes(server, tmp_path):
    """They identify content that a run already holds."""
    for run_name, content in (("chat", json.dumps(CHAT_FILE) + "\n"), ("table", SCORE_TABLE)):
        (tmp_path / run_name).write_text(content, "utf-8")
        server.cli("import", tmp_path / run_name, "--run", run_name)
    assert [row["id"] for row in server.get("runs/chat/trajectories")["results"]] == ["bad4a4aba3f3c7b4"]
    assert [row["id"] for row in server.get("runs/table/trajectories")["results"]] == [
        "6b9840ef386b3d83",
        "b-3387e828d3148001",
    ]
    assert read_value(server, "SELECT digest FROM server_importedtable") == "9f2029180b7fbd84"


def test_job_token_and_ticket_derivation(home):
    """They are recomputed on each request, so a job that runs during an upgrade depends on this formula."""
    submission = home.cluster.submissions.get(timeout=120)
    for role, token in zip(("launch", "job"), home.cluster.claim_job(submission), strict=True):
        attempt_id = int(token.split("_")[1])
        created_at = read_value(home.server, "SELECT created_at FROM server_attempt WHERE id = ?", attempt_id)
        message = f"{attempt_id} {datetime.fromisoformat(str(created_at)):%FT%T.%f}"
        key = hashlib.sha256(f"{role}-token{SECRET_KEY}".encode()).digest()
        assert token == f"{role}_{attempt_id}_{hmac.digest(key, message.encode(), 'sha256').hex()}"
