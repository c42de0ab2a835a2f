"""Exports loaded with `datasets` or pyarrow, and rendered with the chat templates that TRL ships."""

import json

import datasets
import pyarrow.parquet
import pytest
import transformers
import trl

from coevolve.formats import training_files
from coevolve.schema.trajectories import ToolCall
from tests.agent.tiny import save_tiny_model
from tests.support.exports import (
    LAYOUTS,
    build_rows,
    disable_telemetry,  # noqa: F401
    load_export,
    read_chat_template,
    write_export,
)

TEMPLATES = ("qwen2_5", "llama3_1", "qwen3_5_think")


def build_tool_conversation(name, arguments, parameter_names):
    parameters = {"type": "object", "properties": {key: {"type": "string"} for key in parameter_names}}
    tools = [{"type": "function", "function": {"name": name, "description": "A tool", "parameters": parameters}}]
    return [
        {"role": "system", "content": "Be brief.", "meta": {"tools": tools}},
        {"role": "user", "content": "Use the tool."},
        {"role": "assistant", "reasoning": "One call.", "tool_calls": [ToolCall(name, arguments)]},
        {"role": "tool", "content": '{"ok": true}'},
        {"role": "assistant", "content": "Done."},
    ]


PLAIN_CONVERSATION = [{"role": "user", "content": "Add 40 and 2."}, {"role": "assistant", "content": "42"}]
CONVERSATIONS = [
    PLAIN_CONVERSATION,
    build_tool_conversation("find", {"id": 7, "filter": {"path": "a/é", "owner": None}}, ["id", "filter"]),
    build_tool_conversation("pay", '{"id": "7", "amount": 2.5}', ["id", "amount"]),
    build_tool_conversation("list", None, []),
]


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def tokenizer(model_directory):
    return transformers.AutoTokenizer.from_pretrained(model_directory)


def list_conversations(row):
    if "messages" in row:
        return [row["messages"]]
    return [row["prompt"] + row[name] for name in ("completion", "chosen", "rejected") if name in row]


def render_rows(rows, tokenizer, template):
    tokenizer.chat_template = read_chat_template(template)
    return [
        tokenizer.apply_chat_template(messages, tools=row["tools"] or None, tokenize=False)
        for row in rows
        for messages in list_conversations(row)
    ]


def read_with_pyarrow(path):
    rows = pyarrow.parquet.read_table(path).to_pylist()
    for row in rows:
        row |= {name: json.loads(row[name]) for name in ("tools", "input")}
        for name in row.keys() & training_files.MESSAGE_COLUMNS:
            row[name] = [json.loads(message) for message in row[name]]
    return rows


@pytest.mark.parametrize("layout", LAYOUTS)
def test_loaded_exports_render_like_raw_jsonl(layout, tokenizer, tmp_path, monkeypatch):
    monkeypatch.setattr(training_files, "BATCH_BYTES", 1)  # The first row group has no tools and no calls.
    rows = build_rows(layout, *CONVERSATIONS)
    jsonl_path, parquet_path = (write_export(rows, file_type, tmp_path) for file_type in ("jsonl", "parquet"))
    raw_rows = [json.loads(line) for line in jsonl_path.read_bytes().splitlines()]
    for loaded_rows in (
        load_export(jsonl_path),
        datasets.Dataset.from_list(raw_rows, on_mixed_types="use_json"),
        load_export(parquet_path),
        list(load_export(parquet_path, streaming=True)),
        read_with_pyarrow(parquet_path),
    ):
        assert [row["input"] for row in loaded_rows] == [row["input"] for row in raw_rows]
        for template in TEMPLATES:
            assert render_rows(loaded_rows, tokenizer, template) == render_rows(raw_rows, tokenizer, template)


def test_arguments_recorded_as_json_text_render_as_an_object(tokenizer):
    rows = build_rows("sft", CONVERSATIONS[2])
    assert '"arguments": {"id": "7", "amount": 2.5}' in render_rows(rows, tokenizer, "qwen2_5")[0]
    assert '"parameters": {"id": "7", "amount": 2.5}' in render_rows(rows, tokenizer, "llama3_1")[0]
    assert "<parameter=amount>\n2.5\n</parameter>" in render_rows(rows, tokenizer, "qwen3_5_think")[0]


def test_datasets_parses_parquet_floats_exactly(tmp_path):
    arguments = {"values": [number / 1000 for number in range(-2000, 2000)], "tiny": 1.5e-7, "text": "0.3"}
    rows = build_rows("sft", build_tool_conversation("plot", arguments, arguments))
    path = write_export(rows, "parquet", tmp_path)
    assert load_export(path)[0]["messages"] == read_with_pyarrow(path)[0]["messages"] == rows[0]["messages"]


@pytest.mark.parametrize("file_type", ["jsonl", "parquet"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_trl_trainers_tokenize_exports_like_raw_rows(layout, file_type, model_directory, tokenizer, tmp_path):
    rows = build_rows(layout, *CONVERSATIONS)
    expected_ids = [tokenizer.encode(text) for text in render_rows(rows, tokenizer, "llama3_1")]
    dataset = load_export(write_export(rows, file_type, tmp_path))
    options = {"output_dir": tmp_path, "use_cpu": True, "bf16": False, "max_length": None, "report_to": "none"}
    inputs = {"model": model_directory, "train_dataset": dataset, "processing_class": tokenizer}
    if layout == "preferences":
        samples = trl.DPOTrainer(args=trl.DPOConfig(**options), **inputs).train_dataset
        actual_ids = [
            sample["prompt_ids"] + sample[name] for sample in samples for name in ("chosen_ids", "rejected_ids")
        ]
    else:
        actual_ids = list(trl.SFTTrainer(args=trl.SFTConfig(**options), **inputs).train_dataset["input_ids"])
    assert actual_ids == expected_ids
