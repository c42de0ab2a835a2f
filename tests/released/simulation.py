"""A fixed experiment on a fake Ray cluster. The test process runs its jobs through the runner and job routes.

No job process starts, and every reward is a function of the trial, so all stored values are reproducible. The
expected hashes depend on the tasks, settings and results in this module: do not edit them.
"""

import base64
import json
import queue
from contextlib import contextmanager

import httpx

from tests.released.http_stubs import serve_json
from tests.support.server import wait_for

KINDS = ("easy", "red", "blue", "hard")
TASKS = [
    {
        "id": f"{split}-{index}",
        "input": f"Résumé {split}case{index}",
        "split": split,
        "tags": [f"kind:{KINDS[index % 4]}"],
        "kind": KINDS[index % 4],
    }
    for split, count in (("train", 8), ("gate", 32), ("test", 8))
    for index in range(count)
]
TABLES = """
[rollout]
function = "agent:solve"
options = { temperature = 0.5 }
[evolve]
function = "agent:propose"
[flywheel]
function = "agent:generate"
new_tasks = 1
hints = 1
[train]
function = "agent:train"
"""
CLAIMANT = "c" * 32
ASSISTANT_STEP = {
    "role": "assistant",
    "reasoning": "Look it up.",
    "tool_calls": [{"name": "find", "arguments": {"order": 7}, "id": "c1"}],
    "processors": ["rule"],
    "tokens_in": 3,
    "tokens_out": 2,
    "cost": 0.25,
    "prompt_token_ids": [1, 2, 3],
    "token_ids": [4, 5],
    "logprobs": [-0.5, -0.25],
}


def send_request(client, method, path, **options):
    """Send a request that must succeed, and return the response."""
    response = client.request(method, path, **options)
    assert response.status_code == 200, f"{method} {path}: {response.status_code} {response.text}"
    return response


def build_report(trial, prompt):
    """The trajectory of `trial`. Editing the prompt breaks test-0, and train-3 passes under odd seeds."""
    task = trial["task"]
    kind = task["data"]["kind"]
    passed = kind == "easy" or kind in prompt or (kind == "hard" and trial["checkpoint"] != "base")
    if task["id"] == "test-0":
        passed = "red" not in prompt
    elif task["id"] == "train-3":
        passed = trial["seed"] % 2 == 1
    steps = [
        {"role": "user", "content": task["input"]},
        ASSISTANT_STEP,
        {"role": "tool", "name": "find", "tool_call_id": "c1", "content": "Late", "milestone": "found"},
        {"role": "assistant", "content": "Sent."} if passed else {"role": "assistant", "error": "gave_up: no idea"},
    ]
    return {"id": trial["id"], "reward": float(passed), "steps": [{"seq": i, **step} for i, step in enumerate(steps)]}


class SimulatedCluster:
    """`response_hooks` are called with every response to a runner or a job."""

    def __init__(self, server, response_hooks=()):
        self.server = server
        self.url = None
        self.submissions = queue.SimpleQueue()
        self.jobs = []
        self.trials = []
        self._rollout_workers = []
        self._client = httpx.Client(
            base_url=f"{server.url}/api/v1/", timeout=60, event_hooks={"response": list(response_hooks)}
        )

    @contextmanager
    def serve(self):
        with self._client, serve_json(self._handle_ray_request) as self.url:
            yield self

    def _handle_ray_request(self, path, headers, body):
        if path == "/api/jobs/":
            self.submissions.put(json.loads(body))
        return {"status": "RUNNING"}

    def register_experiment(self, name, *, tables=TABLES, rounds=1, tasks=TASKS):
        directory = self.server.path.with_name(name)
        (directory / "harness").mkdir(parents=True)
        (directory / "harness" / "prompt.md").write_text("Réponds.\n", "utf-8")
        (directory / "harness" / "a.md").write_text("")
        (directory / "tasks.jsonl").write_text("".join(json.dumps(task) + "\n" for task in tasks))
        (directory / "experiment.toml").write_text(
            f'name = "{name}"\ntasks = "tasks.jsonl"\nharness = "harness"\nmodel = "base"\nrounds = {rounds}\n'
            f'[cluster]\nlauncher = "ray"\naddress = "{self.url}"\n{tables}'
        )
        self.server.cli("register", directory)

    def run_jobs_until(self, condition):
        """Run submitted jobs until `condition()` is true and every rollout worker has exited."""

        def run_pending_work():
            while not self.submissions.empty():
                self._start_job(self.submissions.get())
            for ticket, token in list(self._rollout_workers):
                if self._run_trials(token):
                    self._rollout_workers.remove((ticket, token))
                    self.exit_job(ticket)
            return not self._rollout_workers and condition()

        wait_for(run_pending_work)

    def send_request(self, token, method, path, body=None):
        return send_request(self._client, method, path, json=body, headers={"Authorization": f"Bearer {token}"})

    def claim_job(self, submission):
        """Claim a submitted job as its runner would. Return the runner's ticket and the job's token."""
        variables = submission["runtime_env"]["env_vars"]
        ticket = variables["COEVOLVE_TICKET"]
        claim = {"claimant": CLAIMANT, "urls": [variables["COEVOLVE_URL"]]}
        launch = self.send_request(ticket, "POST", "runner/claim", claim).json()
        output = {"claimant": CLAIMANT, "offset": 0, "data": base64.b64encode(b"Started\n").decode()}
        self.send_request(ticket, "POST", "runner/output", output)
        return ticket, launch["token"]

    def _start_job(self, submission):
        ticket, token = self.claim_job(submission)
        job = self.send_request(token, "GET", "job").json()
        self.jobs.append(job)
        if job["kind"] == "rollout":
            self._rollout_workers.append((ticket, token))
        else:
            run_job = {"evolve": self._evolve, "flywheel": self._generate_tasks, "train": self._train}[job["kind"]]
            self.send_request(token, "POST", "job/result", run_job(token, job))
            self.exit_job(ticket)

    def exit_job(self, ticket):
        self.send_request(ticket, "POST", "runner/exit", {"claimant": CLAIMANT, "exit": {"code": 0}})

    def _read_prompt(self, token, harness_hash):
        return self.send_request(token, "GET", f"job/harnesses/{harness_hash}").json()["files"]["prompt.md"]

    def _run_trials(self, token):
        """Run trials until none is ready. Return True if the worker must exit."""
        while (lease := self.send_request(token, "POST", "job/lease", {"limit": 1000, "wait": 0.05}).json())["trials"]:
            prompts = {key: self._read_prompt(token, key) for key in {trial["harness"] for trial in lease["trials"]}}
            reports = [build_report(trial, prompts[trial["harness"]]) for trial in lease["trials"]]
            self.send_request(token, "POST", "job/trajectories", {"trajectories": reports})
            self.trials += lease["trials"]
        return lease["done"]

    def _evolve(self, token, job):
        """Propose an edit that passes. In round 1, first propose one that has no effect."""
        self.send_request(token, "GET", "job/history")
        rows = map(json.loads, self.send_request(token, "GET", "job/train-trajectories").text.splitlines())
        word = KINDS[job["round"]]
        failure = next(row for row in rows if f"kind:{word}" in row["tags"])
        prompt = self._read_prompt(token, job["harness"])
        citations = [{"trajectory": failure["id"], "seq": 0, "quote": "Résumé"}]
        candidate = {
            "summary": f"Mention {word}",
            "files": {"prompt.md": f"{prompt}{word}\n"},
            "rationale": f"Tasks of kind {word} fail.",
            "kind": "prompt",
            "citations": citations,
            "predictions": {"fixes": [failure["task_id"]], "risks": ["train-0"]},
            "signature": {"kind": "processor", "name": "rule"},
        }
        finding = {"code": "critic", "severity": "warning", "message": "Too specific.", "citations": citations}
        candidates = [{"candidate": candidate, "findings": [finding]}]
        if job["round"] == 1:
            candidates.insert(0, {"candidate": {"summary": "No effect", "files": {"notes.md": "Be polite.\n"}}})
        return {"candidates": candidates, "tokens": 7, "stages": {}}

    def _generate_tasks(self, token, job):
        gaps = self.send_request(token, "GET", "job/gaps").json()
        return {
            "tasks": [{"input": f"An unrelated question, number {job['round']}", "kind": "easy"}],
            "hints": {success["task_id"]: "Call find." for success in gaps["successes"]},
        }

    def _train(self, token, job):
        self.send_request(token, "GET", "job/dataset")
        heartbeat = {"progress": [1, 2], "metrics": [{"name": "loss", "step": i, "value": 0.5} for i in range(2)]}
        self.send_request(token, "POST", "job/heartbeat", heartbeat)
        return {"checkpoint": f"trained-{job['round']}"}

    def approve_next_proposal(self, name, client):
        """Run jobs until a proposal of experiment `name` awaits review, and approve it."""

        def find_proposal():
            experiment = self.server.get(f"experiments/{name}")
            assert experiment["status"] == "running", experiment["reason"]
            return next((row for row in self.server.proposals(name) if row["state"] == "review"), None)

        self.run_jobs_until(find_proposal)
        proposal = find_proposal()
        decision = {"decision": "approve", "evidence": proposal["evidence"], "reason": "It helps."}
        send_request(client, "POST", f"proposals/{proposal['id']}/decisions", json=decision)

    def finish_experiment(self, name):
        self.run_jobs_until(lambda: self.server.get(f"experiments/{name}")["status"] != "running")
        experiment = self.server.get(f"experiments/{name}")
        assert experiment["status"] == "finished", experiment["reason"]
