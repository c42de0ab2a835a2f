"""Requests to every API route of a real server, and the responses that they get."""

import csv
import gzip
import json
import re
from collections import defaultdict

import httpx
from prometheus_client.parser import text_string_to_metric_families

from tests.released.simulation import ASSISTANT_STEP, SimulatedCluster, send_request
from tests.support.server import Server

HTTP_METHODS = ("get", "post", "put", "patch", "delete")
PAGINATED_PATHS = [
    "runs",
    "runs/a/trajectories",
    "runs/a/annotations",
    "search",
    "jobs",
    "jobs/{train_job_id}/metrics",
    "audit",
    "runs/a/trajectories/full/1",
]
SCORE_TABLE = b"task_id,reward,cost\nt0,1,0.5\nt1,0,0.5\nTotal,1,1\n"


def list_operations(schema):
    """The operation id and query parameters of each "METHOD path" in an OpenAPI document."""
    return {
        f"{method.upper()} {path}": {
            "id": operation["operationId"],
            "query": [parameter["name"] for parameter in operation.get("parameters", []) if parameter["in"] == "query"],
        }
        for path, operations in schema["paths"].items()
        for method, operation in operations.items()
        if method in HTTP_METHODS
    }


def parse_body(response, media_type):
    """The body as a JSON value. It is None for formats that have no keys."""
    if response.url.path.endswith("openapi.json"):
        return {key: type(response.json()[key])() for key in ("openapi", "info", "paths", "components")}
    if response.url.path == "/metrics":
        samples = [sample for family in text_string_to_metric_families(response.text) for sample in family.samples]
        return {sample.name: sample.labels for sample in samples if sample.name.startswith("coevolve_")}
    match media_type:
        case "application/json":
            return response.json()
        case "application/jsonl":
            return [json.loads(line) for line in response.text.splitlines()]
        case "text/csv":
            return list(csv.DictReader(response.text.splitlines()))
    return None


class Recording:
    """Response bodies, grouped by route and then by status, media type and variant."""

    def __init__(self, routes):
        # A trajectory id may contain slashes.
        self._patterns = [
            (route, re.compile(re.sub(r"\{\w+\}", "[^/]+", route.replace("trajectories/{id}", "trajectories/.+"))))
            for route in routes
        ]
        self.bodies = defaultdict(lambda: defaultdict(list))
        self.operations = {}
        self.access_errors = {}
        self.pages = {}

    def add_response(self, response):
        response.read()
        request = f"{response.request.method} {response.url.path}"
        route = next((route for route, pattern in self._patterns if pattern.fullmatch(request)), request)
        media_type = response.headers["Content-Type"].partition(";")[0]
        body = parse_body(response, media_type)
        variant = body["kind"] if route == "GET /api/v1/job" else response.request.extensions.get("variant", "")
        self.bodies[route][f"{response.status_code} {media_type} {variant}".strip()].append(body)


class Scenario:
    def __init__(self, server, cluster, client, recording):
        self.server, self.cluster, self.client, self.recording = server, cluster, client, recording

    def send_request(self, method, path, *, variant="", **options):
        """`variant` separates responses of one route that have different shapes."""
        return send_request(self.client, method, path, extensions={"variant": variant}, **options)

    def get(self, path, **options):
        return self.send_request("GET", path, **options)

    def post(self, path, **body):
        return self.send_request("POST", path, json=body).json()

    def run_experiment(self):
        self.cluster.register_experiment("main", rounds=2)
        self.post("experiments/main/control", action="start")
        for _ in range(2):
            self.cluster.approve_next_proposal("main", self.client)
        self.cluster.finish_experiment("main")

    def read_experiment(self):
        for path in ("", "/main", "/main/competence", "/main/harnesses/current?tag=kind:red", "/main/report"):
            self.get(f"experiments{path}")
        for number in (0, 1):
            self.get(f"experiments/main/report?round={number}", variant=f"round={number}")
        for name in ("html", "markdown", "csv", "text"):
            self.get(f"experiments/main/report?format={name}")
        for proposal in self.get("experiments/main/proposals").json()["results"]:
            self.get(f"proposals/{proposal['id']}")
        for dataset in self.get("experiments/main/datasets").json()["results"]:
            self.get(f"datasets/{dataset['id']}/rows")
        for job in self.get("jobs?experiment=main&state=succeeded").json()["results"]:
            for suffix in ("", "/log?start=0", "/metrics?name=loss"):
                self.get(f"jobs/{job['id']}{suffix}")
        run = "main.r1.collect.h0c0"
        self.get(f"runs/{run}")
        for method in ("grpo", "care", "trajectory-aware", "mira", "rejection", "cold-start", "best-worst"):
            self.get(f"dataset?run={run}&method={method}")
            self.get(f"dataset/rows?run={run}&method={method}", variant=f"method={method}")
        self.get(f"dataset/rows?run={run}&method=cold-start&per_turn=true", variant="per_turn=true")
        self.get(f"dataset/rows?run={run}&file=parquet")
        trajectory_id = self.get(f"runs/{run}/trajectories?outcome=failed").json()["results"][0]["id"]
        correction = {"verdict": "correct", "reason": "Mislabelled.", "reward": 0.5, "turns": {"3": "Sent."}}
        self.post("experiments/main/curation", run=run, trajectory=trajectory_id, **correction)
        self.get("experiments/main/curation?decided=true")
        self.post("experiments/main/checkpoints/clean", keep=1, dry_run=True)

    def stream_runs(self):
        full_step = {
            **ASSISTANT_STEP,
            "seq": 1,
            "name": "worker",
            "tool_call_id": "c0",
            "images": ["data:image/png;base64,AA=="],
            "error": "format",
            "milestone": "found",
            "reward": 0.5,
            "duration_ms": 1.5,
            "time": 1.5,
            "meta": {"cached": True},
        }
        steps = [{"seq": 0, "role": "user", "content": "Where is my refund?"}, full_step]
        for run, rewards in (("a", [0, 0, 0, 1, 1, 1]), ("b", [1, 1, 1, 0, 0, 1])):
            scored = [
                {"id": f"s{index}", "task_id": f"t{index // 2}", "reward": reward, "steps": steps}
                for index, reward in enumerate(rewards)
            ]
            self.post("trajectories", run=run, trajectories=scored)
        others = [
            {"id": "full/1", "task_id": "only-a", "tags": {"harness": "v2"}, "reward": 0.5, "steps": steps},
            {"id": "child", "parent": "full/1", "name": "helper", "status": "done", "steps": steps[:1]},
            {"id": "unscored", "task_id": "t0", "error": "timeout"},
            {"id": "running", "task_id": "t1", "incomplete": True},
        ]
        self.post("trajectories", run="a", trajectories=others)
        self.post("trajectories", run="b", trajectories=[{"id": "extra", "task_id": "only-b", "reward": 1}])
        command = self.post("runs/a/commands", trajectory="running", kind="steer", text="Try again.")
        self.post("trajectories", run="a", trajectories=[{"id": "running", "steps": steps[:1]}])
        self.post("runs/a/heartbeat")
        self.post("runs/a/heartbeat", delivered=[command["id"]])
        self.get(f"commands/{command['id']}")
        self.post("runs/a/annotations", trajectory="full/1", label="rude", comment="See the reply.", step=1)
        self.post("runs/a/annotations", trajectory="full/1", comment="Otherwise correct.")
        for path in ("a", "a/compare/b", "a/export", "a/export?format=atif", "a/trajectories/full/1"):
            self.get(f"runs/{path}")
        self.get("runs/a/trajectories?parent=full/1")
        self.get("search?q=refund&tag=harness:v2&order=newest")

    def import_runs(self):
        self.send_request("POST", "runs/table/import?name=scores.csv&id_column=task_id", content=SCORE_TABLE)
        self.send_request("PUT", "uploads/first?name=scores.csv&offset=0", content=SCORE_TABLE)
        self.get("uploads/first")
        self.post("uploads/first/import", run="uploaded", score_column=["reward"], repeat=False)
        span = {"traceId": "1" * 32, "spanId": "1" * 16, "name": "attempt", "startTimeUnixNano": "1000000000"}
        url = f"{self.server.url}/v1/traces?run=traced"
        for spans in ([span], [span, {"name": "no id"}]):
            self.post(url, resourceSpans=[{"scopeSpans": [{"spans": spans}]}])
        self.send_request("POST", url, content=b"", headers={"Content-Type": "application/x-protobuf"})

    def read_pages(self):
        """Record the first two items of each list, both as one page and as two pages."""
        train_job_id = next(job["id"] for job in self.cluster.jobs if job["kind"] == "train")
        for template in PAGINATED_PATHS:
            path = template.format(train_job_id=train_job_id)
            first_page = self.get(f"{path}?limit=1").json()
            second_page = self.get(f"{self.server.url}{first_page['next']}").json()
            self.recording.pages[template] = (self.get(f"{path}?limit=2").json(), first_page, second_page)
        for path in ("runs?limit=1000", "runs/a/trajectories", "audit?limit=1000"):
            self.get(path)

    def control_experiment(self):
        """Reopen the finished experiment, steer one of its trials, and cancel its job."""
        self.post("proposals/1/regate")
        submission = self.cluster.submissions.get(timeout=120)
        self.get(f"{self.server.url}/metrics")
        [job] = self.get("jobs?state=queued").json()["results"]
        self.get(f"jobs/{job['id']}")
        ticket, token = self.cluster.claim_job(submission)
        [trial] = self.cluster.send_request(token, "POST", "job/lease", {"limit": 1}).json()["trials"]
        [row] = self.server.get("search", experiment="main", order="newest", limit=1)["results"]
        self.post(f"runs/{row['run']}/commands", trajectory=trial["id"], kind="stop")
        self.cluster.send_request(token, "POST", "job/heartbeat", {})
        report = {"id": trial["id"], "steps": [{"seq": 0, "role": "user"}]}
        self.cluster.send_request(token, "POST", "job/trajectories", {"trajectories": [report]})
        self.post(f"jobs/{job['id']}/cancel")
        self.cluster.exit_job(ticket)
        self.post("experiments/main/proposals", summary="By hand", files={"a.md": None}, base="h0", revises=1)
        budget = {"rollouts": 100_000, "tokens": 10**9, "hours": 1.5, "patience": 2}
        self.send_request("PUT", "experiments/main/budget", json={"rounds": 3, "budget": budget})
        self.post("experiments/main/rollback", harness="h0", checkpoint="c0", reason="Complaints.")
        self.post("experiments/main/control", action="cancel")
        for path in ("experiments", "experiments/main", "experiments/main/report"):
            self.get(path)

    def send_invalid_requests(self):
        for path in (
            *("runs/none", "runs/a/trajectories/none", "runs/none/export", "runs/a/compare/none", "commands/999"),
            *("experiments/none", "experiments/main/harnesses/h99", "proposals/999", "jobs/999", "datasets/999/rows"),
            *("runs?limit=0", "jobs?unknown=1", "dataset", "dataset/rows?run=main.r0.test.h0c0", "unknown"),
        ):
            self.client.get(path)
        self.client.put("audit")
        self.client.post("trajectories", json={"run": "a", "trajectories": [], "unknown": 1})
        self.client.post("experiments/main/control", json={"action": "pause", "unknown": 1})
        self.client.post("experiments/main/control", json={"action": "start"})
        self.client.post("experiments/main/proposals", content=b"{", headers={"Content-Type": "application/json"})
        self.client.post("proposals/2/decisions", json={"decision": "approve", "evidence": "0" * 64})
        self.client.post(f"{self.server.url}/v1/traces", content=b"text", headers={"Content-Type": "text/plain"})
        oversized_body = gzip.compress(bytes(65 * 2**20), compresslevel=1)
        self.client.post("trajectories", content=oversized_body, headers={"Content-Encoding": "gzip"})

    def send_unauthorized_requests(self, routes):
        """Call each route without a token, and with a token whose role excludes it."""
        with httpx.Client(base_url=self.server.url, timeout=60) as client:
            for route in routes:
                method, path = re.sub(r"\{\w+\}", "1", route).split()
                token = self.server.client("ingest" if path == "/metrics" else "monitor").token
                self.recording.access_errors[route] = [
                    client.request(method, path, headers=headers)
                    for headers in ({}, {"Authorization": f"Bearer {token}"})
                ]


def record_responses(directory, routes=None):
    """Run the scenario on a new home in `directory`. `routes` defaults to those in the server's OpenAPI document."""
    server = Server(directory / "home")
    try:
        operations = list_operations(server.get("openapi.json"))
        routes = list(routes or operations)
        recording = Recording(routes)
        recording.operations = operations
        with (
            server.client_with(server.api.token) as client,
            SimulatedCluster(server, [recording.add_response]).serve() as cluster,
        ):
            client.event_hooks["response"] = [recording.add_response]
            scenario = Scenario(server, cluster, client, recording)
            scenario.get("openapi.json")
            scenario.get(f"{server.url}/healthz")
            scenario.send_unauthorized_requests(routes)
            scenario.run_experiment()
            scenario.read_experiment()
            scenario.stream_runs()
            scenario.import_runs()
            scenario.read_pages()
            scenario.control_experiment()
            scenario.send_invalid_requests()
    finally:
        server.close()
    return recording
