"""The job functions of the training benchmarks: the built-in ones, with shared rollouts and a clock."""

import json
import time
import uuid
from pathlib import Path

import msgspec

from coevolve import agent, training
from coevolve.agent.examples import Example, Library
from coevolve.agent.phone.device import Phone
from coevolve.schema.hashing import content_hash
from coevolve.sdk import current_job


async def solve(task, harness, checkpoint, trace):
    """A rollout is a function of its task, pair and seed, so experiments that need the same one compute it once."""
    key = content_hash([task.id, harness.files, checkpoint, trace.explore and trace.seed])
    file = Path("..", "rollouts", key)
    if file.exists():
        steps, reward = json.loads(file.read_bytes())
        for arguments, fields in steps:
            trace.step(*arguments, **fields)
        return reward
    steps, record = [], trace.step

    def step(*arguments, **fields):
        steps.append((arguments, fields))
        record(*arguments, **fields)

    trace.step = step
    reward = await agent.solve(task, harness, checkpoint, trace)
    # Written by rename, because another experiment may be reading the same rollout.
    partial_file = file.with_suffix(f".{uuid.uuid4()}")
    partial_file.write_bytes(msgspec.json.encode([steps, reward]))
    partial_file.replace(file)
    return reward


def train(dataset, checkpoint, output):
    trained = training.train(dataset, checkpoint, output)
    Path("trained.json").write_text(json.dumps({"checkpoint": trained, "cpu_seconds": time.process_time()}))
    return trained


def train_on_scripts(dataset, checkpoint, output):
    """Plain supervised training on the scripted demonstrations, in the prompt that the harness would give them."""
    files = current_job().harness.files
    scripts = [msgspec.json.decode(line, type=Example) for line in files["examples/scripted.jsonl"].splitlines()]
    listing = "\n".join(f"{tool.name}({', '.join(tool.parameters)})" for tool in Phone.tools)
    system = {"role": "system", "content": files["prompt.md"].strip().replace("{tools}", listing)}
    rows = []
    for number, script in enumerate(scripts):
        others = Library(other for other in scripts if other is not script)
        shown = others.retrieve(script.request, 1, 2) if "processors/retrieve_examples.toml" in files else []
        examples = [message | {"name": "example"} for example in shown for message in example.messages()]
        messages = [system, *examples, *script.messages()]
        turns = [{"message": index} for index in range(len(examples) + 2, len(messages), 2)]
        tags = [f"skill:{'+'.join(script.skill)}"]
        rows.append({"task_id": str(number), "reward": 1, "messages": messages, "turns": turns, "tags": tags})
    scripted = dataset.with_name("scripts.jsonl")
    scripted.write_bytes(msgspec.json.Encoder().encode_lines(rows))
    return train(scripted, checkpoint, output)
