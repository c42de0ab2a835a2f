"""The labels that the TRL example's SFTTrainer builds."""

import importlib.util
from types import SimpleNamespace

import pytest
import transformers
import trl

from coevolve.formats.vision_rows import convert_to_vision_row
from coevolve.schema.assets import ASSETS
from coevolve.schema.trajectories import ToolCall
from coevolve.sdk import SetupError
from tests.agent.tiny import save_tiny_model
from tests.support.exports import (
    build_rows,
    disable_telemetry,  # noqa: F401
    read_chat_template,
    write_export,
)

TOOLS = [{"type": "function", "function": {"name": "find", "description": "TOOL_DOC", "parameters": {}}}]
WORKED_EXAMPLE = [{"role": "user", "content": "MASKED request"}, {"role": "assistant", "content": "MASKED example"}]
CONVERSATION = [
    {"role": "system", "content": "MASKED system", "meta": {"tools": TOOLS}},
    {"role": "system", "content": "Examples", "meta": {"turns": WORKED_EXAMPLE}},
    {"role": "user", "content": "MASKED task"},
    {"role": "assistant", "tool_calls": [ToolCall("find", {"id": "MASKED mistake"})]},
    {"role": "tool", "content": "MASKED error", "error": "not_found"},
    {"role": "assistant", "tool_calls": [ToolCall("find", {"id": "TRAINED call"})]},
    {"role": "tool", "content": "MASKED result"},
    # Qwen3 renders an assistant message differently when it is the last of the prompt.
    {"role": "assistant", "content": "MASKED copy", "meta": {"copied": True}},
    {"role": "assistant", "content": "TRAINED reply"},
    {"role": "user", "content": "MASKED follow-up"},
    {"role": "assistant", "content": "MASKED malformed reply", "error": "format"},
]


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def run_example(model_directory, tmp_path, monkeypatch):
    """Return a function that calls the example's `train` and returns its SFTTrainer, without any optimizer step."""
    spec = importlib.util.spec_from_file_location("trl_example", ASSETS / "fixtures/examples/trl/trainer.py")
    example = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(example)

    def run_example(rows, template="qwen2_5", **options):
        trainers = []
        tokenizer = transformers.AutoTokenizer.from_pretrained(model_directory)
        tokenizer.chat_template = read_chat_template(template)
        job = SimpleNamespace(seed=0, options={"max_length": 8192, **options})
        monkeypatch.setattr(example, "current_job", lambda: job)
        monkeypatch.setattr(example, "load_tokenizer", lambda checkpoint: tokenizer)
        monkeypatch.setattr(trl.SFTTrainer, "train", lambda trainer: trainers.append(trainer))
        checkpoint = example.train(write_export(rows, "jsonl", tmp_path), model_directory, tmp_path / "output")
        assert checkpoint == (str(tmp_path / "output") if trainers else model_directory)
        return trainers[0] if trainers else None

    return run_example


def decode_samples(trainer, column):
    batch = trainer.data_collator(list(trainer.train_dataset))
    return [trainer.processing_class.decode(ids[ids != -100]) for ids in batch[column]]


@pytest.mark.parametrize("template", ["qwen2_5", "qwen3", "qwen3_5_think", "llama3_1"])
@pytest.mark.parametrize("layout", ["sft", "per_turn"])
def test_labels_cover_only_unmasked_turns(layout, template, run_example):
    trainer = run_example(build_rows(layout, CONVERSATION), template)
    call, reply = decode_samples(trainer, "labels")
    assert "TRAINED call" in call and "TRAINED reply" in reply
    assert "MASKED" not in call + reply and "TRAINED call" not in reply
    assert all("TOOL_DOC" in text and "MASKED mistake" in text for text in decode_samples(trainer, "input_ids"))


def test_options_cannot_disable_masking(run_example):
    trainer = run_example(build_rows("sft", CONVERSATION), completion_only_loss=False)
    assert "MASKED" not in "".join(decode_samples(trainer, "labels"))


def test_empty_tools_add_no_tool_instructions(run_example):
    rows = build_rows("sft", [{"role": "user", "content": "Add 40 and 2."}, {"role": "assistant", "content": "42"}])
    trainer = run_example(rows, "llama3_1")
    assert "function" not in decode_samples(trainer, "input_ids")[0]
    assert decode_samples(trainer, "labels") == ["42<|eot_id|>"]


def test_checkpoint_is_unchanged_without_trainable_turns(run_example):
    assert run_example([]) is None
    assert run_example(build_rows("sft", [{"role": "assistant", "content": "No prompt"}], CONVERSATION[:5])) is None


def test_advantage_and_vision_rows_are_rejected(run_example):
    for rows in (build_rows("advantages", CONVERSATION), map(convert_to_vision_row, build_rows("sft", CONVERSATION))):
        with pytest.raises(SetupError, match="'rejection' or 'cold-start'"):
            run_example(rows)
