"""Builders of the datasets that the built-in trainer reads."""

import msgspec


def make_chat(*texts):
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]


def write_rows(directory, rows):
    path = directory / "dataset.jsonl"
    path.write_bytes(msgspec.json.Encoder().encode_lines(list(rows)))
    return path


def write_dataset(directory, *rows):
    """Each row is a task id, an advantage and a chat of two messages."""
    shared = {"reward": 1, "turns": [{"message": 1}]}
    return write_rows(directory, ({"task_id": t, "advantage": a, "messages": m, **shared} for t, a, m in rows))
