"""Training rows built without a server, and the Hugging Face libraries that read them."""

from pathlib import Path

import datasets
import huggingface_hub.constants
import pytest
import trl

from coevolve.formats.training_files import encode_rows
from coevolve.formats.training_rows import Source, advantage_row, preference_row, sft_rows
from coevolve.rewards.attempts import Attempt
from coevolve.rewards.options import Options
from coevolve.rewards.selection import Pick
from coevolve.schema.trajectories import Step

LAYOUTS = ("advantages", "sft", "per_turn", "preferences")


@pytest.fixture(autouse=True)
def disable_telemetry(monkeypatch):
    """Patch the constants too: the libraries read the environment only when they are first imported."""
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)


def read_chat_template(name):
    return (Path(trl.__file__).parent / "chat_templates" / f"{name}.jinja").read_text(encoding="utf-8")


def build_rows(layout, *conversations):
    """Each conversation is a list of `Step` fields. In a preference pair, the rejected side has another last reply."""
    pick = Pick(Attempt(1, 1.0, True), advantage=1.0, shaped_reward=1.0, rejected=Attempt(2, 0.0, False))
    rows = []
    for index, conversation in enumerate(conversations):
        steps = [Step(seq, **fields) for seq, fields in enumerate(conversation)]
        source = Source(f"task{index}", "run", f"trajectory{index}", None, None, steps, {f"key{index}": index})
        if layout == "advantages":
            rows.append(advantage_row(source, pick, None))
        elif layout == "preferences":
            rejected = source._replace(steps=[*steps[:-1], Step(len(steps) - 1, "assistant", "I refuse.")])
            rows.append(preference_row(source, rejected, pick))
        else:
            rows += sft_rows(source, pick, Options(method="cold-start", per_turn=layout == "per_turn"))
    return rows


def write_export(rows, file_type, directory):
    path = directory / f"rows.{file_type}"
    path.write_bytes(b"".join(encode_rows(iter(rows), file_type)))
    return path


def load_export(path, **options):
    builder = "parquet" if path.suffix == ".parquet" else "json"
    cache_directory = str(path.parent / "cache")
    return datasets.load_dataset(builder, data_files=str(path), split="train", cache_dir=cache_directory, **options)
