"""Homes that earlier versions wrote, restored from a backup or upgraded in place.

Tests that share a server change disjoint parts of its home, so they can run in any order.
"""

import hmac
import json
import queue
import re
import zipfile
from contextlib import contextmanager
from pathlib import Path
from pkgutil import resolve_name

import pytest

from tests.released.http_stubs import serve_json
from tests.stored_homes.make import ON_SQLITE, STEPS, STORED, TOKEN, WEBHOOK_SECRET_VARIABLE, WEBHOOK_URL
from tests.support.contents import IMPORTED_RUNS, contents, every, read_imported_runs, scores, steps
from tests.support.fuzzing import fuzz
from tests.support.people import Person
from tests.support.server import Home, Server, wait_for

# It has no queue rows, pending jobs or imported runs.
OLDEST = STORED[0]
WEBHOOK_SECRET = "test-only-webhook-secret"
PATH_COLUMNS = {
    "server_experiment": "path",
    "server_checkpoint": "reference",
    "server_proposal": "manifest",
    "server_job": "result",
}


@contextmanager
def serve_home(path, **environment):
    """Yield a server on the home at `path`. Its `initial_contents` are read before any test changes them."""
    server = Server(path, **ON_SQLITE, **environment)
    try:
        server.initial_contents = contents(server)
        yield server
    finally:
        server.close()


def restore_home(archive_path, path):
    Home(path, **ON_SQLITE).cli("restore", archive_path)
    return path


def extract_home(archive_path, path, webhook_url):
    """Recreate the data directory as the release left it, without running any code of the current version.

    Only absolute paths and the webhook's URL are rewritten, since the directory is not at its original location.
    """
    with zipfile.ZipFile(archive_path) as archive:
        archive.extractall(extracted := path.with_name("extracted"))
    (extracted / "home").rename(path)
    (extracted / "database").rename(path / "coevolve.sqlite3")
    original_path = json.loads((extracted / "manifest.json").read_text())["home"]
    home = Home(path, **ON_SQLITE)
    for table, column in PATH_COLUMNS.items():
        home.sql(f"UPDATE {table} SET {column} = replace({column}, ?, ?)", original_path, str(path))
    home.sql("UPDATE server_experiment SET config = replace(config, ?, ?)", WEBHOOK_URL, webhook_url)
    return path


@pytest.fixture(scope="module", params=STORED, ids=lambda file: file.stem)
def restored(request, tmp_path_factory):
    with serve_home(restore_home(request.param, tmp_path_factory.mktemp("restored") / "home")) as server:
        yield server


@pytest.fixture(scope="module", params=STORED[1:], ids=lambda file: file.stem)
def upgraded(request, tmp_path_factory):
    """`webhook_requests` receives the headers and body of each delivery."""
    webhook_requests = queue.SimpleQueue()
    with serve_json(lambda path, headers, body: webhook_requests.put((headers, body))) as url:
        path = extract_home(request.param, tmp_path_factory.mktemp("upgraded") / "home", url)
        with serve_home(path, **{WEBHOOK_SECRET_VARIABLE: WEBHOOK_SECRET}) as server:
            server.webhook_requests = webhook_requests
            yield server


@pytest.fixture
def disposable(tmp_path):
    """For tests that change the whole home."""
    server = Server(restore_home(OLDEST, tmp_path / "home"), **ON_SQLITE)
    yield server
    server.close()


def assert_contents_unchanged(server):
    assert server.initial_contents == json.loads((server.path / "contents.json").read_text())
    assert steps(server, "outside", "plain")[2] == STEPS[2]
    assert [row["id"] for row in server.get("search", q="zanzibar")["results"]] == ["plain"]
    with server.client_with(TOKEN) as client:
        assert client.get("runs").status_code == 200
    checkpoint = Path(server.get("experiments/finished")["checkpoint"])
    assert checkpoint.is_relative_to(server.path) and "task_id" in (checkpoint / "weights").read_text()

    owner = Person(server, server.login_link())
    for path in ("/", "/experiments/finished", "/experiments/finished/report", "/proposals/1", "/jobs/1", "/audit"):
        assert owner.get(path).status_code == 200, path
    assert owner.get("/datasets/1").status_code == 200  # Its stored options predate `vision`.
    assert "ada" in owner.get("/team").text.split('id="people"')[1]
    assert "See the first reply." in owner.get("/runs/outside/trajectories/noted/1").text


def approve_waiting_proposal(server):
    """Approve with the evidence hash that the release stored, and return the final status and test score."""
    [stored] = json.loads((server.path / "contents.json").read_text())["scores"]["experiment waiting"]["proposals"]
    proposal_id = server.proposal("waiting")["id"]
    server.post(f"proposals/{proposal_id}/decisions", decision="approve", evidence=stored["evidence"])
    report = server.ended("waiting")
    return report["status"], report["rounds"][0]["test_score"]


def assert_trainer_ran_once(server, name):
    [job] = server.get("jobs", experiment=name, kind="train")["results"]
    assert [attempt["state"] for attempt in server.get(f"jobs/{job['id']}")["attempts"]] == ["succeeded"]
    assert (server.path / "experiments" / name / "trainer.log").read_text() == "started\n"


def test_restored_home_keeps_its_contents(restored):
    assert_contents_unchanged(restored)


def test_restored_proposal_can_be_approved(restored):
    assert approve_waiting_proposal(restored) == ("finished", 0.5)


def test_upgraded_home_keeps_its_contents(upgraded):
    assert_contents_unchanged(upgraded)


def test_upgraded_proposal_can_be_approved(upgraded):
    assert approve_waiting_proposal(upgraded) == ("finished", 0.5)


def test_queued_job_runs_once(upgraded):
    report = upgraded.ended("queued-job")
    assert (report["status"], report["rounds"][0]["test_score"]) == ("finished", 0.5)
    assert_trainer_ran_once(upgraded, "queued-job")


def test_stored_queue_rows_do_not_fail(upgraded):
    """The reconciler enqueues lost work again, so a row with a stale task path shows only as a failed task."""
    wait_for(lambda: not upgraded.sql("SELECT 1 FROM django_q_ormq"))
    assert upgraded.sql("SELECT func, result FROM django_q_task WHERE NOT success") == []
    assert "Traceback" not in upgraded.log.read_text()


def test_queued_webhook_is_delivered_and_signed(upgraded):
    headers, body = upgraded.webhook_requests.get(timeout=120)
    event = json.loads(body)
    assert (event["event"], event["experiment"]) == ("proposal.waiting", "waiting")
    assert event.keys() >= {"id", "message", "at", "proposal"}
    message = f"{headers['Coevolve-Timestamp']}.".encode() + body
    assert headers["Coevolve-Signature"] == hmac.digest(WEBHOOK_SECRET.encode(), message, "sha256").hex()


def test_result_of_job_that_exited_before_upgrade_is_recorded(upgraded):
    [proposal] = wait_for(lambda: upgraded.proposals("exited-job"))
    assert upgraded.get(f"proposals/{proposal['id']}")["manifest"]["checkpoint"] == "trained"
    assert_trainer_ran_once(upgraded, "exited-job")


def test_imported_runs_read_search_and_compare_as_before(upgraded):
    assert read_imported_runs(upgraded) == json.loads((upgraded.path / "imported_runs.json").read_text())


@pytest.mark.parametrize("run", IMPORTED_RUNS)
def test_importing_same_file_again_adds_nothing(upgraded, run):
    summary = json.loads(upgraded.cli("import", upgraded.path / "imported" / run, "--run", run, "--json").stdout)
    assert (summary["added"], summary["already_present"]) == (0, summary["trajectories"])
    assert summary["formats"] and summary["runs"] and "notes" in summary


def test_unchanged_experiment_file_can_be_registered_again(upgraded):
    """It recomputes the hashes of the tasks and the harness, and is refused if they differ from the stored ones."""
    upgraded.cli("register", upgraded.path / "experiments" / "finished")
    assert upgraded.get("experiments/finished")["status"] == "finished"
    assert [row["evidence"] for row in upgraded.proposals("finished")] == [
        row["evidence"] for row in upgraded.initial_contents["scores"]["experiment finished"]["proposals"]
    ]


def test_stored_function_paths_resolve(upgraded):
    [(config,)] = upgraded.sql("SELECT config FROM server_experiment WHERE name = 'built-in'")
    paths = re.findall(r'"(coevolve\.[\w.]+:\w+)"', config)
    assert [callable(resolve_name(path)) for path in paths] == [True] * 5, paths


def test_pruning_spares_what_is_cited_and_moves_no_score(disposable):
    def prune(*options):
        return json.loads(disposable.cli("prune", "--json", "--older-than", *options).stdout)

    def pruned():
        rows = ((run, row) for run in before if " " not in run for row in every(disposable, f"runs/{run}/trajectories"))
        return {(run, row["id"]) for run, row in rows if row["pruned"]}

    before = scores(disposable)
    wait_for(lambda: not disposable.sql("SELECT 1 FROM server_trajectory WHERE NOT passed AND failure_mode = ''"))
    disposable.sql("UPDATE server_trajectory SET updated_at = updated_at - 86400 * 10")
    disposable.post("trajectories", run="outside", trajectories=[{"id": "unscored"}])
    planned = prune(5, "--dry-run")
    assert pruned() == set()
    assert prune(5) == planned
    assert scores(disposable) == before

    gone = pruned()
    assert len(gone) == planned["trajectories"] and steps(disposable, "outside", "plain") == []
    assert {key for run, key in gone if run == "outside"} == {"plain"}
    assert steps(disposable, "outside", "helper") and disposable.get("search", q="zanzibar")["results"] == []
    # Of an experiment go its test runs, and what was collected but neither cited nor trained on.
    assert {re.sub(r"\.r\d|\.h\d.*", "", run) for run, _ in gone} == {"outside", "finished.test", "finished.collect"}
    [(manifest,)] = disposable.sql("SELECT manifest FROM server_proposal WHERE id = 1")
    rows = [
        json.loads(line) for file in disposable.path.glob("datasets/*.jsonl") for line in file.read_text().splitlines()
    ]
    assert json.loads(manifest)["citations"][0]["trajectory"] not in {key for _, key in gone}
    assert rows and not gone & {(row["run"], row["trajectory"]) for row in rows}
    owner = Person(disposable, disposable.login_link())
    assert "removed" in owner.get("/runs/outside/trajectories/plain").text


def test_no_generated_request_breaks_the_api(disposable):
    done = fuzz(disposable, disposable.api.token, "--phases", "fuzzing", "--max-examples", 4, "--seed", 1)
    assert done.returncode == 0, done.stdout + done.stderr
