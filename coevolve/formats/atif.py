"""A trajectory as an ATIF document. What the format has no field for goes under `extra.coevolve`."""

from collections.abc import Callable
from datetime import UTC, datetime

import msgspec

from coevolve.formats.chat import Message, offered_tools, to_messages
from coevolve.formats.records import Record
from coevolve.formats.values import MAX_TIME, Object, as_text, present
from coevolve.schema.trajectories import Step

SCHEMA_VERSION = "ATIF-v1.7"
MAX_SUBAGENT_DEPTH = 50
NO_TRANSCRIPT = "no_transcript"
"""Marks the one step that ATIF requires of a trajectory that has none."""
IMAGE_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp")
PlaceImage = Callable[[str], str]
"""Takes a `data:` URL, and gives the path at which readers will find the image."""
_METRICS = {
    "tokens_in": "prompt_tokens",
    "tokens_out": "completion_tokens",
    "cost": "cost_usd",
    "prompt_token_ids": "prompt_token_ids",
    "token_ids": "completion_token_ids",
    "logprobs": "logprobs",
}


def to_atif(root: Record, place_image: PlaceImage) -> Object:
    """Subagents are embedded, and must come after their parents."""
    top = _document(root, place_image)
    documents = {root.id: (top, 0)}
    for child in root.subagents:
        parent, depth = documents[child.parent]
        if depth == MAX_SUBAGENT_DEPTH:
            parent, depth = top, 0
        documents[child.id] = _document(child, place_image), depth + 1
        parent.setdefault("subagent_trajectories", []).append(documents[child.id][0])
    totals = [_totals(member) for member in (root, *root.subagents)]
    top["final_metrics"] |= {key: sum(own.get(key, 0) for own in totals) for own in totals for key in own}
    return top


def _document(record: Record, place_image: PlaceImage) -> Object:
    steps = _steps(record.steps, place_image) or [{"source": "system", "message": "", "extra": {NO_TRANSCRIPT: True}}]
    tools = [tool for tool in offered_tools(record.steps) if isinstance(tool, dict)]
    return {
        "schema_version": SCHEMA_VERSION,
        "session_id": record.id,
        "trajectory_id": record.id,
        "agent": {
            "name": as_text(record.tags.get("agent")) or record.name or "unknown",
            "version": "unknown",
            **present(model_name=as_text(record.tags.get("model")), tool_definitions=tools),
        },
        "steps": [{"step_id": number, **step} for number, step in enumerate(steps, 1)],
        "final_metrics": {**_totals(record), "total_steps": len(steps)},
        "extra": present(
            task_id=record.task_id,
            reward=record.reward,
            coevolve=present(error=record.error, excluded=record.excluded, tags=record.tags),
        ),
    }


def _totals(record: Record) -> Object:
    fields = {"tokens_in": "total_prompt_tokens", "tokens_out": "total_completion_tokens", "cost": "total_cost_usd"}
    totals = {
        theirs: getattr(record, ours) or sum(getattr(step, ours) for step in record.steps)
        for ours, theirs in fields.items()
    }
    return {key: total for key, total in totals.items() if total}


def _steps(steps: list[Step], place_image: PlaceImage) -> list[Object]:
    """A tool's result belongs to the agent's step before it."""
    written: list[Object] = []
    calls: dict[str, str] = {}
    for step, message in zip(steps, to_messages(steps, parse_arguments=False), strict=True):
        rest = msgspec.to_builtins(step)
        del rest["seq"]
        content = _content(rest, place_image)
        if step.role in ("tool", "observation") and written and written[-1]["source"] == "agent":
            entry: Object = {"content": content}
            if (call := message.get("tool_call_id")) in calls:
                entry["source_call_id"] = call
                rest.pop("tool_call_id", None)
            written[-1].setdefault("observation", {"results": []})["results"].append(entry)
            usual_role = "tool" if calls else "observation"
        else:
            source = {"assistant": "agent", "user": "user"}.get(step.role, "system")
            entry = {"source": source, "message": content}
            if 0 <= rest.get("time", -1) < MAX_TIME:
                entry["timestamp"] = datetime.fromtimestamp(rest.pop("time"), UTC).isoformat()
            if source == "agent":
                entry |= _agent_fields(step, message, rest)
            if step.meta.get("copied") is True:
                entry["is_copied_context"] = True
            calls = {call["tool_call_id"]: call["function_name"] for call in entry.get("tool_calls", ())}
            written.append(entry)
            usual_role = "assistant" if source == "agent" else source
        if step.role == usual_role:
            del rest["role"]
        if rest:
            entry["extra"] = {"coevolve": rest}
    return written


def _agent_fields(step: Step, message: Message, rest: Object) -> Object:
    calls = [
        {
            "tool_call_id": call["id"],
            "function_name": call["function"]["name"],
            "arguments": given if isinstance(given := call["function"]["arguments"], dict) else {"input": given},
        }
        for call in message.get("tool_calls", ())
    ]
    if all(isinstance(call.arguments, dict) for call in step.tool_calls):
        rest.pop("tool_calls", None)
    return present(
        model_name=as_text(step.meta.get("model")),
        reasoning_content=rest.pop("reasoning", ""),
        tool_calls=calls,
        metrics={theirs: rest.pop(ours) for ours, theirs in _METRICS.items() if ours in rest},
    )


def _content(rest: Object, place_image: PlaceImage) -> str | list[Object]:
    text: str = rest.pop("content", "")
    kinds = [image.removeprefix("data:").partition(";base64,")[0] for image in rest.get("images", ())]
    if not kinds or not all(kind in IMAGE_TYPES for kind in kinds):
        return text
    sources = [
        {"media_type": k, "path": place_image(image)} for k, image in zip(kinds, rest.pop("images"), strict=True)
    ]
    return [{"type": "text", "text": text}, *({"type": "image", "source": source} for source in sources)]
