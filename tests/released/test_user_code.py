"""Code written against the released manual. It reads the attributes of objects that exist only inside a job."""

import json

from tests.released.http_stubs import serve_json
from tests.support.experiments import task_rows, write_experiment

# Replaces the three functions of the base experiment. A failed assertion leaves trials unscored or fails the job.
SDK_FUNCTIONS = """
from coevolve.sdk import Citation, Predictions, Signature

def solve(task, harness, checkpoint, trace):
    assert task.id and task.tags and len(harness.hash) == 64
    assert isinstance(trace.seed, int) and isinstance(trace.explore, bool)
    assert trace.messages() == [] and trace.follow_ups() == []
    trace.tag(source="manual")
    trace.step("user", task.input)
    with trace.child("helper") as child, trace.idle():
        child.step("assistant", "Done")
    trace.step(role="assistant", content="An answer", processors=["rule"])
    return reward(task, harness, checkpoint)

def propose(harness, digest):
    failure = digest.failures[0]
    assert json.loads(digest.to_json())["failures"] and digest.history == []
    assert failure.reward == 0 and digest.examples[0].reward == 1
    assert (failure.steps[0].role, failure.steps[0].content) == ("user", failure.input)
    return [Candidate(
        summary="Mention red", files={"prompt.md": "red"}, rationale="Red tasks fail", kind="prompt", goal="better",
        citations=[Citation(failure.id)], predictions=Predictions(fixes=[failure.task_id]),
        signature=Signature("processor", "rule"),
    )]

def train(dataset, checkpoint, output):
    job = current_job()
    assert (job.options, job.round, job.harness.files) == ({"epochs": 1}, 1, {"prompt.md": "red"})
    assert isinstance(job.seed, int) and checkpoint == "base" and list(output.iterdir()) == []
    assert {"task_id", "reward", "input", "messages"} <= json.loads(next(dataset.open())).keys()
    job.log_metrics(0, loss=0.5)
    job.progress(1, 1)
    return Candidate(summary="Trained", checkpoint=str(output), files={"prompt.md": "red blue"})
"""

ENVIRONMENT = """
from coevolve.agent.environments import Observation, Tool, ToolError

class Till:
    backend = "emulator"
    milestones = ()

    def __init__(self, task, price):
        self.expected_total, self.price, self.total = task.data["total"], price, 0

    def open(self):
        self.tools = [Tool("ring_up", ("item",), description="Add an item to the bill.")]

    async def call(self, name, arguments):
        if arguments["item"] != "tea":
            raise ToolError("not_found: we do not sell that")
        self.total += self.price
        self.milestones = ["added"]
        return Observation(f"The total is {self.total}.", [])

    def reward(self, reply):
        return float(self.total == self.expected_total and reply == "Done.")
"""

PROCESSOR = """
from pathlib import Path
from coevolve.agent.processors import Intercept, Processor

STATE_FIELDS = "request tools sources calls turns_left tokens library memory ask"

def read_fields(hook, event, fields, state):
    [getattr(event, name) for name in fields.split()]
    [getattr(state, name) for name in STATE_FIELDS.split()]
    with Path("hooks.txt").open("a") as file:
        print(hook, file=file)

class Probe(Processor):
    group = "probes"
    guarded: str = ""

    def task_start(self, event, state): read_fields("task_start", event, "prompt examples tools", state)
    def step_start(self, event, state): read_fields("step_start", event, "history", state)
    def before_model(self, event, state): read_fields("before_model", event, "content note", state)
    def after_model(self, event, state): read_fields("after_model", event, "text calls blocked error sample", state)
    def after_tool(self, event, state): read_fields("after_tool", event, "result call error", state)
    def step_end(self, event, state): read_fields("step_end", event, "errors", state)
    def task_end(self, event, state): read_fields("task_end", event, "reply", state)

    async def before_tool(self, event, state):
        read_fields("before_tool", event, "arguments name", state)
        if event.arguments["item"] == self.guarded:
            return Intercept("That item is not for sale.")
"""
HOOKS = {"task_start", "step_start", "before_model", "after_model", "before_tool", "after_tool", "step_end", "task_end"}

STEP_FIELDS = {
    "reasoning": "Look it up.",
    "tool_calls": [{"name": "find", "arguments": {"order": 7}, "id": "c1"}],
    "tool_call_id": "c0",
    "name": "worker",
    "images": ["data:image/png;base64,AA=="],
    "error": "format: no call",
    "processors": ["rule"],
    "milestone": "found",
    "reward": 0.5,
    "tokens_in": 3,
    "tokens_out": 2,
    "cost": 0.25,
    "duration_ms": 1.5,
    "prompt_token_ids": [1, 2, 3],
    "token_ids": [4, 5],
    "logprobs": [-0.5, -0.25],
    "meta": {"cached": True},
}


def run_experiment(server, path):
    report = server.run(path)
    assert report["status"] == "finished", report["reason"]
    return report


def test_sdk_functions_complete_a_round(server, tmp_path):
    path = write_experiment(
        tmp_path / "functions",
        code=SDK_FUNCTIONS,
        tasks=task_rows((4, 20, 4)),
        rollout="deterministic = true",
        train="options = { epochs = 1 }",
    )
    report = run_experiment(server, path)
    assert (report["baseline"]["test_score"], report["rounds"][0]["test_score"]) == (0.25, 1)


def test_custom_environment_and_processor_run_in_built_in_agent(server, tmp_path):
    replies = ['ring_up(item="knife")', 'ring_up(item="cake")', 'ring_up(item="tea")', "Done."]

    def complete_chat(path, headers, body):
        turn_index = sum(message["role"] == "assistant" for message in json.loads(body)["messages"])
        return {"choices": [{"message": {"role": "assistant", "content": replies[turn_index]}}]}

    directory = tmp_path / "till"
    (directory / "harness" / "processors").mkdir(parents=True)
    (directory / "till.py").write_text(ENVIRONMENT)
    with serve_json(complete_chat) as url:
        path = write_experiment(
            directory,
            rounds=0,
            tasks=[{"id": "tea", "input": "One tea, please.", "split": "test", "total": 3}],
            harness={"processors/probe.py": PROCESSOR, "processors/probe.toml": 'guarded = "knife"\norder = "pre"'},
            agent=f'environment = "till:Till"\nbase_url = "{url}/v1"\nenvironments."till:Till".price = 3',
            rollout=None,
            evolve=None,
            train=None,
        )
        report = run_experiment(server, path)
    assert report["baseline"]["test_score"] == 1
    assert set((directory / "hooks.txt").read_text().split()) == HOOKS
    [row] = server.get("search", experiment="till")["results"]
    steps = server.get(f"runs/{row['run']}/trajectories/{row['id']}")["steps"]
    assert row["tags"]["backend"] == "emulator"
    assert "That item is not for sale." in str(steps) and "not_found: we do not sell that" in str(steps)
    assert [step["milestone"] for step in steps if step.get("milestone")] == ["added"]


def test_run_streams_every_documented_step_field(server):
    from coevolve.sdk import Run

    with (
        Run("nightly", url=server.url, token=server.api.token) as run,
        run.trace("task-1", tags={"harness": "v2"}) as trace,
    ):
        trace.step("assistant", "Hello", **STEP_FIELDS)
        trace.finish(1.0)
    [row] = server.get("runs/nightly/trajectories")["results"]
    [step] = server.get(f"runs/nightly/trajectories/{row['id']}")["steps"]
    assert (row["task_id"], row["reward"], row["tags"]) == ("task-1", 1, {"harness": "v2"})
    assert {name: step[name] for name in STEP_FIELDS} == STEP_FIELDS
