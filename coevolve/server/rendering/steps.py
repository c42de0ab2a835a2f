"""A step as pages show it, with its large values folded."""

import zlib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import msgspec
from django.template.loader import render_to_string
from django.utils.safestring import SafeString

from coevolve.schema.errors import NotFound
from coevolve.schema.trajectories import SPAN_ROLE, Step
from coevolve.server.queries.steps import steps_after
from coevolve.server.rendering.regions import Update, feed

FOLD_CHARACTERS, FOLD_LINES = 1_500, 20
UNFOLD_CHARACTERS = 50_000
MAX_ITEMS = 30
"""Of a step's tool calls, images or processors. Its JSON has the rest."""
IMAGE_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp", "image/avif", "image/svg+xml")
_KINDS = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "human": "user",
    "tool": "tool",
    "operator": "operator",
    SPAN_ROLE: "span",
}


@dataclass(frozen=True)
class Fold:
    """A stretch of a value, and where the rest is."""

    text: str
    url: str
    end: int
    length: int

    @property
    def left(self) -> int:
        return self.length - self.end


def value_of(step: Step, field: str) -> str:
    """`field` is content, reasoning, error, meta, json (the whole step), call-N or image-N."""
    if field in ("content", "reasoning", "error"):
        return str(getattr(step, field))
    if field in ("meta", "json"):
        return _as_text(step.meta if field == "meta" else step)
    kind, _, position = field.partition("-")
    items = {"call": [call.arguments for call in step.tool_calls], "image": step.images}.get(kind, [])
    if not position.isdecimal() or len(position) > 9 or int(position) >= len(items):
        raise NotFound(f"Step {step.seq} has no value named {field!r}.")
    return _as_text(items[int(position)])


def _as_text(value: object) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    encoded = msgspec.json.encode(value)
    # Indentation multiplies the size of a deeply nested value.
    return msgspec.json.format(encoded, indent=2 if 80 < len(encoded) < 20_000 else 0).decode()


def image_type(url: str) -> str | None:
    """None for anything but a base64 `data:` image, so that showing a step never fetches from elsewhere."""
    header = url[:40].partition(",")[0].lower().replace("image/jpg", "image/jpeg")
    return next((kind for kind in IMAGE_TYPES if header == f"data:{kind};base64"), None)


def _fold(step: Step, base: str, field: str) -> Fold | None:
    text = value_of(step, field)
    # Every attempt opens with the same system prompt, so less of it is shown.
    share = 3 if _KINDS.get(step.role.lower()) == "system" else 1
    shown = "\n".join(text[: FOLD_CHARACTERS // share].split("\n")[: FOLD_LINES // share])
    if len(text) - len(shown) < 200:
        shown = text
    return Fold(shown, f"{base}/{field}", len(shown), len(text)) if text else None


def step_context(trajectory_id: int, step: Step) -> dict[str, Any]:
    base = f"/trajectories/{trajectory_id}/steps/{step.seq}"
    return {
        "step": step,
        "url": base,
        "version": zlib.crc32(msgspec.json.encode(step)),
        "kind": _KINDS.get(step.role.lower(), "agent"),
        **{field: _fold(step, base, field) for field in ("content", "reasoning", "error")},
        "meta": _fold(step, base, "meta") if step.meta else None,
        "calls": [(call, _fold(step, base, f"call-{n}")) for n, call in enumerate(step.tool_calls[:MAX_ITEMS])],
        "images": [
            (n, None if image_type(url) else _fold(step, base, f"image-{n}"))
            for n, url in enumerate(step.images[:MAX_ITEMS])
            if url
        ],
        "processors": step.processors[:MAX_ITEMS],
        "cut": max(len(step.tool_calls), len(step.images), len(step.processors)) > MAX_ITEMS,
        "seconds": None if step.duration_ms is None else step.duration_ms / 1000,
    }


def render_steps(trajectory_id: int, steps: Iterable[Step]) -> SafeString:
    items = [step_context(trajectory_id, step) for step in steps]
    return SafeString(render_to_string("trajectories/trajectory.html#steps", {"items": items}) if items else "")


@feed("steps")
def new_steps(cursor: int, trajectory: int, first: int, last: int) -> Update:
    steps, cursor = steps_after(trajectory, cursor, first, last)
    return Update(render_steps(trajectory, steps), str(cursor))


def glance(step: Step, characters: int) -> str:
    """What the step says or does, in one line."""
    # A model that writes its calls as text has already said them.
    unsaid = (call for call in step.tool_calls[:3] if f"{call.name}(" not in step.content)
    calls = (f"{call.name}({_as_text(call.arguments)[:characters]})" for call in unsaid)
    parts = [step.content, *calls, step.error] if step.content or step.tool_calls or step.error else [step.reasoning]
    text = " ".join(" ".join(part[: characters * 2] for part in parts).split())
    return text if len(text) <= characters else f"{text[:characters]}…"
