"""Compares the rollout engine's change in log-probabilities after GRPO with the trainer's, on the demo's model.

python -m benchmarks.training.parity [--dtype bfloat16]

It prints a JSON line for each number of steps. `tests/training/parity.py` defines the fields.
"""

import argparse
import json
import tempfile
from pathlib import Path

from coevolve.llm import local
from coevolve.training.options import Options
from tests.training.parity import measure_parity

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TASKS = Path(__file__).resolve().parents[2] / "fixtures" / "demo" / "tasks.jsonl"
ROLLOUT_COUNT = 32
STEP_COUNTS = (1, 8)


def read_train_chats() -> list[list[dict[str, str]]]:
    with TASKS.open() as lines:
        requests = [task["input"] for task in map(json.loads, lines) if task["split"] == "train"]
    spread = requests[:: len(requests) // ROLLOUT_COUNT][:ROLLOUT_COUNT]
    return [[{"role": "user", "content": request}] for request in spread]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtype", choices=["bfloat16", "float32"], help="by default, the hardware's")
    arguments = parser.parse_args()
    device, native_dtype = local.hardware()
    dtype = getattr(local.torch, arguments.dtype) if arguments.dtype else native_dtype
    local.hardware = lambda: (device, dtype)
    for step_count in STEP_COUNTS:
        options = Options(max_steps=step_count, batch_size=ROLLOUT_COUNT // step_count)
        with tempfile.TemporaryDirectory() as output:
            parity = measure_parity(MODEL, output, read_train_chats(), options)
        print(json.dumps({"device": device, "steps": step_count, **parity._asdict()}, default=str), flush=True)
