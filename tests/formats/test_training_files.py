import io
import json

import pyarrow.parquet
import pytest

from coevolve.formats import training_files
from coevolve.formats.chat import to_messages
from coevolve.schema.trajectories import Step, ToolCall


def test_results_find_their_calls_without_ids():
    steps = [
        Step(0, "customer", "Hello"),
        Step(1, "assistant", tool_calls=[ToolCall("find", {"id": 7}), ToolCall("list"), ToolCall("pay", id="own")]),
        Step(2, "tool", name="list"),
        Step(3, "tool", tool_call_id="own"),
        Step(4, "tool"),
    ]
    customer, turn, *results = to_messages(steps)
    assert customer == {"role": "user", "name": "customer", "content": "Hello"}
    function = {"name": "find", "arguments": {"id": 7}}
    assert turn["tool_calls"][0] == {"id": "call_1_0", "type": "function", "function": function}
    assert [result["tool_call_id"] for result in results] == ["call_1_1", "own", "call_1_0"]


def test_files_are_written_a_batch_at_a_time(monkeypatch):
    monkeypatch.setattr(training_files, "BATCH_BYTES", 100)
    rows = [{"task_id": str(number), "tools": [], "input": 1} for number in range(50)]
    for file_type in ("jsonl", "parquet"):
        source = iter(rows)
        next(training_files.encode_rows(source, file_type))
        assert len(list(source)) > 40
    assert list(map(json.loads, b"".join(training_files.encode_rows(iter(rows), "jsonl")).splitlines())) == rows
    table = pyarrow.parquet.read_table(io.BytesIO(b"".join(training_files.encode_rows(iter(rows), "parquet"))))
    assert table.to_pylist() == [{**row, "tools": "[]", "input": "1"} for row in rows]


@pytest.mark.parametrize("arguments", ['{"id": ', "7", "[1]", "", '{"a":' * 200 + "1" + "}" * 200])
def test_arguments_that_are_not_a_parsable_object_stay_text(arguments):
    (message,) = to_messages([Step(0, "assistant", tool_calls=[ToolCall("find", arguments)])])
    assert message["tool_calls"][0]["function"]["arguments"] == arguments


def test_parquet_json_columns_round_trip():
    values = [0.3, -0.7, -0.0, 1e-300, 1.5e300, 0.1 + 0.2, 123456789012345.67, 2**70, "0.3", "a\0b", None]
    row = {"tools": values, "input": "1", "messages": [{"role": "user", "values": values}]}
    table = pyarrow.parquet.read_table(io.BytesIO(b"".join(training_files.encode_rows(iter([row]), "parquet"))))
    assert table.schema.types == [pyarrow.json_(), pyarrow.json_(), pyarrow.list_(pyarrow.json_())]
    (stored,) = table.to_pylist()
    assert repr(json.loads(stored["tools"])) == repr(values) and json.loads(stored["input"]) == "1"
    assert [json.loads(message) for message in stored["messages"]] == row["messages"]
