"""The comparison that the API tests rely on."""

import pytest

from tests.released.shapes import find_differences, infer_shape

FIRST = {"id": 1, "score": 0.5, "tags": ["a"], "gate": {"verdict": "pass"}, "note": "text", "unknown": None}
SECOND = {"id": 2, "score": None, "tags": [], "gate": None, "unknown": None}
SHAPE = {
    "id": "integer",
    "score": "number|null",
    "tags": ["string"],
    "gate|null": {"verdict": "string"},
    "note?": "string",
    "unknown": "any",
}


def test_inferred_shape_marks_optional_and_nullable_keys():
    assert infer_shape([FIRST, SECOND]) == SHAPE


@pytest.mark.parametrize("change", [{}, {"added": 1}, {"score": 1}, {"unknown": "text"}])
def test_compatible_change_is_accepted(change):
    assert list(find_differences(SHAPE, [FIRST | change, SECOND])) == []


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"id": 1.0}, "$.id: expected integer, got integer|number"),
        ({"id": None}, "$.id: expected integer, got integer|null"),
        ({"score": "0.5"}, "$.score: expected null|number, got null|string"),
        ({"score": None}, "$.score: expected null|number, got null"),
        ({"tags": []}, "$.tags[]: expected string, got no value"),
        ({"gate": {"result": "pass"}}, "$.gate.verdict: missing"),
    ],
)
def test_incompatible_change_is_reported(change, message):
    assert list(find_differences(SHAPE, [FIRST | change, SECOND])) == [message]


def test_histogram_pins_value_type_only():
    shape = infer_shape([{"modes": {"stuck": 1}}])
    assert list(find_differences(shape, [{"modes": {"other": 2}}])) == []
    assert list(find_differences(shape, [{"modes": {"stuck": "1"}}])) == ["$.modes.*: expected integer, got string"]


@pytest.mark.parametrize("key", ["id", "note"])
def test_removed_key_is_reported(key):
    changed = {name: value for name, value in FIRST.items() if name != key}
    assert list(find_differences(SHAPE, [changed, SECOND])) == [f"$.{key}: missing"]
