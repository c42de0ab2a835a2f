"""The import paths, parameters and fields that the released manual and the files of `coevolve init` show."""

import inspect
import json
import subprocess
import sys
from pkgutil import resolve_name

import pytest

CLASSES = [
    "coevolve.sdk:Candidate",
    "coevolve.sdk:Citation",
    "coevolve.sdk:CoevolveError",
    "coevolve.sdk:Digest",
    "coevolve.sdk:Harness",
    "coevolve.sdk:Job",
    "coevolve.sdk:Predictions",
    "coevolve.sdk:Run",
    "coevolve.sdk:SetupError",
    "coevolve.sdk:Signature",
    "coevolve.sdk:Stopped",
    "coevolve.sdk:Task",
    "coevolve.sdk:Trace",
    "coevolve.gate:Gate",
    "coevolve.gate:Policy",
    "coevolve.agent.environments:Observation",
    "coevolve.agent.environments:Tool",
    "coevolve.agent.environments:ToolError",
    "coevolve.agent.processors:Intercept",
    "coevolve.agent.processors:Interrupt",
    "coevolve.agent.processors:Processor",
]

# Each call must bind to the signature. "_" is a positional argument whose name the manual does not show, "name" is
# accepted both at that position and as a keyword, and "name=" is accepted as a keyword.
CALLS = [
    ("coevolve.sdk:current_job", ""),
    ("coevolve.sdk:Candidate", "_ _"),
    ("coevolve.sdk:Candidate", "summary= files= rationale= kind= citations= predictions= signature= goal= checkpoint="),
    ("coevolve.sdk:Citation", "_"),
    ("coevolve.sdk:Citation", "trajectory seq quote"),
    ("coevolve.sdk:Predictions", "fixes= risks="),
    ("coevolve.sdk:Signature", "kind name min_count"),
    ("coevolve.sdk:Digest.to_json", "_"),
    ("coevolve.sdk:Job.log_metrics", "_ step loss="),
    ("coevolve.sdk:Job.progress", "_ done total"),
    ("coevolve.sdk:Run", "_ url= token="),
    ("coevolve.sdk:Run.trace", "_ _ tags="),
    ("coevolve.sdk:Trace.step", "_ role content tokens_in="),
    ("coevolve.sdk:Trace.child", "_ name"),
    ("coevolve.sdk:Trace.tag", "_ key="),
    ("coevolve.sdk:Trace.idle", "_"),
    ("coevolve.sdk:Trace.messages", "_"),
    ("coevolve.sdk:Trace.follow_ups", "_"),
    ("coevolve.sdk:Trace.finish", "_ reward"),
    ("coevolve.gate:Gate", "task_ids seed= policy= tags="),
    ("coevolve.gate:Gate.next_trials", "_"),
    ("coevolve.gate:Gate.record", "_ trial reward tokens="),
    ("coevolve.gate:Gate.result", "_"),
    ("coevolve.gate:estimate", "rewards_by_task"),
    ("coevolve.gate:paired_difference", "_ _"),
    ("coevolve.gate:attribute", "base harness_only model_only both"),
    ("coevolve.gate:pass_hat_k", "counts k"),
    ("coevolve.gate:pass_at_k", "counts k"),
    ("coevolve.gate:spend_alpha", "budget k"),
    ("coevolve.agent.environments:Tool", "name parameters description= copied= repeatable="),
    ("coevolve.agent.environments:Tool.from_schema", "name description _"),
    ("coevolve.agent.environments:Observation", "text images"),
    ("coevolve.agent.processors:Intercept", "message"),
    ("coevolve.agent.processors:Interrupt", "_ reply"),
    ("coevolve.agent.reference:describe", ""),
    ("coevolve.agent.reference:check", "files"),
    ("coevolve.agent.evolver:propose", "harness digest"),
    ("coevolve.agent.vllm:serve", "checkpoint"),
    ("coevolve.agent.phone.generate:more_tasks", "gaps count seed"),
    ("coevolve.agent.environments.screens:more_tasks", "gaps count seed"),
    ("coevolve.agent.environments.screens:more_tasks", "gaps count seed apps"),
    ("coevolve.training:train", "dataset checkpoint output"),
]

POLICY_DEFAULTS = {
    "goal": "better",
    "alpha": 0.05,
    "margin": 0.03,
    "reward_range": (0, 1),
    "max_rollouts": None,
    "deterministic": False,
    "allowed_regressions": 0,
    "regressions_veto": True,
    "protected": [],
    "max_token_growth": None,
    "require_token_saving": False,
    "batch": 10,
    "extensions": 0,
    "rechecks": 0,
}

# The stubs replace dependencies that take many seconds to import.
LOCAL_MODEL_SCRIPT = """
import inspect, sys
from unittest.mock import MagicMock
sys.modules.update(peft=MagicMock(), torch=MagicMock(), transformers=MagicMock())

from coevolve.llm.local import hardware, load_model, load_tokenizer, torch
inspect.signature(load_model).bind("checkpoint", trainable=True)
inspect.signature(load_tokenizer).bind("checkpoint")
device, dtype = hardware()
assert torch is sys.modules["torch"]
"""


def run_python(*arguments):
    process = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return process.stdout


@pytest.mark.parametrize("path", CLASSES)
def test_class_is_importable(path):
    assert inspect.isclass(resolve_name(path))


@pytest.mark.parametrize(("path", "arguments"), CALLS)
def test_callable_accepts_documented_arguments(path, arguments):
    signature = inspect.signature(resolve_name(path))
    positional = [name for name in arguments.split() if not name.endswith("=")]
    keywords = {name.removesuffix("="): None for name in arguments.split() if name.endswith("=")}
    bound = signature.bind(*positional, **keywords).arguments
    named = {name: name for name in positional if name != "_"}
    assert {name: bound.get(name) for name in named} == named
    assert all(signature.parameters[name].kind is inspect.Parameter.POSITIONAL_OR_KEYWORD for name in named)


def test_policy_has_documented_fields_and_defaults():
    from coevolve.gate import Policy

    assert {name: getattr(Policy(), name) for name in POLICY_DEFAULTS} == POLICY_DEFAULTS
    assert Policy(**POLICY_DEFAULTS) == Policy()


def test_gate_example_returns_documented_fields():
    from coevolve.gate import Gate, Policy

    gate = Gate([f"task-{index}" for index in range(20)], seed=0, policy=Policy(), tags={"task-1": ["payments"]})
    while trials := gate.next_trials():
        for trial in trials:
            assert trial.task_id.startswith("task-") and trial.repeat >= 0
            gate.record(trial, {"incumbent": 0.0, "candidate": 1.0}[trial.arm], tokens=None)
    result = gate.result()
    assert (gate.verdict, result.verdict, result.code) == ("pass", "pass", "better")
    assert isinstance(result.reason, str)
    assert (result.incumbent.mean, result.candidate.mean, result.difference.mean) == (0, 1, 1)
    assert (result.candidate.trials, result.candidate.scored, result.candidate.unscored) == (20, 20, 0)
    assert result.curve[-1][1] >= result.threshold == 20
    assert result.token_growth is None
    assert {task.status for task in result.tasks} == {"fixed"}
    assert [(tag.tag, tag.effect) for tag in result.tags] == [("payments", "unclear")]


def test_gate_statistics_return_documented_fields():
    from coevolve.gate import attribute, estimate

    score = estimate({"a": [1, 1], "b": [0, 0]})
    assert score.low <= score.mean == 0.5 <= score.high
    parts = attribute(*({"a": [reward]} for reward in (0.25, 0.45, 0.35, 0.65)))
    assert [parts.harness.mean, parts.model.mean, parts.interaction.mean] == pytest.approx([0.25, 0.15, 0.1])


def test_loss_returns_value_and_gradient():
    # The manual names only `loss`, which cannot be called without the other two.
    from coevolve.rewards.losses import Objective, Turn, loss

    turn = Turn(now=[-1.0, -3.0], sampled=[-1.0, -3.0], advantage=1.0, initial=[-1.0, -3.0])
    result = loss([[turn]], Objective(method="rejection", clip_low=0.2, clip_high=0.2, kl=0.0, beta=1.0))
    assert (result.value, result.gradient) == (2.0, [-0.5, -0.5])


def test_local_model_module_exports_names_of_trl_example():
    assert run_python("-c", LOCAL_MODEL_SCRIPT) == ""


def test_phone_generator_runs_as_module(tmp_path):
    (tmp_path / "harness" / "examples").mkdir(parents=True)
    run_python("-m", "coevolve.agent.phone.generate", tmp_path)
    rows = [json.loads(line) for line in (tmp_path / "tasks.jsonl").read_text().splitlines()]
    assert {row["split"] for row in rows} == {"train", "gate", "test"}


def test_screens_generator_runs_as_module():
    options = ["--train", 2, "--gate", 1, "--test", 1, "--seed", 3]
    output = run_python("-m", "coevolve.agent.environments.screens", *options)
    assert [json.loads(line)["split"] for line in output.splitlines()] == ["train", "train", "gate", "test"]


def test_screens_generator_prints_examples_for_custom_apps(tmp_path):
    (tmp_path / "apps.toml").write_text("""
        [home]
        title = "Home"
        controls = [{ kind = "link", label = "Lamp", to = "lamp" }]
        [lamp]
        title = "Lamp"
        requests = ["Set up the lamp"]
        controls = [
          { kind = "choice", label = "Colour", options = ["White", "Amber"], say = "in {}" },
          { kind = "switch", label = "Dimmed", say = "dimmed" },
          { kind = "field", label = "Name", samples = ["Desk", "Porch"], say = 'named "{}"' },
          { kind = "submit", label = "Save" },
        ]
    """)
    output = run_python("-m", "coevolve.agent.environments.screens", "--examples", "--apps", tmp_path / "apps.toml")
    example = json.loads(output.splitlines()[0])
    assert example["request"].startswith("Set up the lamp") and example["calls"]
