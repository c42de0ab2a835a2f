"""Trainers, judges, task writers and model servers that are reached over HTTP."""

import hashlib
import json
import shutil
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import httpx
import pytest

from coevolve.agent.vllm import check_adapter_applied, load_adapter
from coevolve.schema.assets import ASSETS
from coevolve.sdk import SetupError
from tests.support.experiments import task_rows, write_experiment
from tests.support.server import wait_for

QUICK = {"evolve": "enabled = false", "gate": "smoke_tasks = 0\nmax_rollouts = 8", "tasks": task_rows((4, 4, 4))}


@contextmanager
def service(answer):
    """`answer(method, path, body, headers)` gives a status and a JSON value."""

    class Handler(BaseHTTPRequestHandler):
        def respond(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status, value = answer(self.command, self.path, body, self.headers)
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(value).encode())

        do_GET = do_PUT = do_POST = respond

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as running:
        threading.Thread(target=running.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{running.server_port}"
        finally:
            running.shutdown()


def train_job(server, name):
    return [job for job in server.get("jobs", experiment=name)["results"] if job["kind"] == "train"]


def test_a_remote_trainer_is_submitted_to_polled_and_cancelled(server, tmp_path):
    jobs, files, outages = {}, {}, [503]

    def answer(method, path, body, headers):
        assert headers["Authorization"] == "Bearer shared"
        _, kind, name, *cancel = path.split("/")
        if kind == "datasets":
            files[name] = body
            return outages.pop() if outages else 200, {}
        if method == "PUT":
            assert name not in jobs
            jobs[name] = {**json.loads(body), "state": "running", "metrics": [{"name": "loss", "step": 1, "value": 2}]}
        if cancel:
            jobs[name]["state"] = "cancelled"
        return (200, jobs[name]) if name in jobs else (404, {})

    with service(answer) as url:
        file = write_experiment(tmp_path, "remote", rollout="deterministic = true", train=None, **QUICK)
        file.write_text(f'{file.read_text()}[train]\nurl = "{url}"\napi_key_env = "NAMED_SETTING"\n')
        name = server.begin(file)
        (first,) = wait_for(lambda: list(jobs.values()))
        assert hashlib.sha256(files[first["dataset"]]).hexdigest() == first["dataset"]
        assert (first["checkpoint"], first["method"]) == ("base", "rejection")
        server.post(f"experiments/{name}/control", action="cancel")
        wait_for(lambda: first["state"] == "cancelled" and train_job(server, name)[0]["state"] == "cancelled")
        server.post(f"experiments/{name}/control", action="resume")
        wait_for(lambda: len(jobs) == 2)
        list(jobs.values())[1].update(state="succeeded", checkpoint="s3://weights/1")
        (last,) = server.ended(name)["rounds"]
    assert (last["checkpoint"], last["test_score"]) == ("s3://weights/1", 0.5)


def test_judges_label_rewards_and_a_model_writes_tasks_and_hints(server, tmp_path):
    code = """
        def solve(task, harness, checkpoint, trace):
            trace.step(role="user", content=task.input)
            trace.step(role="assistant", content="Acting", tool_calls=[{"name": "act"}])
            kind, marker = task.data["kind"], HERE / "lucky"
            if kind == "hard" and trace.explore and not marker.exists():
                marker.touch()
                kind = "easy"
            trace.step(role="tool", name="act", content=f"outcome-{kind}", images=["data:image/png;base64,AA=="])
    """

    def answer(method, path, body, headers):
        request, text = json.loads(body), body.decode()
        if "examine one action" in text:
            reply = {"analysis": "", "summary": "Acted", "verdict": "HARMFUL" if "outcome-blue" in text else "GOOD"}
        elif "completed its task" in text:
            assert ("image_url" in text) == (request["model"] == "sees")
            disputed = "outcome-red" in text and request["model"] == "sees"
            reply = {"reason": "", "correct": "outcome-easy" in text or "outcome-blue" in text or disputed}
        elif "Write one new task" in text:
            reply = {"input": "Something new", "data": {"answer": "x", "kind": "easy"}}
        else:
            reply = {"effects": [], "hint": "Act at once."}
        return 200, {"choices": [{"message": {"content": json.dumps(reply)}}]}

    with service(answer) as url:
        tables = {
            "rollout": f'judge = {{ base_url = "{url}", models = ["reads", "sees"] }}',
            "flywheel": f'base_url = "{url}"\nmodel = "writer"\nnew_tasks = 1\nhints = 1',
        }
        name = server.begin(write_experiment(tmp_path, "judged", rounds=2, code=code, **tables, **QUICK))
        report = server.ended(name)
    assert (report["baseline"]["scored"], report["baseline"]["test_score"]) == (3, pytest.approx(2 / 3))
    assert "judges disagreed" in report["baseline"]["commonest_error"] and report["judges"] == ["reads", "sees"]
    labelled = server.get(f"runs/{report['baseline']['run']}/trajectories", tag="reward:model-labelled")["results"]
    assert len(labelled) == 3
    doubts = {each["task_id"][:9]: each["doubt"] for each in server.get(f"experiments/{name}/curation")["results"]}
    assert "disagreed" in doubts.pop("train-001") and "harmful" in doubts.pop("train-002")
    assert list(doubts.values()) == ["A model wrote its task and the expected answer."]
    one, two = server.get(f"experiments/{name}/datasets")["results"]
    assert one["summary"]["excluded"] == {"awaiting_curation": 4, "low_reward": 1}
    assert "judged.r2.hinted" in " ".join(two["summary"]["runs"])
    rows = server.api.get(f"datasets/{one['id']}/rows").content
    assert b"GOOD" not in rows and rows.count(b'"model_labelled":true') == one["summary"]["model_labelled_rows"] == 3


def test_an_adapter_is_loaded_into_vllm_once():
    models, loads = ["base"], []

    def answer(method, path, body, headers):
        if (method, path) == ("GET", "/v1/models"):
            return 200, {"object": "list", "data": [{"id": model, "object": "model"} for model in models]}
        loads.append((path, request := json.loads(body)))
        if request["lora_path"] == "/missing":
            return 404, {"message": "No adapter found"}
        models.append(request["lora_name"])
        return 200, "Success"

    with service(answer) as url, httpx.Client() as http:
        names = [load_adapter(http, f"{url}/v1", checkpoint) for checkpoint in ("base", "/adapter", "/adapter")]
        assert names == ["base", models[1], models[1]]
        assert loads == [("/v1/load_lora_adapter", {"lora_name": models[1], "lora_path": "/adapter"})]
        with pytest.raises(SetupError, match=r"No adapter found.*VLLM_ALLOW_RUNTIME_LORA_UPDATING"):
            load_adapter(http, f"{url}/v1", "/missing")


def make_vllm_handler(adapter_logprob, completions_status=200):
    def answer(method, path, body, headers):
        if path == "/v1/models":
            return 200, {"data": [{"id": "base", "parent": None}, {"id": "adapter", "parent": "base"}]}
        logprob = -0.5 if json.loads(body)["model"] == "base" else adapter_logprob
        return completions_status, {"choices": [{"text": " to", "logprobs": {"token_logprobs": [logprob]}}]}

    return answer


def test_adapter_that_vllm_does_not_apply_is_refused():
    with (
        service(make_vllm_handler(-0.5)) as url,
        httpx.Client() as http,
        pytest.raises(SetupError, match=r"adapter /weights.*identical to those of the base model"),
    ):
        check_adapter_applied(http, f"{url}/v1", "adapter", "/weights")


@pytest.mark.parametrize(
    ("model_name", "adapter_logprob", "status"), [("adapter", -0.51, 200), ("base", -0.5, 200), ("adapter", -0.5, 404)]
)
def test_model_is_served_unless_it_is_shown_to_equal_its_base(model_name, adapter_logprob, status):
    with service(make_vllm_handler(adapter_logprob, status)) as url, httpx.Client() as http:
        assert check_adapter_applied(http, f"{url}/v1", model_name, "/weights") is None


@pytest.mark.parametrize(
    ("name", "reply", "is_flagged"),
    [("ignores-weights", "'An answer'", True), ("uses-weights", "checkpoint if task.id == 'gate-003' else 'x'", False)],
)
def test_checkpoint_that_behaves_exactly_like_its_parent_is_flagged(server, tmp_path, name, reply, is_flagged):
    code = f"""
        def solve(task, harness, checkpoint, trace):
            trace.step(role="assistant", content={reply})
            return 1.0
    """
    server.ended(server.begin(write_experiment(tmp_path, name, code=code, rollout="deterministic = true", **QUICK)))

    (proposal,) = server.proposals(name)

    assert proposal["verdict"] == "pass"
    assert ("exactly like its parent in all 4 paired gate trials" in proposal["reason"]) == is_flagged


def test_the_trl_example_trains_in_a_round_and_reports_its_metrics(server, tmp_path):
    from tests.agent.tiny import save_tiny_model

    train = 'function = "trainer:train"\nparameters = { per_turn = true }\noptions = { max_steps = 2 }'
    file = write_experiment(tmp_path, "trl", rollout="deterministic = true", train=train, **QUICK)
    shutil.copy(ASSETS / "fixtures" / "examples" / "trl" / "trainer.py", tmp_path)
    file.write_text(file.read_text().replace('"base"', json.dumps(save_tiny_model(tmp_path / "tiny"))))
    report = server.ended(server.begin(file))
    assert report["status"] == "finished", report["reason"]
    assert Path(report["rounds"][0]["checkpoint"], "adapter_model.safetensors").exists()
    metrics = server.get(f"jobs/{train_job(server, 'trl')[0]['id']}/metrics")["results"]
    assert [point["step"] for point in metrics if point["name"] == "loss"] == [1, 2]
