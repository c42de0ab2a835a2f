"""Training rows as the bytes of a JSONL or Parquet file, a batch at a time."""

import io
import itertools
from collections.abc import Iterator
from typing import Any, Literal

import msgspec

from coevolve.formats.training_rows import Row
from coevolve.schema.errors import Invalid

FileType = Literal["jsonl", "parquet"]
BATCH_BYTES = 2**21
MESSAGE_COLUMNS = ("messages", "prompt", "completion", "chosen", "rejected")
JSON_COLUMNS = ("tools", "input")


def encode_rows(rows: Iterator[Row], file_type: FileType) -> Iterator[bytes]:
    """There must be at least one row, and all have the same keys."""
    return _parquet(rows) if file_type == "parquet" else (b"".join(lines) for lines in _batches(rows))


def _batches(rows: Iterator[Row]) -> Iterator[list[bytes]]:
    """Bounded by size and not by count, because one row may hold megabytes of images."""
    lines, size = [], 0
    for row in rows:
        lines.append(msgspec.json.encode(row) + b"\n")
        size += len(lines[-1])
        if size >= BATCH_BYTES:
            yield lines
            lines, size = [], 0
    if lines:
        yield lines


def _parquet(rows: Iterator[Row]) -> Iterator[bytes]:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError as error:
        raise Invalid(
            "Parquet needs pyarrow: pip install '.[parquet]' in the checkout. JSONL needs nothing."
        ) from error

    first = next(rows)
    # pyarrow cannot build a nested extension type from Python values, so each table is built with strings and cast.
    storage_schema, schema = (
        pyarrow.schema([(name, types[name]) for name in first])
        for types in (_column_types(pyarrow, pyarrow.string()), _column_types(pyarrow, pyarrow.json_()))
    )
    sink = io.BytesIO()
    with pyarrow.parquet.ParquetWriter(sink, schema) as writer:
        for lines in _batches(itertools.chain([first], rows)):
            table = pyarrow.Table.from_pylist([_encode_json_columns(line) for line in lines], storage_schema)
            writer.write_table(table.cast(schema))
            yield sink.getvalue()
            sink.seek(0)
            sink.truncate()
    yield sink.getvalue()


def _encode_json_columns(line: bytes) -> Row:
    """Decode the JSONL row `line`, with `tools`, `input` and each message as JSON text.

    A struct cannot hold a message: it adds a null for each absent field, and chat templates test whether a key exists.
    """
    row: Row = msgspec.json.decode(line)
    for name in JSON_COLUMNS:
        row[name] = _encode_json(row[name], format_floats=bool(row[name]))
    for name in row.keys() & MESSAGE_COLUMNS:
        row[name] = [_encode_json(message, format_floats="tool_calls" in message) for message in row[name]]
    return row


def _encode_json(value: object, *, format_floats: bool) -> bytes:
    """Encode `value` as JSON. `format_floats` applies `_format_float` to each float, at the cost of a second pass."""
    encoded = msgspec.json.encode(value)
    return msgspec.json.encode(_FLOAT_FORMATTING_DECODER.decode(encoded)) if format_floats else encoded


def _format_float(literal: str) -> msgspec.Raw:
    """Return an equal JSON number that the `datasets` library parses exactly, or `literal` if none is found.

    Its parser (pandas' ujson) multiplies digits by a power of ten, so it reads 0.3 as 0.30000000000000004 but 30e-2
    as 0.3. A correctly rounding parser reads both as 0.3.
    """
    integer, _, fraction = literal.partition(".")
    if not fraction.isdigit():
        return msgspec.Raw(literal)
    value, significand, exponent = float(literal), int(integer + fraction), -len(fraction)
    if abs(int(integer)) + int(fraction) * 10.0**exponent != abs(value):
        while abs(significand) < 2**63:
            if significand * 10.0**exponent == value:
                return msgspec.Raw(f"{significand}e{exponent}")
            significand, exponent = significand * 10, exponent - 1
    return msgspec.Raw(literal)


_FLOAT_FORMATTING_DECODER = msgspec.json.Decoder(float_hook=_format_float)


def _column_types(pyarrow: Any, json_type: Any) -> dict[str, Any]:
    text, number, whole = pyarrow.string(), pyarrow.float64(), pyarrow.int64()
    struct, many = pyarrow.struct, pyarrow.list_
    turn = {"message": whole, "prompt_token_ids": many(whole), "token_ids": many(whole), "logprobs": many(number)}
    turn |= dict.fromkeys(("progress", "potential", "value", "shaped_reward", "advantage"), number)
    turn["failed"] = pyarrow.bool_()
    return {
        **dict.fromkeys(("task_id", "run", "trajectory", "rejected_trajectory", "harness", "checkpoint"), text),
        "regime": text,
        **dict.fromkeys(("tags", "images"), many(text)),
        **dict.fromkeys(("reward", "rejected_reward", "shaped_reward", "advantage"), number),
        **dict.fromkeys(("text_only", "replayed", "hinted", "model_labelled"), pyarrow.bool_()),
        **dict.fromkeys(JSON_COLUMNS, json_type),
        **dict.fromkeys(MESSAGE_COLUMNS, many(json_type)),
        **dict.fromkeys(("turns", "rejected_turns"), many(struct(turn))),
    }
